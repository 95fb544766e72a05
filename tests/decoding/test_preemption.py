"""KV rows that are allocated on demand: a full pool makes work wait, and changes no result."""

from dataclasses import replace

import pytest
import torch

from foretell import DescribeOptions, Describer, Message, ModelOptions
from foretell.decoding.drafters.suffix import SuffixDrafter
from foretell.decoding.engine import Engine
from foretell.decoding.generation import Generation, Prefill
from foretell.decoding.jobs import Decode
from foretell.decoding.loop import DecodeLoop
from foretell.kernels import Sampling
from foretell.models import cache
from foretell.vlm import answerer
from tests.decoding.helpers import FREE, decode, random_prompt, tiny_model
from tests.decoding.test_engine import results, together
from tests.tiny_vlm import picture, write_tiny_vlm


@pytest.fixture
def lost_rows(monkeypatch):
    """How many computed rows each preemption dropped."""
    lost, preempt = [], cache._preempt

    def counted(caches, rows):
        before = sum(each.length for each in caches)
        preempt(caches, rows)
        lost.append(before - sum(each.length for each in caches))

    monkeypatch.setattr(cache, "_preempt", counted)
    return lost


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_generations_that_outgrow_the_pool_give_the_tokens_that_they_give_alone(
    tmp_path, precision, lost_rows
):
    model = tiny_model(tmp_path, precision, rows=800, max_position_embeddings=800)
    loop, prompts = DecodeLoop(model, FREE), [random_prompt(seed, 10 + 20 * seed) for seed in range(4)]
    sampling = Sampling(temperature=1.0, seed=3)

    def write(prompt):
        state = model.reserve(800, on_demand=True)
        generation = Generation(
            state=state, prompt=prompt, max_tokens=250, sampling=sampling, drafter=SuffixDrafter()
        )
        yield Decode(loop, generation)
        model.release(state)
        return generation.output

    alone = [decode(model, prompt, 250, sampling=sampling)[0].output for prompt in prompts]
    with Engine() as engine:
        with together(engine):
            futures = [engine.submit(write(prompt)) for prompt in prompts]
        assert results(futures) == alone
    assert sum(lost_rows) > 0 and model.pool.used == 0


def test_a_preempted_prefill_keeps_each_token_s_features_once(tmp_path):
    model, tokens = tiny_model(tmp_path), random_prompt(0, 200)
    model.aux_layers, loop = [0], DecodeLoop(model, FREE, prefill_tokens=66)
    plain, preempted = (Prefill(model.reserve(200), tokens, num_queries=4) for _ in range(2))
    for _ in range(3):
        loop.step([preempted])
    preempted.state.cache.length = 100
    loop.run(plain, preempted)
    for kept in ("features", "queries"):
        torch.testing.assert_close(*(torch.cat(getattr(each, kept)) for each in (plain, preempted)))


@pytest.fixture
def describer(tmp_path, monkeypatch):
    """Its pool holds two conversations of the greatest length, as the default model's does."""
    monkeypatch.setattr(answerer, "KV_ROWS", 1024)
    model = write_tiny_vlm(tmp_path, max_position_embeddings=512)
    with Describer(ModelOptions(model=model, precision="fp32", device="cpu", threads=1)) as loaded:
        yield loaded


def test_long_answers_do_not_hold_up_a_short_one(describer):
    def job(max_tokens):
        options, pieces = DescribeOptions(max_tokens=max_tokens, draft="none"), []
        requests.append(answerer.AnswerRequest([("user", ["Why?"])], options, answerer.Meter()))
        yield from describer._answerer.answer(requests[-1], lambda delta: pieces.append(delta.text))
        return [len(request.output) for request in requests]

    requests = []
    with together(describer._engine):
        *_, short = [describer._engine.submit(job(max_tokens)) for max_tokens in (8192, 8192, 1)]
    assert max(short.result(60)) < 5


def test_answers_about_pictures_survive_preemption_and_so_do_their_cached_rows(describer, lost_rows):
    def ask(seed, salt):
        return describer.chat([Message("user", (picture(seed), "Why?"))], options, cache_salt=salt)

    options = DescribeOptions(max_tokens=300)
    alone = [list(ask(seed, "alone"))[-1].text for seed in range(4)]
    with together(describer._engine):
        streams = [ask(seed, "together") for seed in range(4)]
    assert [list(stream)[-1].text for stream in streams] == alone
    assert sum(lost_rows) > 0
    options = replace(options, max_tokens=20)
    again = list(ask(3, "together"))[-1]
    assert again.cached_tokens and alone[3].startswith(again.text)
