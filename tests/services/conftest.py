import httpx2
import pytest

from foretell import Client
from tests.services.harness import shared_server


@pytest.fixture(scope="module")
def server(pytestconfig):
    return shared_server(pytestconfig)


@pytest.fixture(scope="module")
def own(server):
    """Foretell's client, whose results every adapter must give."""
    with Client(server.grpc_address) as client:
        yield client


@pytest.fixture(scope="module")
def http(server):
    with httpx2.Client(base_url=f"http://{server.http_address}", trust_env=False, timeout=120) as client:
        yield client
