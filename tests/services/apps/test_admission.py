"""Who holds a share of the model, and who is let in, on a clock that the tests move."""

import contextlib
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest

from foretell import AudioFormat, Flush, OverloadedError, Partial, TranscribeOptions, UnavailableError
from foretell.services.apps import admission
from foretell.services.apps.admission import Admission, LiveShare
from foretell.services.apps.recognition import Recognition
from foretell.services.config import Limits
from tests.pipelines.test_capacity import final

SOUND, MUTED = bytes(range(200)), (bytes(200), b"\xff" * 200, Flush())
WORDS = Partial(settled="", tentative="a", start=0, end=1)


@pytest.fixture
def clock(monkeypatch):
    def sleep(seconds):
        clock.now += seconds
        clock.meanwhile()

    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now, sleep=sleep, meanwhile=lambda: None)
    monkeypatch.setattr(admission, "time", clock)
    return clock


@pytest.fixture
def full(clock):
    """A replica with room for two live streams, which have just opened."""
    gate = Admission("live streams", lambda: 2, LiveShare)
    with gate.admit() as first, gate.admit() as second:
        yield gate, (first, second)


def admits(gate):
    with contextlib.suppress(OverloadedError), gate.admit():
        return True
    return False


def test_the_rest_of_a_burst_is_refused_as_soon_as_the_first_callers_make_a_sound(clock, full):
    gate, shares = full
    clock.meanwhile = lambda: [share.hear(SOUND) for share in shares if clock.now > 0.1]
    with pytest.raises(OverloadedError, match="limit of 2 live streams"), gate.admit():
        pass
    assert clock.now < 0.2


@pytest.mark.parametrize("chunks", [(), MUTED])
def test_streams_that_send_nothing_or_silence_refuse_nobody(clock, full, chunks):
    gate, shares = full
    clock.meanwhile = lambda: [share.hear(chunk) for share in shares for chunk in chunks]
    assert admits(gate)
    assert clock.now < (admission.REST_SECONDS if chunks else admission.START_SECONDS) + 0.1


@pytest.mark.parametrize(
    ("chunk", "seconds"), [(SOUND, admission.SPEECH_SECONDS), (MUTED[0], admission.REST_SECONDS)]
)
def test_a_share_lapses_after_the_last_words_and_returns_with_the_next(clock, full, chunk, seconds):
    gate, shares = full
    clock.meanwhile = lambda: [share.hear(chunk) for share in shares]
    for _ in range(2):
        for share in shares:
            share.hear(SOUND)
            share.give(WORDS)
        clock.sleep(seconds - 0.1)
        assert not admits(gate)
        clock.sleep(0.2)
        assert admits(gate)


def test_a_call_keeps_its_share_for_as_long_as_the_model_is_working_on_it(clock):
    gate = Admission("calls", lambda: 1)
    with gate.admit() as share:
        share.take_input()
        clock.sleep(600)
        assert not admits(gate)
        share.await_input()
        clock.sleep(admission.REST_SECONDS)
        assert admits(gate)


def test_a_crowd_of_idle_streams_delays_a_caller_only_so_long(clock, full):
    gate, shares = full
    for share in shares:
        share.until = 600  # as if one new idle stream followed another
    assert admits(gate)
    assert clock.now < admission.REST_SECONDS + 0.1


def test_a_stream_past_its_lag_ends_only_after_a_final():
    events, sent = [final(9), replace(WORDS, lag=12), final(11), final(0)], []
    service = mock.Mock(application=SimpleNamespace(limits=Limits(lag_seconds=10)))
    call = mock.Mock(relay=lambda *_: events)
    with pytest.raises(UnavailableError, match="resume"):
        sent += Recognition.stream(service, call, [], AudioFormat(), TranscribeOptions())
    assert sent == events[:3]
