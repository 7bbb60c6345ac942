"""The metrics token's scope, token transport for streams, and the absence of tokens from logs."""

import json
import logging

import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from tests.acceptance.process_control import restart_coordinator

METRICS_PATHS = ("/metrics", "/api/cluster/resources")


def enable_debug_logging():
    """As a recipe may do when the coordinator imports it."""
    logging.basicConfig(level=logging.DEBUG)


@pytest.fixture(scope="module")
def metrics_token(shared_service):
    return shared_service.start_command("token", "--metrics").wait().output.strip()


def open_stream(service, query="", **options):
    url = f"{service.settings.get_web_url().replace('http', 'ws')}/api/cluster/stream{query}"
    return connect(url, proxy=None, max_queue=None, **options)


def test_metrics_token_reads_only_demand_and_metrics(service, metrics_token):
    assert (
        service.send_request("GET", "/api/cluster/resources", token=metrics_token).json()["demand"]["cpu"]
        == 0
    )
    assert b"gradchord_worker_demand" in service.send_request("GET", "/metrics", token=metrics_token).data
    other_routes = [
        (method.upper(), path.format(id="a", run_id="a", path="summary.json"))
        for path, methods in service.call_api("/openapi.json")["paths"].items()
        for method in methods
        if path not in METRICS_PATHS
    ]
    assert len(other_routes) > 15
    for method, path in [*other_routes, ("GET", "/openapi.json"), ("GET", "/api/welcome")]:
        body = {"model": "mlp"} if method == "POST" else None
        assert service.send_request(method, path, body, token=metrics_token).status == 403, path
    with pytest.raises(InvalidStatus, match="403"), open_stream(service, f"?token={metrics_token}"):
        pass


def test_stream_accepts_token_as_subprotocol(service, metrics_token):
    with open_stream(
        service, subprotocols=["gradchord", f"bearer.{service.settings.get_api_token()}"]
    ) as stream:
        assert stream.subprotocol == "gradchord"
        assert json.loads(stream.recv(60))["owner"]
    for token in "wrong", metrics_token:
        subprotocols = ["gradchord", f"bearer.{token}"]
        with pytest.raises(InvalidStatus, match="403"), open_stream(service, subprotocols=subprotocols):
            pass


def test_web_server_logs_no_token_at_debug_level(service):
    restart_coordinator(service, enable_debug_logging)
    token = service.settings.get_api_token()
    with open_stream(service, f"?token={token}") as stream:
        assert json.loads(stream.recv(60))["owner"]
    assert service.send_request("GET", f"/api/jobs?token={token}", Authorization="").status == 401
    assert "DEBUG" in service.up_process.output
    assert token not in service.up_process.output
    service.close()  # unlike restart_coordinator, it allows the tracebacks that debug logging prints
    service.start()
