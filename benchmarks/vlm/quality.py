"""What the tile budget and `keep_visual` do to the answers."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from time import process_time

from benchmarks import intervals
from benchmarks.vlm.corpus import PROMPTS, Photo
from benchmarks.vlm.runs import ask, clear_caches
from foretell import DescribeOptions, Describer

_PROMPT = PROMPTS["description"]
_TOGETHER = 20  # answers that share passes, where nothing is timed


def _texts(describer: Describer, work: Sequence[tuple[Photo, DescribeOptions]]) -> list[str]:
    with ThreadPoolExecutor(_TOGETHER) as pool:
        return list(pool.map(lambda job: ask(describer, job[0].path, _PROMPT, job[1]).text, work))


def _recall(photos: Sequence[Photo], texts: Sequence[str]) -> intervals.Counts:
    return [photo.recall(text) for photo, text in zip(photos, texts, strict=True)]


def default_tiles(describer: Describer, photos: Sequence[Photo], options: DescribeOptions) -> None:
    """The default choice of tiles against one tile, which is the cheapest that the stock processor makes."""
    settings = {"1 tile": replace(options, tiles=1), "default": replace(options, tiles=None)}
    _compare(describer, photos, settings)


def curve(describer: Describer, photos: Sequence[Photo], options: DescribeOptions, tiles: int) -> None:
    whole = replace(options, tiles=tiles, merge_blank=False)
    thinned = replace(whole, merge_blank=True, keep_visual=0.4)
    settings = {f"{tiles} tiles, nothing merged": whole, "keep_visual 0.4": thinned}
    _compare(describer, photos, settings)


def _compare(describer: Describer, photos: Sequence[Photo], settings: Mapping[str, DescribeOptions]) -> None:
    """Each setting against the first. A quarter of the photographs are timed, from empty caches."""
    firsts: dict[str, list[float]] = {name: [] for name in settings}
    recalls = {
        name: _recall(
            photos, _texts(describer, [(photo, replace(setting, draft="none")) for photo in photos])
        )
        for name, setting in settings.items()
    }
    for photo in photos[::4]:
        for name, setting in settings.items():
            clear_caches(describer)
            firsts[name].append(
                ask(
                    describer, photo.path, _PROMPT, replace(setting, max_tokens=1), process_time
                ).first_seconds
            )
    baseline, *others = settings
    print(f"{len(photos)} photographs, {baseline}: recall {intervals.ratio(recalls[baseline], 100)}%")
    for name in others:
        sooner = intervals.ratio(list(zip(firsts[baseline], firsts[name], strict=True)))
        print(
            f"  {name}: recall {intervals.ratio(recalls[name], 100)}%, "
            f"change {intervals.difference(recalls[name], recalls[baseline])}; first token {sooner}x sooner"
        )
