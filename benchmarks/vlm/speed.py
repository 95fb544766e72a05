"""Drafted decoding against plain decoding and the peers, one picture at a time."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import cycle
from pathlib import Path

from benchmarks import intervals
from benchmarks.vlm.corpus import PROMPTS, Photo, spread
from benchmarks.vlm.runs import Run, acceptance, ask, clear_caches, speed, time_per_token
from foretell import DescribeOptions, Describer

LONG = 64
"""Shorter answers are left out of every ratio."""

Peer = Callable[[Path, str, int], Run]


def compare(
    describer: Describer,
    photos: Sequence[Photo],
    options: DescribeOptions,
    peers: Mapping[str, Peer],
    few: int,
) -> None:
    """Each picture gets the next kind of prompt whose answer is long. `few` of them go to every side."""
    runs: dict[str, dict[Photo, Run]] = defaultdict(dict)
    kinds, short, chosen = {}, 0, spread(photos, few)
    prompts = cycle(PROMPTS.items())
    for photo in photos:
        clear_caches(describer)
        cold = None
        for _ in PROMPTS:
            kind, prompt = next(prompts)
            drafted = ask(describer, photo.path, prompt, options)
            cold = cold or drafted
            if drafted.tokens >= LONG:
                break
            short += 1
        else:
            continue
        kinds[photo], runs["auto"][photo] = kind, drafted._replace(first_seconds=cold.first_seconds)
        for draft in ("none", "eagle", "flash", "model-free") if photo in chosen else ("none",):
            runs[draft][photo] = ask(describer, photo.path, prompt, replace(options, draft=draft))
        for name, peer in peers.items() if photo in chosen else ():
            runs[name][photo] = peer(photo.path, prompt, options.max_tokens)

    def paired(name: str, other: str) -> tuple[list[Run], list[Run]]:
        both = [photo for photo in runs[name] if photo in runs[other]]
        return [runs[name][photo] for photo in both], [runs[other][photo] for photo in both]

    drafted, plain = paired("auto", "none")
    same = sum(a.text == b.text for a, b in zip(drafted, plain, strict=True))
    print(
        f"{len(drafted)} answers of {LONG} to {options.max_tokens} tokens; {short} shorter ones were left out"
    )
    print(f"  plain: {time_per_token(plain)}; drafted: {time_per_token(drafted)}; the same text in {same}")
    print(f"  first token: {intervals.ratio([(run.first_seconds, 1) for run in drafted])} s")
    for draft in ("auto", "eagle", "flash", "model-free"):
        ours, baseline = paired(draft, "none")
        print(f"  {draft}, {len(ours)} answers: {acceptance(ours)} tokens a pass, {speed(ours, baseline)}")
    ours, baseline = zip(
        *((runs["auto"][photo], runs["none"][photo]) for photo in runs["eagle"]), strict=True
    )
    print(f"  auto, those {len(ours)}: {acceptance(ours)} tokens a pass, {speed(ours, baseline)}")
    for kind in dict.fromkeys(kinds.values()):
        ours, baseline = ([runs[n][p] for p in kinds if kinds[p] == kind] for n in ("auto", "none"))
        print(f"  {kind}, {len(ours)} answers: {acceptance(ours)} tokens a pass, {speed(ours, baseline)}")
    for name in peers:
        ours, theirs = paired("auto", name)
        sooner = intervals.ratio(
            [(b.first_seconds, a.first_seconds) for a, b in zip(ours, theirs, strict=True)]
        )
        print(f"  against {name}, {len(ours)} answers: {speed(ours, theirs)} its {time_per_token(theirs)}")
        print(f"    first token: {sooner}x sooner")
