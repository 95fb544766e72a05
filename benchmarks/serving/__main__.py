"""Run the serving experiments. `adapters`, `overload` and `limits` need a quiet machine."""

import argparse
import json
import os
from pathlib import Path

from benchmarks.serving import adapters, faults, inputs, limits, overload, soak
from foretell import ModelOptions
from foretell.services.config import APPLICATIONS, Scaling, ServerOptions, select_applications
from foretell.services.launcher import launch

SUITES = ("faults", "overload", "kills", "adapters", "soak", "pictures", "limits")
"""In the order in which they run. `limits` leaves its caps on the server."""


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    parser.add_argument("suites", nargs="+", choices=SUITES)
    parser.add_argument(
        "--data", type=Path, default=os.environ.get("FORETELL_DATA"), help="holds speech-eval"
    )
    parser.add_argument("--threads", type=int, help="for each model")
    parser.add_argument(
        "--capacity", type=int, default=8, help="live streams, which is the default on 2 cores"
    )
    parser.add_argument("--seconds", type=float, default=60, help="at each level of `overload`")
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--minutes", type=float, default=30, help="of `soak`")
    arguments = parser.parse_args()
    if arguments.data is None:
        parser.error("give --data, or set FORETELL_DATA")
    suites, recordings = set(arguments.suites), inputs.recordings(arguments.data / "speech-eval")
    if "faults" in suites:
        faults.measure(recordings, arguments.threads)
        if not (suites := suites - {"faults"}):
            return
    options = ServerOptions(
        applications=select_applications(["asr"] if suites <= {"overload", "kills"} else [*APPLICATIONS]),
        grpc_port=0,
        http_port=0,
        model=ModelOptions(threads=arguments.threads),
        scaling={"asr": Scaling(max_streams=arguments.capacity)},
    )
    with launch(options) as server:
        if "overload" in suites:
            overload.measure(server, recordings, arguments.capacity, arguments.seconds)
        if "kills" in suites:
            faults.kills(server, recordings, arguments.kills)
        if "adapters" in suites:
            adapters.measure(server)
        if "soak" in suites:
            print(json.dumps(soak.run(server, recordings, 60 * arguments.minutes), indent=1))
        if "pictures" in suites:
            soak.pictures(server)
        if "limits" in suites:
            limits.measure(server)


if __name__ == "__main__":
    main()
