"""What int8, the tile budget and `keep_visual` do to the answers."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from time import process_time

import torch

from benchmarks import intervals
from benchmarks.vlm.corpus import PROMPTS, Photo, spread
from benchmarks.vlm.runs import ask, clear_caches
from foretell import DescribeOptions, Describer
from foretell.decoding.draft import Draft
from foretell.decoding.jobs import Job
from foretell.decoding.loop import verify
from foretell.vlm.family import Turn
from foretell.vlm.images import TileOptions

_PROMPT = PROMPTS["description"]
_TOGETHER = 20  # answers that share passes, where nothing is timed


def _texts(describer: Describer, work: Sequence[tuple[Photo, DescribeOptions]]) -> list[str]:
    with ThreadPoolExecutor(_TOGETHER) as pool:
        return list(pool.map(lambda job: ask(describer, job[0].path, _PROMPT, job[1]).text, work))


def _recall(photos: Sequence[Photo], texts: Sequence[str]) -> intervals.Counts:
    return [photo.recall(text) for photo, text in zip(photos, texts, strict=True)]


def _top_tokens(describer: Describer, photo: Photo, text: str) -> torch.Tensor:
    """The model's top token at each position of `text`, with teacher forcing."""
    answerer = describer._answerer
    model, image = answerer.model, answerer.encoder_cache.load(photo.path.read_bytes(), TileOptions(1))

    def job() -> Job[torch.Tensor]:
        yield from image.encode()
        prompt = model.tokenize([Turn("user", [image.embeddings(), _PROMPT])])
        tokens = prompt.tokens + model.tokenizer.encode(f" {text}", add_special_tokens=False).ids[:-1]
        state = model.decoder.reserve(len(tokens))
        state.embeddings.update(prompt.embeddings)
        hidden = verify(model.decoder, [(state, tokens, Draft())])[2].hidden
        model.decoder.release(state)
        return model.decoder.logits(hidden[len(prompt.tokens) - 1 :]).argmax(1)

    return describer._engine.submit(job()).result()


def precision(int8: Describer, fp32: Describer, photos: Sequence[Photo], options: DescribeOptions) -> None:
    work = [(photo, replace(options, draft="none")) for photo in photos]
    exact, quantised = _texts(fp32, work), _texts(int8, work)
    recalls = _recall(photos, quantised), _recall(photos, exact)
    print(
        f"Object recall: int8 {intervals.ratio(recalls[0], 100)}%, fp32 {intervals.ratio(recalls[1], 100)}%"
    )
    print(f"  difference: {intervals.difference(*recalls)} points")
    agreed = [
        _top_tokens(int8, photo, text) == _top_tokens(fp32, photo, text)
        for photo, text in list(zip(photos, exact, strict=True))[::2]
    ]
    share = intervals.ratio([(int(row.sum()), len(row)) for row in agreed], 100)
    print(f"  the same top token at {share}% of {sum(map(len, agreed))} positions of {len(agreed)} answers")
    few = spread(photos, 6)
    same = sum(ask(fp32, photo.path, _PROMPT, options).text == exact[photos.index(photo)] for photo in few)
    print(f"  in fp32, drafted and plain text are the same in {same} of {len(few)}")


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
