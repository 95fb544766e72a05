"""Which threads run which work, and at what priority."""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from foretell.api.modalities import Urgency
from foretell.kernels import select_backend
from tests.decoding.test_engine import clock, engine, results, together  # noqa: F401

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a niceness for each thread")


def niceness_of_slices(count):
    seen = set()
    for _ in range(count):
        assert torch.is_inference_mode_enabled()
        seen.add(os.nice(0))
        yield
    return seen


def test_background_jobs_are_nicer_except_while_urgent_ones_may_wait_for_them(engine, clock):  # noqa: F811
    def run(background):
        return engine.submit(niceness_of_slices(3), background=background)

    plain, nicer = {os.nice(0)}, {min(os.nice(0) + 3, 19)}
    engine.lower_background(3)
    assert results([run(True)]) == [nicer]
    assert results([run(False)]) == [plain]
    with together(engine):
        futures = [run(True), run(False)]
    assert results(futures) == [plain, plain]
    clock.now += 3
    assert results([run(True)]) == [nicer]


def test_the_kernels_workers_are_as_nice_as_their_caller():
    if "torch" in (backend := select_backend("cpu", "int8", 2)).name:
        pytest.skip("the C kernels are not available")
    layer, x = backend.linear(torch.randn(2048, 256)), torch.randn(32, 256)

    def run():
        assert torch.equal(layer(x), expected)
        others = set(map(int, os.listdir("/proc/self/task"))) - before - {threading.get_native_id()}  # noqa: PTH208
        return {os.getpriority(os.PRIO_PROCESS, thread) for thread in others}, os.nice(0)

    backend.claim_threads()
    expected, before = layer(x), set(map(int, os.listdir("/proc/self/task")))  # noqa: PTH208
    with ThreadPoolExecutor(1, initializer=os.nice, initargs=(1,)) as nicer:
        workers, caller = nicer.submit(run).result()
    assert caller in workers


@pytest.mark.parametrize(
    ("served", "niceness"),
    [(["vla", "asr"], [0, 10, 19]), (["tts", "vlm"], [0, 0, 10]), (["vlm"], [0, 0, 0])],
)
def test_only_work_that_has_a_more_urgent_neighbour_is_lowered(served, niceness):
    assert [urgency.niceness(served) for urgency in Urgency] == niceness
