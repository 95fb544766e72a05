"""Measure turn-taking. Every time is a position in the audio, so the machine's speed does not matter."""

import argparse
import contextlib
import random
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np

from benchmarks.asr.corpus import read_clips
from foretell import AudioFormat, Final, ModelOptions, SpeechStarted, TranscribeOptions, Transcriber
from foretell.api.options import SAMPLE_RATE
from foretell.asr.vad import FRAME
from foretell.media.source import read_samples
from foretell.pipelines.channel import ChannelTranscriber

FORMAT = AudioFormat(encoding="f32le")


@dataclass
class Run:
    starts: list[float]
    finals: list[tuple[Final, float]]
    """Those with text, each with the position at which its endpoint was decided."""


def run(transcriber: Transcriber, samples: np.ndarray, *, semantic: bool) -> Run:
    """Partials and unneeded early finals are left out, since they change no final."""
    decided, submit = {}, ChannelTranscriber._submit_final

    def record(channel, utterance, following):
        decided[utterance.end / SAMPLE_RATE] = channel.position / SAMPLE_RATE
        submit(channel, utterance, following)

    options = TranscribeOptions(speech_events=True, semantic_endpoint=semantic, words=True)
    patches = {"_submit_final": record, "update_partial": mock.DEFAULT, "_update_early_final": mock.DEFAULT}
    with mock.patch.multiple(ChannelTranscriber, **patches):
        events = list(transcriber.stream(frames(samples), FORMAT, options))
    finals = [(event, decided[event.end]) for event in events if isinstance(event, Final) and event.text]
    # A start that only its final revealed came no sooner than that final.
    return Run([decided.get(e.end, e.end) for e in events if isinstance(e, SpeechStarted)], finals)


def frames(samples: np.ndarray) -> Iterator[bytes]:
    return (samples[at : at + FRAME].tobytes() for at in range(0, len(samples), FRAME))


def print_starts(label: str, delays: Sequence[float]) -> None:
    middle, high = np.percentile(delays, [50, 90], method="higher")
    within = sum(delay <= 0.25 for delay in delays)
    print(f"  {label}: median {middle:.2f} s, p90 {high:.2f} s; {within} of {len(delays)} within 0.25 s")


def meetings(transcriber: Transcriber, folder: Path) -> None:
    """A final is within a turn if a speaker's label runs from before its end to 0.5 s after it."""
    within, ends, on_time, delays, word_delays = [0, 0], 0, 0, [], []
    for path in sorted(folder.glob("*.rttm")):
        rows = [line.split() for line in path.read_text().splitlines()]
        turns = [(float(row[3]), float(row[3]) + float(row[4])) for row in rows]
        samples = read_samples(path.with_suffix(".wav"))
        runs = [run(transcriber, samples, semantic=semantic) for semantic in (False, True)]
        for index, each in enumerate(runs):
            for final, decided in each.finals:
                if decided >= len(samples) / SAMPLE_RATE:
                    continue  # The recording's end cut it.
                if any(start < final.words[-1].start and end > final.end + 0.5 for start, end in turns):
                    within[index] += 1
                elif index == 0:
                    ends += 1
                    on_time += any(abs(other - decided) < 0.1 for _, other in runs[1].finals)
        for final, _ in runs[1].finals:
            word_delays += [min(at for at in runs[1].starts if at > final.start) - final.words[0].start]
        for start, _ in turns:
            if start > 0 and not any(other < start < end + 1 for other, end in turns):
                delays.append(min((at - start for at in runs[0].starts if at > start - 0.2), default=np.inf))
    print(f"Meetings\n  finals within a turn: {within[0]} by pause, {within[1]} semantic")
    print(f"  finals at a turn's end that are no later: {on_time} of {ends}")
    print_starts("start event after a labelled start that follows 1 s of silence", delays)
    print_starts("start event after a final's first word", word_delays)


def sentences(transcriber: Transcriber, folder: Path, count: int) -> None:
    """Each is read whole, and then cut off after a random word, as if the speaker hesitated there."""
    choice, delays, prompt, held = random.Random(0), [], [], []

    def waited(samples: np.ndarray) -> tuple[Run, bool]:
        result = run(transcriber, np.pad(samples, (0, 3 * SAMPLE_RATE)), semantic=True)
        return result, bool(result.finals) and result.finals[-1][1] - result.finals[-1][0].end > 1

    for clip in read_clips(folder, count):
        result, late = waited(samples := clip.samples())
        prompt.append(not late)
        # The onset is the first 0.1 s whose every 10 ms is within 25 dB of the loudest.
        levels = samples[: len(samples) // 160 * 160].reshape(-1, 160).std(axis=1)
        onset = np.convolve(levels > levels.max() / 17.8, np.ones(10), "valid").argmax() / 100
        delays += [at - onset for at in result.starts[:1]]
        if result.finals and len(words := result.finals[0][0].words) > 3:
            at = choice.randrange(1, len(words) - 1)
            held.append(waited(samples[: round((words[at].end + words[at + 1].start) / 2 * SAMPLE_RATE)])[1])
    print(f"Read sentences\n  finished, and no later: {sum(prompt)} of {len(prompt)}")
    print(f"  cut off after a random word, and waited for: {sum(held)} of {len(held)}")
    print_starts("start event after the onset", delays)


def noises(transcriber: Transcriber, folder: Path) -> None:
    """With every partial that a machine of unlimited speed would make."""

    def patiently(samples: np.ndarray) -> Iterator[bytes]:
        for frame in frames(np.pad(samples, SAMPLE_RATE)):
            yield frame
            while transcriber._engine._scheduler.tasks:
                time.sleep(0.002)

    started, silent = [], 0
    for path in sorted(folder.iterdir()):
        options = TranscribeOptions(speech_events=True)
        with contextlib.closing(transcriber.stream(patiently(read_samples(path)), FORMAT, options)) as stream:
            events = list(stream)
        if not any(isinstance(event, Final) and event.text for event in events):
            silent += 1
            started += [path.stem] * any(isinstance(event, SpeechStarted) for event in events)
    print(
        f"Non-speech\n  clips with a start event, of the {silent} that give no text: {len(started)}", *started
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.turns", description=__doc__)
    parser.add_argument("--meetings", type=Path, help="a folder of WAV files, each with its .rttm")
    parser.add_argument("--sentences", type=Path, help="a folder with a manifest.jsonl")
    parser.add_argument("--count", type=int, default=60, help="how many of the sentences")
    parser.add_argument("--noises", type=Path, help="a folder of recordings without speech")
    parser.add_argument("--model")
    arguments = parser.parse_args()
    with Transcriber(ModelOptions(model=arguments.model)) as transcriber:
        print(transcriber.info)
        if arguments.meetings:
            meetings(transcriber, arguments.meetings)
        if arguments.sentences:
            sentences(transcriber, arguments.sentences, arguments.count)
        if arguments.noises:
            noises(transcriber, arguments.noises)


if __name__ == "__main__":
    main()
