"""Pictures of text, drawn with Pillow's own font."""

import numpy as np
from PIL import Image, ImageDraw, ImageFont

_TEXT = "Parcel 4821 left our Leeds store on Monday and should reach you by Friday at 10:30"


def page(size, font_size, box=None, paper="white", ink="black", seed=0):
    """Lines of words that fill `box`, or else the page within a margin."""
    picture, font = Image.new("RGB", size, paper), ImageFont.load_default(font_size)
    left, top, right, bottom = box or (40, 40, size[0] - 40, size[1] - 40)
    rng, draw = np.random.default_rng(seed), ImageDraw.Draw(picture)
    for y in range(top, bottom - font_size, 2 * font_size):
        line = ""
        while font.getlength(longer := f"{line}{rng.choice(_TEXT.split())} ") < right - left:
            line = longer
        draw.text((left, y), line, ink, font)
    return picture


def texture(size, seed=0):
    """Detail at every scale, as in a photograph of a hedge."""
    rng, total = np.random.default_rng(seed), np.zeros(size[::-1])
    for cell in (2, 6, 20, 80):
        noise = rng.integers(0, 64, (size[1] // cell + 1, size[0] // cell + 1), np.uint8)
        total += np.asarray(Image.fromarray(noise).resize(size, Image.Resampling.BILINEAR))
    return Image.fromarray(total.astype(np.uint8)).convert("RGB")
