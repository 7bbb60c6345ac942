"""A service with a populated database. SQL copies one real trial to create its jobs."""

import signal
from pathlib import Path

from benchmarks.importing import write_photos
from tests.support.service import ServiceProcess, get_loopback_flags

SIZES = {
    "jobs, all of one sweep": 100,
    "iterations, half of them in one job": 30_000,
    "log lines": 10_000,
    "members, from a roster": 100,
    "units credited to members": 10_000,
    "trials that `sweep` runs": 1,
    "trials in a posted sweep": 10,
    "images that `run` reads": 500,
    "images that `generate` samples": 64,
}
JOBS, ITERATIONS, LOG_LINES, MEMBERS, UNITS, TRIALS, POSTED_TRIALS, PHOTOS, GENERATED_IMAGES = SIZES.values()
TINY_JOB = {"model": {"name": "mlp", "width": 16}, "dataset": "synthetic", "hyperparameters": {"epochs": 1}}

COPY_JOBS = """
    INSERT INTO jobs (id, spec, dataset, output, status, coordinator, iteration, progress, sweep_id, trial)
    SELECT 'job' || n, spec, dataset, output, status, coordinator, iteration, progress, sweep_id, trial
    FROM jobs, generate_series(1, :count) AS n WHERE id = :job
"""
COPY_ITERATIONS = """
    INSERT INTO iterations (job_id, iteration, seen, steps, train_seconds, bytes_up, bytes_down, workers,
        tuning, metrics, timing, evaluated)
    SELECT id, n, seen, steps, n, bytes_up, bytes_down, workers, tuning, metrics, timing, n % 20 = 0
    FROM iterations, jobs, generate_series(1, CASE WHEN id = :job THEN :long ELSE :short END) AS n
    WHERE job_id = :job AND iterations.iteration = 1 AND sweep_id IS NOT NULL ON CONFLICT DO NOTHING
"""
INSERT_LOG_LINES = """
    INSERT INTO logs (job_id, source, level, message)
    SELECT CASE WHEN n % 10 = 0 THEN :job ELSE 'job' || n % :jobs END, 'coordinator', 'INFO', 'Line ' || n
    FROM generate_series(1, :count) AS n
"""
INSERT_UNITS = """
    INSERT INTO work_units (id, job_id, iteration, position, queue, spans, member, worker, samples,
        compute_seconds, counted_at, day)
    SELECT handle || '.' || n, 'job' || n % 50 + 1, n, 0, 'cpu', '[]', handle, handle, 512, 2, now(),
        current_date - n % 30
    FROM members, generate_series(1, :each) AS n
"""


class SeededService(ServiceProcess):
    def __init__(self, directory: Path, scale: int) -> None:
        super().__init__(directory, *get_loopback_flags())
        self.scale = scale
        self.job_id = self.sweep_id = ""
        write_photos(directory / "photos", PHOTOS * scale)
        for file, first_index in ("class.csv", 0), ("next-class.csv", MEMBERS * scale):
            rows = (
                f"Student {n},{n + 1},s{n}@example.org"
                for n in range(first_index, first_index + MEMBERS * scale)
            )
            (directory / file).write_text("\n".join(["Name,Student ID,Email", *rows]))

    def seed_database(self) -> None:
        """Call after `time_sweep`, whose first trial is the template."""
        [(self.job_id, self.sweep_id)] = self.execute_sql(
            "SELECT id, sweep_id FROM jobs WHERE trial->>'number' = '1'"
        )
        job_count, job = JOBS * self.scale, self.job_id
        self.start_command("invite", "--roster=class.csv").wait()
        self.execute_sql(COPY_JOBS, job=job, count=job_count - TRIALS * self.scale)
        self.execute_sql(
            COPY_ITERATIONS, job=job, long=ITERATIONS * self.scale // 2, short=ITERATIONS // JOBS // 2
        )
        self.execute_sql(INSERT_LOG_LINES, job=job, job_count=job_count, count=LOG_LINES * self.scale)
        self.execute_sql(INSERT_UNITS, each=UNITS // MEMBERS)
        self.execute_sql("ANALYZE")

    def stop(self) -> None:
        self.up_process.send_signal(signal.SIGTERM)
        self.up_process.wait()
