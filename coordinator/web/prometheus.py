"""/metrics: gauges in the Prometheus text format."""

from collections.abc import Iterator, Mapping
from typing import Any

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.registry import Collector

from gradchord.coordinator.web.authorization import Principal
from gradchord.coordinator.web.cluster import get_resources
from gradchord.coordinator.web.context import Context, ContextDep, MetricsPrincipalDep

router = APIRouter(tags=["cluster"])


@router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
def get_prometheus_metrics(context: ContextDep, principal: MetricsPrincipalDep) -> Response:
    return Response(generate_latest(ClusterCollector(context, principal)), media_type=CONTENT_TYPE_LATEST)


class ClusterCollector(Collector):
    def __init__(self, context: Context, principal: Principal) -> None:
        self._resources = get_resources(context, principal)
        self._jobs = context.queries.list_jobs(0, 200, ("RUNNING", "RECOVERING")).items

    def collect(self) -> Iterator[Gauge]:
        totals, jobs = self._resources, self._jobs
        yield _build_gauge(
            "jobs", "Jobs by status.", ["status"], {(key,): count for key, count in totals.jobs.items()}
        )
        yield _build_gauge(
            "workers",
            "Available workers.",
            ["queue"],
            {(key,): count for key, count in totals.queues.items()},
        )
        yield _build_gauge("busy_workers", "Workers with an assigned work unit.", [], {(): totals.busy})
        demand = {(queue,): count for queue, count in totals.demand.items()}
        yield _build_gauge("worker_demand", "Workers that the active jobs could use.", ["queue"], demand)
        for name, description in (
            ("iteration", "Iterations committed."),
            ("epochs_done", "Epochs completed."),
            ("samples_per_second", "Recent rate of committed samples per second."),
        ):
            values = {(job.id, job.name): getattr(job, name) or 0 for job in jobs}
            yield _build_gauge(f"job_{name}", description, ["job_id", "name"], values)
        metrics = {(job.id, job.name, key): value for job in jobs for key, value in job.metrics.items()}
        yield _build_gauge(
            "job_metric", "Latest losses and evaluation.", ["job_id", "name", "metric"], metrics
        )


def _build_gauge(name: str, description: str, labels: list[str], values: Mapping[Any, float]) -> Gauge:
    gauge = Gauge(f"gradchord_{name}", description, labels=labels)
    for key, value in values.items():
        gauge.add_metric(key, value)
    return gauge
