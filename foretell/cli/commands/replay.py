"""`foretell replay`: how far a policy's actions are from recorded ones."""

import queue
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

import foretell
from foretell.api.control import MAX_CAMERAS, Chunk, ControlOptions, Observation
from foretell.api.errors import InputError, OptionError, UnavailableError
from foretell.api.events import Stats
from foretell.api.extras import require_extra
from foretell.api.modalities import VLA
from foretell.api.schema import REQUIRED, option
from foretell.cli import files, terminal
from foretell.cli.command import ModelCommand
from foretell.cli.output import ReportFormat, json_line, write
from foretell.cli.plot import ActionPlot, Trace
from foretell.client.loop import SupportsControl
from foretell.media.demonstrations import EPISODES_PATTERN, Moment
from foretell.media.lerobot import LeRobotDataset

_METRICS = ("first", "chunk", "baseline_first", "baseline_chunk")


@dataclass(frozen=True, kw_only=True)
class ReplayCommand(ModelCommand["foretell.Controller"]):
    modality = VLA

    dataset: str = option(REQUIRED, "A folder in LeRobot's format.", flag="DATASET", is_path=True)
    format: ReportFormat = option("text", "A table or an object for each episode, then one for all.")
    episodes: str | None = option(
        None,
        "Those to replay, such as `0-19,25`. A bare N is the first N.",
        unset="all",
        pattern=EPISODES_PATTERN,
        metavar="LIST",
    )
    every: int = option(1, "Ask at every N-th frame.", ge=1, metavar="N")
    camera: tuple[str, ...] = option(
        (),
        "Send this camera, under the policy's name for it.",
        unset="all",
        pattern=("[^=]+(=.+)?", "NAME or POLICY_NAME=DATASET_NAME"),
        metavar="[POLICY_NAME=]DATASET_NAME",
    )
    instruction: str | None = option(None, "The task to send.", unset="the recorded one")
    plot: Path | None = option(None, "Draw the chunks over the recorded actions: `.png`, `.svg` or `.pdf`.")
    options: ControlOptions

    def run(self) -> int:
        cameras = _parse_cameras(self.camera)
        require_extra("sim", "`foretell replay`", "pyarrow")
        dataset = LeRobotDataset(Path(self.dataset), self.every, self.episodes)
        plot = None if self.plot is None else ActionPlot(self.plot, dataset.action_names)
        files.protect_inputs(files.model_files(self.model), self.plot)
        if not (cameras := cameras or {name: name for name in dataset.cameras}):
            raise InputError(f"{self.dataset}: the dataset has no camera")
        if len(cameras) > MAX_CAMERAS:
            raise OptionError(
                f"choose at most {MAX_CAMERAS} cameras with --camera, from {list(dataset.cameras)}"
            )
        episodes = self.resources.enter_context(closing(dataset.episodes(cameras.values())))
        policy = self.resources.enter_context(closing(_Lockstep(self.engine, self.options)))
        action_range = dataset.action_range()
        total, scored, status = _Score(dataset, action_range), 0, 0
        for number, moments in episodes:
            score = _Score(dataset, action_range)
            try:
                trace = self._replay(policy, moments, cameras, score)
            except InputError as error:  # The episode counts for nothing in the total.
                status, message = 1, files.report_failure(f"episode {number}", error)
                if self.format == "json":
                    write(json_line({"episode": number, "error": message}))
            else:
                total.merge(score)
                scored += 1
                if plot:
                    plot.traces.append(trace)
                self._print(score, f"episode {number}", episode=number)
        if scored:
            self._print(total, f"in all, {scored} episode{'s' * (scored > 1)}", episode=None, episodes=scored)
            if plot:
                plot.save()
        return status

    def _replay(
        self, policy: "_Lockstep", moments: Iterator[Moment], cameras: Mapping[str, str], score: "_Score"
    ) -> Trace:
        last, chunks = None, dict[int, np.ndarray]()
        for moment in moments:
            observation = Observation(
                {name: moment.images[source] for name, source in cameras.items()},
                moment.instruction if self.instruction is None else self.instruction,
                moment.state.tolist(),
                episode=moment.episode,
                step=moment.step,
            )
            before = moment.actions_since(last)
            score.add(chunk := policy.act(observation), moment.actions, before[-1] if len(before) else None)
            chunks[moment.step] = np.array(chunk.actions[: len(moment.actions)])
            if last is None:
                trace = Trace(moment.episode, moment.actions, chunks)
            last = moment
        return trace

    def _print(self, score: "_Score", title: str, **fields: int | None) -> None:
        write(json_line(fields | score.fields()) if self.format == "json" else score.table(title))


def _parse_cameras(values: tuple[str, ...]) -> dict[str, str]:
    """The dataset's name for each of the policy's cameras."""
    cameras: dict[str, str] = {}
    for text in values:
        name, _, source = text.partition("=")
        if name in cameras:
            raise OptionError(f"--camera is given twice for {name!r}")
        cameras[name] = source or name
    return cameras


class _Lockstep:
    """A control stream with one observation in flight, so that none is replaced."""

    def __init__(self, policy: SupportsControl, options: ControlOptions) -> None:
        self._requests: queue.SimpleQueue[Observation | None] = queue.SimpleQueue()
        self._stream = policy.control(iter(self._requests.get, None), options)
        self._chunks = iter(self._stream)

    def act(self, observation: Observation) -> Chunk:
        self._requests.put(observation)
        if (chunk := next(self._chunks, None)) is None:
            raise UnavailableError("the control stream has ended")
        if not chunk.actions:
            raise InputError(f"at frame {observation.step}: {chunk.error or chunk.status}")
        return chunk

    def close(self) -> None:
        self._requests.put(None)
        self._stream.close()


class _Score:
    """The absolute errors of each dimension, by metric. The baseline repeats the previous recorded action."""

    def __init__(self, dataset: LeRobotDataset, action_range: np.ndarray) -> None:
        self._names, self._grippers = dataset.action_names, set(dataset.grippers)
        self._middle, self._moves = action_range.mean(0), action_range[0] < action_range[1]
        self._counts = np.zeros(len(_METRICS), int)
        self._sums, self._maxima = np.zeros((2, len(_METRICS), len(self._names)))  # [metrics, dimensions]
        self._compared = 0.0  # the sum of the chunks' errors, in the frames that have a baseline
        self._same_side = np.zeros(len(self._names))  # first actions on the recorded side of the middle
        self._stats = Stats()

    def add(self, chunk: Chunk, recorded: np.ndarray, previous: np.ndarray | None) -> None:
        """`recorded` is [steps, dimensions], from the chunk's step on. `previous` is the action before."""
        if (size := len(chunk.actions[0])) != len(self._names):
            raise InputError(f"the policy's actions have {size} values, and the dataset's {len(self._names)}")
        actions, recorded = np.array(chunk.actions[: len(recorded)]), recorded[: len(chunk.actions)]
        differences = [np.abs(guess - recorded) for guess in (actions, previous) if guess is not None]
        for metric, errors in enumerate(rows for whole in differences for rows in (whole[:1], whole)):
            self._counts[metric] += len(errors)
            self._sums[metric] += errors.sum(0)
            self._maxima[metric] = np.maximum(self._maxima[metric], errors.max(0))
        self._compared += 0 if previous is None else float(differences[0].sum())
        self._same_side += (actions[0] > self._middle) == (recorded[0] > self._middle)
        self._grippers.update(chunk.grippers)
        self._stats += chunk.stats

    def merge(self, other: "_Score") -> None:
        self._counts += other._counts
        self._sums += other._sums
        self._maxima = np.maximum(self._maxima, other._maxima)
        self._compared += other._compared
        self._same_side += other._same_side
        self._grippers |= other._grippers
        self._stats += other._stats

    def fields(self) -> dict[str, Any]:
        """The JSON object. There must have been a chunk."""
        frames = int(self._counts[0])
        dimensions: list[dict[str, Any]] = [{"name": name} for name in self._names]
        for metric, count, sums, maxima in zip(_METRICS, self._counts, self._sums, self._maxima, strict=True):
            for dimension, total, largest in zip(dimensions, sums, maxima, strict=True):
                dimension[metric] = {"mean": float(total / count), "max": float(largest)} if count else None
        grippers = [d for d in sorted(self._grippers) if d < len(self._names) and self._moves[d]]
        return {
            "frames": frames,
            "dimensions": dimensions,
            "chunk_ratio": self._chunk_ratio(),
            "gripper_agreement": float(self._same_side[grippers].mean() / frames) if grippers else None,
            "stats": asdict(self._stats),
        }

    def _chunk_ratio(self) -> float | None:
        """The chunks' error over the baseline's, in the same frames and all dimensions."""
        baseline = float(self._sums[_METRICS.index("baseline_chunk")].sum())
        return self._compared / baseline if baseline else None

    def table(self, title: str) -> str:
        fields, stats = self.fields(), self._stats
        parts = [f"{title}: {fields['frames']} frames"]
        if fields["chunk_ratio"] is not None:
            parts.append(f"chunk error {fields['chunk_ratio']:.2f} times the baseline's")
        if fields["gripper_agreement"] is not None:
            parts.append(f"gripper agreement {fields['gripper_agreement']:.1%}")
        parts.append(f"{stats.tokens} tokens in {stats.passes} passes, {stats.seconds:.2f} s")
        if stats.lossy:
            parts.append(f"lossy: {', '.join(stats.lossy)}")
        rows = [["mean / largest error", *(metric.replace("_", " ") for metric in _METRICS)]]
        for name, *errors in map(dict.values, fields["dimensions"]):
            rows.append([name, *(f"{e['mean']:.4g} / {e['max']:.4g}" if e else "-" for e in errors)])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  " + "   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "".join(terminal.plain(line) + "\n" for line in ["; ".join(parts), *lines, ""])
