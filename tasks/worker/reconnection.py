"""Waiting for the broker at start-up and after a lost connection."""

import logging
import os
import subprocess
import sys
from typing import NoReturn

from redis import AuthenticationError, RedisError

from gradchord.config.errors import ServiceUnavailableError, UserError
from gradchord.config.settings import Settings, get_host_port
from gradchord.tasks.broker import connect_redis, uses_gateway
from gradchord.tasks.celery_internals import raise_if_shutdown_requested
from gradchord.tasks.gateway import get_gateway
from gradchord.tasks.retry import retry_until_success

RETRY_SECONDS = 0.5

log = logging.getLogger("gradchord")


def wait_for_redis(url: str, settings: Settings) -> None:
    """Block until Redis answers a ping, logging each distinct cause. Raise UserError if it never can."""
    last_message = ""

    def ping_redis() -> None:
        if last_message:
            raise_if_shutdown_requested()
            # The embedded Redis changes its port if that is in use, and a running app cannot change brokers.
            if settings.embeds_broker and settings.get_broker_url() != url:
                _restart_process()
        with connect_redis(url) as redis:
            redis.ping()

    def handle_error(error: RedisError) -> float:
        nonlocal last_message
        if (message := _diagnose_error(error, url, settings)) != last_message:
            log.warning("%s", last_message := message)
        return RETRY_SECONDS

    retry_until_success(ping_redis, RedisError, handle_error)
    if last_message:
        log.info("Connected.")


def _diagnose_error(error: RedisError, url: str, settings: Settings) -> str:
    """Return the message to log. Raise for rejected credentials, and restart if the broker URL changed."""
    if gateway := get_gateway():
        try:  # Redis rejects a member both just after a restart and when the invite is revoked
            if gateway.fetch_session().broker_url != url:
                _restart_process()
        except ServiceUnavailableError as cause:
            return f"Waiting, as {cause}."
        if uses_gateway(url):
            return f"Waiting for Redis behind the coordinator at {gateway.address}."
    elif settings.embeds_broker:
        return (
            f"Waiting for `python -m coordinator run` on this machine (GRADCHORD_HOME={settings.home}). "
            "To join a coordinator elsewhere, set GRADCHORD_INVITE."
        )
    elif isinstance(error, AuthenticationError):
        raise UserError(f"Redis at {get_host_port(url)} refused the password in GRADCHORD_BROKER_URL.")
    return f"Waiting for Redis at {get_host_port(url)}. {error}"


def _restart_process() -> NoReturn:
    command = [sys.executable, *sys.orig_argv[1:]]
    if os.name != "posix":  # on Windows, `execv` ends this process and detaches from the console
        os._exit(subprocess.call(command))
    os.execv(sys.executable, command)
