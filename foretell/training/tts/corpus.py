"""The voice's training speech: a piper voice reads each phrase, and Mimi encodes the audio."""

import json
import random
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import soxr
import torch
from safetensors.torch import load_file
from torch import Tensor

from foretell.api.extras import require_extra
from foretell.kernels import Backend
from foretell.models.checkpoint import Checkpoint
from foretell.models.weights import save_tensors
from foretell.training.data import cache_path, progress
from foretell.training.loop import autocast
from foretell.tts.piper import find_files

_VOICE = "en_US-ljspeech-medium"
_MAX_LEAD_SECONDS, _GAIN = 0.08, 0.7


class PiperTeacher:
    """The piper voice, followed by the codec's encoder."""

    def __init__(self, codec: Checkpoint, num_codebooks: int, backend: Backend) -> None:
        require_extra("tts", "`foretell train voice`", "transformers")
        import onnxruntime
        from piper import PiperConfig, PiperVoice
        from transformers import AutoModel

        model, config = find_files(_VOICE)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = backend.threads
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # torch runs between calls
        session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        self._piper = PiperVoice(session, PiperConfig.from_dict(json.loads(config.read_bytes())))
        self._codec = AutoModel.from_pretrained(codec.folder, use_safetensors=True).to(backend.device).eval()
        self._sample_rate, self._num_codebooks = codec.config["sampling_rate"], num_codebooks

    @torch.inference_mode()
    def encode(self, words: list[str], seed: int) -> Tensor:
        """[frames, codebooks]. The seed only shifts the audio against the frames: piper adds no noise."""
        from piper import SynthesisConfig

        text = " ".join(words).replace(" a m", " A-M") + "."
        (chunk,) = self._piper.synthesize(text, SynthesisConfig(noise_scale=0.0, noise_w_scale=0.0))
        samples = soxr.resample(chunk.audio_float_array * _GAIN, chunk.sample_rate, self._sample_rate)
        lead = int(random.Random(seed).random() * _MAX_LEAD_SECONDS * self._sample_rate)
        audio = torch.from_numpy(np.pad(samples, (lead, 0))).float().to(self._codec.device)
        with autocast(audio.device):
            output = self._codec.encode(audio[None, None], num_quantizers=self._num_codebooks)
        codes: Tensor = output.audio_codes[0].T.cpu()
        return codes


def encode_corpus(
    phrases: Sequence[list[str]], cache: Path, codec: Checkpoint, num_codebooks: int, backend: Backend
) -> Iterator[Tensor]:
    teacher = None
    for index, words in progress(enumerate(phrases), f"Synthesized %d of {len(phrases)} phrases"):
        if not (path := cache_path(cache, repr((index, words, num_codebooks)))).exists():
            teacher = teacher or PiperTeacher(codec, num_codebooks, backend)
            save_tensors(path, {"codes": teacher.encode(words, index).short()})
        yield load_file(path)["codes"].long()
