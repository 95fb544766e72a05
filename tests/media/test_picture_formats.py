"""HEIC, the pages of a TIFF, and colour profiles."""

import io
import struct
import sys

import numpy as np
import pytest
from PIL import Image

from foretell.api.errors import InputError, UnavailableError
from foretell.media import picture
from foretell.media.picture import MAX_PAGES, find_pages, load_picture
from foretell.media.video import is_video
from tests.media.test_picture import UPRIGHT, loaded, oriented, saved
from tests.pictures import SRGB, display_p3, grey_inks, heic, linear_grey, tiff

pytestmark = pytest.mark.filterwarnings("error")

PIXELS = np.random.default_rng(0).integers(0, 256, (64, 96, 3), np.uint8)
PHOTO = Image.fromarray(PIXELS)
P3_RED = (234, 51, 35)  # sRGB's red, in Display P3


def colour(source, page=0):
    return np.array(load_picture(source, page=page).getpixel((1, 1)))


@pytest.mark.parametrize("orientation", [1, 2, 6])
def test_a_heic_is_turned_once(orientation):
    data = heic(PHOTO, exif=oriented(orientation).tobytes())
    assert np.array_equal(loaded(data), UPRIGHT[orientation](PIXELS))
    assert not is_video(data)
    assert "HEIF" not in Image.OPEN


def test_a_heic_may_be_a_grid_or_have_alpha():
    assert np.array_equal(loaded(heic(PHOTO, tile_size=64)), PIXELS)
    assert (loaded(heic(Image.new("RGBA", (64, 64)))) == 255).all()


def test_a_heic_that_is_cut_or_too_large_is_refused(monkeypatch):
    data = heic(PHOTO)
    with pytest.raises(InputError, match="truncated or corrupt"):
        load_picture(data[: len(data) // 2])
    monkeypatch.setattr(picture, "MAX_PIXELS", 64 * 96 - 1)
    monkeypatch.setattr(picture, "_normalised", lambda image: pytest.fail("decoded"))
    with pytest.raises(InputError, match="too large"):
        load_picture(data)


def test_without_its_library_a_heic_names_the_extra(monkeypatch):
    data = heic(PHOTO)
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(UnavailableError, match=r"foretell\[server\]"):
        load_picture(data)


def test_each_page_has_its_own_size_mode_orientation_and_profile():
    red = Image.new("RGB", (8, 8), P3_RED)
    data = tiff(
        (red, {"icc_profile": display_p3()}),
        (Image.new("RGB", (2, 2)), {"tiffinfo": {254: 1}}),  # a preview
        red,
        (PHOTO, {"tiffinfo": {274: 6}}),
        (Image.new("1", (30, 40), 1), {"compression": "group4"}),
    )
    assert find_pages(data) == [0, 2, 3, 4]
    assert np.abs(colour(data) - (255, 0, 0)).max() <= 3
    assert tuple(colour(data, 2)) == P3_RED
    assert np.array_equal(load_picture(data, page=3), UPRIGHT[6](PIXELS))
    assert np.array_equal(load_picture(data, page=4), np.full((40, 30, 3), 255))


def test_a_mask_is_not_a_page_and_a_damaged_page_is_not_skipped():
    def with_mask_pixels(data):
        return data.replace(struct.pack("<HHIH", 262, 3, 1, 1), struct.pack("<HHIH", 262, 3, 1, 4))

    blank = Image.new("1", (8, 8))
    assert find_pages(with_mask_pixels(tiff(PHOTO, (blank, {"tiffinfo": {254: 4}}), PHOTO))) == [0, 2]
    whole = tiff(PHOTO, PHOTO)
    for data in (with_mask_pixels(tiff(PHOTO, blank)), whole[:-100], whole[: len(whole) // 2]):
        with pytest.raises(InputError, match="truncated or corrupt"):
            [load_picture(data, page=page) for page in find_pages(data)]


def test_only_a_tiff_has_pages():
    assert find_pages(saved(PHOTO, "GIF", save_all=True, append_images=[PHOTO.rotate(180)])) == [0]


def test_too_many_pages_or_a_large_one_are_refused_before_any_is_decoded(monkeypatch):
    dot = Image.new("L", (1, 1))
    assert len(find_pages(tiff(*[dot] * MAX_PAGES))) == MAX_PAGES
    with pytest.raises(InputError, match=f"^scan: .*{MAX_PAGES} pages"):
        find_pages(tiff(*[dot] * (MAX_PAGES + 1)), "scan")
    monkeypatch.setattr(picture, "MAX_PIXELS", 100)
    with pytest.raises(InputError, match="page 2 is too large"):
        find_pages(tiff(dot, PHOTO))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIC"])
def test_a_wide_gamut_is_brought_to_srgb(kind):
    image, options = Image.new("RGB", (64, 64), P3_RED), {"icc_profile": display_p3()}
    data = heic(image, **options) if kind == "HEIC" else saved(image, kind, quality=100, **options)
    assert np.abs(colour(data) - (255, 0, 0)).max() <= 8


@pytest.mark.parametrize(
    ("mode", "kind", "value", "profile", "expected"),
    [
        ("RGBA", "PNG", (*P3_RED, 255), display_p3(), (255, 0, 0)),
        ("P", "PNG", P3_RED, display_p3(), (255, 0, 0)),
        ("L", "PNG", 55, linear_grey(), (128, 128, 128)),
        ("I;16", "TIFF", 55 * 257, linear_grey(), (128, 128, 128)),
        ("CMYK", "JPEG", (255, 0, 0, 0), grey_inks(), (119, 119, 119)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_profiles_apply_to_other_modes(mode, kind, value, profile, expected):
    data = saved(Image.new(mode, (8, 8), value), kind, icc_profile=profile)
    image = Image.open(io.BytesIO(data))
    for source in (data, image, image):
        assert np.abs(colour(source) - expected).max() <= 3


@pytest.mark.parametrize(
    "profile",
    [SRGB, b"junk", display_p3()[:200], linear_grey(), grey_inks()],
    ids=["srgb", "junk", "cut", "grey", "cmyk"],
)
def test_srgb_and_unusable_profiles_change_no_pixel(profile):
    assert np.array_equal(loaded(saved(PHOTO, "PNG", icc_profile=profile)), PIXELS)
