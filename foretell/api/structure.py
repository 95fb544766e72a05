"""JSON schemas as callers give them. The model's process checks them in full, when it compiles them."""

import json
from collections.abc import Mapping
from typing import Any

from foretell.api.errors import OptionError

MAX_GRAMMAR_CHARACTERS = 100_000

_KEYWORDS = {"type", "properties", "items", "prefixItems", "enum", "const", "anyOf", "oneOf", "allOf", "$ref"}


def schema_text(schema: Any, name: str = "schema") -> str:
    """Compact JSON, from a JSON schema as text, as a mapping or as a pydantic model's class."""
    try:
        if isinstance(schema, str | bytes):
            if len(schema) > 10 * MAX_GRAMMAR_CHARACTERS:  # even with its indentation
                raise ValueError(f"it is too large; the limit is {MAX_GRAMMAR_CHARACTERS} characters")
            schema = json.loads(schema)
        elif hasattr(schema, "model_json_schema"):
            schema = schema.model_json_schema()
        if not isinstance(schema, Mapping):
            raise TypeError(f"a schema is an object, not {schema!r:.80}")
        text = json.dumps(dict(schema), ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except json.JSONDecodeError as error:
        found = repr(error.doc[error.pos : error.pos + 20]) if error.pos < len(error.doc) else "the end"
        raise OptionError(
            f"{name} is not a JSON schema: {error}, at {found}; JSON has no comments or trailing commas"
        ) from None
    except RecursionError:
        raise OptionError(f"{name} is too deeply nested") from None
    except (TypeError, ValueError) as error:
        raise OptionError(f"{name} is not a JSON schema: {error}") from None
    # JSON Schema ignores keys that it does not know, so an example of an answer would allow any JSON at all.
    if schema and not schema.keys() & _KEYWORDS:
        inner = [key for key in ("schema", "json_schema", "parameters") if key in schema]
        advice = f'give only what is under "{inner[0]}"' if inner else 'list the fields under "properties"'
        raise OptionError(f'{name} is not a JSON schema: it has no "type"; {advice}')
    return text
