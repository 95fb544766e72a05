"""Piper voices, with the default one from the hub."""

import json

import numpy as np
import onnxruntime
import piper
import pytest

from foretell import (
    Audio,
    AudioFormat,
    ModelError,
    ModelOptions,
    OptionError,
    Speaker,
    SpeakOptions,
    TranscribeOptions,
    Transcriber,
)
from foretell.api.modalities import TTS
from foretell.tts.piper import find_files
from foretell.tts.vits import Scales
from tests.tiny_speech import barge_in, outcomes, sound

TEXT = "The morning train to the coast leaves from the second platform."


@pytest.fixture(scope="module")
def speaker(tmp_path_factory, voice):
    """The default voice; the same from a file, as if it were German; and a speech-token model."""
    (model, config), german = find_files(TTS.default_model), tmp_path_factory.mktemp("piper") / "german.onnx"
    german.symlink_to(model)
    settings = json.loads(config.read_bytes()) | {"espeak": {"voice": "de"}, "language": {"family": "de"}}
    german.with_suffix(".onnx.json").write_text(json.dumps(settings))
    with Speaker(ModelOptions(voices=(german, voice.model), device="cpu", threads=2)) as speaker:
        yield speaker


def test_chunks_are_the_samples_of_piper_s_whole_graph(speaker):
    voice = speaker._catalogue.default
    whole = piper.PiperVoice(onnxruntime.InferenceSession(find_files(TTS.default_model)[0]), voice.config)
    quiet = piper.SynthesisConfig(noise_scale=0, noise_w_scale=0, normalize_audio=False)
    (expected,) = whole.synthesize(TEXT, quiet)
    ids = voice.front_end.phonemes_to_ids(voice.phonemize(TEXT))
    chunks = list(voice.vits.decode(voice.vits.encode(ids, Scales(0, 1, 0), 0, 0)))
    assert len(chunks) > 2
    np.testing.assert_allclose(np.concatenate(chunks), expected.audio_float_array, atol=2e-4)


def test_a_seed_repeats_a_single_word(speaker):
    first, again, other = (list(speaker.speak("Hello", SpeakOptions(seed=seed))) for seed in (0, 0, 1))
    assert (first[0].sample_rate, outcomes(first)) == (24000, [("Hello", "complete")])
    assert first[:-1] == again[:-1] != other[:-1]
    assert sound(first)[[0, -1]] == pytest.approx([0, 0], abs=1e-3)


def test_markdown_over_a_telephone_is_understood(speaker):
    events = list(speaker.speak("## Note 🎉\n- **Dr.** Lee waits 16 min", SpeakOptions(encoding="mulaw")))
    pieces = [event for event in events if isinstance(event, Audio)]
    assert {(piece.encoding, piece.sample_rate) for piece in pieces} == {("mulaw", 8000)}
    with Transcriber(ModelOptions(model="openai/whisper-base", device="cpu", threads=1)) as whisper:
        audio = b"".join(piece.pcm for piece in pieces)
        options, raw = TranscribeOptions(languages=("en",)), AudioFormat(encoding="mulaw", sample_rate=8000)
        assert "16 minutes" in whisper.transcribe(audio, options, raw).text


@pytest.mark.parametrize("speed", [0.25, 0.8, 2, 4])
def test_speed_divides_the_duration(speaker, speed):
    plain, changed = (len(sound(speaker.speak("Good morning.", SpeakOptions(speed=s)))) for s in (1, speed))
    assert plain / changed == pytest.approx(speed, rel=0.15)


def test_requests_choose_a_voice_and_openai_s_names_keep_to_the_default_language(speaker):
    def say(voice):
        return sound(speaker.speak("Seven", SpeakOptions(voice=voice))).tobytes()

    assert speaker.voices == (TTS.default_model, "german", "voice")
    assert len({*map(say, speaker.voices)}) == 3
    assert [*map(say, ("alloy", "echo", "nova"))] == [say(None), say("voice"), say(None)]
    for name, message in {"nobody": "choose en_US-ljspeech-medium, german", "german#2": "no speaker"}.items():
        with pytest.raises(OptionError, match=message):
            say(name)


def test_a_voice_reads_numbers_in_its_own_language(speaker):
    session = speaker._catalogue.start_session(SpeakOptions(voice="german"))
    assert session.split_phrases("3 km") == session.split_phrases("drei Kilometer")


def test_a_long_run_of_words_is_cut_between_them_and_only_foreign_text_is_refused(speaker):
    session = speaker._catalogue.start_session(SpeakOptions())
    phrases = session.split_phrases("777 " * 30)
    assert len(phrases) > 1
    assert all(len(phrase) <= 400 and phrase[0] == " " for phrase in phrases[1:])
    assert [status for _, status in outcomes(speaker.speak("Привет! Say да."))] == ["refused", "complete"]


@pytest.mark.parametrize("speed", [1, 2])
def test_an_interruption_tells_the_words_that_were_played(speaker, speed):
    options, first, second = SpeakOptions(speed=speed), "Hi there.", "It is **$1,250.50** now."
    pause = len(sound(speaker.speak(first, options))) / 24000

    def heard(played):
        return barge_in(speaker, f"{first} {second}", played, sentences=2, speed=speed)[-1].heard

    assert heard(pause) == first
    assert heard(pause + 1.5 / speed) == f"{first} It is"  # in the middle of the amount
    assert heard(60) == f"{first} {second}"


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "no file"),
        ({"a.onnx": ""}, "a.onnx.json"),
        ({"a.onnx": "", "a.onnx.json": "{}"}, "as a Piper voice"),
    ],
)
def test_a_bad_file_is_named(tmp_path, files, message):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(ModelError, match=message):
        Speaker(ModelOptions(model=tmp_path / "a.onnx", threads=1))
