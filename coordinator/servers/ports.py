"""Keeping the embedded servers on the same ports from run to run, unless another process has bound one."""

import socket
from collections.abc import Iterable
from pathlib import Path

from gradchord.config.embedded_servers import (
    HOST,
    EmbeddedServerConfig,
    find_free_port,
    generate_secret,
    is_port_free,
)


def is_listening(port: int) -> bool:
    # Connect instead of binding, because a test bind would race with the server's own.
    try:
        socket.create_connection((HOST, port), timeout=1).close()
    except OSError:
        return False
    return True


def assign_free_ports(home: Path, fields: Iterable[str]) -> EmbeddedServerConfig:
    """Return the home's server config, after reassigning each port in `fields` that is in use."""
    saved_config = EmbeddedServerConfig.load(home)
    config = saved_config.model_copy()
    for field in fields:
        other_values = config.model_dump(exclude={field}).values()
        while (port := getattr(config, field)) in other_values or not is_port_free(port):
            setattr(config, field, find_free_port())
    if config.redis_port != saved_config.redis_port:
        # A waiting worker may have sent the old password to the process that now has the old port.
        config.redis_password = generate_secret()
    if config != saved_config:
        config.save(home)
    return config
