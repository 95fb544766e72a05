"""Turns a picture, in whatever form a user has it, into upright 8-bit sRGB."""

import contextlib
import io
import os
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Literal, cast

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFilter, UnidentifiedImageError
from PIL.TiffImagePlugin import TiffImageFile

from foretell.api.errors import ForetellError, InputError
from foretell.api.extras import require_extra
from foretell.media.colour import to_srgb
from foretell.media.reader import error_prefix, open_path, read_chunks

MAX_PIXELS = 120_000_000
"""Above a phone's 108 megapixels, and below the 179 at which Pillow refuses by itself."""
MAX_SIDE = 65_535
"""JPEG's own limit. Each row has a cost of its own, so a long thin picture is slow for its area."""
MAX_FILE_BYTES = 1 << 29
"""Room for `MAX_PIXELS` of uncompressed RGBA."""
MAX_PAGES = 128
"""Of a TIFF, previews included. Each page has the limits of a picture."""

_FORMATS = ("JPEG", "PNG", "WebP", "GIF", "BMP", "TIFF", "AVIF")
_HEIC_BRANDS = re.compile(rb"(?:....)*?(?:hei[cxms]|hev[cxms])", re.DOTALL)
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_NOT_A_PAGE = 0b101  # The bits of a TIFF's NewSubfileType for a preview and for a mask.
_EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_IGNORE_PILLOW = ("ignore", None, Warning, re.compile(r"PIL\."), 0)
_MAX_GREY_ON_WHITE = 160  # The brightest grey level that is easy to read on white.
_FALLOFF = 16  # Grey levels of contrast over which a pixel's cost of being hidden falls by a factor of e.
_ALPHA_CELLS, _MIN_ALPHA_CELL = 256, 3
"""Nearness to transparency is judged on a grid: at most so many cells a side, of at least so many pixels."""
_THUMBNAIL_SIZE = 32  # A cell's mean is free of sensor noise, and still moves with a small object.


@dataclass(frozen=True)
class RawFrame:
    """Pixels as a camera gives them: three bytes each, in rows from the top, with no padding."""

    data: bytes = field(repr=False)
    width: int
    height: int
    layout: Literal["rgb", "bgr"] = "rgb"

    def __post_init__(self) -> None:
        for name in ("width", "height"):
            value = getattr(self, name)
            if not isinstance(value, int) or value < 1:
                raise InputError(f"a raw frame's {name} must be a positive integer, not {value!r}")
        if self.layout not in ("rgb", "bgr"):
            raise InputError(f"a raw frame's layout must be 'rgb' or 'bgr', not {self.layout!r}")
        check_size(self.width, self.height, "raw frame")
        if not isinstance(self.data, bytes):
            raise InputError(f"a raw frame's data must be bytes, not {type(self.data).__name__}")
        if len(self.data) != (size := 3 * self.width * self.height):
            raise InputError(
                f"a raw frame's data must be {size} bytes for width {self.width} and height {self.height}, "
                f"not {len(self.data)}"
            )


PictureSource = (
    str | os.PathLike[str] | bytes | bytearray | memoryview | Image.Image | NDArray[Any] | RawFrame
)


def copy_if_mutable(picture: Any) -> Any:
    """A picture that is safe to keep, since a camera may write its next frame into the same buffer."""
    if isinstance(picture, np.ndarray):
        return picture.copy()
    return bytes(picture) if isinstance(picture, bytearray | memoryview) else picture


def load_picture(source: PictureSource, name: str | None = None, page: int = 0) -> Image.Image:
    """A new upright RGB image. It has no metadata, so loading it again changes nothing.

    An array is uint8 grey [h, w], grey and alpha [h, w, 2], RGB [h, w, 3] or RGBA [h, w, 4]. A fault raises
    `InputError`, which starts with `name`, or else names the path. For a file, `page` is one of
    `find_pages`.
    """
    if isinstance(source, str | os.PathLike):
        name, source = name or os.fspath(source), _read_path(source, name)
    with error_prefix(name):
        if isinstance(source, RawFrame):
            size = source.width, source.height
            return Image.frombytes("RGB", size, source.data, "raw", source.layout.upper())
        if isinstance(source, np.ndarray):
            return _to_rgb(_from_array(source))
        if isinstance(source, bytes | bytearray | memoryview):
            return _decode(_checked_bytes(source), page)
        if isinstance(source, Image.Image):
            with _pillow_errors():
                check_size(*source.size)
                return _normalised(source)
        raise InputError(
            "a picture must be a path, bytes, a Pillow image, an array or a RawFrame, "
            f"not {type(source).__name__}"
        )


def find_pages(content: bytes | RawFrame, name: str | None = None) -> list[int]:
    """Each `page` of a TIFF for `load_picture`, without decoding any. Any other picture has only page 0."""
    if isinstance(content, RawFrame) or not content.startswith(_TIFF_STARTS):
        return [0]
    with error_prefix(name), _pillow_errors():
        image = cast(TiffImageFile, Image.open(io.BytesIO(content), formats=["TIFF"]))
        pages: list[int] = []
        for page in count():
            try:
                with contextlib.suppress(SyntaxError):  # A mask's kind of pixels, or a fault for loading.
                    image.seek(page)
            except EOFError:
                break
            if page == MAX_PAGES:
                raise InputError(f"the TIFF is too large: the limit is {MAX_PAGES} pages")
            if not image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & _NOT_A_PAGE:
                check_size(*image.size, f"TIFF's page {len(pages) + 1}" if pages else "picture")
                pages.append(page)
        return pages or [0]


def encode_picture(source: PictureSource) -> bytes | RawFrame:
    """The form in which a client sends a picture. Nothing is compressed again, so no pixel changes."""
    if isinstance(source, str | os.PathLike):
        return _read_path(source, None)
    if isinstance(source, bytes | bytearray | memoryview):
        return _checked_bytes(source)
    if isinstance(source, RawFrame):
        return source
    if (
        isinstance(source, np.ndarray)
        and source.dtype == np.uint8
        and source.shape[2:] == (3,)
        and source.size
    ):
        return RawFrame(source.tobytes(), source.shape[1], source.shape[0])
    picture = load_picture(source)
    return RawFrame(picture.tobytes(), picture.width, picture.height)


class Thumbnail:
    """A picture's cell means, to tell whether a camera's view has changed."""

    def __init__(self, picture: Image.Image) -> None:
        self._size = picture.size
        self._cells = np.array(picture.resize((_THUMBNAIL_SIZE,) * 2, Image.Resampling.BOX), dtype=np.int16)

    def resembles(self, other: "Thumbnail", share: float) -> bool:
        """Whether no cell differs by more than this share of the range from black to white."""
        return self._size == other._size and bool(np.abs(self._cells - other._cells).max() <= 255 * share)


def check_size(width: int, height: int, what: str = "picture") -> None:
    if width < 1 or height < 1:
        raise InputError(f"the {what} is empty: it has width {width} and height {height}")
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise InputError(
            f"the {what} is too large: it has width {width} and height {height}, and the limit is "
            f"{MAX_PIXELS:,} pixels, with {MAX_SIDE:,} on a side"
        )


def _check_length(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise InputError(f"the picture is too large: the limit for its file is {MAX_FILE_BYTES:,} bytes")


def _checked_bytes(data: bytes | bytearray | memoryview) -> bytes:
    _check_length(memoryview(data).nbytes)
    return bytes(data)


def _read_path(path: str | os.PathLike[str], name: str | None) -> bytes:
    with error_prefix(name):
        file = open_path(path)
    with file, error_prefix(name or os.fspath(path)):
        _check_length(os.fstat(file.fileno()).st_size)
        content = io.BytesIO()
        for chunk in read_chunks(file):  # A pipe has no size to check in advance.
            content.write(chunk)
            _check_length(content.tell())
        return content.getvalue()


def _from_array(array: NDArray[Any]) -> Image.Image:
    if array.dtype != np.uint8:
        raise InputError(f"an array of pixels must be uint8, not {array.dtype}")
    if array.ndim < 2 or array.shape[2:] not in ((), (2,), (3,), (4,)):
        raise InputError(
            f"an array of pixels must be [height, width], with or without a last axis of 2 (grey and "
            f"alpha), 3 (RGB) or 4 (RGBA), not shape {array.shape}"
        )
    check_size(array.shape[1], array.shape[0])
    return Image.fromarray(array)


@contextlib.contextmanager
def _pillow_errors() -> Iterator[None]:
    """Silence Pillow's warnings, and raise its errors as `InputError`."""
    # `catch_warnings` swaps the whole list, and threads that overlap would put back each other's.
    filters = cast(list[object], warnings.filters)
    filters.insert(0, _IGNORE_PILLOW)
    try:
        yield
    except ForetellError:
        raise
    except Image.DecompressionBombError as error:
        limit = min(MAX_PIXELS, 2 * (Image.MAX_IMAGE_PIXELS or MAX_PIXELS))
        raise InputError(f"the picture is too large: the limit is {limit:,} pixels") from error
    except MemoryError as error:
        raise InputError("the picture is too large: there is not enough memory to decode it") from error
    except UnidentifiedImageError as error:
        raise InputError(
            "the input is not a picture in a known format, or its header is truncated or corrupt; use "
            f"{', '.join(_FORMATS)} or HEIC (SVG and PDF are not supported)"
        ) from error
    except Exception as error:  # Pillow's parsers raise a dozen kinds on bad bytes.
        raise InputError("the picture is truncated or corrupt: it cannot be decoded") from error
    finally:
        with contextlib.suppress(ValueError):
            filters.remove(_IGNORE_PILLOW)


def _decode(data: bytes, page: int) -> Image.Image:
    if not data:
        raise InputError("the picture is empty: it has no bytes")
    with _pillow_errors():
        image = _open(data)
        if page:
            image.info.pop("icc_profile", None)  # Pillow keeps the first page's, if this one has none.
            image.seek(page)
        check_size(*image.size)
        if image.format == "PNG":
            image.verify()  # Decoding skips the checksums of the pixels. This call uses the image up.
            return _normalised(_open_png(data))
        return _normalised(image)


def _open(data: bytes) -> Image.Image:
    """Reads the header. HEIC has no Pillow plugin registered, as that would affect the whole process."""
    if data[4:8] != b"ftyp" or not _HEIC_BRANDS.match(data[8 : min(int.from_bytes(data[:4]), 256)]):
        return Image.open(io.BytesIO(data), formats=_FORMATS)
    require_extra("server", "decoding HEIC", "pillow_heif")
    from pillow_heif import HeifImageFile

    return HeifImageFile(io.BytesIO(data))  # type: ignore[no-untyped-call]


def _open_png(data: bytes) -> Image.Image:
    """Pillow brings samples to 8 bits, but leaves the transparent colour (tRNS) at the file's depth."""
    image = Image.open(io.BytesIO(data), formats=["PNG"])
    key, packing = image.info.get("transparency"), image.tile[0].args
    if key is not None and packing in ("L;2", "L;4"):
        top = 3 if packing == "L;2" else 15
        image.info["transparency"] = (key & top) * (255 // top)
    elif key is not None and packing == "RGB;16B":
        # Only high bytes are kept. Reading the file in the other byte order gives the low ones.
        low = Image.open(io.BytesIO(data), formats=["PNG"])
        low.tile = [low.tile[0]._replace(args="RGB;16L")]
        high_key, low_key = np.array(np.divmod(key, 256), np.uint8)
        clear = (np.asarray(low) == low_key).all(axis=2) & (np.asarray(image) == high_key).all(axis=2)
        del image.info["transparency"]
        image.putalpha(Image.fromarray(~clear))
    return image


def _normalised(image: Image.Image) -> Image.Image:
    image.load()  # First, as Pillow rotates a TIFF while loading it, and drops its orientation.
    transpose = None
    with contextlib.suppress(Exception):  # Damaged metadata is common, and the pixels are still good.
        transpose = _EXIF_TRANSPOSES.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    picture = to_srgb(_to_rgb(image), image)
    picture.info = {}
    return picture if transpose is None else picture.transpose(transpose)


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F" or image.mode.startswith("I"):
        deep, image = image, Image.fromarray(_to_8_bits(image))
        if "transparency" in deep.info:
            image.putalpha(Image.fromarray(np.asarray(deep) != deep.info["transparency"]))
    if not image.has_transparency_data:
        return image.convert("RGB")
    if image.mode != "RGBA":
        image = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
    return flatten_alpha(image)


def _to_8_bits(image: Image.Image) -> NDArray[np.uint8]:
    """Scale grey of more than 8 bits, which Pillow's own conversion would clip at 255."""
    tags = getattr(image, "tag_v2", None)  # Pillow leaves a deep TIFF's depth, sign and polarity to us.
    samples = np.asarray(image)
    if tags and image.mode == "I" and tags.get(ExifTags.Base.SampleFormat, (1,))[0] == 1:
        samples = samples.view(np.uint32)
    values = samples.astype(np.float32)
    if image.mode.startswith("I;16"):
        black, white = 0.0, 2.0 ** (tags[ExifTags.Base.BitsPerSample][0] if tags else 16) - 1
    else:
        black, white = _range(values, (1, 255, 65535) if image.mode == "F" else (255, 65535))
    scale = 255 / (white - black)
    with np.errstate(all="ignore"):
        values *= scale
        values -= black * scale
    np.nan_to_num(values, copy=False).clip(0, 255, out=values)
    grey = np.rint(values, out=values).astype(np.uint8)
    if tags and tags.get(ExifTags.Base.PhotometricInterpretation) == 0:
        np.invert(grey, out=grey)
    return grey


def _range(values: NDArray[np.float32], whites: tuple[int, ...]) -> tuple[float, float]:
    """Black and white for samples with no agreed scale: the first usual one that fits, or their own."""
    finite = np.isfinite(values)
    low = float(values.min(where=finite, initial=np.inf))
    high = float(values.max(where=finite, initial=-np.inf))
    for white in whites:
        if low >= 0 and high <= white:
            return 0, white
        if white == 1 and 0 <= low < high < 64:  # Overshoot, which on the next scale would be all but black.
            return 0, high
    return (low, high) if low < high else (min(low, 0), max(high, 0))


def flatten_alpha(image: Image.Image) -> Image.Image:
    """An RGBA image as RGB. The background is white, unless that would hide something."""
    alpha = image.getchannel("A")
    if alpha.getextrema()[0] == 255:
        return image.convert("RGB")
    picture = Image.new("RGB", image.size, (_background(_edge_histogram(image, alpha)),) * 3)
    picture.paste(image, mask=alpha)
    return picture


def _edge_histogram(image: Image.Image, alpha: Image.Image) -> np.ndarray:
    """Counts of the grey levels of visible pixels near transparent ones. Only they meet the background."""
    cell = max(_MIN_ALPHA_CELL, max(image.size) // _ALPHA_CELLS)
    near = alpha.reduce(cell).filter(ImageFilter.MinFilter(3)).point(lambda value: 255 * (value < 255))
    faintest = int(np.flatnonzero(alpha.histogram())[-1]) // 8  # Fainter pixels often hold arbitrary colours.
    mask = Image.new("L", image.size)
    mask.paste(
        alpha.point(lambda value: 255 * (value > faintest)),
        mask=near.resize(image.size, Image.Resampling.NEAREST),
    )
    return np.array(image.convert("L").histogram(mask))


def _background(counts: np.ndarray) -> int:
    """The grey level furthest from those counted: black for light writing, mid-grey for light and dark."""
    if not counts[_MAX_GREY_ON_WHITE + 1 :].any():
        return 255
    levels = np.arange(256)
    closeness = np.exp(-np.abs(levels[:, None] - levels) / _FALLOFF)  # [background, counted level]
    # The worst level decides, and by the root of its count, so no drawing outweighs a small caption.
    return int((closeness * np.sqrt(counts)).max(axis=1).argmin())
