"""The embedded object store: one Garage node with one bucket."""

import json
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Any

from gradchord.config.embedded_servers import HOST, EmbeddedServerConfig
from gradchord.config.errors import GradchordError
from gradchord.config.files import sync_path, write_atomically
from gradchord.coordinator.servers.ports import is_listening
from gradchord.coordinator.servers.supervisor import ProcessSupervisor

BUCKET = "gradchord"

# SQLite, because LMDB is either unsafe in a power failure or, when it syncs, several times slower.
CONFIG_TEMPLATE = """\
metadata_dir = "meta"
data_dir = "data"
replication_factor = 1
db_engine = "sqlite"
metadata_fsync = true
data_fsync = true
compression_level = "none"
block_size = "4M"
block_ram_buffer_max = "64M"
rpc_bind_addr = "{host}:{rpc_port}"
rpc_public_addr = "{host}:{rpc_port}"
rpc_secret = "{rpc_secret}"

[s3_api]
api_bind_addr = "{host}:{s3_port}"
s3_region = "garage"
"""

ENV = {
    "GARAGE_CONFIG_FILE": "garage.toml",
    "RUST_LOG": "warn,garage_net=off",  # by default it logs every presigned URL, and our port probes
    "NO_COLOR": "1",
}


class ResourceNotFoundError(GradchordError):
    """The admin API answered with status 404."""


def start(
    supervisor: ProcessSupervisor, bin_directory: Path, directory: Path, server_config: EmbeddedServerConfig
) -> None:
    directory.mkdir(mode=0o700, exist_ok=True)
    config = CONFIG_TEMPLATE.format(
        host=HOST,
        s3_port=server_config.s3_port,
        rpc_port=server_config.garage_rpc_port,
        rpc_secret=server_config.garage_rpc_secret,
    )
    write_atomically(directory / "garage.toml", config.encode(), private=True)
    # Garage would wait for idle clients to disconnect. SIGKILL loses no acknowledged write.
    supervisor.start(
        "garage", [bin_directory / "garage", "server"], env=ENV, cwd=directory, server=True, grace=0.3
    )


def wait_and_configure(
    supervisor: ProcessSupervisor, bin_directory: Path, directory: Path, server_config: EmbeddedServerConfig
) -> None:
    """Wait for the node, then create its layout, access key and bucket if they are missing."""
    ports = server_config.garage_rpc_port, server_config.s3_port
    supervisor.wait_until("garage", lambda: all(map(is_listening, ports)))

    def call_api(endpoint: str, **request: object) -> Any:
        return call_admin_api(bin_directory, directory, endpoint, request)

    def find_resource(endpoint: str, **request: object) -> Any:
        with suppress(ResourceNotFoundError):
            return call_api(endpoint, **request)

    layout = call_api("GetClusterLayout")
    if not layout["roles"]:
        node_id = call_api("GetClusterStatus")["nodes"][0]["id"]
        # Capacity is a weight among nodes, not a limit.
        call_api(
            "UpdateClusterLayout", roles=[{"id": node_id, "zone": "home", "capacity": 1 << 40, "tags": []}]
        )
        call_api("ApplyClusterLayout", version=layout["version"] + 1)
        for name in "node_key", "node_key.pub", "cluster_layout":
            sync_path(directory / "meta" / name)  # Garage cannot find its data without these
    key_id = server_config.s3_key_id
    key_info = find_resource("GetKeyInfo", id=key_id, showSecretKey=False) or call_api(
        "ImportKey", accessKeyId=key_id, secretAccessKey=server_config.s3_secret, name=BUCKET
    )
    if not key_info["buckets"]:
        bucket = find_resource("GetBucketInfo", globalAlias=BUCKET) or call_api(
            "CreateBucket", globalAlias=BUCKET
        )
        permissions = {"read": True, "write": True, "owner": True}
        call_api("AllowBucketKey", bucketId=bucket["id"], accessKeyId=key_id, permissions=permissions)


def call_admin_api(bin_directory: Path, directory: Path, endpoint: str, request: dict[str, object]) -> Any:
    """Call Garage's admin API through its RPC port. `request` goes to stdin, as it may contain a secret."""
    result = _run_json_api(bin_directory, directory, endpoint, request or None)
    # An endpoint without parameters accepts only `null`, and only `{}` once a release adds optional ones.
    if not request and "invalid type: null" in result.stderr:
        result = _run_json_api(bin_directory, directory, endpoint, {})
    if result.returncode != 0:
        error_type = ResourceNotFoundError if "(404)" in result.stderr else GradchordError
        raise error_type(f"garage refused {endpoint}: {' '.join(result.stderr.split())}")
    return json.loads(result.stdout)


def _run_json_api(
    bin_directory: Path, directory: Path, endpoint: str, payload: object
) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            [bin_directory / "garage", "json-api", endpoint, "-"],
            input=json.dumps(payload),
            env=ENV,
            cwd=directory,
            capture_output=True,
            text=True,
            timeout=60,
        )
    except subprocess.TimeoutExpired:
        raise GradchordError(f"garage did not answer {endpoint}.") from None
