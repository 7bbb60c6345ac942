"""Timing each API route on loopback. A read-only route reports the median of several requests."""

import json
import time
from functools import partial

from starlette.routing import Mount
from websockets.sync.client import connect

from benchmarks.timings.seed_data import POSTED_TRIALS, TINY_JOB, SeededService
from benchmarks.timings.timer import Timer
from gradchord.config.invite import Invite, generate_member_secret, hash_secret
from gradchord.coordinator.web.app import create_app
from tests.support.processes import wait_until

REPEAT_COUNT = 5


def list_names() -> set[str]:
    route_names, routes = set(), list(create_app(None).routes)
    while routes:
        route = routes.pop()
        if included := getattr(route, "original_router", None):
            routes += included.routes
        elif isinstance(route, Mount):
            route_names.add(f"GET {route.path}/{{file}}")
        else:
            route_names |= {f"{method} {route.path_format}" for method in getattr(route, "methods", ["WS"])}
    return route_names


def time_all(service: SeededService, timer: Timer) -> None:
    def time_request(
        row: str,
        body: object = None,
        *,
        token: str | None = None,
        repeat_count: int = REPEAT_COUNT,
        **parameters: str,
    ):
        parameters = {"id": service.job_id, "run_id": service.job_id} | parameters
        method, path = row.format(**parameters).split()
        return timer.time_call(
            row.partition("?")[0],
            f"`{row}`",
            partial(_send_request, service, method, path, body, token),
            repeat_count,
        )

    for path in "/", "/healthz", "/openapi.json", "/metrics", "/api/members", "/api/sweeps":
        time_request(f"GET {path}")
    time_request("GET /static/{file}", file="main.js")
    time_request("GET /plotly/{file}", file="plotly.min.js")
    for path in "?limit=200", "/{id}", "/{id}/logs", "/{id}/metrics", "/{id}/metrics?points=500":
        time_request(f"GET /api/jobs{path}")
    for path in "cluster/workers", "cluster/resources", "experiments?limit=200", "experiments/{run_id}":
        time_request(f"GET /api/{path}")
    time_request("GET /api/experiments/{run_id}/artifacts/{path}", path="model.safetensors")
    time_request(
        "POST /api/experiments/compare", {"run_ids": [service.job_id, *(f"job{n}" for n in range(1, 20))]}
    )
    time_request("GET /api/sweeps/{id}", id=service.sweep_id)
    for route in "/api/jobs/{id}/stream", "/api/cluster/stream":
        timer.record_duration(
            f"WS {route}", f"`WS {route}`, to its first message", _time_stream(service, route)
        )
    time_request("GET /api/welcome", token=Invite.parse(service.create_invite("Visitor")).secret)

    # Join requests require `--lan`, which would also advertise this cluster on the real network.
    service.execute_sql("UPDATE gate SET lan = true")
    time_request(
        "POST /api/join",
        {"name": "Pi", "digest": hash_secret(secret := generate_member_secret())},
        repeat_count=1,
    )
    time_request("GET /api/join", token=secret)
    service.execute_sql("UPDATE gate SET lan = false")

    unschedulable_job = TINY_JOB | {"resources": {"queues": "pi"}}
    job_id = json.loads(time_request("POST /api/jobs", unschedulable_job, repeat_count=1))["id"]
    service.wait_for_job(job_id, lambda job: job["imported"])
    time_request("POST /api/jobs/{id}/pause", id=job_id, repeat_count=1)
    service.wait_for_job(job_id, lambda job: job["status"] == "PAUSED")
    time_request("POST /api/jobs/{id}/resume", id=job_id, repeat_count=1)
    time_request("DELETE /api/jobs/{id}", id=job_id, repeat_count=1)
    grid = {"hyperparameters.seed": list(range(POSTED_TRIALS * service.scale))}
    sweep_id = json.loads(
        time_request("POST /api/sweeps", {"job": unschedulable_job, "grid": grid}, repeat_count=1)
    )["id"]
    time_request("DELETE /api/sweeps/{id}", id=sweep_id, repeat_count=1)
    wait_until(lambda: not service.call_api("/api/jobs?status=QUEUED")["items"])


def _send_request(service: SeededService, method: str, path: str, body: object, token: str | None) -> bytes:
    response = service.send_request(method, path, body, token)
    assert response.status < 300, (path, response.data)
    return response.data


def _time_stream(service: SeededService, route: str) -> float:
    """Timed once, because a second viewer within one second would get the cached message."""
    url = service.settings.get_web_url().replace("http", "ws") + route.format(id=service.job_id)
    headers = {"Authorization": f"Bearer {service.settings.get_api_token()}"}
    start_time = time.perf_counter()
    with connect(url, additional_headers=headers, proxy=None, max_queue=None) as socket:
        socket.recv(60)
        return time.perf_counter() - start_time
