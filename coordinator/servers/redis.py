"""The embedded broker. Persistence is off, because Postgres is the source of truth."""

from pathlib import Path

from gradchord.config.embedded_servers import HOST, EmbeddedServerConfig
from gradchord.config.files import write_atomically
from gradchord.coordinator.servers.ports import is_listening
from gradchord.coordinator.servers.supervisor import ProcessSupervisor

CONFIG_TEMPLATE = """\
bind {host}
port {port}
requirepass {password}
save ""
appendonly no
maxmemory-clients 512mb
client-output-buffer-limit pubsub 256mb 0 0
proto-max-bulk-len 16mb
client-query-buffer-limit 32mb
"""


def start(
    supervisor: ProcessSupervisor, bin_directory: Path, directory: Path, server_config: EmbeddedServerConfig
) -> None:
    directory.mkdir(mode=0o700, exist_ok=True)
    config = CONFIG_TEMPLATE.format(
        host=HOST, port=server_config.redis_port, password=server_config.redis_password
    )
    write_atomically(directory / "redis.conf", config.encode(), private=True)
    supervisor.start("redis", [bin_directory / "redis-server", "redis.conf"], cwd=directory, server=True)


def wait_until_ready(supervisor: ProcessSupervisor, server_config: EmbeddedServerConfig) -> None:
    supervisor.wait_until("redis", lambda: is_listening(server_config.redis_port))
