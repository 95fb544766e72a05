"""A loaded Whisper, and its three operations: encode audio, detect the language and generate text."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from foretell.api.errors import OptionError
from foretell.api.events import UNSPACED_LANGUAGES
from foretell.api.options import SAMPLE_RATE, TranscribeOptions
from foretell.asr.hot_words import ContextGraph, phrase_bonus
from foretell.asr.hybrid.decoder import FastDecoder
from foretell.asr.language import Detection
from foretell.asr.segmenter import Utterance
from foretell.asr.whisper.audio import fitted_window, full_window, window_mel
from foretell.asr.whisper.tokenizer import WhisperTokenizer
from foretell.decoding.budget import DraftBudget
from foretell.decoding.draft import Draft, Drafter
from foretell.decoding.encoding import encode
from foretell.decoding.generation import Generation, StopPolicy
from foretell.decoding.jobs import Decode, Job, Meter, complete, when_free
from foretell.decoding.loop import DecodeLoop, measure_cost, verify
from foretell.kernels import Backend, Sampling
from foretell.models.checkpoint import Checkpoint
from foretell.models.whisper import (
    EncoderInput,
    WhisperConfig,
    WhisperDecoder,
    WhisperEncoder,
    WhisperState,
    Window,
)

MAX_BEAM = 12  # with the longest prompt and the full window, more would not fit the KV pool

_KV_ROWS = 8_192  # A 10 s utterance holds about 1,000. A GPU gets more.
_DEFAULT_BEAM = 4  # when hot words or a language model need a search
_LETTER_BONUS = 0.7  # nats for each letter of a hot word
_DRAFT_CREDIT = 4.0  # passes that drafts may waste before drafting pauses; Whisper's are known to pay


@dataclass(frozen=True)
class DecodingOptions:
    """A request's options, checked against the model and tokenized."""

    request: TranscribeOptions
    languages: tuple[str, ...]
    prompt: list[int]
    prompt_was_trimmed: bool
    beam_size: int
    hot_words: ContextGraph

    def without_prompt(self) -> "DecodingOptions":
        return replace(self, prompt=[])

    def window(self, utterance: Utterance) -> Window:
        """The encoder window to try first."""
        return fitted_window(len(utterance.samples)) if self.request.window == "fit" else full_window()

    def is_spaced(self, language: str) -> bool:
        """Whether the text for speech in this language is written with spaces."""
        return self.request.task == "translate" or language not in UNSPACED_LANGUAGES


@dataclass(frozen=True)
class Guard(StopPolicy):
    """The guard's checks that run during a generation, and stop it. The rest are on `DecodingResult`."""

    is_runaway: Callable[[list[int]], bool] | None
    """Sees the text after each token."""
    is_language_right: Callable[[Tensor], bool] | None = None
    """Sees the start token's hidden state. With it, the first pass both detects and guesses the language."""

    def stop_at_prompt(self, hidden: Tensor) -> bool:
        return self.is_language_right is not None and not self.is_language_right(hidden)

    def stop_at_token(self, output: list[int]) -> bool:
        return self.is_runaway is not None and self.is_runaway(output)


class Whisper:
    """Build and use it on the engine's thread. Only `resolve_options` and `tokenizer` are safe elsewhere."""

    def __init__(self, checkpoint: Checkpoint, backend: Backend) -> None:
        self.config = config = WhisperConfig.from_checkpoint(checkpoint)
        self.tokenizer = WhisperTokenizer(checkpoint, config.is_multilingual)
        self.decoder = WhisperDecoder(checkpoint, config, backend, self.tokenizer.eot, _KV_ROWS)
        self.encoder = WhisperEncoder(checkpoint, config, backend)
        self.decoder.prepare()
        self.fast_decoder: FastDecoder | None = None
        self.draft_model: Whisper | None = None
        """A smaller Whisper that drafts for this one."""
        suppressed = [token for token in config.begin_suppress_tokens if token <= self.tokenizer.eot]
        self._suppressed_first = torch.tensor(suppressed, dtype=torch.int64, device=backend.device)

        # Measure the cost of a pass on an utterance of typical length, so that drafts can be sized by it.
        window = fitted_window(7 * SAMPLE_RATE)
        state = self.decoder.reserve(len(window.positions), config.max_target_positions)
        complete(self._encode(state, np.zeros(0, dtype=np.float32), window))
        self.loop = DecodeLoop(self.decoder, measure_cost(self.decoder, state))
        self.decoder.release(state)

    def resolve_options(self, request: TranscribeOptions, has_fusion: bool = False) -> DecodingOptions:
        if request.draft == "hybrid" and self.fast_decoder is None:
            raise OptionError(
                "draft 'hybrid' needs a file from `foretell train hybrid`, and none fits this model"
            )
        hot_words = ContextGraph(
            (tokens, phrase_bonus(word, _LETTER_BONUS))
            for word in request.hot_words
            if word.weight
            for tokens in self.tokenizer.encode_variants(word.text, self.config.suppress_tokens)
        )
        beam_size = request.beam or (_DEFAULT_BEAM if hot_words or has_fusion else 1)
        if beam_size > MAX_BEAM:
            raise OptionError(f"beam must be at most {MAX_BEAM} for Whisper, not {beam_size}")
        if beam_size == 1 and hot_words:
            raise OptionError("hot words need a beam of 2 or more")
        if request.task == "translate" and not self.tokenizer.multilingual:
            raise OptionError("this model is English-only and cannot translate")
        if request.task == "translate" and self.config.is_turbo:
            raise OptionError(
                "whisper-large-v3-turbo was not trained to translate, and would write the spoken language; "
                "use another Whisper, such as openai/whisper-large-v3"
            )

        # A full stop keeps Whisper from continuing the prompt's last word. A prompt that is all in lower case
        # gets none, because it asks for text with no punctuation.
        text = request.prompt.strip()
        if text[-1:].isalnum() and text != text.lower():
            text += "."
        prompt = self.tokenizer.encode(" " + text) if text else []
        limit = (
            self.config.max_target_positions // 2 - 1
        )  # as in training, the text keeps half of the positions
        languages = self.tokenizer.resolve_languages(request.languages)
        return DecodingOptions(request, languages, prompt[-limit:], len(prompt) > limit, beam_size, hot_words)

    def encode(
        self, samples: np.ndarray, window: Window, beam_rows: int = 0, encoded: Tensor | None = None
    ) -> Job[WhisperState]:
        """Reserve KV rows and fill cross-attention's. The caller must pass the state to `decoder.release`.

        `encoded` is the encoder's output, if it has been computed before. `beam_rows` are for a beam search.
        """
        rows = len(window.positions), self.config.max_target_positions, beam_rows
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
            input = EncoderInput(window_mel(samples, self.config.num_mel_bins, window), window)
            encoded = (yield from encode(self.encoder, input, len(window.positions))).hidden
        self.decoder.set_cross_kv(state, encoded, window.key_bias)

    def detect_language(
        self, state: WhisperState, utterance: Utterance, languages: Sequence[str], meter: Meter
    ) -> Detection:
        """Detect the language in a decoder pass of its own."""
        began, state.cache.length = time.perf_counter(), 0
        _, _, output = verify(self.decoder, [(state, [self.tokenizer.sot], Draft())])
        detection = self.detection_from_hidden(output.hidden[0], utterance, languages)
        meter.passes += 1
        meter.decode_seconds += time.perf_counter() - began
        return detection

    def detection_from_hidden(
        self, hidden: Tensor, utterance: Utterance, languages: Sequence[str]
    ) -> Detection:
        """`hidden` is the state at the start token, which only a special token can follow."""
        tokenizer, first_special = self.tokenizer, self.tokenizer.eot + 1
        logits = self.decoder.special_logits(hidden[None])[0].float().cpu()
        indices = torch.tensor([tokenizer.language_tokens[code] - first_special for code in languages])
        probs = dict(zip(languages, logits[indices].softmax(0).tolist(), strict=True))
        no_speech_prob = logits.softmax(0)[tokenizer.no_speech - first_special].item()
        return Detection(probs, utterance.speech_seconds, no_speech_prob)

    def generate(
        self,
        state: WhisperState,
        options: DecodingOptions,
        language: str,
        drafter: Drafter | None,
        guard: Guard,
        prefix: Sequence[int] = (),
        temperature: float = 0.0,
    ) -> Job[Generation]:
        """Generate the text that follows `prefix`, through the shared decode loop.

        With a prefix, any rows in `state.cache` are taken to be those of the prompt's first tokens.
        """
        prompt = [*self.tokenizer.initial_tokens(options.prompt, language, options.request.task), *prefix]
        if not prefix:
            state.cache.length = 0
        generation = Generation(
            state=state,
            prompt=prompt,
            max_tokens=self.config.max_target_positions - len(prompt),
            end_tokens=(self.tokenizer.eot,),
            stop_policy=guard,
            drafter=drafter,
            draft_budget=DraftBudget(_DRAFT_CREDIT),
            logit_rule=None if prefix else self.suppress_blank,
            sampling=Sampling(temperature=temperature, seed=options.request.seed),
        )
        yield Decode(self.loop, generation)
        return generation

    def suppress_blank(self, logits: Tensor, output: list[int], draft: Draft) -> None:
        """A logit rule: the text may not start with a bare space or with the end token."""
        if not output:
            logits[0].index_fill_(0, self._suppressed_first, -torch.inf)
