"""The supported Garage releases differ in their admin API. A wrapper emulates the later signatures."""

import sys

import pytest

from gradchord.config.errors import GradchordError
from gradchord.coordinator.servers import garage
from gradchord.coordinator.servers.binaries import install_binaries
from gradchord.coordinator.servers.embedded import run_embedded_servers
from tests.acceptance.test_embedded_servers import build_settings, open_s3_client

# For `struct_endpoints`, the request is a struct with optional fields: `{}` parses, and `null` does not.
WRAPPER_SCRIPT = """\
#!{python}
import os, subprocess, sys

command = [{garage!r}, *sys.argv[1:]]
if sys.argv[1] != "json-api" or sys.argv[2] not in {struct_endpoints!r}:
    os.execv(command[0], command)
if (sys.stdin.read() if sys.argv[3:] == ["-"] else "null") == "null":
    sys.exit(f"Error: JSON error: invalid type: null, expected struct {{sys.argv[2]}}Request")
sys.exit(subprocess.run(command, input=b"null").returncode)
"""


@pytest.mark.parametrize(
    "struct_endpoints",
    [("ListKeys", "ListBuckets"), ("ListKeys", "ListBuckets", "GetClusterLayout", "GetClusterStatus")],
    ids=["as-in-2.5", "all-endpoints"],
)
def test_first_start_succeeds_when_endpoints_reject_null(tmp_path, monkeypatch, struct_endpoints):
    wrapper_path, real_garage = tmp_path / "garage", str(install_binaries(print) / "garage")
    wrapper_path.write_text(
        WRAPPER_SCRIPT.format(python=sys.executable, garage=real_garage, struct_endpoints=struct_endpoints)
    )
    wrapper_path.chmod(0o755)
    call_admin_api = garage.call_admin_api
    monkeypatch.setattr(garage, "call_admin_api", lambda _, *arguments: call_admin_api(tmp_path, *arguments))

    settings = build_settings(tmp_path / "home", "s3_bucket")
    with run_embedded_servers(settings, print), open_s3_client(settings.get_s3_config()) as client:
        client.put_object(Bucket="gradchord", Key="key", Body=b"value")
        assert client.get_object(Bucket="gradchord", Key="key")["Body"].read() == b"value"
        [bucket] = call_admin_api(tmp_path, settings.home / "garage", "ListBuckets", {})
        assert bucket["globalAliases"] == ["gradchord"]


def test_failed_lookup_is_not_treated_as_missing_key(tmp_path, monkeypatch):
    call_admin_api = garage.call_admin_api

    def fail_lookup(binary_directory, data_directory, endpoint, request):
        assert endpoint != "ImportKey"
        request = {"id": 1} if endpoint == "GetKeyInfo" else request
        return call_admin_api(binary_directory, data_directory, endpoint, request)

    monkeypatch.setattr(garage, "call_admin_api", fail_lookup)
    with (
        pytest.raises(GradchordError, match="garage refused GetKeyInfo"),
        run_embedded_servers(build_settings(tmp_path, "s3_bucket"), print),
    ):
        pass
