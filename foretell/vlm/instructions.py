"""What the model is told about the form of its answer. A mask alone gives valid text, but not right text."""

import json
from collections.abc import Iterator
from typing import Any

from foretell.api.vision import DescribeOptions

_MAX_CHARACTERS = 4000
"""Longer instructions would crowd out the pictures."""
_MAX_LISTED = 50
"""More values than these are not listed."""


def format_instructions(options: DescribeOptions) -> str:
    """Text to follow the user's last message. It is empty if there is nothing to tell."""
    text = ""
    if options.instruct and 1 < len(options.choices) <= _MAX_LISTED:
        text = f"\nAnswer with one of: {', '.join(options.choices)}."
    elif options.instruct and isinstance(options.schema, str):
        schema = json.loads(options.schema)
        fields = "".join(_fields(schema, schema, "", set()))
        text = f"\nAnswer in JSON{' with these fields:' if fields else '.'}{fields}"
    return text if len(text) <= _MAX_CHARACTERS else text[:_MAX_CHARACTERS].rpartition("\n")[0]


def _fields(node: Any, root: dict[str, Any], indent: str, seen: set[int]) -> Iterator[str]:
    """A line for each field, with its description and its values. An object is described only once."""
    for part in _parts(node, root, seen):
        properties = part.get("properties")
        for name, field in properties.items() if isinstance(properties, dict) else ():
            parts = list(_parts(field, root, set()))
            notes = [each["description"] for each in parts if isinstance(each.get("description"), str)][:1]
            values = [v for each in parts if isinstance(each.get("enum"), list) for v in each["enum"]]
            if 1 < len(values) <= _MAX_LISTED:
                notes.append(f"({', '.join(map(str, values))})")
            yield f"\n{indent}- {name}{':' * bool(notes)} {' '.join(' '.join(notes).split())}".rstrip()
            yield from _fields(field, root, indent + "  ", seen)


def _parts(node: Any, root: dict[str, Any], seen: set[int]) -> Iterator[dict[str, Any]]:
    """A schema, its alternatives, its items and the definitions that it refers to, but none in `seen`."""
    pending = [node]
    for part in pending:
        if isinstance(part, list):
            pending += part
        elif isinstance(part, dict) and id(part) not in seen:
            seen.add(id(part))
            yield part
            pending += [part.get(key) for key in ("items", "prefixItems", "anyOf", "oneOf", "allOf")]
            if isinstance(reference := part.get("$ref"), str):
                target: Any = root
                for key in reference.split("/")[1:]:
                    target = target.get(key) if isinstance(target, dict) else None
                pending.append(target)
