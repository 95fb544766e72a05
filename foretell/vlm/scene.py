"""Telling whether a camera's frame shows anything new."""

from typing import NamedTuple

from PIL.Image import Image

from foretell.api.vision import Picture
from foretell.media.picture import Thumbnail, encode_picture, load_picture
from foretell.vlm.looks import Look, Looks


class _Reference(NamedTuple):
    look: Look
    thumbnail: Thumbnail


class Scene:
    """Frames are compared with the last one that counted as new, so that a slow change adds up."""

    def __init__(self, looks: Looks, budget: int, min_change: float, cache_salt: str) -> None:
        self._looks, self._budget, self._min_change = looks, budget, min_change
        self._cache_salt = cache_salt
        self._last: _Reference | None = None

    def see(self, source: Picture) -> tuple[Look, bool]:
        """The frame's look, and whether it is really that of an earlier frame which differs a little."""
        content, last = encode_picture(source), self._last
        key = self._looks.key(content, self._budget, self._cache_salt)
        if last is not None and last.look.key == key:
            return last.look, False
        with self._looks.decoding:
            return self._compare(key, load_picture(content))

    def _compare(self, key: bytes, picture: Image) -> tuple[Look, bool]:
        last, thumbnail = self._last, Thumbnail(picture)
        if last is not None and self._min_change and thumbnail.resembles(last.thumbnail, self._min_change):
            return last.look, True
        look = self._looks.find(key) or self._looks.add(key, picture, self._budget)
        self._last = _Reference(look, thumbnail)
        return look, False
