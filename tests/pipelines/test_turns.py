from unittest import mock

import pytest

from foretell import Done, Final, Flush, Partial, SpeechStarted, TranscribeOptions
from foretell.asr.recognizer import RecognitionResult
from tests.speech import (
    PCM,
    SENTENCES,
    cut,
    finals,
    load,
    noise,
    patiently,
    pcm,
    results,
    samples,
    silence,
    spoken,
    to_pcm,
)

EVENTS = TranscribeOptions(speech_events=True)
SEMANTIC = TranscribeOptions(semantic_endpoint=True, speech_events=True)


@pytest.fixture(scope="module")
def hesitant():
    """The speaker stops for 1.2 s after "is ready to", and for 1 s after the sentence."""
    words = load().transcribe(samples(0, 3.4), TranscribeOptions(words=True)).words
    at = next(word.end for word in words if word.word == "to")
    return to_pcm(samples(0, at), silence(1.2), samples(at, 8))


def kinds(events):
    return [type(event) for event in events if isinstance(event, SpeechStarted | Final)]


def test_each_utterance_is_announced_early_and_ahead_of_its_words():
    events = list(load().stream(patiently(load(), pcm(end=8)), PCM, EVENTS))
    starts = [event for event in events if isinstance(event, SpeechStarted)]
    assert kinds(events) == [SpeechStarted, Final] * 2
    assert [events[0], events[events.index(finals(events)[0]) + 1]] == starts
    for started, final in zip(starts, finals(events), strict=True):
        assert (started.start, 0 < started.end - final.segments[0].start <= 0.25) == (final.start, True)
    at_once = list(load().stream([pcm(end=8)], PCM, EVENTS))
    assert [event for event in at_once if isinstance(event, SpeechStarted)] == starts
    assert results(events) == results(load().stream([pcm(end=8)], PCM))


def test_noise_and_files_have_no_start():
    assert [*map(type, load().stream([to_pcm(*map(noise, range(4)))], PCM, EVENTS))] == [Done]
    assert kinds(load().stream([pcm(end=3.4)], PCM, SEMANTIC, live=False)) == [Final]


@pytest.mark.parametrize("paced", [False, True])
def test_speech_that_the_detector_doubts_is_announced_with_its_first_words(paced):
    with mock.patch("foretell.pipelines.channel.speech_start", return_value=None):
        chunks = patiently(load(), pcm(end=3.4)) if paced else [pcm(end=3.4), Flush()]
        events = list(load().stream(chunks, PCM, EVENTS))
    assert (kinds(events), type(events[0])) == ([SpeechStarted, Final], SpeechStarted)
    assert any(isinstance(event, Partial) for event in events) or not paced


def test_a_start_that_proves_to_be_noise_gets_an_empty_final():
    def nothing(*_):
        yield None
        return RecognitionResult()

    with mock.patch("foretell.pipelines.channel.ChannelTranscriber._recognize", nothing):
        events = list(load().stream([pcm(end=3.6)], PCM, SEMANTIC))
    assert (kinds(events), finals(events)[0].text) == ([SpeechStarted, Final], "")


def test_a_semantic_endpoint_waits_only_after_unfinished_words(hesitant):
    assert len(finals(load().stream([hesitant], PCM))) == 3
    whole = results(load().stream([hesitant], PCM, SEMANTIC))
    assert [spoken(final.text) for final in whole] == [*map(spoken, SENTENCES[:2])]
    for chunks in (cut(hesitant, 321), patiently(load(), hesitant)):
        assert results(load().stream(chunks, PCM, SEMANTIC)) == whole
    start = round(whole[0].end * 16000)
    resumed = load().stream([hesitant[2 * start :]], PCM, SEMANTIC, start_sample=start, earlier=whole[:1])
    assert results(resumed) == whole[1:]


def test_the_wait_has_a_limit(hesitant):
    options = TranscribeOptions(semantic_endpoint=True, max_endpoint_seconds=0.9)
    assert results(load().stream([hesitant], PCM, options))[0].end < 3


def test_no_recorded_noise_is_announced(data):
    for name in ("person-sneeze_1-26143-A", "clock-tick_1-21934-A"):
        audio = to_pcm(silence(1), samples(path=data / "non-speech" / f"{name}.ogg"), silence(1))
        assert [*map(type, load().stream(patiently(load(), audio), PCM, EVENTS))] == [Done]
