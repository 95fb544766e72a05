import threading

import pytest

from foretell import Describer, ModelOptions
from foretell.decoding.generation import Prefill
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
    """A semaphore, of which each decoding pass takes one. It starts empty."""
    permits, loop = threading.Semaphore(0), describer._answerer.model.loop

    def step(requests, step=loop.step):
        if not all(isinstance(request, Prefill) for request in requests):
            permits.acquire()
        step(requests)

    monkeypatch.setattr(loop, "step", step)
    yield permits
    permits.release(10**6)
