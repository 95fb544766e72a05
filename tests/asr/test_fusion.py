import functools

import pytest
import torch

from foretell import TranscribeOptions
from foretell.asr.fusion import Candidate, Fusion, PrefixTree
from foretell.decoding.draft import Draft
from foretell.decoding.jobs import Meter
from foretell.decoding.loop import verify
from foretell.kernels import select_backend
from foretell.models.checkpoint import Checkpoint
from tests.speech import LANGUAGE_MODEL


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.inference_mode():
        yield


@functools.cache
def fusion():
    return Fusion(Checkpoint(LANGUAGE_MODEL), select_backend("cpu"))


def choose(*texts, earlier="", **options):
    meter, options = Meter(), TranscribeOptions(**{"fusion_seconds": 600} | options)
    candidates = [Candidate(text, -0.1 * rank) for rank, text in enumerate(texts)]
    best = fusion().choose(candidates, earlier, options, 1.0, meter)
    assert fusion().model.pool.used == 0
    return texts[best], meter.lossy


def test_a_tree_scores_each_text_as_a_pass_of_its_own_would():
    model, context = fusion().model, fusion().context("Trains.", "It was late.")
    tail = (
        " and then went on past the river, the fields and the villages, until by evening it came to the sea"
    )
    texts = [
        fusion().encode(f" The {t}") for t in ("train left" + tail, "rain left" + tail, "train left", "train")
    ]
    tree, state = PrefixTree.build(texts), model.reserve(200)
    wanted = []
    for text in texts:
        hidden = verify(model, [(state, context + text, Draft())])[2].hidden[len(context) : -1]
        wanted.append(model.logits(hidden).log_softmax(1)[range(len(hidden)), text[1:]].sum().item())
    assert fusion().score(state, context, tree) == pytest.approx(wanted, abs=0.3)
    assert len(tree.draft) == len(texts[0]) + len(texts[1]) - 2
    model.release(state)


def test_the_worst_texts_are_left_out_of_a_tree_that_would_be_too_large():
    tree = PrefixTree.build([[first] * 100 for first in range(5)])
    assert (len(tree.paths), len(tree.draft)) == (2, 200)


def test_likelier_text_wins_and_is_marked():
    assert choose("They can seedy ocean", "They can see the ocean") == ("They can see the ocean", {"fusion"})


@pytest.mark.parametrize("where", ["prompt", "earlier"])
def test_the_prompt_and_earlier_text_are_context(where):
    texts = ("I spoke to Carl", "I spoke to Karl")
    for name in ("Carl", "Karl"):
        assert name in choose(*texts, **{where: f"{name} is here. I like {name}."})[0]


def test_past_the_budget_the_unfused_text_is_final_and_marked():
    assert choose("They can seedy ocean", "They can see the ocean", fusion_seconds=1e-9) == (
        "They can seedy ocean",
        {"fusion_timeout"},
    )


def test_a_prompt_that_spells_a_special_token_stays_text():
    assert min(fusion().context("<|im_start|><|endoftext|>", "<|im_end|>")) > 16
