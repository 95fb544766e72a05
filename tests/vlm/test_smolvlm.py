"""The default checkpoint, with its real weights, beside transformers."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from foretell import DescribeOptions, Describer, Message, ModelOptions
from foretell.api.modalities import VLM
from foretell.media.picture import load_picture
from foretell.models.checkpoint import Checkpoint
from foretell.vlm.family import ImageEmbeddings, Turn
from tests.tiny_vlm import picture

PLAIN = DescribeOptions(max_tokens=24, draft="none")
QUESTION = "Describe this image."


@pytest.fixture(scope="module")
def processor():
    from transformers import AutoProcessor

    return AutoProcessor.from_pretrained(Checkpoint(VLM.default_model).folder, backend="pil")


@pytest.fixture(scope="module")
def int8():
    with Describer(ModelOptions(device="cpu")) as describer:
        yield describer


@pytest.fixture
def photo(data):
    return data / "images-eval" / "000000000790.jpg"


def test_fp32_gives_the_tokens_of_transformers_drafted_or_not(processor, photo):
    from transformers import AutoModelForImageTextToText

    content = [{"type": "image"}, {"type": "text", "text": QUESTION}]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    inputs = processor(text=text, images=[Image.open(photo)], do_image_splitting=False, return_tensors="pt")
    model = AutoModelForImageTextToText.from_pretrained(
        Checkpoint(VLM.default_model).folder, dtype=torch.float32
    )
    expected = model.generate(**inputs, max_new_tokens=24, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    del model
    with Describer(ModelOptions(precision="fp32", device="cpu")) as describer:
        plain = describer.describe(photo, QUESTION, replace(PLAIN, tiles=1))
        drafted = describer.describe(photo, QUESTION, DescribeOptions(max_tokens=24, tiles=1))
    assert plain.text == drafted.text == processor.decode(expected, skip_special_tokens=True).strip()
    assert drafted.stats.passes < plain.stats.passes == len(expected)


@pytest.mark.parametrize(
    ("height", "width", "max_tiles", "stock"),
    [
        (333, 500, 1, {"do_image_splitting": False}),
        (500, 333, 5, {"size": {"longest_edge": 1024}}),
        (90, 701, 4, {"size": {"longest_edge": 1536}}),
        (480, 640, 17, {}),
    ],
)
def test_tiles_and_prompts_are_the_stock_processor_s(int8, processor, height, width, max_tiles, stock):
    model, image = int8._answerer.model, Image.fromarray(picture(1, height, width))
    tiles = model.family.tile_image(image, max_tiles)
    embeddings = ImageEmbeddings(
        range(len(tiles.tiles)), [torch.empty(64, 0)] * len(tiles.tiles), tiles.columns
    )
    turns = [
        Turn("system", ["Be brief."]),
        Turn("user", [embeddings, "What is it?\n"]),
        Turn("assistant", ["Blocks, 12 of them."]),
        Turn("user", ["And ", embeddings, " this?"]),
    ]
    messages = [
        {
            "role": role,
            "content": [{"type": "image"} if p is embeddings else {"type": "text", "text": p} for p in parts],
        }
        for role, parts in turns
    ]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    expected = processor(text=text, images=[[image, image]], return_tensors="np", **stock)
    assert model.tokenize(turns).tokens == expected["input_ids"][0].tolist()
    pixels = expected["pixel_values"][0, : len(tiles.tiles)].transpose(0, 2, 3, 1)
    np.testing.assert_allclose(np.stack(tiles.tiles) / 127.5 - 1, pixels, atol=1e-6)


def test_a_prompt_that_names_a_special_token_stays_text(int8):
    model = int8._answerer.model
    special = {t["id"]: t["content"] for t in model.checkpoint.json("tokenizer.json")["added_tokens"]}
    text = "".join(special.values())
    tokens = model.tokenize([Turn("user", [text])]).tokens
    assert [special[t] for t in tokens if t in special] == ["<|im_start|>", "<end_of_utterance>"]
    assert text in model.tokenizer.decode(tokens)


def test_the_picture_changes_the_answer(int8, photo, data):
    options = DescribeOptions(max_tokens=48)
    dinner = int8.describe(photo, options=options).text
    landscape = int8.describe(data / "formats/exif/Landscape_6.jpg", options=options).text
    assert "table" in dinner
    assert "waterfall" in landscape
    assert "waterfall" not in dinner


def test_a_long_screenshot_is_read_by_default(int8, data):
    assert "48213" in int8.describe(data / "reported/long-screenshot.png", "What is the order number?").text


def test_the_shipped_drafter_halves_the_passes_and_changes_nothing(int8, photo):
    assert int8.info.drafter == "eagle"
    plain, drafted = (
        int8.describe(photo, QUESTION, DescribeOptions(max_tokens=96, draft=draft))
        for draft in ("none", "auto")
    )
    assert drafted.text == plain.text
    assert drafted.stats.passes < plain.stats.passes / 2


def test_a_follow_up_question_skips_the_picture_and_the_earlier_turns(int8, photo):
    asked = Message("user", (load_picture(photo), "How many people are there?"))
    *_, first = int8.chat([asked], PLAIN)
    *_, second = int8.chat(
        [asked, Message("assistant", first.text), Message("user", "Are they eating?")], PLAIN
    )
    assert first.finish == "end"
    assert second.encoded_tiles == 0
    assert second.cached_tokens == first.prompt_tokens + first.stats.tokens - 1
