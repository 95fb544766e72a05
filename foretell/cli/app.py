"""The `foretell` command: its subcommands, and how errors end it."""

import importlib
import sys
from typing import Annotated

import typer

from foretell.api.errors import ForetellError, OptionError
from foretell.cli import terminal
from foretell.cli.command import Command

COMMANDS = {
    "transcribe": "Turn speech into text.",
    "describe": "Answer a question about pictures, or caption video.",
    "rollout": "Run a robot's policy in the simulator.",
    "replay": "Measure a policy's error on recorded episodes.",
    "speak": "Turn text into speech.",
    "serve": "Serve models over gRPC and HTTP until Ctrl-C. SIGTERM lets open streams finish first.",
    "node": "Run one node of a Ray cluster until Ctrl-C.",
    "train": "Train a small part on a frozen model, a robot's policy or a voice.",
    "load": "Find how many live streams a server carries.",
}

_BROKEN_PIPE = 141  # as a shell reports a death by SIGPIPE


def import_command(name: str) -> type[Command]:
    """`speak` is the class `SpeakCommand` in `commands/speak.py`, and so on."""
    module = importlib.import_module(f"foretell.cli.commands.{name}")
    command: type[Command] = getattr(module, f"{name.title()}Command")
    return command


def create_app(chosen: str | None) -> typer.Typer:
    """Only the `chosen` command is imported, for a quick start. The others are just listed in the help."""
    app = typer.Typer(
        add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
    )
    app.callback()(_root)
    for name, summary in COMMANDS.items():
        app.command(name, help=summary)(import_command(name).callback() if name == chosen else lambda: None)
    return app


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"foretell {version('foretell')}", flush=True)
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Streaming inference that drafts several tokens and verifies them in one pass."""


def run() -> None:
    """Exit with 1 after an error, 2 for a bad option and 141 after a broken pipe."""
    terminal.set_up()
    try:
        create_app(next((word for word in sys.argv[1:] if word in COMMANDS), None))(prog_name="foretell")
    except terminal.OutputError as error:
        if error.broken_pipe:
            sys.exit(_BROKEN_PIPE)
        terminal.error(str(error))
        sys.exit(1)
    except ForetellError as error:
        terminal.error(str(error))
        sys.exit(2 if isinstance(error, OptionError) else 1)
