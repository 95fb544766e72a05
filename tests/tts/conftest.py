import pytest

from tests.tiny_speech import write_tiny_voice


@pytest.fixture(scope="package")
def voice(tmp_path_factory):
    return write_tiny_voice(tmp_path_factory.mktemp("voice"))
