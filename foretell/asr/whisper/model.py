"""A loaded Whisper, and the steps that every attempt at an utterance is made of."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from foretell.api.errors import OptionError
from foretell.api.options import TranscribeOptions
from foretell.asr.hot_words import Boost, bonus
from foretell.asr.hybrid.decoder import FastDecoder
from foretell.asr.language import Detection
from foretell.asr.segmenter import Utterance
from foretell.asr.whisper.features import log_mel
from foretell.asr.whisper.vocabulary import Vocabulary
from foretell.asr.whisper.window import fitted_window
from foretell.decoding.budget import DraftBudget
from foretell.decoding.draft import Draft, Drafter
from foretell.decoding.engine import Decode, Job, Meter, when_free
from foretell.decoding.generation import Generation, StopPolicy
from foretell.decoding.loop import DecodeLoop, measure_cost, verify
from foretell.kernels import Backend, Sampling
from foretell.models.checkpoint import Checkpoint
from foretell.models.whisper import WhisperConfig, WhisperDecoder, WhisperEncoder, WhisperState, Window

DEFAULT_MODEL = "openai/whisper-base"
MAX_BEAM = 12  # with the longest prompt and the full window, more would not fit the KV memory

_KV_ROWS = {"cpu": 8_192, "cuda": 32_768}  # a 10 s utterance holds about 1,000
_BEAM = 4  # when hot words or a language model need a search
_HOT_LETTER = 0.7  # nats
_CREDIT = 4.0  # passes that a drafter may lose before it is paused: these ones are known to pay


@dataclass(frozen=True)
class Request:
    """Options, checked against the model."""

    options: TranscribeOptions
    languages: tuple[str, ...]
    context: list[int]
    """The prompt's tokens."""
    trimmed: bool
    beam: int
    boost: Boost

    def without_prompt(self) -> "Request":
        return replace(self, context=[])


@dataclass(frozen=True)
class _Guard(StopPolicy):
    """Stops a text that runs away, or whose prompt guessed the wrong language."""

    is_runaway: Callable[[list[int]], bool] | None
    is_language_right: Callable[[Tensor], bool] | None

    def stop_at_prompt(self, hidden: Tensor) -> bool:
        return self.is_language_right is not None and not self.is_language_right(hidden)

    def stop_at_token(self, output: list[int]) -> bool:
        return self.is_runaway is not None and self.is_runaway(output)


class Whisper:
    """Build and use it on the engine's thread. Only `prepare` and `vocabulary` are safe elsewhere."""

    def __init__(self, checkpoint: Checkpoint, backend: Backend) -> None:
        self.config = config = WhisperConfig.from_checkpoint(checkpoint)
        self.vocabulary = Vocabulary(checkpoint, config.is_multilingual)
        self.decoder = WhisperDecoder(
            checkpoint, config, backend, self.vocabulary.end, _KV_ROWS[backend.device.type]
        )
        self.encoder = WhisperEncoder(checkpoint, config, backend)
        self.fast: FastDecoder | None = None
        self.small: Whisper | None = None
        """A smaller model that drafts for this one."""
        self._banned_first = [token for token in config.begin_suppress_tokens if token <= self.vocabulary.end]

        window = fitted_window(7 * 16_000)  # a typical utterance
        state = self.decoder.reserve(len(window.positions), config.max_target_positions)
        for _ in self._encode(state, np.zeros(0, dtype=np.float32), window):
            pass
        self.loop = DecodeLoop(self.decoder, measure_cost(self.decoder, state))
        self.decoder.release(state)

    def prepare(self, options: TranscribeOptions, fused: bool = False) -> Request:
        drafts = ("auto", "none", "hypothesis", *(("hybrid",) if self.fast else ()))
        if options.draft not in drafts:
            raise OptionError(
                f"draft must be one of {', '.join(drafts)} for this model, not {options.draft!r}"
            )
        boost = Boost(
            (tokens, bonus(word, _HOT_LETTER))
            for word in options.hot_words
            if word.weight
            for tokens in self.vocabulary.spellings(word.text, self.config.suppress_tokens)
        )
        beam = options.beam or (_BEAM if boost or fused else 1)
        if beam > MAX_BEAM:
            raise OptionError(f"beam must be at most {MAX_BEAM} for Whisper, not {beam}")
        if beam == 1 and boost:
            raise OptionError("hot words need a beam of 2 or more")
        if options.task == "translate" and not self.vocabulary.multilingual:
            raise OptionError("this model is English-only and cannot translate")
        prompt = options.prompt.strip()
        if prompt[-1:].isalnum() and prompt != prompt.lower():
            prompt += (
                "."  # or Whisper continues its last word. A prompt all in lower case asks for that style.
            )
        context = self.vocabulary.encode(" " + prompt) if prompt else []
        room = (
            self.config.max_target_positions // 2 - 1
        )  # as in training, the text keeps half of the positions
        languages = self.vocabulary.resolve(options.languages)
        return Request(options, languages, context[-room:], len(context) > room, beam, boost)

    def hear(
        self, samples: np.ndarray, window: Window, spare_rows: int = 0, encoded: Tensor | None = None
    ) -> Job[WhisperState]:
        """Encode the audio, unless `encoded` is given. Pass the state to `decoder.release` afterwards."""
        rows = len(window.positions), self.config.max_target_positions, spare_rows
        state = yield from when_free(self.decoder.pool, lambda: self.decoder.reserve(*rows))
        try:
            yield from self._encode(state, samples, window, encoded)
        except BaseException:
            self.decoder.release(state)
            raise
        return state

    def _encode(
        self, state: WhisperState, samples: np.ndarray, window: Window, encoded: Tensor | None = None
    ) -> Job[None]:
        if encoded is None:
            features = log_mel(samples, self.config.num_mel_bins, window.frames)
            encoded = yield from self.encoder.encode(features, window)
            yield None
        self.decoder.set_cross_kv(state, encoded, window.key_bias)

    def detect_language(
        self, state: WhisperState, utterance: Utterance, languages: Sequence[str], meter: Meter
    ) -> Detection:
        """Detect the language in a decoder pass of its own."""
        began, state.cache.length = time.perf_counter(), 0
        _, _, output = verify(self.decoder, [(state, [self.vocabulary.start], Draft())])
        detection = self.read_detection(output.hidden[0], utterance, languages)
        meter.passes += 1
        meter.decode_seconds += time.perf_counter() - began
        return detection

    def read_detection(self, hidden: Tensor, utterance: Utterance, languages: Sequence[str]) -> Detection:
        """From the hidden state at the start token, after which the special tokens hold all probability."""
        vocabulary, first = self.vocabulary, self.vocabulary.end + 1
        logits = self.decoder.special_logits(hidden[None])[0].float().cpu()
        probs = logits[torch.tensor([vocabulary.languages[code] - first for code in languages])].softmax(0)
        no_speech = logits.softmax(0)[vocabulary.no_speech - first].item()
        return Detection(
            dict(zip(languages, probs.tolist(), strict=True)), utterance.speech_seconds, no_speech
        )

    def write(
        self,
        state: WhisperState,
        request: Request,
        language: str,
        *,
        drafter: Drafter | None,
        should_stop: Callable[[list[int]], bool] | None,
        prefix: Sequence[int] = (),
        temperature: float = 0.0,
        vet: Callable[[Tensor], bool] | None = None,
    ) -> Job[Generation]:
        """Decode the text after `prefix`."""
        options = request.options
        prompt = [*self.vocabulary.prompt(request.context, language, options.task), *prefix]
        state.cache.length = 0
        generation = Generation(
            state=state,
            prompt=prompt,
            max_tokens=self.config.max_target_positions - len(prompt),
            end_tokens=(self.vocabulary.end,),
            stop_policy=_Guard(should_stop, vet),
            drafter=drafter,
            draft_budget=DraftBudget(_CREDIT),
            logit_rule=None if prefix else self.ban_blank_start,
            sampling=Sampling(temperature=temperature, seed=options.seed),
        )
        yield Decode(self.loop, generation)
        return generation

    def ban_blank_start(self, logits: Tensor, output: list[int], draft: Draft) -> None:
        if not output:
            logits[0, self._banned_first] = -torch.inf
