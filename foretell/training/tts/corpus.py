"""What the voice is trained on: reports that a piper voice reads, as Mimi's codes."""

import hashlib
import json
import logging
import random
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soxr
import torch
from torch import Tensor

from foretell.api.errors import ModelError
from foretell.api.extras import require_extra
from foretell.kernels import Backend
from foretell.models.checkpoint import Checkpoint
from foretell.models.hub_cache import repair_cached_file
from foretell.training.cache import FeatureCache
from foretell.training.precision import matmul_type
from foretell.training.tts import reports
from foretell.tts.reading import read_aloud
from foretell.tts.voice.shape import words_of

logger = logging.getLogger(__name__)

PIPER = ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")

_JUMBLED = 0.25  # of the phrases, whose words are in no order, so that the voice must read its prompt
_MOST_JUMBLED = 7
_OPENING_EVERY = 40
_LEAD, _GAIN = 0.08, 0.7


class Phrase(NamedTuple):
    words: list[str]
    codes: Tensor
    """[frames, slots]"""


def script(count: int) -> list[list[str]]:
    """Each phrase's words. A longer script starts with the shorter one."""
    generator, written = random.Random(0), reports.reports(0)
    every = sorted({word for text in [*reports.take(1000, 0), *reports.OPENINGS] for word in spoken(text)})
    phrases = []
    for number in range(1, count + 1):
        if number % _OPENING_EVERY == 0:
            phrases.append(spoken(reports.OPENINGS[number // _OPENING_EVERY % len(reports.OPENINGS)]))
        elif generator.random() < _JUMBLED:
            phrases.append(generator.choices(every, k=generator.randint(1, _MOST_JUMBLED)))
        else:
            phrases.append(spoken(next(written)))
    return phrases


def spoken(text: str) -> list[str]:
    return words_of(read_aloud(text, ("LATIN",)))


class Reader:
    """The piper voice, and the codec's encoder."""

    def __init__(self, codec: Checkpoint, slots: int, backend: Backend) -> None:
        require_extra("tts", "`foretell train voice`", "transformers", "piper")
        import onnxruntime
        from huggingface_hub import hf_hub_download
        from piper import PiperConfig, PiperVoice
        from transformers import AutoModel

        repository, file = PIPER
        names = (file, f"{file}.json")
        try:
            model, config = (hf_hub_download(repository, name) for name in names)
        except Exception as error:  # the hub's errors share no base class with those of its HTTP client
            raise ModelError(f"the hub did not supply {file} of {repository}: {error}") from error
        for name in names:
            repair_cached_file(repository, Path(model).parents[file.count("/")], name)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = backend.threads
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # torch runs between calls
        session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        self._piper = PiperVoice(session, PiperConfig.from_dict(json.loads(Path(config).read_bytes())))
        self._codec = AutoModel.from_pretrained(codec.folder, use_safetensors=True).to(backend.device).eval()
        self._rate, self._slots, self._device = codec.config["sampling_rate"], slots, backend.device

    @torch.inference_mode()
    def read(self, words: list[str], seed: int) -> Tensor:
        """[frames, slots]. The seed shifts the sound against the frames, and piper adds no noise."""
        from piper import SynthesisConfig

        text = " ".join(words).replace(" a m", " A-M") + "."
        (chunk,) = self._piper.synthesize(text, SynthesisConfig(noise_scale=0.0, noise_w_scale=0.0))
        samples = soxr.resample(chunk.audio_float_array * _GAIN, chunk.sample_rate, self._rate)
        samples = np.pad(samples, (int(random.Random(seed).random() * _LEAD * self._rate), 0))
        sound, device = torch.from_numpy(samples).float()[None, None], self._device
        with torch.autocast(device.type, torch.bfloat16, matmul_type(device) is torch.bfloat16):
            codes: Tensor = self._codec.encode(sound.to(device), num_quantizers=self._slots).audio_codes
        return codes[0].T.cpu()


def gather(count: int, work: Path, codec: Checkpoint, slots: int, backend: Backend) -> list[Phrase]:
    reader, phrases = None, []
    for number, words in enumerate(script(count)):
        name = hashlib.sha256(repr((number, words, slots)).encode()).hexdigest()[:32]
        if not (path := work / "voice-1" / f"{name}.safetensors").exists():
            reader = reader or Reader(codec, slots, backend)
            FeatureCache.write(path, {"codes": reader.read(words, number).short()})
            if number % 100 == 0:
                logger.info("Synthesised %d of %d phrases", number, count)
        phrases.append(Phrase(words, FeatureCache.read(path)["codes"].long()))
    return phrases
