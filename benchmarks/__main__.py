"""Refresh docs/benchmarks.md: run the command in each `console` block, and put its output below it.

Run it on a quiet machine, with FORETELL_DATA set. The page is saved after each command.
"""

import argparse
import re
import shlex
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "benchmarks.md"

_BLOCK = re.compile(r"^```console\n\$ python (?P<arguments>.*)\n(?s:.*?)^```$", re.MULTILINE)


def refresh(page: Path, only: str = "") -> None:
    """Run the page's commands that contain `only`. One that fails stops the run, and keeps its old output."""
    for index, block in enumerate(_BLOCK.finditer(page.read_text())):
        if only not in (arguments := block["arguments"]):
            continue
        print(f"python {arguments}", flush=True)
        output = subprocess.check_output([sys.executable, *shlex.split(arguments)], cwd=ROOT, text=True)
        text = page.read_text()
        start, end = list(_BLOCK.finditer(text))[index].span()
        page.write_text(f"{text[:start]}```console\n$ python {arguments}\n{output.strip()}\n```{text[end:]}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="run only the commands that contain this text")
    refresh(PAGE, parser.parse_args().only)
