"""The Llama-family decoder against transformers, and in int8 against fp32."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from benchmarks.decoding.agreement import measure_agreement
from foretell.api.errors import ModelError, OptionError
from foretell.decoding.draft import Draft
from foretell.decoding.drafters.merged import MergedDrafter
from foretell.decoding.drafters.recycling import RecyclingDrafter
from foretell.decoding.drafters.suffix import SuffixDrafter
from foretell.decoding.loop import DecodeLoop, verify
from foretell.kernels import select_backend
from foretell.models.checkpoint import Checkpoint
from foretell.models.llama import Llama
from tests.decoding.helpers import CPU_LIKE, decode, random_prompt, start
from tests.tiny_llama import write_tiny_llama

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "<|im_start|>user\nName the days of the week, twice.<|im_end|>\n<|im_start|>assistant\n"
LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
VARIANTS = {
    "llama": {},
    "tied": {"tie_word_embeddings": True},
    "biased": {"attention_bias": True, "mlp_bias": True},
    "ungrouped": {"num_key_value_heads": 4},
    "llama3 rope": {"rope_scaling": {"rope_type": "llama3", **LLAMA3}},
    "new spelling": {
        "rope_theta": None,
        "rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3},
    },
    "linear rope": {"rope_scaling": {"type": "linear", "factor": 4.0}},
    "qwen2": {"model_type": "qwen2", "sliding_window": 8, "use_sliding_window": False},
    "qwen3": {"model_type": "qwen3", "head_dim": 128, "rope_theta": 1e6},
}


def load(name, precision="fp32"):
    backend = select_backend("cpu", precision, 1)
    backend.claim_threads()
    return Llama(Checkpoint(name), backend, kv_rows=2048)


def logits(model, tokens, chunk=1000, embeddings=()):
    state, parts = model.reserve(len(tokens)), []
    state.embeddings.update(embeddings)
    for first in range(0, len(tokens), chunk):
        state.cache.length = first
        parts.append(verify(model, [(state, tokens[first : first + chunk], Draft())])[2].hidden)
    model.release(state)
    return model.logits(torch.cat(parts)).float()


@torch.no_grad()
def oracle(name, **inputs):
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)(**inputs).logits[0]


def rewrite(folder, change):
    path = Path(folder, "model.safetensors")
    save_file(change({name: tensor.clone() for name, tensor in load_file(path).items()}), path)


@pytest.fixture(scope="module")
def smollm():
    return load(SMOLLM)


@pytest.fixture(scope="module")
def smollm_int8():
    model = load(SMOLLM, "int8")
    if not model.backend.name.startswith("native"):
        pytest.skip("these figures are promised of the C kernels")
    return model


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_match_transformers(tmp_path, variant):
    folder, tokens = write_tiny_llama(tmp_path, **VARIANTS[variant]), random_prompt(0, 150)
    expected, model = oracle(folder, input_ids=torch.tensor([tokens])), load(folder)
    for chunk in (150, 37):
        torch.testing.assert_close(logits(model, tokens, chunk), expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize("precision", ["int8", "bf16", "fp16"])
@pytest.mark.parametrize("variant", ["qwen2", "qwen3"])
def test_other_precisions_are_close(tmp_path, variant, precision):
    folder, tokens = write_tiny_llama(tmp_path, **VARIANTS[variant]), random_prompt(0, 40)
    expected = logits(load(folder), tokens)
    assert (logits(load(folder, precision), tokens, 17) - expected).norm() < 0.1 * expected.norm()


def test_int8_is_indifferent_to_large_input_columns_and_to_threads(tmp_path):
    """Some columns of every smoothed layer are 32 times as large, and their weights as much smaller."""
    folder, tokens = write_tiny_llama(tmp_path, mlp_bias=True), random_prompt(0, 40)
    expected = logits(load(folder), tokens)
    plain_error = (logits(load(folder, "int8"), tokens) - expected).norm()

    def skew(tensors):
        for name, tensor in tensors.items():
            if "norm" in name or "up_proj" in name:
                tensor[::50] *= 32
            if tensor.ndim == 2 and "embed_tokens" not in name and "o_proj" not in name:
                tensor[:, ::50] /= 32
        return tensors

    rewrite(folder, skew)
    torch.testing.assert_close(logits(load(folder), tokens), expected, atol=2e-3, rtol=0)
    found = logits(load(folder, "int8"), tokens)
    assert (found - expected).norm() < 2 * plain_error
    torch.set_num_threads(3)
    threaded = Llama(Checkpoint(folder), select_backend("cpu", "int8", 3), 64)
    assert torch.get_num_threads() == 3
    torch.set_num_threads(1)
    assert torch.equal(logits(threaded, tokens), found)


def test_smollm2_matches_transformers(smollm):
    tokens = Checkpoint(SMOLLM).tokenizer().encode(QUESTION + "Monday, Tuesday, Wednesday and so on.").ids
    expected = oracle(SMOLLM, input_ids=torch.tensor([tokens]))
    torch.testing.assert_close(logits(smollm, tokens, 20), expected, atol=1e-3, rtol=0)
    assert smollm.config.end_tokens == (2,)


def test_smollm2_s_fp32_tokens_are_the_same_alone_and_in_a_batch(smollm):
    question = Checkpoint(SMOLLM).tokenizer().encode(QUESTION).ids
    prompts = [question, question[:9], question[4:]]
    together = [start(smollm, prompt, 6) for prompt in prompts]
    DecodeLoop(smollm, CPU_LIKE).run(*together)
    assert [g.output for g in together] == [decode(smollm, prompt, 6)[0].output for prompt in prompts]


def test_int8_keeps_smollm2_s_top_token(smollm, smollm_int8):
    agreement = measure_agreement(smollm, smollm_int8, Checkpoint(SMOLLM).tokenizer())
    positions = torch.cat(list(agreement.values()))
    assert len(positions) > 1500
    assert positions.float().mean() >= 0.95


def test_drafted_int8_smollm2_is_bit_identical(smollm_int8):
    prompt = Checkpoint(SMOLLM).tokenizer().encode(QUESTION).ids
    plain, _ = decode(smollm_int8, prompt, 64)
    drafter = MergedDrafter(SuffixDrafter(), RecyclingDrafter())
    drafted, passes = decode(smollm_int8, prompt, 64, CPU_LIKE, drafter=drafter)
    assert (drafted.output, drafted.logprobs) == (plain.output, plain.logprobs)
    assert passes < 64


def test_embeddings_replace_prompt_tokens_across_chunks(tmp_path):
    folder, tokens = write_tiny_llama(tmp_path), random_prompt(1, 50)
    model = load(folder)
    pictures = torch.randn(2, 12, 128, generator=torch.Generator().manual_seed(0))
    inputs = model.embed(torch.tensor(tokens))
    inputs[3:15], inputs[38:] = pictures
    expected = oracle(folder, inputs_embeds=inputs[None])
    for chunk in (50, 10):
        found = logits(model, tokens, chunk, {3: pictures[0], 38: pictures[1]})
        torch.testing.assert_close(found, expected, atol=2e-3, rtol=0)

    plain, with_images = model.reserve(50), model.reserve(50)
    with_images.embeddings.update({3: pictures[0], 38: pictures[1]})
    both = model.logits(verify(model, [(plain, tokens, Draft()), (with_images, tokens, Draft())])[2].hidden)
    torch.testing.assert_close(both, torch.cat([logits(model, tokens), expected]), atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("prefix", "head"),
    [("model.text_model.", "lm_head."), ("language_model.model.", "language_model.lm_head.")],
)
def test_a_decoder_inside_a_multimodal_checkpoint(tmp_path, prefix, head):
    expected = logits(load(write_tiny_llama(tmp_path / "alone")), [1, 2, 3])
    folder, config = write_tiny_llama(tmp_path / "nested"), tmp_path / "nested" / "config.json"
    config.write_text(json.dumps({"model_type": "idefics3", "text_config": json.loads(config.read_text())}))
    rewrite(folder, lambda old: {k.replace("model.", prefix).replace("lm_head.", head): old[k] for k in old})
    assert torch.equal(logits(load(folder), [1, 2, 3]), expected)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "gemma2"}, "gemma2"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 4}}, "yarn"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "original_max_position_embeddings"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
        ({"hidden_act": "gelu"}, "gelu"),
    ],
)
def test_an_unsupported_config_is_refused_by_name(tmp_path, changes, named):
    with pytest.raises(ModelError, match=named):
        load(write_tiny_llama(tmp_path, **changes))


def test_missing_or_quantised_weights_are_refused_by_name(tmp_path):
    folder, name = write_tiny_llama(tmp_path), "model.layers.1.mlp.up_proj.weight"
    rewrite(folder, lambda old: old | {name: old[name].to(torch.int8)})
    with pytest.raises(ModelError, match=f"{name} .* quantised"):
        load(folder)
    rewrite(folder, lambda old: {key: old[key] for key in old if key != "lm_head.weight"})
    with pytest.raises(ModelError, match="lm_head"):
        load(folder)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"max_position_embeddings": 32}, "context is 32"),
        ({"use_sliding_window": True, "sliding_window": 32, "max_window_layers": 1}, "sliding window of 32"),
        (
            {"layer_types": ["full_attention", "sliding_attention"], "sliding_window": 32},
            "sliding window of 32",
        ),
    ],
)
def test_a_request_past_the_context_or_the_window_is_refused(tmp_path, changes, named):
    model = load(write_tiny_llama(tmp_path, model_type="qwen2", **changes))
    assert len(decode(model, [1], 32, spare=0)[0].output) == 32
    with pytest.raises(OptionError, match=named):
        model.reserve(33)
