"""Restarting a service's coordinator, and checking that processes have exited."""

import signal

import psutil


def restart_coordinator(service, inject_fault=None):
    service.up_process.send_signal(signal.SIGTERM)
    service.up_process.wait()
    service.start(inject_fault)


def has_exited(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
