"""Advancing each running sweep until it completes."""

import logging
import time
from contextlib import suppress
from pathlib import Path

from gradchord.config.errors import ServiceUnavailableError, UserError
from gradchord.config.job import JobSpec
from gradchord.config.sweep import Range, TrialValues, flatten_keys
from gradchord.coordinator.bucket.object_store import ObjectStore
from gradchord.coordinator.postgres.queries import JobView
from gradchord.coordinator.postgres.sweeps import Sweep, SweepRepository
from gradchord.coordinator.results.output_directory import OutputDirectory
from gradchord.coordinator.sweeps.output import save_ranking
from gradchord.coordinator.sweeps.submission import submit_trials
from gradchord.coordinator.workers.registry import WorkerRegistry
from gradchord.models.recipe import Recipe
from gradchord.models.registry import find_recipe
lazy from gradchord.coordinator.sweeps.search import select_trials_to_prune, suggest_trials

MAX_CONCURRENT_SWEEPS = 100

log = logging.getLogger("gradchord")


class SweepController:
    def __init__(
        self,
        sweeps: SweepRepository,
        registry: WorkerRegistry,
        store: ObjectStore,
        home: Path,
        sweep_id: str | None,
    ) -> None:
        self._registry = registry
        self._store = store
        self._home = home
        self._sweeps = sweeps
        self._sweep_id = sweep_id
        """If set, this coordinator advances only this sweep."""
        self.has_pending_trials = False
        """Whether any search has trials that are not submitted yet."""
        self._evaluation_counts: dict[str, int] = {}
        self._curves: dict[str, list[tuple[float, float]]] = {}
        """The cached metric curves of completed trials, by job ID."""

    def advance_sweeps(self) -> None:
        has_pending_trials = False
        for sweep in self._sweeps.list_sweeps(0, MAX_CONCURRENT_SWEEPS, ("RUNNING",)).items:
            try:
                has_pending_trials |= self._sweep_id in (None, sweep.id) and self._advance_sweep(sweep)
            except ServiceUnavailableError:
                raise
            except Exception as error:  # an error in one sweep must not block the others
                log.error("Sweep %s (%s) is paused: %s", sweep.id, sweep.spec.name, error)
                self._sweeps.request_status(sweep, "PAUSED")
        self.has_pending_trials = has_pending_trials

    def _advance_sweep(self, sweep: Sweep) -> bool:
        """Return whether the sweep had unsubmitted trials."""
        # Claim the directory from the start, so that no job takes it while the trials run.
        sweep = sweep.model_copy(update={"output": self._open_output_directory(sweep).claim()})
        submitted_count, open_count = self._sweeps.count_trials(sweep)
        sweep = sweep if sweep.goal else self._set_goal_from_recipe(sweep)
        if submitted_count == sweep.spec.trial_count and not open_count:
            self._complete_sweep(sweep)
        elif sweep.spec.search:
            # Open one more trial than there are workers, so that none idles while a trial is prepared.
            free_slots = len(self._registry.list_available(time.monotonic())) + 1 - open_count
            if (count := min(free_slots, sweep.spec.trial_count - submitted_count)) > 0:
                self._submit_suggestions(sweep, submitted_count + 1, count)
            if sweep.spec.stops_early:
                self._prune_trials(sweep)
        return submitted_count < sweep.spec.trial_count

    def _open_output_directory(self, sweep: Sweep) -> OutputDirectory:
        return OutputDirectory(
            sweep.output,
            sweep.id,
            owner_key="sweep_id",
            home=self._home,
            on_relocate=lambda path: self._sweeps.update(sweep, output=str(path)),
        )

    def _set_goal_from_recipe(self, sweep: Sweep) -> Sweep:
        recipes = (
            self._find_recipe(sweep, trial) for trial in sweep.spec.build_validation_jobs(sweep.folder)
        )
        goal = next(filter(None, recipes), Recipe).goal or ("min", "loss")
        self._sweeps.update(sweep, goal=goal)
        return sweep.model_copy(update={"goal": goal})

    def _submit_suggestions(self, sweep: Sweep, first_number: int, count: int) -> None:
        suggestions = suggest_trials(self._coerce_range_types(sweep), self._sweeps.rank_trials(sweep), count)
        submit_trials(self._sweeps, sweep, first_number, suggestions)

    def _coerce_range_types(self, sweep: Sweep) -> Sweep:
        """Convert each range's bounds to its key's type, so that 0 to 1 yields floats for a float key."""
        search = sweep.spec.search
        assert search
        ranges = {key: dimension for key, dimension in search.space.items() if isinstance(dimension, Range)}
        low, high = (
            self._resolve_settings(sweep, trial)
            for trial in sweep.spec.build_validation_jobs(sweep.folder)[:2]
        )
        coerced_ranges = {
            key: dimension.model_copy(update={"low": low[key], "high": high[key]})
            for key, dimension in ranges.items()
            if (low.get(key), high.get(key)) == (dimension.low, dimension.high)
        }
        search = search.model_copy(update={"space": search.space | coerced_ranges})
        return sweep.model_copy(update={"spec": sweep.spec.model_copy(update={"search": search})})

    def _resolve_settings(self, sweep: Sweep, trial: JobSpec) -> TrialValues:
        settings = trial.model_dump()
        if recipe := self._find_recipe(sweep, trial):
            settings["model"] = recipe.Options.parse(trial.model.model_extra).model_dump()
        return dict(flatten_keys(settings))

    def _find_recipe(self, sweep: Sweep, trial: JobSpec) -> type[Recipe] | None:
        with suppress(UserError, SystemExit):  # the trial itself will fail and report the error
            return None if trial.script else find_recipe(trial.model, self._sweeps.get_code(sweep.id, trial))
        return None

    def _prune_trials(self, sweep: Sweep) -> None:
        evaluation_count = self._sweeps.count_running_evaluations(sweep)
        if evaluation_count != self._evaluation_counts.get(sweep.id, 0):
            self._evaluation_counts[sweep.id] = evaluation_count
            trials = self._sweeps.rank_trials(sweep)
            curves = {
                trial.id: self._get_curve(sweep, trial)
                for trial in trials
                if trial.status in ("RUNNING", "COMPLETED")
            }
            for job in select_trials_to_prune(sweep, trials, curves):
                self._sweeps.stop_early(job)

    def _get_curve(self, sweep: Sweep, job: JobView) -> list[tuple[float, float]]:
        assert sweep.goal
        if job.id in self._curves:
            return self._curves[job.id]
        curve = self._sweeps.get_curve(job, sweep.goal[1])
        if job.status == "COMPLETED":
            self._curves[job.id] = curve
        return curve

    def _complete_sweep(self, sweep: Sweep) -> None:
        save_ranking(sweep, self._sweeps.rank_trials(sweep), self._open_output_directory(sweep), self._store)
        self._sweeps.update(sweep, status="COMPLETED")
        self._curves.clear()
        log.info("Sweep %s (%s) is COMPLETED. Its results are in %s", sweep.id, sweep.spec.name, sweep.output)
