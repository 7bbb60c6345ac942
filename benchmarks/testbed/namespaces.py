"""Creating and entering network namespaces."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Namespace:
    name: str

    def enter(self) -> None:
        """Move this thread into the namespace. Threads and processes that it starts later inherit it."""
        with Path("/run/netns", self.name).open("rb") as handle:
            os.setns(handle, os.CLONE_NEWNET)

    @contextmanager
    def inside(self) -> Iterator[None]:
        with Path("/proc/thread-self/ns/net").open("rb") as original:
            self.enter()
            try:
                yield
            finally:
                os.setns(original, os.CLONE_NEWNET)

    def run(self, *commands: str) -> None:
        with self.inside():
            for command in commands:
                subprocess.run(command.split(), check=True)

    def set_sysctl(self, key: str, value: int) -> None:
        with self.inside():
            Path("/proc/sys/net", key).write_text(str(value))


@contextmanager
def create_namespace(name: str) -> Iterator[Namespace]:
    created = Namespace(f"gradchord-{os.getpid()}-{name}")
    subprocess.run(["ip", "netns", "add", created.name], check=True)
    try:
        yield created
    finally:
        subprocess.run(["ip", "netns", "delete", created.name], check=True)
