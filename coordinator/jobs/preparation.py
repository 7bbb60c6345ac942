"""Validating a new job, and storing all that it needs in the bucket."""

import inspect
import logging
import time
from collections.abc import Collection, Hashable
from dataclasses import dataclass, replace
from pathlib import Path
from textwrap import shorten

import torch

from gradchord.config.settings import Settings
from gradchord.config.terminal import escape_line
from gradchord.coordinator.bucket.assets import save_assets
from gradchord.coordinator.bucket.checkpoints import CheckpointStore
from gradchord.coordinator.bucket.garbage_collection import GarbageCollector
from gradchord.coordinator.bucket.importer import import_dataset
from gradchord.coordinator.bucket.limits import check_fits_s3
from gradchord.coordinator.bucket.object_store import ObjectStore
from gradchord.coordinator.domain.records import Job
from gradchord.coordinator.iteration.global_model import GlobalModel
from gradchord.coordinator.postgres.sweeps import SweepRepository
from gradchord.coordinator.results.model_file import load_initial_weights, save_trusted_code
from gradchord.coordinator.results.publishing.destinations import check_installed
from gradchord.models.code_bundle import CodeBundle, wrap_user_errors
from gradchord.models.data.loading import OpenedDataset, open_dataset
from gradchord.models.dry_run import iter_random_batches, validate_recipe
from gradchord.models.flat_model import RNG_LOCK, FlatModel
from gradchord.models.memory import check_parameters_fit, limit_model_memory
from gradchord.models.recipe import Recipe
from gradchord.models.registry import collect_code, find_recipe, make_recipe

IMPORT_REPORT_SECONDS = 3
NAMED_SKIPPED_FILES = 5

DatasetCache = dict[Hashable, OpenedDataset]
"""The last opened dataset, for a sweep's next trial."""

log = logging.getLogger("gradchord")


@dataclass(frozen=True)
class ValidatedJob:
    job: Job
    code: CodeBundle | None
    dataset: OpenedDataset | None = None
    """This and `flat_model` are None for a script."""
    flat_model: FlatModel | None = None


def validate_job(
    job: Job, settings: Settings, dataset_cache: DatasetCache | None = None, code: CodeBundle | None = None
) -> ValidatedJob:
    """Find every error that shows without the servers. `code` is the version that a sweep has pinned."""
    spec = job.spec
    if spec.script:
        return ValidatedJob(job, code or CodeBundle.from_entry_file(Path(spec.script.path)))
    check_installed(spec.publish)
    code = code or collect_code(spec.model)
    cache, recipe_class = {} if dataset_cache is None else dataset_cache, find_recipe(spec.model, code)
    has_reader = (
        inspect.getattr_static(recipe_class, "read") is not vars(Recipe)["read"]
    )  # it gets the options
    if (
        key := (spec.dataset, spec.model.name, code and code.digest, has_reader and repr(spec.model))
    ) not in cache:
        cache.clear()
        cache[key] = open_dataset(spec, recipe_class, settings.home / "downloads")
    dataset = cache[key]
    with RNG_LOCK, wrap_user_errors(f"model: {spec.model.name} could not be built"):
        recipe = make_recipe(spec.model, dataset.info, code)
        with limit_model_memory(recipe):
            flat_model = FlatModel(recipe, spec.hyperparameters.seed)
        check_parameters_fit(flat_model.model.parameters())
        with torch.no_grad():
            recipe.initialize(flat_model.model)
            batches = iter_random_batches(dataset)
            recipe.calibrate(flat_model.model, ((dataset.info.to_inputs(x), y) for x, y in batches))
    if spec.sample_interval and (type(recipe).sample, type(recipe).sample_text) == (
        Recipe.sample,
        Recipe.sample_text,
    ):
        log.warning("%s generates no samples, so sample_interval has no effect.", spec.model.name)
    if not settings.embeds_s3:
        check_fits_s3(spec, flat_model)
    if spec.init_from:
        load_initial_weights(Path(spec.init_from), flat_model.model, recipe)
    flat_model.check_parameters_unchanged()
    flat_model.rebind_parameters()
    # Built-in recipes check their own requirements, and a dry run would add seconds to each start.
    if code or spec.dataset.sampler != "shuffled":
        with RNG_LOCK:
            validate_recipe(spec, recipe, dataset)
    return ValidatedJob(job, code, dataset, flat_model)


class JobImporter:
    def __init__(
        self,
        settings: Settings,
        store: ObjectStore,
        garbage_collector: GarbageCollector,
        sweeps: SweepRepository,
    ) -> None:
        self.garbage_collector = garbage_collector
        self._settings = settings
        self._store = store
        self._sweeps = sweeps
        self._cache_by_sweep: dict[str, DatasetCache] = {}

    def import_job(self, job: Job) -> Job:
        """Validate and store a queued job."""
        if not job.sweep_id:
            return self.store_job(validate_job(job, self._settings))
        cache, code = (
            self._cache_by_sweep.setdefault(job.sweep_id, {}),
            self._sweeps.get_code(job.sweep_id, job.spec),
        )
        return self.store_job(validate_job(job, self._settings, cache, code))

    def store_job(self, validated: ValidatedJob) -> Job:
        """Return the job with its dataset's fingerprint."""
        job, code, flat_model, home = validated.job, validated.code, validated.flat_model, self._settings.home
        with self.garbage_collector.suspend_collection():
            fingerprint = _import_dataset(validated.dataset, self._store) if validated.dataset else None
            job = replace(job, dataset=fingerprint) if fingerprint else job
            frozen = flat_model.pack_frozen() if flat_model else None
            save_assets(job, self._store, {"code": code.to_bytes() if code else None, "frozen": frozen})
        if not flat_model:
            return replace(job, dataset="none")
        if code:
            save_trusted_code(code, home)
        state = GlobalModel(job.spec.mode, flat_model).state_dict()
        CheckpointStore(job.id, self._store, home).save(0, state).result()
        return job

    def retain_sweeps(self, sweep_ids: Collection[str | None]) -> None:
        """Close the cached datasets of all other sweeps."""
        for sweep_id in set(self._cache_by_sweep).difference(sweep_ids):
            del self._cache_by_sweep[sweep_id]


def _import_dataset(dataset: OpenedDataset, store: ObjectStore) -> str:
    next_log_at = time.monotonic() + IMPORT_REPORT_SECONDS

    def log_progress(done: int, total: int) -> None:
        nonlocal next_log_at
        if time.monotonic() > next_log_at:
            next_log_at = time.monotonic() + IMPORT_REPORT_SECONDS
            log.info("Importing the dataset: %s of %s.", f"{done:,}", f"{total:,}")

    data = import_dataset(dataset, store, log_progress)
    shape = " by ".join(map(str, data.info.shape[data.info.images :]))
    description = f"images of {shape} pixels" if data.info.images else f"samples of {shape or 1} numbers"
    classes = shorten(escape_line(", ".join(data.info.classes)), 80, placeholder=" ...")
    log.info(
        "Training on %s %s%s.",
        f"{data.size:,}",
        description,
        f", of the classes {classes}" if classes else "",
    )
    if skipped := data.skipped_files:
        more = " and others (see summary.json)" if len(skipped) > NAMED_SKIPPED_FILES else ""
        file_names = escape_line(", ".join(skipped[:NAMED_SKIPPED_FILES]))
        log.warning("Skipped unreadable files: %s%s", file_names, more)
    return data.fingerprint
