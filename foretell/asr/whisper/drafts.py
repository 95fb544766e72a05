"""Where an attempt's drafts come from: an earlier attempt, the fast decoder, or a smaller Whisper."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from foretell.asr.hybrid.decoder import Slot
from foretell.asr.hybrid.drafter import LatticeDrafter
from foretell.asr.hybrid.spelling import Role
from foretell.asr.segmenter import Utterance
from foretell.asr.whisper.model import Request, Whisper
from foretell.asr.whisper.reading import ends_in_loop, is_runaway
from foretell.asr.whisper.window import audio_positions, fitted_window
from foretell.decoding.draft import Draft, Drafter, Verdict
from foretell.decoding.drafters.hypothesis import HypothesisDrafter
from foretell.decoding.engine import Job, Meter
from foretell.models.whisper import WhisperState

# Whisper's count of spoken tokens stays under this line of the fast decoder's on training speech.
_EXTRA_SHARE, _EXTRA_TOKENS = 0.3, 4


@dataclass
class Drafts:
    """For one encoding of one utterance."""

    whisper: Whisper
    request: Request
    utterance: Utterance
    state: WhisperState
    language: str

    @cached_property
    def slots(self) -> list[Slot]:
        """Empty if there is no fast decoder for this text."""
        fast = self.whisper.fast
        if fast is None or self.language not in fast.languages or self.request.options.task != "transcribe":
            return []
        return fast.read(self.state.encoder_output[: audio_positions(len(self.utterance.samples))])

    def drafter(self, hypothesis: Sequence[int], settled: int, meter: Meter) -> Job[Drafter | None]:
        """For the text after the first `settled` tokens of `hypothesis`."""
        whisper, draft = self.whisper, self.request.options.draft
        start = len(whisper.vocabulary.prompt(self.request.context, self.language, "transcribe"))
        if draft == "auto" and whisper.small is not None and not hypothesis:
            hypothesis = yield from self._read_small(whisper.small, meter)
        earlier = HypothesisDrafter(hypothesis[settled:], start + settled)
        if draft == "none" or whisper.fast is None or draft == "hypothesis":
            return earlier if hypothesis[settled:] and draft != "none" else None
        if hypothesis and draft == "auto":
            return _Relay(earlier, self, start)
        began = time.perf_counter()
        slots = self.slots
        meter.decode_seconds += time.perf_counter() - began
        return LatticeDrafter(slots, whisper.fast.spelling, start) if slots else None

    def is_runaway(self, tokens: list[int]) -> bool:
        """A loop with more words than the fast decoder heard, or too long for anyone to have spoken it.

        This asks the fast decoder whatever `draft` says, so that the text does not depend on that option.
        """
        if not ends_in_loop(tokens):
            return False
        if self.whisper.fast is not None and self.slots:
            spoken = sum(self.whisper.fast.spelling.role(token) is Role.SPOKEN for token in tokens)
            if spoken > (1 + _EXTRA_SHARE) * sum(slot.real for slot in self.slots) + _EXTRA_TOKENS:
                return True
        return is_runaway(tokens, self.utterance.seconds)

    def _read_small(self, small: Whisper, meter: Meter) -> Job[list[int]]:
        """All of its time counts as drafting, and none of its tokens or passes as the target's."""
        if self.language not in small.vocabulary.languages:
            return []
        yield None  # the meter is brought up to date at each yield
        before, samples = replace(meter), self.utterance.samples
        state = yield from small.hear(samples, fitted_window(len(samples)))
        try:
            drafts = Drafts(small, self.request, self.utterance, state, self.language)
            drafter = yield from drafts.drafter((), 0, meter)
            generation = yield from small.write(
                state, self.request, self.language, drafter=drafter, should_stop=ends_in_loop
            )
        finally:
            small.decoder.release(state)
            meter.tokens, meter.passes = before.tokens, before.passes
            meter.decode_seconds = before.decode_seconds + meter.seconds - before.seconds
        return generation.output[:-1]


class _Relay:
    """An earlier hypothesis, and then the lattice, which is read only if the text goes well past that."""

    def __init__(self, earlier: HypothesisDrafter, drafts: Drafts, start: int) -> None:
        self._earlier, self._drafts, self._start = earlier, drafts, start
        self._lattice: LatticeDrafter | None = None
        self._passes_beyond = 0

    def propose(self, tokens: Sequence[int], limit: int) -> Draft:
        if self._lattice is None:
            draft, fast = self._earlier.propose(tokens, limit), self._drafts.whisper.fast
            self._passes_beyond += not draft
            if self._passes_beyond < 2 or fast is None:
                return draft
            self._lattice = LatticeDrafter(self._drafts.slots, fast.spelling, self._start)
        return self._lattice.propose(tokens, limit)

    def observe(self, verdict: Verdict) -> None:
        """Both drafters follow the output."""
