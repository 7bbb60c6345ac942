"""Servers that keep their connections open but do not respond."""

import signal
from contextlib import contextmanager, suppress

import psutil
import pytest

from gradchord.config.errors import ServiceUnavailableError
from gradchord.coordinator.postgres import timeouts
from tests.acceptance.job_specs import ENDLESS_JOB


@contextmanager
def freeze_server(local_cluster, name):
    (server := local_cluster.get_server_process(name)).suspend()
    processes = [server, *server.children()]
    try:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.suspend()
        yield
    finally:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.resume()


@pytest.mark.parametrize(
    ("server", "label"), [("postgres", "Postgres"), ("redis", "Redis"), ("garage", "bucket")]
)
def test_frozen_server_is_reported_and_sigterm_stops_run(local_cluster, server, label):
    local_cluster.ensure_workers("cpu")
    run = local_cluster.start(ENDLESS_JOB)
    run.wait_for_iterations()
    with freeze_server(local_cluster, server):
        run.wait_for_output(f"waiting for a server: cannot use {label}")
        run.send_signal(signal.SIGTERM)
        run.wait(130)
    local_cluster.resume(run).wait_for_iterations()


def test_slow_query_may_exceed_response_timeout(local_cluster, monkeypatch):
    monkeypatch.setattr(timeouts, "RESPONSE_TIMEOUT_SECONDS", 1)
    assert local_cluster.execute_sql("SELECT 7 FROM pg_sleep(2.5)") == [(7,)]
    monkeypatch.setattr(timeouts, "MAX_QUERY_SECONDS", 1)
    with pytest.raises(ServiceUnavailableError, match="no response for 1 s"):
        local_cluster.execute_sql("SELECT 7 FROM pg_sleep(2.5)")
