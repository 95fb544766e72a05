"""Input cannot reach beyond its own bytes. Every target here is a file or a server that the test owns."""

import http.server
import io
import struct
import subprocess
import sys
import threading

import av
import pytest

from foretell.api.errors import InputError
from foretell.media import container, ffmpeg


@pytest.fixture
def secret(media, tmp_path, monkeypatch):
    """A recording in the working directory that no other input should be able to reach."""
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "secret.ts"
    path.write_bytes(media.encode("ts"))
    return path


@pytest.fixture
def server(secret, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *arguments):
            requests.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield f"http://127.0.0.1:{server.server_port}/secret.ts", requests
        server.shutdown()
        thread.join()


def hls(target):
    return f"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{target}\n#EXT-X-ENDLIST\n".encode()


def concat(target):
    return f"ffconcat version 1.0\nfile '{target}'\n".encode()


def dash(target):
    return (
        '<MPD profiles="urn:mpeg:dash:profile:isoff-on-demand:2011" type="static"><Period>'
        f'<AdaptationSet mimeType="audio/mp4"><Representation id="0"><BaseURL>{target}</BaseURL>'
        "</Representation></AdaptationSet></Period></MPD>"
    ).encode()


def assert_refused(media, data, folder):
    for suffix in (".m3u8", ".wav"):
        path = folder / f"upload{suffix}"
        path.write_bytes(data)
        with pytest.raises(InputError):
            media.load(path)
    with pytest.raises(InputError):
        media.stream([data])


def test_unconfined_ffmpeg_does_follow_these_playlists(server):
    url, requests = server
    with av.open(io.BytesIO(concat("secret.ts"))) as container:
        assert next(container.decode(audio=0)).samples
    options = {"protocol_whitelist": "http,tcp"}
    with av.open(io.BytesIO(hls(url)), format="hls", container_options=options):
        assert requests


@pytest.mark.parametrize("playlist", [hls, concat, dash])
def test_playlists_are_refused_by_name(media, playlist):
    for live in (True, False):
        media.seconds_before_error(playlist("secret.ts"), "playlist", live=live)


@pytest.mark.parametrize("playlist", [hls, concat, dash])
@pytest.mark.parametrize("demuxer", ["probed", "allowed"])
def test_ffmpeg_opens_nothing_even_past_the_outer_checks(
    media, secret, server, monkeypatch, playlist, demuxer
):
    url, requests = server
    # Naming a demuxer puts it on the format whitelist, which leaves only the protocol whitelist.
    name = playlist.__name__ if demuxer == "allowed" and playlist.__name__ in av.formats_available else None
    monkeypatch.setattr(container, "_demuxer", lambda reader: name)
    for target in (secret.name, secret, secret.as_uri(), url):
        assert_refused(media, playlist(target), secret.parent)
    assert requests == []


def test_formats_that_name_other_inputs_are_never_probed():
    allowed = ffmpeg._safe_options()["format_whitelist"].split(",")
    assert "mp3" in allowed
    assert not {"concat", "dash", "hls", "image2", "lavfi", "rtp", "rtsp", "sdp", "vobsub"} & {*allowed}


def test_a_session_description_is_refused(media, server):
    port = server[0].split(":")[2].split("/")[0]
    data = f"v=0\nc=IN IP4 127.0.0.1\nm=audio {port} RTP/AVP 0\n".encode()
    media.seconds_before_error(data, "playlist", live=True)


def test_a_path_is_never_a_url_a_protocol_or_a_pattern(media, secret, server):
    url, requests = server
    (secret.parent / "frame1.ts").write_bytes(secret.read_bytes())
    for name in (url, "file:secret.ts", "concat:secret.ts|secret.ts", "frame%d.ts"):
        with pytest.raises(InputError, match="cannot open"):
            media.load(name)
    assert requests == []


def test_a_mov_data_reference_is_not_followed(media, secret):
    data = media.encode("m4a")
    (secret.parent / "secret.m4a").write_bytes(data)
    path = b"secret.m4a"
    alias = bytes(130) + struct.pack(">HH16xHH", 1, 1, 2, len(path)) + path + b"\xff\xff\0\0"
    alias = struct.pack(">I4sI", 12 + len(alias), b"alis", 0) + alias
    moov, url = data.rindex(b"moov") - 4, data.rindex(b"url ") - 4
    start = data.index(b"mdat") + 4
    # The same index, with its own samples blanked and a reference to the other file's.
    movie = bytearray(data[:start] + bytes(moov - start) + data[moov:url] + alias + data[url + 12 :])
    for name in (b"moov", b"trak", b"mdia", b"minf", b"dinf", b"dref"):
        at = movie.index(name, moov) - 4
        struct.pack_into(">I", movie, at, int.from_bytes(movie[at : at + 4]) + len(alias) - 12)
    (secret.parent / "control.mov").write_bytes(movie)
    with av.open(str(secret.parent / "control.mov"), container_options={"enable_drefs": "1"}) as control:
        assert sum(frame.samples for frame in control.decode(audio=0)) >= 88200

    assert_refused(media, bytes(movie), secret.parent)


def patched(data, *fields):
    data = bytearray(data)
    for marker, offset, layout, *values in fields:
        struct.pack_into(layout, data, data.index(marker) + offset, *values)
    return bytes(data)


@pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")
def test_hostile_headers_cost_little_memory(media, tmp_path):
    many = 30_000_000
    counts = (b"stsz", 8, ">II", 1, many), (b"stsc", 16, ">I", many), (b"stts", 12, ">I", many)
    wav = media.encode("wav", 0.1)
    files = [
        patched(media.encode("faststart", 0.1), *counts),
        patched(media.encode("m4a", 0.1), *counts),
        patched(media.encode("mov", 0.1), (b"stsc", 16, ">I", 2**31 - 1)),
        patched(media.encode("fragmented", 0.3), (b"trun", 4, ">II", 1, many)),
        patched(wav, (b"fmt ", 4, "<I", 2**32 - 2)),
        patched(wav, (b"fmt ", 10, "<H", 65535)),
        patched(wav, (b"fmt ", 12, "<I", 1)),
        patched(wav, (b"fmt ", 12, "<I", 2**32 - 1)),
        b"ID3\3\0\0\x7f\x7f\x7f\x7f",
        b"fLaC\0\xff\xff\xff",
    ]
    for index, data in enumerate(files):
        (tmp_path / f"{index}.bin").write_bytes(data)
    script = """
import pathlib, re, sys
from foretell.api.errors import InputError
from foretell.api.options import AudioFormat
from foretell.media.source import open_audio
from foretell.media.stream import decode_stream

for path in pathlib.Path(sys.argv[1]).iterdir():
    for live in (True, False):
        try:
            list(decode_stream([path.read_bytes()], AudioFormat()) if live else open_audio(path).chunks)
        except InputError:
            continue
        sys.exit(f"{path.name} was accepted")
print(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
"""
    result = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert result.stderr == ""
    assert int(result.stdout) < 200_000  # Kilobytes.
