"""Parakeet TDT as others run it: in transformers, and in int8 under ONNX Runtime."""

import tempfile
from abc import ABC, abstractmethod
from pathlib import Path

import numpy as np
import onnxruntime
import torch
import transformers
from onnxruntime.quantization import quantize_dynamic
from torch import Tensor, nn

from foretell.api.options import SAMPLE_RATE
from foretell.asr.segmenter import Segmenter, SegmenterConfig
from foretell.media.source import read_samples
from foretell.models.checkpoint import Checkpoint
from foretell.models.conformer import MAX_FRAMES
from foretell.models.hub_cache import cache_folder

_WHOLE_SECONDS = 30  # a longer file is cut into utterances


class _Peer(ABC):
    def __init__(self, model: str) -> None:
        self._checkpoint = Checkpoint(model)
        self._processor = transformers.AutoProcessor.from_pretrained(self._checkpoint.folder)

    def transcribe(self, path: Path) -> str:
        """A long file is cut by Foretell's voice detector. A short one is spared that work."""
        pieces = [samples := read_samples(path)]
        if len(samples) > _WHOLE_SECONDS * SAMPLE_RATE:
            segmenter = Segmenter(SegmenterConfig.file(fitted=True))
            pieces = [utterance.samples for utterance in (*segmenter.push(samples), *segmenter.flush())]
        tokens = []
        for piece in pieces:
            inputs = self._processor.feature_extractor(piece, sampling_rate=SAMPLE_RATE, return_tensors="pt")
            tokens += self._generate(inputs.input_features[:, :-1])  # the last frame is padding
        return self._processor.tokenizer.decode(tokens, skip_special_tokens=True, group_tokens=False)

    @abstractmethod
    def _generate(self, features: Tensor) -> list[int]:
        """Greedy tokens for [1, frames, mels]."""


class TransformersPeer(_Peer):
    """fp32, with the library's own `generate`."""

    def __init__(self, model: str, threads: int) -> None:
        super().__init__(model)
        self._model, self._threads = (
            transformers.ParakeetForTDT.from_pretrained(self._checkpoint.folder),
            threads,
        )

    def _generate(self, features: Tensor) -> list[int]:
        torch.set_num_threads(self._threads)
        return (
            self._model.generate(input_features=features, max_new_tokens=features.shape[1])
            .sequences[0]
            .tolist()
        )


class OnnxPeer(_Peer):
    """Dynamic int8. The first use exports the model to `folder`, which takes a few minutes and 8 GB."""

    def __init__(self, model: str, threads: int, folder: Path | None = None) -> None:
        super().__init__(model)
        folder = folder or cache_folder() / "onnx" / model.replace("/", "--")
        if not folder.exists():
            _export(self._checkpoint, folder)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        # Or one session's threads would spin on the cores that the next one needs.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._encoder, self._predictor, self._joint = (
            onnxruntime.InferenceSession(folder / f"{name}.onnx", options, ["CPUExecutionProvider"])
            for name in ("encoder", "predictor", "joint")
        )

    def _generate(self, features: Tensor) -> list[int]:
        config, encoded = self._checkpoint.config, self._encoder.run(None, {"features": features.numpy()})[0]
        blank, vocab_size = config["blank_token_id"], config["vocab_size"]
        hidden = cell = np.zeros((config["num_decoder_layers"], 1, config["decoder_hidden_size"]), np.float32)
        tokens, predicted, frame, symbols = [blank], None, 0, 0
        while frame < encoded.shape[1]:
            if predicted is None:
                inputs = {"token": np.array([tokens[-1:]]), "hidden": hidden, "cell": cell}
                predicted, hidden, cell = self._predictor.run(None, inputs)
            logits = self._joint.run(None, {"predicted": predicted, "frame": encoded[:, frame : frame + 1]})[
                0
            ][0, 0]
            token, duration = (
                int(logits[:vocab_size].argmax()),
                config["durations"][logits[vocab_size:].argmax()],
            )
            if token != blank:
                tokens.append(token)
                predicted, symbols = None, symbols + 1
            if duration or token == blank or symbols == config["max_symbols_per_step"]:
                frame, symbols = frame + max(duration, 1), 0
        return tokens[1:]


class _Function(nn.Module):
    """A function as a module. `used` holds the weights that it reads."""

    def __init__(self, function, *used: nn.Module) -> None:
        super().__init__()
        self.forward, self.used = function, nn.ModuleList(used)


def _as_matmul(conv: nn.Conv1d) -> nn.Module:
    """ONNX Runtime's dynamic int8 is fast for a matmul, and slow for a convolution."""
    linear = nn.Linear(conv.in_channels, conv.out_channels, conv.bias is not None, device="meta")
    linear.weight, linear.bias = nn.Parameter(conv.weight[:, :, 0], requires_grad=False), conv.bias
    return _Function(lambda x: linear(x.transpose(1, 2)).transpose(1, 2), linear)


def _tabled(keys: Tensor) -> nn.Module:
    """Looks the positions' keys up, as Foretell does. The published exports project them on every call."""
    return _Function(lambda x: keys[:, MAX_FRAMES - 1 - x.shape[1] // 2 : MAX_FRAMES + x.shape[1] // 2])


def _export(checkpoint: Checkpoint, folder: Path) -> None:
    model = transformers.ParakeetForTDT.from_pretrained(checkpoint.folder, attn_implementation="eager")
    encoder, decoder, config = model.requires_grad_(False).encoder, model.decoder, model.config
    positions = encoder.encode_positions(torch.zeros(1, MAX_FRAMES, 1))
    for layer in encoder.layers:
        layer.self_attn.relative_k_proj = _tabled(layer.self_attn.relative_k_proj(positions))
        layer.conv.pointwise_conv1 = _as_matmul(layer.conv.pointwise_conv1)
        layer.conv.pointwise_conv2 = _as_matmul(layer.conv.pointwise_conv2)

    def predict(token: Tensor, hidden: Tensor, cell: Tensor) -> tuple[Tensor, ...]:
        output, state = decoder.lstm(decoder.embedding(token), (hidden, cell))
        return decoder.decoder_projector(output), *state

    row, state = (torch.zeros(n, 1, config.decoder_hidden_size) for n in (1, config.num_decoder_layers))
    graphs = {
        "encoder": (
            _Function(lambda x: model.encoder_projector(encoder(x).last_hidden_state), model),
            {"features": torch.zeros(1, 200, config.encoder_config.num_mel_bins)},
        ),
        "predictor": (
            _Function(predict, decoder),
            {"token": torch.zeros(1, 1, dtype=torch.long), "hidden": state, "cell": state.clone()},
        ),
        "joint": (model.joint, {"predicted": row, "frame": row.clone()}),
    }
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        (quantized := Path(scratch, "int8")).mkdir()
        for name, (module, inputs) in graphs.items():
            exported = str(Path(scratch, f"{name}.onnx"))
            axes = {"features": {1: "frames"}} if "features" in inputs else None
            torch.onnx.export(
                module.eval(),
                tuple(inputs.values()),
                exported,
                input_names=list(inputs),
                dynamic_axes=axes,
                dynamo=False,
            )
            quantize_dynamic(
                exported,
                quantized / f"{name}.onnx",
                ["MatMul", "LSTM"],
                per_channel=True,
                reduce_range=not torch.cpu._is_vnni_supported(),  # or AVX2's 16-bit sums saturate
            )
        quantized.rename(folder)
