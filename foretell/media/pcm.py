"""Uncompressed samples: bytes cut anywhere in, float32 out."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from foretell.api.errors import InputError

Samples = NDArray[np.float32]
"""[channels, samples], with full scale at 1."""

_MAX_BYTES = 1 << 20
"""Converted at once, so that memory does not follow the size of a chunk."""


class Block(NamedTuple):
    """Decoded audio at its own rate."""

    samples: Samples
    rate: int


def to_float(values: NDArray[np.generic]) -> Samples:
    """Scale integers to full scale 1. Native float32 is returned as it is."""
    if values.dtype == np.float32:
        return values.astype(np.float32, copy=False)
    # Doubles beyond float32 become infinite, and are refused by name further on.
    with np.errstate(over="ignore", invalid="ignore"):
        samples = values.astype(np.float32)
    if values.dtype.kind != "f":
        samples *= np.float32(2.0 ** (1 - 8 * values.itemsize))
    if values.dtype.kind == "u":
        samples -= np.float32(1)
    return samples


def _g711_tables() -> dict[str, Samples]:
    code = np.arange(256) ^ 0xFF
    mulaw = ((((code & 15) << 3) + 132) << (code >> 4 & 7)) - 132
    mulaw = np.where(code & 128, -mulaw, mulaw)

    code = np.arange(256) ^ 0x55
    step, exponent = ((code & 15) << 4) + 8, code >> 4 & 7
    alaw = np.where(exponent, (step + 256) << exponent >> 1, step)
    alaw = np.where(code & 128, alaw, -alaw)
    return {"mulaw": to_float(mulaw.astype(np.int16)), "alaw": to_float(alaw.astype(np.int16))}


_G711 = _g711_tables()


class PcmDecoder:
    """Decodes interleaved samples, keeping any part of a sample until the rest arrives."""

    def __init__(self, kind: str, rate: int, channels: int) -> None:
        """`kind` is `mulaw`, `alaw` or a NumPy type string such as `<i2`, including 24-bit `<i3`."""
        self._kind = kind
        self._rate = rate
        self._channels = channels
        self._rest = b""
        self.frame_bytes = channels * (1 if kind in _G711 else int(kind[-1]))

    def decode(self, data: bytes) -> Iterator[Block]:
        data = self._rest + data
        whole = len(data) - len(data) % self.frame_bytes
        self._rest = data[whole:]
        step = _MAX_BYTES - _MAX_BYTES % self.frame_bytes
        for start in range(0, whole, step):
            values = self._values(memoryview(data)[start : min(start + step, whole)])
            yield Block(values.reshape(-1, self._channels).T, self._rate)

    def finish(self) -> None:
        if self._rest:
            raise InputError(
                f"the audio is truncated: it ends {len(self._rest)} of {self.frame_bytes} bytes into a "
                "sample; check the encoding and the channel count"
            )

    def _values(self, data: memoryview) -> Samples:
        if self._kind in _G711:
            return _G711[self._kind][np.frombuffer(data, np.uint8)]
        if self._kind.endswith("i3"):
            order = self._kind[0]
            wide = np.zeros((len(data) // 3, 4), np.uint8)
            high_bytes = slice(1, 4) if order == "<" else slice(0, 3)
            wide[:, high_bytes] = np.frombuffer(data, np.uint8).reshape(-1, 3)
            return to_float(wide.view(f"{order}i4"))
        return to_float(np.frombuffer(data, self._kind))


RAW_KINDS = {"s16le": "<i2", "f32le": "<f4", "mulaw": "mulaw", "alaw": "alaw"}
"""The `PcmDecoder` kind of each raw encoding."""
