"""`foretell load`."""

import dataclasses
import json
import math
from dataclasses import dataclass

from foretell.api import interrupt
from foretell.api.errors import OptionError
from foretell.api.options import TranscribeOptions
from foretell.cli import batch, files, terminal
from foretell.client.load.generator import measure
from foretell.client.load.playlist import read_clips
from foretell.client.load.results import Capacity, Level, Percentiles, Targets, search


@dataclass(frozen=True, kw_only=True)
class Job:
    files: tuple[str, ...]
    server: str
    streams: int | None
    """None searches."""
    seconds: float
    targets: Targets
    cores: float | None
    options: TranscribeOptions
    as_json: bool

    def __post_init__(self) -> None:
        if self.cores is not None and not 0 < self.cores < math.inf:
            raise OptionError(f"--cores must be above 0, not {self.cores}")


def run(job: Job) -> int:
    """Return 0 if the result is valid and some level met the targets."""
    files.protect_inputs(job.files)
    levels: list[Level] = []
    unprinted = job.as_json

    def interrupted() -> None:
        if unprinted:
            batch.write(_as_json(Capacity(tuple(levels), job.targets), job, error=interrupt.MESSAGE))

    with interrupt.finishing(interrupted):
        capacity = _measure(job, levels)
        with interrupt.deferred():
            unprinted = False
            batch.write(_as_json(capacity, job) if job.as_json else _conclusion(capacity, job) + "\n")
    return 0 if capacity.valid and capacity.streams else 1


def _measure(job: Job, levels: list[Level]) -> Capacity:
    """Each level is shown and added to `levels` as it ends, so that an interrupted search keeps it."""
    clips = read_clips(job.files, job.seconds)

    def run_level(streams: int) -> Level:
        if streams > 0:  # `measure` refuses the others
            terminal.say(f"Playing {_count(streams, 'stream')} for {job.seconds:g} s...")
        levels.append(level := measure(job.server, clips, streams, job.seconds, job.options))
        if job.as_json:
            terminal.say(_heading(level, job.targets))
        else:
            batch.write(_describe(level, job.targets) + "\n")
        return level

    if job.streams is None:
        return search(run_level, job.targets)
    return Capacity((run_level(job.streams),), job.targets)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _heading(level: Level, targets: Targets) -> str:
    misses = level.misses(targets)
    verdict = f"missed the targets: {', '.join(misses)}" if misses else "met the targets"
    return f"{_count(level.streams, 'stream')}: {verdict if level.valid else 'not valid'}"


def _figures(spread: Percentiles | None) -> str:
    if spread is None:
        return "none"
    return f"p50 {spread.p50:.2f} s, p95 {spread.p95:.2f} s, worst {spread.worst:.2f} s, of {spread.count}"


def _describe(level: Level, targets: Targets) -> str:
    lines = [
        _heading(level, targets),
        f"  end of speech to final, with the endpoint pause: {_figures(level.final)}",
        f"  gaps between partials, from start to end of speech: {_figures(level.gap)}",
        f"  the generator's own lag: {_figures(level.lag)}",
        f"  {level.refused} refused, {len(level.errors)} failed",
        *(f"  error: {message}" for message in dict.fromkeys(level.errors)),
    ]
    return "\n".join(map(terminal.plain, lines))


def _conclusion(capacity: Capacity, job: Job) -> str:
    if not capacity.valid:
        return (
            "The result is not valid: the generator itself fell behind."
            " Run it on a machine with a core to spare."
        )
    targets = (
        f"p95 to the final within {job.targets.final_seconds:g} s"
        f" and a partial every {job.targets.partial_seconds:g} s"
    )
    if not capacity.streams:
        return f"The server does not carry {_count(job.streams or 1, 'stream')} with {targets}."
    share = f" ({capacity.streams / job.cores:.3g} per core or GPU)" if job.cores else ""
    bound = "at most" if job.streams is None else "at least"
    return f"The server carries {bound} {_count(capacity.streams, 'stream')}{share} with {targets}."


def _as_json(capacity: Capacity, job: Job, **extra: str) -> str:
    levels = [
        {**dataclasses.asdict(level), "valid": level.valid, "misses": level.misses(job.targets)}
        for level in capacity.levels
    ]
    fields = {
        "streams": capacity.streams,
        "streams_per_core": capacity.streams / job.cores if job.cores else None,
        "valid": capacity.valid,
        "seconds": job.seconds,
        "targets": dataclasses.asdict(job.targets),
        "levels": levels,
    }
    return json.dumps(fields | extra) + "\n"
