"""Run the speech benchmarks on a quiet machine."""

import argparse
import os
import sys
from collections import Counter
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from benchmarks.asr import files, hybrid, live, methods, modes
from benchmarks.asr.corpus import Clip, read_clips
from benchmarks.asr.parakeet_peers import OnnxPeer, TransformersPeer
from benchmarks.asr.peer import Peer
from benchmarks.asr.rare import RareWords
from benchmarks.asr.switches import switches
from foretell import Client, ModelOptions, TranscribeOptions, Transcriber
from foretell.api.modalities import ASR
from foretell.api.options import FINAL_MODEL
from foretell.services.config import ServerOptions
from foretell.services.launcher import launch

# `switches` is last: torch's idle fp32 threads would slow the others'.
SUITES = (
    *("utterances", "varied", "parakeet", "long", "hybrid", "start", "live", "memory", "modes"),
    *("search", "ctc", "hot-words", "trees", "switches"),
)
_AVX2 = {
    **{"FORETELL_KERNELS": "avx2", "ATEN_CPU_CAPABILITY": "avx2"},
    **dict.fromkeys(("CT2_FORCE_CPU_ISA", "MKL_ENABLE_INSTRUCTIONS", "ONEDNN_MAX_CPU_ISA"), "AVX2"),
}


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.asr", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; all by default")
    parser.add_argument("--model", help="one model, in place of the default two passes")
    parser.add_argument("--avx2", action="store_true", help="hold every side to AVX2")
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
    if arguments.avx2 and not _AVX2.items() <= os.environ.items():  # the libraries read these as they load
        os.execve(sys.executable, sys.orig_argv, os.environ | _AVX2)
    suites, data = set(arguments.suites or SUITES), arguments.data
    model = ModelOptions(
        model=arguments.model, drafter=arguments.draft, device="cpu", threads=arguments.threads
    )

    def english(limit: int | None) -> list[Clip]:
        return read_clips(data / arguments.speech, limit, "en")

    alone = replace(model, model=model.model or ASR.default_model)

    @cache
    def peer() -> Peer:
        made = Peer(alone.model, arguments.threads)
        for mode in made.modes if "long" in suites else ["sequential"]:
            made.transcribe(speech[0].path, "en", mode)
        return made

    def peer_side(mode: str = "sequential") -> files.Side:
        return partial(lambda made, clip: made.transcribe(clip.path, clip.language, mode), peer())

    @cache
    def parakeet(kind: type[OnnxPeer | TransformersPeer]) -> files.Side:
        (made := kind(FINAL_MODEL, arguments.threads)).transcribe(speech[0].path)
        return lambda clip: made.transcribe(clip.path)

    speech = english(arguments.clips)
    if suites & {"utterances", "varied", "parakeet", "long"}:
        with Transcriber(model) as transcriber, Transcriber(alone) as light:
            print(transcriber.info)
            acted = Counter[str]()
            ours = {"foretell": files.ours(transcriber, acted)}
            if alone != model:
                ours["foretell, whisper-base alone"] = files.ours(light)
            for warm in (transcriber, light):
                warm.transcribe(speech[0].path)
            if "utterances" in suites:
                files.report(f"{len(speech)} utterances, one at a time", speech, {"peer": peer_side()} | ours)
            if "varied" in suites:
                clips = read_clips(data / "speech-varied", arguments.clips)
                files.varied(clips, {"peer": peer_side()} | ours, parakeet(TransformersPeer))
            if "parakeet" in suites:
                sides = {
                    "Parakeet, ONNX Runtime int8": parakeet(OnnxPeer),
                    "Parakeet, transformers fp32": parakeet(TransformersPeer),
                    "foretell": ours["foretell"],
                }
                files.report("20 utterances, one at a time", english(20), sides)
            if "long" in suites:
                sides = {f"peer, {mode}": peer_side(mode) for mode in ("batched", "sequential")}
                checked = TranscribeOptions(always_check=True)
                sides["foretell, --always-check"] = lambda clip: (
                    transcriber.transcribe(clip.path, checked).text
                )
                files.long_file(speech, sides | {"Parakeet, ONNX Runtime int8": parakeet(OnnxPeer)} | ours)
            print("Inputs on which each model or lossy feature acted:")
            print(*(f"  {count:4} {name}" for name, count in acted.most_common()), sep="\n")
    if "hybrid" in suites:
        with Transcriber(alone) as transcriber:
            transcriber.transcribe(speech[0].path)
            hybrid.drafting(transcriber, speech)
    if "start" in suites:
        live.start(
            min(speech, key=lambda clip: clip.seconds), list(dict.fromkeys([model.model, alone.model]))
        )
    if suites & {"live", "memory", "modes"}:
        options = ServerOptions(grpc_port=0, http_port=0, model=replace(model, language_model=arguments.lm))
        with launch(options) as server, Client(server.grpc_address) as client:
            if "live" in suites:
                live.accuracy(client, speech)
                live.latency(client, peer(), english(arguments.paced_clips))
            if suites & {"live", "modes"}:
                print(f"One stream of {arguments.seconds:g} s, with language model {arguments.lm}")
                modes.viewing(client, english(40), TranscribeOptions(), arguments.seconds)
            if "memory" in suites:
                live.memory(client, server, speech)
            if "modes" in suites:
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
            suite(alone, [clip for f in folders for clip in read_clips(data / f, arguments.clips, "en")])
    if "hot-words" in suites:
        methods.hot_words(alone, speech, RareWords(speech, read_clips(data / "speech-train")))
    if "trees" in suites:
        methods.trees(model, speech)
    if "switches" in suites:
        switches(alone, speech)


if __name__ == "__main__":
    main()
