import json

import pytest
import torch
from transformers import WhisperForConditionalGeneration

from foretell import ModelError, ModelOptions, OptionError, TranscribeOptions, Transcriber
from foretell.asr.whisper.audio import fitted_window, full_window, log_mel_spectrogram, window_mel
from foretell.asr.whisper.model import Whisper
from foretell.decoding.draft import Draft
from foretell.decoding.encoding import encode
from foretell.decoding.jobs import complete
from foretell.decoding.loop import verify
from foretell.kernels import select_backend
from foretell.models.checkpoint import Checkpoint
from foretell.models.whisper import EncoderInput, WhisperConfig, WhisperEncoder
from tests.speech import finish, samples
from tests.tiny_whisper import END, START, write_tiny_whisper

SHAPES = {
    "plain": {},
    "turbo": {"mel_bins": 128, "encoder_layers": 3, "decoder_layers": 1},
    "english": {"multilingual": False},
}


def logits(folder, precision, tokens):
    whisper = Whisper(Checkpoint(str(folder)), select_backend("cpu", precision))
    state = complete(whisper.encode(samples(0, 3), full_window()))
    _, _, output = verify(whisper.decoder, [(state, tokens, Draft())])
    return whisper.decoder.logits(output.hidden).float()


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 0.15), ("int8", 0.15)])
def test_logits_match_transformers(tmp_path, shape, precision, tolerance):
    write_tiny_whisper(tmp_path, **SHAPES[shape])
    reference, tokens = WhisperForConditionalGeneration.from_pretrained(tmp_path), [START, *range(40, 60)]
    mel = log_mel_spectrogram(samples(0, 3), reference.config.num_mel_bins, 3000).T[None]
    with torch.inference_mode():
        expected = reference(mel, decoder_input_ids=torch.tensor([tokens])).logits[0, :, : END + 1]
        actual = logits(tmp_path, precision, tokens)
    assert actual[:, 1:3].isneginf().all()  # the checkpoint's suppressed tokens
    assert (actual - expected)[:, 3:].norm() / expected.norm() < tolerance


def tiny_encoder(folder, precision):
    write_tiny_whisper(folder)
    checkpoint = Checkpoint(str(folder))
    return WhisperEncoder(
        checkpoint, WhisperConfig.from_checkpoint(checkpoint), select_backend("cpu", precision)
    )


def encoder_input(audio, past_kv=(), start=0, peak=-torch.inf):
    window = fitted_window(len(audio), start)
    return EncoderInput(window_mel(audio, 80, window, peak), window, past_kv)


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_an_input_is_encoded_alike_alone_and_in_a_batch(tmp_path, precision):
    encoder = tiny_encoder(tmp_path, precision)
    past = [torch.randn(9, *kv.shape[1:]) for kv in encoder.empty_kv]
    inputs = [
        encoder_input(samples(0, 1)),
        encoder_input(samples(1, 3), past, 9),
        encoder_input(samples(4, 4.3)),
    ]
    tolerance = 0 if encoder.backend.name.startswith("native") else 1e-4 if precision == "fp32" else 0.5
    for input, batched in zip(inputs, finish(encoder.encode(inputs)), strict=True):
        torch.testing.assert_close(complete(encode(encoder, input, 1)), batched, atol=tolerance, rtol=0)


@pytest.mark.parametrize("start", [1, 2, 3, 120])
def test_the_end_of_a_window_is_encoded_from_the_keys_and_values_of_its_start(tmp_path, start):
    encoder, audio = tiny_encoder(tmp_path, "fp32"), samples(0.3, 3)
    first = encoder_input(audio, encoder.empty_kv)
    (whole,) = finish(encoder.encode([first]))
    rest = encoder_input(audio, [kv[:start] for kv in whole.kv], start, first.mel.max().item())
    (end,) = finish(encoder.encode([rest]))
    torch.testing.assert_close((end.hidden, end.kv), (whole.hidden[start:], whole.kv), atol=1e-3, rtol=0)


def test_sharded_half_precision_weights_load(tmp_path):
    write_tiny_whisper(tmp_path)
    expected = logits(tmp_path, "fp32", [START, 50])
    model = WhisperForConditionalGeneration.from_pretrained(tmp_path).half()
    model.save_pretrained(tmp_path / "sharded", max_shard_size="500KB")
    for name in ("tokenizer.json", "generation_config.json"):
        (tmp_path / name).replace(tmp_path / "sharded" / name)
    assert (tmp_path / "sharded" / "model.safetensors.index.json").exists()
    torch.testing.assert_close(logits(tmp_path / "sharded", "fp32", [START, 50]), expected, atol=0.05, rtol=0)


def test_an_english_only_model_refuses_other_languages(tmp_path):
    write_tiny_whisper(tmp_path, multilingual=False)
    with Transcriber(ModelOptions(model=str(tmp_path))) as transcriber:
        with pytest.raises(OptionError, match="no language 'fr'"):
            transcriber.transcribe(samples(), TranscribeOptions(languages=("fr",)))
        with pytest.raises(OptionError, match="English-only"):
            transcriber.transcribe(samples(), TranscribeOptions(task="translate"))


@pytest.mark.parametrize(
    ("name", "shape"),
    [("whisper-large-v3-turbo", {}), ("copy", {"mel_bins": 128, "encoder_layers": 32, "decoder_layers": 4})],
)
def test_turbo_refuses_to_translate(tmp_path, name, shape):
    write_tiny_whisper(tmp_path / name, **shape)
    whisper = Whisper(Checkpoint(str(tmp_path / name)), select_backend("cpu", "fp32"))
    whisper.resolve_options(TranscribeOptions())
    with pytest.raises(OptionError, match="whisper-large-v3-turbo was not trained to translate"):
        whisper.resolve_options(TranscribeOptions(task="translate"))


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "model.safetensors").unlink(), "no model.safetensors"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut"), "cannot read model.safetensors"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "tokenizer"),
        (lambda folder: (folder / "config.json").write_text("{"), "cannot read config.json"),
        (lambda folder: edit_config(folder, model_type="llama"), "not a Whisper"),
        (lambda folder: edit_config(folder, decoder_layers=3), "no tensor named"),
        (lambda folder: edit_config(folder, num_mel_bins=128), "does not match"),
    ],
)
def test_a_broken_checkpoint_is_named(tmp_path, damage, message):
    write_tiny_whisper(tmp_path)
    damage(tmp_path)
    with pytest.raises(ModelError, match=message):
        Transcriber(ModelOptions(model=str(tmp_path)))


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(ModelError, match="not a folder"):
        Transcriber(ModelOptions(model=str(tmp_path / "absent")))
