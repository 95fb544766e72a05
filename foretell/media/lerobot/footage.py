"""One camera's videos, read forwards."""

from collections.abc import Generator
from pathlib import Path

from PIL.Image import Image

from foretell.api.errors import InputError
from foretell.media.lerobot.files import check_file
from foretell.media.lerobot.layout import Clip
from foretell.media.reader import naming
from foretell.media.video import TimedFrame, read_frames

_EVERY_FRAME = 1e-6  # seconds


class Footage:
    """A file stays open from one episode to the next, so each frame is decoded once."""

    def __init__(self, rate: float) -> None:
        self._slack = 0.5 / rate
        self._path: Path | None = None
        self._frames: Generator[TimedFrame, None, None] | None = None
        self._frame: TimedFrame | None = None

    def picture(self, clip: Clip, timestamp: float) -> Image:
        seconds, frame = clip.start + timestamp, self._frame
        if seconds > clip.end + self._slack:
            raise InputError(f"{clip.path}: timestamp {timestamp:g} is beyond its episode's to_timestamp")
        passed = frame is None or frame.seconds > seconds + self._slack
        if self._frames is None or clip.path != self._path or passed:
            self.close()
            with naming(str(clip.path)):
                check_file(clip.path)
            self._path, self._frames, frame = clip.path, read_frames(clip.path, _EVERY_FRAME), None
        self._frame = None  # so that the file is opened again after a fault
        while frame is None or frame.seconds < seconds - self._slack:
            if (frame := next(self._frames, None)) is None:
                raise InputError(f"{clip.path}: the video ends before its frame at {seconds:.3f} s")
        self._frame = frame
        if frame.seconds > seconds + self._slack:
            raise InputError(f"{clip.path}: the video has no frame at {seconds:.3f} s")
        return frame.picture

    def close(self) -> None:
        if self._frames is not None:
            self._frames.close()
        self._frames = self._frame = None
