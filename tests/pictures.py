"""Picture files as phones and scanners write them."""

import io
import struct

import pillow_heif
from PIL import ImageCms, TiffImagePlugin

# The colourants of Display P3, adapted to D50.
_P3 = {b"rXYZ": (0.5151, 0.2412, -0.001), b"gXYZ": (0.292, 0.6922, 0.0419), b"bXYZ": (0.1571, 0.0666, 0.7841)}
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def heic(image, **options):
    """Lossless."""
    file = io.BytesIO()
    pillow_heif.from_pillow(image).save(file, quality=-1, chroma=444, matrix_coefficients=0, **options)
    return file.getvalue()


def tiff(*pages):
    """Each page is an image, or an image and its options."""
    file = io.BytesIO()
    with TiffImagePlugin.AppendingTiffWriter(file) as writer:
        for image, options in (page if isinstance(page, tuple) else (page, {}) for page in pages):
            image.save(writer, "TIFF", **options)
            writer.newFrame()
    return file.getvalue()


def _xyz(*values):
    return b"XYZ \0\0\0\0" + struct.pack(">3i", *(round(value * 65536) for value in values))


def display_p3():
    profile = bytearray(SRGB)
    for tag, colourant in _P3.items():
        (at,) = struct.unpack_from(">I", profile, profile.index(tag) + 4)
        profile[at : at + 20] = _xyz(*colourant)
    return bytes(profile)


def _profile(space, connection, tag, content):
    """A version 2 input profile with one tag."""
    header = struct.pack(">I4xI4s4s4s12x4s", 144 + len(content), 2 << 24, b"scnr", space, connection, b"acsp")
    return header.ljust(128, b"\0") + struct.pack(">I4sII", 1, tag, 144, len(content)) + content


def linear_grey():
    return _profile(b"GRAY", b"XYZ ", b"kTRC", b"curv" + bytes(8))


def grey_inks():
    """A CMYK profile in which inks print as mid-grey (L* = 50), and all four together as black."""
    curve, matrix = bytes(range(256)), struct.pack(">9i", 65536, 0, 0, 0, 65536, 0, 0, 0, 65536)
    table = bytes([255, 128, 128] + [128, 128, 128] * 14 + [0, 128, 128])
    lut = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + matrix + curve * 4 + table + curve * 3
    return _profile(b"CMYK", b"Lab ", b"A2B0", lut)
