"""Narrows a JSON schema to what a model should write. Whatever the result allows, the original allows."""

from collections.abc import Iterator
from typing import Any

Schema = dict[str, Any]

_COUNTS_OTHER_KEYS = {"allOf", "oneOf", "minProperties", "patternProperties"}
_OBJECT_KEYWORDS = {"properties", "required", "additionalProperties"}
_DECIMAL_PATTERN = "^(?!^[-+.]*$)"


def decimals_as_numbers(schema: Schema) -> Schema:
    """Leave, in place, only the number where a `Decimal` of pydantic's may be a number or a string.

    Pydantic 2.12 and 2.13 give that string a pattern with a lookahead, which llguidance refuses.
    """
    for node in _subschemas(schema):
        forms = node.get("anyOf")
        if not isinstance(forms, list) or not all(isinstance(form, dict) for form in forms):
            continue
        if any(form.get("type") == "number" for form in forms):
            forms[:] = [form for form in forms if not str(form.get("pattern")).startswith(_DECIMAL_PATTERN)]
    return schema


def close_objects(schema: Schema) -> Schema:
    """Forbid, in place, the keys that an object does not list, unless it has `additionalProperties`.

    JSON Schema allows any other key by default, and a small model then invents keys until its tokens run out.
    A schema that puts one object together from several parts is left as it is.
    """
    nodes = list(_subschemas(schema))
    for node in nodes:
        extends = node.keys() & {"$ref", "anyOf"} and node.keys() & _OBJECT_KEYWORDS
        if extends or node.keys() & _COUNTS_OTHER_KEYS:
            return schema
    for node in nodes:
        listed, required = node.get("properties"), node.get("required", [])
        if listed and isinstance(listed, dict) and isinstance(required, list):
            if all(isinstance(name, str) and name in listed for name in required):
                node.setdefault("additionalProperties", False)
            node.setdefault("type", "object")
    return schema


def _subschemas(node: object) -> Iterator[Schema]:
    """A schema and all those in it. Values of the wrong type are skipped, and the compiler names them."""
    if isinstance(node, list):
        for item in node:
            yield from _subschemas(item)
    elif isinstance(node, dict):
        yield node
        for key, value in node.items():
            if key in ("properties", "$defs", "definitions") and isinstance(value, dict):
                yield from _subschemas(list(value.values()))
            elif key in ("items", "prefixItems", "anyOf", "additionalProperties"):
                yield from _subschemas(value)
