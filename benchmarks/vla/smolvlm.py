"""Measure a policy on SmolVLM in the simulator: decoding, unseen wordings, and what it needs to succeed."""

import argparse
import csv
from collections import defaultdict
from contextlib import closing
from dataclasses import replace
from itertools import cycle
from pathlib import Path

from benchmarks import intervals
from benchmarks.vla import episodes
from benchmarks.vla.episodes import Mode
from foretell import Controller, ControlOptions, ModelOptions
from foretell.sim.rollout import TransformedPolicy, run_episode
from foretell.sim.scene import Scene
from foretell.sim.tasks import TASKS

SUITES = ("success", "speed", "wordings", "controls")


def unseen_wordings() -> list[list[str]]:
    """The task, kind and text of each. Every one has a word that training's grammar lacks."""
    with Path(__file__).with_name("wordings.tsv").open() as file:
        return list(csv.reader(file, delimiter="\t"))


def _wordings(policy: Controller, seeds: range) -> None:
    """Each task's wordings take turns."""
    outcomes = defaultdict(list)
    for task in TASKS:
        with closing(Scene(task)) as scene:
            for seed, (_, kind, text) in zip(seeds, cycle(w for w in unseen_wordings() if w[0] == task)):
                told = TransformedPolicy(policy, lambda seen, text=text: replace(seen, instruction=text))
                success = run_episode(told, scene, seed, ControlOptions()).success
                for group in ("unseen wordings", f"  with a {kind}"):
                    outcomes[group].append((success, 1))
    for group, counts in outcomes.items():
        print(f"{group}: success {intervals.ratio(counts, 100)}% of {len(counts)}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.vla.smolvlm", description=__doc__)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--model", default="metaworld-vlm")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--episodes", type=int, default=60, help="for each mode")
    parser.add_argument("--seed", type=int, default=1000)
    arguments = parser.parse_args()
    seeds = range(arguments.seed, arguments.seed + max(arguments.episodes // len(TASKS), 1))
    with Controller(ModelOptions(model=arguments.model, device="cpu", threads=arguments.threads)) as policy:
        exact, early = {"Jacobi": Mode(policy)}, {"1 pass": Mode(policy, ControlOptions(early_exit=1))}
        if arguments.suite == "speed":
            print(policy.info)
            plain, two = (Mode(policy, ControlOptions(**o)) for o in ({"draft": "none"}, {"early_exit": 2}))
            episodes.compare({"plain": plain} | exact | {"2 passes": two} | early, seeds)
        elif arguments.suite == "success":
            episodes.compare(exact | early, seeds, timed=False)
        elif arguments.suite == "wordings":
            _wordings(policy, seeds)
        else:
            changes = {"blank picture": episodes.blank, "opposite instruction": episodes.swap}
            changed = {name: Mode(TransformedPolicy(policy, change)) for name, change in changes.items()}
            for name, played in episodes.run(changed, seeds).items():
                print(f"{name}: {sum(episode.success for episode in played)} of {len(played)} succeeded")


if __name__ == "__main__":
    main()
