"""Finding the inputs in folders, and giving each input's results a name of their own."""

import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from foretell.api.errors import InputError
from foretell.cli import terminal
from foretell.cli.files import STDIO, can_reopen, is_folder


def _suffixes(text: str) -> frozenset[str]:
    return frozenset(f".{word}" for word in text.split())


AUDIO = _suffixes(
    "aac ac3 aif aiff al amr au caf flac g722 g729 gsm m4a m4b mka mp2 mp3 oga ogg opus sln ul wav wma"
)
VIDEO = _suffixes("3gp avi flv m2ts m4v mkv mov mp4 mpeg mpg mxf ogv webm wmv")
PICTURES = _suffixes("avif bmp gif heic heif hif jpeg jpg png tif tiff webp")
RAW_AUDIO = _suffixes("al alaw f32le mulaw pcm raw s16le sln ul ulaw")
MEDIA = AUDIO | VIDEO | PICTURES | RAW_AUDIO
_TEXT = _suffixes("csv json jsonl md partial srt tsv txt vtt")

Probe = Callable[[str], object]
"""Raises `InputError` for a file that cannot be used."""


@dataclass(frozen=True)
class Input:
    name: str
    """As it was given, or the path to it from the folder that was."""
    place: Path
    """Where its results belong in an output folder, before their suffix replaces its own."""
    error: str | None = None
    """Why a folder gave no inputs."""
    stream: bool = False
    """Whether it can be read only once, as a pipe or the microphone."""


def find_inputs(
    names: Sequence[str], what: str, suffixes: Collection[str], probe: Probe | None
) -> Iterator[Input]:
    """Each name or, for a folder, the files at any depth that hold `what`, in order and without hidden ones.

    A file with one of the `suffixes` always counts, so that a damaged one is reported. One whose suffix says
    nothing counts if it passes the `probe`.
    """

    def wanted(path: Path) -> bool:
        if (suffix := path.suffix.lower()) in MEDIA or suffix in _TEXT or probe is None:
            return suffix in suffixes
        try:
            probe(str(path))
        except InputError:
            return False
        return True

    several = sum(map(is_folder, names)) > 1
    for name in names:
        if not is_folder(name):
            yield Input(
                name,
                Path("stdin" if name == STDIO else Path(name).name or "input"),
                stream=not can_reopen(name),
            )
            continue
        folder, found, others = Path(name), 0, 0
        parent = Path(folder.resolve().name if several else "")
        for path, error in _walk(folder, ()):
            if error or wanted(path):
                found += 1
                yield Input(
                    f"./{path}" if str(path) == STDIO else str(path), parent / path.relative_to(folder), error
                )
            else:
                others += path.suffix.lower() not in _TEXT
        if not found:
            yield Input(name, parent, f"{name}: the folder holds no {what}")
        elif others:
            terminal.say(terminal.plain(f"{name}: files left out, as they are not {what}: {others}"))


def _walk(folder: Path, above: tuple[Path, ...]) -> Iterator[tuple[Path, str | None]]:
    """Files, and folders that cannot be read, with the error. Links are followed, but not round a loop."""
    if (real := folder.resolve()) in above:
        return
    try:
        paths = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError as error:
        yield folder, f"cannot open {folder}: {error.strerror}"
        return
    for path in paths:
        if is_folder(path):
            yield from _walk(path, (*above, real))
        elif os.path.isfile(path) or not os.path.exists(path):  # noqa: PTH110, PTH113 (these never raise)
            yield path, None


def result_stems(inputs: Sequence[Input]) -> list[Path]:
    """Each input's place without its suffix. Those that would collide keep their folders or their suffix."""
    rivals = defaultdict[Path, list[Path]](list)
    paths = [Path(os.path.abspath(each.name)) for each in inputs]  # noqa: PTH100 (links keep their names)
    for each, path in zip(inputs, paths, strict=True):
        rivals[each.place].append(path.parent)
    common = {place: os.path.commonpath(folders) for place, folders in rivals.items() if len(folders) > 1}
    places = [
        path.relative_to(common[each.place]) if each.place in common else each.place
        for each, path in zip(inputs, paths, strict=True)
    ]
    taken = Counter(key for place in places for key in {_key(place), _key(place.with_suffix(""))})
    return [place if taken[_key(place.with_suffix(""))] > 1 else place.with_suffix("") for place in places]


def _key(path: Path) -> str:
    """Some file systems do not tell names apart by their case or their Unicode form."""
    return unicodedata.normalize("NFC", str(path)).casefold()
