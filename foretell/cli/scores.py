"""How far a policy's actions are from recorded ones, for `foretell replay`."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from foretell.api.control import Chunk
from foretell.api.errors import InputError
from foretell.api.events import Stats
from foretell.cli.terminal import plain
from foretell.media.lerobot import LeRobotDataset

_KINDS = ("first", "chunk", "baseline_first", "baseline_chunk")


class _Errors:
    """Of each dimension."""

    def __init__(self, size: int) -> None:
        self.count, self.total, self.largest = 0, np.zeros(size), np.zeros(size)

    def add(self, errors: np.ndarray) -> None:
        """[actions, size]"""
        self.count += len(errors)
        self.total += errors.sum(0)
        self.largest = np.maximum(self.largest, errors.max(0))

    def merge(self, other: "_Errors") -> None:
        self.count += other.count
        self.total += other.total
        self.largest = np.maximum(self.largest, other.largest)

    def fields(self, dimension: int) -> dict[str, float] | None:
        if not self.count:
            return None
        return {"mean": float(self.total[dimension] / self.count), "max": float(self.largest[dimension])}


class Score:
    def __init__(self, dataset: LeRobotDataset, action_range: np.ndarray) -> None:
        self._names, self._grippers = dataset.action_names, set(dataset.grippers)
        self._middle, self._moves = action_range.mean(0), action_range[0] < action_range[1]
        self._errors = {kind: _Errors(len(self._names)) for kind in _KINDS}
        self._agreed = np.zeros(len(self._names))
        self._stats = Stats()

    def add(self, chunk: Chunk, recorded: np.ndarray, before: np.ndarray | None) -> None:
        """`recorded` is from the chunk's step on. `before` is the step before's action, if any."""
        if (size := len(chunk.actions[0])) != len(self._names):
            raise InputError(f"the policy's actions have {size} values, and the dataset's {len(self._names)}")
        actions, recorded = np.array(chunk.actions[: len(recorded)]), recorded[: len(chunk.actions)]
        for prefix, guess in (("", actions), ("baseline_", before)):
            if guess is not None:
                errors = np.abs(guess - recorded)
                self._errors[f"{prefix}first"].add(errors[:1])
                self._errors[f"{prefix}chunk"].add(errors)
        self._agreed += (actions[0] > self._middle) == (recorded[0] > self._middle)
        self._grippers.update(chunk.grippers)
        self._stats += chunk.stats

    def merge(self, other: "Score") -> None:
        for kind, errors in self._errors.items():
            errors.merge(other._errors[kind])
        self._agreed += other._agreed
        self._grippers |= other._grippers
        self._stats += other._stats

    def fields(self) -> dict[str, Any]:
        """There must have been a chunk."""
        frames = self._errors["first"].count
        dimensions = [
            {"name": name} | {kind: errors.fields(d) for kind, errors in self._errors.items()}
            for d, name in enumerate(self._names)
        ]
        grippers = [d for d in sorted(self._grippers) if d < len(self._names) and self._moves[d]]
        return {
            "frames": frames,
            "dimensions": dimensions,
            "gripper_agreement": float(self._agreed[grippers].mean() / frames) if grippers else None,
            "stats": asdict(self._stats),
        }

    def table(self, title: str) -> str:
        fields, stats = self.fields(), self._stats
        parts = [f"{title}: {fields['frames']} frames"]
        if fields["gripper_agreement"] is not None:
            parts.append(f"gripper agreement {fields['gripper_agreement']:.1%}")
        parts.append(f"{stats.tokens} tokens in {stats.passes} passes, {stats.seconds:.2f} s")
        if stats.lossy:
            parts.append(f"lossy: {', '.join(stats.lossy)}")
        rows = [["mean / largest error", *(kind.replace("_", " ") for kind in _KINDS)]]
        for dimension in fields["dimensions"]:
            cells = [dimension[kind] for kind in _KINDS]
            rows.append(
                [dimension["name"], *(f"{c['mean']:.4g} / {c['max']:.4g}" if c else "-" for c in cells)]
            )
        return "".join(plain(line) + "\n" for line in ["; ".join(parts), *_aligned(rows), ""])


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
