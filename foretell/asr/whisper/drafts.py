"""Where Whisper's drafts come from: an earlier hypothesis, the fast decoder, or a smaller Whisper.

The fast decoder is the drafter of hybrid decoding (`asr/hybrid`). It is non-autoregressive, and outputs a
lattice of candidate tokens for the whole utterance.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from foretell.asr.hybrid.decoder import Slot, TokenRole
from foretell.asr.hybrid.drafter import LatticeDrafter
from foretell.asr.segmenter import Utterance
from foretell.asr.whisper.audio import audio_positions, fitted_window
from foretell.asr.whisper.model import DecodingOptions, Guard, Whisper
from foretell.asr.whisper.result import ends_in_loop, is_runaway
from foretell.decoding.draft import Draft, Drafter, Verdict
from foretell.decoding.drafters.hypothesis import HypothesisDrafter
from foretell.decoding.jobs import Job, Meter
from foretell.models.whisper import WhisperState

# On training speech, Whisper's count of spoken tokens stays under 1.3 times the fast decoder's, plus 4.
_TOKEN_COUNT_SLOPE, _TOKEN_COUNT_OFFSET = 1.3, 4


@dataclass
class DraftSources:
    """The drafters that are available for one encoded utterance."""

    whisper: Whisper
    options: DecodingOptions
    utterance: Utterance
    state: WhisperState
    language: str

    @cached_property
    def lattice(self) -> list[Slot]:
        """The fast decoder's guesses. It is empty if there is none for this language and task."""
        fast = self.whisper.fast_decoder
        if fast is None or self.language not in fast.languages or self.options.request.task != "transcribe":
            return []
        return fast.decode(self.state.encoder_output[: audio_positions(len(self.utterance.samples))])

    def drafter(self, hypothesis: Sequence[int], meter: Meter, settled: int = 0) -> Job[Drafter | None]:
        """The drafter that the `draft` option asks for, for the text after `settled` tokens."""
        whisper, draft = self.whisper, self.options.request.draft
        if draft == "none":
            return None
        start = len(whisper.tokenizer.initial_tokens(self.options.prompt, self.language, "transcribe"))
        if draft == "auto" and whisper.draft_model is not None and not hypothesis:
            hypothesis = yield from self._run_draft_model(whisper.draft_model, meter)
        earlier = HypothesisDrafter(hypothesis[settled:], start + settled)
        if whisper.fast_decoder is None or draft == "hypothesis":
            return earlier if hypothesis[settled:] else None
        if hypothesis and draft == "auto":
            return _HypothesisThenLattice(earlier, self, start)
        began = time.perf_counter()
        lattice = self.lattice
        meter.decode_seconds += time.perf_counter() - began
        return LatticeDrafter(lattice, whisper.fast_decoder.roles, start) if lattice else None

    def is_runaway(self, tokens: list[int]) -> bool:
        """Whether a loop has more words than the fast decoder found, or than anyone could have spoken.

        This asks the fast decoder whatever `draft` says, so that the text does not depend on that option.
        """
        if not ends_in_loop(tokens):
            return False
        if (fast := self.whisper.fast_decoder) is not None and self.lattice:
            spoken = sum(fast.roles.role(token) is TokenRole.SPOKEN for token in tokens)
            if (
                spoken
                > _TOKEN_COUNT_SLOPE * sum(slot.presence for slot in self.lattice) + _TOKEN_COUNT_OFFSET
            ):
                return True
        return is_runaway(tokens, self.utterance.seconds)

    def _run_draft_model(self, model: Whisper, meter: Meter) -> Job[list[int]]:
        """The smaller Whisper's text. Its time counts as drafting, and its tokens and passes do not count."""
        if self.language not in model.tokenizer.language_tokens:
            return []
        yield None  # the meter is brought up to date at each yield
        before, samples = replace(meter), self.utterance.samples
        state = yield from model.encode(samples, fitted_window(len(samples)))
        try:
            sources = DraftSources(model, self.options, self.utterance, state, self.language)
            drafter = yield from sources.drafter((), meter)
            generation = yield from model.generate(
                state, self.options, self.language, drafter, Guard(ends_in_loop)
            )
        finally:
            model.decoder.release(state)
            meter.tokens, meter.passes = before.tokens, before.passes
            meter.decode_seconds = before.decode_seconds + meter.seconds - before.seconds
        return generation.output[:-1]


class _HypothesisThenLattice:
    """Drafts from an earlier hypothesis. The fast decoder runs only if the text goes well past its end."""

    def __init__(self, earlier: HypothesisDrafter, sources: DraftSources, start: int) -> None:
        self._earlier, self._sources, self._start = earlier, sources, start
        self._lattice: LatticeDrafter | None = None
        self._empty_drafts = 0

    def propose(self, tokens: Sequence[int], limit: int) -> Draft:
        if self._lattice is None:
            draft, fast = self._earlier.propose(tokens, limit), self._sources.whisper.fast_decoder
            self._empty_drafts += not draft
            if self._empty_drafts < 2 or fast is None:
                return draft
            self._lattice = LatticeDrafter(self._sources.lattice, fast.roles, self._start)
        return self._lattice.propose(tokens, limit)

    def observe(self, verdict: Verdict) -> None:
        if self._lattice is not None:  # the hypothesis needs only the output, which `propose` is given
            self._lattice.observe(verdict)
