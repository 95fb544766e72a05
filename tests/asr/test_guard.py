"""The guard, with faults put into a real model's decoding by a logit rule."""

import numpy as np
import pytest

from foretell import TranscribeOptions
from foretell.asr.vad import FRAME, VoiceDetector
from foretell.asr.whisper.model import Whisper
from foretell.asr.whisper.result import ends_in_loop, is_runaway
from tests.speech import PCM, SENTENCES, load, samples, silence, spoken, to_pcm

CLIP = samples(3.4, 7.6)


def sabotage(monkeypatch, rule, attempts):
    """Force `rule(output)` as the next token, in the first few attempts."""
    seen = []

    def force(self, logits, output, draft):
        if not output:
            seen.append(None)
        if len(seen) <= attempts and (token := rule(output)) is not None:
            logits[0, token] = 1e4

    monkeypatch.setattr(Whisper, "suppress_blank", force)


def transcribe(**options):
    return load().transcribe(CLIP, TranscribeOptions(draft="none", **options))


def stop_after(count):
    return lambda output: 50257 if len(output) == count else None


def loop(output):
    return output[-2] if len(output) >= 4 else None


def test_sound_text_is_not_retried():
    assert transcribe().stats.lossy == ("fitted_window",)
    assert transcribe(window="full").stats.lossy == ()


@pytest.mark.parametrize("fault", [stop_after(3), stop_after(8), loop])
def test_the_full_window_repairs_a_fault_of_the_fitted_one(monkeypatch, fault):
    sabotage(monkeypatch, fault, attempts=1)
    transcript = transcribe()
    assert spoken(transcript.text) == spoken(SENTENCES[1])
    assert transcript.stats.lossy == ("window_retry",)


def test_an_ending_that_both_windows_drop_is_found_by_splitting(monkeypatch):
    sabotage(monkeypatch, stop_after(4), attempts=2)
    transcript = transcribe(words=True)
    assert spoken(transcript.text) == spoken(SENTENCES[1])
    assert "split_retry" in transcript.stats.lossy
    assert transcript.words[-1].end == pytest.approx(3.7, abs=0.3)


def test_a_loop_in_both_windows_is_sampled_again(monkeypatch):
    sabotage(monkeypatch, loop, attempts=2)
    transcript = transcribe()
    assert spoken(transcript.text) == spoken(SENTENCES[1])
    assert transcript.stats.lossy == ("loop_retry", "window_retry")


def test_retries_can_be_switched_off(monkeypatch):
    sabotage(monkeypatch, stop_after(4), attempts=1)
    assert spoken(transcribe(retry=False).text) == spoken(SENTENCES[1])[:4]


def test_speech_that_really_repeats_is_kept():
    phrase = [samples(0.2, 2.9), silence(0.1)]
    transcript = load().transcribe(to_pcm(*phrase * 3), audio_format=PCM)
    assert spoken(transcript.text) == spoken(SENTENCES[0]) * 3


def test_a_short_ending_that_both_windows_drop_is_read_on_its_own(monkeypatch):
    """Whisper does this to a short sentence that repeats the one before."""
    sabotage(monkeypatch, stop_after(8), attempts=2)
    transcript = transcribe()
    assert spoken(transcript.text) == spoken(SENTENCES[1])
    assert transcript.stats.lossy == ("fitted_window", "split_retry", "window_retry")


@pytest.mark.parametrize("name", ["hungarian-dance-5.ogg", "trumpet.ogg"])
def test_music_that_the_voice_detector_takes_for_speech_has_no_text(monkeypatch, data, name):
    monkeypatch.setattr(VoiceDetector, "__call__", lambda _, frames: np.full(len(frames) // FRAME, 0.95))
    for start, end in ((0, 1.5), (1, 5)):
        assert load().transcribe(samples(start, end, path=data / "non-speech" / name)).text == ""


def test_loops_are_told_from_ordinary_repetition():
    assert ends_in_loop([1, 2] + [7] * 13)
    assert ends_in_loop([1, *range(20), *range(20)])
    assert not ends_in_loop([1, 5, 6, 7, 5, 6, 7, 5, 6, 7])
    assert not ends_in_loop([*[7] * 20, 8])
    assert not is_runaway([7] * 30, seconds=5)
    assert is_runaway([7] * 60, seconds=5)


def test_the_draft_catches_a_loop_sooner_than_the_clock_would(monkeypatch):
    def tokens(model):
        sabotage(monkeypatch, loop, attempts=1)
        transcript = load(model).transcribe(CLIP, TranscribeOptions(draft="none", window="full"))
        assert (spoken(transcript.text), transcript.stats.lossy) == (spoken(SENTENCES[1]), ("loop_retry",))
        return transcript.stats.tokens

    assert tokens("openai/whisper-base") + 20 < tokens("openai/whisper-tiny")  # which has no fast decoder
