import io
import wave
from itertools import pairwise

import numpy as np
import pytest
import soxr

from foretell import AudioFormat, InputError, OptionError, TranscribeOptions
from tests.speech import PCM, SAMPLE, SENTENCES, load, samples, silence, spoken, to_pcm


def test_the_sample_is_transcribed_with_times_and_confidences():
    transcript = load().transcribe(SAMPLE, TranscribeOptions(words=True))
    assert transcript.language == "en"
    assert [spoken(segment.text) for segment in transcript.segments] == [spoken(s) for s in SENTENCES]
    times = [time for segment in transcript.segments for time in (segment.start, segment.end)]
    assert times == pytest.approx([0.3, 2.7, 3.8, 7.2, 8.5, 11.1], abs=0.25)
    assert " ".join(word.word for word in transcript.words) == transcript.text
    assert all(a.start < a.end <= b.start for a, b in pairwise(transcript.words))
    assert all(0.2 < word.confidence <= 1 for word in transcript.words)
    stats = transcript.stats
    assert stats.tokens > 30
    assert 0 < stats.decode_seconds < stats.seconds


def test_a_silent_file_has_no_text_even_with_a_prompt():
    transcript = load().transcribe(silence(5), TranscribeOptions(prompt="Foretell, Kubernetes"))
    assert (transcript.text, transcript.language, transcript.duration) == ("", None, 5)


@pytest.mark.parametrize("rate", [8_000, 44_100, 48_000])
def test_any_rate_with_speech_on_the_right_only(rate):
    right = soxr.resample(samples(0, 3.2), 16_000, rate)
    data = to_pcm(np.stack([np.zeros_like(right), right], axis=1).ravel())
    transcript = load().transcribe(
        data, audio_format=AudioFormat(encoding="s16le", sample_rate=rate, channels=2)
    )
    assert spoken(transcript.text) == spoken(SENTENCES[0])


def test_a_very_quiet_recording_is_heard():
    assert spoken(load().transcribe(samples() * 0.003).text) == spoken(*SENTENCES)


def test_channels_are_transcribed_apart_and_tagged():
    left, right = (
        np.concatenate([samples(0, 3.2), silence(2)]),
        np.concatenate([silence(1), samples(3.4, 7.6)]),
    )
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((2, 2, 16_000, 0, "NONE", ""))
        writer.writeframes(to_pcm(np.stack([left, right], axis=1).ravel()))
    transcript = load().transcribe(file.getvalue(), TranscribeOptions(split_channels=True))
    assert [(s.channel, spoken(s.text)) for s in transcript.segments] == [
        (0, spoken(SENTENCES[0])),
        (1, spoken(SENTENCES[1])),
    ]


def test_a_prompt_sets_the_style():
    prompt = "THE NIGHT BUS WAS LATE AGAIN. IT WAITED BY THE BRIDGE. NOBODY GOT ON."
    assert load().transcribe(samples(0, 3.2), TranscribeOptions(prompt=prompt)).text.isupper()


def test_a_prompt_beyond_the_decoders_positions_is_trimmed_and_named():
    prompt = " ".join(f"Carriage {number} is full." for number in range(150))
    transcript = load().transcribe(samples(0, 3.2), TranscribeOptions(prompt=prompt))
    assert spoken(transcript.text) == spoken(SENTENCES[0])
    assert "trimmed_prompt" in transcript.stats.lossy


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"languages": ("xx",)}, "no language 'xx'"),
        ({"draft": "oracle"}, "draft"),
        ({"prompt": "\ud800"}, "Unicode"),
    ],
)
def test_bad_options_are_refused_before_any_audio_is_read(options, message):
    with pytest.raises(OptionError, match=message):
        load().stream(iter(pytest.fail, None), PCM, TranscribeOptions(**options))


def test_nan_is_refused_by_name():
    with pytest.raises(InputError, match="NaN"):
        load().transcribe(np.concatenate([samples(0, 1), np.float32([np.nan])]))


def test_a_long_file_is_decoded_in_batches_of_bounded_size(monkeypatch):
    transcriber, sizes = load("openai/whisper-tiny"), []
    loop = transcriber._recognizer.whisper.loop
    step = loop.step
    monkeypatch.setattr(loop, "step", lambda generations: sizes.append(len(generations)) or step(generations))
    transcript = transcriber.transcribe(np.concatenate([samples(0, 3.2), silence(1.5)] * 20))
    assert spoken(transcript.text) == spoken(SENTENCES[0]) * 20
    assert 2 <= max(sizes) <= 8
