"""Answers about a fixed camera's frames."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL.Image import Image, Resampling

from benchmarks.vlm.runs import Run, acceptance, ask, speed
from foretell import Answer, DescribeOptions, Describer, Frame, Question
from foretell.media.video import read_frames

_CHANGED = 0.2  # of the range from black to white, in some cell of a 32 by 32 grid
_PROMPTS = {"a description": "Describe this image.", "one sentence": "Describe this image in one sentence."}


def changed_frames(path: Path) -> list[Image]:
    """Frames at least a second apart, each clearly unlike the last one taken."""
    taken, last, when = [], None, 0.0
    for frame in read_frames(path, 1.0):
        cells = np.array(frame.picture.resize((32, 32), Resampling.BOX), dtype=int)
        if last is None or (frame.seconds - when >= 1 and np.abs(cells - last).max() > 255 * _CHANGED):
            taken.append(frame.picture)
            last, when = cells, frame.seconds
    return taken


def _watch(
    describer: Describer, frames: Sequence[Image], prompt: str, options: DescribeOptions
) -> list[Answer]:
    with describer.watch([Question(prompt, repeat=True), *map(Frame, frames)], options, live=False) as events:
        return [event for event in events if isinstance(event, Answer)]


def drafting(describer: Describer, paths: Sequence[Path], options: DescribeOptions) -> None:
    """Each video's first frame has no earlier answer, and is left out."""
    videos = [changed_frames(path) for path in paths]
    for title, prompt in _PROMPTS.items():
        watched, alone, plain = list[Run](), list[Run](), list[Run]()
        fresh = list[Run]()
        for frames in videos:
            answers = _watch(describer, frames, prompt, options)
            for frame, before, answer in zip(frames[1:], answers, answers[1:], strict=False):
                stats = answer.stats
                watched.append(Run(answer.text, stats.tokens, stats.passes, stats.decode_seconds, 0))
                alone.append(ask(describer, [frame], prompt, options))
                plain.append(ask(describer, [frame], prompt, replace(options, draft="none")))
                fresh += watched[-1:] if answer.text != before.text else []
        print(f"Video, {title}: {len(watched)} changed frames")
        print(f"  in a stream: {acceptance(watched)} tokens a pass, {speed(watched, plain)}")
        print(f"  the {len(fresh)} whose answer differs from the last: {acceptance(fresh)} tokens a pass")
        print(f"  each alone:  {acceptance(alone)} tokens a pass, {speed(alone, plain)}")


def reuse(describer: Describer, paths: Sequence[Path], options: DescribeOptions) -> None:
    """What `min_change` skips, and how often a skipped frame would have had another caption."""
    prompt, frames, reused, differ = _PROMPTS["one sentence"], 0, 0, 0
    for path in paths:
        pictures = [frame.picture for frame in read_frames(path, 1.0)]
        for picture, answer in zip(pictures, _watch(describer, pictures, prompt, options), strict=True):
            frames += 1
            if "frame_reuse" in answer.stats.lossy:
                reused += 1
                differ += ask(describer, [picture], prompt, options).text != answer.text
    print(
        f"Of {frames} frames a second apart, {reused} counted as unchanged; {differ} of those read otherwise"
    )
