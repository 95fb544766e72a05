"""Rewrite the option tables of cli.md and configuration.md from their declarations. Run it as `make docs`.

A table stands between `<!-- flags: NAME -->` or `<!-- keys: NAME -->` and `<!-- end -->`.
"""

import re
from pathlib import Path

from foretell.api.control import ControlOptions
from foretell.api.modalities import MODALITIES
from foretell.api.options import ModelOptions
from foretell.api.schema import REQUIRED, Option
from foretell.cli.app import import_command
from foretell.cli.command import flag_name
from foretell.services import config

PAGES = [Path(__file__).parent / name for name in ("cli.md", "configuration.md")]

_TABLE = re.compile(r"(<!-- (flags|keys): (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def render(page: str) -> str:
    """A page's text with every table up to date."""
    return _TABLE.sub(lambda match: match[1] + _table(match[2], match[3]) + match[4], page)


def _table(kind: str, name: str) -> str:
    if kind == "keys":
        rows = [_row(f"`{key}`", option) for key, option in getattr(config, name).declared().items()]
    elif name == "models":
        rows = [
            f"| `{m.name}` | `{m.default_model}` | {m.models} | {m.drafters} |" for m in MODALITIES.values()
        ]
        return "\n".join(
            ["| Modality | Default | `--model` | `--draft` loads |", "|---|---|---|---|", *rows, ""]
        )
    else:
        rows = [_row(_usage(option), option) for option in _flags(name) if flag_name(option).startswith("-")]
    heading = "Key" if kind == "keys" else "Option"
    return "\n".join([f"| {heading} | Default | Range | Meaning |", "|---|---|---|---|", *rows, ""])


def _flags(name: str) -> list[Option]:
    """A command's flags, without the groups that have a table of their own."""
    if name == "model":
        return [*ModelOptions.declared().values()]
    if name == "control":
        return [
            option
            for key, option in import_command("rollout").flags().items()
            if key in ControlOptions.declared()
        ]
    shared = {*(ModelOptions.declared() if name != "train" else ())}
    shared |= {*(ControlOptions.declared() if name in ("rollout", "replay") else ())}
    return [option for key, option in import_command(name).flags().items() if key not in shared]


def _usage(option: Option) -> str:
    name = ", ".join((option.flag or flag_name(option)).split())
    if option.type is bool:
        return f"`{name}`, `--no-{name[2:]}`" if option.default else f"`{name}`"
    placeholder = "FILE" if option.is_path else {int: "N", float: "X", Path: "FILE"}.get(option.type, "TEXT")
    value = option.metavar or "\\|".join(option.choices) or placeholder
    return f"`{name} {value}`"


def _row(usage: str, option: Option) -> str:
    default = "required" if option.default is REQUIRED else option.default_text
    if option.default is False:
        default = "false" if usage == f"`{option.name}`" else "off"
    notes = [option.help]
    if option.is_tuple and not option.commas and option.flag is not None:
        notes.append("Repeatable.")
    if option.modalities:
        notes.append(f"For {', '.join(f'`{name}`' for name in option.modalities)} only.")
    bounds = (
        option.bounds.removeprefix("between ").replace(" and ", " to ")
        if option.ge is not None
        else option.bounds
    )
    return f"| {usage} | {default} | {bounds} | {' '.join(notes)} |"


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(render(path.read_text("utf-8")), "utf-8")
