"""No drafter, batch or earlier use of the pool changes a stream's tokens."""

import json
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from foretell.decoding.drafters.grammar import GrammarDrafter
from foretell.decoding.drafters.hypothesis import HypothesisDrafter
from foretell.decoding.drafters.jacobi import JacobiDrafter
from foretell.decoding.drafters.merged import MergedDrafter
from foretell.decoding.drafters.model import Follower, ModelDrafter, SampledDrafter
from foretell.decoding.drafters.recycling import RecyclingDrafter
from foretell.decoding.drafters.suffix import SuffixDrafter
from foretell.decoding.generation import StopPolicy
from foretell.decoding.loop import PREFILL_TOKENS, DecodeLoop
from foretell.kernels import Sampling
from tests.decoding.grammars import END, SCHEMA, tiny_compiler
from tests.decoding.helpers import (
    CPU_LIKE,
    FREE,
    RandomTrees,
    StopWhen,
    decode,
    random_prompt,
    start,
    tiny_model,
)
from tests.tiny_llama import VOCABULARY

GREEDY, SAMPLED = Sampling(), Sampling(temperature=0.7, seed=11)


@pytest.fixture(scope="module", params=["fp32", "int8"])
def model(request, tmp_path_factory):
    model = tiny_model(tmp_path_factory.mktemp("target"), request.param)
    if request.param == "int8" and not model.backend.name.startswith("native"):
        pytest.skip("in int8 only the C kernels promise the same tokens")
    return model


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("small"), rows=8192, noise=0.1)


def assert_same(model, generation, plain, int8_tolerance=0.0):
    assert generation.output == plain.output
    tolerance = int8_tolerance if model.backend.precision == "int8" else 1e-3
    assert generation.logprobs == pytest.approx(plain.logprobs, abs=tolerance, rel=0)


def garble(output):
    """With a token changed, one missing and one added."""
    return [*output[:9], 0, *output[10:20], *output[21:40], 1, *output[40:]]


def follower(small):
    return Follower(small, small.reserve(160), VOCABULARY)


DRAFTERS = {
    "suffix": lambda prompt, output, small: SuffixDrafter(),
    "recycling": lambda prompt, output, small: RecyclingDrafter(),
    "jacobi": lambda prompt, output, small: JacobiDrafter(),
    "started jacobi": lambda prompt, output, small: JacobiDrafter(garble(output), len(prompt)),
    "hypothesis": lambda prompt, output, small: HypothesisDrafter(garble(output), len(prompt)),
    "model": lambda prompt, output, small: ModelDrafter(follower(small), step_cost=0.2),
    "sampled": lambda prompt, output, small: SampledDrafter(follower(small), SAMPLED),
    "merged": lambda *known: MergedDrafter(*(make(*known) for make in list(DRAFTERS.values())[:-1])),
}


@pytest.mark.parametrize("sampling", [GREEDY, SAMPLED], ids=["greedy", "sampled"])
@pytest.mark.parametrize("name", DRAFTERS)
def test_a_drafter_saves_passes_and_changes_nothing(model, small, name, sampling):
    prompt = random_prompt(0, 12)
    plain, plain_passes = decode(model, prompt, 96, sampling=sampling)
    drafter = DRAFTERS[name](prompt, plain.output, small)
    drafted, passes = decode(model, prompt, 96, sampling=sampling, drafter=drafter)
    assert_same(model, drafted, plain)
    assert passes < plain_passes or name == "jacobi"  # from no guess, it finds little in random weights


@settings(max_examples=30)
@given(
    seed=st.integers(0, 2**16),
    length=st.integers(1, 20),
    max_tokens=st.integers(1, 24),
    spare=st.sampled_from([0, 1, 5, 40]),
    sampling=st.sampled_from([GREEDY, SAMPLED]),
    cost=st.sampled_from([FREE, CPU_LIKE]),
)
def test_adversarial_trees_change_nothing(model, seed, length, max_tokens, spare, sampling, cost):
    prompt = random_prompt(seed, length)
    plain, _ = decode(model, prompt, max_tokens, sampling=sampling)
    drafter = RandomTrees(plain.tokens, seed)
    drafted, _ = decode(model, prompt, max_tokens, cost, spare=spare, sampling=sampling, drafter=drafter)
    assert_same(model, drafted, plain)


@pytest.mark.parametrize("seed", range(3))
def test_streams_that_join_and_leave_get_their_own_tokens(model, seed):
    streams = []
    for index, (length, max_tokens) in enumerate(
        [(3, 40), (150, 6), (1, 12), (40, 25), (7, 3), (20, 30)] * 2
    ):
        sampling = Sampling(temperature=0.8, seed=index) if index % 3 == 0 else GREEDY
        prompt = random_prompt(100 * seed + index, length)
        streams.append(decode(model, prompt, max_tokens, sampling=sampling)[0])
    model.pool.tensor.fill_(torch.nan)

    loop, running, places, widest = DecodeLoop(model, FREE), {}, [], 0
    while streams or running:
        if streams and len(running) < 4:
            alone = streams.pop()
            drafter = RandomTrees(alone.tokens, seed) if len(streams) % 2 else None
            joining = start(model, alone.prompt, alone.max_tokens, sampling=alone.sampling, drafter=drafter)
            running[joining] = alone
            places.append(joining.state.cache.start)
        widest = max(widest, len(running))
        loop.step(list(running))
        for generation in [g for g in running if g.finished]:
            # Beside a sampled stream, a greedy one's equal logits are summed by another kernel.
            assert_same(model, generation, running.pop(generation), int8_tolerance=1e-5)
            model.release(generation.state)
    assert widest == 4
    assert len(set(places)) < len(places), "no stream reused another's rows"


def test_a_logit_rule_sees_each_node_s_own_history(model):
    def never_repeat(logits, output, draft):
        for row in range(len(logits)):
            logits[row, output + draft.path(row - 1)] = -torch.inf

    prompt = random_prompt(1, 5)
    plain, plain_passes = decode(model, prompt, 60, logit_rule=never_repeat)
    assert len(set(plain.output)) == 60 > len(set(decode(model, prompt, 60)[0].output))
    drafter = MergedDrafter(RandomTrees(plain.tokens, 0), RecyclingDrafter())
    drafted, passes = decode(model, prompt, 60, logit_rule=never_repeat, drafter=drafter)
    assert_same(model, drafted, plain)
    assert passes < plain_passes / 1.5


@pytest.mark.parametrize("sampling", [GREEDY, SAMPLED], ids=["greedy", "sampled"])
@pytest.mark.parametrize("seed", range(3))
def test_no_draft_changes_the_text_under_a_grammar(model, tmp_path, sampling, seed):
    compiler, prompt = tiny_compiler(tmp_path), random_prompt(seed, 5)

    def run(make_drafter):
        grammar = compiler.compile("schema", json.dumps(SCHEMA), " ", end_loops=True)
        options = {"sampling": sampling, "end_tokens": [END], "logit_rule": grammar}
        return decode(model, prompt, 120, drafter=make_drafter(grammar), **options)

    plain, plain_passes = run(lambda grammar: None)
    assert plain.ended
    assert_same(
        model, run(lambda grammar: RandomTrees(plain.tokens, seed))[0], plain
    )  # with forbidden tokens
    for inner in (None, RandomTrees(plain.tokens, seed), RecyclingDrafter()):
        drafted, passes = run(partial(GrammarDrafter, prompt_length=len(prompt), inner=inner))
        assert_same(model, drafted, plain)
        assert passes < plain_passes / 1.5


@pytest.mark.parametrize("way", ["end token", "stop policy"])
def test_output_stops_inside_an_accepted_path(model, way):
    prompt = random_prompt(2, 5)
    whole = decode(model, prompt)[0].output
    end = next(i for i in range(8, 32) if whole[i] not in whole[:i])
    policy = StopWhen(lambda output: len(output) > end)
    stop = {"end_tokens": [whole[end]]} if way == "end token" else {"stop_policy": policy}
    drafted, passes = decode(model, prompt, drafter=HypothesisDrafter(whole, len(prompt)), **stop)
    assert (drafted.output, passes) == (whole[: end + 1], 1)
    assert drafted.state.cache.length == len(drafted.tokens) - 1


def test_a_stop_policy_sees_the_first_hidden_state_and_each_pass_once(model):
    class TwoPasses(StopPolicy):
        def stop_at_prompt(self, hidden):
            firsts.append(hidden.clone())
            return False

        def stop_after_pass(self, output):
            lengths.append(len(output))
            return len(lengths) == 2

    prompt, firsts, lengths = random_prompt(4, PREFILL_TOKENS + 30), [], []
    whole = decode(model, prompt)[0].output
    drafter = HypothesisDrafter(whole[:5], len(prompt))
    stopped, passes = decode(model, prompt, drafter=drafter, stop_policy=TwoPasses())
    assert (stopped.output, lengths, passes) == (whole[:7], [6, 7], 3)
    decode(model, prompt[:1], 1, stop_policy=TwoPasses())
    torch.testing.assert_close(*firsts)


def test_a_prompt_that_a_stop_policy_rejects_is_not_prefilled_further(model):
    policy = StopPolicy()
    policy.stop_at_prompt = lambda hidden: True
    rejected, passes = decode(model, random_prompt(4, 3 * PREFILL_TOKENS), stop_policy=policy)
    assert (rejected.output, passes) == ([], 1)


def test_a_long_prompt_is_prefilled_in_chunks_beside_a_running_stream(model):
    prompt = random_prompt(3, 3 * PREFILL_TOKENS + 5)
    at_once = start(model, prompt, 8)
    whole = DecodeLoop(model, FREE, prefill_tokens=len(prompt))
    whole.step([at_once])
    assert len(at_once.output) == 1
    whole.run(at_once)
    model.release(at_once.state)

    loop, long, short = DecodeLoop(model, FREE), start(model, prompt, 8), start(model, [1], 32)
    for done in (1, 2, 3):
        loop.step([long, short])
        assert (long.state.cache.length, long.output, len(short.output)) == (done * PREFILL_TOKENS, [], done)
    loop.run(long, short)
    model.release(long.state)
    model.release(short.state)
    assert_same(model, long, at_once)
