"""Running a container's command, with its variables, as a plain process on loopback."""

import re
from collections import defaultdict

import urllib3

from gradchord.config.embedded_servers import find_free_port
from tests.support.processes import BIN, ManagedProcess, build_environment

PORTS = re.compile(r"\b(3900|3901|3903|5432|5555|6379|7443|8080)\b")


class Network:
    """Simulates one network namespace: each fixed port is mapped to a free one."""

    def __init__(self):
        self.ports = defaultdict(find_free_port)

    def localize(self, text):
        return PORTS.sub(lambda port: str(self.ports[int(port[0])]), text).replace("0.0.0.0", "127.0.0.1")

    def get(self, url, **options):
        """Skip certificate verification, like a kubelet or KEDA. Return None if nothing listens."""
        with urllib3.PoolManager(cert_reqs="CERT_NONE", retries=False) as http:
            try:
                return http.request("GET", self.localize(url), **options)
            except urllib3.exceptions.NewConnectionError:
                return None


class Containers:
    def __init__(self, directory):
        self.directory, self._programs = directory, []

    def start(self, name, command, variables):
        program, *arguments = command
        program = {"gradchord": "coordinator", "python": BIN / "python", "sh": "/bin/sh"}.get(
            program, program
        )
        env = build_environment(self.directory / f"state-{name}", **variables)
        env["PATH"] = f"{BIN}:{env['PATH']}"
        self._programs.append(ManagedProcess([program, *arguments], self.directory, env))
        return self._programs[-1]

    def close(self):
        for program in reversed(self._programs):
            program.kill()
