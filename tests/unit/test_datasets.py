"""Opening each supported dataset format."""

import gzip
import io
import shutil
import struct
import tarfile
import time
import zipfile

import numpy as np
import pytest
from PIL import ExifTags, Image

from gradchord.config.errors import UserError
from gradchord.config.job import JobSpec
from gradchord.models.classifiers import Mlp
from gradchord.models.data.collate import collate_samples
from gradchord.models.data.loading import FASHION_DIRECTORY, open_dataset
from gradchord.models.dcgan import Dcgan
from gradchord.models.recipe import Recipe

CSV_TEXT = "id,width,height,label\n" + "".join(f"{n},{n}.5,{-n},{'ab'[n % 2]}\n" for n in range(12))


def open_source(source, recipe=Mlp, download_directory=None, **options):
    job = JobSpec.parse({"dataset": {"source": str(source), **options}})
    return open_dataset(job, recipe, download_directory)


def read_dataset(dataset):
    inputs, targets = collate_samples(
        dataset.decode_samples(np.arange(dataset.source.sample_count)), dataset.info
    )
    return dataset.info, inputs.tolist(), targets.tolist(), dataset.held_out_indices.tolist()


def write_images(directory, names):
    for index, name in enumerate(names):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (20, 30), index).save(directory / name, "PNG")
    return directory


def test_class_directories_give_labels_and_a_ten_percent_held_out_split(tmp_path):
    names = [f"pets/{label}/{index}.png" for label in ("dog", "cat") for index in range(20)]
    ignored_names = "__MACOSX/pets/x.png", "pets/.ipynb_checkpoints/x.png"
    dataset = open_source(write_images(tmp_path, [*names, *ignored_names]))
    assert (dataset.info.classes, dataset.info.shape) == (("cat", "dog"), (1, 20, 20))
    assert [label for _, label in dataset.decode_samples(dataset.held_out_indices)] == [0, 0, 1, 1]
    assert sorted([*dataset.train_indices, *dataset.held_out_indices]) == list(range(40))
    assert all(
        label == (pixels.max() < 20) for pixels, label in dataset.decode_samples(dataset.train_indices)
    )


def test_val_split_takes_precedence_over_test(tmp_path):
    names = [
        f"{split}/{label}/{n}.png" for split in ("Train", "val", "test") for label in "ab" for n in range(2)
    ]
    dataset = open_source(write_images(tmp_path, names))
    pixel_values = [
        [int(pixels.max()) for pixels, _ in dataset.decode_samples(split)]
        for split in (dataset.train_indices, dataset.held_out_indices)
    ]
    assert pixel_values == [[0, 1, 2, 3], [4, 5, 6, 7]]


@pytest.mark.parametrize("archive_format", ["zip", "tar", "gztar"])
def test_archive_equals_its_directory(tmp_path, archive_format):
    directory = write_images(
        tmp_path / "pets", [f"{label}/{n} é.PNG" for label in ("é", "z") for n in range(6)]
    )
    archive = shutil.make_archive(tmp_path / "packed", archive_format, tmp_path, "pets")
    assert read_dataset(open_source(archive)) == read_dataset(open_source(directory))


def test_archive_ignores_path_traversal_and_symlinks(tmp_path):
    image_bytes = (write_images(tmp_path, ["outside.png"]) / "outside.png").read_bytes()
    with tarfile.open(tmp_path / "unsafe.tar", "w") as tar:
        for name in "a.png", "b.png", "../escaped.png", "link.png":
            member = tarfile.TarInfo(name)
            member.size = len(image_bytes)
            if name == "link.png":
                member.type, member.linkname, member.size = tarfile.SYMTYPE, str(tmp_path / "outside.png"), 0
            tar.addfile(member, io.BytesIO(image_bytes))
    assert open_source(tmp_path / "unsafe.tar", Dcgan).source.files == ["a.png", "b.png"]
    assert not (tmp_path.parent / "escaped.png").exists()


def test_zip_bomb_is_rejected(tmp_path):
    with zipfile.ZipFile(tmp_path / "bomb.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.png", bytes(2**26 + 1))
    with pytest.raises(UserError, match="200 times its size"):
        open_source(tmp_path / "bomb.zip")


def test_fingerprint_tracks_stat_and_digest_tracks_content(tmp_path):
    original = open_source(write_images(tmp_path / "one", ["a.png", "b.png"]), Dcgan)
    fingerprint, digest = original.get_stat_fingerprint(), original.get_content_digest()
    copy = open_source(shutil.copytree(tmp_path / "one", tmp_path / "two"), Dcgan)
    assert (original.get_stat_fingerprint(), copy.get_content_digest()) == (fingerprint, digest)
    Image.new("L", (20, 31)).save(tmp_path / "one" / "a.png")
    changed = open_source(tmp_path / "one", Dcgan)
    assert changed.get_stat_fingerprint() != fingerprint != copy.get_stat_fingerprint()
    assert changed.get_content_digest() != digest


def test_image_modes_and_exif_rotation_decode_identically(tmp_path):
    upright = Image.fromarray(np.repeat(np.uint8([[0] * 8 + [255] * 8]), 16, axis=0))
    rotation_exif = Image.Exif()
    rotation_exif[ExifTags.Base.Orientation] = 6
    upright.convert("RGB").save(tmp_path / "rgb.png")
    upright.convert("P").save(tmp_path / "palette.GIF")
    upright.convert("CMYK").save(tmp_path / "cmyk é.tiff")
    upright.rotate(90).save(tmp_path / "rotated.png", exif=rotation_exif)
    Image.fromarray(np.asarray(upright).astype(np.uint16) * 257).save(tmp_path / "16-bit.png")
    alpha = upright.point(lambda value: 255 - value)
    Image.merge("LA", [Image.new("L", (16, 16)), alpha]).save(tmp_path / "transparent.png")
    dataset = open_source(tmp_path, Dcgan, image_size=16)
    assert dataset.info.shape == (1, 16, 16)
    matches = [
        (pixels == np.asarray(upright)).all() for pixels, _ in dataset.decode_samples(dataset.train_indices)
    ]
    assert matches == [True] * 6


def test_idx_npz_and_csv_decode_identically(tmp_path):
    pixels, labels = np.arange(12 * 64).astype(np.uint8).reshape(12, 8, 8), np.uint8([0, 1] * 6)
    content, idx = struct.pack(">4I", 0x803, 12, 8, 8) + pixels.tobytes(), tmp_path / "idx"
    idx.mkdir()
    (idx / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(content))
    (idx / "train-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 0x801, 12) + labels.tobytes())
    np.savez(tmp_path / "set.npz", x_train=pixels[..., None], y_train=labels[:, None])
    header = ",".join(["label", *(f"pixel{n}" for n in range(64))])
    np.savetxt(
        tmp_path / "set.csv", np.c_[labels, pixels.reshape(12, 64)], "%d", ",", header=header, comments=""
    )

    expected = read_dataset(open_source(idx))
    assert expected[1:3] == (pixels[:, None].tolist(), labels.tolist())
    for name in "set.npz", "set.csv":
        assert read_dataset(open_source(tmp_path / name)) == expected
    (idx / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(content[:-1]))
    with pytest.raises(UserError, match="corrupt or truncated"):
        open_source(idx)


@pytest.mark.parametrize(
    "text",
    [
        CSV_TEXT,
        "\ufeff" + CSV_TEXT.replace("\n", "\r\n,,,\r\n"),
        CSV_TEXT.replace(",", ";").replace(".", ","),
        CSV_TEXT.replace(",", " , "),
        "sep=,\n" + CSV_TEXT.replace("-", "\N{MINUS SIGN}"),
    ],
)
def test_csv_dialects_parse_identically(tmp_path, text):
    (tmp_path / "table.csv").write_bytes(text.encode())
    info, inputs, targets, _ = read_dataset(open_source(tmp_path / "table.csv"))
    assert (info.columns, info.classes) == (("width", "height"), ("a", "b"))
    assert (inputs, targets) == ([[n + 0.5, -n] for n in range(12)], [0, 1] * 6)


def test_csv_labels_image_files(tmp_path):
    write_images(tmp_path, [f"photos/{n}.png" for n in range(12)])
    (tmp_path / "labels.csv").write_text("file,breed\n" + "".join(f"{n}.png,{n // 6}\n" for n in range(12)))
    _, inputs, targets, _ = read_dataset(open_source(tmp_path / "labels.csv", label="breed"))
    assert ([image[0][0][0] for image in inputs], targets) == (list(range(12)), [0] * 6 + [1] * 6)


def test_map_style_dataset_is_supported(tmp_path):
    (tmp_path / "custom.py").write_text(
        "import torch\nclass Rows(torch.utils.data.Dataset):\n"
        " def __len__(self): return 12\n def __getitem__(self, n): return torch.full((3,), n / 2), n % 3"
    )
    info, inputs, targets, _ = read_dataset(open_source(f"{tmp_path}/custom.py:Rows"))
    assert (info.shape, info.classes) == ((3,), ("0", "1", "2"))
    assert (inputs[3], targets[:4]) == ([1.5] * 3, [0, 1, 2, 0])


def test_torchvision_dataset_opens_by_name(tmp_path):
    (raw := tmp_path / "FashionMNIST" / "raw").mkdir(parents=True)  # torchvision's download layout
    for path in FASHION_DIRECTORY.glob("*.gz"):
        (raw / path.stem).write_bytes(gzip.decompress(path.read_bytes()))
    dataset = open_source("torchvision:fashionmnist", download_directory=tmp_path)
    bundled = open_source("fashion-sample")
    assert (len(dataset.train_indices), len(dataset.held_out_indices), dataset.info.classes[1]) == (
        5000,
        1000,
        "Trouser",
    )
    for actual, expected in zip(
        dataset.decode_samples([0, 5999]), bundled.decode_samples([0, 5999]), strict=True
    ):
        assert (actual[0] == expected[0]).all() and actual[1] == expected[1]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([], "is empty"),
        (["notes.txt"], "contains no images"),
        (["a.png", "b.png"], "needs labels"),
        (["train/cat/a.png", "train/dog/b.png", "test1/c.png"], "no sibling named val or test"),
        (["cat/a.png", "dog/b.png", "stray.png"], "stray.png has no label"),
    ],
)
def test_invalid_classifier_directory_is_rejected(tmp_path, names, message):
    with pytest.raises(UserError, match=message):
        open_source(write_images(tmp_path, names))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("celeba.zip", "\n<!DOCTYPE html><title>Quota exceeded</title>", "is a web page"),
        ("celeba.zip", "PK\x03\x04", "corrupt or truncated"),
        ("set.npz", "\x80\x04", "cannot read"),
        ("table.csv", "x,y\n" + "".join(f"1,{n}000\n" for n in range(60)), "For regression"),
        ("table.csv", CSV_TEXT.replace("label", "kind"), "Set dataset.label"),
        ("table.csv", CSV_TEXT.replace("-3,b", "-3,"), "line 5: the label is missing"),
        ("table.csv", CSV_TEXT.replace("-3", "n/a"), "line 5: height should be a plain number"),
        (
            "table.csv",
            CSV_TEXT.replace(",", ";").replace("3.5", "3,500"),
            "line 5: width should be a plain number",
        ),
    ],
)
def test_invalid_file_is_rejected(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=message):
        open_source(tmp_path / name)


@pytest.mark.parametrize(
    ("train", "test"),
    [("training_set", "test_set"), ("seg_train/seg_train", "seg_test/seg_test"), ("Train", "dev")],
)
def test_split_directory_aliases_are_recognized(tmp_path, train, test):
    dataset = open_source(
        write_images(tmp_path, [f"{split}/{label}/0.png" for split in (train, test) for label in "ab"])
    )
    assert (dataset.info.classes, dataset.held_out_indices.tolist()) == (("a", "b"), [2, 3])


def test_class_names_containing_split_names_are_classes(tmp_path):
    names = [f"{label}/{n}.png" for label in ("bullet train", "test tube") for n in range(5)]
    assert open_source(write_images(tmp_path, names)).info.classes == ("bullet train", "test tube")


def test_held_out_split_is_stable_when_a_file_is_added(tmp_path):
    def get_held_out_names():
        dataset = open_source(tmp_path)
        return set(map(dataset.source.get_name, dataset.held_out_indices))

    write_images(tmp_path, [f"{label}/{n}.png" for label in "ab" for n in range(100)])
    before = get_held_out_names()
    (tmp_path / "a" / "00.png").write_bytes(b"truncated")
    assert len(before) == 20 and len(before - get_held_out_names()) <= 1


@pytest.mark.parametrize(
    ("raw_labels", "recipe", "targets"),
    [
        (["208500", "151.0"], Recipe, [208500, 151]),
        (["1.5e+00", "-2"], Recipe, [1.5, -2]),
        (["1", "0.0"], Recipe, [1, 0]),
        (["10", "9.0"], Mlp, [1, 0]),
    ],
)
def test_numeric_labels_are_classes_only_for_classifiers(tmp_path, raw_labels, recipe, targets):
    (tmp_path / "table.csv").write_text("x,y,label\n" + "".join(f"1,2,{label}\n" for label in raw_labels * 6))
    assert read_dataset(open_source(tmp_path / "table.csv", recipe))[1:3] == ([[1, 2]] * 12, targets * 6)


def test_partially_labeled_images_have_no_targets(tmp_path):
    write_images(tmp_path, ["a/0.png", "b/0.png", "0.png"])
    assert read_dataset(open_source(tmp_path, Dcgan))[2] == [[]] * 3


def test_label_csv_is_found_in_the_image_directory(tmp_path):
    write_images(tmp_path, [f"part{n % 2}/{n}.png" for n in range(12)])
    (tmp_path / "labels.csv").write_text("file,label\n" + "".join(f"{n}.png,{n // 6}\n" for n in range(12)))
    assert read_dataset(open_source(tmp_path))[2] == [0] * 6 + [1] * 6


def test_label_column_changes_the_fingerprint(tmp_path):
    write_images(tmp_path, [f"{n}.png" for n in range(12)])
    (tmp_path / "t.csv").write_text("file,a,b\n" + "".join(f"{n}.png,{n // 6},{n % 2}\n" for n in range(12)))
    assert len({open_source(tmp_path / "t.csv", label=label).get_stat_fingerprint() for label in "ab"}) == 2


@pytest.mark.parametrize(
    "expression",
    [
        "torch.utils.data.TensorDataset(rows)",
        "[{'input_ids': row} for row in rows]",
        "rows.tolist()",
        "[torch.utils.data.TensorDataset(part) for part in rows.split(10)]",
    ],
)
def test_sample_container_types_are_supported(tmp_path, expression):
    (tmp_path / "custom.py").write_text(
        f"import torch\nrows = torch.arange(36).view(12, 3)\nsamples = {expression}"
    )
    _, inputs, _, _ = read_dataset(open_source(f"{tmp_path}/custom.py:samples", Recipe))
    assert inputs == np.arange(36).reshape(12, 3).tolist()


@pytest.mark.parametrize("source", ["", "birds.csv"])
def test_label_csv_keeps_directory_splits(tmp_path, source):
    names = [f"{split}/{label}/0.png" for split in ("test", "valid", "train") for label in "ab"]
    (write_images(tmp_path, names) / "birds.csv").write_text(
        "path,label\n" + "".join(f"{n},{n[-7]}\n" for n in names)
    )
    _, inputs, targets, held_out = read_dataset(open_source(tmp_path / source))
    assert ([image[0][0][0] for image in inputs], targets, held_out) == ([4, 5, 2, 3], [0, 1, 0, 1], [2, 3])


def test_non_numeric_regression_target_is_rejected(tmp_path):
    (tmp_path / "table.csv").write_text("x,y\n" + "1,208500\n" * 12 + "1,null\n")
    with pytest.raises(UserError, match="line 14: y should be a plain number"):
        open_source(tmp_path / "table.csv", Recipe)


def test_edited_csv_changes_fingerprint_and_digest(tmp_path):
    (path := tmp_path / "table.csv").write_text(CSV_TEXT)
    before = open_source(path)
    time.sleep(0.02)  # mtime has a coarse resolution
    path.write_text(CSV_TEXT.replace(".5", ".7"))
    assert before.get_stat_fingerprint() != open_source(path).get_stat_fingerprint()
    assert before.get_content_digest() != open_source(path).get_content_digest()
