"""Fault injection that needs more than an external signal."""

import os
import pkgutil
import signal
import socket
import threading
import time
from contextlib import suppress
from itertools import count
from urllib.parse import urlsplit

import time_machine

from gradchord.coordinator.iteration import overlap
from gradchord.coordinator.jobs.runner import JobRunner


def interrupt_job():
    """From a job's thread: send SIGINT, and block until the main thread has requested the job's stop.

    Without the wait, the job could commit another iteration first.
    """
    stop_requested, stop = threading.Event(), JobRunner.stop

    def stop_and_notify(runner, request):
        stop(runner, request)
        stop_requested.set()

    JobRunner.stop = stop_and_notify
    os.kill(os.getpid(), signal.SIGINT)
    stop_requested.wait()


def kill_after_call(method, call_count, number=signal.SIGKILL):
    """Signal this process when `method` (`module:Class.method`) has returned `call_count` times."""
    path, _, name = method.rpartition(".")
    owner, counter = pkgutil.resolve_name(path), count(1)
    original_method = getattr(owner, name)

    def call_and_signal(*arguments, **options):
        value = original_method(*arguments, **options)
        if next(counter) == call_count:
            if number == signal.SIGINT:
                interrupt_job()
            else:
                os.kill(os.getpid(), number)
        return value

    setattr(owner, name, call_and_signal)


def force_sparse_codecs(inject_fault=lambda: None):
    """On loopback, the planner would choose the densest codec for an overlapped job."""
    overlap.CODECS_BY_SIZE = ("sparse64",)
    inject_fault()


def set_clock_offset(offset_seconds):
    time_machine.travel(time.time() + offset_seconds).start()


class TcpProxy:
    """A proxy to a loopback server. While its event is cleared, connections stay open and carry no data."""

    def __init__(self, url):
        self.forwarding = threading.Event()
        self.forwarding.set()
        self._port = urlsplit(url).port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = url.replace(f":{self._port}", f":{self._listener.getsockname()[1]}")
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def close(self):
        self.forwarding.set()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept_connections(self):
        with suppress(OSError):
            while client := self._listener.accept()[0]:
                threading.Thread(target=self._serve_connection, args=(client,), daemon=True).start()

    def _serve_connection(self, client):
        with suppress(OSError), client, socket.create_connection(("127.0.0.1", self._port)) as server:
            for connection in client, server:
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            response_thread = threading.Thread(target=self._forward_bytes, args=(server, client), daemon=True)
            response_thread.start()
            self._forward_bytes(client, server)
            response_thread.join()

    def _forward_bytes(self, source, target):
        with suppress(OSError):
            while (data := source.recv(65_536)) and self.forwarding.wait():
                target.sendall(data)
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)
