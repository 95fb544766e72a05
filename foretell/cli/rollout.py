"""`foretell rollout`."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import foretell
from foretell.api.control import ControlOptions
from foretell.api.errors import InputError
from foretell.api.options import ModelOptions
from foretell.cli import batch, files, terminal
from foretell.cli.output import json_line
from foretell.client.load.results import Percentiles
from foretell.client.loop import SupportsControl
from foretell.media.writers import VideoWriter
from foretell.sim.rollout import VIDEO_STRIDE, Episode, rollouts
from foretell.sim.tasks import RATE


@dataclass(frozen=True, kw_only=True)
class Job:
    tasks: tuple[str, ...]
    episodes: int
    seed: int
    video: Path | None
    realtime: bool
    options: ControlOptions
    as_json: bool


class _Refused(NamedTuple):
    task: str
    seed: int
    error: InputError


def run(job: Job, model: ModelOptions | str) -> int:
    """Run with a policy in this process, or at a server's address. Return the exit status."""
    film = None if job.video is None else VideoWriter(job.video, Fraction(RATE, VIDEO_STRIDE))
    files.protect_inputs(files.model_files(model), job.video)
    with files.saving(film), batch.open_engine(model, lambda options: foretell.Controller(options)) as engine:
        status = batch.exit_status(_report(_episodes(engine, job, film), job))
        if film is not None:
            film.close()
            if not status:
                film.file.commit()
        return status


def _episodes(policy: SupportsControl, job: Job, film: VideoWriter | None) -> Iterator[Episode | _Refused]:
    """A refusal ends `rollouts`, so it is begun again: for the rest of that round, then for the others."""
    done, size, record = 0, len(job.tasks), None if film is None else film.add
    while done < job.episodes:
        rounds, place = divmod(done, size)
        count = min(job.episodes - done, size - place if place else job.episodes)
        tasks, seed = job.tasks[place:], job.seed + rounds
        try:
            for episode in rollouts(
                policy, tasks, count, seed, job.options, realtime=job.realtime, record=record
            ):
                yield episode
                done += 1
        except InputError as error:
            yield _Refused(job.tasks[done % size], job.seed + done // size, error)
            done += 1


def _report(episodes: Iterator[Episode | _Refused], job: Job) -> Iterator[bool]:
    """Whether each episode ran, whatever became of its task."""
    successes = 0
    for episode in episodes:
        if isinstance(episode, Episode):
            successes += episode.success
            batch.write(_json(episode) if job.as_json else _text(episode))
        else:
            cause = batch.report(f"{episode.task}, seed {episode.seed}", episode.error)
            if job.as_json:
                fields = {"task": episode.task, "success": False, "seed": episode.seed, "error": cause}
                batch.write(json_line(fields))
        yield isinstance(episode, Episode)
    terminal.say(f"{successes} of {job.episodes} episodes succeeded ({successes / job.episodes:.0%})")


def _json(episode: Episode) -> str:
    latency = Percentiles.of(episode.latencies)
    fields = {
        "task": episode.task,
        "success": episode.success,
        "seed": episode.seed,
        "steps": len(episode.actions),
        "chunks": len(episode.latencies),
        "dry_steps": episode.dry_steps,
        "missed_deadlines": episode.missed_deadlines,
        "latency": None if latency is None else asdict(latency),
        "stats": asdict(episode.stats),
    }
    return json_line(fields)


def _text(episode: Episode) -> str:
    outcome = "success" if episode.success else "failure"
    parts = [f"{episode.task}, seed {episode.seed}: {outcome} after {len(episode.actions)} steps"]
    if (latency := Percentiles.of(episode.latencies)) is not None:
        parts.append(
            f"{latency.count} chunks, p50 {latency.p50 * 1e3:.1f} ms, p95 {latency.p95 * 1e3:.1f} ms"
        )
    if episode.dry_steps or episode.missed_deadlines:
        parts.append(f"{episode.dry_steps} dry steps, {episode.missed_deadlines} missed deadlines")
    if episode.stats.lossy:
        parts.append(f"lossy: {', '.join(episode.stats.lossy)}")
    return terminal.plain("; ".join(parts)) + "\n"
