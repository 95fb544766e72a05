"""Streaming synthesis from a VITS model that Piper has exported to ONNX.

The exported graph makes a whole sentence at once. Here it is cut in three. The text encoder reads the whole
sentence. The flow and the HiFi-GAN decoder are convolutions, so they run on one window of frames at a time.
Each window includes its receptive field, and so the samples are those of the whole graph.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime

from foretell.tts.onnx_graph import Graph, blocked_decoder, receptive_field

# Chunks grow, since each is made while the last one plays. A frame is 256 samples, or about 12 ms.
_FIRST_CHUNK_FRAMES, _CHUNK_GROWTH, _MAX_CHUNK_FRAMES = 22, 4, 256
_MIN_WINDOW_FRAMES = 32  # for one thread: a smaller window would be mostly context
_FLOW_FRAMES = 768  # at a time, after the first chunk: the flow is cheap, and its receptive field is wide


class Scales(NamedTuple):
    """VITS's sampling settings, in the order of the graph's input."""

    noise: float
    length: float
    duration_noise: float


class Latents(NamedTuple):
    frames: np.ndarray
    """[1, channels, frames]: a sample of the prior."""
    durations: np.ndarray
    """[ids]: the frames of each phoneme id."""
    speaker: int


class Vits:
    def __init__(self, path: Path, threads: int) -> None:
        """Raises `ValueError` if the graph is not Piper's."""
        graph = Graph(onnx.load(path, load_external_data=False))
        duration_noise, noise = graph.find("RandomNormalLike")
        (durations,), upsample = graph.find("Ceil"), graph.find("ConvTranspose")
        # latents = mean + noise * deviation * scale, which is computed here so that a seed can decide it.
        mean = noise.input[0]
        (deviation,) = set(graph.consumer(noise.output[0], "Mul").input) - {noise.output[0]}
        latents, features = graph.consumer(mean, "Add").output[0], upsample[0].input[0]
        # The flow multiplies by a mask of the batch's padding, which for one sentence is all ones.
        mask = graph.last_before(features, "Mul").input[1]
        samples = graph.find("Tanh")[-1].output[0]

        text_inputs = {"input": "ids", "input_lengths": "length", "scales": "scales"}
        encoder = graph.cut(
            {**text_inputs, duration_noise.output[0]: "noise"}, [mean, deviation, durations.output[0]]
        )
        flow = graph.cut({latents: "latents", mask: "mask"}, [features])
        decoder = graph.cut({features: "features"}, [samples])
        self._flow_context, _ = receptive_field(flow.graph)
        self._decoder_context, self.frame_samples = receptive_field(decoder.graph)
        self._encoder, self._flow = _Session(encoder, threads), _Session(flow, threads)
        # The decoder's layers are too narrow to share between threads, so each thread takes its own window.
        self._decoder = _Session(blocked_decoder(decoder), 1)
        self._threads, self._pool = threads, ThreadPoolExecutor(threads)

    def encode(self, ids: Sequence[int], scales: Scales, speaker: int, seed: int) -> Latents:
        rng = np.random.default_rng(seed)
        mean, deviation, durations = self._encoder(
            ids=np.array([ids], np.int64),
            length=np.array([len(ids)], np.int64),
            scales=np.array(scales, np.float32),
            noise=rng.standard_normal((1, 2, len(ids)), np.float32),
            speaker=np.array([speaker], np.int64),
        )
        frames = mean + rng.standard_normal(mean.shape, np.float32) * deviation * np.float32(scales.noise)
        return Latents(frames, durations.ravel(), speaker)

    def decode(self, latents: Latents) -> Iterator[np.ndarray]:
        """The sentence's fp32 samples, chunk by chunk."""
        total, context = latents.frames.shape[2], self._decoder_context
        features = self._run_flow(latents, 0, _FIRST_CHUNK_FRAMES + context)
        start, size = 0, _FIRST_CHUNK_FRAMES
        while start < total:
            end, ready = min(start + size, total), features.shape[2]
            if ready < min(end + context, total):
                features = np.concatenate([features, self._run_flow(latents, ready, ready + _FLOW_FRAMES)], 2)
            windows = max(min(self._threads, (end - start) // _MIN_WINDOW_FRAMES), 1)
            cuts = np.linspace(start, end, windows + 1, dtype=int)
            yield np.concatenate([*self._pool.map(partial(self._run_decoder, features), cuts, cuts[1:])])
            start, size = end, min(_CHUNK_GROWTH * size, _MAX_CHUNK_FRAMES)

    def _run_decoder(self, features: np.ndarray, start: int, end: int) -> np.ndarray:
        first = max(start - self._decoder_context, 0)
        (samples,) = self._decoder(features=features[:, :, None, first : end + self._decoder_context])
        return samples.ravel()[(start - first) * self.frame_samples : (end - first) * self.frame_samples]

    def _run_flow(self, latents: Latents, start: int, end: int) -> np.ndarray:
        """[1, channels, frames]: the decoder's input from frame `start` to frame `end`."""
        first = max(start - self._flow_context, 0)
        window = latents.frames[:, :, first : end + self._flow_context]
        speaker = np.array([latents.speaker], np.int64)
        (features,) = self._flow(latents=window, mask=np.ones_like(window[:, :1]), speaker=speaker)
        return features[:, :, start - first : end - first]


class _Session:
    """An ONNX Runtime session. It ignores `speaker` if the model has only one."""

    def __init__(self, model: onnx.ModelProto, threads: int) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        # Each session has its own threads, which would otherwise spin while the next session runs.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._session = onnxruntime.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"]
        )
        self._inputs = [each.name for each in model.graph.input]

    def __call__(self, **inputs: np.ndarray) -> list[np.ndarray]:
        return list(self._session.run(None, {name: inputs[name] for name in self._inputs}))
