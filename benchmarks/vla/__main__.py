"""Run the robot benchmarks on a quiet machine."""

import argparse
from dataclasses import replace

from benchmarks.vla import episodes, served
from benchmarks.vla.episodes import Mode, RepeatLastAction, compare
from foretell import Controller, ControlOptions, ModelOptions
from foretell.services.config import ServerOptions, select_applications
from foretell.services.launcher import launch
from foretell.sim.rollout import TransformedPolicy
from foretell.sim.tasks import TASKS

SUITES = ("speed", "controls", "lossy", "fp32", "served")
PLAIN, EARLY = ControlOptions(draft="none"), ControlOptions(early_exit=2)


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.vla", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; all by default")
    parser.add_argument("--model", default="metaworld")
    parser.add_argument("--distilled", default="metaworld-distilled")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--episodes", type=int, default=120, help="for each mode")
    parser.add_argument("--seed", type=int, default=1000)
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"unknown suites: {', '.join(sorted(unknown))}")
    return arguments


def main() -> None:
    arguments = _parse()
    suites = set(arguments.suites or SUITES)
    seeds = range(arguments.seed, arguments.seed + max(arguments.episodes // len(TASKS), 1))
    model = ModelOptions(model=arguments.model, device="cpu", threads=arguments.threads)
    with Controller(model) as policy, Controller(replace(model, model=arguments.distilled)) as distilled:
        print(policy.info)
        modes = {}
        if "speed" in suites:
            modes |= {
                "Jacobi": Mode(policy),
                "distilled, 2 passes": Mode(distilled, EARLY),
                "repeat": Mode(policy, ControlOptions(draft="repeat")),
                "distilled, exact": Mode(distilled),
                "distilled, 1 pass": Mode(distilled, ControlOptions(early_exit=1)),
            }
        if "lossy" in suites:
            modes |= {
                "not distilled, 1 pass": Mode(policy, ControlOptions(early_exit=1)),
                "tolerance 9": Mode(policy, ControlOptions(tolerance=(9,))),
                "keep_visual 0.5": Mode(policy, ControlOptions(keep_visual=0.5)),
                "max_reuses 1": Mode(policy, ControlOptions(max_reuses=1)),
            }
        if modes:
            compare({"plain": Mode(policy, PLAIN)} | modes, seeds)
        if "controls" in suites:
            controls = {
                "blank picture": TransformedPolicy(policy, episodes.blank),
                "swapped instruction": TransformedPolicy(policy, episodes.swap),
                "repeating the last action": RepeatLastAction(policy),
            }
            compare({"whole": Mode(policy)} | {n: Mode(p) for n, p in controls.items()}, seeds, timed=False)
    if "fp32" in suites:
        with Controller(replace(model, precision="fp32")) as exact:
            compare({"fp32, plain": Mode(exact, PLAIN), "fp32, Jacobi": Mode(exact)}, seeds)
    if "served" in suites:
        options = ServerOptions(
            applications=select_applications(["vla"]), grpc_port=0, http_port=0, model={"vla": model}
        )
        with launch(options) as server:
            served.measure(server.grpc_address, seeds)


if __name__ == "__main__":
    main()
