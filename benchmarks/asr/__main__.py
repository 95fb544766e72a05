"""Run the speech benchmarks on a quiet machine."""

import argparse
import os
from dataclasses import replace
from functools import cache
from pathlib import Path

from benchmarks.asr import files, hybrid, live, methods, modes
from benchmarks.asr.corpus import Clip, read_clips
from benchmarks.asr.peer import Peer
from benchmarks.asr.rare import RareWords
from benchmarks.asr.switches import switches
from foretell import Client, ModelOptions, TranscribeOptions, Transcriber
from foretell.services.config import ServerOptions
from foretell.services.launcher import launch

# `switches` is last: torch's idle fp32 threads would slow the others'.
SUITES = (
    *("utterances", "varied", "long", "hybrid", "live", "memory", "modes"),
    *("search", "ctc", "hot-words", "trees", "switches"),
)


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.asr", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; all by default")
    parser.add_argument("--model", default="openai/whisper-base")
    parser.add_argument("--draft", help="a smaller Whisper, or a trained file")
    parser.add_argument("--lm", help="a language model for the server of `modes`")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--data", type=Path, default=os.environ.get("FORETELL_DATA"), help="or FORETELL_DATA")
    parser.add_argument("--speech", default="speech-eval", help="the folder in --data whose English is used")
    parser.add_argument("--clips", type=int, help="a seeded sample of this many clips instead of all")
    parser.add_argument("--paced-clips", type=int, default=20, help="how many to send at speaking pace")
    parser.add_argument("--seconds", type=float, default=40, help="the length of each stream of `modes`")
    parser.add_argument("--streams", type=int, default=4, help="where the search for capacity starts")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"unknown suites: {', '.join(sorted(unknown))}")
    if arguments.data is None:
        parser.error("name the folder of recordings with --data or FORETELL_DATA")
    return arguments


def main() -> None:
    arguments = _parse()
    suites, data = set(arguments.suites or SUITES), arguments.data
    model = ModelOptions(
        model=arguments.model, drafter=arguments.draft, device="cpu", threads=arguments.threads
    )

    def english(limit: int | None) -> list[Clip]:
        return read_clips(data / arguments.speech, limit, "en")

    @cache
    def peer() -> Peer:
        made = Peer(arguments.model, arguments.threads)
        for mode in made.modes if "long" in suites else ["sequential"]:
            made.transcribe(speech[0].path, "en", mode)
        return made

    speech = english(arguments.clips)
    if suites & {"utterances", "varied", "long", "hybrid"}:
        with Transcriber(model) as transcriber:
            print(transcriber.info)
            transcriber.transcribe(speech[0].path)
            if "utterances" in suites:
                files.utterances(transcriber, peer(), speech)
            if "varied" in suites:
                files.varied(transcriber, peer(), read_clips(data / "speech-varied", arguments.clips))
            if "long" in suites:
                files.long_file(transcriber, peer(), speech)
            if "hybrid" in suites:
                hybrid.drafting(transcriber, speech)
    if suites & {"live", "memory", "modes"}:
        options = ServerOptions(grpc_port=0, http_port=0, model=replace(model, language_model=arguments.lm))
        with launch(options) as server, Client(server.grpc_address) as client:
            if "live" in suites:
                live.accuracy(client, speech)
                live.latency(client, peer(), english(arguments.paced_clips))
            if "memory" in suites:
                live.memory(client, server, speech)
            if "modes" in suites:
                print(f"Live over gRPC: {arguments.model}, language model {arguments.lm}")
                modes.viewing(client, english(40), TranscribeOptions(), arguments.seconds)
                modes.capacity(
                    server.grpc_address,
                    english(40),
                    TranscribeOptions(),
                    arguments.seconds,
                    arguments.streams,
                )
    for name, suite in (("search", methods.search), ("ctc", methods.ctc)):
        if name in suites:  # their gains are small, so they take all of the English that there is
            folders = ("speech-eval", "speech-varied")
            suite(model, [clip for f in folders for clip in read_clips(data / f, arguments.clips, "en")])
    if "hot-words" in suites:
        methods.hot_words(model, speech, RareWords(speech, read_clips(data / "speech-train")))
    if "trees" in suites:
        methods.trees(model, speech)
    if "switches" in suites:
        switches(model, speech)


if __name__ == "__main__":
    main()
