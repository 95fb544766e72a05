"""The package's demonstration voice and its drafter, with the real codec."""

import operator
from dataclasses import replace

import pytest
import torch
from transformers import MimiModel

from foretell import (
    AudioFormat,
    InputError,
    ModelOptions,
    Speaker,
    SpeakOptions,
    TranscribeOptions,
    Transcriber,
)
from foretell.kernels import select_backend
from foretell.models.checkpoint import Checkpoint
from foretell.training.metrics import word_errors
from foretell.training.tts.reports import OPENINGS, sample_reports, spoken_words
from foretell.tts.codecs import MIMI, CodecState, Mimi
from tests.tiny_speech import sound

MODEL = ModelOptions(model="reports", device="cpu", threads=1)
REPORTS = sample_reports(24, 7, unseen=True)


@pytest.fixture(scope="module")
def speaker():
    with Speaker(MODEL) as speaker:
        yield speaker


@pytest.fixture(scope="module")
def runs(speaker):
    """The events of each report, with default options."""
    return [list(speaker.speak(text)) for text in REPORTS]


@pytest.fixture(scope="module")
def transcripts(runs):
    options, audio_format = TranscribeOptions(languages=("en",)), AudioFormat(sample_rate=24000)
    with Transcriber(replace(MODEL, model="openai/whisper-base")) as whisper:
        results = [whisper.transcribe(sound(run).astype("float32"), options, audio_format) for run in runs]
    return [spoken_words(result.text) for result in results]


def test_every_report_is_said_to_its_end(runs):
    assert [run[-1].status for run in runs] == ["complete"] * len(REPORTS)


def test_a_listener_can_tell_which_report_was_said_nine_times_in_ten(transcripts):
    references = [*map(spoken_words, REPORTS)]
    nearest = [min(references, key=lambda words: word_errors(words, heard)) for heard in transcripts]
    assert sum(map(operator.eq, nearest, references)) >= 0.9 * len(REPORTS)


def test_a_listener_gets_four_words_in_five(transcripts):
    """The docs say that about one word in eight is misheard. So few reports vary by several points."""
    references = [*map(spoken_words, REPORTS)]
    assert sum(map(word_errors, references, transcripts)) <= 0.2 * sum(map(len, references))


def test_drafts_repay_their_cost_and_groups_repay_being_lossy(speaker, runs):
    def tokens_per_pass(runs):
        return sum(run[-1].stats.tokens for run in runs) / sum(run[-1].stats.passes for run in runs)

    assert (exact := tokens_per_pass(runs)) > 1.75  # On a CPU, a pass with a draft costs so many plain ones.
    assert (
        tokens_per_pass([list(speaker.speak(text, SpeakOptions(accept="groups"))) for text in REPORTS])
        > exact
    )


@torch.no_grad()
def test_streaming_is_exact_in_fp32_and_int8_adds_little_noise(speaker, monkeypatch):
    decode, chunks = Mimi.decode, []
    monkeypatch.setattr(Mimi, "decode", lambda self, x, *rest: chunks.append(x) or decode(self, x, *rest))
    streamed = torch.tensor(sound(speaker.speak(REPORTS[0])))
    monkeypatch.undo()
    assert len(chunks) > 2
    codes, checkpoint = torch.cat(chunks).T[None], Checkpoint(MIMI, vocabulary=False)
    whole = MimiModel.from_pretrained(checkpoint.folder).decode(codes).audio_values[0, 0]

    mimi, state = Mimi(checkpoint, 4, select_backend("cpu", "fp32", 1)), CodecState()
    in_fp32 = torch.cat([mimi.decode(chunk, state, False) for chunk in chunks])
    torch.testing.assert_close(in_fp32, whole, rtol=0, atol=1e-4)
    # Noise that is 20 dB below speech does not make it harder to understand.
    assert (streamed[: len(whole)] - whole).var() < 0.01 * whole.var()


def test_it_takes_every_report_and_refuses_known_words_in_another_order(speaker):
    split = speaker._catalogue.default.split_phrases
    assert all(map(split, [*sample_reports(3000, 9), *sample_reports(500, 9, unseen=True), *OPENINGS]))
    assert split("Warning: the battery is at 47%!") == ["warning", "the battery is at forty seven percent"]
    with pytest.raises(InputError, match=r"would garble.*<thing>"):
        split("The garage door was open at 5 today.")
