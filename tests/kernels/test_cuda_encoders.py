"""Jobs that share an encoder's batch on a CUDA device get the results that each has alone on a CPU."""

from dataclasses import asdict

import numpy as np
import pytest
import torch

from benchmarks.gpu.checkpoints import write_wav2vec2
from foretell.asr.ctc.streaming import BlockStream, WindowEncoder
from foretell.decoding.encoding import ItemEncoder, encode
from foretell.models.checkpoint import Checkpoint
from foretell.models.wav2vec2 import Adapters, BlockConfig, BlockEncoder, Wav2Vec2, compute_prefix_kv
from foretell.models.weights import Weights, fingerprint
from foretell.vla.small import KIND
from foretell.vla.smolvlm import Adapter, AdapterConfig, Backbone
from foretell.vlm.idefics3 import Idefics3
from foretell.vlm.merging import TileInput
from tests.kernels.batches import assert_batched, assert_robots_are_batched
from tests.kernels.cases import randn
from tests.tiny_policy import SHAPE, write_tiny_policy
from tests.tiny_vla0 import write_tiny_vla0
from tests.tiny_vlm import picture, write_tiny_vlm


def small(folder):
    return write_tiny_policy(folder / "policy")


def smolvlm(folder):
    config = AdapterConfig(
        **{"model": write_tiny_vlm(folder), "tower_layers": 2, "layers": 1, "image_size": 64, "rank": 2},
        **{"cameras": ["top", "hand"], "needs_instruction": True, "profile": asdict(SHAPE.space.profile)},
        **{key: getattr(SHAPE, key) for key in ("state_mean", "state_deviation", "low", "high", "grippers")},
        horizon=2,
    )
    torch.manual_seed(0)
    adapter = Adapter(config, backbone := Backbone(config.model))
    adapter.senses.components.normal_()
    weights = Weights(KIND, fingerprint(backbone.checkpoint), asdict(config), {}, adapter.state_dict())
    weights.save(folder / "policy")
    return str(folder / "policy")


@pytest.mark.parametrize("write", [small, smolvlm, write_tiny_vla0])
def test_robots_observations(cuda, tmp_path, write):
    assert_robots_are_batched(write(tmp_path))


@pytest.mark.parametrize("merged_patches", [0, 40])
def test_tiles_that_are_whole_or_merged(cuda, tmp_path, merged_patches):
    checkpoint, groups = Checkpoint(write_tiny_vlm(tmp_path)), np.maximum(np.arange(64) - merged_patches, 0)
    first = TileInput(picture(0, 64, 64), *((groups, np.arange(16) > 5) if merged_patches else ()))

    def jobs(backend):
        family = Idefics3(checkpoint, backend)
        encoder = ItemEncoder(family.encode_batch, family.batch_tiles)
        return [encoder([first]), encoder([TileInput(picture(seed, 64, 64)) for seed in (1, 2)])]

    assert_batched(jobs, [2])


@pytest.fixture
def wav2vec2(tmp_path):
    write_wav2vec2(str(tmp_path / "model"))
    return Checkpoint(str(tmp_path / "model"))


def audio(samples, gain=1.0):
    """Its loudness rises, so that statistics over time depend on where it ends."""
    return (gain * randn(samples, seed=samples) * torch.linspace(0.1, 1, samples)).numpy()


def test_wav2vec2_s_utterances_of_unlike_lengths(cuda, wav2vec2):
    clips = [audio(400), audio(40_000, 0.01), audio(9_000, np.nan), audio(17_001)]  # NaN must spoil no other

    def job(model, clip):
        return [(yield from encode(model, clip, model.config.num_frames(len(clip))))]

    def jobs(backend):
        model = Wav2Vec2(wav2vec2, backend)
        return [job(model, clip) for clip in clips]

    assert_batched(jobs, [4])


def test_wav2vec2_s_windows_of_streams_with_unlike_pasts(cuda, wav2vec2):
    """The streams have had 0, 1 and 4 blocks, which is more than their ring buffer holds."""
    blocks = BlockConfig(size=4, ahead=3, behind=8)

    def job(encoder, windows, samples):
        seen = []
        yield from BlockStream(encoder, windows, lambda w: seen.append(w.logits) or w.logits).encode(samples)
        return seen

    def jobs(backend):
        model, shapes = Wav2Vec2(wav2vec2, backend), [(2, 8, 128), (2, blocks.window, 8), (2, 8, 128)]
        adapters = Adapters(*(backend.place(randn(*shape, seed=n) / 8) for n, shape in enumerate(shapes)))
        prefix_kv, windows = compute_prefix_kv(model, audio(4_000), 2), WindowEncoder(model)
        for past in (0, 1, 4):
            encoder = BlockEncoder(model, blocks, prefix_kv, adapters)
            samples = audio(model.config.sample_range(0, (past + 1) * blocks.size + blocks.window).stop)
            for _ in range(past):
                encoder.step(samples, ended=False)
            yield job(encoder, windows, samples)

    assert_batched(jobs, [3, 3])
