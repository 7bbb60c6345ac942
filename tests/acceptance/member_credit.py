"""Reading a member's row of the `leaderboard` view."""

from tests.support.processes import wait_until


def get_credit(service, handle):
    [row] = service.execute_sql("SELECT * FROM leaderboard WHERE handle = :handle", handle=handle)
    return row


def wait_for_more_credit(service, handle):
    """Two more units, since one may have been computed before the call."""
    initial_unit_count = get_credit(service, handle).units
    wait_until(lambda: get_credit(service, handle).units >= initial_unit_count + 2)
