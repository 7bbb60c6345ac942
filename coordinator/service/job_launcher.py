"""Taking jobs from the queue: importing each one's data, then running it in a thread of its own."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

from gradchord.config.errors import GradchordError, ServiceUnavailableError
from gradchord.coordinator.domain.progress import Progress, format_metrics
from gradchord.coordinator.domain.records import FINAL_STATUSES, Job
from gradchord.coordinator.jobs.preparation import JobImporter
from gradchord.coordinator.jobs.runner import StopRequest
from gradchord.coordinator.postgres.commit_log import OwnershipLostError
from gradchord.coordinator.postgres.job_queue import REQUEST_REASONS, JobQueue, QueueEntry
from gradchord.coordinator.postgres.log_store import current_job
from gradchord.coordinator.service.runner_factory import RunnerFactory
from gradchord.coordinator.service.scheduler import Scheduler
from gradchord.coordinator.workers.state import explain_wait

MAX_CONCURRENT_IMPORTS = 2
OUTAGE_RETRY_SECONDS = 2
RECONCILE_SECONDS = 0.25
MAX_RECONCILE_CPU_FRACTION = 0.05
"""A long queue is read less often."""

log = logging.getLogger("gradchord")


@dataclass(frozen=True)
class JobScope:
    """The jobs that a coordinator runs: one job, one sweep's trials, or by default all."""

    job_id: str | None = None
    sweep_id: str | None = None
    expects_more_jobs: Callable[[], bool] = lambda: False


class JobLauncher:
    """One thread calls `poll_queue`."""

    def __init__(
        self,
        scope: JobScope,
        job_queue: JobQueue,
        importer: JobImporter,
        factory: RunnerFactory,
        scheduler: Scheduler,
    ) -> None:
        self._scope = scope
        self._job_queue = job_queue
        self._importer = importer
        self._factory = factory
        self._scheduler = scheduler
        self._jobs: dict[str, Job] = {}
        self._imports: dict[str, Future[None]] = {}
        self._runs: dict[str, Future[Progress] | Future[None]] = {}
        self._cancellations: dict[str, Future[None]] = {}
        self._cancel_executor = ThreadPoolExecutor(1, thread_name_prefix="cancel")
        self._is_closing = False
        self._next_reconcile_at = 0.0

    @property
    def is_busy(self) -> bool:
        return not all(future.done() for future in [*self._runs.values()])

    def launch_job(self, job: Job) -> Future[Progress]:
        """Run the scope's one job, without waiting for a worker. Its errors go to the caller."""
        self._scheduler.set_queue([job])
        self._runs[job.id] = future = _start_thread(self._run_job, job)
        return future

    def poll_queue(self) -> None:
        if time.monotonic() > self._next_reconcile_at and not self._is_closing:
            started_at = time.thread_time()
            self._reconcile_queue()
            interval = max(RECONCILE_SECONDS, (time.thread_time() - started_at) / MAX_RECONCILE_CPU_FRACTION)
            self._next_reconcile_at = time.monotonic() + interval
        for job in self._scheduler.assign_workers():
            if not (job.id in self._runs or self._is_closing or self._scope.job_id):
                self._runs[job.id] = _start_thread(self._isolate_errors(self._run_queued_job), job)

    def stop_jobs(self, request: StopRequest) -> None:
        """Launch no more jobs. Repeat the call while `is_busy`, because a runner may still be loading."""
        self._is_closing = True
        self._cancel_executor.shutdown(wait=False, cancel_futures=True)
        for runner in self._scheduler.runners.values():
            runner.stop(request)

    def _reconcile_queue(self) -> None:
        # Futures are checked first, so that the entries reflect all that a finished thread did.
        self._imports = {job_id: future for job_id, future in self._imports.items() if not future.done()}
        self._runs = {job_id: future for job_id, future in self._runs.items() if not future.done()}
        self._cancellations = {
            job_id: future for job_id, future in self._cancellations.items() if not future.done()
        }
        entries = self._job_queue.list_entries(job_id=self._scope.job_id, sweep_id=self._scope.sweep_id)
        self._load_jobs(entries)
        self._importer.retain_sweeps({job.sweep_id for job in self._jobs.values()})
        waiting = []
        for entry in entries:
            if entry.requested_status and (runner := self._scheduler.runners.get(entry.id)):
                runner.stop(StopRequest(entry.requested_status, REQUEST_REASONS[entry.requested_status]))
            elif entry.id in self._imports or entry.id in self._runs:
                continue
            elif entry.requested_status:
                self._apply_request(entry)
            elif entry.is_imported:
                waiting.append(entry)
            elif self._can_import(job := self._jobs[entry.id]):
                self._imports[job.id] = _start_thread(self._isolate_errors(self._import_job), job)
        runnable = [e for e in entries if e.is_imported and (not e.requested_status or e.id in self._runs)]
        expects_more_jobs = self._scope.expects_more_jobs() or not all(entry.is_imported for entry in entries)
        self._scheduler.set_queue(
            [self._jobs[entry.id] for entry in runnable], expects_more_jobs=expects_more_jobs
        )
        self._update_notes(waiting)

    def _load_jobs(self, entries: list[QueueEntry]) -> None:
        cached = {
            e.id: job for e in entries if (job := self._jobs.get(e.id)) and bool(job.dataset) == e.is_imported
        }
        missing_ids = [entry.id for entry in entries if entry.id not in cached]
        self._jobs = cached | (self._job_queue.get_jobs(missing_ids) if missing_ids else {})

    def _can_import(self, job: Job) -> bool:
        """A sweep's trials are imported one at a time, because they share their dataset."""
        if len(self._imports) >= MAX_CONCURRENT_IMPORTS:
            return False
        importing_sweep_ids = (
            self._jobs[job_id].sweep_id for job_id in self._imports if job_id in self._jobs
        )
        return job.sweep_id is None or job.sweep_id not in importing_sweep_ids

    def _apply_request(self, entry: QueueEntry) -> None:
        """For a job that is not running."""
        assert entry.requested_status
        if not (entry.requested_status == "CANCELLED" and entry.is_imported):
            self._job_queue.set_status(
                entry.id, entry.requested_status, REQUEST_REASONS[entry.requested_status]
            )
        elif entry.id not in self._cancellations:
            cancel = self._isolate_errors(self._factory.cancel_job)
            self._cancellations[entry.id] = self._cancel_executor.submit(cancel, self._jobs[entry.id])

    def _update_notes(self, waiting: list[QueueEntry]) -> None:
        workers = self._scheduler.registry.list_available(time.monotonic())
        note_by_key: dict[Hashable, str] = {}
        changed_ids_by_note = defaultdict(list)
        for entry in waiting:
            spec = self._jobs[entry.id].spec
            if (key := spec.scheduling_key) not in note_by_key:
                note_by_key[key] = explain_wait(spec, workers)
            if note_by_key[key] != entry.note:
                changed_ids_by_note[note_by_key[key]].append(entry.id)
        for note, job_ids in changed_ids_by_note.items():
            self._job_queue.set_note(job_ids, note)

    def _import_job(self, job: Job) -> None:
        self._job_queue.mark_imported(self._importer.import_job(job))

    def _run_job(self, job: Job) -> Progress:
        current_job.set(job.id)
        runner = self._factory.create_runner(job)
        with self._scheduler.register_runner(runner):
            try:
                runner.run()
            finally:
                with suppress(ServiceUnavailableError, OwnershipLostError):
                    self._factory.commit_log.save_progress(job, runner.progress)
        if runner.progress.status in FINAL_STATUSES:
            self._importer.garbage_collector.collect_if_due()
        return runner.progress

    def _run_queued_job(self, job: Job) -> None:
        log.info("Job %s (%s) starts. Its results go to %s", job.id, job.spec.name, job.output)
        progress = self._run_job(job)
        if progress.status != "QUEUED":  # as when the coordinator stops
            is_completed = progress.status == "COMPLETED"
            outcome = ", ".join(format_metrics(progress.metrics)) if is_completed else progress.note
            log.info("Job %s (%s) is %s: %s.", job.id, job.spec.name, progress.status, outcome)

    def _isolate_errors(self, action: Callable[[Job], None]) -> Callable[[Job], None]:
        """An error in `action` fails its job, and no other."""

        def run_isolated(job: Job) -> None:
            current_job.set(job.id)
            try:
                action(job)
            except ServiceUnavailableError, OwnershipLostError:
                time.sleep(OUTAGE_RETRY_SECONDS)  # the job stays in the queue, and is retried
            except (Exception, SystemExit) as error:
                is_expected = isinstance(error, GradchordError | OSError)
                reason = str(error).removeprefix(f"job {job.id} failed: ") if is_expected else repr(error)
                log.error("Job %s (%s) failed: %s", job.id, job.spec.name, reason, exc_info=not is_expected)
                with suppress(ServiceUnavailableError):
                    self._job_queue.fail_job(job.id, reason)

        return run_isolated


def _start_thread[Value](action: Callable[[Job], Value], job: Job) -> Future[Value]:
    """A daemon thread, because an executor's would block the process's exit after a second Ctrl-C."""
    future: Future[Value] = Future()

    def run_action() -> None:
        try:
            future.set_result(action(job))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run_action, name=f"job-{job.id}", daemon=True).start()
    return future
