"""Opening a job's dataset: format detection and the held-out split, without decoding the samples."""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from gradchord.config.errors import UserError, suggest_name
from gradchord.config.job import DatasetSpec, JobSpec, split_reference
from gradchord.config.loading import BUILT_IN_DATASETS, TORCHVISION
from gradchord.models.code_bundle import CodeBundle, wrap_user_errors
from gradchord.models.data import arrays, csv_dataset, idx, image_directory, images, torch_dataset
from gradchord.models.data.file_source import TAR_SUFFIXES, FileSource, normalize_nfc, open_file_source
from gradchord.models.data.sample_source import Indices, SampleSource
from gradchord.models.data.splits import find_directory_splits, find_splits
from gradchord.models.recipe import DataInfo, Recipe

FASHION_DIRECTORY = Path(__file__).with_name("fashion")
FASHION_CLASSES = "t-shirt trouser pullover dress coat sandal shirt sneaker bag boot"
MAX_HELD_OUT_SAMPLES = 10_000
MAX_LABEL_FILES = 10
"""The maximum number of CSV files to inspect for image labels."""
IMPORT_VERSION = 1
"""Increment whenever the same files would produce different samples."""


@dataclass(frozen=True)
class OpenedDataset:
    info: DataInfo
    source: SampleSource
    train_indices: Indices
    held_out_indices: Indices
    files: FileSource | None
    """None if code produces the samples, in which case detecting a change requires reading them all."""

    def get_stat_fingerprint(self) -> str:
        """Hash file metadata, which is fast. The result changes with any file or import setting."""
        assert self.files
        digest = hashlib.sha256(self._import_settings)
        for fingerprint in self.files.get_stat_fingerprints(self.source.files):
            digest.update(ascii(fingerprint).encode())
        return digest.hexdigest()

    @cached_property
    def filename_fingerprint(self) -> str:
        """A hash of the file names and import settings, so it is equal for a copy of the dataset."""
        digest = hashlib.sha256(self._import_settings)
        for name in self.source.files:
            digest.update(ascii(normalize_nfc(name)).encode())
        return digest.hexdigest()

    def get_content_digest(self) -> str:
        """Hash `filename_fingerprint` with the files' content. Reads any file that has not been read."""
        assert self.files
        return hashlib.sha256(
            self.filename_fingerprint.encode() + self.files.get_hashes(self.source.files)
        ).hexdigest()

    def decode_samples(self, indices: Indices) -> list[tuple[Any, Any]]:
        """Return the samples at `indices` in their stored form, omitting unreadable ones."""
        inputs, targets = zip(*map(self.source.read_sample, indices), strict=True)
        decoded = images.decode_images(list(inputs), *self.info.shape[:2]) if self.info.images else inputs
        return [sample for sample in zip(decoded, targets, strict=True) if sample[0] is not None]

    @cached_property
    def _import_settings(self) -> bytes:
        targets = b"" if self.source.targets is None else self.source.targets.tobytes()
        return ascii((IMPORT_VERSION, self.info)).encode() + self.held_out_indices.tobytes() + targets


def open_dataset(job: JobSpec, recipe_class: type[Recipe], download_directory: Path) -> OpenedDataset:
    spec = job.dataset
    source, files = _open_source(job, recipe_class, download_directory)
    if recipe_class.needs_labels and len(source.classes) < 2:
        raise UserError(
            f"dataset: this model needs labels of two or more classes, and {spec.source} has none."
        )
    if spec.sampler == "stratified" and not source.classes:
        raise UserError(f"dataset.sampler: stratified needs labels, and {spec.source} has none.")
    train, held_out = np.split(np.arange(source.sample_count), [source.sample_count - source.held_out_count])
    if recipe_class.holds_out and not source.held_out_count:
        train, held_out = _split_held_out(source)
    if len(train) < 2 or (recipe_class.holds_out and not len(held_out)):
        raise UserError(f"dataset: {spec.source} has too few samples to train on ({source.sample_count}).")
    return OpenedDataset(_infer_data_info(spec, source, recipe_class), source, train, held_out, files)


def _open_source(
    job: JobSpec, recipe_class: type[Recipe], download_directory: Path
) -> tuple[SampleSource, FileSource | None]:
    spec, source_name = job.dataset, job.dataset.source
    if source_name == "synthetic":
        return arrays.generate_synthetic_dataset(), None
    if source_name.startswith(TORCHVISION):
        return torch_dataset.read_torchvision_dataset(
            source_name.removeprefix(TORCHVISION), download_directory
        ), None
    if reference := split_reference(source_name):
        factory = CodeBundle.from_entry_file(reference[0]).load_attribute(reference[1])
        with wrap_user_errors(f"dataset: {source_name} failed"):
            return torch_dataset.read_torch_dataset(
                factory() if callable(factory) else factory, source_name
            ), None

    path = FASHION_DIRECTORY if source_name == "fashion-sample" else Path(source_name)
    if not path.exists():
        hint = suggest_name(path.name, BUILT_IN_DATASETS).replace("Choose from", "Built-in datasets")
        raise UserError(f"dataset: there is no directory or file {path}. {hint}")
    with wrap_user_errors(f"dataset: {job.model.name} failed to read {source_name}"):
        if (
            dataset := recipe_class.read(path, recipe_class.Options.parse(job.model.model_extra))
        ) is not None:
            return torch_dataset.read_torch_dataset(dataset, job.model.name), None
    files = open_file_source(path)
    if path.is_dir() and (archive := _find_single_archive(files)):
        files = open_file_source(path / archive)
    elif path.is_file() and path.suffix.lower() == ".csv":
        return csv_dataset.read_single_csv(files, spec.label, recipe_class.needs_labels)
    source = _read_files(files, spec, recipe_class.needs_labels)
    return (
        replace(source, classes=tuple(FASHION_CLASSES.split())) if path == FASHION_DIRECTORY else source
    ), files


def _find_single_archive(files: FileSource) -> str | None:
    """Find an archive whose only siblings are text files, as in the CelebA download."""
    names = [name for name in files.names if not name.lower().endswith((".txt", ".md"))]
    return names[0] if len(names) == 1 and names[0].lower().endswith((".zip", *TAR_SUFFIXES)) else None


def _read_files(files: FileSource, spec: DatasetSpec, needs_labels: bool) -> SampleSource:
    def filter_by_suffix(suffix: str) -> list[str]:
        return [name for name in files.names if name.lower().endswith(suffix)]

    image_names, csv_names, npz_names = (
        list(filter(images.is_image, files.names)),
        filter_by_suffix(".csv"),
        filter_by_suffix(".npz"),
    )
    if names := list(filter(idx.IMAGE_FILE_PATTERN.search, files.names)):
        source = idx.read_idx(files, names, needs_labels)
    elif csv_names and (spec.label or not image_names):
        return csv_dataset.read_csv_files(files, csv_names, spec.label, needs_labels)
    elif label_files := _find_label_files(files, csv_names, image_names):
        return csv_dataset.read_csv_files(files, label_files, spec.label, needs_labels)
    elif image_names:
        source = image_directory.read_image_directories(files, image_names, needs_labels)
    elif len(npz_names) == 1:
        source = arrays.read_npz(files, npz_names[0], needs_labels)
    elif not files.names:
        raise UserError(f"dataset: {spec.source} is empty.")
    else:
        raise UserError(
            f"dataset: {spec.source} contains no images, no IDX or CSV files, and no single NPZ file."
        )
    if spec.label:
        raise UserError(f"dataset.label names a column of a CSV file, and {spec.source} is not one.")
    return source


def _find_label_files(files: FileSource, csv_names: list[str], image_names: list[str]) -> list[str]:
    """A split by directory takes precedence over one CSV file, which may list only held-out images."""
    label_files = [
        name for name in csv_names[:MAX_LABEL_FILES] if csv_dataset.is_image_label_file(files, name)
    ]
    return (
        label_files
        if label_files and (find_splits(label_files) or not find_directory_splits(image_names))
        else []
    )


def _infer_data_info(spec: DatasetSpec, source: SampleSource, recipe_class: type[Recipe]) -> DataInfo:
    if source.image_format:
        channels, size = (
            source.image_format[0],
            spec.image_size or recipe_class.image_size(source.image_format[1]),
        )
        return DataInfo((spec.channels or channels, size, size), source.classes)
    if spec.image_size or spec.channels:
        raise UserError(f"dataset: image_size and channels apply to images, and {spec.source} contains none.")
    example = source.read_sample(0)[0]
    return DataInfo(
        example.shape, source.classes, "float" if example.dtype.kind == "f" else "integer", source.columns
    )


def _split_held_out(source: SampleSource) -> tuple[Indices, Indices]:
    """Hold out 10% of each class by file name hash, so that adding a file barely changes the split."""
    stems = (
        normalize_nfc(source.get_name(index)).rpartition("/")[2].rsplit(".", 1)[0]
        for index in range(source.sample_count)
    )
    name_hashes = np.fromiter((xxhash.xxh3_64_intdigest(stem.lower().encode()) for stem in stems), np.uint64)
    fraction, is_held_out = (
        min(0.1, MAX_HELD_OUT_SAMPLES / source.sample_count),
        np.zeros(source.sample_count, bool),
    )
    labels = (
        source.targets if source.classes and source.targets is not None else np.zeros(source.sample_count)
    )
    order = np.lexsort((name_hashes, labels))
    for class_indices in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
        is_held_out[class_indices[: int(len(class_indices) * fraction + 0.5)]] = True
    if not is_held_out.any():  # every class is too small to contribute a sample
        is_held_out[name_hashes.argsort()[: int(source.sample_count * fraction + 0.5)]] = True
    return np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)
