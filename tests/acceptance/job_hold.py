"""Limit the iterations that a coordinator dispatches, so that a job cannot end before a test's faults."""

import json
import math
from contextlib import suppress

from gradchord.coordinator.iteration.runner import IterationRunner
from tests.support.processes import wait_until

LOOKAHEAD_ITERATIONS = 3


def hold_rounds(is_held):
    """Make this process plan no round while `is_held(state, idle_workers)` is true."""
    plan_round = IterationRunner._plan_round

    def plan_unless_held(runner):
        return None if is_held(runner.state, runner.pool.list_candidates(set())) else plan_round(runner)

    IterationRunner._plan_round = plan_unless_held


class JobHold:
    """The limit is in a file, which the test writes and each coordinator reads before every round."""

    def __init__(self, path):
        self.final_iteration = math.inf
        self._path = path
        self.set_limit(0)

    def install(self):
        """Pass this as a coordinator's `inject_fault`."""
        hold_rounds(lambda state, workers: self._is_held(state.last_commit.iteration, workers))

    def set_limit(self, max_iteration, required_worker=None):
        """Allow rounds up to `max_iteration`, and only while `required_worker`, if any, is idle."""
        assert max_iteration < self.final_iteration, f"a limit of {max_iteration} would let the job end"
        temporary_path = self._path.with_suffix(".tmp")
        temporary_path.write_text(json.dumps([max_iteration, required_worker]))
        temporary_path.replace(self._path)

    def release(self):
        self._path.unlink(missing_ok=True)

    def allow_iterations(self, run, count=LOOKAHEAD_ITERATIONS):
        self.set_limit(run.iteration + count)

    def wait_for_iterations(self, run, count=3):
        """Allow a few more than `count`, so that the next fault can occur during an iteration."""
        target_iteration = run.iteration + count
        self.set_limit(target_iteration + LOOKAHEAD_ITERATIONS)
        _wait_for_commit(run, target_iteration)

    def wait_for_contribution(self, run, worker_key):
        """Run one iteration at a time, until a new one includes an update from that worker."""
        worker_name, start_iteration = run.local_cluster.get_worker_name(worker_key), run.iteration

        def try_next_iteration():
            self.set_limit(iteration := run.iteration + 1, worker_name)
            _wait_for_commit(run, iteration)
            return any(
                unit.worker == worker_name for unit in run.get_units() if unit.iteration > start_iteration
            )

        wait_until(try_next_iteration)

    def _is_held(self, iteration, workers):
        with suppress(FileNotFoundError):
            max_iteration, required_worker = json.loads(self._path.read_text())
            idle_names = [worker.name for worker in workers]
            return iteration >= max_iteration or required_worker not in (None, *idle_names)
        return False


def _wait_for_commit(run, iteration):
    wait_until(lambda: run.process.poll() is not None or run.iteration >= iteration)
    assert run.process.poll() is None, run.output
