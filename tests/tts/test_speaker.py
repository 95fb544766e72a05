"""A stream's life, with a tiny random voice."""

import queue
import threading
from dataclasses import replace

import numpy as np
import pytest

from foretell import (
    Audio,
    Flush,
    InputError,
    Interrupt,
    Interrupted,
    ModelError,
    OptionError,
    Speaker,
    SpeakOptions,
    Spoken,
)
from foretell.tts.codecs import Mimi
from tests.services.harness import eventually
from tests.tiny_speech import barge_in, outcomes, sound, write_tiny_voice

TEXT = "The door is open. Seven, the door is the door is open!"


@pytest.fixture(scope="module")
def speaker(voice):
    with Speaker(voice) as speaker:
        yield speaker


@pytest.fixture(autouse=True)
def memory_is_returned(speaker):
    yield
    eventually(lambda: speaker._catalogue.default.model.pool.used == 0)


def test_a_seed_repeats_its_sound_however_the_text_is_cut(speaker):
    whole, pieces = list(speaker.speak(TEXT)), list(speaker.speak(iter(TEXT)))
    assert [status for _, status in outcomes(whole)] == ["complete", "complete"]
    assert np.array_equal(sound(whole), sound(pieces))
    assert not np.array_equal(sound(whole), sound(speaker.speak(TEXT, SpeakOptions(seed=1))))


@pytest.mark.parametrize(
    ("options", "lossy"), [({"accept": "groups"}, ("group_acceptance",)), ({}, ()), ({"draft": "none"}, ())]
)
def test_stats_name_what_was_lossy(speaker, options, lossy):
    stats = list(speaker.speak(TEXT, SpeakOptions(**options)))[-1].stats
    assert (stats.lossy, stats.passes == stats.tokens) == (lossy, "draft" in options)
    assert 0 < stats.decode_seconds < stats.seconds


def test_a_sentence_is_said_before_the_next_is_written_and_starts_and_ends_in_silence(speaker):
    inputs = queue.SimpleQueue()
    with speaker.speak(iter(inputs.get, None)) as events:
        for pieces in (["The door is open.", " The"], [" door", Flush()]):
            for piece in pieces:
                inputs.put(piece)
            heard = []
            while isinstance(event := next(events), Audio):
                heard.append(event)
            assert event.status == "complete"
            assert sound(heard)[[0, -1]].tolist() == [0, 0]
    inputs.put(None)
    assert event.text == "The door"


def test_an_interruption_drops_what_is_waiting_and_the_stream_goes_on(speaker, monkeypatch):
    decode, calls, second, taken = Mimi.decode, [], threading.Event(), threading.Event()

    def held(*arguments):
        calls.append(None)
        if len(calls) == 2:
            second.set()
            assert taken.wait(60)
        return decode(*arguments)

    def inputs():
        yield "The door is open. The door. Open the"
        assert second.wait(60)
        yield Interrupt()
        taken.set()
        yield "Seven."

    monkeypatch.setattr(Mimi, "decode", held)
    events = list(speaker.speak(inputs(), SpeakOptions(draft="none")))
    mark = events.index(Interrupted())
    assert outcomes(events[:mark]) == [
        (t, "interrupted") for t in ("The door is open.", "The door.", "Open the")
    ]
    assert outcomes(events[mark:]) == [("Seven.", "complete")]
    assert sound(events[:mark])[-1] == 0


def test_an_interruption_tells_the_words_that_were_played_by_their_share_of_the_letters(speaker):
    sentence = "The door is open."
    seconds = len(sound(speaker.speak(sentence))) / 24000 - 0.15  # without the pause that follows it
    heard = [barge_in(speaker, sentence, share * seconds)[-1].heard for share in (0, 0.3, 0.6, 1)]
    assert heard == ["", "The", "The door", sentence]


@pytest.mark.parametrize("played", [-1, float("nan"), float("inf"), "1"])
def test_a_bad_playing_time_is_refused(speaker, played):
    with pytest.raises(InputError, match="played_seconds"):
        list(speaker.speak([Interrupt(played)]))


def test_what_it_cannot_say_is_refused_and_the_rest_is_said(speaker):
    events = list(speaker.speak("The zebra is open. Привет! *** \n\nThe door is 7."))
    assert [status for _, status in outcomes(events)] == ["refused", "refused", "complete"]
    assert "cannot say 'zebra'" in events[0].error
    assert "Cyrillic" in events[1].error


@pytest.mark.parametrize(
    ("text", "message"),
    [("", "no text"), (" ... ", "no text"), ([b"open"], "not bytes"), ("\ud800", "Unicode")],
)
def test_bad_input_ends_the_stream(speaker, text, message):
    with pytest.raises(InputError, match=message):
        list(speaker.speak(text))


def test_text_before_a_failure_of_its_source_is_said(speaker):
    def inputs():
        yield "The door"
        raise KeyError("source")

    seen = []
    with pytest.raises(KeyError, match="source"):
        seen.extend(speaker.speak(inputs()))
    assert outcomes(seen) == [("The door", "complete")]


def test_a_caller_that_does_not_read_stops_the_reading_and_may_close(speaker, monkeypatch):
    monkeypatch.setattr("foretell.pipelines.speaker.MAX_QUEUED_SENTENCES", 3)
    taken = []

    def inputs():
        while True:
            taken.append(None)
            yield "Open. "

    before = set(threading.enumerate())
    with speaker.speak(inputs()) as events:
        next(event for event in events if isinstance(event, Spoken))
    eventually(lambda: set(threading.enumerate()) <= before)
    assert len(taken) < 30


def test_a_model_that_never_stops_is_cut_off(tmp_path, voice):
    options = write_tiny_voice(tmp_path, stop=-9)
    with Speaker(options) as speaker:
        events = list(speaker.speak("Open", SpeakOptions(accept="exact")))
    assert (events[-1].status, "cut off" in events[-1].error) == ("runaway", True)
    assert 2 < len(sound(events)) / 24000 < 2.5


def test_a_drafter_for_another_model_is_refused(voice):
    with pytest.raises(ModelError, match="other weights"):
        Speaker(replace(voice, model="reports"))
    with pytest.raises(OptionError, match="no tokens to draft"):
        Speaker(replace(voice, model=None))


@pytest.mark.parametrize(
    "options",
    [
        {"accept": "all"},
        {"accept": "groups", "draft": "none"},
        {"temperature": 0},
        {"speed": 5},
        {"encoding": "mp3"},
    ],
)
def test_bad_options_are_named(options):
    with pytest.raises(OptionError, match=next(iter(options))):
        SpeakOptions(**options)
