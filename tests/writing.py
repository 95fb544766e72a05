"""Words drawn on a transparent background."""

import numpy as np
from PIL import Image, ImageDraw, ImageFont


def writing(*colours, size=(256, 192)):
    """An RGBA image with one line in each colour."""
    image = Image.new("RGBA", size)
    for line, colour in enumerate(colours):
        ImageDraw.Draw(image).text((16, 8 + 60 * line), "HARBOR", colour, ImageFont.load_default(48))
    return image


def least_contrast(picture, original):
    """Between the background and the lines of `writing`, in grey levels."""
    grey, solid = np.asarray(picture.convert("L"), int), np.asarray(original)[..., 3] == 255
    lines = [grey[top : top + 60][solid[top : top + 60]] for top in range(8, len(grey), 60)]
    return min(abs(np.median(line) - grey[-2, -2]) for line in lines if line.size)
