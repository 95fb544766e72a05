"""One answer's work, from pictures to tokens."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from PIL import Image

from foretell.api.errors import InputError
from foretell.api.vision import DescribeOptions, Finish
from foretell.decoding.engine import Decode, Job, Meter, complete, when_free
from foretell.decoding.generation import Generation
from foretell.decoding.loop import measure_cost
from foretell.kernels import Backend, Sampling
from foretell.models.checkpoint import Checkpoint
from foretell.models.llama import LlamaState
from foretell.models.weights import Weights
from foretell.vlm.caches import PrefixCache
from foretell.vlm.drafts import attach_drafter, check_draft
from foretell.vlm.eagle.network import Network
from foretell.vlm.family import Sight, Turn
from foretell.vlm.looks import Look, Looks
from foretell.vlm.model import VisionLanguageModel
from foretell.vlm.prompt import Prompt
from foretell.vlm.text import Writer

KV_ROWS = 16_384
CACHED_ROWS, CACHED_TILES = 4096, 128

_SPARE_ROWS = 32  # so that the last drafts can branch
_MEASURED_CONTEXT = 512
_TOKEN_CHARACTERS = 16  # text that averages more than this is too long by its length alone


@dataclass(eq=False)
class Request:
    turns: Sequence[tuple[str, Sequence[str | Look]]]
    options: DescribeOptions
    meter: Meter
    earlier: Sequence[int] = ()
    """The answer to the same question about an earlier frame."""
    cache_salt: str = ""
    """Only requests with the same salt share cached work."""

    prompt_tokens: int = field(default=0, init=False)
    cached_tokens: int = field(default=0, init=False)
    encoded_tiles: int = field(default=0, init=False)
    output: list[int] = field(default_factory=list, init=False)

    @property
    def looks(self) -> list[Look]:
        return [part for _, parts in self.turns for part in parts if isinstance(part, Look)]

    def seen(self, see: Callable[[Look, float], Sight]) -> list[Turn]:
        share = self.options.keep_visual
        return [
            Turn(role, [part if isinstance(part, str) else see(part, share) for part in parts])
            for role, parts in self.turns
        ]


class Answerer:
    def __init__(
        self, checkpoint: Checkpoint, backend: Backend, weights: Callable[[], Weights | None]
    ) -> None:
        """Call on the engine's thread. `weights` is asked for the drafter's once the model has loaded."""
        self.model = model = VisionLanguageModel(checkpoint, backend, KV_ROWS)
        decoder, trained = model.decoder, weights()
        self.network = None if trained is None else Network(trained, checkpoint, decoder)
        self.context = min(decoder.config.max_positions, decoder.config.sliding_window or KV_ROWS, KV_ROWS)
        self.looks = Looks(model.family, CACHED_TILES)
        self.prefixes = PrefixCache(decoder.pool, CACHED_ROWS)

        rows = min(_MEASURED_CONTEXT + _SPARE_ROWS, self.context)
        state = decoder.reserve(rows)
        model.loop.cost = measure_cost(decoder, state, rows - _SPARE_ROWS)
        decoder.release(state)
        complete(model.family.encode(model.family.cut(Image.new("RGB", (2, 2)), 1).pixels[0]))  # to warm it

    def budget(self, options: DescribeOptions) -> int:
        """Tiles for each picture."""
        most = self.model.family.most_tiles
        return min(options.tiles or (1 if self.model.backend.device.type == "cpu" else most), most)

    def check(self, request: Request) -> None:
        """Refuse what cannot be answered, before any work. Any thread may call this."""
        check_draft(request.options, self.network)
        advice = "shorten it, or use fewer pictures or tiles"
        characters = sum(len(part) for _, parts in request.turns for part in parts if isinstance(part, str))
        if characters > _TOKEN_CHARACTERS * self.context:
            raise InputError(f"the conversation's {characters:,} characters do not fit the model; {advice}")
        request.prompt_tokens = len(self.model.prompt(request.seen(Look.outline)).tokens)
        if request.prompt_tokens >= self.context:
            raise InputError(
                f"the conversation has {request.prompt_tokens:,} tokens, and the model's context is "
                f"{self.context:,}; {advice}"
            )
        if request.looks and request.options.keep_visual < 1:
            request.meter.lossy.add("keep_visual")
        if request.looks and self.budget(request.options) < self.model.family.most_tiles:
            request.meter.lossy.add("tiles")

    def answer(self, request: Request, say: Callable[[str], None]) -> Job[Finish]:
        """`say` gets each pass's new text."""
        for look in request.looks:
            request.encoded_tiles += yield from look.encode()
        prompt, decoder = self.model.prompt(request.seen(Look.sight)), self.model.decoder
        rows = min(len(prompt.tokens) + request.options.max_tokens + _SPARE_ROWS, self.context)
        state = yield from when_free(decoder.pool, lambda: decoder.reserve(rows))
        try:
            return (yield from self._write(request, prompt, state, say))
        finally:
            decoder.release(state)

    def _write(
        self, request: Request, prompt: Prompt, state: LlamaState, say: Callable[[str], None]
    ) -> Job[Finish]:
        options, meter = request.options, request.meter
        known = self.prefixes.restore(prompt, state.cache, request.cache_salt)
        request.cached_tokens = state.cache.length
        reading = yield from self.model.read(state, prompt)
        reading = reading._replace(features=torch.cat([*known, reading.features]))

        writer = Writer(self.model.tokenizer, options.stop, say)
        generation = Generation(
            state=state,
            prompt=prompt.tokens,
            max_tokens=min(options.max_tokens, self.context - len(prompt.tokens)),
            end_tokens=self.model.decoder.config.end_tokens,
            stop_policy=writer,
            sampling=Sampling(options.temperature, options.seed, options.top_k, options.top_p),
        )
        request.output, began = generation.output, time.perf_counter()
        attach_drafter(generation, options, self.network, prompt, reading, request.earlier)
        meter.decode_seconds += time.perf_counter() - began
        try:
            yield Decode(self.model.loop, generation)
        except GeneratorExit:  # cancelled, and a new question about the same pictures is likely
            self.prefixes.store(prompt.keys[:-1], state.cache, [reading.features], request.cache_salt)
            raise
        say(writer.take(last=True))
        features = [reading.features, torch.stack(generation.features)]
        self.prefixes.store(
            [*prompt.keys, *generation.output][:-1], state.cache, features, request.cache_salt
        )
        return "stop" if writer.stopped else "end" if generation.ended else "length"
