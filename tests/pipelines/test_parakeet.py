from itertools import pairwise

import pytest

from foretell import HotWord, ModelOptions, OptionError, Partial, TranscribeOptions, Transcriber
from tests.speech import PCM, SENTENCES, cut, finals, load, noise, patiently, pcm, results, samples, spoken
from tests.tiny_parakeet import write_tiny_parakeet

PARAKEET = "nvidia/parakeet-tdt-0.6b-v3"


@pytest.fixture(scope="module", params=["TDT", "CTC"])
def tiny(request, tmp_path_factory):
    write_tiny_parakeet(folder := tmp_path_factory.mktemp("parakeet"), request.param)
    with Transcriber(ModelOptions(model=str(folder), device="cpu", threads=1)) as transcriber:
        yield transcriber


def test_a_file_has_timed_words():
    transcript = load(PARAKEET).transcribe(
        samples(0, 3.2), TranscribeOptions(words=True, languages=("en-GB",))
    )
    assert (transcript.text, transcript.language, transcript.stats.lossy) == (SENTENCES[0], "en", ())
    assert (transcript.words[0].start, transcript.words[-1].end) == pytest.approx((0.3, 2.6), abs=0.2)
    assert all(a.start < a.end <= b.start for a, b in pairwise(transcript.words))


def test_a_hot_word_changes_a_spelling_and_gives_noise_no_text():
    options = TranscribeOptions(hot_words=(HotWord("mourning", 2), HotWord("zeppelin")))
    transcript = load(PARAKEET).transcribe(samples(0, 3.2), options)
    assert spoken(transcript.text) == spoken(SENTENCES[0].replace("morning", "mourning"))
    assert (transcript.language, transcript.stats.lossy) == ("und", ("hot_words",))
    assert load(PARAKEET).transcribe(noise(1), options).text == ""


def test_live_words_settle_as_they_are_spoken():
    events = list(load(PARAKEET).stream(patiently(load(PARAKEET), pcm(0, 3.6)), PCM))
    partials, (final,) = [event for event in events if isinstance(event, Partial)], finals(events)
    assert final.text == SENTENCES[0]
    assert all(b.settled.startswith(a.settled) for a, b in pairwise(partials))
    assert spoken(partials[-1].settled)[:3] == ["the", "morning", "train"]


def test_finals_do_not_depend_on_the_chunks_or_on_partials(tiny):
    data, options = pcm(0, 8), TranscribeOptions(words=True)
    at_once = results(tiny.stream([data], PCM, options))
    assert len(at_once) == 2
    assert results(tiny.stream(patiently(tiny, data), PCM, options)) == at_once
    assert results(tiny.stream(cut(data, 321), PCM, options)) == at_once


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "translate"}, "cannot translate"),
        ({"languages": ("ja",)}, "writes en, and not 'ja'"),
        ({"draft": "hybrid"}, "no drafts"),
        ({"prompt": "Ada"}, "try hot words"),
        ({"beam": 1, "hot_words": (HotWord("cat"),)}, "beam of 2"),
    ],
)
def test_what_it_cannot_do_is_refused(tiny, options, message):
    with pytest.raises(OptionError, match=message):
        tiny.transcribe(samples(0, 1), TranscribeOptions(**options))
