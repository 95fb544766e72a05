"""Containers with chosen timestamps and tracks, made from samples at 16 kHz."""

import io
from fractions import Fraction

import av
import numpy as np
from av.stream import Disposition


def _packets(stream, samples):
    for start in range(0, len(samples), 320):
        frame = av.AudioFrame.from_ndarray(samples[np.newaxis, start : start + 320], "flt", "mono")
        frame.sample_rate, frame.pts, frame.time_base = 16000, start, Fraction(1, 16000)
        yield from stream.encode(frame)
    yield from stream.encode(None)


def with_times(samples, clock, muxer="matroska", codec="pcm_s16le", *, video=None, video_seconds=16):
    """`clock` gives a packet's timestamp from its time in the samples. `video` is when a picture starts."""
    file = io.BytesIO()
    with av.open(file, "w", format=muxer) as container:
        packets = []
        if video is not None:
            name = {"webm": "libvpx", "flv": "flv"}.get(muxer, "mpeg4")
            pictures = container.add_stream(name, rate=5, width=64, height=48)
        sound = container.add_stream(codec, rate=48000 if codec != "pcm_s16le" else 16000, layout="mono")
        if video is not None:
            for index in range(5 * video_seconds):
                picture = av.VideoFrame.from_ndarray(np.zeros((48, 64, 3), np.uint8), format="rgb24")
                picture.pts = round(5 * video) + index
                packets += pictures.encode(picture)
            packets += pictures.encode(None)
        for packet in _packets(sound, samples):
            packet.pts = packet.dts = round(clock(float(packet.pts * packet.time_base)) / packet.time_base)
            packets.append(packet)
        container.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
    return file.getvalue()


def with_tracks(tracks, tags=(), default=0):
    file = io.BytesIO()
    with av.open(file, "w", format="matroska") as container:
        streams = [container.add_stream("flac", rate=16000, layout="mono") for _ in tracks]
        streams[default].disposition = Disposition.default.value
        for stream, fields in zip(streams, tags, strict=False):
            stream.metadata.update(fields)
        for stream, samples in zip(streams, tracks, strict=True):
            container.mux(list(_packets(stream, samples)))
    return file.getvalue()
