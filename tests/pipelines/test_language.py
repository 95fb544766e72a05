"""A stream's language and script, with the real model."""

import pytest
from opencc import OpenCC

from foretell import OptionError, Partial, TranscribeOptions
from tests.asr.test_language import final
from tests.speech import PCM, finals, load, patiently, samples, to_pcm

BOTH_MODES = pytest.mark.parametrize("live", [False, True], ids=["file", "live"])
DOUBTFUL = (16.0, 20.0)  # alone, this Spanish sentence is detected as Greek


def spanish(data, *span):
    return samples(*span, path=data / "reported" / "spanish.flac")


def languages(audio, **arguments):
    return [final.language for final in finals(load().stream([audio], PCM, **arguments))]


@BOTH_MODES
def test_one_doubtful_sentence_does_not_change_the_language(data, live):
    assert languages(to_pcm(spanish(data)), live=live) == ["es"] * 5


def test_a_file_that_starts_with_it_takes_the_language_of_what_follows(data):
    assert languages(to_pcm(spanish(data, *DOUBTFUL), spanish(data, 3.7, 9)), live=False) == ["es"] * 2


def test_a_resumed_stream_keeps_its_language(data):
    earlier = finals(load().stream([to_pcm(spanish(data, 0, 9))], PCM))
    audio = to_pcm(spanish(data, *DOUBTFUL))
    assert languages(audio) != ["es"]
    assert languages(audio, earlier=earlier) == ["es"]


def test_impossible_earlier_finals_are_refused():
    with pytest.raises(OptionError, match="earlier"):
        load().stream([], PCM, earlier=[final("es", confidence=float("nan"))])


def test_a_live_stream_does_not_start_in_english(data):
    events = load().stream(patiently(load(), to_pcm(spanish(data, 4.5, 9))), PCM)
    partials = [event for event in events if isinstance(event, Partial)]
    assert len(partials) > 3
    assert all((partial.settled + partial.tentative).startswith("Est") for partial in partials)


@BOTH_MODES
@pytest.mark.parametrize(("tags", "unchanged_by"), [((), "t2s"), (("zh-TW",), "s2tw")])
def test_chinese_has_one_script_throughout(data, live, tags, unchanged_by):
    audio = to_pcm(samples(path=data / "reported" / "chinese.flac"))
    found = finals(load().stream([audio], PCM, TranscribeOptions(languages=tags, words=True), live=live))
    assert len(found) == 3
    for utterance in found:
        assert utterance.text == OpenCC(unchanged_by).convert(utterance.text)
        assert "".join(word.word for word in utterance.words) == utterance.text.replace(" ", "")
