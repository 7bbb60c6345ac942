"""Stop signals and process exit."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

SIGHUP = getattr(signal, "SIGHUP", None)  # not defined on Windows
EXIT_TIMEOUT_SECONDS = 5


def set_stop_handler(handler: Callable[..., None] | int) -> None:
    signal.signal(signal.SIGINT, handler)
    signal.signal(signal.SIGTERM, handler)
    if SIGHUP and signal.getsignal(SIGHUP) != signal.SIG_IGN:  # nohup sets SIG_IGN
        signal.signal(SIGHUP, handler)


def raise_interrupt(*_: object) -> None:
    raise KeyboardInterrupt


def exit_with_parent() -> None:
    """Initialize a pool process so that it ignores Ctrl-C and does not outlive a killed parent."""

    def wait_for_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent
        parent.join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=wait_for_parent, daemon=True).start()


def start_exit_timer(exit_status: int) -> None:
    """Force the process to exit if the interpreter's shutdown exceeds EXIT_TIMEOUT_SECONDS.

    Shutdown joins all executor threads, and one that uses an unresponsive server can block for minutes.
    """
    for stream in filter(None, (sys.stdout, sys.stderr)):  # os._exit does not flush
        with suppress(OSError, ValueError):  # the terminal or the pipe may be closed
            stream.flush()
    timer = threading.Timer(EXIT_TIMEOUT_SECONDS, os._exit, [exit_status])
    timer.daemon = True
    timer.start()
