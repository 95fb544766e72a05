import pytest

from tests.services.harness import shared_server


@pytest.fixture
def server(pytestconfig):
    return shared_server(pytestconfig)
