"""What is particular to CUDA: waits for the device, the pool's size, padded batches, warm-up and graphs."""

import pytest
import torch

from benchmarks.gpu import checkpoints
from foretell.api.errors import OptionError
from foretell.api.modalities import ASR
from foretell.api.options import FINAL_MODEL
from foretell.api.speak import SpeakOptions
from foretell.asr.whisper.audio import fitted_window
from foretell.decoding.generation import Generation
from foretell.decoding.jobs import complete
from foretell.decoding.rules import Exact, Rejection, Tolerance
from foretell.kernels import Backend, Sampling, select_backend
from foretell.models import graphs
from foretell.models.cache import KVPool
from foretell.models.checkpoint import Checkpoint
from foretell.models.conformer import FastConformer
from foretell.models.llama import Llama
from foretell.models.whisper import EncoderInput, WhisperConfig, WhisperDecoder, WhisperEncoder
from foretell.tts.synthesis import Synthesizer
from tests.kernels.cases import randn
from tests.kernels.decoding import BranchingDrafter, decode, loop_for
from tests.tiny_llama import write_tiny_llama


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("checkpoints"))
        patch.setenv("XDG_CACHE_HOME", str(folder))
        write_tiny_llama("llama", num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1)
        for name in ("whisper", "parakeet", "mimi", "voice"):
            getattr(checkpoints, f"write_{name}")(tiny=True)
        yield folder


def test_a_step_waits_for_the_device_once_and_compiles_nothing(cuda, folder, monkeypatch):
    """Three rules share the step, with a prompt's last chunk, drafts to compact and features to keep."""
    model, compiled = Llama(Checkpoint("llama"), select_backend(), 400), []
    model.aux_layers = [0]
    model.prepare()
    model.pool.tensor.narrow(3, 0, 400).zero_()
    monkeypatch.setattr("triton.knobs.runtime.jit_cache_hook", lambda repr, **_: compiled.append(repr))
    generations = [
        Generation(
            state=model.reserve(length + 20),
            prompt=[1] * length,
            max_tokens=9,
            rule=rule,
            sampling=Sampling(1.0, top_k=5),
            drafter=BranchingDrafter([1] * (length + 1)),
        )
        for length, rule in [(1, Exact(2)), (3, Tolerance(range(9), (1,), 2)), (200, Rejection(2))]
    ]
    generations[-1].state.cache.length, loop, before = 199, loop_for(model), cuda()
    loop.step(generations)
    assert (cuda() - before, compiled) == (1, [])
    assert all(g.output and g.features for g in generations)


def test_speech_waits_once_for_a_drafted_chain_and_once_for_its_pass(cuda, folder):
    synthesizer = Synthesizer.load(checkpoints.VOICE, select_backend(), "speech-drafter.safetensors")
    generation = synthesizer.new_generation(" ".join([checkpoints.WORD] * 2), SpeakOptions(), seed=0)
    waits = [cuda()]
    for _ in range(2):  # The first has nothing to draft from.
        synthesizer.loop.step([generation])
        waits.append(cuda())
    assert (waits[1] - waits[0], waits[2] - waits[1]) == (1, 2)


@pytest.mark.parametrize(("free_rows", "rows"), [(10, 100), (5_000, 1_000), (10**6, 64 * 50)])
def test_a_pool_takes_a_fifth_of_the_free_memory_if_a_batch_can_use_it(cuda, monkeypatch, free_rows, rows):
    pool = KVPool(select_backend(), layers=2, kv_heads=1, head_dim=64, rows=100)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free_rows * pool.tensor.nbytes // 100, 0))
    pool.fit_free_memory(stream_rows=50)
    assert pool.rows == pool.tensor.shape[3] == pool.layers[1].shape[2] == rows
    with pytest.raises(OptionError, match="only 100"):  # A model's table of positions may end there.
        pool.reserve(101)


def test_whisper_s_padded_batch_gives_each_input_its_own_result(cuda, folder):
    checkpoint, backend = Checkpoint(ASR.default_model), select_backend(precision="fp32")
    encoder = WhisperEncoder(checkpoint, WhisperConfig.from_checkpoint(checkpoint), backend)
    past = [backend.place(randn(9, *kv.shape[1:])) for kv in encoder.empty_kv]
    windows = [
        fitted_window(8_000),
        fitted_window(30_000, start=9),
        fitted_window(500),
        fitted_window(40_000),
    ]
    inputs = [
        EncoderInput(randn(window.frames, 80, seed=window.frames), window, past_kv)
        for window, past_kv in zip(windows, [(), past, encoder.empty_kv, ()], strict=True)
    ]
    inputs[-1].mel.fill_(torch.nan)  # which must spoil no other
    for input, batched in zip(inputs[:-1], complete(encoder.encode(inputs)), strict=False):
        torch.testing.assert_close(batched, complete(encoder.encode([input]))[0], atol=1e-3, rtol=1e-3)


def test_parakeet_s_padded_batch_gives_each_input_the_result_that_it_has_on_a_cpu(cuda, folder):
    features = [randn(frames, 128, seed=frames) for frames in (2, 300, 41, 133, 500)]
    features[-1].fill_(torch.nan)
    gpu, cpu = (FastConformer(Checkpoint(FINAL_MODEL), select_backend(x, "fp32")) for x in ("cuda", "cpu"))
    hidden, lengths = complete(gpu.encode(features))
    for one, batched in zip(features[:-1], hidden.cpu().split(lengths), strict=False):
        torch.testing.assert_close(batched, complete(cpu.encode([one]))[0], atol=1e-3, rtol=1e-3)


def llama(backend):
    model = Llama(Checkpoint("llama"), backend, 200)
    model.aux_layers = [0]
    model.prepare()
    model.pool.tensor.fill_(torch.nan)
    return model, [model.reserve(30) for _ in range(3)]


def whisper(backend):
    checkpoint = Checkpoint(ASR.default_model)
    model = WhisperDecoder(checkpoint, WhisperConfig.from_checkpoint(checkpoint), backend, 99, 200)
    model.prepare()
    model.pool.tensor.fill_(torch.nan)
    states = [model.reserve(rows, 30) for rows in (20, 7, 11)]
    for state in states:
        rows = state.cross_kv.capacity
        model.set_cross_kv(state, backend.place(randn(rows, 512, seed=rows)), backend.place(randn(rows)))
    return model, states


@pytest.mark.parametrize("load", [llama, whisper])
def test_graphs_give_the_results_of_plain_launches(cuda, folder, monkeypatch, load):
    """Three streams' first pass is too large for a graph, and their second is padded with a fourth request.

    Two streams then use one graph twice: full, and with padding nodes.
    """
    monkeypatch.setattr(graphs, "MAX_NODES", 16)
    monkeypatch.setattr(graphs, "_buckets", lambda largest: [16] if largest == 16 else [4, 2])
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (0, 0))
    backend, replay, replays = select_backend(precision="fp32"), torch.cuda.CUDAGraph.replay, []
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    prompts, samplings = [[5, 6, 7], [8], [9, 10, 11]], [Sampling(), Sampling(1.0), Sampling()]
    plain = decode(*load(Backend(backend.device, "fp32", 1)), prompts, samplings, max_tokens=7)
    backend.uses_graphs = True
    model, states = load(backend)
    for count in (3, 2):
        graphed = decode(model, states[:count], prompts[:count], samplings[:count], plain, max_tokens=7)
        for actual, expected in zip(graphed, plain, strict=False):
            assert actual.output == expected.output
            assert actual.logprobs == pytest.approx(expected.logprobs, abs=1e-3)
            torch.testing.assert_close(actual.features, expected.features, atol=1e-3, rtol=1e-3)
            actual.state.cache.length = 0
    assert len(replays) == 3


def test_the_device_refuses_host_tensors_and_counts_waits(cuda):
    """The simulator is held to what a GPU does."""
    x, before = torch.ones(3, device="cuda"), cuda()
    with pytest.raises(RuntimeError):
        x + torch.ones(3)
    with pytest.raises(TypeError):
        (x * torch.tensor(2.0)).numpy()
    torch.ones(3).to("cuda", non_blocking=True)
    assert cuda() == before
    x[[0, 2]].tolist()
    assert cuda() == before + 2
