"""Retrying a connection to a service until it succeeds."""

import time
from collections.abc import Callable
from typing import Any

lazy import tenacity


def retry_until_success[T, E: Exception](
    operation: Callable[[], T], error_type: type[E], handle_error: Callable[[E], float]
) -> T:
    """Call `operation` until it does not raise `error_type`. `handle_error` returns the delay in seconds."""
    # tenacity imports Tornado, so a worker whose first attempt succeeds starts faster without it.
    try:
        return operation()
    except error_type as error:
        time.sleep(handle_error(error))

    def get_delay(state: Any) -> float:
        return handle_error(state.outcome.exception())

    return tenacity.Retrying(retry=tenacity.retry_if_exception_type(error_type), wait=get_delay)(operation)
