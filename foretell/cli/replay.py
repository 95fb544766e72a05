"""`foretell replay`."""

import queue
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import foretell
from foretell.api.control import MAX_CAMERAS, Chunk, ControlOptions, Observation
from foretell.api.errors import InputError, OptionError, UnavailableError
from foretell.api.options import ModelOptions
from foretell.cli import batch, files
from foretell.cli.output import json_line
from foretell.cli.scores import Score
from foretell.client.loop import SupportsControl
from foretell.media.demonstrations import Moment
from foretell.media.lerobot import LeRobotDataset

Episodes = Iterator[tuple[int, Iterator[Moment]]]


@dataclass(frozen=True, kw_only=True)
class Job:
    dataset: Path
    episodes: int | None
    every: int
    cameras: Mapping[str, str]
    """The dataset's name for each of the policy's. Empty sends them all."""
    instruction: str | None
    options: ControlOptions
    as_json: bool


class _Lockstep:
    """A control stream with one observation in flight, so that none is replaced."""

    def __init__(self, policy: SupportsControl, options: ControlOptions) -> None:
        self._requests: queue.SimpleQueue[Observation | None] = queue.SimpleQueue()
        self._stream = policy.control(iter(self._requests.get, None), options)
        self._chunks = iter(self._stream)

    def ask(self, observation: Observation) -> Chunk:
        self._requests.put(observation)
        if (chunk := next(self._chunks, None)) is None:
            raise UnavailableError("the control stream has ended")
        if not chunk.actions:
            raise InputError(f"at frame {observation.step}: {chunk.error or chunk.status}")
        return chunk

    def close(self) -> None:
        self._requests.put(None)
        self._stream.close()


def run(job: Job, model: ModelOptions | str) -> int:
    """Replay through a policy in this process, or at a server's address. Return the exit status."""
    dataset = LeRobotDataset(job.dataset, job.every)
    files.protect_inputs(files.model_files(model))
    cameras = job.cameras or {name: name for name in dataset.cameras}
    if not cameras:
        raise InputError(f"{job.dataset}: the dataset has no camera")
    if len(cameras) > MAX_CAMERAS:
        raise OptionError(f"choose at most {MAX_CAMERAS} cameras with --camera, from {list(dataset.cameras)}")
    with (
        closing(dataset.episodes(cameras.values())) as episodes,
        batch.open_engine(model, lambda options: foretell.Controller(options)) as engine,
        closing(_Lockstep(engine, job.options)) as policy,
    ):
        return batch.exit_status(_report(policy, dataset, episodes, cameras, job))


def _report(
    policy: _Lockstep, dataset: LeRobotDataset, episodes: Episodes, cameras: Mapping[str, str], job: Job
) -> Iterator[bool]:
    """Whether each episode was replayed to its end. The others count for nothing in the total."""
    action_range = dataset.action_range()
    total, scored = Score(dataset, action_range), 0
    for count, (number, moments) in enumerate(episodes):
        if count == job.episodes:
            break
        score = Score(dataset, action_range)
        try:
            _replay(policy, moments, cameras, job.instruction, score)
        except InputError as error:
            cause = batch.report(f"episode {number}", error)
            if job.as_json:
                batch.write(json_line({"episode": number, "error": cause}))
            yield False
            continue
        total.merge(score)
        scored += 1
        line = json_line({"episode": number, **score.fields()})
        batch.write(line if job.as_json else score.table(f"episode {number}"))
        yield True
    if scored:
        line = json_line({"episode": None, "episodes": scored, **total.fields()})
        batch.write(line if job.as_json else total.table(f"in all, {scored} episode{'s' * (scored > 1)}"))


def _replay(
    policy: _Lockstep,
    moments: Iterator[Moment],
    cameras: Mapping[str, str],
    instruction: str | None,
    score: Score,
) -> None:
    last = None
    for moment in moments:
        observation = Observation(
            {name: moment.images[source] for name, source in cameras.items()},
            moment.instruction if instruction is None else instruction,
            moment.state.tolist(),
            episode=moment.episode,
            step=moment.step,
        )
        before = None if last is None else last.actions[moment.step - last.step - 1]
        score.add(policy.ask(observation), moment.actions, before)
        last = moment
