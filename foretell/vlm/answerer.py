"""One answer's work on the engine's thread: encode its pictures, prefill its prompt, and decode its text."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from foretell.api.errors import InputError, OptionError
from foretell.api.vision import Choice, Delta, DescribeOptions, Finish
from foretell.decoding.choices import ChoiceTree
from foretell.decoding.draft import Drafter
from foretell.decoding.drafters.grammar import GrammarDrafter, GrammarGuide
from foretell.decoding.drafters.hypothesis import HypothesisDrafter
from foretell.decoding.drafters.merged import MergedDrafter
from foretell.decoding.drafters.recycling import RecyclingDrafter
from foretell.decoding.drafters.suffix import SuffixDrafter
from foretell.decoding.generation import Generation
from foretell.decoding.grammar import Grammar
from foretell.decoding.jobs import AwaitRows, Decode, Job, Meter, complete
from foretell.decoding.loop import measure_cost
from foretell.kernels import Backend, Sampling, rng
from foretell.kernels.torch.sampling import draw
from foretell.models.checkpoint import Checkpoint
from foretell.models.llama import LlamaState
from foretell.models.weights import Weights
from foretell.vlm.caches import PrefixCache
from foretell.vlm.detokenizer import Detokenizer, Scores
from foretell.vlm.eagle import EagleDrafter, EagleModel, FlashDrafter
from foretell.vlm.family import ImageEmbeddings, Prompt, Turn
from foretell.vlm.forms import Forms, Turns, choice_results
from foretell.vlm.images import EncoderCache, ImageInput
from foretell.vlm.merging import TileInput
from foretell.vlm.model import PrefillOutput, VisionLanguageModel

KV_ROWS = 16_384
CACHED_ROWS, CACHED_TILES = 4096, 128

_SPARE_ROWS = 32  # so that the last drafts can branch
_MEASURED_CONTEXT = 512
_MAX_TOKEN_CHARACTERS = 16  # text that averages more than this is too long by its length alone
_TRAINED_DRAFTERS = {"auto": EagleDrafter, "eagle": EagleDrafter, "flash": FlashDrafter}
_TRAINED_BUDGET = 3.0  # passes. Two early misses should not pause a drafter that is known to pay.


@dataclass(eq=False)
class AnswerRequest:
    """A conversation to answer, and then the counts and tokens of its answer."""

    turns: Turns
    options: DescribeOptions
    meter: Meter
    previous_output: Sequence[int] = ()
    """The tokens of the answer to the same question about an earlier frame."""
    cache_salt: str = ""
    """Only requests with the same salt share cached work."""

    form: Grammar | ChoiceTree | None = field(default=None, init=False)
    """What the answer is held to. `Answerer.check` builds it, so that the engine's thread need not."""
    prefix: str | None = field(default=None, init=False)
    """What the output starts with and the text does not. None is any space, at either end."""
    prompt_tokens: int = field(default=0, init=False)
    cached_tokens: int = field(default=0, init=False)
    encoded_tiles: int = field(default=0, init=False)
    output: list[int] = field(default_factory=list, init=False)
    choices: tuple[Choice, ...] = field(default=(), init=False)

    @property
    def images(self) -> list[ImageInput]:
        return [part for _, parts in self.turns for part in parts if isinstance(part, ImageInput)]


class Answerer:
    def __init__(
        self, checkpoint: Checkpoint, backend: Backend, weights: Callable[[], Weights | None]
    ) -> None:
        """Call on the engine's thread. `weights` is asked for the drafter's once the model has loaded."""
        self.model = model = VisionLanguageModel(checkpoint, backend, KV_ROWS)
        decoder, family, trained = model.decoder, model.family, weights()
        self.eagle = None if trained is None else EagleModel(trained, checkpoint, decoder)
        decoder.prepare()
        self.context = min(decoder.config.max_positions, decoder.config.sliding_window or KV_ROWS, KV_ROWS)
        self.encoder_cache = EncoderCache(family, CACHED_TILES)
        self.prefix_cache = PrefixCache(decoder.pool, CACHED_ROWS)
        self.forms = Forms(model)

        rows = min(_MEASURED_CONTEXT + _SPARE_ROWS, self.context)
        state = decoder.reserve(rows)
        model.loop.cost = measure_cost(decoder, state, rows - _SPARE_ROWS)
        decoder.release(state)
        blank = TileInput(np.zeros((family.tile_size, family.tile_size, 3), np.uint8))
        complete(family.encode_batch([blank]))  # to warm it up

    def check_options(self, options: DescribeOptions, cache_salt: str) -> None:
        """Refuse options that no conversation could be answered with."""
        self._check_draft(options)
        self.forms.prepare([("user", [""])], options, cache_salt)

    def _check_draft(self, options: DescribeOptions) -> None:
        if self.eagle is None and (options.draft in ("eagle", "flash") or options.draft_visual != "gate"):
            asked = f"draft {options.draft!r}" if options.draft_visual == "gate" else "draft_visual"
            raise OptionError(
                f"{asked} needs a trained drafter, and none fits this model; `foretell train eagle` makes one"
            )

    def check(self, request: AnswerRequest) -> None:
        """Refuse what cannot be answered, before any work. Any thread may call this."""
        self._check_draft(request.options)
        request.turns, request.prefix, request.form = self.forms.prepare(
            request.turns, request.options, request.cache_salt
        )
        advice = "shorten it, or use fewer pictures or tiles"
        characters = sum(len(part) for _, parts in request.turns for part in parts if isinstance(part, str))
        if characters > _MAX_TOKEN_CHARACTERS * self.context:
            raise InputError(f"the conversation's {characters:,} characters do not fit the model; {advice}")
        request.prompt_tokens = len(self._tokenize(request, ImageInput.dummy_embeddings).tokens)
        least = request.form.rows_needed if isinstance(request.form, ChoiceTree) else 0
        if request.prompt_tokens + least >= self.context:
            raise InputError(
                f"the conversation has {request.prompt_tokens:,} tokens, and the model's context is "
                f"{self.context:,}; {advice}"
            )
        request.meter.lossy.update(*(image.lossy for image in request.images))

    def answer(self, request: AnswerRequest, on_delta: Callable[[Delta], None]) -> Job[Finish]:
        """`on_delta` gets each pass's new text."""
        for image in request.images:
            request.encoded_tiles += yield from image.encode()
        prompt, decoder = self._tokenize(request, ImageInput.embeddings), self.model.decoder
        most = (
            request.form.rows_needed if isinstance(request.form, ChoiceTree) else request.options.token_limit
        )
        rows = min(len(prompt.tokens) + most + _SPARE_ROWS, self.context)
        state = decoder.reserve(rows, on_demand=True)
        try:
            yield AwaitRows(decoder.pool, state.cache, len(prompt.tokens))  # for the prefix cache to fill
            return (yield from self._generate(request, prompt, state, on_delta))
        finally:
            decoder.release(state)

    def _tokenize(self, request: AnswerRequest, embed: Callable[[ImageInput], ImageEmbeddings]) -> Prompt:
        turns = [
            Turn(role, [part if isinstance(part, str) else embed(part) for part in parts])
            for role, parts in request.turns
        ]
        return self.model.tokenize(turns)

    def _generate(
        self, request: AnswerRequest, prompt: Prompt, state: LlamaState, on_delta: Callable[[Delta], None]
    ) -> Job[Finish]:
        options, salt = request.options, request.cache_salt
        cached_features = self.prefix_cache.restore(prompt, state.cache, salt)
        request.cached_tokens = state.cache.length
        features, attention = yield from self.model.prefill(state, prompt)
        features = torch.cat([*cached_features, features])
        if isinstance(request.form, ChoiceTree):
            self.prefix_cache.store(prompt.keys[:-1], state.cache, features, salt)
            on_delta((yield from self._choose(request, request.form, prompt, state)))
            return "end"

        grammar = request.form
        stop_loops = options.stop_loops and not options.temperature and grammar is None
        detokenizer = Detokenizer(self.model.tokenizer, options.stop, on_delta, request.prefix, stop_loops)
        generation = Generation(
            state=state,
            prompt=prompt.tokens,
            max_tokens=min(options.token_limit, self.context - len(prompt.tokens)),
            end_tokens=self.model.decoder.config.end_tokens,
            sampling=_sampling(options),
            logit_rule=grammar,
            forced_ending=grammar.ending if grammar else None,
            stop_policy=detokenizer,
            num_top_logprobs=options.logprobs or 0,
        )
        if options.logprobs is not None:
            detokenizer.scores = Scores(generation.logprobs, generation.top_logprobs, self.forms.token_bytes)
        request.output, began = generation.output, time.perf_counter()
        self._attach_drafter(generation, request, prompt, PrefillOutput(features, attention))
        request.meter.decode_seconds += time.perf_counter() - began
        try:
            yield Decode(self.model.loop, generation)
        except GeneratorExit:  # cancelled, and a new question about the same pictures is likely
            self.prefix_cache.store(prompt.keys[:-1], state.cache, features, salt)
            raise
        if grammar is not None:
            grammar.check(generation.output[:-1])
        detokenizer.flush(final=True)
        features = torch.cat([features, torch.stack(generation.features)])
        self.prefix_cache.store([*prompt.keys, *generation.output][:-1], state.cache, features, salt)
        if detokenizer.looped or (grammar is not None and grammar.ended_loop):
            request.meter.lossy.add("repetition")
        return "stop" if detokenizer.stopped else "end" if generation.ended else "length"

    def _choose(
        self, request: AnswerRequest, tree: ChoiceTree, prompt: Prompt, state: LlamaState
    ) -> Job[Delta]:
        """The likeliest of the choices, or with a temperature, a sample of them."""
        options, meter, began = request.options, request.meter, request.meter.seconds
        logprobs = yield from tree.score(self.model.loop, state, prompt.tokens)
        index = int(logprobs.argmax())
        if options.temperature:
            index, _ = draw(logprobs[None], _sampling(options), rng.position_key(options.seed, 0))
        meter.tokens, meter.passes = tree.lengths[index], len(tree.passes)
        meter.decode_seconds = meter.seconds - began
        request.choices, delta = choice_results(options, logprobs.tolist(), index)
        return delta

    def _attach_drafter(
        self, generation: Generation, request: AnswerRequest, prompt: Prompt, prefill: PrefillOutput
    ) -> None:
        options, drafters = request.options, list[Drafter]()
        if self.eagle is not None and (trained := _TRAINED_DRAFTERS.get(options.draft)):
            tiles = {first: len(rows) for first, rows in prompt.embeddings.items()}
            capacity, visual = generation.state.cache.limit, options.draft_visual
            form = request.form
            guide = GrammarGuide(form, len(prompt.tokens)) if isinstance(form, Grammar) else None
            drafters.append(trained(self.eagle, prompt.tokens, tiles, prefill, capacity, visual, guide))
            generation.draft_budget.balance = _TRAINED_BUDGET
        if options.draft in ("auto", "model-free"):
            drafters += [SuffixDrafter()] if drafters else [SuffixDrafter(), RecyclingDrafter()]
            if request.previous_output:
                drafters.append(HypothesisDrafter(request.previous_output, len(prompt.tokens)))
        if drafters:
            generation.drafter = drafters[0] if len(drafters) == 1 else MergedDrafter(*drafters)
            if isinstance(request.form, Grammar):
                generation.drafter = GrammarDrafter(request.form, len(prompt.tokens), generation.drafter)
                generation.draft_budget.balance = _TRAINED_BUDGET


def _sampling(options: DescribeOptions) -> Sampling:
    return Sampling(options.temperature, options.seed, options.top_k, options.top_p)
