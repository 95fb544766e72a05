from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from foretell.asr.segmenter import Segmenter, SegmenterConfig
from foretell.asr.vad import FRAME
from foretell.media.pcm import gap
from tests.speech import samples

CONFIGS = [
    SegmenterConfig.live(0.6),
    SegmenterConfig.live(0.1),
    SegmenterConfig.live(10),
    SegmenterConfig.file(True),
    SegmenterConfig.file(False),
]


def loudness():
    """A detector for which a frame's first sample is its probability."""
    return lambda samples: samples[::FRAME]


def audio(*runs):
    """Runs of (probability, frames)."""
    return np.concatenate([np.full(frames * FRAME, level, dtype=np.float32) for level, frames in runs])


def cuts(config, samples, size=None, start=0):
    segmenter, size = Segmenter(config, start, loudness), size or len(samples)
    found = [u for at in range(0, len(samples), size) for u in segmenter.push(samples[at : at + size])]
    return found + segmenter.flush()


@given(
    st.sampled_from(CONFIGS),
    st.lists(st.tuples(st.sampled_from([0.0, 0.4, 1.0]), st.integers(1, 500)), min_size=1, max_size=8),
    st.integers(300, 50_000),
    st.integers(0, FRAME - 1),
)
def test_cuts_keep_all_speech_whatever_the_chunks(config, runs, size, short):
    samples = audio(*runs)[: -short or None]
    utterances = cuts(config, samples, size)
    assert [(u.start, u.end) for u in utterances] == [(u.start, u.end) for u in cuts(config, samples)]
    assert all(a.end <= b.start for a, b in pairwise(utterances))
    kept = np.zeros(len(samples), dtype=bool)
    for u in utterances:
        assert u.seconds <= config.max_seconds
        assert np.array_equal(u.samples, samples[u.start : u.end])
        kept[u.start : u.end] = True
    at = 0
    for level, frames in runs:
        assert level < 1 or frames < 4 or kept[at : at + frames * FRAME].all()
        at += frames * FRAME


def test_a_pause_ends_an_utterance_only_at_the_endpoint():
    samples = audio((0, 50), (1, 30), (0, 15), (1, 30), (0, 25), (1, 30))
    assert [(u.start // FRAME, u.end // FRAME) for u in cuts(SegmenterConfig.live(0.6), samples)] == [
        (38, 134),
        (138, 180),
    ]


def test_speech_with_no_pause_is_cut_where_it_is_weakest():
    first, second = cuts(SegmenterConfig.live(0.6), audio((1, 600), (0.6, 3), (1, 300)))
    assert first.end == second.start == 601 * FRAME


def test_a_click_is_not_an_utterance():
    assert cuts(SegmenterConfig.live(0.6), audio((0, 30), (1, 2), (0, 30))) == []


@pytest.mark.parametrize("config", CONFIGS)
def test_silence_is_not_kept_and_still_counts(config):
    segmenter = Segmenter(config, 7, loudness)
    for _ in range(100):
        assert segmenter.push(audio((0, 100))) == []
    segmenter.push(audio((1, 10)))
    (utterance,) = segmenter.flush()
    assert utterance.end == 7 + 10_010 * FRAME
    assert utterance.seconds < 3


def lingering():
    """A detector with a memory, as the real one has: each level is partly that of all the frames before."""
    level = 0.0

    def detect(samples):
        nonlocal level
        return np.array([level := 0.7 * level + 0.3 * value for value in samples[::FRAME]])

    return detect


@given(
    st.lists(st.tuples(st.sampled_from([0.0, 0.3, 0.6, 1.0]), st.integers(1, 1000)), min_size=1, max_size=6)
)
def test_a_live_stream_that_resumes_at_an_anchor_is_cut_as_the_unbroken_one(runs):
    def spans(start):
        segmenter, found, anchors = Segmenter(SegmenterConfig.live(0.1), start, lingering), [], set()
        for at in range(start, len(samples), 20_000):
            found += segmenter.push(samples[at : at + 20_000])
            anchors.add(segmenter.resume_point)
        return [(u.start, u.end) for u in found + segmenter.flush()], anchors

    samples = audio(*runs)
    whole, anchors = spans(0)
    for resume_point in anchors:
        assert spans(resume_point)[0] == [span for span in whole if span[0] >= resume_point]


@pytest.mark.parametrize(
    "config", [SegmenterConfig.live(0.6), SegmenterConfig.file(True), SegmenterConfig.file(False)]
)
@pytest.mark.parametrize("zeros", [9_000, 700_001, 1_500_000])
def test_passing_over_zeros_changes_no_cut(config, zeros):
    def spans(*pieces):
        segmenter = Segmenter(config)
        found = [u for piece in pieces for u in segmenter.push(piece)]
        resume_point = segmenter.resume_point
        return resume_point, [(u.start, u.end, u.speech_probs.tolist()) for u in found + segmenter.flush()]

    before, after = samples()[:50_000], samples()[50_000:100_000]
    whole = spans(np.concatenate([before, np.zeros(zeros, np.float32), after]))
    assert whole[1][-1][1] > zeros + 50_000
    assert spans(before, gap(1, zeros)[0], after) == whole
    assert spans(before, *np.array_split(np.zeros(zeros, np.float32), 37), after) == whole


def test_a_gap_of_days_is_not_heard():
    heard = []
    segmenter = Segmenter(SegmenterConfig.live(0.6), 0, lambda: lambda x: heard.append(len(x)) or x[::FRAME])
    days = 20 * 86400 * 16000
    segmenter.push(gap(1, days)[0])
    assert days - segmenter.resume_point < 61 * 16000
    segmenter.push(audio((1, 10)))
    assert segmenter.flush()[0].end == days + 10 * FRAME
    assert sum(heard) < 40 * 16000


@given(
    st.sampled_from([*CONFIGS[:3], replace(CONFIGS[0], trailing_padding=0.2)]),
    st.lists(st.tuples(st.integers(1, 200), st.integers(1, 40)), min_size=1, max_size=5),
)
def test_a_pause_ends_the_utterance_that_was_pending_in_it(config, runs):
    samples = audio(*(run for speech, pause in runs for run in ((1, speech), (0, pause))), (0, 400))
    segmenter, pending = Segmenter(config, 0, loudness), None
    for frame in samples.reshape(-1, FRAME):
        for utterance in segmenter.push(frame):
            if utterance.seconds < config.max_seconds - 8:  # a longer one may have been cut with no pause
                assert pending.start == utterance.start
                assert np.array_equal(pending.samples, utterance.samples)
        pending = segmenter.pending()
    assert pending is None


@given(
    st.lists(st.tuples(st.integers(4, 300), st.integers(1, 90)), min_size=1, max_size=6),
    st.integers(300, 50_000),
)
def test_a_demanded_pause_keeps_all_speech_whatever_the_chunks(runs, size):
    def spans(size):
        config, asked = SegmenterConfig.live(0.6).for_turns(), []
        segmenter = Segmenter(config, 0, loudness, lambda u: asked.append(u.end) or 2 * (u.voiced.sum() % 2))
        found = [u for at in range(0, len(samples), size) for u in segmenter.push(samples[at : at + size])]
        assert len(asked) == len(set(asked))
        assert sum(u.voiced.sum() for u in found) >= sum(speech for speech, _ in runs) - 3 * len(found)
        assert all(u.seconds <= config.max_seconds for u in found)
        return [(u.start, u.end) for u in found], asked

    samples = audio(*(run for speech, pause in runs for run in ((1, speech), (0, pause))), (0, 70))
    assert spans(size) == spans(len(samples))
