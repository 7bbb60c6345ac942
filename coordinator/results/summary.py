"""Writing summary.json and metrics.jsonl."""

import json
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from gradchord.config.files import write_atomically
from gradchord.coordinator.bucket.datasets import DatasetManifest
from gradchord.coordinator.domain.records import IterationRecord, Job, Status
from gradchord.coordinator.results.output_directory import OutputDirectory


def save_summary(
    output_directory: OutputDirectory,
    job: Job,
    dataset: DatasetManifest,
    record: IterationRecord,
    status: Status,
    warning: str | None = None,
) -> None:
    summary = {
        "status": status,
        "iterations": record.iteration,
        "dataset_size": dataset.size,
        **_get_totals(record),
        "skipped_files": dataset.skipped_files,
        "metrics": record.metrics,
        "warning": warning,
        "classes": dataset.info.classes,
        "job": job.spec.model_dump(mode="json"),
    }
    output_directory.write_summary(summary)


def save_metrics(
    output_directory: OutputDirectory, dataset: DatasetManifest, records: Iterable[IterationRecord]
) -> None:
    content = b"".join(_format_metrics_line(dataset, record) for record in records)
    write_atomically(output_directory.claim() / "metrics.jsonl", content)


def append_metrics(
    output_directory: OutputDirectory, dataset: DatasetManifest, record: IterationRecord
) -> None:
    with (output_directory.claim() / "metrics.jsonl").open("ab") as file:
        file.write(_format_metrics_line(dataset, record))


def _format_metrics_line(dataset: DatasetManifest, record: IterationRecord) -> bytes:
    assert record.tuning
    position = {"iteration": record.iteration, "epoch": round(record.samples_seen / dataset.size, 4)}
    values = position | _get_totals(record) | {"workers": record.workers} | asdict(record.tuning)
    return json.dumps(values | record.metrics).encode() + b"\n"


def _get_totals(record: IterationRecord) -> dict[str, Any]:
    return {
        "samples_seen": record.samples_seen,
        "steps": record.steps,
        "train_seconds": round(record.train_seconds, 3),
        "bytes_up": record.bytes_up,
        "bytes_down": record.bytes_down,
    }
