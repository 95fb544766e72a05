"""Every modality's model decodes through the same Triton kernels. A new one adds a function to `MODELS`."""

import pytest
import torch

from foretell.kernels import Sampling
from foretell.models.checkpoint import Checkpoint
from foretell.models.llama import Llama
from foretell.models.whisper import WhisperConfig, WhisperDecoder
from foretell.tts.families import load_model
from foretell.vlm.family import Turn
from foretell.vlm.model import VisionLanguageModel
from tests.kernels.cases import randn
from tests.kernels.decoding import decode
from tests.tiny_llama import write_tiny_llama
from tests.tiny_speech import write_tiny_voice
from tests.tiny_vlm import embed, picture, write_tiny_vlm


def whisper(folder, backend):
    from tests.tiny_whisper import END, START, write_tiny_whisper  # it imports transformers, which is slow

    if not any(folder.iterdir()):
        write_tiny_whisper(folder)
    checkpoint = Checkpoint(str(folder))
    config = WhisperConfig.from_checkpoint(checkpoint)
    decoder = WhisperDecoder(checkpoint, config, backend, END, 200)
    decoder.pool.tensor.fill_(torch.nan)
    states = [decoder.reserve(rows, 24) for rows in (45, 20)]
    for state in states:
        rows = state.cross_kv.capacity
        encoded, key_bias = randn(rows, config.d_model, seed=rows), randn(rows)
        decoder.set_cross_kv(state, backend.place(encoded), key_bias.to(backend.device))
    return decoder, states, [[START], [START, 7, 8]]


def llama(folder, backend):
    model = Llama(Checkpoint(write_tiny_llama(folder)), backend, 200)
    model.pool.tensor.fill_(torch.nan)
    return model, [model.reserve(60), model.reserve(24)], [list(range(40)), [5]]


def vlm(folder, backend):
    model = VisionLanguageModel(Checkpoint(write_tiny_vlm(folder)), backend, 200)
    model.decoder.pool.tensor.fill_(torch.nan)
    image = embed(model.family, [picture(0, 64, 64)])
    prompts = [model.tokenize([Turn("user", parts)]) for parts in ([image], ["?"])]
    states = [model.decoder.reserve(len(prompt.tokens) + 22) for prompt in prompts]
    states[0].embeddings.update(prompts[0].embeddings)
    return model.decoder, states, [prompt.tokens for prompt in prompts]


def speech(folder, backend):
    model = load_model(write_tiny_voice(folder, stop=-1.0).model, backend)
    model.pool.tensor[:, :, :, :200].fill_(torch.nan)
    prompts = [
        model.to_compact_ids(model.layout.prompt(text, None)) for text in ("the door is open", "seven")
    ]
    return model, [model.decoder.reserve(30) for _ in prompts], prompts


MODELS = [whisper, llama, vlm, speech]
"""Each takes a scratch folder and a back end, and returns a target, two fresh states and their prompts."""


@pytest.mark.parametrize("model", MODELS)
def test_drafted_decoding_on_triton_gives_the_torch_backend_s_tokens(
    model, triton_backend, torch_backend, launches, tmp_path
):
    samplings = [Sampling(), Sampling(1.0, seed=3, top_k=20)]
    plain = decode(*model(tmp_path, torch_backend), samplings)
    assert not launches
    drafted = decode(*model(tmp_path, triton_backend), samplings, plain)

    for actual, expected in zip(drafted, plain, strict=True):
        assert actual.output == expected.output
        assert actual.logprobs == pytest.approx(expected.logprobs, abs=1e-3)
        assert actual.drafter.paths[:2] == [[0, 2, 4, 6]] * 2
    kernels = {"attention", "top_k_top_p", "sample_blocks", "sample_reduce", "verify_tree", "kv_compaction"}
    assert {name.removesuffix("_kernel") for name, _ in launches} == kernels
