"""What int8, the tile budget and `keep_visual` do to the answers."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from statistics import median

import torch

from benchmarks import intervals
from benchmarks.vlm.corpus import PROMPTS, Photo, spread
from benchmarks.vlm.runs import ask, clear_caches
from foretell import DescribeOptions, Describer
from foretell.decoding.draft import Draft
from foretell.decoding.jobs import Job
from foretell.decoding.loop import verify
from foretell.vlm.family import Turn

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
    model, image = answerer.model, next(answerer.encoder_cache.load(photo.path, 1, None))

    def job() -> Job[torch.Tensor]:
        yield from image.encode()
        prompt = model.tokenize([Turn("user", [image.embeddings(1), _PROMPT])])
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


def curve(describer: Describer, photos: Sequence[Photo], options: DescribeOptions, tiles: int) -> None:
    settings = [replace(options, tiles=tiles, keep_visual=share, draft="none") for share in (1, 0.5, 0.25)]
    settings.append(replace(settings[0], tiles=1))
    texts = _texts(describer, [(photo, setting) for photo in photos for setting in settings])
    recalls = [_recall(photos, texts[number :: len(settings)]) for number in range(len(settings))]
    firsts: list[list[float]] = [[] for _ in settings]
    for photo in spread(photos, 5):
        for setting, times in zip(settings, firsts, strict=True):
            clear_caches(describer)
            times.append(ask(describer, photo.path, _PROMPT, replace(setting, max_tokens=1)).first_seconds)
    for setting, recall, times in zip(settings, recalls, firsts, strict=True):
        print(
            f"tiles {setting.tiles}, keep {setting.keep_visual}: first token {median(times):.2f} s, "
            f"recall {intervals.ratio(recall, 100)}%, change {intervals.difference(recall, recalls[0])}"
        )
    stock = ask(describer, photos[0].path, _PROMPT, replace(options, tiles=17, max_tokens=1))
    print(f"tiles 17, one picture: first token {stock.first_seconds:.2f} s")
