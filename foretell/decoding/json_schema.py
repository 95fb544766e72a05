"""Narrows a JSON schema to what a model should write. Whatever the result allows, the original allows."""

from collections import defaultdict
from functools import cache, partial
from itertools import chain, permutations, product
from typing import Any

Schema = dict[str, Any]

_REFERS = {"$ref", "anyOf", "oneOf", "allOf"}
_OBJECT_KEYWORDS = {"properties", "required", "additionalProperties", "patternProperties"}
_TYPES = {
    dict: "object",
    list: "array",
    str: "string",
    int: "number",
    float: "number",
    bool: "boolean",
    type(None): "null",
}
_TYPE_NAMES = {*_TYPES.values(), "integer"}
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
    alternatives hold objects and may overlap, since a value that fits one closed alternative may fit two open
    ones. A `oneOf` that cannot overlap becomes an `anyOf`, of which llguidance accepts more.
    """
    nodes = _subschemas(schema)
    if any(map(_has_parts, nodes)):
        return schema
    proofs, holders = _Unions(schema, nodes), _may_hold_objects(nodes)
    unions = [node for node in nodes if "oneOf" in node]
    if not all(proofs.separate(union) for union in unions if id(union) in holders):
        return schema
    if not any("/oneOf/" in str(node.get("$ref")) for node in nodes):  # It would point at nothing.
        for union in [each for each in unions if id(each) in holders or proofs.separate(each)]:
            union["anyOf"] = union.pop("oneOf")
    for node in filter(_lists_keys, nodes):
        required = node.get("required", [])
        if tags := [tag for tag in sorted(proofs.tags[id(node)]) if tag not in required]:
            node["required"] = required + tags
        if _lists_required_keys(node):
            node.setdefault("additionalProperties", False)
        node.setdefault("type", "object")
    return schema


def resolve(reference: str, root: Schema) -> Any:
    """What a `$ref` of the form `#/a/0/b` points to, or None."""
    start, *keys = reference.split("/")
    target: Any = root if start == "#" else None
    try:
        for key in keys:
            target = target[int(key) if isinstance(target, list) else key]
    except (LookupError, TypeError, ValueError):
        return None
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


def _may_hold_objects(nodes: list[Schema]) -> set[int]:
    """The ids of the schemas that have listed keys or a reference at any depth."""
    holders: set[int] = set()
    for node in reversed(nodes):
        if "$ref" in node or _lists_keys(node) or not holders.isdisjoint(map(id, _children(node))):
            holders.add(id(node))
    return holders


class _Unions:
    """Proves that the alternatives of a schema's `oneOf`s exclude each other, in a bounded time.

    It changes nothing, since each proof must be about the original alternatives.
    """

    def __init__(self, root: Schema, nodes: list[Schema]) -> None:
        self._resolve, self._steps = cache(partial(resolve, root=root)), 0
        self._closable = {id(node) for node in nodes if _lists_keys(node)}
        self.tags: defaultdict[int, set[str]] = defaultdict(set)
        """By an object's id, the `discriminator`s that it must require for the proofs to hold.

        Pydantic does not require a tag that has a default, but cannot read a value without it.
        """

    def separate(self, union: Schema) -> bool:
        """Whether no value of one closed alternative fits another."""
        try:
            alternatives = [self._leaves(each) for each in union["oneOf"]]
            leaves, tag = [*chain(*alternatives)], union.get("discriminator", {}).get("propertyName")
            if all(id(leaf) in self._closable and tag in leaf["properties"] for leaf in leaves):
                for leaf in leaves:
                    self._spend(len(leaf.get("required", ())))
                    self.tags[id(leaf)].add(tag)
            values = [self._values(leaf) for leaf in leaves]
            if all(values) and len({*chain(*values)}) == sum(map(len, values)):
                return True
            self._spend(len(alternatives) * max(len(alternatives), len(leaves)))
            pairs = (pair for two in permutations(alternatives, 2) for pair in product(*two))
            return all(self._excludes(*pair) for pair in pairs)
        except (AttributeError, OverflowError, TypeError, ValueError):  # It is malformed or huge.
            return False

    def _leaves(self, node: Schema) -> list[Schema]:
        """The schemas, with no reference or union at their top, of which a value must fit one."""
        leaves, pending = [], [node]
        for each in pending:
            self._spend(1)
            if "$ref" in each:
                pending.append(self._resolve(each["$ref"]))
            elif keys := each.keys() & _REFERS:
                self._spend(len(forms := each[keys.pop()]))
                pending += forms
            else:
                leaves.append(each)
        return leaves

    def _excludes(self, node: Schema, other: Schema) -> bool:
        """Whether no value of `node`, once it is closed, fits `other`."""
        if id(node) not in self._closable:
            return self._differ(node, other)
        shared = (self._types(node) if "type" in node else {"object"}) & self._types(other)
        if shared != {"object"}:
            return not shared
        listed, theirs = node["properties"], other.get("properties", {})
        required, wanted = [*self.tags[id(node)], *node.get("required", ())], other.get("required", ())
        self._spend(1 + len(required) + len(wanted))
        is_closed = _lists_required_keys(node) and node.get("additionalProperties", False) is False
        if is_closed and any(name not in listed for name in wanted):
            return True
        return any(
            all(
                self._differ(*pair)
                for pair in product(self._leaves(listed[name]), self._leaves(theirs.get(name, {})))
            )
            for name in required
            if name in listed
        )

    def _differ(self, node: Schema, other: Schema) -> bool:
        """Whether two schemas list their values and share none, or have no type in common."""
        these, others = self._values(node), self._values(other)
        if these and others:
            return these.isdisjoint(others)
        return self._types(node).isdisjoint(self._types(other))

    def _listed(self, node: Schema) -> list[Any]:
        values: list[Any] = [node["const"]] if "const" in node else node.get("enum", [])
        self._spend(1 + len(values))
        return values

    def _values(self, node: Schema) -> set[object]:
        """Numbers become text, since a set of numbers whose hashes collide takes quadratic time."""
        return {(each + 0.0).hex() if type(each) in (int, float) else each for each in self._listed(node)}

    def _types(self, node: Schema) -> set[str]:
        """The types that its values may have. An integer counts as a number."""
        if values := self._listed(node):
            return {_TYPES[type(each)] for each in values}
        names = [name] if isinstance(name := node.get("type", _TYPE_NAMES), str) else name
        self._spend(len(names))
        return {"number" if each == "integer" else each for each in _TYPE_NAMES.intersection(names)}

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MAX_STEPS:
            raise ValueError("the unions are too large, or refer to themselves")


def _subschemas(root: Schema) -> list[Schema]:
    """A schema and all those in it, each before its children."""
    nodes = [root] if isinstance(root, dict) else []
    for node in nodes:
        nodes += _children(node)
    return nodes


def _children(node: Schema) -> list[Schema]:
    """Values of the wrong type are skipped, and the compiler names them."""
    children: list[object] = []
    for key, value in node.items():
        if key in ("properties", "patternProperties", "$defs", "definitions") and isinstance(value, dict):
            children += value.values()
        elif key in ("items", "prefixItems", "anyOf", "oneOf", "allOf", "additionalProperties"):
            children += value if isinstance(value, list) else [value]
    return [child for child in children if isinstance(child, dict)]
