"""Synthesis with a speech-token model: generating a phrase's tokens, and decoding them to audio in chunks."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from foretell.api.errors import InputError, ModelError, OptionError
from foretell.api.speak import SpeakOptions
from foretell.decoding.draft import Draft, Drafter
from foretell.decoding.drafters.recycling import RecyclingDrafter
from foretell.decoding.generation import Generation, StopPolicy
from foretell.decoding.jobs import Decode, Job, Meter
from foretell.decoding.loop import DecodeLoop, measure_cost
from foretell.decoding.rules import Exact, Rule
from foretell.kernels import Backend, Sampling, rng
from foretell.models.weights import fitting_weights
from foretell.tts.codecs import CodecState, load_codec
from foretell.tts.drafter import KIND, SHIPPED, DraftModel, SpeechDrafter
from foretell.tts.families import load_model
from foretell.tts.model import STOP, Reference, SpeechModel
from foretell.tts.session import Recording
from foretell.tts.text import check_script, normalize_text

# A phrase's duration, by its bytes of UTF-8. The rate is about the same in English and Chinese.
_MIN_SECONDS_PER_BYTE, _MAX_SECONDS_PER_BYTE, _MAX_EXTRA_SECONDS = 0.02, 0.14, 1.5
_TYPICAL_SECONDS_PER_BYTE, _MAX_CHUNK_SECONDS = 0.07, 1.3
_PROFILED_ROWS = 32


class Synthesizer:
    """A warm model with its codec and drafter, shared by all streams. Build it on the model's thread."""

    def __init__(self, model: SpeechModel, draft_model: DraftModel | None = None) -> None:
        self.model, self.draft_model, self.language = model, draft_model, model.layout.language
        self.codec = codec = load_codec(model.layout, model.backend)
        self.drafter_name = KIND if draft_model else "model-free, since no trained drafter fits"
        self.frame_rate = codec.sample_rate / codec.frame_samples
        model.decoder.prepare()
        state = model.decoder.reserve(_PROFILED_ROWS)
        self.loop = DecodeLoop(model, measure_cost(model, state))
        model.decoder.release(state)
        codes = torch.zeros(codec.first_chunk_frames, model.layout.num_codebooks, dtype=torch.int64)
        codec.decode(codes, CodecState(), last=True)

    @classmethod
    def load(cls, name: str, backend: Backend, drafter: str | None) -> "Synthesizer":
        model = load_model(name, backend)
        weights = fitting_weights(model.checkpoint, KIND, SHIPPED, drafter)
        return cls(model, DraftModel(weights, model) if weights else None)

    def split_phrases(self, sentence: str) -> list[str]:
        """Normalize a sentence and split it. Raises if the model cannot say it. Safe on any thread."""
        layout = self.model.layout
        check_script(text := normalize_text(sentence, layout.language), layout.scripts)
        return layout.split_phrases(text) if text else []

    def new_generation(
        self,
        phrase: str,
        options: SpeakOptions,
        seed: int,
        reference: Reference | None = None,
        on_demand: bool = False,
    ) -> Generation:
        """The caller releases its KV cache. An engine's job gets the rows `on_demand`."""
        model, layout, length = self.model, self.model.layout, len(phrase.encode())
        max_frames = math.ceil(self.frame_rate * (_MAX_EXTRA_SECONDS + _MAX_SECONDS_PER_BYTE * length))
        min_tokens = layout.num_codebooks * self.frame_rate * _MIN_SECONDS_PER_BYTE * length
        max_tokens, context = layout.num_codebooks * max_frames, model.decoder.config.max_positions
        prompt = layout.prompt(phrase, reference)
        if len(prompt) + max_tokens > context:
            prompt = layout.prompt(phrase, None)
        if (max_tokens := min(max_tokens, context - len(prompt))) <= min_tokens:
            raise InputError(f"the sentence is too long for the model's context of {context} tokens")

        def forbid_early_stop(logits: Tensor, output: list[int], draft: Draft) -> None:
            if len(output) < min_tokens:
                for row in range(len(logits)):
                    if len(output) + len(draft.path(row - 1)) < min_tokens:
                        logits[row, STOP].fill_(-torch.inf)  # An assignment would wait for a GPU.

        sampling = Sampling(options.temperature or layout.temperature, seed, layout.top_k)
        drafter, rule = self._choose_drafter(options, sampling)
        return Generation(
            state=model.decoder.reserve(len(prompt) + max_tokens, on_demand),
            prompt=model.to_compact_ids(prompt),
            max_tokens=max_tokens,
            end_tokens=(STOP,),
            drafter=drafter,
            logit_rule=forbid_early_stop,
            sampling=sampling,
            rule=rule,
        )

    def _choose_drafter(self, options: SpeakOptions, sampling: Sampling) -> tuple[Drafter | None, Rule]:
        if options.draft == "none":
            return None, Exact()
        if self.draft_model is None:
            return RecyclingDrafter(), Exact()
        return SpeechDrafter(self.draft_model, sampling), self.draft_model.rules[options.accept or "exact"]


class _PauseAt(StopPolicy):
    """Pauses a generation once it has enough tokens for the next chunk of audio."""

    def __init__(self, length: int) -> None:
        self._length = length

    def stop_after_pass(self, output: list[int]) -> bool:
        return len(output) >= self._length


class SpeechSession:
    """One stream's state. Its jobs must run one after another."""

    def __init__(self, synthesizer: Synthesizer, options: SpeakOptions) -> None:
        if options.accept == "groups" and synthesizer.draft_model is None:
            raise OptionError(
                "accept 'groups' needs a trained drafter, and none fits this model; "
                f"`foretell train {KIND}` makes one and calibrates its groups"
            )
        self.synthesizer, self._options = synthesizer, options
        self.sample_rate = self.output_rate = synthesizer.codec.sample_rate
        self._reference: Reference | None = None
        self._num_phrases = 0

    def split_phrases(self, sentence: str) -> list[str]:
        return self.synthesizer.split_phrases(sentence)

    def count_sounds(self, text: str) -> int:
        return _count_letters(normalize_text(text, self.synthesizer.language))

    def synthesize(self, phrases: Sequence[str], recording: Recording, meter: Meter) -> Job[bool]:
        model, all_ended = self.synthesizer.model, True
        for phrase in phrases:
            self._num_phrases += 1
            seed = rng.position_key(self._options.seed, self._num_phrases)
            generation = self.synthesizer.new_generation(
                phrase, self._options, seed, self._reference, on_demand=True
            )
            if generation.rule.lossy:
                meter.lossy.add(generation.rule.lossy)
            try:
                yield from self._stream_audio(phrase, generation, recording)
            finally:
                model.pool.release(generation.state.cache)
            all_ended &= generation.ended
            if self._reference is None and generation.ended:
                self._reference = Reference(phrase, [model.checkpoint_ids[t] for t in generation.output[:-1]])
        return all_ended

    def _stream_audio(self, phrase: str, generation: Generation, recording: Recording) -> Job[None]:
        """Alternate between the model and the codec. Chunks grow, as each is made while the last plays."""
        model, codec, state = self.synthesizer.model, self.synthesizer.codec, CodecState()
        frame_tokens, chunk_frames = model.layout.num_codebooks, codec.first_chunk_frames
        decoded_tokens, last = 0, False
        # The model gives no alignment, so the letters are spread evenly: at first over a typical duration.
        start, first, letters = recording.seconds, len(recording.onsets), _count_letters(phrase)
        typical_end = start + _TYPICAL_SECONDS_PER_BYTE * len(phrase.encode())
        recording.onsets += np.linspace(start, typical_end, letters, endpoint=False).tolist()
        while not last:
            generation.finished = False
            generation.stop_policy = _PauseAt(decoded_tokens + chunk_frames * frame_tokens)
            yield Decode(self.synthesizer.loop, generation)
            last = generation.ended or len(generation.output) == generation.max_tokens
            codes = model.to_codes(generation.output[decoded_tokens:])
            samples = codec.decode(codes, state, last)
            if not (samples.isfinite().all() and math.isfinite(sum(generation.logprobs))):
                raise ModelError("the model's output is not finite")
            recording.write(samples.numpy())
            decoded_tokens += codes.numel()
            chunk_frames = min(3 * chunk_frames, math.ceil(_MAX_CHUNK_SECONDS * self.synthesizer.frame_rate))
        recording.onsets[first:] = np.linspace(start, recording.seconds, letters, endpoint=False).tolist()
        recording.end_phrase()


def _count_letters(text: str) -> int:
    return sum(map(str.isalnum, text))
