"""Admission and the limit on lag, with a stand-in for the model."""

from types import SimpleNamespace
from unittest import mock

import pytest

from foretell import Final, ModelOptions, OverloadedError, Partial, Stats, UnavailableError
from foretell.services.apps.recognition import Recognition
from foretell.services.config import Application, Limits, Scaling

SPAN = {"start": 0, "end": 1}


def final(lag):
    return Final(text="a", language="en", confidence=1, segments=(), words=(), stats=Stats(), lag=lag, **SPAN)


def recognition(**scaling):
    def stream(events, *_, **__):
        return mock.MagicMock(with_progress=lambda: events, **{"__exit__.return_value": False})

    transcriber = SimpleNamespace(info=SimpleNamespace(threads=4, device="cpu"), stream=stream)
    application = Application(
        "asr", ModelOptions(), Scaling(max_calls=32, **scaling), Limits(lag_seconds=10), ()
    )
    return Recognition(transcriber, "a", application)


def run(service, events, sent=None, **options):
    call = mock.Mock(send=lambda message, event: sent is None or sent.append(event))
    service.stream(call, events, None, None, lambda event: event, **options)


def test_a_stream_past_its_lag_ends_only_after_a_final():
    events = [final(9), Partial(settled="", tentative="b", lag=12, **SPAN), final(11), final(0)]
    with pytest.raises(UnavailableError, match="resume"):
        run(recognition(), events, sent := [])
    assert sent == events[:3]


@pytest.mark.parametrize(
    ("scaling", "lag", "cause"), [({"max_streams": 1}, 0, "limit of 1"), ({}, 6, "behind")]
)
def test_a_full_or_lagging_replica_refuses_live_streams_but_not_files(scaling, lag, cause):
    def events():
        yield final(lag)
        with pytest.raises(OverloadedError, match=cause):
            run(service, [])
        run(service, [final(0)], sent, live=False)

    service, sent = recognition(**scaling), []
    run(service, events())
    run(service, [final(0)], sent)
    assert (len(sent), service.occupancy) == (2, 0)
