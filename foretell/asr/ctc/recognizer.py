"""A CTC model as a speech stream sees it: files by whole utterances, and live audio block by block."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from foretell.api.errors import OptionError
from foretell.api.events import Final
from foretell.api.options import SAMPLE_RATE, TranscribeOptions
from foretell.asr.context import Context
from foretell.asr.ctc.alphabet import Alphabet, as_prose
from foretell.asr.ctc.search import beam_search, collapse
from foretell.asr.ctc.streaming import BLOCKS, Corrector, FrameStream, company
from foretell.asr.ctc.trained import Trained
from foretell.asr.ctc.words import describe
from foretell.asr.fusion import Balance, Candidate, Fusion
from foretell.asr.hot_words import Boost, bonus
from foretell.asr.recognizer import Recognized
from foretell.asr.segmenter import Policy, Utterance
from foretell.decoding.engine import Job, Meter
from foretell.kernels import Backend
from foretell.models.checkpoint import Checkpoint
from foretell.models.wav2vec2 import BlockEncoder, Wav2Vec2
from foretell.models.weights import Weights

BALANCE = Balance(weight=0.35, word_bonus=0.0)
HOT_LETTER = 2.0  # nats
BEAM = 16  # when hot words or a language model need a search

_UNSURE = 0.9  # confidence below which a faint utterance is noise


class CtcRecognizer:
    def __init__(
        self, checkpoint: Checkpoint, backend: Backend, head: Weights | None, fusion: Fusion | None
    ) -> None:
        self.model = model = Wav2Vec2(checkpoint, backend)
        self.alphabet = alphabet = Alphabet(checkpoint, model.vocab_size)
        self.trained = trained = head and Trained.load(head, model, alphabet)
        self._setting = (
            (trained.blocks, trained.company, trained.adapters) if trained else (BLOCKS, company(model), None)
        )
        self.fusion = fusion

    def open(self, options: TranscribeOptions, live: bool) -> "_Session":
        fusion = self.fusion if options.fusion_seconds and options.beam != 1 else None
        if options.task == "translate":
            raise OptionError("a CTC model cannot translate")
        if len(options.languages) > 1:
            raise OptionError("a CTC model cannot detect the language: name one, to label its text with")
        if options.draft not in ("auto", "none"):
            raise OptionError(
                f"a CTC model has no drafts, so draft must be auto or none, not {options.draft!r}"
            )
        if options.prompt.strip() and fusion is None:
            raise OptionError(
                "a CTC model reads a prompt only through a language model, with a beam; try hot words instead"
            )
        boost = self._boost(options)
        beam = options.beam or (BEAM if boost or fusion else 1)
        if beam == 1 and boost:
            raise OptionError("hot words need a beam of 2 or more")
        policy = Policy.live(options.endpoint_seconds) if live else Policy.file(fitted=True)
        language = re.split("[-_]", options.languages[0].strip().lower())[0] if options.languages else "und"
        return _Session(self, options, live, beam, boost, fusion, policy, language)

    def encoder(self) -> BlockEncoder:
        return BlockEncoder(self.model, *self._setting)

    def _boost(self, options: TranscribeOptions) -> Boost:
        alphabet, phrases = self.alphabet, []
        for word in (word for word in options.hot_words if word.weight):
            if not (labels := alphabet.encode(word.text)):
                raise OptionError(f"the hot word {word.text!r} has nothing that this model can spell")
            endings = [alphabet.space], alphabet.encode("'")
            phrases += [([alphabet.space, *labels, *end], bonus(word, HOT_LETTER)) for end in endings if end]
        return Boost(phrases)


@dataclass(frozen=True)
class _Session:
    recognizer: CtcRecognizer
    options: TranscribeOptions
    live: bool
    beam: int
    boost: Boost
    fusion: Fusion | None
    policy: Policy
    language: str
    pace: float = 0.06  # a revision costs nothing until a block is full

    def listen(self, finals: Sequence[Final], meter: Meter) -> "_Listener":
        return _Listener(self, meter)


class _Listener:
    def __init__(self, session: _Session, meter: Meter) -> None:
        self._session, self._meter = session, meter
        self._model, self._alphabet = session.recognizer.model, session.recognizer.alphabet

    @cached_property
    def _stream(self) -> FrameStream:
        recognizer = self._session.recognizer
        head = recognizer.trained.head if recognizer.trained and self._session.options.label_context else None
        self._meter.lossy |= {"blocks", "label_context"} if head else {"blocks"}
        return FrameStream(recognizer.encoder(), Corrector(head) if head else None)

    def revise(self, utterance: Utterance) -> Job[tuple[str, str] | None]:
        """Partials have no beam. A word settles when a block has written the space after it."""
        stream, before = self._stream, len(self._stream.blocks)
        yield from stream.hear(utterance.samples)
        if len(stream.blocks) == before or utterance.faint:
            return None
        path = np.concatenate(stream.blocks).argmax(1).tolist()
        settled = " ".join(self._spell(path).rpartition(" ")[0].split())
        return settled, " ".join(self._spell(path + stream.ahead).split())[len(settled) :]

    def finish(self, utterance: Utterance, context: Context) -> Job[Recognized]:
        session, meter, alphabet, config = self._session, self._meter, self._alphabet, self._model.config
        frames = config.num_frames(len(utterance.samples))
        if session.live:
            # The look-ahead runs on into the audio after the cut, just as it did for any partial.
            yield from self._stream.hear(np.concatenate([utterance.samples, utterance.after]), until=frames)
            logprobs = np.concatenate(self._stream.blocks)[:frames]
            meter.passes += len(self._stream.blocks)
        else:
            logprobs = (yield from self._model.encode(utterance.samples)).log_softmax(1).cpu().numpy()
            meter.passes += 1
        logprobs[:, alphabet.silent] = -1e3

        def timed(labels: list[int]) -> Recognized:
            start, hop = utterance.start / SAMPLE_RATE, config.hop_length / SAMPLE_RATE
            return describe(logprobs, labels, alphabet, start, hop, session.language)

        # The greedy text alone decides whether this is speech, so no hot word can turn noise into text.
        labels = collapse(logprobs.argmax(1).tolist(), alphabet.blank, alphabet.blank)
        recognized = timed(labels)
        if not recognized.words or (utterance.faint and recognized.confidence < _UNSURE):
            return Recognized()
        if session.beam > 1:
            labels = yield from self._search(logprobs, context)
            recognized = timed(labels)
        meter.tokens += len(labels)
        return recognized

    def _search(self, logprobs: np.ndarray, context: Context) -> Job[list[int]]:
        session, alphabet = self._session, self._alphabet
        if session.boost:
            self._meter.lossy.add("hot_words")
        found = yield from beam_search(logprobs, session.beam, alphabet.blank, alphabet.space, session.boost)
        if session.fusion is None:
            return found[0].labels
        earlier = as_prose((yield from context.wait_for_text()))
        texts = [Candidate(as_prose(alphabet.spell(labels)), score) for labels, score in found]
        best = session.fusion.choose(texts, earlier, session.options, BALANCE, self._meter)
        return found[best].labels

    def _spell(self, path: list[int]) -> str:
        return self._alphabet.spell(collapse(path, self._alphabet.blank, self._alphabet.blank))
