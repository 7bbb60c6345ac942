"""`pytest --no-servers` skips each test at the call with which it would start a server.

There is no marker or list to maintain, and the skip also covers a server that a fixture starts.
"""

import socket
from pathlib import Path

import pytest

from tests.support.processes import ROOT, ManagedProcess

SERVER_PROGRAMS = {"celery", "coordinator", "gradchord"}
start_process = ManagedProcess.__init__


def pytest_addoption(parser):
    parser.addoption("--no-servers", action="store_true", help="skip the tests that start a server")


def skip_test(*_):
    pytest.skip("starts a server, and --no-servers is set")


def close_socket_and_skip(unbound_socket, _address):
    unbound_socket.close()
    skip_test()


def start_process_or_skip(process, command, *arguments, **options):
    if SERVER_PROGRAMS & {Path(word).name for word in command[:3]}:  # it may start servers of its own
        skip_test()
    start_process(process, command, *arguments, **options)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    with pytest.MonkeyPatch.context() as monkeypatch:
        # Unit tests start no server, but some listen on a socket or run a command that exits early.
        if item.config.getoption("--no-servers") and not item.path.is_relative_to(ROOT / "tests" / "unit"):
            monkeypatch.setattr(socket.socket, "bind", close_socket_and_skip)  # selecting a server's port
            monkeypatch.setattr(ManagedProcess, "__init__", start_process_or_skip)
        return (yield)
