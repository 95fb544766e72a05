"""Prefills of pictures and of robot prompts go through the same batch as other streams' decoding."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from foretell import Controller, ControlOptions, DescribeOptions, Describer, ModelOptions
from foretell.decoding.generation import Generation, Prefill
from tests.tiny_policy import observation, write_tiny_policy
from tests.tiny_vlm import picture, write_tiny_vlm

TINY = {"precision": "fp32", "device": "cpu", "threads": 1}


@pytest.fixture
def vision(tmp_path):
    options = DescribeOptions(max_tokens=64, draft="none")
    with Describer(ModelOptions(model=write_tiny_vlm(tmp_path), **TINY)) as describer:
        salts = map(str, range(4))  # so that nothing is cached

        def answer(seed):
            return describer.describe(picture(seed), options=options, cache_salt=next(salts)).text

        yield describer, describer._answerer.model.loop, answer


@pytest.fixture
def robot(tmp_path):
    options = ControlOptions(draft="none")
    with Controller(ModelOptions(model=write_tiny_policy(tmp_path / "policy"), **TINY)) as controller:
        yield (
            controller,
            controller._runner.loop,
            lambda seed: controller.act(observation(seed), options).actions,
        )


@pytest.mark.parametrize("modality", ["vision", "robot"])
def test_a_prefill_shares_a_pass_with_decoding_and_changes_neither_answer(modality, request, monkeypatch):
    pipeline, loop, answer = request.getfixturevalue(modality)
    alone, batches, decoding = [answer(0), answer(1)], [], threading.Event()

    def step(requests, step=loop.step):
        batches.append({type(r) for r in requests})
        if Generation in batches[-1]:  # the first stream's decoding waits here for the second's job
            decoding.set()
            while len(pipeline._engine._scheduler.tasks) < 2 and not second.done() and len(batches) == 2:
                time.sleep(0.001)
        step(requests)

    monkeypatch.setattr(loop, "step", step)
    with ThreadPoolExecutor() as threads:
        second = threads.submit(lambda: decoding.wait(60) and answer(1))
        assert [answer(0), second.result()] == alone
    assert alone[0] != alone[1]
    assert batches[:2] == [{Prefill}, {Generation}]
    assert {Prefill, Generation} in batches
