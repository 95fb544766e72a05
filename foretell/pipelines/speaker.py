"""Speech generation in this process."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import numpy as np

from foretell.api.errors import InputError
from foretell.api.events import Flush
from foretell.api.modalities import TTS
from foretell.api.options import ModelOptions
from foretell.api.speak import (
    Interrupt,
    Interrupted,
    Outcome,
    SpeakEvent,
    SpeakInput,
    SpeakOptions,
    Spoken,
    check_input,
)
from foretell.decoding.engine import Engine
from foretell.decoding.jobs import Meter
from foretell.pipelines.pipeline import Pipeline
from foretell.pipelines.stream import Stream, StreamWorker
from foretell.tts.catalogue import Catalogue
from foretell.tts.output import OutputConverter
from foretell.tts.playback import Playback
from foretell.tts.sentences import SentenceSplitter
from foretell.tts.session import Recording, Session, fade_out
from foretell.tts.synthesis import Synthesizer

MAX_QUEUED_SENTENCES = 1024  # beyond these, no more input is read, so an interruption waits its turn
_MAX_UNREAD_EVENTS = 16  # beyond these, the next sentence is not started

_RUNAWAY = "the model did not stop, and was cut off; another seed may do better"


class Speaker(Pipeline):
    """Loaded, warm voices. Many streams may use them at once."""

    def __init__(self, options: ModelOptions = ModelOptions()) -> None:
        super().__init__(options, TTS)
        self._catalogue = self._load(partial(Catalogue, others=options.voices, drafter=options.drafter))
        self.voices = tuple(self._catalogue.voices)
        """The names that `SpeakOptions.voice` takes. The first is the default."""
        if isinstance(voice := self._catalogue.default, Synthesizer):
            self.info = self._info(voice.drafter_name, (voice.model.layout.codec, *self.voices[1:]))
        else:
            info = self._info("", self.voices[1:])
            self.info = replace(info, precision="fp32", device="cpu", backend="ONNX Runtime")

    def speak(
        self, text: str | Iterable[SpeakInput], options: SpeakOptions = SpeakOptions()
    ) -> Stream[SpeakEvent]:
        """Say a whole text, or its pieces, which are read on another thread."""
        inputs = iter([text] if isinstance(text, str) else text)
        session = self._catalogue.start_session(options)
        if options.strict:
            inputs = _check_whole_text(inputs, session)
        return Stream(_SpeakWorker(self._engine, session, options).start(inputs))


def _check_whole_text(inputs: Iterable[SpeakInput], session: Session) -> Iterator[SpeakInput]:
    """Read all of the text, and raise before any is said if a sentence would be refused."""
    splitter, sentences = SentenceSplitter(), list[str]()
    for item in chain(inputs, [Flush()]):
        check_input(item)
        if isinstance(item, Interrupt):
            raise InputError("a strict stream cannot be interrupted; close it instead")
        sentences += splitter.flush() if isinstance(item, Flush) else splitter.push(item)
        if len(sentences) > MAX_QUEUED_SENTENCES:
            raise InputError(f"the text has over {MAX_QUEUED_SENTENCES} sentences; send it in parts")
    for sentence in sentences:
        session.split_phrases(sentence)
    for sentence in sentences:
        yield from (sentence, Flush())


@dataclass(eq=False)
class _Sentence:
    text: str
    interrupted: bool = False
    future: Future[bool] | None = None
    """Its job, once it has one. The result is whether the model stopped by itself."""
    seconds: float = 0.0
    """Of its audio that has been queued for the caller."""


class _SpeakWorker(StreamWorker[SpeakEvent]):
    """Splits the text into sentences as it comes, and synthesizes them one after another."""

    def __init__(self, engine: Engine, session: Session, options: SpeakOptions) -> None:
        super().__init__(_MAX_UNREAD_EVENTS)
        self._engine, self._session, self._options = engine, session, options
        self._splitter, self._playback = SentenceSplitter(), Playback(session.count_sounds, options.speed)
        self._queue: deque[_Sentence | Interrupt] = deque()  # The first stays here until it is finished.

    def add_input(self, item: SpeakInput) -> None:
        check_input(item)
        if interrupted := isinstance(item, Interrupt):
            self._interrupt()
        for text in self._splitter.push(item) if isinstance(item, str) else self._splitter.flush():
            self._enqueue(_Sentence(text, interrupted))
        if isinstance(item, Interrupt):
            self._enqueue(item)

    def end_input(self) -> None:
        self.add_input(Flush())

    def run(self) -> None:
        replied = False
        while True:
            self.events.wait_for(lambda: self._queue or self.input_ended)
            if not self._queue:
                break
            self.events.wait_for_room()
            if isinstance(item := self._queue[0], Interrupt):
                event: SpeakEvent | None = Interrupted(self._playback.interrupt(item.played_seconds))
            else:
                event = self._synthesize(item)
            if event is not None:
                replied = True
                self.events.put(event)
            with self.events.lock():
                self._queue.popleft()
        if not replied and self.input_error is None:
            raise InputError("there is no text to speak")

    def _enqueue(self, item: _Sentence | Interrupt) -> None:
        with self.events.lock():
            self.events.wait_for(lambda: len(self._queue) < MAX_QUEUED_SENTENCES)
            self._queue.append(item)

    def _interrupt(self) -> None:
        with self.events.lock():
            for sentence in self._queue:
                if isinstance(sentence, _Sentence):
                    sentence.interrupted = True
                    if sentence.future is not None:
                        sentence.future.cancel()

    def _synthesize(self, sentence: _Sentence) -> Spoken | None:
        """Put its audio in the queue. None if it has nothing to read aloud, like a rule in Markdown."""
        status: Outcome = "interrupted"
        session, error, meter = self._session, "", Meter()
        try:
            if not (phrases := session.split_phrases(sentence.text)):
                return None
        except InputError as refusal:
            return Spoken(text=sentence.text, status="refused", error=str(refusal))
        rate = self._options.output_rate or session.output_rate
        converter = OutputConverter(session.sample_rate, rate, self._options)
        last_sample = 0.0

        def put(samples: np.ndarray, last: bool = False) -> None:
            if (audio := converter.convert(samples, last)).pcm:
                sentence.seconds += audio.seconds
                self.events.put(audio)

        def on_samples(samples: np.ndarray) -> None:
            nonlocal last_sample
            with self.events.lock():  # A forward pass may still be running when its job is cancelled.
                if sentence.future is not None and not sentence.future.cancelled():
                    last_sample = samples[-1]
                    put(samples)

        recording = Recording(session.sample_rate, on_samples)
        with self.events.lock():
            if not sentence.interrupted:
                sentence.future = self._engine.submit(session.synthesize(phrases, recording, meter), meter)
        if sentence.future is not None:
            self.events.cancel_on_close(sentence.future)
            try:
                status, error = ("complete", "") if sentence.future.result() else ("runaway", _RUNAWAY)
            except InputError as refusal:
                status, error = "refused", str(refusal)
            except CancelledError:
                pass
            with self.events.lock():
                put(fade_out(last_sample, session.sample_rate), last=True)
        self._playback.add(sentence.text, sentence.seconds, recording.onsets, status != "interrupted")
        return Spoken(text=sentence.text, status=status, error=error, stats=meter.stats())
