"""Finding and replacing damaged files in the Hugging Face cache. The hub's client never checks them again."""

import hashlib
import json
import logging
import os
import re
from contextlib import suppress
from pathlib import Path

from huggingface_hub import hf_hub_download
from safetensors import SafetensorError, safe_open

from foretell.api.errors import ModelError

logger = logging.getLogger(__name__)


def cache_folder() -> Path:
    """Foretell's folder in the user's cache, for anything that can be computed again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "foretell")


def first_line(error: BaseException) -> str:
    """The cause in one of the hub's errors, without the advice that follows it."""
    return str(error).strip().partition("\n")[0]


def repair_cached_file(repository: str, snapshot: Path, file: str) -> None:
    """Download `file` again, once, if it is damaged. `snapshot` is the cache's folder for one commit."""
    path = snapshot / file
    with suppress(OSError, RuntimeError):
        if _stamp(path).exists():
            return
    if not (_parses(path) and _matches_checksum(path)):
        damaged = f"the cached {file} of {repository} is damaged"
        try:
            hf_hub_download(repository, file, revision=snapshot.name, force_download=True)
        except Exception as error:  # the hub's errors share no base class with those of its HTTP client
            reason = first_line(error.__cause__ or error)
            raise ModelError(f"{damaged}, and the hub did not supply it again: {reason}") from error
        # A new download is not held to the checksum, since a mirror may name its files in another way.
        if not _parses(path):
            raise ModelError(f"{damaged}, and so is the copy that was downloaded in its place: {path}")
        logger.warning("The cached %s of %s was damaged, so it was downloaded again", file, repository)
    with suppress(OSError, RuntimeError):  # with no home folder to write to, each start checks the file
        stamp = _stamp(path)
        stamp.parent.mkdir(parents=True, exist_ok=True)
        stamp.touch()


def _stamp(path: Path) -> Path:
    """An empty file that records a passed check, so that weights are hashed again only if they change."""
    stat = path.stat()
    state = repr((path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)).encode()
    return cache_folder() / "verified" / hashlib.sha256(state).hexdigest()[:32]


def _parses(path: Path) -> bool:
    try:
        if path.suffix == ".json":
            json.loads(path.read_bytes())
        elif path.suffix == ".safetensors":
            safe_open(path, framework="numpy")  # which compares the header with the file's length
    except (OSError, ValueError, SafetensorError):
        return False
    return path.is_file()


def _matches_checksum(path: Path) -> bool:
    """A snapshot's file links to a blob named after its SHA-256 or, for a small file, its hash in git."""
    checksum = path.readlink().name if path.is_symlink() else ""
    if not re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", checksum):
        return True  # a cache without links, as on Windows, keeps no checksums
    git_header = b"blob %d\0" % path.stat().st_size
    digest = hashlib.sha1(git_header, usedforsecurity=False) if len(checksum) == 40 else hashlib.sha256()
    with path.open("rb") as content:
        return hashlib.file_digest(content, lambda: digest).hexdigest() == checksum
