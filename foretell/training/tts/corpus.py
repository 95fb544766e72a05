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

from foretell.api.errors import ModelError
from foretell.api.extras import require_extra
from foretell.kernels import Backend
from foretell.models.checkpoint import Checkpoint
from foretell.models.hub_cache import repair_cached_file
from foretell.models.weights import save_tensors
from foretell.training.data import cache_path, progress
from foretell.training.loop import autocast

_REPOSITORY, _VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
_MAX_LEAD_SECONDS, _GAIN = 0.08, 0.7


class PiperTeacher:
    """The piper voice, followed by the codec's encoder."""

    def __init__(self, codec: Checkpoint, num_codebooks: int, backend: Backend) -> None:
        require_extra("tts", "`foretell train voice`", "transformers", "piper")
        import onnxruntime
        from huggingface_hub import hf_hub_download
        from piper import PiperConfig, PiperVoice
        from transformers import AutoModel

        names = (_VOICE, f"{_VOICE}.json")
        try:
            model, config = (hf_hub_download(_REPOSITORY, name) for name in names)
        except Exception as error:  # the hub's errors share no base class with those of its HTTP client
            raise ModelError(f"the hub did not supply {_VOICE} of {_REPOSITORY}: {error}") from error
        for name in names:
            repair_cached_file(_REPOSITORY, Path(model).parents[_VOICE.count("/")], name)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = backend.threads
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # torch runs between calls
        session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        self._piper = PiperVoice(session, PiperConfig.from_dict(json.loads(Path(config).read_bytes())))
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
