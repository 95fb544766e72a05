"""The live streams that a server carries, what a crowd does to it, and where its processor time goes."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.serving import inputs
from foretell import OverloadedError, TranscribeOptions
from foretell.client.load import generator, playlist
from foretell.client.load.results import Percentiles, Targets, Timeline

_PAUSE = 1.0  # after each recording, as in `foretell load`
_PROBE_CALLERS = 64


@dataclass(frozen=True)
class Live:
    server: inputs.Serving
    clips: Sequence[bytes]
    seconds: float

    def level(self, streams: int) -> bool:
        """One run of `foretell load`. Returns whether it met the targets."""
        others = self.server.processes()
        replicas = [process for process in others if "ServeReplica:asr" in process.cmdline()[0]]
        before, began = [*map(inputs.processor_seconds, (replicas, others))], time.monotonic()
        level = generator.measure(self.server.grpc, self.clips, streams, self.seconds)
        inside, whole = (
            inputs.processor_seconds(p) - then for p, then in zip((replicas, others), before, strict=True)
        )
        misses = level.misses(Targets()) + ["the generator fell behind"] * (not level.valid)
        print(
            f"  {streams} streams: finals p95 {level.final.p95:.2f} s, worst gap {level.gap.worst:.2f} s;"
            f" {whole / (time.monotonic() - began):.2f} cores, {1 - inside / whole:.1%} outside the replica;"
            f" {', '.join(misses) or 'met'}",
            flush=True,
        )
        return not misses

    def capacity(self, streams: int, most: int = _PROBE_CALLERS) -> int:
        """The most streams that meet the targets, found by stepping from a guess."""
        met, missed = 0, most + 1
        while missed - met > 1:
            met, missed = (streams, missed) if self.level(streams) else (met, streams)
            step = max(round(streams / 8), 1)
            bisect = met and missed <= most
            streams = (
                (met + missed) // 2 if bisect else min(met + step, most) if met else max(missed - step, 1)
            )
        return met

    def admitted(self) -> int:
        """How many of a crowd that stays for two seconds are let in."""
        return _PROBE_CALLERS - len(asyncio.run(self._crowd(_PROBE_CALLERS, 2))[1])

    def crowd(self, callers: int) -> None:
        finals, refusals = asyncio.run(self._crowd(callers, self.seconds))
        delays = Percentiles.of(finals)
        print(
            f"  {callers} callers at once: {callers - len(refusals)} admitted, finals p95 {delays.p95:.2f}"
            f" s of {delays.count}; the slowest refusal took {max(refusals, default=0):.2f} s",
            flush=True,
        )

    async def _crowd(self, callers: int, seconds: float) -> tuple[list[float], list[float]]:
        timeline, refusals = [Timeline() for _ in range(callers)], []

        async def call(number: int) -> None:
            messages = playlist.messages(playlist.rotation(self.clips, number, callers), seconds, _PAUSE)
            began = time.monotonic()
            try:
                await generator.play(
                    self.server.grpc, messages, seconds + _PAUSE, TranscribeOptions(), timeline[number]
                )
            except OverloadedError:
                refusals.append(time.monotonic() - began)

        await asyncio.gather(*map(call, range(callers)))
        return [delay for each in timeline for delay in each.finals], refusals
