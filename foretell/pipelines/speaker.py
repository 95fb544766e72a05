"""Speech generation in this process."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass
from functools import partial
from itertools import chain

import torch
from torch import Tensor

from foretell.api.errors import InputError
from foretell.api.events import Flush
from foretell.api.modalities import TTS
from foretell.api.options import ModelOptions
from foretell.api.speak import (
    Audio,
    Interrupt,
    Interrupted,
    Outcome,
    SpeakEvent,
    SpeakInput,
    SpeakOptions,
    Spoken,
    check_input,
)
from foretell.decoding.engine import Engine, Meter
from foretell.pipelines.pipeline import Pipeline
from foretell.pipelines.stream import Stream, StreamWorker
from foretell.tts.synthesis import SpeechSession, Synthesizer, fade_out
from foretell.tts.text import SentenceSplitter

MAX_QUEUED_SENTENCES = 1024  # beyond these, no more input is read, so an interruption waits its turn
_MAX_UNREAD_EVENTS = 16  # beyond these, the next sentence is not started

_RUNAWAY = "the model did not stop, and was cut off; another seed may do better"


class Speaker(Pipeline):
    """A loaded, warm speech model. Many streams may use it at once, and share its batches."""

    def __init__(self, options: ModelOptions = ModelOptions()) -> None:
        super().__init__(options, TTS)

        self._synthesizer = synthesizer = self._load(partial(Synthesizer.load, drafter=options.drafter))
        self.info = self._info(synthesizer.drafter_name, (synthesizer.model.layout.codec,))

    def speak(
        self, text: str | Iterable[SpeakInput], options: SpeakOptions = SpeakOptions()
    ) -> Stream[SpeakEvent]:
        """Say a whole text, or its pieces, which are read on another thread."""
        inputs = iter([text] if isinstance(text, str) else text)
        if options.strict:
            inputs = self._check_whole_text(inputs)
        return Stream(_SpeakWorker(self._engine, SpeechSession(self._synthesizer, options)).start(inputs))

    def _check_whole_text(self, inputs: Iterable[SpeakInput]) -> Iterator[SpeakInput]:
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
            self._synthesizer.split_phrases(sentence)
        for sentence in sentences:
            yield from (sentence, Flush())


@dataclass(eq=False)
class _Sentence:
    text: str
    interrupted: bool = False
    future: Future[bool] | None = None
    """Its job, once it has one. The result is whether the model stopped by itself."""


class _SpeakWorker(StreamWorker[SpeakEvent]):
    """Splits the text into sentences as it comes, and synthesizes them one after another."""

    def __init__(self, engine: Engine, session: SpeechSession) -> None:
        super().__init__(_MAX_UNREAD_EVENTS)
        self._engine, self._session, self._splitter = engine, session, SentenceSplitter()
        self._sample_rate = session.synthesizer.codec.sample_rate
        self._queue: deque[_Sentence | Interrupted] = deque()  # The first stays here until it is finished.
        self._last_sample = 0.0

    def add_input(self, item: SpeakInput) -> None:
        check_input(item)
        if interrupted := isinstance(item, Interrupt):
            self._interrupt()
        for text in self._splitter.push(item) if isinstance(item, str) else self._splitter.flush():
            self._enqueue(_Sentence(text, interrupted))
        if interrupted:
            self._enqueue(Interrupted())

    def end_input(self) -> None:
        self.add_input(Flush())

    def run(self) -> None:
        replied = False
        while True:
            self.events.wait_for(lambda: self._queue or self.input_ended)
            if not self._queue:
                break
            self.events.wait_for_room()
            item = self._queue[0]
            if (event := item if isinstance(item, Interrupted) else self._synthesize(item)) is not None:
                replied = True
                self.events.put(event)
            with self.events.lock():
                self._queue.popleft()
        if not replied and self.input_error is None:
            raise InputError("there is no text to speak")

    def _enqueue(self, item: _Sentence | Interrupted) -> None:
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

        def emit(samples: Tensor) -> None:
            with self.events.lock():  # A forward pass may still be running when its job is cancelled.
                if sentence.future is not None and not sentence.future.cancelled():
                    self._put_audio(samples)

        status: Outcome = "interrupted"
        error, meter = "", Meter()
        try:
            if not (phrases := self._session.synthesizer.split_phrases(sentence.text)):
                return None
            with self.events.lock():
                if not sentence.interrupted:
                    job = self._session.synthesize(phrases, emit, meter)
                    sentence.future = self._engine.submit(job, meter)
            if sentence.future is not None:
                self.events.cancel_on_close(sentence.future)
                status, error = ("complete", "") if sentence.future.result() else ("runaway", _RUNAWAY)
        except InputError as refusal:
            status, error = "refused", str(refusal)
        except CancelledError:
            with self.events.lock():
                if self._last_sample:  # Fade out, since a sudden stop would click.
                    self._put_audio(fade_out(self._last_sample, self._sample_rate))
        return Spoken(text=sentence.text, status=status, error=error, stats=meter.stats())

    def _put_audio(self, samples: Tensor) -> None:
        """`samples` is [num_samples], from -1 to 1."""
        self._last_sample = samples[-1].item()
        pcm = (samples.clamp(-1, 1) * 32767).round().to(torch.int16).numpy().astype("<i2").tobytes()
        self.events.put(Audio(pcm=pcm, sample_rate=self._sample_rate))
