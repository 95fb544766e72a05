"""Writes pictures as an MP4 or GIF file."""

from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.container import OutputContainer
from PIL import Image

from foretell.media.target import OutputFile

_FORMATS = {".mp4": "mp4", ".gif": "gif"}


class VideoWriter:
    """The path is checked at once, and opened at the first picture. After `close`, commit the `file`."""

    def __init__(self, path: Path, rate: Fraction) -> None:
        self.file = OutputFile(path, _FORMATS)
        self._rate, self._format = rate, _FORMATS[path.suffix.lower()]
        self._output: tuple[OutputContainer, av.VideoStream] | None = None
        self._count = 0

    def add(self, pictures: Iterable[np.ndarray]) -> None:
        """Each is uint8 [height, width, 3], and all have the same even sizes."""
        for picture in pictures:
            with self.file.writing():
                container, stream = self._output = self._output or self._open(*picture.shape[:2])
                frame = _indexed(picture) if self._format == "gif" else av.VideoFrame.from_ndarray(picture)
                frame.pts, frame.time_base = self._count, 1 / self._rate
                container.mux(stream.encode(frame))
            self._count += 1

    def close(self) -> None:
        with self.file.writing():
            if self._output is not None:
                (container, stream), self._output = self._output, None
                with container:
                    container.mux(stream.encode(None))

    def _open(self, height: int, width: int) -> tuple[OutputContainer, av.VideoStream]:
        container = av.open(self.file.begin(), "w", format=self._format)
        if self._format == "gif":
            stream = container.add_stream("gif", self._rate)
            stream.pix_fmt = "pal8"
        else:
            stream = container.add_stream("h264", self._rate, {"preset": "veryfast"})
            stream.pix_fmt = "yuv420p"
        assert isinstance(stream, av.VideoStream)
        stream.height, stream.width = height, width
        stream.codec_context.thread_count = 1  # Others would still be at work during the next episode.
        return container, stream


def _indexed(picture: np.ndarray) -> av.VideoFrame:
    """With a palette of its own. FFmpeg's fixed one has four levels of blue."""
    image = Image.fromarray(picture).quantize(method=Image.Quantize.FASTOCTREE)
    colours = np.array(image.getpalette(), np.uint8).reshape(-1, 3)
    palette = np.full((256, 4), 255, np.uint8)  # ARGB
    palette[: len(colours), 1:] = colours
    return av.VideoFrame.from_ndarray((np.asarray(image), palette), format="pal8")  # type: ignore[arg-type]
