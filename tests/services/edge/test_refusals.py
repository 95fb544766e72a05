"""Which calls the front door refuses without asking a replica."""

import asyncio

import pytest

from foretell import InputError, OverloadedError
from foretell.api.status import Status
from foretell.services.config import ServerOptions
from foretell.services.edge import front_door
from foretell.services.edge.refusals import HOLD_SECONDS, IN_A_ROW, Refusals
from foretell.services.tunnel import Replies

FULL = Status.from_error(OverloadedError("full"))
BAD = Status.from_error(InputError("bad"))


class Door:
    """A front door on a clock that stands still, whose replicas give the answer that each call names."""

    def __init__(self):
        self.now, self.asked, self.front = 0.0, 0, None

    def relay(self, answer, dial, *, tap, **options):
        door = self

        class Relay:
            async def run(self):
                door.asked += 1
                if isinstance(answer, Status):
                    return answer
                tap(Replies(opened=True))
                return await answer

        return Relay()

    async def call(self, answer, method="StreamTranscribe"):
        self.front = self.front or front_door.FrontDoor(ServerOptions(), (), "127.0.0.1:0")
        return await self.front._relay(answer, "foretell.v1.SpeechService", method, {}, "id")

    async def crowd(self, answer=FULL, method="StreamTranscribe"):
        """How many of 50 calls reach a replica."""
        before = self.asked
        assert [await self.call(answer, method) for _ in range(50)] == [answer] * 50
        return self.asked - before


@pytest.fixture
def door(monkeypatch):
    door = Door()
    monkeypatch.setattr(front_door, "Relay", door.relay)
    monkeypatch.setattr(front_door, "Refusals", lambda: Refusals(lambda: door.now))
    return door


def test_refused_calls_reach_the_replica_only_now_and_then(door):
    async def run():
        counts = [await door.crowd(), await door.crowd(), await door.crowd(method="Transcribe")]
        door.now += HOLD_SECONDS
        return [*counts, await door.crowd()]

    assert asyncio.run(run()) == [IN_A_ROW, 0, IN_A_ROW, 1]


def test_bad_requests_hold_no_one_back(door):
    assert asyncio.run(door.crowd(BAD)) == 50


@pytest.mark.parametrize("cancelled", [False, True])
def test_an_admitted_call_ends_the_hold_as_it_starts_and_as_it_ends(door, cancelled):
    async def run():
        await door.crowd()
        door.now += HOLD_SECONDS
        call = asyncio.create_task(door.call(end := asyncio.Future()))
        await asyncio.sleep(0)
        during = await door.crowd()
        call.cancel() if cancelled else end.set_result(FULL)
        await asyncio.wait([call])
        return during, await door.crowd()

    assert asyncio.run(run()) == (IN_A_ROW, IN_A_ROW)
