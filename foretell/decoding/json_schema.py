"""Narrows a JSON schema to what a model should write. Whatever the result allows, the original allows."""

from collections.abc import Iterator
from itertools import chain, permutations, product
from typing import Any

Schema = dict[str, Any]

_REFERS = {"$ref", "anyOf", "oneOf", "allOf"}
_OBJECT_KEYWORDS = {"properties", "required", "additionalProperties", "patternProperties"}
_MAX_STEPS = 200_000  # in looking through one schema's unions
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
    A schema that puts one object together from several parts is left as it is. So is one with a `oneOf` whose
    alternatives may overlap, since a value that fits one closed alternative may fit two open ones.
    """
    nodes = list(_subschemas(schema))
    if any(map(_has_parts, nodes)):
        return schema
    unions = [node for node in nodes if "oneOf" in node]
    try:
        if not all(map(_Unions(schema).separate, unions)):
            return schema
    except (AttributeError, TypeError, ValueError):  # It is malformed or huge, and the compiler says which.
        return schema
    for union in unions:
        union["anyOf"] = union.pop("oneOf")
    for node in nodes:
        if _lists_keys(node):
            if _lists_required_keys(node):
                node.setdefault("additionalProperties", False)
            node.setdefault("type", "object")
    return schema


def resolve(reference: str, root: Schema) -> Any:
    """What a `$ref` of the form `#/a/b` points to, or None."""
    start, *keys = reference.split("/")
    target: Any = root if start == "#" else None
    for key in keys:
        target = target.get(key) if isinstance(target, dict) else None
    return target


def _has_parts(node: Schema) -> bool:
    """Whether an object's keys may depend on more than its own `properties`."""
    parts = node.get("allOf", [{}])
    if not isinstance(parts, list) or len(parts) != 1 or "minProperties" in node:
        return True
    sources = len(node.keys() & _REFERS) + bool(node.keys() & _OBJECT_KEYWORDS)
    return sources > 1 or node.keys() >= {"properties", "patternProperties"}


def _lists_keys(node: Schema) -> bool:
    listed = node.get("properties")
    return bool(listed) and isinstance(listed, dict) and isinstance(node.get("required", []), list)


def _lists_required_keys(node: Schema) -> bool:
    return all(isinstance(name, str) and name in node["properties"] for name in node.get("required", []))


class _Unions:
    """Proves that the alternatives of a schema's `oneOf`s exclude each other, in a bounded time."""

    def __init__(self, root: Schema) -> None:
        self._root, self._steps = root, 0
        self._closable = {id(node) for node in _subschemas(root) if _lists_keys(node)}

    def separate(self, union: Schema) -> bool:
        """Whether no value of one closed alternative fits another. A `discriminator` becomes required.

        Pydantic does not require a tag that has a default, but cannot read a value without it.
        """
        alternatives = [self._leaves(each) for each in union["oneOf"]]
        tag = union.get("discriminator", {}).get("propertyName")
        for leaf in chain(*alternatives):
            if tag in leaf.get("properties", ()) and tag not in leaf.get("required", ()):
                leaf["required"] = [*leaf.get("required", ()), tag]
        self._spend(len(alternatives) ** 2)
        return all(self._excludes(*pair) for two in permutations(alternatives, 2) for pair in product(*two))

    def _leaves(self, node: Schema) -> list[Schema]:
        """The schemas, with no reference or union at their top, of which a value must fit one."""
        leaves, pending = [], [node]
        for each in pending:
            if "$ref" in each:
                pending.append(resolve(each["$ref"], self._root))
            elif keys := each.keys() & _REFERS:
                pending += (forms := each[keys.pop()])
                self._spend(len(forms))
            else:
                leaves.append(each)
            self._spend(1)
        return leaves

    def _excludes(self, node: Schema, other: Schema) -> bool:
        """Whether no value of `node`, once it is closed, fits `other`."""
        if self._differ(node, other):
            return True
        if id(node) not in self._closable or node.get("type", "object") != "object":
            return False
        listed, theirs = node["properties"], other.get("properties", {})
        self._spend(len(listed) + len(theirs))
        is_closed = _lists_required_keys(node) and node.get("additionalProperties", False) is False
        if is_closed and not listed.keys() >= {*other.get("required", ())}:
            return True
        return any(
            all(
                self._differ(*pair)
                for pair in product(self._leaves(listed[name]), self._leaves(theirs[name]))
            )
            for name in node.get("required", ())
            if name in listed and name in theirs
        )

    def _differ(self, *pair: Schema) -> bool:
        """Whether two schemas have no type in common, or list their values and share none."""
        these, others = ([each["const"]] if "const" in each else each.get("enum", ()) for each in pair)
        self._spend(1 + len(these) + len(others))
        kinds = {each["type"] for each in pair if isinstance(each.get("type"), str)}
        if len(kinds) == 2 and kinds != {"integer", "number"}:
            return True
        return bool(these and others) and {*these}.isdisjoint(others)

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MAX_STEPS:
            raise ValueError("the unions are too large, or refer to themselves")


def _subschemas(node: object) -> Iterator[Schema]:
    """A schema and all those in it. Values of the wrong type are skipped, and the compiler names them."""
    if isinstance(node, list):
        for item in node:
            yield from _subschemas(item)
    elif isinstance(node, dict):
        yield node
        for key, value in node.items():
            if key in ("properties", "patternProperties", "$defs", "definitions") and isinstance(value, dict):
                yield from _subschemas(list(value.values()))
            elif key in ("items", "prefixItems", "anyOf", "oneOf", "allOf", "additionalProperties"):
                yield from _subschemas(value)
