import threading

import pytest

from foretell import Describer, ModelOptions
from tests.tiny_vlm import write_tiny_vlm


@pytest.fixture
def describer(tmp_path):
    """A tiny model with empty caches. All of its KV memory must come back."""
    options = ModelOptions(model=write_tiny_vlm(tmp_path / "vlm"), precision="fp32", device="cpu", threads=1)
    with Describer(options) as loaded:
        yield loaded
    assert loaded._answerer.model.decoder.pool.used == 0


@pytest.fixture
def passes(describer, monkeypatch):
    """A semaphore, of which each of the decoder's passes takes one. It starts empty."""
    permits, loop = threading.Semaphore(0), describer._answerer._loop
    step = loop.step
    monkeypatch.setattr(loop, "step", lambda generations: permits.acquire() and step(generations))
    yield permits
    permits.release(10**6)
