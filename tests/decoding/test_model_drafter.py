"""A smaller model as the drafter."""

import pytest
import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from foretell.api.errors import ModelError, OptionError
from foretell.decoding.draft import ROOT, Draft
from foretell.decoding.drafters.model import Follower, ModelDrafter, SampledDrafter, require_same_vocabulary
from foretell.decoding.loop import PREFILL_TOKENS, verify
from foretell.decoding.rules import Rejection
from foretell.kernels import Sampling
from tests.decoding.helpers import decode, random_prompt, tiny_model
from tests.tiny_llama import VOCABULARY

SAMPLING = Sampling(temperature=0.9, seed=3)


@pytest.fixture
def model(tmp_path):
    return tiny_model(tmp_path)


def follower(model, rows=100, vocabulary=VOCABULARY):
    return Follower(model, model.reserve(rows), vocabulary)


def fresh_logits(model, tokens):
    state = model.reserve(len(tokens))
    hidden = verify(model, [(state, tokens, Draft())])[2].hidden
    model.release(state)
    return model.logits(hidden)[-1]


def test_the_draft_s_kv_follows_the_selected_parents(model):
    """Every node has the probability of its own path read afresh, also after a side branch was accepted."""
    drafter, tokens = ModelDrafter(follower(model), step_cost=0), random_prompt(0, 6)
    for _ in range(4):
        draft = drafter.propose(tokens, 40)
        assert len(set(draft.parents)) > 4
        for parent, token, prob in zip(draft.parents, draft.tokens, draft.accept_probs, strict=True):
            expected = (fresh_logits(model, tokens + draft.path(parent)) / 0.7).softmax(0)[token]
            assert prob == pytest.approx(expected.item(), abs=1e-4)
        # The least likely inner node: its rows were not the first ones after the prefix.
        side = max(parent for parent in draft.parents)
        assert side >= len(draft.path(side))
        tokens = [*tokens, *draft.path(side), 5]


def test_a_dearer_step_grows_a_shallower_tree(model):
    def depth(step_cost):
        draft = ModelDrafter(follower(model), step_cost).propose([1, 2, 3], 40)
        return max(len(draft.path(node)) for node in range(len(draft)))

    assert depth(0.01) > depth(10) == 1


def test_a_sampled_chain_reports_the_distributions_it_came_from(model):
    tokens = random_prompt(1, 6)
    draft = SampledDrafter(follower(model), SAMPLING).propose(tokens, 8)
    assert draft.parents == list(draft.distributions) == [ROOT, 0, 1, 2]
    for parent, q in draft.distributions.items():
        expected = (fresh_logits(model, tokens + draft.path(parent)) / SAMPLING.temperature).softmax(0)
        torch.testing.assert_close(q, expected, atol=1e-4, rtol=0)
    assert SampledDrafter(follower(model), SAMPLING).propose(tokens, 8).tokens == draft.tokens


def test_draws_follow_the_reported_distribution(model):
    shared, draws = follower(model), 400
    drafts = [
        SampledDrafter(shared, Sampling(temperature=0.9, seed=seed), length=1).propose([1, 2], 1)
        for seed in range(draws)
    ]
    q = drafts[0].distributions[ROOT]
    counts = torch.bincount(torch.tensor([draft.tokens[0] for draft in drafts]), minlength=VOCABULARY)
    assert q.max() < 0.8
    assert ((counts - draws * q).abs() < 4 * (draws * q * (1 - q)).sqrt() + 2).all()


def test_rejection_sampling_accepts_all_that_the_target_itself_draws(model):
    drafter = SampledDrafter(follower(model), SAMPLING, length=4)
    _, passes = decode(model, [1, 2], 30, sampling=SAMPLING, rule=Rejection(4), drafter=drafter)
    assert passes == 6


@pytest.mark.parametrize("sampled", [False, True])
def test_a_cache_with_no_spare_rows_is_not_overrun(model, sampled):
    tight = follower(model, rows=2 + 20)
    drafter = SampledDrafter(tight, SAMPLING) if sampled else ModelDrafter(tight, step_cost=0)
    assert decode(model, [1, 2], 20, drafter=drafter)[0].output == decode(model, [1, 2], 20)[0].output


def test_a_long_prompt_is_prefilled_in_chunks(model):
    prompt = random_prompt(2, 2 * PREFILL_TOKENS + 9)
    expected, prepared = [fresh_logits(model, prompt).argmax().item()], follower(model, 300)
    assert len(list(prepared.read(prompt))) == 3
    assert ModelDrafter(prepared, step_cost=1).propose(prompt, 1).tokens == expected
    drafter = ModelDrafter(follower(model, 300), step_cost=1)
    drafts = [drafter.propose(prompt, 1).tokens for _ in range(3)]
    assert drafts == [[], [], expected]


@pytest.mark.parametrize("vocabulary", [VOCABULARY - 40, VOCABULARY + 8])
def test_drafts_fit_a_target_with_fewer_or_more_tokens(model, vocabulary):
    drafter = SampledDrafter(follower(model, vocabulary=vocabulary), SAMPLING, length=12)
    draft = drafter.propose([1, vocabulary - 1], 12)
    assert max(draft.tokens) < min(vocabulary, VOCABULARY)
    assert {q.shape for q in draft.distributions.values()} == {(vocabulary,)}


def test_refusals(model):
    def tokenizer(words):
        return Tokenizer(WordLevel({word: token for token, word in enumerate(words)}, "a"))

    require_same_vocabulary(tokenizer("abcd"), tokenizer("abc"))
    with pytest.raises(ModelError, match="token 1 is 'b' to the target and 'c'"):
        require_same_vocabulary(tokenizer("abc"), tokenizer("acb"))
    with pytest.raises(OptionError, match="temperature"):
        SampledDrafter(follower(model), Sampling())
