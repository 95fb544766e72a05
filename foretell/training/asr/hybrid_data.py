"""The fast decoder's training data: Whisper's own transcripts, cached and made into targets."""

import logging
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import layer_norm

from foretell.api.errors import InputError
from foretell.api.events import UNSPACED_LANGUAGES
from foretell.api.options import SAMPLE_RATE, TranscribeOptions
from foretell.asr.hybrid.decoder import TokenRole, TokenRoles
from foretell.asr.hybrid.network import STRIDE, downsample
from foretell.asr.segmenter import Segmenter, SegmenterConfig, Utterance
from foretell.asr.whisper.audio import SAMPLES_PER_POSITION, audio_positions, fitted_window
from foretell.asr.whisper.model import Guard, Whisper
from foretell.asr.whisper.result import DecodingResult, ends_in_loop
from foretell.asr.whisper.timing import find_alignment
from foretell.decoding.draft import Draft, Verdict
from foretell.decoding.engine import Engine
from foretell.decoding.jobs import Job, Meter
from foretell.media.source import open_audio
from foretell.models.weights import quantize_rows
from foretell.training.data import Tensors, cache_path, load_examples, progress, save_examples

logger = logging.getLogger(__name__)

IGNORE = -1
"""No token, or a target that is outside the decoder's vocabulary."""

_MAX_SPOKEN, _MAX_JOINED, _MAX_MARKS = 16_384, 8, 6
_IN_FLIGHT = 8  # utterances that Whisper decodes together


class Piece(NamedTuple):
    """A spoken token, and the unspoken ones after it."""

    position: int
    """In the transcript."""
    spoken: int
    """In lower case at the start of a sentence: the drafter restores the capital from the punctuation."""
    joined: int = IGNORE
    mark: int = IGNORE


def to_pieces(tokens: Sequence[int], roles: TokenRoles) -> list[Piece]:
    pieces, previous = list[Piece](), TokenRole.STOP
    for position, token in enumerate(tokens):
        role = roles.role(token)
        if role is TokenRole.SPOKEN:
            lower = previous is TokenRole.STOP and roles.text(token) != " I"
            pieces.append(Piece(position, roles.recased(token, False) if lower else token))
        elif pieces and previous < min(role, TokenRole.MARK):
            pieces[-1] = pieces[-1]._replace(**{"joined" if role is TokenRole.JOINED else "mark": token})
        previous = role
    return pieces


class DraftVocabulary(NamedTuple):
    """The tokens that the decoder can predict, most frequent first."""

    spoken: list[int]
    joined: list[int]
    marks: list[int]


def _build_vocabulary(pieces: Sequence[Piece], roles: TokenRoles) -> DraftVocabulary:
    def by_frequency(tokens: Iterable[int]) -> list[int]:
        return [token for token, _ in Counter(tokens).most_common() if token != IGNORE]

    # Whisper numbers its tokens by frequency, so the lowest ids fill the room that the data leaves.
    spoken = by_frequency(piece.spoken for piece in pieces)
    letters = {character for token in spoken for character in roles.text(token)} - set(".?!,:;'-")
    spoken += [token for token in range(roles.eot) if set(roles.text(token)) <= letters]
    return DraftVocabulary(
        [*dict.fromkeys(spoken)][:_MAX_SPOKEN],
        by_frequency(piece.joined for piece in pieces)[:_MAX_JOINED],
        by_frequency(piece.mark for piece in pieces)[:_MAX_MARKS],
    )


class Batch(NamedTuple):
    """Utterances end to end."""

    frames: Tensor
    """[frames, width]: the encoder's output."""
    onsets: Tensor
    """[pieces]: where each starts, in fractional frames."""
    hidden: Tensor
    """[pieces, width]: Whisper's last hidden state, from which it predicted the spoken token."""
    targets: Tensor
    """[pieces, 3]: indices into the lists of `DraftVocabulary`. In the last two columns, 0 is no token."""


class Dataset:
    def __init__(self, examples: Sequence[Tensors], roles: TokenRoles) -> None:
        pairs = [(e, pieces) for e in examples if (pieces := to_pieces(e["tokens"][:-1].tolist(), roles))]
        self.vocabulary = vocabulary = _build_vocabulary([p for _, pieces in pairs for p in pieces], roles)
        indices = [
            {token: index for index, token in enumerate(tokens)}
            for tokens in (vocabulary.spoken, [IGNORE, *vocabulary.joined], [IGNORE, *vocabulary.marks])
        ]

        def target(piece: Piece) -> list[int]:
            return [index.get(token, IGNORE) for index, token in zip(indices, piece[1:], strict=True)]

        self._examples = [(e, torch.tensor([piece.position for piece in pieces])) for e, pieces in pairs]
        self.targets = [torch.tensor([*map(target, pieces)]) for _, pieces in pairs]

    def __len__(self) -> int:
        return len(self._examples)

    def batch(self, indices: Sequence[int], device: torch.device, shift: int = 0) -> Batch:
        """`shift` skips encoder positions. That moves the edges of the frames, which augments the data."""
        parts, length = [], 0
        for index in indices:
            example, positions = self._examples[index]
            frames = downsample((example["audio"] * example["audio_scale"])[shift:])
            onsets = ((example["starts"][positions] - shift) / STRIDE).clamp(0, len(frames) - 1) + length
            length += len(frames)
            hidden = example["hidden"][positions] * example["hidden_scale"][positions]
            parts.append(Batch(frames, onsets, hidden, self.targets[index]))
        return Batch(*(torch.cat(tensors).to(device) for tensors in zip(*parts, strict=True)))


def pseudo_label(engine: Engine, whisper: Whisper, sources: Sequence[Path], cache: Path) -> list[Tensors]:
    """One example for each utterance that Whisper transcribed confidently, in a script with spaces."""
    paths = {cache_path(cache, source): source for source in sources}
    missing = [path for path in paths if not path.exists()]
    unsaved: deque[tuple[Path, list[Future[Tensors | None]]]] = deque()
    in_flight: deque[Future[Tensors | None]] = deque()
    for path in progress(missing, f"Transcribed %d of {len(missing)} new recordings"):
        unsaved.append((path, []))
        for utterance in read_utterances(paths[path]):
            in_flight.append(engine.submit(_transcribe(whisper, utterance)))
            unsaved[-1][1].append(in_flight[-1])
            if len(in_flight) > _IN_FLIGHT:
                in_flight.popleft().result()
        while len(unsaved) > (0 if path == missing[-1] else _IN_FLIGHT):
            oldest, futures = unsaved.popleft()
            save_examples(oldest, filter(None, (future.result() for future in futures)))
    return [example for path in paths for example in load_examples(path)]


def read_utterances(path: Path) -> Iterator[Utterance]:
    """A file that cannot be read to its end is named in a warning, and gives the speech before the fault."""
    segmenter = Segmenter(SegmenterConfig.file(fitted=True))
    try:
        with open_audio(path) as audio:
            for chunk in audio.chunks:
                yield from segmenter.push(np.frombuffer(chunk, dtype="<f4"))
    except InputError as error:
        logger.warning("Skipping the rest of %r: %s", str(path), error)
    yield from segmenter.flush()


class _HiddenStateRecorder:
    """A drafter that drafts nothing, and collects the hidden state that predicted each token."""

    def __init__(self) -> None:
        self.states: list[Tensor] = []

    def propose(self, tokens: Sequence[int], limit: int) -> Draft:
        return Draft()

    def observe(self, verdict: Verdict) -> None:
        self.states.append(verdict.hidden[0])


def _transcribe(whisper: Whisper, utterance: Utterance) -> Job[Tensors | None]:
    options, recorder = whisper.resolve_options(TranscribeOptions()), _HiddenStateRecorder()
    positions = audio_positions(len(utterance.samples))
    state = yield from whisper.encode(utterance.samples, fitted_window(len(utterance.samples)))
    try:
        detection = whisper.detect_language(state, utterance, options.languages, Meter())
        language, no_speech = detection.language, detection.no_speech_prob
        generation = yield from whisper.generate(state, options, language, recorder, Guard(ends_in_loop))
        attention = whisper.decoder.alignment_weights(state, torch.stack(generation.features), positions)
    finally:
        whisper.decoder.release(state)
    tokens, starts = generation.output, find_alignment(attention)
    result = DecodingResult(
        utterance, language, no_speech, tokens[:-1], generation.logprobs, generation.ended, starts
    )
    if result.is_incomplete or result.is_noise or language in UNSPACED_LANGUAGES:
        return None
    example = {
        "tokens": torch.tensor(tokens),
        "starts": torch.from_numpy(starts * SAMPLE_RATE / SAMPLES_PER_POSITION).round().long(),
        "language": torch.tensor(whisper.tokenizer.language_tokens[language]),
    }
    for name, x in (("audio", state.encoder_output[:positions]), ("hidden", torch.stack(recorder.states))):
        example[name], example[f"{name}_scale"] = quantize_rows(layer_norm(x.float(), x.shape[1:]))
    return example
