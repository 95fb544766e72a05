"""Measure the subtitles of a folder of recordings, beside those that a cue for each segment would give."""

import argparse
import statistics
import textwrap
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from foretell import ModelOptions, TranscribeOptions, Transcriber, Transcript
from foretell.cli.folders import AUDIO, VIDEO, find_inputs
from foretell.media.cues import Cue, CueBuilder, SubtitleOptions
from foretell.media.phrases import WORD, break_cost, columns


def built_cues(transcript: Transcript) -> list[Cue]:
    builder = CueBuilder()
    builder.add_speech(transcript.segments, transcript.words)
    return builder.flush(transcript.duration)


def segment_cues(transcript: Transcript) -> list[Cue]:
    return [
        Cue(
            round(s.start * 1000),
            round(s.end * 1000),
            {0: textwrap.wrap(s.text, SubtitleOptions.max_line_width)},
        )
        for s in transcript.segments
    ]


def figures(files: Sequence[Sequence[Cue]]) -> dict[str, str]:
    def share(flags: Sequence[bool]) -> str:
        return f"{sum(flags)} of {len(flags)}"

    cues = [cue for file in files for cue in file]
    seconds = [max(cue.end - cue.start, 1) / 1000 for cue in cues]
    speeds = [columns(" ".join(cue.lines[0])) / time for cue, time in zip(cues, seconds, strict=True)]
    pairs = [cue.lines[0] for cue in cues if len(cue.lines[0]) == 2]
    balance = [min(map(columns, pair)) / max(map(columns, pair)) for pair in pairs]
    breaks = [
        break_cost(before.split()[-1], after.split()[0], "en")
        for file in files
        for before, after in pairwise(line for cue in file for line in cue.lines[0])
    ]
    return {
        "cues under 0.83 s": share([time < 0.83 for time in seconds]),
        "cues over 7 s or two lines": share([c.end - c.start > 7000 or len(c.lines[0]) > 2 for c in cues]),
        "cues that overlap the next": share([a.end > b.start for file in files for a, b in pairwise(file)]),
        "characters a second, median": f"{statistics.median(speeds):.1f}",
        **{
            f"cues over {limit} a second": share([speed > limit for speed in speeds])
            for limit in (17, 20, 25)
        },
        "two lines, one of one word": share([any(" " not in line for line in pair) for pair in pairs]),
        "shorter line / longer, median": f"{statistics.median(balance or [1]):.2f}",
        "breaks after a function word": share([cost > WORD for cost in breaks]),
    }


def report(transcripts: Sequence[Transcript]) -> None:
    print(f"{len(transcripts)} recordings, {sum(each.duration for each in transcripts) / 60:.1f} minutes")
    before, after = (figures([*map(make, transcripts)]) for make in (segment_cues, built_cues))
    print(f"  {'':32}{'by segment':>12}{'foretell':>12}")
    for name in before:
        print(f"  {name:32}{before[name]:>12}{after[name]:>12}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.subtitles", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model")
    arguments = parser.parse_args()
    with Transcriber(ModelOptions(model=arguments.model)) as transcriber:
        print(transcriber.info)
        inputs = find_inputs([str(arguments.folder)], "recordings", AUDIO | VIDEO, None)
        report([transcriber.transcribe(each.name, TranscribeOptions(words=True)) for each in inputs])


if __name__ == "__main__":
    main()
