"""The tiles that a picture gets by default."""

import io

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

from foretell.vlm.text_detection import find_text
from foretell.vlm.tiling import Grid, choose_grid, cut_tiles
from tests.documents import page, texture


def contains(outer, inner):
    return outer[0] <= inner[0] and outer[1] <= inner[1] and outer[2] >= inner[2] and outer[3] >= inner[3]


def ink_box(picture):
    grey = np.asarray(picture.convert("L"), int)
    return Image.fromarray(np.abs(grey - grey[0, 0]) > 20).getbbox()


@pytest.mark.parametrize("font_size", [12, 24, 60])
@pytest.mark.parametrize(
    ("paper", "ink"), [("white", "black"), ("#202028", "#c8c8c8"), ("#e0e0d0", "#909090")]
)
def test_text_is_found_with_its_size_whatever_its_colours(font_size, paper, ink):
    picture = page((1400, 1000), font_size, (300, 200, 1100, 800), paper, ink)
    text = find_text(picture)
    assert text.is_document
    assert 0.5 * font_size <= text.height <= font_size
    box = choose_grid(picture, 512, 13).box
    assert contains(box, ink_box(picture))
    assert contains((200, 100, 1200, 900), box)


def test_a_tilted_page_in_uneven_light_is_found_on_a_table():
    photo, sheet = texture((2000, 2600)), page((1000, 1600), 30).convert("RGBA")
    sheet = sheet.rotate(6, Image.Resampling.BILINEAR, expand=True)
    photo.paste(sheet, (400, 400), sheet)
    lit = np.asarray(photo) * np.linspace(0.5, 1, 2000)[:, None]
    grid = choose_grid(Image.fromarray(lit.astype(np.uint8)), 512, 13)
    assert contains(grid.box, (560, 560, 1380, 1940))
    assert grid.columns * grid.rows >= 6


def dots(size):
    y, x = np.mgrid[: size[1], : size[0]] % 40
    return Image.fromarray(np.where((x < 18) & (y < 18), 210, 60).astype(np.uint8)).convert("RGB")


@pytest.mark.parametrize("background", [texture, dots])
def test_a_sign_on_a_busy_background_gets_one_tile_of_its_own(background):
    photo, sign = background((2000, 1500)), page((420, 180), 22)
    photo.paste(sign, (1200, 300))
    grid = choose_grid(photo, 512, 13)
    assert (grid.columns, grid.rows) == (1, 1)
    assert contains(grid.box, np.add(ink_box(sign), (1200, 300) * 2))
    assert contains((1000, 100, 1800, 700), grid.box)


def test_a_page_on_a_patterned_table_is_tiled_as_a_document():
    photo, sheet = dots((2000, 1500)), page((500, 900), 16)
    photo.paste(sheet, (300, 300))
    grid = choose_grid(photo, 512, 13)
    assert contains(grid.box, np.add(ink_box(sheet), 300))
    assert contains((200, 200, 900, 1300), grid.box)
    assert grid.columns * grid.rows >= 4


def sheet(digits, paper, ink, rule=None, headings=True):
    """A spreadsheet of 35 rows and 12 columns, in cells of 80 by 20 pixels."""
    picture, font = Image.new("RGB", (1000, 740), paper), ImageFont.load_default(15)
    rng, draw = np.random.default_rng(digits), ImageDraw.Draw(picture)
    for row, column in np.ndindex(35, 12):
        x, y, cell = 20 + 80 * column, 20 + 20 * row, str(rng.integers(10**digits))
        if headings and 0 in (row, column):
            cell = str(rng.choice(["Alice", "Chandra", "Hiroshi"])) if row else f"Week {column}"
        draw.text((x + 76, y + 10), cell, ink, font, "rm")
        if rule:
            draw.rectangle((x, y, x + 80, y + 20), outline=rule)
    return picture


@pytest.mark.parametrize("headings", [True, False])
@pytest.mark.parametrize("digits", [1, 2, 3, 6])
@pytest.mark.parametrize(
    ("paper", "ink", "rule"),
    [
        ("white", "black", None),
        ("white", "black", "#e0e0e0"),
        ("white", "black", "black"),
        ("#202028", "#c8c8c8", "#505050"),
    ],
)
def test_a_sheet_of_numbers_is_enlarged_and_cut_between_its_rows(paper, ink, rule, digits, headings):
    picture, cells = (
        sheet(digits, paper, ink, rule, headings),
        sheet(digits, "white", "black", None, headings),
    )
    grid = choose_grid(picture, 512, 13)
    x0, y0, x1, y1 = grid.box
    assert contains(grid.box, ink_box(cells))
    assert min(grid.columns * 512 / (x1 - x0), grid.rows * 512 / (y1 - y0)) >= 1.4
    assert np.asarray(cells)[list(grid.cuts)].min() > 200


def test_a_sheet_with_shaded_rows_is_found_in_a_jpeg():
    pixels, file = np.array(sheet(2, "white", "black", "#c8c8c8")), io.BytesIO()
    shaded = np.where((np.arange(len(pixels)) % 40 < 20)[:, None, None], np.minimum(pixels, 240), pixels)
    Image.fromarray(shaded).save(file, "JPEG", quality=70)
    grid = choose_grid(Image.open(file), 512, 13)
    assert contains(grid.box, ink_box(sheet(2, "white", "black")))
    assert grid.columns * grid.rows >= 6


def test_a_hedge_in_snow_is_not_a_table():
    picture = Image.new("RGB", (1200, 900), "white")
    picture.paste(texture((1200, 400)).point(lambda grey: 255 if grey > 160 else grey // 2))
    assert choose_grid(picture, 512, 13) is None


@pytest.mark.parametrize(
    "picture", [sheet(3, "white", "black"), page((900, 1200), 24)], ids=["sheet", "page"]
)
@pytest.mark.parametrize("angle", [0, 90, 180, 270])
def test_tiles_are_never_rotated(picture, angle):
    picture = picture.rotate(angle, expand=True)
    grid = choose_grid(picture, 512, 13) or Grid((0, 0, *picture.size), 1, 1, ())
    x0, y0, x1, y1 = grid.box
    band = picture.resize(
        (grid.columns * 64, 64), Image.Resampling.LANCZOS, (x0, y0, x1, (*grid.cuts, y1)[0])
    )
    tiles = np.hstack(cut_tiles(picture, grid, 64)[: grid.columns])
    assert np.abs(tiles - np.asarray(band, int)).mean() < 2


@pytest.mark.parametrize(
    "picture",
    [
        texture((640, 480)),
        texture((4000, 3000)),
        Image.new("RGB", (3000, 2000)),
        page((700, 500), 60),
        dots((2000, 1500)),
    ],
    ids=["photograph", "large and busy", "blank", "large print", "a pattern"],
)
def test_one_tile_does_for(picture):
    assert choose_grid(picture, 512, 13) is None


def test_smaller_text_gets_more_tiles():
    grids = [choose_grid(page((1200, 1200), size), 512, 13) for size in (60, 32, 14)]
    counts = [grid.columns * grid.rows for grid in grids]
    assert counts[0] < counts[1] < counts[2] <= 12


def test_long_pictures_get_tiles_along_their_length():
    assert choose_grid(page((800, 9000), 40), 512, 13)[1:3] == (1, 12)
    assert choose_grid(texture((6000, 1000)), 512, 13) == Grid((0, 0, 6000, 1000), 3, 1, ())


def test_rows_of_tiles_meet_between_lines():
    picture = page((900, 5000), 36)
    cuts = choose_grid(picture, 512, 13).cuts
    assert len(cuts) >= 5
    assert np.asarray(picture)[list(cuts)].min() == 255


def test_a_lone_digit_beside_a_table_is_in_the_grid():
    picture = page((2000, 1000), 24, (40, 40, 800, 960))
    ImageDraw.Draw(picture).text((1700, 500), "8", "black", ImageFont.load_default(24))
    assert contains(choose_grid(picture, 512, 13).box, ink_box(picture))


@pytest.mark.parametrize(
    "size", [(1, 1), (1, 900), (900, 2), (97, 3), (2000, 100), (130, 3000), (1500, 1100)]
)
@pytest.mark.parametrize("angle", [0, 90, 270])
def test_no_shape_exceeds_the_limit_or_the_picture(size, angle):
    picture = page(size, 14).rotate(angle, expand=True)
    for max_tiles in (1, 2, 3, 5, 13):
        grid = choose_grid(picture, 512, max_tiles)
        tiles = cut_tiles(picture, grid, 64)
        assert 1 <= len(tiles) <= max_tiles
        assert {tile.shape for tile in tiles} == {(64, 64, 3)}
        assert grid is None or contains((0, 0, *picture.size), grid.box)


def test_tiles_go_row_by_row_and_the_whole_picture_is_last():
    pixels = np.arange(12, dtype=np.uint8).reshape(3, 4).repeat(64, 0).repeat(64, 1) * 20
    *tiles, whole = cut_tiles(
        Image.fromarray(pixels).convert("RGB"), Grid((64, 64, 256, 192), 3, 2, (128,)), 64
    )
    assert [tile[32, 32, 0] // 20 for tile in tiles] == [5, 6, 7, 9, 10, 11]
    assert (whole[5, 5, 0], whole[-5, -5, 0]) == (0, 220)


def test_a_grid_stands_in_for_one_that_differs_a_little():
    grid = Grid((100, 100, 1100, 1600), 2, 3, (600, 1100))
    assert grid.can_replace(Grid((132, 90, 1100, 1580), 2, 3, (600, 1100)))
    assert not grid.can_replace(Grid((100, 100, 1100, 1800), 2, 3, (600, 1100)))
    assert not grid.can_replace(Grid((100, 100, 600, 850), 2, 3, (600, 1100)))
