"""What the first bytes of a container say about it."""

import re

from foretell.api.errors import InputError
from foretell.media import mp4, ogg
from foretell.media.reader import Reader

_EBML = b"\x1a\x45\xdf\xa3"
_SEGMENT = b"\x18\x53\x80\x67"
_CLUSTER = b"\x1f\x43\xb6\x75"
_DEMUXERS = {_EBML: "matroska", b"fLaC": "flac", b"caff": "caf", b"wvpk": "wv", b"MAC ": "ape"}
_PLAYLISTS = (b"#EXTM3U", b"ffconcat", b"[playlist]", b"v=0\r", b"v=0\n")
_PROBE_BYTES = 2048
"""FFmpeg's own probe waits for this many, so looking at them adds no delay."""
_PICTURES = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG\r\n\x1a\n",
    "WebP": rb"RIFF....WEBP",
    "GIF": rb"GIF8[79]a",
    "BMP": rb"BM.{12}[\x0c-\x7c]\0\0\0",
    "camera raw": rb"....ftypcrx |II\*\0....CR\x02|IIRO|IIU\0|FUJIFILMCCD-RAW",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "AVIF": rb"....ftyp(.{4}){0,8}avi[fs]",
    "HEIC": rb"....ftyp(hei[cxms]|hev[cxms]|mif1|msf1)",
    "JPEG XL": rb"\xff\x0a|\0\0\0\x0cJXL ",
    "JPEG 2000": rb"\xff\x4f\xff\x51|\0\0\0\x0cjP  ",
    "PDF": rb"%PDF-",
    "EPS": rb"%!PS|\xc5\xd0\xd3\xc6",
    "SVG": rb"(\xef\xbb\xbf)?\s*(<[?!].*)?<svg[\s>]",
    "PSD": rb"8BPS",
    "ICO": rb"\0\0\x01\0[\x01-\x40]\0",
    "Netpbm": rb"P[1-7]\s",
    "OpenEXR": rb"v/1\x01",
    "QOI": rb"qoif",
    "DICOM": rb".{128}DICM",
}
"""The first match counts: some camera files are also TIFF, and AVIF is also HEIF."""


def skip_id3(reader: Reader) -> None:
    """Pass over leading tags. Their cover art can be larger than any probe."""
    while len(head := reader.peek(10)) == 10 and head.startswith(b"ID3") and head[3] < 5:
        size = sum((byte & 127) << 7 * place for place, byte in enumerate(head[:5:-1]))
        end = reader.position + 10 + size + (10 if head[5] & 16 else 0)
        reader.skip(end - reader.position)
        if reader.position < end:
            raise InputError("the audio is truncated: it ends inside its ID3 tag")


def demuxer_name(reader: Reader) -> str | None:
    """FFmpeg's name for the container if its signature is beyond doubt, or None to have FFmpeg probe.

    A probe waits for kilobytes, which is seconds of speech in a good codec.
    """
    if name := signed_demuxer(reader.peek(12)):
        return name
    if mp3_frames(reader):
        return "mp3"
    head = reader.peek(_PROBE_BYTES)
    if is_playlist(head):
        raise InputError("the input is not audio but a playlist, and the files or URLs in it are not opened")
    for marker, name in ((_CLUSTER, "WebM"), (ogg.MAGIC + b"\0", "Ogg"), (b"moof\0\0\0\x10mfhd", "MP4")):
        if marker in head:
            raise InputError(f"the first piece of this {name} stream is missing, and with it the header")
    return None


def signed_demuxer(head: bytes) -> str | None:
    if head[:4] in _DEMUXERS:
        return _DEMUXERS[head[:4]]
    if ogg.starts_link(head):
        return "ogg"
    return "mov" if mp4.is_mp4(head) else None


def is_playlist(head: bytes) -> bool:
    return head.startswith(_PLAYLISTS) or b"<MPD" in head


def picture_format(head: bytes) -> str | None:
    """The usual name of a still picture's format, whether or not it is one that is read."""
    head = head[:_PROBE_BYTES]
    return next((name for name, start in _PICTURES.items() if re.match(start, head, re.DOTALL)), None)


def mp3_frames(reader: Reader) -> int:
    """The frame count in an MP3's Xing header, or 0 if there is none."""
    if int.from_bytes(reader.peek(2)) & 0xFFE6 != 0xFFE2:
        return 0
    head = reader.peek(48)
    for at in (13, 21, 36):  # After the side information, whose size depends on version and channels.
        if head[at : at + 4] in (b"Xing", b"Info") and int.from_bytes(head[at + 4 : at + 8]) & 1:
            return int.from_bytes(head[at + 8 : at + 12])
    return 0


def declared_size(head: bytes) -> int:
    """The least size in bytes of the Matroska, AIFF or AVI file that starts so. 0 if it does not say."""
    if head.startswith(b"FORM"):
        return int.from_bytes(head[4:8])
    if head.startswith(b"RIFF") and head[4:8] != b"\xff" * 4:
        return int.from_bytes(head[4:8], "little")
    if head.startswith(_EBML) and 0 < (at := head.find(_SEGMENT)) < len(head) - 12:
        at += len(_SEGMENT)
        width = 9 - head[at].bit_length()
        unknown = (1 << 7 * width) - 1
        size = int.from_bytes(head[at : at + width]) & unknown
        return 0 if size == unknown else at + width + size
    return 0
