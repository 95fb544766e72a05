"""VLA-0-Smol with random weights, beside transformers. The prompts and bins are those of its own code."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from foretell import (
    Controller,
    ControlOptions,
    InputError,
    ModelError,
    ModelOptions,
    Observation,
    OptionError,
)
from foretell.decoding.draft import Draft
from foretell.vla.vla0.numerals import END, VOCABULARY, ChunkText, Numerals, spell
from tests.tiny_vla0 import ACTION, write_tiny_vla0
from tests.tiny_vlm import picture

SEEN = Observation(
    {"top": picture(0, 48, 64), "hand": picture(1, 48, 64)}, " Open_the Drawer", [0.3, -2.1, 30]
)
QUESTION = "Task: open the drawer, State: 153 -1 511, Actions: "
JOINTS = [[-90.0, -60.0, 0.0], [90.0, 60.0, 40.0], [5.0, -10.0, 15.0], [30.0, 20.0, 8.0]]


def load(name, precision="fp32"):
    return Controller(ModelOptions(model=name, precision=precision, device="cpu", threads=1))


@pytest.fixture(scope="module")
def controller(tmp_path_factory):
    with load(write_tiny_vla0(tmp_path_factory.mktemp("vla0"))) as controller:
        yield controller


@torch.no_grad()
def bins_of_transformers(folder, crops, question, shifted):
    """Greedy decoding over the whole vocabulary, of the tokens that keep the text a list of 12 bins."""
    import transformers

    base = folder / "base"
    model = transformers.AutoModelForImageTextToText.from_config(
        transformers.AutoConfig.from_pretrained(base)
    )
    tensors = load_file(folder / "policy" / "model.safetensors")
    if shifted:  # as transformers 4.57.1 reads the positions in fp32
        key, order = "model.vlm.model.vision_model.embeddings.position_embedding.weight", [0, *range(7)]
        tensors[key] = tensors[key].view(8, 8, -1)[order][:, order].flatten(0, 1)
    model.load_state_dict({key.removeprefix("model.vlm."): value for key, value in tensors.items()})
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(base / "tokenizer.json"))
    tokenizer.add_special_tokens({"bos_token": "<|im_start|>"})
    settings = json.loads((base / "preprocessor_config.json").read_text()) | {"resample": 3}
    processor = transformers.Idefics3Processor(transformers.Idefics3ImageProcessor(**settings), tokenizer, 16)
    inputs = processor(
        images=[[torch.from_numpy(crop).permute(2, 0, 1) / 255 for crop in crops]],
        text=[f"<|im_start|>User:<image><image>{question}<end_of_utterance>\nAssistant:"],
        do_resize=False,
        do_rescale=False,
        return_tensors="pt",
    )
    starts, texts = inputs["input_ids"].shape[1], tokenizer.batch_decode([[t] for t in range(len(tokenizer))])
    bins = {*map(str, range(512))}

    def fits(text):
        *numbers, last = text.removesuffix("<end_of_utterance>").split(" ")
        if text.endswith("<end_of_utterance>"):
            return len(numbers) == 12 and last in bins
        return numbers[:1] == [""] and len(numbers) <= 12 and {*numbers[1:]} <= bins and last in {"", *bins}

    def allowed(_, tokens):
        written = "".join(texts[token] for token in tokens[starts:])
        return [token for token, text in enumerate(texts) if fits(written + text)]

    end = texts.index("<end_of_utterance>")
    output = model.eval().generate(
        **inputs, max_new_tokens=50, do_sample=False, eos_token_id=end, prefix_allowed_tokens_fn=allowed
    )
    return np.array(tokenizer.decode(output[0, starts:-1]).split(), int).reshape(4, 3)


@pytest.mark.parametrize("tiled", [False, True])
def test_the_actions_are_those_of_transformers(tmp_path, tiled):
    seen, changes, question = SEEN, {}, QUESTION
    crops = [pixels[2:45, 4:61] for pixels in SEEN.images.values()]
    if tiled:
        crops, question = [picture(2, 60, 80), picture(3, 100, 40)], "Task: open the drawer, Actions: "
        seen = replace(SEEN, images=dict(zip(SEEN.images, crops, strict=True)))
        features = {
            f"observation.images.{name}": {"type": "VISUAL", "shape": [3, *pixels.shape[:2]]}
            for name, pixels in seen.images.items()
        }
        changes = {"input_features": features, "crop_shape": None, "use_state": False, "type": "vla0"}
        changes["precision"] = "bfloat16"
    with load(write_tiny_vla0(tmp_path, **changes)) as controller:
        chunks = [controller.act(seen, ControlOptions(draft=draft)) for draft in ("auto", "repeat", "none")]
    low, high = np.array(ACTION[:2])
    expected = low + (bins_of_transformers(tmp_path, crops, question, not tiled) + 0.5) / 512 * (high - low)
    for chunk in chunks:
        np.testing.assert_allclose(chunk.actions, expected, atol=1e-5)
        assert (chunk.status, chunk.confirmed, chunk.grippers) == ("complete", 4, (2,))


def test_the_previous_chunk_is_the_draft(controller):
    session = controller._session(ControlOptions())
    first, second = (session.answer(SEEN, 0) for _ in range(2))
    assert first.actions == second.actions
    assert second.stats.passes < min(first.stats.passes, second.stats.tokens / 2)


def test_a_short_or_begun_chunk_is_part_of_the_whole(controller):
    whole = controller.act(SEEN).actions
    assert controller.act(SEEN, ControlOptions(horizon=2)).actions == whole[:2]
    assert controller.act(replace(SEEN, scheduled=whole[:2])).actions == whole


@pytest.mark.parametrize(
    "options", [{"early_exit": 2}, {"tolerance": (2,)}, {"keep_visual": 0.5}, {"draft": "jacobi"}]
)
def test_options_for_one_token_a_value_are_refused(controller, options):
    with pytest.raises(OptionError, match=f"{next(iter(options))}.* VLA-0"):
        controller.act(SEEN, ControlOptions(**options))


@pytest.mark.parametrize("relative", [False, True])
def test_joint_targets_start_from_the_arm_and_keep_to_the_limits(tmp_path, relative):
    seen = replace(SEEN, state=[40, -20, 10])
    with load(write_tiny_vla0(tmp_path, JOINTS, JOINTS, relative_actions=relative), None) as controller:
        chunk, space = controller.act(seen), controller._runner.policy.action_space(None)
        with pytest.raises(InputError, match=r"state\[0\] is 2048, far outside"):
            controller.act(replace(seen, state=[2048] * 3))
    assert chunk.max_change == pytest.approx((22.5, 15, 5))
    assert (np.abs(np.diff([seen.state, *chunk.actions], axis=0)) <= np.add(chunk.max_change, 1e-9)).all()
    middle = np.add(seen.state if relative else [0, 0, 20], np.divide([180, 120, 40], 1024))
    np.testing.assert_allclose(space.decode([256] * 3, space.origin(seen.state)), [middle], atol=1e-4)


def test_the_tensors_that_an_eagle_head_shares_are_found(tmp_path, controller):
    name = write_tiny_vla0(tmp_path)
    tensors = load_file(path := f"{name}/model.safetensors")
    for key in ("model.text_model.embed_tokens", "lm_head"):
        tensors[f"model.eagle_model.{key.split('.')[-1]}.weight"] = tensors.pop(f"model.vlm.{key}.weight")
    save_file({key: tensor.clone() for key, tensor in tensors.items()}, path)
    with load(name) as other:
        assert other.act(SEEN).actions == controller.act(SEEN).actions


def test_output_that_is_not_a_number_gives_no_action(controller, monkeypatch):
    decoder = controller._runner.policy.decoder
    monkeypatch.setattr(decoder, "logits", lambda hidden: torch.full((len(hidden), VOCABULARY), torch.nan))
    with pytest.raises(InputError, match="not finite"):
        controller.act(SEEN)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"normalization_mapping": {"VISUAL": "IDENTITY", "ACTION": "MEAN_STD"}}, "normalization_mapping"),
        ({"do_image_splitting": True}, "do_image_splitting"),
        ({"crop_shape": [99, 99]}, "crop_shape"),
        ({"input_features": {}}, "a camera"),
        ({"state": [[0], [np.nan], [0], [1]]}, "statistics of observation.state"),
    ],
)
def test_a_checkpoint_that_would_give_wrong_actions_is_refused(tmp_path, changes, cause):
    with pytest.raises(ModelError, match=cause):
        load(write_tiny_vla0(tmp_path, **changes))


@given(st.sampled_from([2, 10, 256, 512, 1001]), st.integers(0, 2**32))
def test_any_logits_spell_a_whole_chunk_of_bins(bins, seed):
    text, output = ChunkText(Numerals(bins, 5), 0, [], [0] * 5, [], True), []
    generator = torch.Generator().manual_seed(seed)
    while not (output and text.stop_at_token(output)):
        text(logits := torch.randn(1, VOCABULARY, generator=generator), output, Draft())
        output.append(int(logits.argmax()))
    numbers = text.numbers(output)
    assert (len(numbers), max(numbers) < bins, output) == (5, True, [*spell(numbers)[:-1], END])
    assert text.numbers(output[:-1]) == numbers[:-1]  # as after a deadline
