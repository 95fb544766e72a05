import json

import numpy as np
import pytest
import torch
from transformers import Wav2Vec2ForCTC

from foretell import ModelError
from foretell.kernels import select_backend
from foretell.models.checkpoint import Checkpoint
from foretell.models.wav2vec2 import BlockConfig, BlockEncoder, Wav2Vec2, compute_prefix_kv
from tests.speech import finish, samples
from tests.tiny_wav2vec2 import write_tiny_wav2vec2

CLIP = samples(0, 3.2).copy()


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.inference_mode():
        yield


def load(name):
    return Wav2Vec2(Checkpoint(str(name)), select_backend("cpu", "fp32"))


def expected(oracle, audio):
    return oracle(torch.from_numpy((audio - audio.mean()) / np.sqrt(audio.var() + 1e-7))[None]).logits[0]


def logits(model, audio):
    return finish(model.encode([audio]))[0]


def windows(model, blocks, audio, prefix_kv):
    encoder = BlockEncoder(model, blocks, prefix_kv)
    return [*iter(lambda: encoder.step(audio, ended=True), None)]


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("Wav2Vec2", {}),
        ("Wav2Vec2", {"do_stable_layer_norm": True, "feat_extract_norm": "layer", "conv_bias": True}),
        ("Hubert", {"feat_proj_layer_norm": False, "num_conv_pos_embeddings": 19}),
    ],
)
def test_each_shape_gives_transformers_logits(tmp_path, family, changes):
    oracle = write_tiny_wav2vec2(tmp_path, family, **changes)
    torch.testing.assert_close(logits(load(tmp_path), CLIP), expected(oracle, CLIP), atol=5e-3, rtol=0)


def test_the_real_model_gives_transformers_labels():
    name = "facebook/wav2vec2-base-960h"
    ours, theirs = logits(load(name), CLIP), expected(Wav2Vec2ForCTC.from_pretrained(name), CLIP)
    assert ours.argmax(1).tolist() == theirs.argmax(1).tolist()
    torch.testing.assert_close(ours, theirs, atol=0.05, rtol=0)


def test_one_window_with_no_prefix_kv_is_the_whole_utterance(tmp_path):
    write_tiny_wav2vec2(tmp_path)
    model = load(tmp_path)
    clip = CLIP[model.config.sample_range(0, 151)]  # a stream's statistics cover whole frames only
    (window,) = windows(
        model, BlockConfig(100, 100, 100), clip, compute_prefix_kv(model, clip, 8)[:, :, :, :0]
    )
    torch.testing.assert_close(window.logits, logits(model, clip), atol=1e-3, rtol=0)


def test_a_block_depends_on_its_look_ahead_and_no_further(tmp_path):
    write_tiny_wav2vec2(tmp_path)
    model, blocks = load(tmp_path), BlockConfig(8, 6, 16)
    prefix_kv, changed = compute_prefix_kv(model, CLIP, 8), CLIP.copy()
    changed[(5 * 8 + 6 - 1) * 320 + 400 :] *= -1  # from the end of the fifth window
    a, b = (windows(model, blocks, audio, prefix_kv) for audio in (CLIP, changed))
    same = [torch.equal(x.logits, y.logits) for x, y in zip(a[:6], b[:6], strict=True)]
    assert same == [True] * 5 + [False]
    assert sum(window.size for window in a) == model.config.num_frames(len(CLIP))


def test_the_work_of_a_block_does_not_grow(tmp_path, monkeypatch):
    write_tiny_wav2vec2(tmp_path)
    model, sizes = load(tmp_path), []
    prefix_kv, attend = compute_prefix_kv(model, CLIP, 32), model.backend.cross_attention
    monkeypatch.setattr(
        model.backend, "cross_attention", lambda *a: sizes.append(a[2].spans[0][1::2]) or attend(*a)
    )
    windows(model, BlockConfig(8, 6, 16), CLIP, prefix_kv)
    assert set(sizes[4:-2]) == {(14, 14 + 5 + 16)}


@pytest.mark.parametrize(
    ("change", "message"),
    [({"add_adapter": True}, "add_adapter"), ({"architectures": ["Wav2Vec2ForPreTraining"]}, "no CTC head")],
)
def test_what_is_not_supported_is_refused_by_name(tmp_path, change, message):
    write_tiny_wav2vec2(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(ModelError, match=message):
        load(tmp_path)
