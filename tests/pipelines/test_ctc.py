from itertools import pairwise

import pytest
import torch

from benchmarks.asr.corpus import error_rate, read_clips
from foretell import HotWord, ModelOptions, OptionError, Partial, TranscribeOptions, Transcriber
from foretell.asr.recognizer import UtteranceContext
from foretell.asr.segmenter import Segmenter, SegmenterConfig
from foretell.decoding.jobs import Meter, complete
from tests.speech import (
    CTC,
    LANGUAGE_MODEL,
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
    wait_until,
)
from tests.tiny_wav2vec2 import write_tiny_wav2vec2


def model():
    return load(CTC, language_model=LANGUAGE_MODEL)


def plain(**options):
    return TranscribeOptions(fusion_seconds=0, **options)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    write_tiny_wav2vec2(folder := tmp_path_factory.mktemp("wav2vec2"))
    with Transcriber(ModelOptions(model=str(folder), precision="fp32", device="cpu")) as transcriber:
        yield transcriber


def test_a_file_has_timed_words():
    transcript = model().transcribe(samples(0, 3.2), plain(words=True, languages=("en-GB",)))
    assert (spoken(transcript.text), transcript.language, transcript.stats.lossy) == (
        spoken(SENTENCES[0]),
        "en",
        (),
    )
    assert (transcript.words[0].start, transcript.words[-1].end) == pytest.approx((0.3, 2.6), abs=0.2)
    assert all(a.start < a.end <= b.start for a, b in pairwise(transcript.words))


def test_live_words_settle_as_they_are_spoken():
    events = list(model().stream(patiently(model(), pcm(0, 3.6)), PCM, plain()))
    partials, (final,) = [event for event in events if isinstance(event, Partial)], finals(events)
    assert (spoken(final.text), final.stats.lossy) == (spoken(SENTENCES[0]), ())
    assert partials[0].end - final.segments[0].start < 0.8
    assert all(b.settled.startswith(a.settled) and b.end - a.end < 0.5 for a, b in pairwise(partials))
    assert final.text.startswith(partials[-1].settled)
    assert len(spoken(partials[-1].settled)) >= 8
    assert results(events) == results(model().stream([pcm(0, 3.6)], PCM, plain()))


@pytest.mark.parametrize("frames", range(0, 16, 4))
def test_partials_reach_the_end_of_the_speech_wherever_in_a_block_that_is(tiny, frames):
    audio = [samples(0.3, 2.3 + frames / 50), silence(1)]
    streams = []

    def chunks():
        for chunk in patiently(tiny, to_pcm(*audio)):
            wait_until(lambda: streams and not streams[0]._events._partials)  # a final withdraws unread ones
            yield chunk

    streams.append(tiny.stream(chunks(), PCM))
    ends = [event.end for event in streams[0] if isinstance(event, Partial)]
    assert ends[-1] >= len(audio[0]) / 16_000


def test_a_live_final_is_that_of_a_file_whatever_ran_before_it(tiny):
    segmenter = Segmenter(SegmenterConfig.live(0.6))
    (utterance,) = segmenter.push(samples(0, 3.2)) + segmenter.flush()
    early, context, meter = utterance.halves()[0], UtteranceContext([]), Meter()

    def decoder(live):
        return tiny._recognizer.open(TranscribeOptions(), live).start_utterance([], meter)

    with torch.inference_mode():
        whole, live = complete(decoder(live=False).final(utterance, context)), decoder(live=True)
        assert complete(live.partial(early))
        complete(live.final(early, context))
        next(cancelled := live.final(utterance, context))
        cancelled.close()
        assert complete(live.final(utterance, context)) == whole
        assert complete(live.partial(utterance)) == complete(decoder(live=True).partial(utterance))
        assert complete(live.final(utterance, context)) == whole
    assert whole.words
    assert not meter.lossy


def test_finals_do_not_depend_on_the_chunks_or_on_what_partials_heard(tiny):
    run = [samples(0.3, 2.72), samples(3.82, 7.15), samples(8.52, 11.05)]  # no pauses, so a cut is forced
    data, options = (
        to_pcm(*run * 3, silence(1.5), samples(0, 3.2)),
        TranscribeOptions(words=True, endpoint_seconds=1),
    )
    at_once = results(tiny.stream([data], PCM, options))
    assert len(at_once) >= 3
    assert results(tiny.stream(patiently(tiny, data), PCM, options)) == at_once
    assert results(tiny.stream(cut(data, 321), PCM, options)) == at_once
    assert tiny.info.helpers[0].startswith("no label context")


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize("end", [2.6, 2.7])
def test_the_last_word_survives_when_the_audio_stops_at_its_end(end, live):
    (final,) = finals(model().stream([pcm(1.2, end)], PCM, plain(words=True), live=live))
    assert spoken(final.text)[-1] == "station"
    assert final.words[-1].start < final.words[-1].end <= round(final.end, 3)


def test_a_hot_word_is_written_where_it_sounds_right_and_nowhere_else():
    options = plain(hot_words=(HotWord("Greenfields"), HotWord("Kubernetes")))
    transcript = model().transcribe(samples(3.4, 7.6), options)
    assert "GREENFIELDS AND QUIET VILLAGES" in transcript.text
    assert ("KUBERNETES" in transcript.text, transcript.stats.lossy) == (False, ("hot_words",))


@pytest.mark.parametrize("live", [False, True])
def test_non_speech_gives_no_text_whatever_the_hot_words(data, live):
    options = plain(hot_words=(HotWord("Foretell", 10), HotWord("oh", 10)))
    inputs = {clip.stem: ([clip.read_bytes()],) for clip in sorted((data / "non-speech").iterdir())}
    inputs |= {"silence": ([to_pcm(silence(5))], PCM), "noise": ([to_pcm(noise(0))], PCM)}
    with_text = {
        name
        for name, arguments in inputs.items()
        for final in finals(model().stream(*arguments, options=options, live=live))
        if final.text
    }
    assert with_text == set()


def test_a_language_model_repairs_the_text_within_its_budget():
    """It takes several cuts of the sentence, because rounding decides which of them the beam gets wrong."""
    right = {"fusion": 0, "fusion_timeout": 0}
    for start in (7.8, 8.0, 8.2, 8.3):
        for seconds, outcome in ((600, "fusion"), (1e-9, "fusion_timeout")):
            transcript = model().transcribe(samples(start, 11.5), TranscribeOptions(fusion_seconds=seconds))
            assert transcript.stats.lossy == (outcome,)
            right[outcome] += spoken(transcript.text) == spoken(SENTENCES[2])
    assert right["fusion"] > right["fusion_timeout"]


def test_read_speech_is_accurate_whole_and_live(data):
    clips = read_clips(data / "speech-eval", 8)  # one is in dialect, and one has Latin

    def rate(live):
        streams = (model().stream([clip.path.read_bytes()], options=plain(), live=live) for clip in clips)
        return error_rate(clips, [" ".join(final.text for final in finals(s)) for s in streams])

    assert (whole := rate(live=False)) < 12
    assert rate(live=True) <= 1.3 * whole


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "translate"}, "cannot translate"),
        ({"languages": ("en", "fr")}, "cannot detect"),
        ({"draft": "hybrid"}, "no drafts"),
        ({"prompt": "Trains"}, "only through a language model"),
        ({"hot_words": (HotWord("東京"),)}, "cannot spell"),
        ({"hot_words": (HotWord("?!"),)}, "nothing that this model can spell"),
    ],
)
def test_what_a_ctc_model_cannot_do_is_refused(tiny, options, message):
    with pytest.raises(OptionError, match=message):
        tiny.stream(iter(pytest.fail, None), PCM, TranscribeOptions(**options))
