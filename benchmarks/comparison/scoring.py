"""Choosing which of a trial's snapshots to evaluate."""

import time
from concurrent.futures import Executor, Future
from pathlib import Path

from benchmarks.comparison.trial import Trial
from benchmarks.evaluator import Point, evaluate_snapshot

EVALUATION_INTERVAL_SECONDS = 3
"""The snapshots within an interval are evaluated only if the one at its end meets the target."""


class SnapshotScorer:
    """Finds a trial's first snapshot that meets the target, with few evaluations."""

    def __init__(self, trial: Trial, executor: Executor) -> None:
        self._trial = trial
        self._executor = executor
        self._points: dict[Path, Future[Point]] = {}

    def poll_evaluations(self) -> bool:
        """Submit the next snapshot without blocking. Return whether one has met the target."""
        next_snapshot = self._get_next_snapshot()
        if self._points:
            latest = self._points[max(self._points)]
            if not latest.done():
                return False
            if self._trial.workload.meets_target(latest.result().quality):
                return True
        if next_snapshot:
            self._submit(next_snapshot)
        return False

    def finish_curve(self) -> list[Point]:
        """Return the quality curve, up to the first point that meets the target."""
        meets_target, snapshots = self._trial.workload.meets_target, self._trial.collect_snapshots()
        while not self.poll_evaluations() and (
            self._get_next_snapshot() or not all(p.done() for p in self._points.values())
        ):
            time.sleep(0.01)
        if snapshots and not self.poll_evaluations():
            self._submit(snapshots[-1]).result()
        if self.poll_evaluations():
            last_miss = sorted(self._points)[-2:-1]
            for snapshot in snapshots[snapshots.index(last_miss[0]) + 1 if last_miss else 0 :]:
                if meets_target(self._submit(snapshot).result().quality):
                    return [self._points[path].result() for path in sorted(self._points) if path <= snapshot]
        return [self._points[path].result() for path in sorted(self._points)]

    def _get_next_snapshot(self) -> Path | None:
        snapshots = self._trial.collect_snapshots()
        if not self._points:
            return next(iter(snapshots), None)
        next_time = max(self._points).stat().st_mtime + EVALUATION_INTERVAL_SECONDS
        return next((path for path in snapshots if path.stat().st_mtime >= next_time), None)

    def _submit(self, snapshot: Path) -> Future[Point]:
        if snapshot not in self._points:
            trial = self._trial
            self._points[snapshot] = self._executor.submit(
                evaluate_snapshot, trial.workload.build_job().model, trial.data, snapshot
            )
        return self._points[snapshot]
