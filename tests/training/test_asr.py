"""The recipes for recognition from end to end, on a few seconds of speech."""

import json
import wave

import pytest
import torch

from foretell import ModelOptions, OptionError, Partial, TranscribeOptions, Transcriber
from foretell.asr.ctc.streaming import BLOCKS, default_prefix_kv
from foretell.kernels import select_backend
from foretell.models.checkpoint import Checkpoint
from foretell.models.wav2vec2 import BlockEncoder, Wav2Vec2
from foretell.models.weights import Weights
from foretell.training.asr import hybrid, hybrid_data, label_context
from foretell.training.asr.adapters import AdapterTrainer
from foretell.training.run import Run
from tests.speech import LANGUAGE_MODEL, PCM, SENTENCES, patiently, pcm, results, samples
from tests.tiny_wav2vec2 import write_tiny_wav2vec2

TINY = "openai/whisper-tiny"
TIMES = ((0, 3.3), (3.3, 8), (8, None))


@pytest.fixture
def folder(tmp_path):
    (data := tmp_path / "data").mkdir()
    for number, times in enumerate(TIMES):
        with wave.open(str(data / f"{number}.wav"), "wb") as file:
            file.setparams((1, 2, 16_000, 0, "NONE", ""))
            file.writeframes(pcm(*times))
    (data / "broken.wav").write_bytes(b"RIFF")
    return data


def run(folder, model, **options):
    places = {"data": folder, "output": folder.parent / "out.safetensors", "work": folder.parent / "work"}
    return Run(**places, model=ModelOptions(model=str(model), device="cpu"), **options)


def write_manifest(folder, *rows):
    (folder / "manifest.jsonl").write_text("\ufeff" + "\r\n".join(map(json.dumps, rows)) + "\r\n\r\n")


def test_a_fast_decoder_is_trained_from_audio_alone(folder, monkeypatch, caplog):
    plan = run(folder, TINY, epochs=160, credit="Ours")
    assert hybrid.train(plan)["languages"] == ["en"]
    assert "broken.wav" in caplog.text
    weights = Weights.load(plan.output, "hybrid")
    assert weights.about["data"] == "Ours"

    with Transcriber(ModelOptions(model=TINY, drafter=str(plan.output), device="cpu")) as transcriber:
        drafted, plain = (
            transcriber.transcribe(samples(), TranscribeOptions(draft=d)) for d in ("auto", "none")
        )
    assert drafted.text == plain.text
    assert drafted.stats.passes < 0.75 * plain.stats.passes

    monkeypatch.setattr(
        hybrid_data, "read_utterances", pytest.fail
    )  # a second run finds all of its work done
    hybrid.train(plan)
    torch.testing.assert_close(Weights.load(plan.output, "hybrid").tensors, weights.tensors)


def test_a_folder_without_speech_is_refused(tmp_path):
    with pytest.raises(OptionError, match="holds no recordings"):
        hybrid.train(run(tmp_path, TINY))


@pytest.mark.parametrize("lail", [None, LANGUAGE_MODEL])
def test_a_label_context_head_is_trained_and_used(folder, lail):
    write_tiny_wav2vec2(model := folder.parent / "model")
    rows = [{"audio": f"{number}.wav", "text": text} for number, text in enumerate(SENTENCES)]
    write_manifest(
        folder, *rows, {"text": "Only text."}, {"audio": "0.wav"}, {"audio": "broken.wav", "text": "A"}
    )
    plan = run(folder, model, epochs=2)
    assert label_context.train(plan, lail)["held_out_words"] == 9
    with Transcriber(ModelOptions(model=str(model), head=str(plan.output), device="cpu")) as transcriber:
        on, off = (
            [*transcriber.stream(patiently(transcriber, pcm(0, 3.3)), PCM, options)]
            for options in (TranscribeOptions(), TranscribeOptions(label_context=False))
        )
    texts = [[e.settled + e.tentative for e in events if isinstance(e, Partial)][-1] for events in (on, off)]
    assert texts[0] != texts[1]
    assert results(on) == results(off)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ([1], "line 2 .* not an object"),
        ({"text": 5}, "line 2 .* not an object"),
        ({"path": "0.wav"}, "line 2 .* neither"),
        ({"audio": "gone.wav"}, "line 2 .* not a file"),
        ({"text": "More"}, "under two recordings"),
    ],
)
def test_a_bad_manifest_is_refused_by_line(folder, row, message):
    write_tiny_wav2vec2(model := folder.parent / "model")
    write_manifest(folder, {"audio": "0.wav", "text": SENTENCES[0]}, row)
    with pytest.raises(OptionError, match=message):
        label_context.train(run(folder, model))


@torch.no_grad()
def test_the_adapters_are_trained_on_what_a_stream_computes(tmp_path, monkeypatch):
    write_tiny_wav2vec2(tmp_path)
    checkpoint, audio, seen = Checkpoint(str(tmp_path)), samples(0, 6).copy(), []
    model = Wav2Vec2(checkpoint, select_backend("cpu", "fp32"))
    blocks = type(BLOCKS)(16, 18, 48)
    trainer = AdapterTrainer(checkpoint, model, blocks, default_prefix_kv(model))
    trainer.up.normal_()
    encoder = BlockEncoder(model, blocks, *trainer.export())
    streamed = torch.cat([encoder.step(audio, ended=False).logits[:16] for _ in range(12)])
    finish = model.ctc_head
    monkeypatch.setattr(model, "ctc_head", lambda x: seen.append(finish(x)) or seen[-1])
    trainer.loss(audio)
    torch.testing.assert_close(seen[0][1], streamed, atol=2e-3, rtol=0)
