"""Which of a dataset's features are its cameras, its state and its action."""

from typing import Any, NamedTuple

from foretell.api.control import MAX_VALUES
from foretell.api.errors import InputError
from foretell.media.lerobot.files import field
from foretell.media.reader import naming

# The second names are those of datasets converted for openpi.
_ACTIONS, _STATES = ("action", "actions"), ("observation.state", "state")


class Camera(NamedTuple):
    key: str
    video: bool
    """Otherwise its pictures are in the Parquet files."""


class Vector(NamedTuple):
    key: str
    size: int


class Features(NamedTuple):
    cameras: dict[str, Camera]
    state: Vector | None
    action: Vector
    action_names: tuple[str, ...]


def read_features(features: dict[str, Any]) -> Features:
    action = _vector(features, _ACTIONS)
    if action is None:
        raise InputError("the feature 'action' is missing")
    cameras: dict[str, Camera] = {}
    for key, feature in features.items():
        with naming(f"feature {key!r}"):
            kind = field(feature, "dtype", str)
            if kind in ("image", "video") and not _is_depth(feature):
                name = key.removeprefix("observation.images.").removeprefix("observation.")
                if name in cameras:
                    raise InputError(f"it and {cameras[name].key!r} are both the camera {name!r}")
                cameras[name] = Camera(key, kind == "video")
    with naming(f"feature {action.key!r}"):
        names = _names(features[action.key].get("names"), action.size)
    return Features(cameras, _vector(features, _STATES), action, names)


def _is_depth(feature: dict[str, Any]) -> bool:
    notes = [note for key in ("info", "video_info") if isinstance(note := feature.get(key), dict)]
    return any(note.get("video.is_depth_map") or note.get("is_depth_map") for note in notes)


def _vector(features: dict[str, Any], keys: tuple[str, ...]) -> Vector | None:
    key = next((key for key in keys if key in features), None)
    if key is None:
        return None
    with naming(f"feature {key!r}"):
        match shape := field(features[key], "shape", list):
            case [int(size)] if 1 <= size <= MAX_VALUES:
                return Vector(key, size)
        raise InputError(f"its shape must be one size from 1 to {MAX_VALUES}, not {shape!r:.80}")


def _names(given: object, size: int) -> tuple[str, ...]:
    names = _flatten(given)
    if len(names) == size:
        return tuple(names)
    if len(names) > 1:
        raise InputError(f"it has {size} values and {len(names)} names")
    return tuple(f"action_{index}" for index in range(size))  # One name is that of the whole axis.


def _flatten(names: object) -> list[str]:
    match names:
        case None:
            return []
        case str():
            return [names]
        case list():
            return [name for part in names for name in _flatten(part)]
        case dict() if all(isinstance(place, int) for place in names.values()):
            return sorted(names, key=names.__getitem__)
        case dict() if len(names) == 1:  # {"motors": [...]}
            return _flatten(list(names.values()))
        case dict():
            return [f"{group}.{name}" for group, part in names.items() for name in _flatten(part)]
    raise InputError(f"its names must be text, not {names!r:.80}")
