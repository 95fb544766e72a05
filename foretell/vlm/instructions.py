"""What the model is told about the form of its answer. A mask alone gives valid text, but not right text."""

import json
import re
import textwrap
from collections.abc import Iterator
from typing import Any

from foretell.api.vision import DescribeOptions
from foretell.decoding.json_schema import resolve

_MAX_CHARACTERS = 4000
"""Longer instructions would crowd out the pictures."""
_MAX_LISTED = 50
"""More values than these are not listed."""
_MAX_DEPTH = 8
_NESTED = ("items", "anyOf", "oneOf", "allOf")
_TOLD = {*_NESTED, "$ref", "properties", "prefixItems", "description", "enum"}


def format_instructions(options: DescribeOptions) -> str:
    """Text to follow the user's last message. It is empty if there is nothing to tell.

    It is a sentence. Given a list of `key: description`, a small model copies the descriptions as values.
    """
    # A question implies yes, no or a number by itself, and listing those made the answers worse.
    implied = all(each.lower() in ("yes", "no") or each.isdigit() for each in options.choices)
    if options.instruct and not implied and 1 < len(options.choices) <= _MAX_LISTED:
        text = f"Answer with one of: {', '.join(options.choices)}."
    elif options.instruct and isinstance(options.schema, str):
        schema = json.loads(options.schema)
        text = f"Answer in JSON {_keys(schema, schema, set(), 0)}".rstrip() + "."
    else:
        return ""
    return "\n" + textwrap.shorten(text, _MAX_CHARACTERS, placeholder=" ...")


def _keys(node: Any, root: dict[str, Any], seen: set[int], depth: int) -> str:
    """An object's keys or a tuple's items, each with its description, its values and its own keys.

    No object is told twice.
    """
    parts = list(_parts(node, root, seen)) if depth < _MAX_DEPTH else []
    objects = [part for part in parts if isinstance(part.get("properties"), dict)]
    extends = any("allOf" in part for part in parts) or any(
        part.keys() & {"$ref", "anyOf", "oneOf"} for part in objects
    )
    forms = [("with the keys ", part["properties"]) for part in objects]
    forms += [("as a list of ", _positions(part)) for part in parts]
    text = ""
    for opening, fields in forms:
        for index, (name, field) in enumerate(fields.items()):
            notes = "; ".join(filter(None, [*_notes(field, root), _keys(field, root, seen, depth + 1)]))
            separator = ", " if index or extends else f", or {opening}"
            text += (separator if text else opening) + (f"{name} ({notes})" if notes else name)
            if len(text) > _MAX_CHARACTERS:
                return text
    return text


def _positions(node: dict[str, Any]) -> dict[str, Any]:
    """A tuple's items by name, unless all are plain values, of which there is nothing to tell."""
    items = node.get("prefixItems")
    if isinstance(items, list) and any(isinstance(item, dict) and item.keys() & _TOLD for item in items):
        return {f"item {number}": item for number, item in enumerate(items, 1)}
    return {}


def _notes(field: Any, root: dict[str, Any]) -> Iterator[str]:
    parts = list(_parts(field, root, set()))
    if text := next((each["description"] for each in parts if isinstance(each.get("description"), str)), ""):
        yield re.sub(r"^[A-Z](?=[a-z]*\s)", lambda first: first[0].lower(), text.strip().removesuffix("."))
    values = [value for each in parts if isinstance(each.get("enum"), list) for value in each["enum"]]
    if 1 < len(values) <= _MAX_LISTED:
        yield f"one of: {', '.join(map(str, values))}"
    elif parts and isinstance(tag := parts[0].get("const"), str):
        yield tag


def _parts(node: Any, root: dict[str, Any], seen: set[int]) -> Iterator[dict[str, Any]]:
    """A schema, its alternatives, its items and the definitions that it refers to, but none in `seen`."""
    pending = [node]
    for part in pending:
        if isinstance(part, list):
            pending += part
        elif isinstance(part, dict) and id(part) not in seen:
            seen.add(id(part))
            yield part
            pending += [part.get(key) for key in _NESTED]
            if isinstance(reference := part.get("$ref"), str):
                pending.append(resolve(reference, root))
