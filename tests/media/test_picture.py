import io
import struct
import threading
import warnings
import zlib

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFile

from foretell.api.errors import InputError
from foretell.media import picture
from foretell.media.picture import MAX_PIXELS, RawFrame, encode_picture, load_picture
from tests.pictures import heic
from tests.writing import least_contrast, writing

pytestmark = pytest.mark.filterwarnings("error")

PIXELS = np.random.default_rng(0).integers(0, 256, (12, 20, 3), np.uint8)
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
# What each EXIF orientation asks of a viewer.
UPRIGHT = {
    1: lambda a: a,
    2: lambda a: a[:, ::-1],
    3: lambda a: a[::-1, ::-1],
    4: lambda a: a[::-1],
    5: lambda a: a.swapaxes(0, 1),
    6: lambda a: np.rot90(a, -1),
    7: lambda a: a[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90,
}


def saved(image, kind, **options):
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, kind, **options)
    return file.getvalue()


def loaded(source):
    image = load_picture(source)
    assert (image.mode, image.info) == ("RGB", {})
    return np.asarray(image)


def oriented(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def png(width, height, depth, colour, rows, transparent=None):
    header = struct.pack(">IIBB3x", width, height, depth, colour)
    chunks = {b"IHDR": header, b"tRNS": transparent, b"IDAT": zlib.compress(rows), b"IEND": b""}
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        len(body).to_bytes(4) + name + body + zlib.crc32(name + body).to_bytes(4)
        for name, body in chunks.items()
        if body is not None
    )


def unfiltered(stream, length, above, step):
    kind, row = stream.read(1)[0], bytearray(stream.read(length))
    for at in range(length):
        left, corner = (row[at - step], above[at - step]) if at >= step else (0, 0)
        up = above[at]
        paeth = min((abs(left + up - corner - v), rank, v) for rank, v in enumerate((left, up, corner)))[2]
        row[at] = (row[at] + (0, left, up, (left + up) // 2, paeth)[kind]) & 255
    return row


def png_error(data):
    """The greatest difference from the PNG specification's pixels, on the grey background that fits best."""
    chunks, at = {}, 8
    while at < len(data):
        size, name = struct.unpack_from(">I4s", data, at)
        chunks[name] = chunks.get(name, b"") + data[at + 8 : at + 8 + size]
        at += size + 12
    width, height, depth, colour, interlaced = struct.unpack(">IIBB2xB", chunks[b"IHDR"])
    channels = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}[colour]
    samples = np.zeros((height, width, channels), int)
    stream = io.BytesIO(zlib.decompress(chunks[b"IDAT"]))
    adam7 = [(0, 0, 8, 8), (4, 0, 8, 8), (0, 4, 4, 8), (2, 0, 4, 4), (0, 2, 2, 4), (1, 0, 2, 2), (0, 1, 1, 2)]
    for x, y, across, down in adam7 if interlaced else [(0, 0, 1, 1)]:
        row = bytes(8 * width)
        for line in samples[y::down, x::across]:
            row = unfiltered(stream, -(-line.size * depth // 8), row, max(channels * depth // 8, 1))
            bits = np.unpackbits(np.array(row))[: line.size * depth].reshape(*line.shape, depth)
            line[:] = bits @ (1 << np.arange(depth)[::-1])
    key = chunks.get(b"tRNS", b"")
    values, alpha = samples / (2**depth - 1), 1
    if colour == 3:
        values = np.frombuffer(chunks[b"PLTE"], np.uint8).reshape(-1, 3)[samples[..., 0]] / 255
        alpha = np.frombuffer(key.ljust(256, b"\xff"), np.uint8)[samples] / 255
    elif colour & 4:
        values, alpha = values[..., :-1], values[..., -1:]
    elif key:
        alpha = (samples != np.frombuffer(key, ">u2")).any(axis=2, keepdims=True)
    difference = loaded(data) - 255 * values * alpha
    return min(np.abs(difference - grey * (1 - alpha)).max() for grey in range(256))


def test_the_png_suite_matches_the_specification(data):
    paths = sorted((data / "formats/png").glob("*.png"))
    assert len(paths) >= 39
    for path in paths:
        # 16-bit colour and its alpha each lose their low byte.
        tolerance = 2 if "16" in path.name else 0.51
        assert png_error(path.read_bytes()) <= tolerance, path.name


def test_the_photograph_is_upright_in_every_orientation(data):
    paths = sorted((data / "formats/exif").glob("*.jpg"))
    assert len(paths) == 9
    with av.open(str(paths[1])) as container:
        expected = next(container.decode(video=0)).to_image().reduce(8)
    for path in paths:
        # Each has its own number drawn on it.
        difference = np.asarray(load_picture(path).reduce(8), int) - np.asarray(expected)
        assert np.abs(difference).mean() < 3, path.name


@pytest.mark.parametrize("kind", FORMATS)
def test_an_ordinary_picture_has_pillows_pixels_from_any_source(kind, tmp_path):
    data = saved(PIXELS, kind)
    path = tmp_path / "misnamed.mp4"
    path.write_bytes(data)
    expected = np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))
    for source in (data, bytearray(data), memoryview(data), path, str(path), Image.open(io.BytesIO(data))):
        assert np.array_equal(loaded(source), expected)
        assert np.array_equal(loaded(encode_picture(source)), expected)


@pytest.mark.parametrize("kind", ["JPEG", "MPO", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", UPRIGHT)
def test_exif_orientation_is_applied_once(kind, orientation):
    options = {"save_all": True, "append_images": [Image.new("RGB", (4, 4))]} if kind == "MPO" else {}
    expected = UPRIGHT[orientation](loaded(saved(PIXELS, kind, **options)))
    data = saved(PIXELS, kind, exif=oriented(orientation), **options)
    image = Image.open(io.BytesIO(data))
    for source in (data, load_picture(data), image, image):
        assert np.array_equal(loaded(source), expected)


@pytest.mark.parametrize("exif", [b"Exif\0\0junk", oriented(6).tobytes()[:20], oriented(99).tobytes()])
@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_damaged_exif_is_ignored_quietly(kind, exif):
    assert np.array_equal(loaded(saved(PIXELS, kind, exif=exif)), loaded(saved(PIXELS, kind)))


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "TIFF"])
def test_the_first_of_several_frames_is_taken(kind):
    red, blue = Image.new("RGB", (4, 4), "red"), Image.new("RGB", (4, 4), "blue")
    assert (loaded(saved(red, kind, save_all=True, append_images=[blue], lossless=True)) == (255, 0, 0)).all()


def test_dark_content_is_put_on_white():
    rgba = np.array([[[0, 0, 0, 0], [0, 0, 0, 128], [10, 20, 30, 255]]], np.uint8)
    files = [saved(rgba, kind, lossless=True) for kind in ("PNG", "WEBP", "TIFF")]
    for source in (rgba, Image.fromarray(rgba).convert("RGBa"), *files):
        assert loaded(source).tolist() == [[[255] * 3, [127] * 3, [10, 20, 30]]]
    for mode in ("LA", "La"):
        assert loaded(Image.new(mode, (1, 1), (0, 128))).tolist() == [[[127] * 3]]
    assert (loaded(saved(Image.new("P", (2, 2)), "GIF", transparency=0)) == 255).all()


@pytest.mark.parametrize(
    ("depth", "colour", "row", "key"),
    [
        (1, 0, "40", "0000"),
        (2, 0, "60", "0001"),
        (4, 0, "56", "0005"),
        (8, 0, "0506", "0005"),
        (16, 0, "1234 1235", "1234"),
        (16, 2, "123456789abc 123456789abd", "123456789abc"),
    ],
)
def test_a_transparent_colour_is_matched_at_the_files_depth(depth, colour, row, key):
    data = png(2, 1, depth, colour, bytes.fromhex("00" + row), bytes.fromhex(key))
    clear, solid = loaded(data)[0, :, 0].astype(int)
    assert abs(clear - solid) > 128 and png_error(data) <= 1


INKS = [("white",), ("black",), ("yellow",), ("#ccc",), ("gray",), ("white", "black"), ("navy", "yellow")]


@pytest.mark.parametrize("colours", [*INKS, ("white", "black", "gray")], ids="+".join)
def test_writing_of_any_colour_stays_legible_in_every_form(colours):
    image = writing(*colours)
    grey, palette = image.convert("LA"), image.quantize(64)
    files = [saved(image, kind) for kind in ("PNG", "WEBP", "TIFF", "GIF")]
    files += [saved(grey, "PNG"), saved(palette, "PNG")]
    for source in (image, grey, palette, image.convert("RGBa"), np.asarray(image), np.asarray(grey), *files):
        picture = load_picture(source)
        assert least_contrast(picture, image) >= (55 if len(colours) == 3 else 90)
        assert np.array_equal(loaded(encode_picture(source)), picture)


@pytest.mark.parametrize(("ink", "drawing"), [("white", "black"), ("black", "white"), ("white", None)])
def test_a_large_drawing_or_photograph_does_not_hide_a_small_caption(ink, drawing):
    caption = writing(ink, size=(1600, 1600))
    image = caption.copy()
    if drawing:
        for top in range(100, 1500, 8):
            ImageDraw.Draw(image).line((0, top, 1500, top), drawing, 4)
    else:
        noise = np.random.default_rng(0).integers(0, 256, (40, 40, 3), np.uint8)
        image.paste(Image.fromarray(noise).resize((1400, 1400)), (100, 100))
    assert least_contrast(load_picture(image), caption) >= 64


def test_white_that_is_enclosed_or_invisible_leaves_the_background_white():
    image = Image.new("RGBA", (100, 100), (255, 255, 255, 2))
    ImageDraw.Draw(image).rectangle((10, 10, 90, 90), "white", "black", 15)
    assert load_picture(image).getpixel((0, 0)) == (255, 255, 255)


def test_a_16_bit_grey_png_keeps_its_white_writing():
    data = png(2, 1, 16, 0, bytes.fromhex("00 1234 ffff"), bytes.fromhex("1234"))
    assert loaded(data)[0, :, 0].tolist() == [0, 255]


@pytest.mark.parametrize(
    ("dtype", "samples", "expected"),
    [
        ("<u2", [0, 257, 32896, 65535], [0, 1, 128, 255]),
        (">u2", [0, 257, 32896, 65535], [0, 1, 128, 255]),
        ("i4", [0, 100, 200], [0, 100, 200]),
        ("i4", [0, 25700, 51400], [0, 100, 200]),
        ("i4", [-(2**31), 2**30, 2**31 - 1], [0, 191, 255]),
        ("i4", [-5, -5], [0, 0]),
        ("f4", [0, 0.2, 0.8], [0, 51, 204]),
        ("f4", [0, 0.5, 1.25], [0, 102, 255]),
        ("f4", [0, 100, 200], [0, 100, 200]),
        ("f4", [-1, -0.6, 1], [0, 51, 255]),
        ("f4", [-3e38, 3e38], [0, 255]),
        ("f4", [np.nan, -np.inf, np.inf, 0.2], [0, 0, 255, 51]),
        ("f4", [np.nan], [0]),
    ],
)
def test_deep_grey_is_scaled(dtype, samples, expected):
    image = Image.fromarray(np.array([samples], dtype))
    for source in (image, saved(image, "TIFF")):
        assert loaded(source).tolist() == [[[value] * 3 for value in expected]]


@pytest.mark.parametrize(
    ("dtype", "samples", "tag", "old", "new", "expected"),
    [
        ("i4", [0, -1], 339, 2, 1, [0, 255]),  # Unsigned.
        ("<u2", [0, 65535], 262, 1, 0, [255, 0]),  # White is zero.
        ("<u2", [0xF0FF, 0], 258, 16, 12, [255, 0]),  # 12 bits.
    ],
)
def test_a_deep_tiffs_tags_are_honoured(dtype, samples, tag, old, new, expected):
    entry = struct.Struct("<HHIH")
    data = saved(np.array([samples], dtype), "TIFF")
    data = data.replace(entry.pack(tag, 3, 1, old), entry.pack(tag, 3, 1, new))
    assert loaded(data)[0, :, 0].tolist() == expected


@pytest.mark.parametrize(
    ("mode", "kind", "value", "expected"),
    [
        ("CMYK", "JPEG", (0, 255, 255, 0), (255, 0, 0)),
        ("CMYK", "TIFF", (0, 0, 255, 127), (128, 128, 0)),
        ("L", "JPEG", 90, (90, 90, 90)),
        ("1", "BMP", 1, (255, 255, 255)),
        ("P", "BMP", (1, 2, 200), (1, 2, 200)),
        ("LAB", "TIFF", (255, 128, 128), (255, 255, 255)),
    ],
)
def test_other_colour_spaces_become_rgb(mode, kind, value, expected):
    assert np.abs(loaded(saved(Image.new(mode, (8, 8), value), kind)) - expected).max() <= 2


def test_arrays_and_raw_frames():
    bgr = PIXELS[..., ::-1]
    assert np.array_equal(loaded(bgr), bgr)  # Not contiguous.
    assert np.array_equal(loaded(PIXELS[..., 0]), PIXELS[..., [0, 0, 0]])
    assert np.array_equal(loaded(RawFrame(bgr.tobytes(), 20, 12, "bgr")), PIXELS)
    assert encode_picture(PIXELS) == RawFrame(PIXELS.tobytes(), 20, 12)


def test_the_result_shares_nothing_with_the_source():
    image = Image.fromarray(PIXELS)
    image.info["note"] = "kept"
    load_picture(image).paste("white", (0, 0, 20, 12))
    assert np.array_equal(image, PIXELS) and image.info == {"note": "kept"}


@pytest.mark.parametrize(
    ("fields", "match"),
    [
        ((b"abcd", 1, 1), "data must be 3 bytes"),
        (("abc", 1, 1), "data must be bytes"),
        ((b"", 0, 1), "width must"),
        ((b"abc", 1, 1.0), "height must"),
        ((b"abc", 1, 1, "yuv"), "layout must"),
        ((b"", 20000, 20000), "too large.*width 20000"),
    ],
)
def test_a_bad_raw_frame_names_its_field(fields, match):
    with pytest.raises(InputError, match=match):
        RawFrame(*fields)


@pytest.mark.parametrize(
    ("source", "match"),
    [
        (b"", "empty"),
        (b"This is text", "not a picture"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "truncated or corrupt"),
        (b"\0\0\0\x1cftypavif\0\0\0\0avifmif1", "truncated or corrupt"),
        (b"%PDF-1.7", "PDF"),
        (b"%!PS-Adobe-3.0 EPSF-3.0", "not a picture"),
        (b'<?xml version="1.0"?>\n<svg xmlns="">', "SVG"),
        (saved(PIXELS, "PPM"), "not a picture"),
        (saved(PIXELS, "TGA"), "not a picture"),
        (PIXELS.astype(np.float32), "uint8"),
        (PIXELS.transpose(2, 0, 1), "shape"),
        (PIXELS[:0], "empty"),
        (np.broadcast_to(np.uint8(0), (20000, 20000)), "too large"),
        (Image.new("RGB", (0, 0)), "empty"),
        (None, "not NoneType"),
        ("missing.png", "cannot open missing.png"),
        ("https://example.invalid/cat.jpg", "URLs are not fetched"),
        ("data:image/png;base64," + "A" * 9000, "URLs are not fetched"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_what_is_not_read_is_refused_by_name(source, match):
    with pytest.raises(InputError, match=f"^picture 2: .*{match}") as raised:
        load_picture(source, "picture 2")
    assert len(str(raised.value)) < 300


@pytest.mark.parametrize("kind", FORMATS)
def test_a_truncated_file_is_refused_by_its_path(kind, tmp_path):
    data = saved(PIXELS, kind)
    for size in (20, len(data) // 2, len(data) - 20):
        (tmp_path / "cut").write_bytes(data[:size])
        with pytest.raises(InputError, match=r"cut: .* is truncated or corrupt"):
            load_picture(tmp_path / "cut")


def test_a_png_with_a_wrong_checksum_is_refused():
    data = bytearray(saved(PIXELS, "PNG"))
    data[-13] ^= 1
    with pytest.raises(InputError, match="corrupt"):
        load_picture(data)


def claiming(kind, width, height):
    """A small file whose header gives this size."""
    if kind == "PNG":
        return png(width, height, 8, 2, b"")
    data = bytearray(saved(PIXELS, kind))
    if kind == "JPEG":
        struct.pack_into(">HH", data, data.index(b"\xff\xc0") + 5, height, width)
    elif kind == "AVIF":
        struct.pack_into(">II", data, data.index(b"ispe") + 8, width, height)
    elif kind == "TIFF":
        struct.pack_into("<I", data, 18, width)
        struct.pack_into("<I", data, 30, height)
    else:
        layout, at = {"GIF": ("<HH", 6), "BMP": ("<ii", 18), "WEBP": ("<HH", 26)}[kind]
        struct.pack_into(layout, data, at, width, height)
    return bytes(data)


@pytest.mark.parametrize(
    ("kind", "size"),
    [(kind, (side, side)) for kind in FORMATS for side in (11000, 16000)] + [("PNG", (1, 70000))],
)
def test_a_picture_over_the_limit_is_refused_from_its_header(kind, size, monkeypatch):
    data = claiming(kind, *size)
    monkeypatch.setattr(ImageFile.ImageFile, "load_prepare", lambda self: pytest.fail("decoded"))
    with pytest.raises(InputError, match=f"^big: the picture is too large.*{MAX_PIXELS:,}"):
        load_picture(data, "big")


def test_108_megapixels_pass_the_limit_and_pillows_warning(monkeypatch):
    monkeypatch.setattr(picture, "_normalised", lambda image: image.size)
    assert load_picture(claiming("JPEG", 12032, 9024)) == (12032, 9024)


def test_a_file_is_sent_unchanged_and_undecoded_within_the_cap(tmp_path, monkeypatch):
    path = tmp_path / "file"
    path.write_bytes(b"not a picture")
    assert encode_picture(path) == encode_picture(bytearray(b"not a picture")) == b"not a picture"
    monkeypatch.setattr(picture, "MAX_FILE_BYTES", 12)
    for function in (encode_picture, load_picture):
        for source in (path, b"not a picture"):
            with pytest.raises(InputError, match="too large"):
                function(source)


def test_overlapping_loads_stay_quiet_and_leave_the_process_as_it_was():
    before = list(warnings.filters), Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES
    entered, release = threading.Event(), threading.Event()

    def other():
        with picture._pillow_errors():
            entered.set()
            release.wait()

    thread = threading.Thread(target=other)
    thread.start()
    entered.wait()
    with picture._pillow_errors():
        release.set()
        thread.join()
        Image.open(io.BytesIO(claiming("JPEG", 12000, 9000)))
    assert (warnings.filters, Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES) == before


SEEDS = [
    *(saved(PIXELS, kind, exif=oriented(6)) for kind in FORMATS),
    saved(PIXELS, "JPEG", progressive=True),
    saved(PIXELS, "WEBP", lossless=True),
    saved(PIXELS, "TIFF", compression="tiff_lzw"),
    saved(PIXELS[..., 0].astype(np.float32), "TIFF"),
    png(2, 1, 16, 2, bytes(13), bytes(6)),
    heic(Image.fromarray(PIXELS)),
]


@settings(max_examples=400)
@given(
    seed=st.sampled_from(SEEDS),
    edits=st.lists(st.tuples(st.integers(-200, 400), st.integers(0, 255)), min_size=1, max_size=4),
    cut=st.none() | st.integers(0, 1000),
)
def check_mutation(seed, edits, cut):
    data = bytearray(seed)
    for at, value in edits:
        data[at % len(data)] = value
    try:
        assert load_picture(data[:cut], "mutant").mode == "RGB"
    except InputError as error:
        assert str(error).startswith("mutant: ")


def test_mutated_bytes_give_a_picture_or_an_input_error(monkeypatch, capfd):
    monkeypatch.setattr(picture, "MAX_PIXELS", 1 << 18)  # Keeps a mutated size cheap.
    check_mutation()
    capfd.readouterr()  # libtiff prints its own errors, and Pillow has no switch for that.
