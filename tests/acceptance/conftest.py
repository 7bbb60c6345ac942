import pytest

from tests.acceptance.job_hold import JobHold
from tests.support.service import get_loopback_flags, run_service


@pytest.fixture(scope="module")
def shared_service():
    with run_service() as service:
        yield service


@pytest.fixture
def service(shared_service):
    """`gradchord up`. Its workers stay running between the tests of a module."""
    yield shared_service
    shared_service.cancel_all_jobs()


@pytest.fixture(scope="module")
def shared_gateway_service():
    with run_service(*get_loopback_flags()) as service:
        yield service


@pytest.fixture
def gateway_service(shared_gateway_service):
    """`gradchord up` with the member gateway on loopback. Each test starts without workers."""
    yield shared_gateway_service
    shared_gateway_service.cancel_all_jobs()
    shared_gateway_service.ensure_workers(0)


@pytest.fixture
def hold(tmp_path_factory):
    job_hold = JobHold(tmp_path_factory.mktemp("hold") / "hold.json")
    yield job_hold
    job_hold.release()
