"""Parakeet's searches, words and hot words, on tiny random checkpoints."""

import functools
import math
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from foretell import HotWord, OptionError, TranscribeOptions
from foretell.asr.hot_words import ContextGraph
from foretell.asr.parakeet import tdt
from foretell.asr.parakeet.hypothesis import Hypothesis
from foretell.asr.parakeet.model import Parakeet
from foretell.asr.parakeet.recognizer import words_after
from foretell.asr.recognizer import UtteranceContext
from foretell.asr.segmenter import Utterance
from foretell.decoding.jobs import Meter, complete
from foretell.kernels import Backend
from foretell.kernels.torch.transducer import NO_TOKEN
from foretell.models.checkpoint import Checkpoint
from tests.speech import finish, samples
from tests.tiny_parakeet import BLANK, PIECES, write_tiny_parakeet


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    @functools.cache
    def load(head):
        write_tiny_parakeet(folder := tmp_path_factory.mktemp("parakeet"), head)
        return Parakeet(Checkpoint(str(folder)), Backend(torch.device("cpu"), "fp32", 1))

    return load


def tokens(pieces):
    return tuple(map(PIECES.index, pieces.split()))


def search(parakeet, encoded, suppress=None, **options):
    resolved = parakeet.resolve_options(TranscribeOptions(**options))
    return complete(parakeet.search(encoded, resolved, UtteranceContext([]), Meter(), suppress))


def test_an_unpruned_beam_sums_every_alignment(load, monkeypatch):
    parakeet, allowed = load("TDT"), [*tokens("a b"), BLANK]
    model, encoded = parakeet.head.model, complete(parakeet.encode(samples(0.5, 0.66)))
    suppress = ~np.isin(np.arange(BLANK + 1), allowed)
    bias, totals = tdt._logit_bias(model, suppress)[None], defaultdict(float)
    monkeypatch.setattr(model, "max_symbols_per_step", 2)
    for name, value in ("_PRUNE_MARGIN", 1e3), ("_DURATION_MARGIN", 1e3), ("_MIN_TOKEN_LOGPROB", -1e3):
        monkeypatch.setattr(tdt, name, value)

    def walk(text, token, state, frame, symbols, logprob):
        if frame >= len(encoded):
            totals[text] += math.exp(logprob)
            return
        state, logprobs = model.step([token], state, encoded[frame : frame + 1], bias)
        for token in allowed:
            for duration in range(5):
                advance, total = max(duration, token == BLANK or symbols), logprob + logprobs[0, token].item()
                after = (text, NO_TOKEN) if token == BLANK else ((*text, token), token)
                walk(*after, state, frame + advance, not advance, total + logprobs[0, duration - 5].item())

    walk((), BLANK, model.zero_state[None], 0, 0, 0.0)
    nbest = finish(tdt.beam_search(model, encoded, 1000, ContextGraph([]), suppress))
    assert sum(totals.values()) == pytest.approx(1, abs=1e-4)
    assert {h.tokens: math.exp(h.score) for h in nbest} == pytest.approx(totals, rel=1e-3)


def test_greedy_decoding_does_not_depend_on_its_batch(load):
    parakeet = load("TDT")
    inputs = [(complete(parakeet.encode(samples(0.5, end))), None) for end in (2, 0.6, 3)]
    inputs.append((inputs[0][0], np.arange(BLANK + 1) < 20))
    together = finish(parakeet.head._greedy.encode(inputs))
    alone = [complete(parakeet.greedy(encoded, Meter(), mask)) for encoded, mask in inputs]
    assert [(h.tokens, h.frames) for h in together] == [(h.tokens, h.frames) for h in alone]


@pytest.mark.parametrize("head", ["TDT", "CTC"])
@pytest.mark.parametrize("beam", [1, 4])
def test_suppressed_tokens_are_never_written(load, head, beam):
    encoded = complete(load(head).encode(samples(0.3, 3)))
    written = set(search(load(head), encoded, beam=beam).tokens)
    hypothesis = search(load(head), encoded, written | {BLANK}, beam=beam)
    assert written and hypothesis.tokens and not written.intersection(hypothesis.tokens)


@pytest.mark.parametrize("head", ["TDT", "CTC"])
def test_a_strong_hot_word_is_written(load, head):
    parakeet, encoded = load(head), complete(load(head).encode(samples(0.3, 3)))
    assert "thex" not in parakeet.tokenizer.decode(search(parakeet, encoded, beam=8).tokens)
    hypothesis = search(parakeet, encoded, beam=8, hot_words=(HotWord("thex", 10),))
    assert "thex" in parakeet.tokenizer.decode(hypothesis.tokens)


@pytest.mark.parametrize("head", ["TDT", "CTC"])
def test_a_language_model_chooses_among_the_best_texts(load, head):
    parakeet, offered = load(head), []
    fusion = SimpleNamespace(choose=lambda candidates, *_: offered.extend(candidates) or 2)
    options, encoded = (
        parakeet.resolve_options(TranscribeOptions(), fusion),
        complete(parakeet.encode(samples(0.3, 2))),
    )
    hypothesis = complete(parakeet.search(encoded, options, UtteranceContext([]), Meter()))
    assert len(offered) >= 4 and offered == sorted(offered, key=lambda candidate: -candidate.score)
    assert parakeet.tokenizer.decode(hypothesis.tokens).lower() == offered[2].text.lower()


@pytest.mark.parametrize(
    ("pieces", "matches"),
    [("▁c at", 1), ("▁ C at .", 1), ("▁c at ' s ▁c at", 2), ("▁c at s", 0), ("▁a c at", 0), ("▁c", 0)],
)
def test_a_hot_word_matches_only_as_a_whole_word(load, pieces, matches):
    graph = load("TDT").resolve_options(TranscribeOptions(hot_words=(HotWord("càt"),))).hot_words

    def bonus(pieces):
        match, total = (), 0.0
        for token in (*tokens(pieces), BLANK):
            match, change = graph.step(match, token)
            total += change
        return total - graph.partial_bonus(match)

    assert bonus(pieces) / bonus("▁c at") == pytest.approx(matches)


@pytest.mark.parametrize("word", ["東京", "!!"])
def test_a_hot_word_that_cannot_be_spelled_is_refused(load, word):
    with pytest.raises(OptionError, match="spell"):
        load("TDT").resolve_options(TranscribeOptions(hot_words=(HotWord(word),)))


def test_a_language_rules_out_other_scripts_but_latin(load):
    for languages, foreign in (["en"], "ж λ"), (["ru"], "λ"), (["el", "uk"], ""):
        assert tuple(np.flatnonzero(load("TDT").tokenizer.foreign_tokens(languages))) == tokens(foreign)


def test_words_keep_their_punctuation_and_lie_within_the_speech(load):
    written = tokens("▁ - ▁the ▁c at <unk> ▁ ? ▁a .")
    frames = ((0, 1), (1, 2), (2, 7), (7, 7), (7, 11), (11, 12), (20, 21), (21, 22), (24, 28), (28, 32))
    voiced = np.zeros(63, dtype=bool)
    voiced[8:25] = voiced[58:] = True
    utterance = Utterance(160_000, np.zeros(32_000, dtype=np.float32), voiced * 1.0, voiced)
    words = load("TDT").words(Hypothesis(written, (-0.1,) * 10, frames), utterance)
    assert [word.word for word in words] == ["- the", "cat ?", "a."]
    assert (words[0].start, words[1].end, words[2].end) == (10.256, 10.8, 12.0)
    assert words[0].start < words[0].end == words[1].start < words[1].end < words[2].start < words[2].end
    assert {word.confidence for word in words} == {0.9048}


@pytest.mark.parametrize(
    ("settled", "partial", "rest"),
    [
        ("", "As you", "As you"),
        ("I have the", "I have the greatest", "greatest"),
        ("As you know, the", "as you know the one of the best", "one of the best"),
        ("I can not go", "I cannot go there", "there"),
        ("I cannot go", "I can not go there", "there"),
        ("It is red", "It is read aloud", "aloud"),
        ("It is red", "It", ""),
    ],
)
def test_a_partial_neither_repeats_nor_skips_a_word(settled, partial, rest):
    assert words_after(settled.split(), partial.split()) == rest.split()
