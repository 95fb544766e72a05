"""Answers of a fixed form, their probabilities, begun answers and loops, on a tiny model."""

import json
import math
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Literal
from unittest import mock

import pydantic
import pytest
import torch

from foretell import Answer, DescribeOptions, Frame, InputError, Message, OptionError, Question
from foretell.cli.answers import cut_short
from foretell.vlm.instructions import format_instructions
from tests.tiny_vlm import picture


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "dog"]
    name: str = pydantic.Field(max_length=6, description="What it\nis called")


class Home(pydantic.BaseModel):
    pet: Pet = pydantic.Field(description="The animal")
    tidy: bool


def chat(describer, *messages, **options):
    *deltas, answer = describer.chat([Message("user", "Hi"), *messages], DescribeOptions(**options))
    assert "".join(delta.text for delta in deltas) == answer.text
    assert sum((delta.logprobs for delta in deltas), ()) == answer.logprobs
    return answer


@pytest.mark.parametrize("temperature", [0, 0.8])
def test_json_is_valid_and_the_same_drafted_plain_and_in_a_batch(describer, temperature):
    options = DescribeOptions(schema=Home, temperature=temperature, seed=2)
    plain = describer.describe(picture(0), options=replace(options, draft="none"))
    Home.model_validate_json(plain.text)
    assert plain.finish == "end"
    assert 0 < plain.stats.tokens - plain.stats.passes <= len("false}")  # the forced ending takes no pass
    mixed = [options, DescribeOptions(max_tokens=20), DescribeOptions(choices=("a", "b")), options]
    with ThreadPoolExecutor(4) as pool:
        first, *_, last = pool.map(lambda each: describer.describe(picture(0), options=each), mixed)
    assert first.text == last.text == plain.text
    assert first.stats.passes < plain.stats.passes / 2


def test_the_model_is_told_the_fields_and_the_choices():
    assert format_instructions(DescribeOptions(schema=Home)) == (
        "\nAnswer in JSON with the keys pet (the animal; with the keys kind (one of: cat, dog),"
        " name (what it is called)), tidy."
    )
    assert format_instructions(DescribeOptions(choices=("red", "tan"))).endswith("red, tan.")
    assert format_instructions(DescribeOptions(choices=("Yes", "No"))) == ""
    assert format_instructions(DescribeOptions(schema=Home, instruct=False)) == ""
    tree = {"type": "object", "properties": {"children": {"type": "array", "items": {"$ref": "#"}}}}
    assert format_instructions(DescribeOptions(schema=tree)).count("children") == 1


def test_json_that_is_cut_short_says_so(describer):
    assert (answer := chat(describer, schema=Home, max_tokens=8)).finish == "length"
    assert answer.text == '{"pet":'


def test_the_default_limit_leaves_room_for_long_json(describer):
    schema = {"const": "word " * 60}
    assert json.loads(chat(describer, schema=schema).text) == schema["const"]
    assert chat(describer, schema=schema, max_tokens=256).finish == "length"


def test_space_that_a_regex_asks_for_is_kept(describer):
    assert re.fullmatch(r"  é[a-c]\n", chat(describer, regex=r"  é[a-c]\n").text)


def test_the_likeliest_choice_is_the_answer_and_a_temperature_samples(describer):
    choices = ("cat", "cat food", "car", "dog")
    answer = chat(describer, choices=choices, logprobs=2)
    probs = {choice.text: choice.probability for choice in answer.choices}
    assert (tuple(probs), sum(probs.values())) == (choices, pytest.approx(1))
    assert (answer.text, answer.finish) == (max(probs, key=probs.get), "end")
    (token,) = answer.logprobs
    assert (token.token, math.exp(token.logprob)) == (answer.text, pytest.approx(probs[answer.text]))
    assert [each.token for each in token.top] == sorted(probs, key=probs.get, reverse=True)[:2]
    assert len({chat(describer, choices=choices, temperature=100, seed=seed).text for seed in range(8)}) > 1


@pytest.mark.parametrize("form", [{}, {"regex": "[a-c]{4}é[a-c]"}])
def test_logprobs_spell_the_text_and_do_not_depend_on_drafts(describer, form):
    drafted, plain = (chat(describer, logprobs=4, max_tokens=30, draft=d, **form) for d in ("auto", "none"))
    assert b"".join(token.utf8 for token in drafted.logprobs).decode().rstrip() == drafted.text
    for token, expected in zip(drafted.logprobs, plain.logprobs, strict=True):
        assert token.logprob == pytest.approx(expected.logprob, abs=1e-3)
        assert (token.top[0].utf8, token.top[0].logprob) == (
            token.utf8,
            pytest.approx(token.logprob, abs=1e-4),
        )
        total = sum(math.exp(each.logprob) for each in token.top)
        assert total == pytest.approx(1) if form else (total < 1 and len(token.top) == 4)
    assert chat(describer, max_tokens=3).logprobs == ()


def test_a_begun_answer_is_continued(describer):
    whole = chat(describer, regex="[a-z]{6}").text
    rest = chat(describer, Message("assistant", whole[:2] + "1"), max_tokens=5)
    assert rest.prompt_tokens == chat(describer, max_tokens=1).prompt_tokens + len(" ab1")
    begun = Message("assistant", "It is a ")
    assert chat(describer, begun, choices=("cat", "dog")).text in ("cat", "dog")
    assert chat(describer, Message("assistant", ""), regex="[a-z]{6}").text == whole
    with pytest.raises(InputError, match="do not begin it"):
        chat(describer, Message("assistant", "{"), schema=Home)


def test_a_begun_answer_does_not_show_how_a_cached_message_starts(describer):
    chat(describer, Message("assistant", "my secret word"), Message("user", "So?"), max_tokens=1)
    right, wrong = (
        chat(describer, Message("assistant", guess), max_tokens=1) for guess in ("my secret w", "my secret x")
    )
    assert right.cached_tokens == wrong.cached_tokens


def test_a_grammar_is_tried_once_for_each_salt(describer):
    with mock.patch("subprocess.run", wraps=subprocess.run) as run:
        for salt in "aab":
            list(describer.chat([Message("user", "Hi")], DescribeOptions(regex="salt"), cache_salt=salt))
    assert run.call_count == 2


def test_a_greedy_loop_is_stopped_at_one_place_and_says_so(describer, monkeypatch):
    model = describer._answerer.model
    only_a = torch.zeros(1, model.decoder.config.vocab_size)
    only_a[0, model.tokenizer.token_to_id("a")] = 50
    monkeypatch.setattr(model.decoder, "logits", lambda hidden: only_a.repeat(len(hidden), 1))
    for draft in ("auto", "none"):
        answer = chat(describer, draft=draft, max_tokens=420)
        assert (answer.text, answer.finish, answer.looped) == ("a" * 400, "length", True)
        assert cut_short(answer).startswith("the answer kept repeating itself, and was cut short after 40")
    for options in ({"stop_loops": False}, {"temperature": 0.5}):
        answer = chat(describer, max_tokens=420, **options)
        assert cut_short(answer) == "the answer was cut short after 420 tokens; see --max-tokens"
    answer = chat(describer, schema={"type": "string"})
    assert (set(json.loads(answer.text)), answer.finish, answer.stats.lossy) == (
        {"a"},
        "end",
        ("repetition",),
    )


def test_a_video_gets_a_form_for_every_frame_and_a_bad_one_is_refused_at_once(describer):
    inputs = [Question("Who?", repeat=True), Frame(picture(0), 0), Frame(picture(0), 1), Frame(picture(1), 2)]
    events = describer.watch(inputs, DescribeOptions(schema=Home), live=False)
    assert len([Home.model_validate_json(e.text) for e in events if isinstance(e, Answer)]) == 3
    with pytest.raises(OptionError, match="unclosed group"):
        describer.watch(inputs, DescribeOptions(regex="("))


def test_a_choice_about_an_unchanged_frame_takes_no_pass(describer):
    inputs = [Question("Who?", repeat=True), Frame(picture(0), 0), Frame(picture(0), 1)]
    events = describer.watch(inputs, DescribeOptions(choices=("cat", "dog")), live=False)
    first, second = (event for event in events if isinstance(event, Answer))
    assert (second.choices, first.stats.passes, second.stats.passes) == (first.choices, 1, 0)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"schema": "{'type': 'object'}"}, "line 1 column 2"),
        ({"schema": "[" * 100_000}, "too deeply nested"),
        ({"schema": "{\n// a note\n}"}, "line 2 .* at '// a note"),
        ({"schema": " " * 2_000_000}, "too large"),
        ({"schema": [1]}, "a schema is an object"),
        ({"schema": {"company": "string"}}, 'list the fields under "properties"'),
        ({"schema": {"name": "a", "schema": {}}}, 'only what is under "schema"'),
        ({"schema": {"enum": list(range(100_000))}}, "at most 100000 characters"),
        ({"schema": {}, "regex": "a"}, "schema and regex cannot be used together"),
        ({"regex": ""}, "regex must be"),
        ({"choices": "yes"}, "tuple or list"),
    ],
)
def test_a_bad_form_is_refused_with_the_options(options, cause):
    with pytest.raises(OptionError, match=cause):
        DescribeOptions(**options)
