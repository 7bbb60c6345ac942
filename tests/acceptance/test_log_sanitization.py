"""The gateway's log contains no token, and a worker's log no control character."""

import pytest
import urllib3

LOGGING_RECIPE = r"""
import logging
from gradchord.models.classifiers import Mlp

class LoggingMlp(Mlp):
    def build(self):
        logging.getLogger("recipe").warning("class %s", "a\x1b[2J\u202e")
        return super().build()
"""


@pytest.mark.filterwarnings("ignore::urllib3.exceptions.InsecureRequestWarning")
def test_gateway_log_omits_url_of_failed_request(gateway_service):
    port, token = gateway_service.flags[1].removeprefix("--port="), "a-token-in-the-url"
    url = f"https://127.0.0.1:{port}/api/cluster/stream?token={token}"
    with urllib3.PoolManager(cert_reqs="CERT_NONE", retries=False) as http:
        assert http.request("GET", url, headers={"Content-Length": str(2**20)}).status == 413
    assert token not in (gateway_service.settings.home / "logs" / "nginx.log").read_text()


def test_worker_log_escapes_control_characters(gateway_service):
    (gateway_service.directory / "recipe.py").write_text(LOGGING_RECIPE)
    worker = gateway_service.add_worker("-Q", "cpu")
    gateway_service.submit({"model": "recipe.py:LoggingMlp", "dataset": "synthetic"})
    worker.wait_for_output("class a")
    assert r"class a\u001b[2J\u202e" in worker.output
