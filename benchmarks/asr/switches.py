"""What each lossy feature and each precision costs in accuracy, and buys in time."""

from collections.abc import Sequence
from dataclasses import replace

from benchmarks.asr.corpus import Clip, error_rate
from benchmarks.asr.files import Side, race
from foretell import ModelOptions, TranscribeOptions, Transcriber


def switches(model: ModelOptions, clips: Sequence[Clip]) -> None:
    def side(transcriber: Transcriber, options: TranscribeOptions) -> Side:
        return lambda clip: (
            transcriber.transcribe(clip.path, replace(options, languages=(clip.language,))).text
        )

    with Transcriber(model) as default, Transcriber(replace(model, precision="fp32")) as exact:
        sides = {
            "defaults": side(default, TranscribeOptions()),
            "--no-retry": side(default, TranscribeOptions(retry=False)),
            "--window full": side(default, TranscribeOptions(window="full")),
            "--precision fp32": side(exact, TranscribeOptions()),
        }
        seconds, texts = race(clips, sides)
    print(f"{len(clips)} clips, one switch at a time")
    for name in sides:
        changed = sum(a != b for a, b in zip(texts[name], texts["defaults"], strict=True))
        print(
            f"  {name:18} time {seconds[name] / seconds['defaults']:5.2f}x"
            f"   errors {error_rate(clips, texts[name]):6.2f}%   text differs in {changed}"
        )
