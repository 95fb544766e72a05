"""Decodes a conversation's pictures, and shares a budget of tiles among them."""

import os
from collections.abc import Sequence

from foretell.api.errors import InputError
from foretell.api.vision import DescribeOptions, Message, Picture
from foretell.media.picture import encode_picture, find_pages
from foretell.media.reader import error_prefix
from foretell.vlm.answerer import Answerer
from foretell.vlm.family import Family
from foretell.vlm.images import ImageInput, Page, TileOptions, content_key

MAX_TILES = 128  # in one conversation
PICTURE_TILES, FRAME_TILES = 13, 7
"""With `tiles` unset, the most for a picture and for a video's frame."""
CONVERSATION_TILES = 36
"""With `tiles` unset, the most that a conversation gets beyond one for each picture."""

_LABEL_TOKENS = 8  # the most around a tile
_TOO_MANY = f"the pictures make over {MAX_TILES} tiles; use fewer pictures, pages or tiles"


def tile_options(options: DescribeOptions, family: Family, default_tiles: int) -> TileOptions:
    max_tiles = min(options.tiles or default_tiles, family.max_tiles)
    return TileOptions(max_tiles, options.tiles is None, options.merge_blank, options.keep_visual)


def load_turns(
    answerer: Answerer, messages: Sequence[Message], options: DescribeOptions, cache_salt: str
) -> list[tuple[str, list[str | ImageInput]]]:
    """Each message's role and parts, with an `ImageInput` for each picture or page.

    The newest message has first call on the budget, since it is the likeliest to be asked about. A message's
    pictures have equal shares, and what one leaves goes to those after it.
    """
    family, read = answerer.model.family, _read_pages(messages)
    pictures = sum(isinstance(part, Page) for parts in read for part in parts)
    spare = min(CONVERSATION_TILES, _room(answerer, read, options) - pictures) if pictures else 0
    turns, extra = list[tuple[str, list[str | ImageInput]]](), 0
    for message, parts in zip(reversed(messages), reversed(read), strict=True):
        loaded, waiting = list[str | ImageInput](), sum(isinstance(part, Page) for part in parts)
        for part in parts:
            if isinstance(part, str):
                loaded.append(part)
                continue
            share = 1 + max(spare - extra, 0) // waiting
            tiling = tile_options(options, family, min(share, PICTURE_TILES))
            image = answerer.encoder_cache.load(part, tiling, cache_salt)
            loaded.append(image)
            extra, waiting = extra + len(image.tiles) - 1, waiting - 1
            if pictures + extra > MAX_TILES:
                raise InputError(_TOO_MANY)
        turns.append((message.role, loaded))
    return turns[::-1]


def _read_pages(messages: Sequence[Message]) -> list[list[str | Page]]:
    """Each message's parts, with a picture's file in the place of each of its pages. Nothing is decoded."""
    count = sum(not isinstance(part, str) for message in messages for part in message.parts)
    pictures = pages = 0

    def read(part: str | Picture) -> Sequence[str | Page]:
        nonlocal pictures, pages
        if isinstance(part, str):
            return [part]
        pictures += 1
        name = f"picture {pictures}" if count > 1 else None
        with error_prefix(None if isinstance(part, os.PathLike) else name):  # A path's errors have its name.
            content = encode_picture(part)
        name = os.fspath(part) if isinstance(part, os.PathLike) else name
        numbers = find_pages(content, name)
        if (pages := pages + len(numbers)) > MAX_TILES:
            raise InputError(_TOO_MANY)
        key = content_key(content)
        return [Page(content, key, number, name) for number in numbers]

    return [[page for part in message.parts for page in read(part)] for message in messages]


def _room(answerer: Answerer, messages: Sequence[Sequence[str | Page]], options: DescribeOptions) -> int:
    """How many tiles fit in the context beside the text and an answer."""
    context, model = answerer.context, answerer.model
    text = "".join(part for parts in messages for part in parts if isinstance(part, str))
    # Text past this length is unlikely to leave room, and would be slow to tokenize.
    tokens = len(model.tokenizer.encode(text[: 8 * context]).ids) + _LABEL_TOKENS * len(messages)
    reserved = min(options.token_limit, context // 4) + context // 8  # for the answer, and a schema's wording
    return (context - tokens - reserved) // (model.family.tokens_per_tile + _LABEL_TOKENS)
