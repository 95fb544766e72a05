"""Applies a picture's embedded ICC profile, so that the model sees the colours that a viewer shows."""

import io

import numpy as np
from PIL import Image, ImageCms

_LEVELS = np.arange(0, 256, 51, dtype=np.uint8)
_SAMPLE = np.stack(np.meshgrid(_LEVELS, _LEVELS, _LEVELS), -1).reshape(1, -1, 3)
_SRGB_TOLERANCE = 2  # levels, by which the many sRGB profiles differ from each other


def to_srgb(picture: Image.Image, original: Image.Image) -> Image.Image:
    """`picture` is `original` as RGB, with no regard to its profile. It may be changed in place.

    As in browsers, a profile that is damaged, or is for another kind of pixels, is ignored.
    """
    if not (embedded := original.info.get("icc_profile")):
        return picture
    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(embedded))
        mode = {"RGB": "RGB", "GRAY": "L", "CMYK": "CMYK"}[profile.profile.xcolor_space.strip()]
        transform = ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, KeyError, TypeError, ValueError, ImageCms.PyCMSError):
        return picture
    if "CMYK" in (mode, original.mode):
        return transform.apply(original) if mode == original.mode else picture
    if mode == "L":
        return transform.apply(picture.convert("L")) if Image.getmodebase(original.mode) == "L" else picture
    change = np.asarray(transform.apply(Image.fromarray(_SAMPLE))).astype(int) - _SAMPLE
    return picture if np.abs(change).max() <= _SRGB_TOLERANCE else transform.apply_in_place(picture)
