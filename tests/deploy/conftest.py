import pytest

from tests.deploy.hosted import run_hosted_servers


@pytest.fixture(scope="session")
def hosted():
    with run_hosted_servers() as variables:
        yield variables
