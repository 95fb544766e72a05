"""Run the speech generation benchmarks on a quiet machine."""

import argparse
import os
from pathlib import Path

from benchmarks.tts import groups, voices
from foretell import ModelOptions


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tts", description=__doc__)
    parser.add_argument("--model")
    parser.add_argument("--draft", help="a trained file")
    parser.add_argument("--threads", type=int)
    suites = parser.add_subparsers(dest="suite", required=True)
    words = suites.add_parser(
        "words", help="word errors in transcripts that are spoken and transcribed again"
    )
    words.add_argument("--data", type=Path, default=os.environ.get("FORETELL_DATA"), help="or FORETELL_DATA")
    words.add_argument("--sentences", type=int, default=200)
    speed = suites.add_parser("speed", help="speed and first audio, against Piper's own package")
    speed.add_argument("--rounds", type=int, default=3)
    rules = suites.add_parser("groups", help="acceptance by group against exact acceptance, on `reports`")
    rules.add_argument("--sentences", type=int, default=600)
    rules.add_argument("--seed", type=int, default=1000)
    rules.add_argument("--sizes", type=int, nargs="+", help="of groups, in place of the calibrated ones")
    rules.add_argument("--random", action="store_true", help="add random groups of the calibrated sizes")
    rules.add_argument("--teacher", action="store_true", help="add the speech that `reports` learned from")
    rules.add_argument("--plot", type=Path, help="where to draw speed against word errors")
    arguments = parser.parse_args()
    name = arguments.model or ("reports" if arguments.suite == "groups" else None)
    model = ModelOptions(model=name, drafter=arguments.draft, device="cpu", threads=arguments.threads)
    if arguments.suite == "groups":
        groups.compare(model, arguments)
    elif arguments.suite == "speed":
        voices.speed(model, arguments.rounds)
    elif arguments.data is None:
        parser.error("name the folder of recordings with --data or FORETELL_DATA")
    else:
        voices.word_errors(model, arguments.data, arguments.sentences)


if __name__ == "__main__":
    main()
