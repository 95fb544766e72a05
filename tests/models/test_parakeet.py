"""Parakeet's features, encoder and greedy decoding against transformers, on tiny random checkpoints."""

from itertools import accumulate, pairwise

import numpy as np
import pytest
import torch
import transformers

from foretell.api.errors import InputError
from foretell.asr.ctc.search import collapse
from foretell.asr.parakeet.features import FeatureExtractor
from foretell.asr.parakeet.model import Parakeet
from foretell.decoding.jobs import Meter, complete
from foretell.kernels import Backend
from foretell.kernels.native.backend import NativeBackend
from foretell.kernels.native.build import load_library
from foretell.models.checkpoint import Checkpoint
from tests.speech import finish, samples
from tests.tiny_parakeet import BLANK, write_tiny_parakeet

CPU = torch.device("cpu")
EXACT = Backend(CPU, "fp32", 1)


@pytest.fixture(scope="module", params=["TDT", "CTC"])
def tiny(request, tmp_path_factory):
    reference = write_tiny_parakeet(folder := tmp_path_factory.mktemp("parakeet"), request.param)
    return Checkpoint(str(folder)), reference.requires_grad_(False)


def inputs(checkpoint, audio):
    extractor = transformers.ParakeetFeatureExtractor.from_pretrained(checkpoint.folder)
    return extractor(audio, sampling_rate=16000, return_tensors="pt", return_attention_mask=True)


def expected_rows(checkpoint, reference, audio):
    encoded = reference.encoder(**inputs(checkpoint, audio))
    project = getattr(reference, "ctc_head", None) or reference.encoder_projector
    return project(encoded.last_hidden_state)[0, : encoded.attention_mask.sum()]


@pytest.mark.parametrize("length", [1280, 5000, 20_479, 20_480, 20_640])
def test_features_and_encoder_match_transformers(tiny, length):
    (checkpoint, reference), audio = tiny, samples(0.5)[:length]
    features = FeatureExtractor(checkpoint, reference.config.encoder_config.num_mel_bins)(audio)
    torch.testing.assert_close(features, inputs(checkpoint, audio).input_features[0, :-1], atol=2e-3, rtol=0)
    encoded = complete(Parakeet(checkpoint, EXACT).encode(audio))
    torch.testing.assert_close(encoded, expected_rows(*tiny, audio), atol=2e-3, rtol=0)


def test_greedy_tokens_and_frames_match_transformers(tiny):
    (checkpoint, reference), audio = tiny, samples(0, 7)
    parakeet = Parakeet(checkpoint, EXACT)
    hypothesis = complete(parakeet.greedy(complete(parakeet.encode(audio)), Meter()))
    assert len(set(hypothesis.tokens)) > 3
    if isinstance(reference, transformers.ParakeetForCTC):
        path = reference.generate(**inputs(checkpoint, audio))[0].tolist()
        assert list(hypothesis.tokens) == collapse(path, BLANK, BLANK)
        assert all(
            path[first] == t for t, (first, _) in zip(hypothesis.tokens, hypothesis.frames, strict=True)
        )
        return
    durations = list(range(BLANK + 1, BLANK + 6))
    output = reference.generate(
        **inputs(checkpoint, audio),
        decoder_start_token_id=BLANK,
        suppress_tokens=durations,
        max_new_tokens=900,
    )
    ends = list(accumulate(output.durations[0].tolist()))
    steps = zip(output.sequences[0, 1:].tolist(), pairwise(ends), strict=True)
    assert list(zip(hypothesis.tokens, hypothesis.frames, strict=True)) == [s for s in steps if s[0] != BLANK]


@pytest.mark.parametrize("kind", ["native", "haswell", "int8", "bf16"])
def test_lower_precisions_are_close(tiny, kind):
    backend = Backend(CPU, kind, 1) if kind in ("int8", "bf16") else NativeBackend(load_library(kind), 2)
    parakeet, audio = Parakeet(tiny[0], backend), samples(0, 7)
    encoded, expected = complete(parakeet.encode(audio)), expected_rows(*tiny, audio)
    assert (encoded - expected).norm() < 0.06 * expected.norm()
    assert complete(parakeet.greedy(encoded, Meter())).tokens


def test_an_utterance_does_not_depend_on_its_batch(tiny):
    parakeet = Parakeet(tiny[0], NativeBackend(load_library(), 2))
    clips = [samples(0, 7), samples(4, 4.01), samples(5, 6.3)]
    for clip, encoded in zip(clips, finish(parakeet._encoder.encode(clips)), strict=True):
        assert torch.equal(encoded, complete(parakeet.encode(clip)))


def test_every_length_up_to_the_limit_is_encoded(tiny):
    parakeet = Parakeet(tiny[0], NativeBackend(load_library(), 2))
    for length, frames in (0, 1), (1, 1), (1439, 1), (1440, 2), (512 * 1280, 512):
        encoded = complete(parakeet.encode(np.zeros(length, dtype=np.float32)))
        assert len(encoded) == frames and encoded.isfinite().all()
    with pytest.raises(InputError, match="at most 41"):
        parakeet.encode(np.zeros(513 * 1280, dtype=np.float32))
