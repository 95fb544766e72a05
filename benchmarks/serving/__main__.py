"""Run the serving experiments. `adapters` and `limits` need a quiet machine."""

import argparse
import json
import os
from pathlib import Path

from benchmarks.serving import adapters, faults, inputs, limits, soak
from foretell import ModelOptions
from foretell.services.config import APPLICATIONS, ServerOptions, select_applications
from foretell.services.launcher import launch

SUITES = ("faults", "kills", "adapters", "soak", "pictures", "limits")
"""In the order in which they run. `limits` leaves its caps on the server."""


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    parser.add_argument("suites", nargs="+", choices=SUITES)
    parser.add_argument(
        "--data", type=Path, default=os.environ.get("FORETELL_DATA"), help="holds speech-eval"
    )
    parser.add_argument("--model", default="openai/whisper-base", help="the recognizer")
    parser.add_argument("--threads", type=int, help="for each model")
    parser.add_argument("--flood-seconds", type=float, default=180, help="of each flood in `limits`")
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--minutes", type=float, default=30, help="of `soak`")
    arguments = parser.parse_args()
    if arguments.data is None:
        parser.error("give --data, or set FORETELL_DATA")
    suites, recordings = set(arguments.suites), inputs.recordings(arguments.data / "speech-eval")
    recognizer = ModelOptions(model=arguments.model, threads=arguments.threads)
    if "faults" in suites:
        faults.measure(recordings, recognizer)
        if not (suites := suites - {"faults"}):
            return
    applications = select_applications(["asr"] if suites <= {"kills"} else [*APPLICATIONS])
    models = dict.fromkeys(applications, ModelOptions(threads=arguments.threads)) | {"asr": recognizer}
    options = ServerOptions(
        applications=applications,
        grpc_port=0,
        http_port=0,
        model=models,
    )
    with launch(options) as server:
        if "kills" in suites:
            faults.kills(server, recordings, arguments.kills)
        if "adapters" in suites:
            adapters.measure(server)
        if "soak" in suites:
            print(json.dumps(soak.run(server, recordings, 60 * arguments.minutes), indent=1))
        if "pictures" in suites:
            soak.pictures(server)
        if "limits" in suites:
            limits.measure(server, arguments.flood_seconds)


if __name__ == "__main__":
    main()
