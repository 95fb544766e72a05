"""Unions are closed like other objects, and narrowing a schema never lets a wrong value through."""

import copy
import itertools
import json
import random
from decimal import Decimal
from typing import Annotated, Literal

import jsonschema
import pytest
from pydantic import BaseModel, Field, create_model

from foretell import DescribeOptions, OptionError
from foretell.decoding.json_schema import close_objects
from foretell.vlm.instructions import format_instructions
from tests.decoding.grammars import tiny_compiler


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    price: Decimal | None = None


class Bird(BaseModel):
    kind: Literal["hen", "owl"]


Pet = Annotated[Cat | Dog, Field(discriminator="kind")]
CAT = {"kind": "cat", "lives": 1}


@pytest.fixture(scope="module")
def compiler(tmp_path_factory):
    return tiny_compiler(tmp_path_factory.mktemp("tokenizer"))


def accepts(compiler, schema, value):
    matcher = compiler.compile("schema", schema).state([]).matcher.deep_copy()
    return (
        matcher.consume_tokens(compiler.tokenizer.tokenize_str(json.dumps(value))) and matcher.is_accepting()
    )


def options_for(annotation):
    return DescribeOptions(schema=create_model("Home", pet=(annotation, ...)))


@pytest.mark.parametrize(
    ("annotation", "wrap"),
    [
        (Pet, lambda pet: pet),
        (Pet | None, lambda pet: pet),
        (list[Pet], lambda pet: [pet]),
        (Annotated[Pet | Bird, Field(discriminator="kind")], lambda pet: pet),
        (Cat | None, lambda pet: pet),
        (dict[Annotated[str, Field(pattern="^a")], Cat], lambda pet: {"a": pet}),
    ],
    ids=["tagged", "optional", "list", "nested", "optional model", "keys with a pattern"],
)
def test_no_key_is_invented_in_or_beside_a_union(compiler, annotation, wrap):
    schema = options_for(annotation).schema
    assert accepts(compiler, schema, {"pet": wrap(CAT)})
    assert not accepts(compiler, schema, {"pet": wrap(CAT | {"z": 1})})
    assert not accepts(compiler, schema, {"pet": wrap(CAT), "z": 1})


def test_a_tag_with_a_default_must_be_written(compiler):
    assert not accepts(compiler, options_for(Pet).schema, {"pet": {"lives": 1}})


def test_the_model_is_told_each_alternative():
    assert format_instructions(options_for(Pet)) == (
        "\nAnswer in JSON with the keys pet "
        "(with the keys kind (cat), lives, or with the keys kind (dog), price)."
    )


def test_alternatives_may_differ_in_their_required_keys(compiler):
    forms = [{"properties": {key: {"type": "integer"}}, "required": [key]} for key in "ab"]
    values = {"a": 1}, {"b": 1}, {"a": 1, "b": 1}
    assert [accepts(compiler, json.dumps({"oneOf": forms}), each) for each in values] == [True, True, False]


def test_whatever_a_closed_union_allows_the_original_allows():
    rng, closed = random.Random(0), 0
    fields = [
        {},
        {"const": 1},
        {"enum": [1, "x"]},
        {"type": "string"},
        {"type": "integer"},
        {"type": "number"},
    ]
    pairs = itertools.product([None, 1, "x"], repeat=3)
    values = [1, "x", *({key: v for key, v in zip("abc", each, strict=True) if v} for each in pairs)]

    def form():
        if rng.random() < 0.2:
            return dict(rng.choice(fields))
        listed = {key: dict(rng.choice(fields)) for key in rng.sample("abc", rng.randint(1, 2))}
        rest = rng.choice([{}, {"type": "object"}, {"additionalProperties": True}])
        return {"properties": listed, "required": rng.sample("abc", rng.randint(0, 2))} | rest

    for _ in range(400):
        schema = {"oneOf": [form(), form()]}
        narrowed = close_objects(copy.deepcopy(schema))
        closed += narrowed != schema
        before, after = map(jsonschema.Draft202012Validator, (schema, narrowed))
        assert all(before.is_valid(value) for value in values if after.is_valid(value)), schema
    assert closed > 20


@pytest.mark.parametrize(
    "schema",
    [{"oneOf": 3}, {"oneOf": [3, {}]}, {"oneOf": [{"$ref": "#/none"}, {}]}, {"oneOf": [{"$ref": "#"}, {}]}],
)
def test_a_malformed_union_is_refused(compiler, schema):
    with pytest.raises(OptionError, match="the schema cannot be used"):
        compiler.compile("schema", json.dumps(schema))
