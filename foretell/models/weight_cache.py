"""Packed int8 layers on disk. A later start maps them instead of quantising, and replicas share their pages.

Each layer is one file, which is written whole and never changed: the packed bytes and their checksum. Its
name is `<checkpoint>-<revision>-<layer>`: three hashes that cover all from which the bytes were computed.
"""

import hashlib
import inspect
import logging
import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from foretell.api.errors import OptionError
from foretell.kernels import Backend, Linear, LinearWeights, Norm
from foretell.kernels.native.backend import NativeBackend
from foretell.kernels.native.linear import pack_linear
from foretell.kernels.native.rounding import quantize_blocks
from foretell.kernels.torch.linear import quantize_weight
from foretell.media.output import write_atomically
from foretell.models.checkpoint import Checkpoint
from foretell.models.hub_cache import cache_folder
from foretell.models.rope import interleave
from foretell.models.smoothquant import smooth_mlp

logger = logging.getLogger(__name__)

MIN_CHECKPOINT_BYTES = 64 << 20  # a smaller one is packed in a moment
MAX_CACHE_BYTES = 8 << 30
MAX_UNUSED_SECONDS = 30 * 24 * 3600
MIN_FREE_BYTES = 1 << 30  # the cache never takes the last of a disk

_PACKING_CODE = (pack_linear, quantize_weight, quantize_blocks, smooth_mlp, interleave)


def cached_linear(
    checkpoint: Checkpoint, backend: Backend, key: object, read: Callable[[], LinearWeights]
) -> Linear:
    """`backend.linear(*read())`, where `read` is called only if the cache lacks the layer.

    `key` names the layer, and holds whatever `read` uses besides the checkpoint's tensors and config.json.
    It is made of tuples, tensors, norms and plain values. A change to `read`'s module outdates the layer.
    """
    if not isinstance(backend, NativeBackend):
        return backend.linear(*read())
    if checkpoint not in _caches:
        _caches[checkpoint] = _CheckpointCache.open(checkpoint)
    if (files := _caches[checkpoint]) is None:
        return backend.linear(*read())
    code = [
        _source_hash(inspect.getfile(f.func if isinstance(f, partial) else f)) for f in (read, *_PACKING_CODE)
    ]
    name = _hash(key, checkpoint.config, backend.name, code)
    return backend.packed_linear(files.get(name, lambda: backend.pack_linear(read())))


class _CheckpointCache:
    """The cached layers of one revision of one checkpoint."""

    def __init__(self, folder: Path, checkpoint: str, revision: str) -> None:
        self._folder, self._checkpoint, self._prefix = folder, checkpoint, f"{checkpoint}-{revision}-"
        self._pruned = self._failed = False

    @classmethod
    def open(cls, checkpoint: Checkpoint) -> "_CheckpointCache | None":
        try:
            stats = {path: path.stat() for path in checkpoint.weight_files()}
            folder = cache_folder() / "weights"
        except (OSError, RuntimeError):  # a missing shard is reported when it is read; or there is no home
            return None
        if sum(stat.st_size for stat in stats.values()) < MIN_CHECKPOINT_BYTES:
            return None
        # The hub's files link to blobs that are named after their content, and have been checked against it.
        revision = [
            (path.parent.name, path.readlink().name)
            if checkpoint.from_hub and path.is_symlink()
            else (path.name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino)
            for path, stat in stats.items()
        ]
        source = checkpoint.name if checkpoint.from_hub else str(min(stats).parent.resolve())
        return cls(folder, _hash(source), _hash(revision))

    def get(self, name: str, pack: Callable[[], Tensor]) -> Tensor:
        path = self._folder / (self._prefix + name)
        if (mapped := _map(path)) is not None:
            return mapped
        packed = pack()
        if (mapped := _map(path)) is None:  # unless a replica that is starting too has just written it
            self._write(path, packed)
            mapped = _map(path)
        return packed if mapped is None else mapped

    def _write(self, path: Path, packed: Tensor) -> None:
        if self._failed:
            return
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            if not self._pruned:
                self._pruned = True
                self._prune()
            if shutil.disk_usage(self._folder).free < MIN_FREE_BYTES + len(packed):
                raise OSError(f"the disk of {self._folder} is nearly full")
            write_atomically(path, b"".join((packed.numpy().data, _checksum(packed))))
        except (OSError, OptionError) as reason:
            self._failed = True
            logger.warning("The int8 weights cannot be cached, so each start packs them again: %s", reason)

    def _prune(self) -> None:
        """Delete this checkpoint's other revisions, and the least recently used files beyond the limits.

        A process that has mapped a deleted file keeps its content.
        """
        stats = {}
        for path in self._folder.iterdir():
            with suppress(FileNotFoundError):  # another replica is pruning too
                stats[path] = path.stat()
        kept, oldest = 0, time.time() - MAX_UNUSED_SECONDS
        for path, stat in sorted(stats.items(), key=lambda item: -item[1].st_mtime):
            outdated = path.name.startswith(self._checkpoint) and not path.name.startswith(self._prefix)
            kept += 0 if outdated else stat.st_size
            if outdated or kept > MAX_CACHE_BYTES or stat.st_mtime < oldest:
                path.unlink(missing_ok=True)


_caches: WeakKeyDictionary[Checkpoint, _CheckpointCache | None] = WeakKeyDictionary()


def _map(path: Path) -> Tensor | None:
    """The packed bytes in a file, or None if it is missing or damaged."""
    try:
        content = torch.from_file(str(path), shared=False, size=path.stat().st_size, dtype=torch.uint8)
    except (OSError, RuntimeError):
        return None
    packed, checksum = content[:-8], content[-8:].numpy().tobytes()
    if not len(packed) or len(packed) % 8 or _checksum(packed) != checksum:
        return None
    with suppress(OSError):  # a read-only cache is still of use
        os.utime(path)
    return packed


def _checksum(packed: Tensor) -> bytes:
    """A sum, which runs at the speed of memory. With the length in it, a file of zeros fails."""
    return ((int(packed.numpy().view("u8").sum()) + len(packed)) % 2**64).to_bytes(8, "little")


def _hash(*values: object) -> str:
    def plain(value: object) -> object:
        if isinstance(value, Tensor):  # whose repr leaves values out
            return str(value.dtype), hashlib.sha256(
                value.contiguous().flatten().view(torch.uint8).numpy().data
            ).hexdigest()
        if isinstance(value, Norm):
            return plain((value.weight, value.bias, value.eps))
        return [*map(plain, value)] if isinstance(value, tuple) else value

    return hashlib.sha256(repr(plain(values)).encode()).hexdigest()[:20]


@cache
def _source_hash(file: str) -> str:
    return _hash(Path(file).read_bytes())
