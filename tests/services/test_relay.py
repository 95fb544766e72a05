"""Which messages the front door holds back. Its timers are set never to fire."""

import asyncio
from types import SimpleNamespace

import pytest

from foretell import Cancel, Frame, Question
from foretell.media.wire import encode_input
from foretell.services import relay, vlm
from foretell.services.tunnel import Replies, Requests


@pytest.mark.parametrize("urgent", [Question(), Cancel()])
def test_frames_wait_for_company_but_questions_and_cancels_do_not(monkeypatch, urgent):
    monkeypatch.setattr(relay, "LINGER_SECONDS", 3600)
    messages = [encode_input(item).SerializeToString() for item in (Frame(b"a", 1), Frame(b"b", 2), urgent)]

    async def first_batch():
        inbound, outbound = asyncio.Queue(), asyncio.Queue()
        replies = asyncio.Queue()
        replies.put_nowait(Replies().SerializeToString())
        upstream = SimpleNamespace(write=outbound.put, read=replies.get, cancel=lambda: None)
        fields = {"idle_seconds": 3600, "request_id": "a", "tap": lambda _: None}
        patient = vlm.ROUTES[0].patient["Watch"]
        running = relay.Relay(
            SimpleNamespace(read=inbound.get), upstream, patient_field=patient, **fields
        ).run()
        task = asyncio.create_task(running)
        for message in messages:
            inbound.put_nowait(message)
            for _ in range(20):
                await asyncio.sleep(0)
        task.cancel()
        return Requests.unpack(outbound.get_nowait())

    assert asyncio.run(first_batch()) == Requests(messages)
