"""Decoding with each drafter beside plain decoding, on files."""

from collections import defaultdict
from collections.abc import Sequence

from benchmarks import intervals
from benchmarks.asr.corpus import Clip
from benchmarks.asr.files import Side, race
from foretell import Stats, TranscribeOptions, Transcriber


def drafting(transcriber: Transcriber, clips: Sequence[Clip]) -> None:
    stats: dict[str, list[Stats]] = defaultdict(list)

    def side(draft: str) -> Side:
        def transcribe(clip: Clip) -> str:
            transcript = transcriber.transcribe(clip.path, TranscribeOptions(draft=draft))
            stats[draft].append(transcript.stats)
            return transcript.text

        return transcribe

    seconds, texts = race(clips, {draft: side(draft) for draft in ("auto", "none")})
    times = [(a.decode_seconds, b.decode_seconds) for a, b in zip(stats["none"], stats["auto"], strict=True)]
    print(f"{len(clips)} clips, drafted by {transcriber.info.drafter}")
    print(f"  decoding, drafter included: {intervals.ratio(times)}x")
    print(f"  tokens a pass: {intervals.ratio([(s.tokens, s.passes) for s in stats['auto']])}")
    print(f"  all work: {seconds['none'] / seconds['auto']:.2f}x")
    print(f"  text differs in {sum(a != b for a, b in zip(texts['auto'], texts['none'], strict=True))}")
