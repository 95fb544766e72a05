"""One sentence's work on the model's thread: tokens, and sound as soon as there are enough of them."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from foretell.api.errors import InputError, ModelError
from foretell.api.speak import SpeakOptions
from foretell.decoding.draft import Draft
from foretell.decoding.engine import Decode, Job, Meter, when_free
from foretell.decoding.generation import Generation, StopPolicy
from foretell.decoding.loop import DecodeLoop, measure_cost
from foretell.kernels import Sampling, rng
from foretell.tts.codecs.codec import Codec
from foretell.tts.drafts import Drafts
from foretell.tts.layout import Said
from foretell.tts.model import STOP, SpeechModel
from foretell.tts.reading import read_aloud

# Seconds. Speech takes about 0.07 for each letter, and three times that for a Chinese character.
_LEAST_A_LETTER, _MOST_A_LETTER, _MOST_BESIDES = 0.02, 0.14, 1.5
_FADE, _PAUSE = 0.005, 0.15
_LONGEST_PIECE = 1.3
_MEASURED_ROWS = 32


class Synthesizer:
    def __init__(self, model: SpeechModel, codec: Codec, drafts: Drafts) -> None:
        """Call on the model's thread. It warms both models up."""
        self.model, self.codec, self.drafts = model, codec, drafts
        self.frame_rate = codec.sample_rate / codec.frame_samples
        state = model.decoder.reserve(_MEASURED_ROWS)
        self.loop = DecodeLoop(model, measure_cost(model, state))
        model.decoder.release(state)
        codec.start().push(torch.zeros(codec.first_frames, model.layout.slots, dtype=torch.int64), last=True)

    def phrases(self, sentence: str) -> list[str]:
        """Raises if the model cannot say it. Safe on any thread."""
        layout = self.model.layout
        return layout.phrases(words) if (words := read_aloud(sentence, layout.scripts)) else []

    def begin(self, phrase: str, before: Said | None, options: SpeakOptions, seed: int) -> Generation:
        """The caller releases its state."""
        model, layout, letters = self.model, self.model.layout, len(phrase.encode())
        most = layout.slots * math.ceil(self.frame_rate * (_MOST_BESIDES + _MOST_A_LETTER * letters))
        least, context = (
            layout.slots * self.frame_rate * _LEAST_A_LETTER * letters,
            model.decoder.config.max_positions,
        )
        prompt = layout.prompt(phrase, before)
        if len(prompt) + most > context:
            prompt = layout.prompt(phrase, None)
        if (most := min(most, context - len(prompt))) <= least:
            raise InputError(f"the sentence is too long for the model's context of {context} tokens")

        def forbid_early_stop(logits: Tensor, output: list[int], draft: Draft) -> None:
            if len(output) < least:
                for row in range(len(logits)):
                    if len(output) + len(draft.path(row - 1)) < least:
                        logits[row, STOP] = -torch.inf

        sampling = Sampling(options.temperature or layout.temperature, seed, layout.top_k)
        drafter, rule = self.drafts.choose(options, sampling)
        return Generation(
            state=model.decoder.reserve(len(prompt) + most),
            prompt=model.renumber(prompt),
            max_tokens=most,
            end_tokens=(STOP,),
            drafter=drafter,
            logit_rule=forbid_early_stop,
            sampling=sampling,
            rule=rule,
        )


class _PauseAt(StopPolicy):
    """Pauses a generation once it has enough tokens for the next piece of audio."""

    def __init__(self, length: int) -> None:
        self._length = length

    def stop_after_pass(self, output: list[int]) -> bool:
        return len(output) >= self._length


class Voice:
    """One stream's side of a `Synthesizer`. Its jobs run one after another."""

    def __init__(self, synthesizer: Synthesizer, options: SpeakOptions) -> None:
        synthesizer.drafts.check(options)
        self.synthesizer, self._options = synthesizer, options
        self._first: Said | None = None
        self._count = 0

    def say(self, phrases: Sequence[str], emit: Callable[[Tensor], None], meter: Meter) -> Job[bool]:
        """Whether the model ended every phrase by itself. If not, the rest are still said."""
        synthesizer, whole = self.synthesizer, True
        for phrase in phrases:
            self._count += 1
            seed = rng.position_key(self._options.seed, self._count)
            begin = partial(synthesizer.begin, phrase, self._first, self._options, seed)
            generation = yield from when_free(synthesizer.model.pool, begin)
            if generation.rule.lossy:
                meter.lossy.add(generation.rule.lossy)
            try:
                yield from self._sound(generation, emit)
            finally:
                synthesizer.model.pool.release(generation.state.cache)
            whole &= generation.ended
            if self._first is None and generation.ended:
                self._first = Said(phrase, [synthesizer.model.ids[token] for token in generation.output[:-1]])
        return whole

    def _sound(self, generation: Generation, emit: Callable[[Tensor], None]) -> Job[None]:
        """Pieces grow, since each but the first is made while the one before it plays."""
        model, codec, slots = (
            self.synthesizer.model,
            self.synthesizer.codec,
            self.synthesizer.model.layout.slots,
        )
        decoding, done, piece = codec.start(), 0, codec.first_frames
        last, silent, level = False, True, 0.0
        while not last:
            generation.finished, generation.stop_policy = False, _PauseAt((done + piece) * slots)
            yield Decode(self.synthesizer.loop, generation)
            last = generation.ended or len(generation.output) == generation.max_tokens
            frames = (len(generation.output) - generation.ended) // slots
            samples = decoding.push(model.codes(generation.output[done * slots : frames * slots]), last=last)
            if not (samples.isfinite().all() and math.isfinite(sum(generation.logprobs))):
                raise ModelError("the model's output is not finite")
            if len(samples):
                if silent:
                    fade = min(len(samples), round(_FADE * codec.sample_rate))
                    samples[:fade] *= torch.linspace(0, 1, fade)
                level, silent = samples[-1].item(), False
            if last:
                samples = torch.cat([samples, ending(level, codec.sample_rate, pause=True)])
            if len(samples):
                emit(samples)
            done, piece = frames, min(3 * piece, math.ceil(_LONGEST_PIECE * self.synthesizer.frame_rate))


def ending(sample: float, sample_rate: int, *, pause: bool) -> Tensor:
    """From the last sample down to silence, so that no join clicks."""
    fade = torch.linspace(sample, 0, round(_FADE * sample_rate))
    return torch.cat([fade, torch.zeros(round(_PAUSE * sample_rate) * pause)])
