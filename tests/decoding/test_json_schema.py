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


@pytest.mark.parametrize(
    ("annotation", "told"),
    [
        (
            tuple[Cat, int, Dog],
            " (as a list of item 1 (with the keys kind (cat), lives), item 2,"
            " item 3 (with the keys kind (dog), price))",
        ),
        (
            tuple[Literal["a", "b"], Literal["c", "d"]],
            " (as a list of item 1 (one of: a, b), item 2 (one of: c, d))",
        ),
        (tuple[int, int], ""),
    ],
)
def test_the_items_of_a_tuple_are_not_told_as_alternatives(annotation, told):
    assert format_instructions(options_for(annotation)) == f"\nAnswer in JSON with the keys pet{told}."


def tagged(kind):
    return {"type": "object", "properties": {"kind": {"const": kind}}, "required": ["kind"]}


def test_a_reference_may_point_into_a_union(compiler):
    fields = {"a": {"oneOf": [tagged("x"), tagged("y")]}, "b": {"$ref": "#/properties/a/oneOf/0"}}
    schema = json.dumps({"properties": fields})
    values = {"kind": "x"}, {"kind": "y"}, {"kind": "x", "z": 1}
    assert [accepts(compiler, schema, {"b": each}) for each in values] == [True, False, False]
    assert format_instructions(DescribeOptions(schema={"properties": dict(reversed(fields.items()))})) == (
        "\nAnswer in JSON with the keys b (with the keys kind (x)), a (with the keys kind (y))."
    )


@pytest.mark.parametrize(
    ("forms", "value"),
    [
        ([{"const": f"c{number}", "title": "t"} for number in range(500)], "c7"),
        ([{"const": number} for number in range(500)], 7),
        ([*({"const": f"c{number}"} for number in range(500)), {"type": "null"}], None),
        ([{"type": ["string", "null"]}, {"type": "integer"}], 1),
        ([{"const": "none"}, tagged("x")], "none"),
        ([{"type": ["string", "null"]}, tagged("x") | {"type": ["object", "integer"]}], {"kind": "x"}),
    ],
    ids=["titles", "numbers", "too many to prove", "types", "a constant or an object", "types of an object"],
)
def test_no_key_is_invented_beside_a_union_of_values(compiler, forms, value):
    schema = json.loads(options_for(Pet).schema)
    schema["properties"] = {"a": {"oneOf": forms}} | schema["properties"]
    values = {"a": value, "pet": CAT}, {"a": value, "pet": CAT, "z": 1}
    assert [accepts(compiler, json.dumps(schema), each) for each in values] == [True, False]


@pytest.mark.parametrize("long", [{"required": ["y"] * 2000}, {"type": ["object"] * 2000}])
@pytest.mark.parametrize("order", [1, -1])
def test_a_proof_gives_up_on_long_lists(long, order):
    def schema(copies):
        forms = [{"anyOf": [{"$ref": f"#/$defs/{name}"}] * copies} for name in "ab"[::order]]
        listing_y = {"properties": {"y": {}}, "required": ["y"]}
        return {"$defs": {"a": tagged("x"), "b": listing_y | long}, "oneOf": forms}

    assert close_objects(schema(2)) != schema(2)
    assert close_objects(schema(20)) == schema(20)


def test_a_tag_that_one_union_requires_proves_nothing_about_another():
    cat, dog = ({"type": "object", "properties": {"kind": {"const": kind}}} for kind in ("cat", "dog"))
    counted = {"type": "object", "properties": {"n": {}}, "required": ["n"]}
    to_cat, tag = {"$ref": "#/$defs/cat"}, {"discriminator": {"propertyName": "kind"}}
    for rest in ({}, tag):
        fields = {"a": {"oneOf": [to_cat, dog]} | tag, "b": {"oneOf": [to_cat, counted]} | rest}
        narrowed = close_objects(copy.deepcopy({"$defs": {"cat": cat}, "properties": fields}))
        assert not jsonschema.Draft202012Validator(narrowed).is_valid({"b": {"n": 1}})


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
        {"type": ["string", "null"]},
        {"const": "x"},
        {"const": 1.0},
    ]
    pairs = itertools.product([None, 1, "x"], repeat=3)
    values = [None, 1, "x", *({key: v for key, v in zip("abc", each, strict=True) if v} for each in pairs)]

    def form():
        if rng.random() < 0.2:
            return dict(rng.choice(fields))
        listed = {key: dict(rng.choice(fields)) for key in rng.sample("abc", rng.randint(1, 2))}
        rest = rng.choice(
            [{}, {"type": "object"}, {"type": ["object", "null"]}, {"additionalProperties": True}]
        )
        return {"properties": listed, "required": rng.sample("abc", rng.randint(0, 2))} | rest

    def union():
        forms = [rng.choice([form(), {"$ref": "#/$defs/shared"}]), form()]
        return {"oneOf": forms} | rng.choice([{}, {"discriminator": {"propertyName": rng.choice("abc")}}])

    for _ in range(800):
        schema = {"$defs": {"shared": form()}} | rng.choice([union(), {"anyOf": [union(), union()]}])
        narrowed = close_objects(copy.deepcopy(schema))
        if narrowed == schema:
            continue
        closed += 1
        before, after = map(jsonschema.Draft202012Validator, (schema, narrowed))
        assert all(before.is_valid(value) for value in values if after.is_valid(value)), schema
    assert closed > 50


@pytest.mark.parametrize(
    "schema",
    [{"oneOf": 3}, {"oneOf": [3, {}]}, {"oneOf": [{"$ref": "#/none"}, {}]}, {"oneOf": [{"$ref": "#"}, {}]}],
)
def test_a_malformed_union_is_refused(compiler, schema):
    with pytest.raises(OptionError, match="the schema cannot be used"):
        compiler.compile("schema", json.dumps(schema))
