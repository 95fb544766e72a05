"""Compares jobs that share an encoder's batches on a CUDA device with the same jobs on a CPU."""

from unittest.mock import patch

import torch
from PIL import Image

from foretell.decoding.encoding import EncoderBatch
from foretell.decoding.engine import Engine
from foretell.kernels import select_backend
from foretell.vla.runner import load_policy
from tests.tiny_policy import SHAPE
from tests.tiny_vlm import picture


def run_together(jobs):
    """Their results, and the number of inputs in each batch."""

    def submit():  # from the engine's own thread, so that it meets them all at once
        yield
        return [*map(engine.submit, jobs)]

    with patch("foretell.decoding.engine.EncoderBatch", wraps=EncoderBatch) as batches, Engine() as engine:
        results = [future.result() for future in engine.submit(submit()).result()]
    return results, [len(call.args[0]) for call in batches.call_args_list]


@torch.inference_mode()
def assert_batched(make_jobs, sizes, tolerance=1e-3):
    """`make_jobs` takes a back end. A CPU takes one input at a time, and a GPU takes batches of `sizes`."""
    expected, cpu_sizes = run_together([*make_jobs(select_backend("cpu", "fp32", 1))])
    actual, gpu_sizes = run_together([*make_jobs(select_backend("cuda", "fp32", 1))])
    assert (set(cpu_sizes), gpu_sizes) == ({1}, sizes)
    for ours, theirs in zip(actual, expected, strict=True):
        on_cpu = [tensor.cpu() for tensor in ours]
        torch.testing.assert_close(on_cpu, [*theirs], atol=tolerance, rtol=tolerance, equal_nan=True)


def assert_robots_are_batched(name):
    """Three robots, each with its own pictures, instruction and state."""

    def jobs(backend):
        policy = load_policy(name, backend)
        for robot, instruction in enumerate(SHAPE.instructions[:3]):
            images = [Image.fromarray(picture(2 * robot + n)) for n in range(len(policy.cameras) or 1)]
            yield policy.preprocess(images, instruction, [robot / 2] * policy.state_size)

    assert_batched(jobs, [3], 1e-2)  # cuDNN convolves in TF32
