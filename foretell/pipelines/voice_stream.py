"""One speech stream's life. A thread cuts the text into sentences, and another has them said in turn."""

import threading
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass, field
from itertools import chain

import torch
from torch import Tensor

from foretell.api.errors import InputError
from foretell.api.events import Flush
from foretell.api.speak import (
    Audio,
    Interrupt,
    Interrupted,
    Outcome,
    SpeakEvent,
    SpeakInput,
    Spoken,
    check_input,
)
from foretell.decoding.engine import Engine, Meter
from foretell.pipelines.outbox import ClosedError, Outbox
from foretell.tts.sentences import Splitter
from foretell.tts.synthesis import Voice, ending

MAX_WAITING = 1024
"""Sentences. Beyond these no more input is read, so an interruption waits its turn."""

_RUNAWAY = "the model did not stop, and was cut off; another seed may do better"


@dataclass(eq=False)
class _Sentence:
    text: str
    future: Future[bool] | None = None
    dropped: bool = False
    over: bool = False
    """No more of its audio may go out. A pass may still be running when it is cancelled."""
    meter: Meter = field(default_factory=Meter)


class VoiceStream:
    def __init__(self, engine: Engine, voice: Voice, outbox: Outbox[SpeakEvent]) -> None:
        self._engine, self._voice, self._outbox = engine, voice, outbox
        self._changed = threading.Condition()
        self._waiting: deque[_Sentence | Interrupted] = deque()
        """The first is being worked on."""
        self._ended = self._stopped = self._replied = False
        self._error: BaseException | None = None
        self._level = 0.0

    def start(self, inputs: Iterable[SpeakInput], *, strict: bool = False) -> None:
        inputs = self._vetted(inputs) if strict else inputs
        closing: Future[None] = Future()
        closing.add_done_callback(lambda _: self._stop())
        self._outbox.watch(closing)
        threading.Thread(target=self._read, args=(inputs,), name="foretell-text", daemon=True).start()
        threading.Thread(target=self._work, name="foretell-voice", daemon=True).start()

    def _vetted(self, inputs: Iterable[SpeakInput]) -> Iterator[SpeakInput]:
        splitter, sentences = Splitter(), list[str]()
        for item in chain(inputs, [Flush()]):
            check_input(item)
            if isinstance(item, Interrupt):
                raise InputError("a strict stream cannot be interrupted; close it instead")
            sentences += splitter.flush() if isinstance(item, Flush) else splitter.push(item)
            if len(sentences) > MAX_WAITING:
                raise InputError(f"the text has over {MAX_WAITING} sentences; send it in parts")
        for sentence in sentences:
            self._voice.synthesizer.phrases(sentence)
        for sentence in sentences:
            yield from (sentence, Flush())

    def _read(self, inputs: Iterable[SpeakInput]) -> None:
        splitter = Splitter()
        try:
            try:
                for item in inputs:
                    check_input(item)
                    if isinstance(item, Interrupt):
                        self._interrupt(splitter.flush())
                    else:
                        self._add(
                            map(
                                _Sentence,
                                splitter.flush() if isinstance(item, Flush) else splitter.push(item),
                            )
                        )
            finally:
                self._add(map(_Sentence, splitter.flush()))
        except BaseException as error:
            self._error = None if isinstance(error, ClosedError) else error
        with self._changed:
            self._ended = True
            self._changed.notify_all()

    def _add(self, work: Iterable[_Sentence | Interrupted]) -> None:
        with self._changed:
            for item in work:
                self._changed.wait_for(lambda: len(self._waiting) < MAX_WAITING or self._stopped)
                self._waiting.append(item)
                self._changed.notify_all()
                if self._stopped:
                    break
            if self._stopped:
                raise ClosedError

    def _interrupt(self, unfinished: list[str]) -> None:
        with self._changed:
            sentences = [item for item in self._waiting if isinstance(item, _Sentence)]
            for sentence in sentences:
                sentence.dropped = True
        for sentence in sentences:
            if sentence.future is not None:
                sentence.future.cancel()
        self._add([*(_Sentence(text, dropped=True) for text in unfinished), Interrupted()])

    def _stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify_all()

    def _work(self) -> None:
        error: BaseException | None = None
        try:
            while (item := self._next()) is not None:
                self._outbox.wait_for_room()
                if (event := item if isinstance(item, Interrupted) else self._say(item)) is not None:
                    self._replied = True
                    self._outbox.put(event)
                with self._changed:
                    self._waiting.popleft()
                    self._changed.notify_all()
            error = self._error or (None if self._replied else InputError("there is no text to speak"))
        except ClosedError:
            pass
        except BaseException as failure:
            error = failure
        self._stop()
        self._outbox.finish(error)

    def _next(self) -> _Sentence | Interrupted | None:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._ended or self._stopped)
            return self._waiting[0] if self._waiting and not self._stopped else None

    def _say(self, sentence: _Sentence) -> Spoken | None:
        """None if it has nothing to read aloud, as a rule in Markdown has not."""

        def emit(samples: Tensor) -> None:
            with self._changed:
                if not sentence.over:
                    self._emit(samples)

        status: Outcome = "interrupted"
        error = ""
        try:
            if not (phrases := self._voice.synthesizer.phrases(sentence.text)):
                return None
            with self._changed:
                if not sentence.dropped:
                    job = self._voice.say(phrases, emit, sentence.meter)
                    sentence.future = self._engine.submit(job, sentence.meter)
            if sentence.future is not None:
                self._outbox.watch(sentence.future)
                status, error = ("complete", "") if sentence.future.result() else ("runaway", _RUNAWAY)
        except InputError as refusal:
            status, error = "refused", str(refusal)
        except CancelledError:
            with self._changed:
                sentence.over = True
                if self._level:
                    self._emit(ending(self._level, self._voice.synthesizer.codec.sample_rate, pause=False))
        return Spoken(text=sentence.text, status=status, error=error, stats=sentence.meter.stats())

    def _emit(self, samples: Tensor) -> None:
        self._level = samples[-1].item()
        pcm = (samples.clamp(-1, 1) * 32767).round().to(torch.int16).numpy().astype("<i2").tobytes()
        self._outbox.put(Audio(pcm=pcm, sample_rate=self._voice.synthesizer.codec.sample_rate))
