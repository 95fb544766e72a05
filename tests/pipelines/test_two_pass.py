"""The default recognizer, with the real models."""

import pytest

from benchmarks.asr.corpus import error_rate, read_clips
from foretell import (
    HotWord,
    ModelError,
    ModelOptions,
    OptionError,
    Partial,
    TranscribeOptions,
    Transcriber,
)
from foretell.asr.parakeet.hypothesis import Hypothesis
from tests.speech import (
    CTC,
    PCM,
    SENTENCES,
    finals,
    load,
    patiently,
    pcm,
    results,
    samples,
    silence,
    spoken,
    to_pcm,
)

WHISPER, PARAKEET = "openai/whisper-base", "nvidia/parakeet-tdt-0.6b-v3"
FIRST = (0, 3.2)


def default():
    return load(None)


def varied(data, language):
    return [clip for clip in read_clips(data / "speech-varied") if clip.language == language]


def test_whisper_writes_the_partials_and_parakeet_the_finals():
    data, options = pcm(0, 8), TranscribeOptions(words=True)
    events = list(default().stream(patiently(default(), data), PCM, options))
    assert any(isinstance(event, Partial) for event in events)
    assert [(spoken(f.text), f.language, f.model) for f in finals(events)] == [
        (spoken(sentence), "en", PARAKEET) for sentence in SENTENCES[:2]
    ]
    assert all(0 < segment.no_speech_prob < 0.3 for final in finals(events) for segment in final.segments)
    assert results(events) == results(default().stream([data], PCM, options))


def test_ordinary_microphones_have_few_errors(data):
    clips = varied(data, "en")[::3]
    assert error_rate(clips, [default().transcribe(clip.path).text for clip in clips]) < 8


def test_the_reported_spanish_sentence_is_right(data):
    transcript = default().transcribe(data / "reported" / "spanish.flac")
    assert [segment.language for segment in transcript.segments] == ["es"] * 5
    assert transcript.segments[3].text == "Más vale al paso andar que correr y tropezar."


@pytest.mark.parametrize(
    ("language", "options"),
    [("ja", {}), ("zh", {"prompt": "會議", "hot_words": (HotWord("會議"),)}), ("es", {"task": "translate"})],
)
def test_other_languages_and_translations_are_whispers_own(data, language, options):
    path, options = varied(data, language)[0].path, TranscribeOptions(**options)
    segments = default().transcribe(path, options).segments
    assert segments == load().transcribe(path, options).segments
    assert {segment.model for segment in segments} == {WHISPER}


def test_a_named_language_is_obeyed(data):
    clip = max(varied(data, "de"), key=lambda clip: len(clip.text))
    transcript = default().transcribe(clip.path, TranscribeOptions(languages=("en",)))
    assert transcript.language == "en"
    assert not {"der", "die", "das", "und", "ist"} & set(spoken(transcript.text))


def test_non_speech_gives_no_text(data):
    assert not any(default().transcribe(path).text for path in (data / "non-speech").iterdir())


@pytest.mark.parametrize(("failures", "model"), [(1, PARAKEET), (2, WHISPER)])
def test_no_speech_is_lost_when_parakeet_writes_nothing(monkeypatch, failures, model):
    parakeet, calls = default()._recognizer.parakeet, []

    def search(*arguments, search=parakeet.search):
        calls.append(None)
        return Hypothesis.of([]) if len(calls) <= failures else (yield from search(*arguments))

    monkeypatch.setattr(parakeet, "search", search)
    (segment,) = default().transcribe(samples(*FIRST)).segments
    assert (segment.text, segment.model) == (SENTENCES[0], model)


def test_speech_cut_at_both_ends_keeps_its_times_inside_the_audio():
    (final,) = finals(default().stream([to_pcm(samples(4.2, 6.4))], PCM, TranscribeOptions(words=True)))
    assert "river" in spoken(final.text)
    assert all(0 <= word.start <= word.end <= final.end for word in final.words)


def test_a_prompts_names_are_hot_words():
    transcript = default().transcribe(samples(3.4, 7.6), TranscribeOptions(prompt="We visit Greenfields."))
    assert "Greenfields" in transcript.text
    assert "hot_words" in transcript.stats.lossy


def test_a_hot_word_is_refused_only_if_neither_model_can_write_it():
    def text(word):
        return default().transcribe(samples(*FIRST), TranscribeOptions(hot_words=(HotWord(word),))).text

    assert text("C#") == text("東京") == SENTENCES[0]
    with pytest.raises(OptionError, match="#"):
        text("東京#")


def test_a_final_model_that_cannot_be_had_names_the_way_to_run_without_it(tmp_path):
    with pytest.raises(ModelError, match="`--model openai/whisper-tiny` runs without it"):
        Transcriber(ModelOptions(model="openai/whisper-tiny", final_model=str(tmp_path)))


def test_a_final_model_must_be_a_parakeet_after_a_whisper():
    with pytest.raises(ModelError, match="must be a Parakeet"):
        Transcriber(ModelOptions(model="openai/whisper-tiny", final_model=CTC))
    with pytest.raises(OptionError, match="follows a Whisper"):
        Transcriber(ModelOptions(model=CTC, final_model=PARAKEET))


@pytest.mark.parametrize("live", [False, True])
def test_skipping_the_check_changes_no_text_and_misses_no_change_of_language(data, live):
    languages = ["en", "en", "ja", "es", "es", "pt", "zh", "fr"]
    longest = {code: sorted(varied(data, code), key=lambda clip: -len(clip.text)) for code in set(languages)}
    audio = to_pcm(*(part for code in languages for part in (longest[code].pop(0).samples(), silence(1.5))))
    usual, checked = (
        finals(default().stream([audio], PCM, TranscribeOptions(always_check=always), live=live))
        for always in (False, True)
    )
    assert [(f.text, f.language) for f in usual] == [(f.text, f.language) for f in checked]
    assert {f.language for f in usual} == set(languages)
    assert any("skipped_check" in f.stats.lossy for f in usual)
    assert not any("skipped_check" in f.stats.lossy for f in checked)
