"""Answers about a fixed camera's frames."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL.Image import Image, Resampling, fromarray

from benchmarks.vlm.runs import Run, acceptance, ask, speed
from foretell import Answer, DescribeOptions, Describer, Frame, Question
from foretell.media.video import read_frames
from foretell.vlm.frames import tile_change
from foretell.vlm.tiling import cut_tiles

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


def lamps(path: Path) -> None:
    """The smallest lamp, and the least sensor noise, that the default `min_change` takes for a change."""
    scene, rng = next(iter(read_frames(path, 1.0))).picture, np.random.default_rng(0)

    def differ(*frames: np.ndarray) -> bool:
        tiles = (
            cut_tiles(fromarray(frame.round().clip(0, 255).astype(np.uint8)), None, 512)[0]
            for frame in frames
        )
        return tile_change(*tiles) > DescribeOptions.min_change

    for width, height in ((640, 480), (1920, 1080), (3840, 2160)):
        dark = np.asarray(scene.resize((width, height)), np.float32) * 0.6

        def lit(side: int, dark: np.ndarray = dark) -> np.ndarray:
            frame = dark.copy()
            frame[301 : 301 + side, 299 : 299 + side, 0] += 100
            return frame

        lamp = next(side for side in range(1, 64) if differ(dark, lit(side)))
        noise = rng.standard_normal((2, *dark.shape), np.float32)
        sigma = next(sigma for sigma in range(1, 64) if differ(*(dark + sigma * noise)))
        print(
            f"{width} by {height}, on one tile: a lamp that adds 100 levels of red is seen from {lamp} "
            f"pixels across; noise from a deviation of {sigma} levels"
        )
