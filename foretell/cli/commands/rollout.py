"""`foretell rollout`."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from fractions import Fraction
from pathlib import Path

import foretell
from foretell.api.control import ControlOptions
from foretell.api.errors import InputError, OptionError
from foretell.api.extras import require_extra
from foretell.api.modalities import VLA
from foretell.api.schema import option
from foretell.cli import files, terminal
from foretell.cli.command import ModelCommand
from foretell.cli.output import ReportFormat, json_line, write
from foretell.client.load.results import Percentiles
from foretell.client.loop import named
from foretell.media.writers import VideoWriter
from foretell.sim.rollout import VIDEO_STRIDE, Episode, TransformedPolicy, rollouts
from foretell.sim.tasks import RATE, TASKS


@dataclass(frozen=True, kw_only=True)
class RolloutCommand(ModelCommand["foretell.Controller"]):
    modality = VLA

    format: ReportFormat = option("text", "Either prints one line for each episode.")
    episodes: int = option(len(TASKS), "In all. The tasks take turns.", ge=1)
    task: tuple[str, ...] = option((), f"One of {', '.join(TASKS)}.", unset="all", metavar="NAME")
    instruction: str | None = option(
        None,
        "What to tell the policy, in your own words. `--task` still sets the scene and judges success.",
        unset="each task's own",
        metavar="TEXT",
    )
    seed: int = option(0, "Seeds where the objects stand in the first round. Each later round adds 1.", ge=0)
    video: str | None = option(None, "Film all episodes in one `.mp4` or `.gif`.", is_path=True)
    realtime: bool = option(False, f"Simulate {RATE} steps a second, and do not wait for the policy.")
    name: str | None = option(None, "With `--server`, the name by which the web page watches the robot.")
    options: ControlOptions

    def run(self) -> int:
        if unknown := [name for name in self.task if name not in TASKS]:
            raise OptionError(f"there is no task {unknown[0]!r}; choose from {', '.join(TASKS)}")
        if self.name is not None and self.server is None:
            raise OptionError("--name needs --server")
        require_extra("sim", "`foretell rollout`", "metaworld")
        video = None if self.video is None else VideoWriter(Path(self.video), Fraction(RATE, VIDEO_STRIDE))
        files.protect_inputs(files.model_files(self.model), video.file.path if video else None)
        with files.saving(video) if video else nullcontext():
            outcomes = list(self._run_episodes(video))
            successes = outcomes.count(True)
            terminal.say(
                f"{successes} of {self.episodes} episodes succeeded ({successes / self.episodes:.0%})"
            )
            if video:
                video.close()
                if None not in outcomes:
                    video.file.commit()
        return int(None in outcomes)

    def _run_episodes(self, video: VideoWriter | None) -> Iterator[bool | None]:
        """Print each episode, and yield whether it succeeded. None is one that the policy refused.

        A refusal ends `rollouts`, so it is started again: for the rest of that round, then for the others.
        """
        policy = named(self.engine, self.name)
        if (instruction := self.instruction) is not None:
            policy = TransformedPolicy(policy, lambda seen: replace(seen, instruction=instruction))
        tasks, done = tuple(dict.fromkeys(self.task or TASKS)), 0
        record = video.add if video else None
        while done < self.episodes:
            rounds, first = divmod(done, len(tasks))
            count = min(self.episodes - done, len(tasks) - first if first else self.episodes)
            seed = self.seed + rounds
            try:
                for episode in rollouts(
                    policy, tasks[first:], count, seed, self.options, realtime=self.realtime, record=record
                ):
                    write(_json(episode) if self.format == "json" else _text(episode))
                    done += 1
                    yield bool(episode.success)
            except InputError as error:
                task, seed = tasks[done % len(tasks)], self.seed + done // len(tasks)
                message = files.report_failure(f"{task}, seed {seed}", error)
                if self.format == "json":
                    write(json_line({"task": task, "success": False, "seed": seed, "error": message}))
                done += 1
                yield None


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
    if (times := Percentiles.of(episode.latencies)) is not None:
        parts.append(f"{times.count} chunks, p50 {times.p50 * 1e3:.1f} ms, p95 {times.p95 * 1e3:.1f} ms")
    if episode.dry_steps or episode.missed_deadlines:
        parts.append(f"{episode.dry_steps} dry steps, {episode.missed_deadlines} missed deadlines")
    if episode.stats.lossy:
        parts.append(f"lossy: {', '.join(episode.stats.lossy)}")
    return terminal.plain("; ".join(parts)) + "\n"
