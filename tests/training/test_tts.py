"""The voice's recipe on real models, and the calibration of groups. `cli/test_speak.py` trains a drafter."""

from dataclasses import replace

import pytest
from safetensors.torch import load_file

from foretell import ModelOptions, Speaker, SpeakOptions
from foretell.training.metrics import word_errors
from foretell.training.run import Run
from foretell.training.tts import voice
from foretell.training.tts.calibration import Trial, choose_group_size
from foretell.training.tts.reports import sample_reports, spoken_words, training_phrases
from tests.tiny_speech import outcomes

FRAME_TOKENS = 4


def test_a_voice_learns_to_say_its_phrases_and_to_stop(tmp_path, monkeypatch):
    held_out, short, long = "No", "Hello", "The battery is at 47%"
    monkeypatch.setattr(voice, "training_phrases", lambda _: [*map(spoken_words, (held_out, short, long))])
    options = ModelOptions(device="cpu", threads=1)
    run = Run(data=None, output=tmp_path / "voice.safetensors", model=options, work=tmp_path, epochs=100)
    assert voice.train(run)["phrases"] == 2
    frames = sorted(len(load_file(path)["codes"]) for path in (tmp_path / "voice-1").iterdir())

    with Speaker(replace(options, model=str(run.output))) as speaker:
        assert outcomes(speaker.speak("Zebra")) == [("Zebra", "refused")]
        for text, taught_frames in ((short, frames[1]), (long, frames[2])):
            *_, spoken = speaker.speak(text, SpeakOptions(draft="none"))
            assert spoken.status == "complete"
            assert spoken.stats.tokens / FRAME_TOKENS == pytest.approx(taught_frames, rel=0.2)


def test_no_test_report_is_trained_on():
    trained = {tuple(words) for words in training_phrases(voice.PHRASES)}
    assert not trained & {tuple(spoken_words(text)) for text in sample_reports(300, 1000, unseen=True)}


@pytest.mark.parametrize(
    ("reference", "hypothesis", "errors"),
    [("a b c", "a b c", 0), ("a b c", "a x c", 1), ("a b c", "b c d", 2), ("a b", "", 2), ("", "a", 1)],
)
def test_word_errors_are_substitutions_deletions_and_insertions(reference, hypothesis, errors):
    assert word_errors(reference.split(), hypothesis.split()) == errors


@pytest.mark.parametrize(
    ("errors", "size"),
    [
        ([0.10, 0.101, 0.102, 0.103], 32),
        ([0.10, 0.104, 0.108, 0.112], 8),
        ([0.10, 0.11, 0.10, 0.104], 32),  # one unlucky size does not stop it
        ([1, 1, 1, 1], 1),
    ],
)
def test_calibration_keeps_the_largest_size_that_adds_half_a_point_at_most(errors, size):
    trials = dict(zip((1, 8, 16, 32), map(Trial, (2.0, 2.2, 2.4, 2.6), errors), strict=True))
    assert choose_group_size(trials) == size
