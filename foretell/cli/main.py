"""The entry point of the `foretell` command."""

from foretell.api import interrupt


def main() -> None:
    interrupt.install()  # first, so that Ctrl-C is quiet during the imports too
    from foretell.cli.app import run

    try:
        run()
    finally:
        interrupt.release()
