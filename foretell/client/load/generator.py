"""Plays live streams to a server, all from one event loop."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Iterator, Sequence

from foretell.api.errors import ForetellError, OptionError, OverloadedError, UnavailableError
from foretell.api.options import TranscribeOptions
from foretell.client.client import AsyncClient
from foretell.client.load import playlist
from foretell.client.load.results import Level, Percentiles, Timeline

MAX_STREAMS = 10_000

_PAUSE_MARGIN = 0.4  # silence beyond the endpoint pause, so that the server ends each utterance by itself
_FINISH_TIMEOUT = 30.0  # seconds that a server may take to finish a stream after its audio
_LAG_INTERVAL = 0.05


def measure(
    address: str,
    clips: Sequence[bytes],
    streams: int,
    seconds: float,
    options: TranscribeOptions = TranscribeOptions(),
) -> Level:
    """Play `clips`, from `playlist.read_clips`, on `streams` connections for `seconds` each.

    It raises if the server cannot be reached or refuses the options. Later faults are part of the result.
    """
    playlist.check_seconds(seconds)
    if not 1 <= streams <= MAX_STREAMS:
        raise OptionError(f"streams must be between 1 and {MAX_STREAMS}, not {streams}")
    if not clips:
        raise OptionError("a load needs at least one recording")
    return asyncio.run(_measure(address, clips, streams, seconds, options))


async def _measure(
    address: str, clips: Sequence[bytes], streams: int, seconds: float, options: TranscribeOptions
) -> Level:
    pause = options.endpoint_seconds + _PAUSE_MARGIN
    timelines = [Timeline() for _ in range(streams)]

    async def run(number: int) -> ForetellError | None:
        await asyncio.sleep(playlist.start_delay(clips, number, streams, seconds, pause))
        messages = playlist.messages(playlist.rotation(clips, number, streams), seconds, pause)
        try:
            await play(address, messages, seconds + pause, options, timelines[number])
        except ForetellError as error:
            return error
        return None

    # A short silence finds a wrong address or option at once, and lets the last run's streams leave.
    with contextlib.suppress(OverloadedError):
        await play(address, iter([bytes(playlist.MESSAGE_BYTES)] * 5), 0.5, options, Timeline())
    lags: list[float] = []
    lag_task = asyncio.create_task(_measure_lag(lags))
    try:
        failures = [error for error in await asyncio.gather(*map(run, range(streams))) if error]
    finally:
        lag_task.cancel()
    return Level(
        streams=streams,
        final=Percentiles.of(delay for timeline in timelines for delay in timeline.finals),
        gap=Percentiles.of(gap for timeline in timelines for gap in timeline.gaps),
        lag=Percentiles.of(lags),
        refused=sum(isinstance(error, OverloadedError) for error in failures),
        errors=tuple(str(error) for error in failures if not isinstance(error, OverloadedError)),
    )


async def play(
    address: str, messages: Iterator[bytes], seconds: float, options: TranscribeOptions, timeline: Timeline
) -> None:
    """One stream. Its speaker waits neither to be admitted nor to be read: both count as delay."""
    began = time.monotonic()

    async def paced_messages() -> AsyncIterator[bytes]:
        sent = 0
        for message in messages:
            sent += len(message)
            await asyncio.sleep(began + sent / playlist.BYTES_PER_SECOND - time.monotonic())
            yield message

    try:
        async with (
            asyncio.timeout(seconds + _FINISH_TIMEOUT),
            AsyncClient(address, resume_seconds=0) as client,
            client.stream(paced_messages(), playlist.FORMAT, options) as events,
        ):
            async for event in events:
                timeline.record(event, time.monotonic() - began)
    except TimeoutError:
        raise UnavailableError(
            f"the server at {address} had not finished a stream {_FINISH_TIMEOUT:g} s after its audio"
        ) from None


async def _measure_lag(lags: list[float]) -> None:
    """Record how late this loop's timers fire. Unlike a late message, that is never the server's doing."""
    while True:
        due = time.monotonic() + _LAG_INTERVAL
        await asyncio.sleep(_LAG_INTERVAL)
        lags.append(max(time.monotonic() - due, 0.0))
