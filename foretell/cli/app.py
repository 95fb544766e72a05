"""The `foretell` command: its subcommands, and how errors end it."""

import sys
from typing import Annotated

import typer

from foretell.api import interrupt
from foretell.api.errors import ForetellError, OptionError
from foretell.cli import terminal
from foretell.cli.grammar.describe import describe
from foretell.cli.grammar.load import load
from foretell.cli.grammar.replay import replay
from foretell.cli.grammar.rollout import rollout
from foretell.cli.grammar.serve import node, serve
from foretell.cli.grammar.speak import speak
from foretell.cli.grammar.train import train
from foretell.cli.grammar.transcribe import transcribe

_BROKEN_PIPE = 141  # as a shell reports a death by SIGPIPE
_DOCUMENT_WRITERS = ("transcribe", "describe", "speak", "load")  # each finishes its output after Ctrl-C

app = typer.Typer(
    add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)
for _command in (transcribe, describe, rollout, replay, speak, serve, node, train, load):
    app.command()(_command)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"foretell {version('foretell')}", flush=True)
        raise typer.Exit


@app.callback()
def _root(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Streaming inference that drafts several tokens and verifies them in one pass."""
    if context.invoked_subcommand not in _DOCUMENT_WRITERS:
        interrupt.release()


def run() -> None:
    """Exit with 1 after an error, 2 for a bad option and 141 after a broken pipe."""
    terminal.set_up()
    try:
        app(prog_name="foretell")
    except terminal.OutputError as error:
        if error.reader_left:
            sys.exit(_BROKEN_PIPE)
        terminal.error(str(error))
        sys.exit(1)
    except ForetellError as error:
        terminal.error(str(error))
        sys.exit(2 if isinstance(error, OptionError) else 1)
