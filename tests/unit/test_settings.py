import pytest
import redis
from celery import Celery

from gradchord.config.errors import UserError
from gradchord.config.settings import Settings
from gradchord.tasks.broker import build_celery_settings


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("redis://:hunter2@host/0?db=3", "only rediss:// takes options"),
        ("redis://:hunter2@host/0?ssl_cert_reqs=required", "only rediss:// takes options"),
        ("rediss://host/0?password=hunter2", "only these: ssl_ca_certs"),
        ("rediss://:hunter2@host/0?ssl_cert_reqs=CERT_REQUIRED", "should be required or none"),
        ("rediss://:hunter2@host/0?ssl_check_hostname=0", "should be true or false"),
        ("rediss://:hunter2@host/0?ssl_cert_reqs=none&ssl_cert_reqs=required", "more than once"),
        ("rediss://:hunter2@host/0?ssl_ca_certs=/no/such/file", "a readable file"),
        ("REDISS://:hunter2@host/0", "should look like"),
        ("redis://:hunter2@host/zero", "/NUMBER"),
        ("redis://:hunter2;@host/0", "percent-encoded"),
        ("amqp://me:hunter2@host", "should look like redis://"),
    ],
)
def test_invalid_broker_url_is_rejected_without_its_password(monkeypatch, url, cause):
    monkeypatch.setenv("GRADCHORD_BROKER_URL", url)
    with pytest.raises(UserError, match=f"GRADCHORD_BROKER_URL: .*{cause}") as error:
        Settings.load()
    assert "hunter2" not in str(error.value)


def test_broker_flag_is_validated_like_the_variable(launch):
    worker = launch("celery", "-A", "tasks", "--broker=redis://127.0.0.1:1/0?db=3", "worker")
    assert "--broker or CELERY_BROKER_URL: only rediss://" in worker.wait(2).output


@pytest.mark.parametrize(
    ("query", "verifies_certificate", "verifies_hostname"),
    [
        ("", True, True),
        (f"ssl_ca_certs={__file__}", True, True),
        ("ssl_check_hostname=false", True, False),
        ("ssl_cert_reqs=none", False, False),
    ],
)
def test_tls_options_reach_broker_backend_and_client(
    monkeypatch, query, verifies_certificate, verifies_hostname
):
    monkeypatch.setenv("GRADCHORD_BROKER_URL", f"rediss://127.0.0.1:1/0?{query}")
    monkeypatch.setenv("CELERY_RESULT_BACKEND", "rpc://")
    url, app = Settings.load().get_broker_url(), Celery(set_as_current=False)
    app.conf.update(build_celery_settings(url))
    for connection in (
        redis.SSLConnection(**app.connection().ssl),
        redis.ConnectionPool(**app.backend.connparams).make_connection(),
        redis.ConnectionPool.from_url(url).make_connection(),
    ):
        assert bool(connection.cert_reqs) == verifies_certificate
        assert connection.check_hostname == verifies_hostname


def test_default_metrics_token_is_derived_from_api_token(tmp_path):
    metrics_token = Settings(home=tmp_path).get_metrics_token()
    assert metrics_token == Settings(home=tmp_path).get_metrics_token()
    assert Settings(home=tmp_path).get_api_token() not in metrics_token
    assert metrics_token != Settings(home=tmp_path, api_token="a" * 16).get_metrics_token()


def test_metrics_token_must_differ_from_api_token():
    with pytest.raises(UserError, match="GRADCHORD_METRICS_TOKEN must differ"):
        Settings(api_token="a" * 16, metrics_token="a" * 16).get_metrics_token()
