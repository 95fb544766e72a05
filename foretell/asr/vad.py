"""Voice activity detection with Silero VAD."""

from functools import cache
from importlib.metadata import distribution

import numpy as np
import onnxruntime

FRAME = 512
"""Samples that one probability covers: 32 ms."""

_CONTEXT = 64


@cache
def _session() -> onnxruntime.InferenceSession:
    # Found without importing the package, whose import sets torch's thread count.
    path = distribution("silero-vad").locate_file("silero_vad/data/silero_vad_16k_sequence.onnx")
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.enable_cpu_mem_arena = False
    return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


class VoiceDetector:
    """One stream's state. The model is shared and holds none."""

    def __init__(self) -> None:
        self._context = np.zeros(_CONTEXT, dtype=np.float32)
        self._hidden = self._cell = np.zeros((1, 1, 128), dtype=np.float32)

    def __call__(self, samples: np.ndarray) -> np.ndarray:
        """The probability of speech in each frame. `samples` are whole frames that continue the last."""
        audio = np.concatenate([self._context, samples])
        self._context = audio[-_CONTEXT:].copy()
        frames = np.lib.stride_tricks.sliding_window_view(audio, _CONTEXT + FRAME)[::FRAME]
        inputs = {"input": np.ascontiguousarray(frames), "h": self._hidden, "c": self._cell}
        probabilities: np.ndarray
        probabilities, self._hidden, self._cell = _session().run(None, inputs)
        return probabilities
