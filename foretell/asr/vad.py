"""Voice activity detection with Silero VAD."""

import itertools
from functools import cache
from importlib.metadata import distribution

import numpy as np
import onnxruntime

FRAME = 512
"""Samples that one probability covers: 32 ms."""

SILENT_FRAMES = 32
"""After this many frames of exact zeros the model is reset, and is not run again until there is sound."""

_CONTEXT_SAMPLES = 64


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
        self._silent = 0  # Frames of exact zeros in a row.
        self._reset()

    def _reset(self) -> None:
        self._context = np.zeros(_CONTEXT_SAMPLES, dtype=np.float32)
        self._hidden = self._cell = np.zeros((1, 1, 128), dtype=np.float32)

    def __call__(self, samples: np.ndarray) -> np.ndarray:
        """The probability of speech in each frame. `samples` are whole frames that continue the last."""
        frames = samples.reshape(-1, FRAME)
        probabilities, start = np.zeros(len(frames), dtype=np.float32), 0
        for sound, run in itertools.groupby(np.ravel(frames.any(axis=1)).tolist()):
            count = len(list(run))
            if evaluated := count if sound else min(count, max(SILENT_FRAMES - self._silent, 0)):
                probabilities[start : start + evaluated] = self._run(
                    frames[start : start + evaluated].ravel()
                )
            self._silent = 0 if sound else self._silent + count
            if self._silent >= SILENT_FRAMES:
                self._reset()
            start += count
        return probabilities

    def _run(self, samples: np.ndarray) -> np.ndarray:
        audio = np.concatenate([self._context, samples])
        self._context = audio[-_CONTEXT_SAMPLES:].copy()
        frames = np.lib.stride_tricks.sliding_window_view(audio, _CONTEXT_SAMPLES + FRAME)[::FRAME]
        inputs = {"input": np.ascontiguousarray(frames), "h": self._hidden, "c": self._cell}
        probabilities: np.ndarray
        probabilities, self._hidden, self._cell = _session().run(None, inputs)
        return probabilities
