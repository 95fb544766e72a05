"""`foretell load`."""

from dataclasses import asdict, dataclass

from foretell.api.options import TranscribeOptions
from foretell.api.schema import REQUIRED, Option, option
from foretell.cli import files, terminal
from foretell.cli.command import Command
from foretell.cli.output import Output, ReportFormat
from foretell.client.load.generator import measure
from foretell.client.load.playlist import read_clips
from foretell.client.load.results import Capacity, Level, Percentiles, Targets, search


@dataclass(frozen=True, kw_only=True)
class LoadCommand(Command):
    finishes_output = True

    inputs: tuple[str, ...] = option(REQUIRED, "Recordings of speech to play.", flag="FILE", is_path=True)
    server: str = option(REQUIRED, "A server of your own.", metavar="HOST:PORT")
    streams: int | None = option(
        None, "Live streams at once.", unset="find the most that meet the targets", ge=1
    )
    seconds: float = option(60.0, "How long each stream plays, at each level.")
    cores: float | None = option(None, "The server's cores or GPUs, by which the streams are divided.", gt=0)
    format: ReportFormat = option("text", "What to print.")
    targets: Targets

    @classmethod
    def flags(cls) -> dict[str, Option]:
        return super().flags() | {"languages": TranscribeOptions.declared()["languages"]}

    def run(self) -> int:
        """Succeed if the result is valid and some level met the targets."""
        files.protect_inputs(self.inputs)
        options, output = TranscribeOptions.from_values(self.given), Output(self.format)
        levels: list[Level] = []
        output.fields = self._fields(Capacity((), self.targets))

        def run_level(streams: int) -> Level:
            """Each level is reported as it ends, so that an interrupted search keeps it."""
            terminal.say(f"Playing {_streams(streams)} for {self.seconds:g} s...")
            levels.append(level := measure(self.server, clips, streams, self.seconds, options))
            output.fields = self._fields(Capacity(tuple(levels), self.targets))
            lines = [terminal.plain(line) for line in self._report(level)]
            output.write_text("\n".join(lines) + "\n")
            if self.format == "json":
                terminal.say(lines[0])
            return level

        with output.closed_on_interrupt():
            clips = read_clips(self.inputs, self.seconds)
            if self.streams is None:
                capacity = search(run_level, self.targets)
            else:
                capacity = Capacity((run_level(self.streams),), self.targets)
            output.fields = self._fields(capacity)
            output.write_text(self._conclusion(capacity) + "\n")
            output.close()
        return 0 if capacity.valid and capacity.streams else 1

    def _report(self, level: Level) -> list[str]:
        misses = level.misses(self.targets)
        verdict = f"missed the targets: {', '.join(misses)}" if misses else "met the targets"
        return [
            f"{_streams(level.streams)}: {verdict if level.valid else 'not valid'}",
            f"  end of speech to final, with the endpoint pause: {_percentiles(level.final)}",
            f"  gaps between partials, from start to end of speech: {_percentiles(level.gap)}",
            f"  the generator's own lag: {_percentiles(level.lag)}",
            f"  {level.refused} refused, {len(level.errors)} failed",
            *(f"  error: {message}" for message in dict.fromkeys(level.errors)),
        ]

    def _conclusion(self, capacity: Capacity) -> str:
        if not capacity.valid:
            advice = "Run it on a machine with a core to spare."
            return f"The result is not valid: the generator itself fell behind. {advice}"
        final, partial = self.targets.final_seconds, self.targets.partial_seconds
        targets = f"p95 to the final within {final:g} s and a partial every {partial:g} s"
        if not capacity.streams:
            return f"The server does not carry {_streams(self.streams or 1)} with {targets}."
        share = f" ({capacity.streams / self.cores:.3g} per core or GPU)" if self.cores else ""
        bound = "at most" if self.streams is None else "at least"
        return f"The server carries {bound} {_streams(capacity.streams)}{share} with {targets}."

    def _fields(self, capacity: Capacity) -> dict[str, object]:
        return {
            "streams": capacity.streams,
            "streams_per_core": capacity.streams / self.cores if self.cores else None,
            "valid": capacity.valid,
            "seconds": self.seconds,
            "targets": asdict(self.targets),
            "levels": [
                {**asdict(level), "valid": level.valid, "misses": level.misses(self.targets)}
                for level in capacity.levels
            ],
        }


def _streams(count: int) -> str:
    return f"{count} stream{'' if count == 1 else 's'}"


def _percentiles(times: Percentiles | None) -> str:
    if times is None:
        return "none"
    return f"p50 {times.p50:.2f} s, p95 {times.p95:.2f} s, worst {times.worst:.2f} s, of {times.count}"
