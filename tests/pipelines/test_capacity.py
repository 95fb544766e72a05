"""The live streams that a model can carry, from given costs and on a clock that the tests move."""

from types import SimpleNamespace

import pytest

from foretell import Final, Partial, Stats, TranscribeOptions
from foretell.pipelines import capacity
from foretell.pipelines.capacity import Capacity, StreamCost, measure_cost
from tests.speech import load

DELAY, ENDPOINT = 1.5, 0.6
COST = StreamCost(speech=7, partials=0.5, final=0.1)
SPAN = {"start": 0, "end": 7}


def final(lag):
    return Final(text="a", language="en", confidence=1, segments=(), words=(), stats=Stats(), lag=lag, **SPAN)


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(capacity, "time", clock)
    return clock


def speak(limit, clock, seconds, streams, wait):
    """So many streams have a partial each second and a final every seventh, each after this wait."""
    for second in range(seconds):
        clock.now += 1
        for stream in range(streams()):
            partial = Partial(settled="", tentative="a", lag=wait(), **SPAN)
            limit.observe(partial if (second + stream) % 7 else final(ENDPOINT + wait()), ENDPOINT, streams())


def test_slow_finals_limit_the_streams_before_the_time_is_full():
    slow = StreamCost(speech=7, partials=0.1, final=0.6)
    assert 1 < slow.streams(DELAY) < COST.streams(DELAY) / 1.5
    assert slow.streams(30) > 1.5 * slow.streams(DELAY)
    assert StreamCost(speech=7, partials=70, final=10).streams(DELAY) == 1


@pytest.mark.parametrize("true_limit", [6, 40])
def test_a_full_replica_finds_its_true_limit_whatever_was_timed(clock, true_limit):
    limit = Capacity(COST, DELAY)
    speak(limit, clock, 600, lambda: limit.streams, lambda: 0.8 * (limit.streams / true_limit) ** 2)
    assert 0.7 * true_limit <= limit.streams <= true_limit


def test_late_results_stop_admissions_only_while_they_last(clock):
    limit = Capacity(COST, DELAY)
    usual = limit.streams
    speak(limit, clock, 12, lambda: usual - 2, lambda: 3)
    assert limit.streams == usual - 2
    clock.now += 30
    assert limit.streams == usual


def test_a_late_crowd_that_has_left_does_not_keep_a_smaller_one_out(clock):
    limit = Capacity(COST, DELAY)
    usual = limit.streams
    speak(limit, clock, 8, lambda: usual - 1, lambda: 3)
    speak(limit, clock, 6, lambda: 1, lambda: 0.1)
    assert limit.streams == usual - 1


def test_a_few_streams_teach_nothing_about_many(clock):
    limit = Capacity(COST, DELAY)
    usual = limit.streams
    speak(limit, clock, 600, lambda: 2, lambda: 0.05)
    assert limit.streams == usual


def test_the_timed_utterance_is_one_with_partials_and_a_final(monkeypatch):
    transcriber, seen = load("openai/whisper-tiny", "fp32"), []
    stream = transcriber.stream
    monkeypatch.setattr(capacity, "_TIMINGS", 1)
    monkeypatch.setattr(transcriber, "stream", lambda *given: (seen.append(e) or e for e in stream(*given)))
    cost = measure_cost(transcriber, TranscribeOptions(), DELAY)
    (only,) = (event for event in seen if isinstance(event, Final))
    assert only.text.startswith("The morning train") and only.end - only.start > 0.9 * cost.speech
    assert sum(isinstance(event, Partial) for event in seen) >= 4
