"""A container's clock and its tracks, as each protocol gives them."""

import grpc
import pytest

from foretell import AudioFormat, Transcript
from foretell.api import wire
from foretell.api.v1 import speech_pb2 as pb
from foretell.api.v1.speech_pb2_grpc import SpeechServiceStub
from tests.containers import with_times, with_tracks
from tests.services.harness import MODEL
from tests.speech import SENTENCES, cut, load, samples, silence, spoken

ROUTE = "/v1/audio/transcriptions"


@pytest.fixture(scope="module")
def film():
    return with_tracks(
        [silence(3.6), samples(end=3.6)], [{"title": "Musique é\r\nX: 1"}, {"language": "eng"}]
    )


@pytest.fixture(params=["local", "local stream", "client", "client stream", "unary"])
def transcribe(request, server, own):
    def transcribe(data, track=None):
        audio_format = AudioFormat(track=track)
        if request.param == "unary":
            with grpc.insecure_channel(server.grpc_address) as channel:
                message = pb.TranscribeRequest(format=wire.encode(pb.AudioFormat, audio_format), audio=data)
                return wire.decode(Transcript, SpeechServiceStub(channel).Transcribe(message))
        engine = load(MODEL.model, MODEL.precision) if request.param.startswith("local") else own
        if request.param.endswith("stream"):
            return Transcript.from_events(engine.stream(cut(data, 50_000), audio_format))
        return engine.transcribe(data, audio_format=audio_format)

    return transcribe


def test_the_track_that_was_read_is_named_and_another_can_be_chosen(transcribe, film):
    default, chosen = transcribe(film), transcribe(film, 1)
    (warning,) = default.warnings
    assert (default.text, warning[:22]) == ("", "audio track 0 was read")
    assert (spoken(chosen.text), chosen.warnings) == (spoken(SENTENCES[0]), ())


def test_cues_follow_a_late_start_and_a_long_gap(transcribe):
    data = with_times(samples(end=7.5), lambda t: t + 5 + 600 * (t >= 3.5), video=0)
    segments = transcribe(data).segments
    assert 5 <= segments[0].start < 6
    assert 608 < next(s.start for s in segments if s.text.lower().startswith("it follows")) < 610


def test_openai_names_the_track_and_takes_another(http, film):
    def post(**fields):
        return http.post(ROUTE, files={"file": film}, data=fields)

    assert post().json()["warnings"][0].startswith("audio track 0 was read")
    assert "audio track 0 was read" in post(stream="true").text
    headers = post(response_format="srt").headers
    assert "1 (language 'eng'" in headers["Foretell-Warning"]
    assert "X" not in headers
    chosen = post(audio_track="1").json()
    assert (spoken(chosen["text"]), "warnings" in chosen) == (spoken(SENTENCES[0]), False)
    assert post(audio_track="2").status_code == 400
    assert post(audio_track="-1").json()["error"]["param"] == "audio_track"
