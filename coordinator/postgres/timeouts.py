"""Timeouts for a hung server. Its kernel still acknowledges packets, so TCP timeouts never fire.

Without a wait callback, libpq would also block in C, where Python runs no signal handler.
"""

from selectors import EVENT_READ, EVENT_WRITE, DefaultSelector

import psycopg2
from psycopg2 import extensions

RESPONSE_TIMEOUT_SECONDS = 5
MAX_QUERY_SECONDS = 600
CONNECTION_OK = 0
"""libpq's status once a connection is established."""


class ResponseTimeoutError(psycopg2.OperationalError):
    pass


def wait_for_server(connection: extensions.connection) -> None:
    """psycopg2's wait callback. A slow query may continue for as long as the server accepts connections."""
    waited_seconds = 0
    while (state := connection.poll()) != extensions.POLL_OK:
        with DefaultSelector() as selector:  # the descriptor may change while connecting
            selector.register(
                connection.fileno(), EVENT_READ if state == extensions.POLL_READ else EVENT_WRITE
            )
            while not selector.select(RESPONSE_TIMEOUT_SECONDS):
                waited_seconds += RESPONSE_TIMEOUT_SECONDS
                is_connecting = connection.info.status != CONNECTION_OK
                if is_connecting or waited_seconds >= MAX_QUERY_SECONDS or not _is_responsive(connection):
                    raise ResponseTimeoutError(f"no response for {waited_seconds} s")


def _is_responsive(connection: extensions.connection) -> bool:
    try:
        psycopg2.connect(**connection.info.dsn_parameters, password=connection.info.password).close()
    except psycopg2.OperationalError as error:  # a refusal, such as too many clients, is a response
        return not isinstance(error, ResponseTimeoutError)
    return True
