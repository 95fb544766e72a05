"""Run the speech benchmarks on a quiet machine."""

import argparse
import os
from pathlib import Path

from benchmarks.asr import files, live
from benchmarks.asr.corpus import read_clips
from benchmarks.asr.peer import Peer
from benchmarks.asr.switches import switches
from foretell import Client, ModelOptions, Transcriber
from foretell.services.config import ServerOptions
from foretell.services.launcher import launch

SUITES = ("utterances", "varied", "long", "switches", "live", "memory")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.asr", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; all by default")
    parser.add_argument("--model", default="openai/whisper-base")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--data", type=Path, default=os.environ.get("FORETELL_DATA"), help="or FORETELL_DATA")
    parser.add_argument("--speech", default="speech-eval", help="the folder of English utterances in --data")
    parser.add_argument("--clips", type=int, help="a seeded sample of this many clips instead of all")
    parser.add_argument("--paced-clips", type=int, default=40, help="how many to send at speaking pace")
    arguments = parser.parse_args()
    suites = set(arguments.suites or SUITES)
    if unknown := suites - set(SUITES):
        parser.error(f"unknown suites: {', '.join(sorted(unknown))}")
    if arguments.data is None:
        parser.error("name the folder of recordings with --data or FORETELL_DATA")

    speech = read_clips(arguments.data / arguments.speech, arguments.clips)
    varied = read_clips(arguments.data / "speech-varied", arguments.clips)
    model = ModelOptions(model=arguments.model, device="cpu", threads=arguments.threads)
    peer = Peer(arguments.model, arguments.threads)
    for mode in peer.modes:  # warm both sides
        peer.transcribe(speech[0].path, "en", mode)

    with Transcriber(model) as transcriber:
        print(transcriber.info)
        transcriber.transcribe(speech[0].path)
        if "utterances" in suites:
            files.utterances(transcriber, peer, speech)
        if "varied" in suites:
            files.varied(transcriber, peer, varied)
        if "long" in suites:
            files.long_file(transcriber, peer, speech)
    if suites & {"live", "memory"}:
        options = ServerOptions(grpc_port=0, http_port=0, model=model)
        with launch(options) as server, Client(server.grpc_address) as client:
            if "live" in suites:
                live.accuracy(client, speech)
                live.latency(
                    client, peer, read_clips(arguments.data / arguments.speech, arguments.paced_clips)
                )
            if "memory" in suites:
                live.memory(client, server, speech)
    if "switches" in suites:  # last: torch's idle fp32 threads would slow the peer's
        switches(model, speech)
        switches(model, varied)


if __name__ == "__main__":
    main()
