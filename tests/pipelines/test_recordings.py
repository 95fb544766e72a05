"""Real recordings, from the folder that FORETELL_DATA names."""

import numpy as np
import pytest
import torch
from transformers import WhisperForConditionalGeneration, WhisperProcessor

from benchmarks.asr.corpus import error_rate, read_clips
from foretell import TranscribeOptions
from foretell.asr.whisper import decoding
from tests.speech import PCM, finals, load, samples, silence, spoken, to_pcm


def in_language(data, language):
    return [clip for clip in read_clips(data / "speech-varied") if clip.language == language]


def test_fp32_with_the_full_window_gives_transformers_tokens(data, monkeypatch):
    model = WhisperForConditionalGeneration.from_pretrained("openai/whisper-base")
    processor = WhisperProcessor.from_pretrained("openai/whisper-base")
    results, result = [], decoding.DecodingResult
    monkeypatch.setattr(
        decoding, "DecodingResult", lambda **fields: results.append(result(**fields)) or results[-1]
    )
    clips = [(clip, "transcribe") for clip in read_clips(data / "speech-eval", 4)]
    clips += [(in_language(data, "ja")[0], "transcribe"), (in_language(data, "de")[0], "translate")]
    for clip, task in clips:
        load(precision="fp32").transcribe(clip.path, TranscribeOptions(window="full", task=task))
        features = processor(clip.samples(), sampling_rate=16000, return_tensors="pt").input_features
        with torch.inference_mode():
            expected = model.generate(features, task=task)[0].tolist()
        assert [r.tokens for r in results] == [[token for token in expected if token < 50257]]
        results.clear()


def test_read_speech_is_accurate_as_files_joined_and_live(data):
    clips = read_clips(data / "speech-eval", 40)
    alone = error_rate(clips, [load().transcribe(clip.path).text for clip in clips])
    whole = type(clips[0])(clips[0].path, " ".join(clip.text for clip in clips), "en", 0)
    audio = np.concatenate([clip.samples() for clip in clips])
    assert alone < 8
    assert error_rate([whole], [load().transcribe(audio).text]) < alone + 1.5
    assert (
        error_rate([whole], [" ".join(f.text for f in finals(load().stream([to_pcm(audio)], PCM)))])
        < alone + 1.5
    )


@pytest.mark.parametrize("live", [False, True])
def test_non_speech_gives_no_text(data, live):
    clips = sorted((data / "non-speech").iterdir())
    with_text = {
        clip.stem for clip in clips for f in finals(load().stream([clip.read_bytes()], live=live)) if f.text
    }
    assert len(clips) == 23
    assert with_text == set()


def test_every_kind_of_wav_goes_through(data):
    files = sorted((data / "formats" / "wav").glob("*.wav"))
    assert len(files) == 18
    assert all(load().transcribe(file).duration > 0.5 for file in files)


@pytest.mark.parametrize("live", [False, True])
def test_each_utterance_is_labelled_with_its_own_language(data, live):
    languages = ["de", "en", "fr", "es"]
    clips = [max(in_language(data, language), key=lambda clip: len(clip.text)) for language in languages]
    audio = to_pcm(*(part for clip in clips for part in (clip.samples(), silence(1.5))))
    options = TranscribeOptions(endpoint_seconds=1.2)
    found = [f.language for f in finals(load().stream([audio], PCM, options, live=live))]
    assert list(dict.fromkeys(found)) == languages


def test_detection_stays_within_the_given_set(data):
    options = TranscribeOptions(languages=("en", "fr"))
    assert load().transcribe(in_language(data, "fr")[0].path, options).language == "fr"
    assert load().transcribe(samples(), options).language == "en"
    assert load().transcribe(in_language(data, "de")[0].path, options).language in options.languages


def test_translation_writes_english_and_names_the_spoken_language(data):
    clip = max(in_language(data, "es"), key=lambda clip: len(clip.text))
    transcript = load().transcribe(clip.path, TranscribeOptions(task="translate"))
    assert transcript.language == "es"
    assert "the" in spoken(transcript.text)


@pytest.mark.parametrize("language", ["ja", "zh"])
def test_unspaced_scripts_have_whole_characters_and_timed_words(data, language):
    for clip in in_language(data, language)[:4]:
        transcript = load().transcribe(clip.path, TranscribeOptions(languages=(language,), words=True))
        assert "\ufffd" not in transcript.text
        assert len(transcript.words) > 1
        assert "".join(word.word for word in transcript.words).replace(" ", "") == transcript.text.replace(
            " ", ""
        )
