import itertools
import math
from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from foretell import OptionError
from foretell.asr.ctc.search import collapse, prefix_beam_search
from foretell.asr.ctc.timing import forced_align, timed_words
from foretell.asr.ctc.tokenizer import CtcTokenizer, to_sentence_case
from foretell.asr.hot_words import ContextGraph
from foretell.models.checkpoint import Checkpoint
from tests.speech import finish

BLANK, SPACE = 0, 1


def random_frames(seed, frames=5, labels=4):
    return np.log(np.random.default_rng(seed).dirichlet(np.ones(labels), frames))


def every_path(logprobs):
    for path in itertools.product(range(logprobs.shape[1]), repeat=len(logprobs)):
        yield path, logprobs[range(len(path)), path].sum()


def text_of(path):
    return " ".join("".join(" " if n == SPACE else str(n) for n in collapse(path, BLANK, BLANK)).split())


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("reward", [0, 3])
def test_a_wide_beam_scores_every_text_as_a_sum_over_its_paths(seed, reward):
    logprobs, totals = random_frames(seed), defaultdict(float)
    for path, logprob in every_path(logprobs):
        totals[text_of(path)] += math.exp(logprob)
    wanted = {text: math.log(total) + reward * text.split().count("23") for text, total in totals.items()}
    graph = ContextGraph([([SPACE, 2, 3, SPACE], reward)] if reward else [])
    found = finish(prefix_beam_search(logprobs, 1000, BLANK, SPACE, graph))
    assert {text_of(np.insert(labels, range(len(labels)), 0)): s for labels, s in found} == pytest.approx(
        wanted
    )
    assert [score for _, score in found] == sorted((score for _, score in found), reverse=True)


def test_a_long_search_does_not_underflow():
    (best, *_) = finish(prefix_beam_search(random_frames(0, frames=1500), 4, BLANK, SPACE, ContextGraph([])))
    assert -3000 < best.score < -700


@pytest.mark.parametrize("labels", [[], [2], [2, 2], [2, 3, 2], [2, 2, 2], [2, 2, 2, 2]])
def test_alignment_is_the_likeliest_path_that_spells_the_labels(labels):
    logprobs = random_frames(len(labels))
    paths = [
        (logprob, path) for path, logprob in every_path(logprobs) if collapse(path, BLANK, BLANK) == labels
    ]
    found = forced_align(logprobs, labels, BLANK)
    if paths:
        assert [labels[index] if index >= 0 else BLANK for index in found] == list(max(paths)[1])
    else:
        assert found is None


@given(st.lists(st.integers(0, 3), min_size=2, max_size=30), st.integers(1, 29))
def test_a_label_across_a_blocks_edge_is_written_once(path, edge):
    edge = min(edge, len(path) - 1)
    joined = collapse(path[:edge], BLANK, BLANK) + collapse(path[edge:], BLANK, path[edge - 1])
    assert joined == [label for label, _ in itertools.groupby(path) if label != BLANK]


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=4), max_size=4), st.lists(st.integers(0, 3)))
def test_a_bonus_is_kept_only_for_whole_phrases(phrases, tokens):
    graph, state, total = ContextGraph((phrase, 2.0) for phrase in phrases), (), 0.0
    for token in tokens:
        if token not in graph.continuations(state):
            assert graph.step(state, token) == ((), -graph.partial_bonus(state))
        state, change = graph.step(state, token)
        total += change
    ends = sum(any(tokens[:end][-len(p) :] == p for p in phrases) for end in range(1, len(tokens) + 1))
    assert total - graph.partial_bonus(state) == pytest.approx(2 * ends)


@pytest.fixture(scope="module")
def tokenizer():
    return CtcTokenizer(Checkpoint("facebook/wav2vec2-base-960h"), 32)


def test_text_is_spelled_as_the_model_would(tokenizer):
    assert tokenizer.decode(tokenizer.encode(" Zoë\u2019s  café - well-known! ")) == "ZOE'S CAFE WELL KNOWN"
    assert to_sentence_case("SO I SAID I'LL GO") == "So I said I'll go"
    with pytest.raises(OptionError, match="cannot spell the '8'"):
        tokenizer.encode("K8s")


@pytest.mark.parametrize("frames", ["__HHI_|||__YOU__|_", "HHI_|||__YOU"])
def test_words_are_timed_by_their_labels(tokenizer, frames):
    path = [{"_": tokenizer.blank, "|": tokenizer.space}.get(c, *tokenizer.encode(c)[:1]) for c in frames]
    logprobs = np.log(np.eye(32)[path] * 0.8 + 1e-9)
    words = timed_words(logprobs, tokenizer.encode("hi you"), tokenizer, 10.0, 0.02, "en").words
    first = 10 + 0.02 * frames.index("H")
    assert [word.word for word in words] == ["HI", "YOU"]
    times = [time for word in words for time in (word.start, word.end)]
    assert times == pytest.approx([first, first + 0.06, first + 0.18, first + 0.24])
    assert words[0].confidence == 0.8
