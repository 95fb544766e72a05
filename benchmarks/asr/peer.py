"""faster-whisper in int8, converted from the same checkpoint, at its fastest greedy settings."""

import os
import tempfile
from functools import partial
from pathlib import Path

import torch
from ctranslate2.converters import TransformersConverter
from faster_whisper import BatchedInferencePipeline, WhisperModel

from foretell.models.checkpoint import Checkpoint

# No beam, no fallback temperatures, no context to prefill and no timestamp tokens to decode.
_FASTEST = {"beam_size": 1, "temperature": 0, "condition_on_previous_text": False, "without_timestamps": True}


class Peer:
    def __init__(self, model: str, threads: int) -> None:
        if torch.backends.cpu.get_cpu_capability() == "AVX512":
            os.environ.setdefault("CT2_FORCE_CPU_ISA", "AVX512")  # off by default, and a little faster
        with tempfile.TemporaryDirectory() as folder:
            files = ["tokenizer.json", "preprocessor_config.json"]
            converter = TransformersConverter(str(Checkpoint(model).folder), copy_files=files)
            converter.convert(folder, quantization="int8", force=True)
            whisper = WhisperModel(folder, device="cpu", compute_type="int8", cpu_threads=threads)
        self.modes = {
            "sequential": partial(whisper.transcribe, **_FASTEST),
            # A long file is otherwise cut every 30 s and loses words, so users run this instead.
            "batched": partial(BatchedInferencePipeline(whisper).transcribe, batch_size=8, **_FASTEST),
        }

    def transcribe(self, path: Path, language: str, mode: str = "sequential") -> str:
        """Giving the language spares it a second pass of the encoder."""
        segments, _ = self.modes[mode](str(path), language=language)
        return "".join(segment.text for segment in segments)
