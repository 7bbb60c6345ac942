"""Retrying a connection until it succeeds."""

import subprocess
import sys
from unittest.mock import Mock

import pytest

from gradchord.tasks.retry import retry_until_success


def test_each_error_is_handled_once_and_the_result_is_returned():
    errors = [ConnectionError(index) for index in range(3)]
    handle_error = Mock(return_value=0)
    assert (
        retry_until_success(Mock(side_effect=[*errors, "result"]), ConnectionError, handle_error) == "result"
    )
    assert [call.args[0] for call in handle_error.call_args_list] == errors


@pytest.mark.parametrize("error_type", [ValueError, SystemExit])
def test_other_exceptions_propagate(error_type):
    operation = Mock(side_effect=[ConnectionError, ConnectionError, error_type])
    with pytest.raises(error_type):
        retry_until_success(operation, ConnectionError, lambda error: 0)


def test_a_successful_first_attempt_does_not_import_tenacity():
    source = (
        "import sys; from gradchord.tasks.retry import retry_until_success; "
        "retry_until_success(int, OSError, print); print('tenacity' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", source], text=True).strip() == "False"
