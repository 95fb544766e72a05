"""A loaded Parakeet: encoding an utterance, searching for its tokens, and timing its words."""

import math
from collections.abc import Collection, Generator, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from foretell.api.errors import InputError, OptionError
from foretell.api.events import Word
from foretell.api.options import SAMPLE_RATE, TranscribeOptions
from foretell.asr.ctc.tokenizer import to_sentence_case
from foretell.asr.fusion import Candidate, Fusion
from foretell.asr.hot_words import ContextGraph, phrase_bonus
from foretell.asr.parakeet.features import FeatureExtractor
from foretell.asr.parakeet.heads import HEADS, Head
from foretell.asr.parakeet.hypothesis import Hypothesis, TokenMask
from foretell.asr.parakeet.tokenizer import ParakeetTokenizer, WordGraph
from foretell.asr.recognizer import UtteranceContext
from foretell.asr.segmenter import Utterance
from foretell.decoding.encoding import encode
from foretell.decoding.jobs import Job, Meter, complete
from foretell.kernels import Backend, Linear
from foretell.models.checkpoint import Checkpoint
from foretell.models.conformer import MAX_FRAMES, FastConformer

_DEFAULT_BEAM = 4  # when hot words or a language model need a search
_LETTER_BONUS = 1.0  # nats for each letter of a hot word
_LM_WEIGHT = 0.3
_BATCH_FRAMES = {"cpu": 256, "cuda": 8_192}  # on a CPU, more frames make the matmuls no faster
_MAX_WORD_TAIL = 0.16  # seconds that a word may last beyond its last token's frames

Suppressed = Collection[int] | np.ndarray | None
"""Tokens that a search must not write, as their numbers or as a boolean mask over the vocabulary."""


@dataclass(frozen=True)
class SearchOptions:
    """A request's options, checked against the model and tokenized."""

    request: TranscribeOptions
    beam_size: int
    hot_words: ContextGraph
    fusion: Fusion | None


@dataclass(frozen=True)
class _Encoder:
    """From samples to the rows that the head reads. The engine gives it several utterances at once."""

    features: FeatureExtractor
    conformer: FastConformer
    projector: Linear
    batch_frames: int

    def encode(self, inputs: Sequence[np.ndarray]) -> Generator[None, None, Sequence[Tensor]]:
        hidden, lengths = yield from self.conformer.encode([self.features(samples) for samples in inputs])
        return self.projector(hidden).split_with_sizes(lengths)


class Parakeet:
    """Build it and run its jobs on the engine's thread. The other methods are safe on any."""

    def __init__(self, checkpoint: Checkpoint, backend: Backend) -> None:
        self.name = checkpoint.name
        self.head: Head = HEADS[checkpoint.config["model_type"]](checkpoint, backend)
        self.tokenizer = ParakeetTokenizer(checkpoint, self.head.vocab_size, self.head.blank)
        self.languages = self.tokenizer.languages
        conformer = FastConformer(checkpoint, backend)
        features = FeatureExtractor(checkpoint, conformer.num_mel_bins)
        self._encoder = _Encoder(features, conformer, self.head.projector, _BATCH_FRAMES[backend.device.type])
        self.frame_seconds = features.hop_length * conformer.subsampling_factor / SAMPLE_RATE
        if backend.device.type == "cuda":  # CUDA loads each kernel at its first launch.
            complete(self.greedy(complete(self.encode(np.zeros(SAMPLE_RATE, np.float32))), Meter()))

    def resolve_options(self, options: TranscribeOptions, fusion: Fusion | None = None) -> SearchOptions:
        """It reads the beam, the hot words and the time for fusion. The prompt goes only to `fusion`."""
        fusion = fusion if options.fusion_seconds and options.beam != 1 else None
        phrases = (
            (tokens, phrase_bonus(word, _LETTER_BONUS))
            for word in options.hot_words
            if word.weight
            for tokens in self.tokenizer.encode_variants(word.text)
        )
        hot_words = WordGraph(self.tokenizer, phrases)
        beam_size = options.beam or (_DEFAULT_BEAM if hot_words or fusion else 1)
        if beam_size == 1 and hot_words:
            raise OptionError("hot words need a beam of 2 or more")
        return SearchOptions(options, beam_size, hot_words, fusion)

    def encode(self, samples: np.ndarray) -> Job[Tensor]:
        """One row for each frame. It runs a layer at a time, in a batch with other jobs' utterances."""
        encoder = self._encoder
        frames = -(-encoder.features.num_frames(len(samples)) // encoder.conformer.subsampling_factor)
        if frames > MAX_FRAMES:
            raise InputError(f"{self.name} encodes at most {MAX_FRAMES * self.frame_seconds:.1f} s at a time")
        return encode(encoder, samples, frames)

    def greedy(self, encoded: Tensor, meter: Meter, suppress: Suppressed = None) -> Job[Hypothesis]:
        hypothesis = yield from self.head.greedy(encoded, self._mask(suppress))
        meter.tokens += len(hypothesis.tokens)
        meter.passes += 1
        return hypothesis

    def search(
        self,
        encoded: Tensor,
        options: SearchOptions,
        context: UtteranceContext,
        meter: Meter,
        suppress: Suppressed = None,
    ) -> Job[Hypothesis]:
        """Beam search, with any hot words and language model. A beam of 1 is `greedy`."""
        if options.beam_size == 1:
            return (yield from self.greedy(encoded, meter, suppress))
        if options.hot_words:
            meter.lossy.add("hot_words")
        mask = self._mask(suppress)
        nbest = yield from self.head.beam_search(encoded, options.beam_size, options.hot_words, mask)
        best = 0
        if options.fusion is not None:
            earlier = to_sentence_case((yield from context.wait_for_text()))
            candidates = [
                Candidate(to_sentence_case(self.tokenizer.decode(h.tokens)), h.score) for h in nbest
            ]
            best = options.fusion.choose(candidates, earlier, options.request, _LM_WEIGHT, meter)
        meter.tokens += len(nbest[best].tokens)
        meter.passes += 1
        return nbest[best]

    def words(self, hypothesis: Hypothesis, utterance: Utterance) -> list[Word]:
        """The words with their punctuation. Times are the stream's, and are trimmed to the voiced frames."""
        tokenizer, tokens, frames = self.tokenizer, hypothesis.tokens, hypothesis.frames
        groups = tokenizer.split_words(tokens)
        spoken = [[index for index in group if tokenizer.is_spoken[tokens[index]]] for group in groups]
        starts = [frames[indices[0]][0] * self.frame_seconds for indices in spoken]
        words = []
        for group, indices, start, limit in zip(
            groups, spoken, starts, [*starts[1:], utterance.seconds], strict=False
        ):
            end = min(frames[indices[-1]][1] * self.frame_seconds + _MAX_WORD_TAIL, limit)
            start, end = utterance.trim_to_speech(start, end)
            confidence = math.exp(sum(hypothesis.logprobs[index] for index in indices) / len(indices))
            text = tokenizer.decode(tokens[index] for index in group)
            words.append(Word(word=text, start=start, end=end, confidence=round(confidence, 4)))
        return words

    def _mask(self, suppress: Suppressed) -> TokenMask | None:
        if suppress is None or not len(suppress):
            return None
        mask = np.zeros(self.head.vocab_size, dtype=bool)
        mask[suppress if isinstance(suppress, np.ndarray) else list(suppress)] = True
        mask[self.head.blank] = False
        return mask
