"""The package's voice and drafter, the real codec, and the recipes on real models."""

import numpy as np
import pytest
import torch
from transformers import MimiModel

from foretell import Flush, InputError, ModelOptions, Speaker, SpeakOptions, Spoken
from foretell.kernels import select_backend
from foretell.models.checkpoint import Checkpoint
from foretell.training.run import Run
from foretell.training.tts import calibration, corpus, reports
from foretell.training.tts import voice as recipe
from foretell.training.tts.corpus import spoken
from foretell.training.tts.listener import listener
from foretell.tts.codecs.mimi import MIMI, Mimi
from tests.tiny_speech import outcomes, sound

MODEL = ModelOptions(device="cpu", threads=1)
REPORTS = reports.take(16, 7, unseen=True)


@pytest.fixture(scope="module")
def speaker():
    with Speaker(MODEL) as speaker:
        yield speaker


def test_whisper_understands_it_and_groups_take_fewer_passes(speaker):
    groups, exact = (
        [list(speaker.speak(t, SpeakOptions(accept=a))) for t in REPORTS] for a in ("groups", "exact")
    )
    with listener(MODEL) as hear:
        heard = [spoken(hear(torch.tensor(sound(events)).float(), 24000)) for events in groups]
    said = [*map(spoken, REPORTS)]
    assert sum(map(calibration._changes, said, heard)) < 0.25 * sum(map(len, said))  # by whisper-base

    def tokens_a_pass(runs):
        stats = [event.stats for events in runs for event in events if isinstance(event, Spoken)]
        return sum(s.tokens for s in stats) / sum(s.passes for s in stats)

    assert tokens_a_pass(groups) / 1.1 > tokens_a_pass(exact) > 2.1


@torch.no_grad()
def test_streamed_sound_is_within_25_db_of_transformers_decoding_it_whole(speaker, monkeypatch):
    decode, pieces = Mimi.decode, []
    monkeypatch.setattr(
        Mimi, "decode", lambda self, codes, *rest: pieces.append(codes) or decode(self, codes, *rest)
    )
    streamed = sound(speaker.speak(REPORTS[0]))
    monkeypatch.undo()
    codes, checkpoint = torch.cat(pieces), Checkpoint(MIMI, vocabulary=False)
    whole = MimiModel.from_pretrained(checkpoint.folder).decode(codes.T[None]).audio_values[0, 0]
    assert len(pieces) > 2
    assert 20 * np.log10(whole.std().item() / (streamed[: len(whole)] - whole.numpy()).std()) > 25
    exact = Mimi(checkpoint, 4, select_backend("cpu", "fp32", 1)).start()
    torch.testing.assert_close(
        torch.cat([exact.push(p, last=False) for p in pieces]), whole, rtol=0, atol=1e-4
    )


def test_the_recipe_makes_a_voice_that_loads(tmp_path, monkeypatch):
    monkeypatch.setattr(recipe, "PHRASES", 4)
    run = Run(data=None, output=tmp_path / "voice.safetensors", model=MODEL, work=tmp_path, epochs=2)
    assert recipe.train(run)["phrases"] == 3
    with Speaker(ModelOptions(model=str(run.output), device="cpu", threads=1)) as speaker:
        known = " ".join(corpus.script(1)[0])
        assert [status for _, status in outcomes(speaker.speak(["Zebra.", Flush(), known]))] in (
            ["refused", "complete"],
            ["refused", "runaway"],
        )


def test_it_takes_every_report_and_refuses_known_words_in_another_order(speaker):
    phrases = speaker._synthesizer.phrases
    assert all(map(phrases, [*reports.take(3000, 9), *reports.take(500, 9, unseen=True), *reports.OPENINGS]))
    assert phrases("Warning: the battery is at 47%!") == ["warning", "the battery is at forty seven percent"]
    with pytest.raises(InputError, match=r"would garble.*<thing>"):
        phrases("The garage door was open at 5 today.")
