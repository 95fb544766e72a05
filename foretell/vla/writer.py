"""One chunk's work on the model's thread, from an encoded observation to action tokens."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from foretell.api.control import ControlOptions
from foretell.api.errors import InputError
from foretell.decoding.drafters.jacobi import JacobiDrafter
from foretell.decoding.engine import Decode, Job, Meter, complete, when_free
from foretell.decoding.generation import Generation, Prefill, StopPolicy
from foretell.decoding.loop import DecodeLoop
from foretell.decoding.rules import Exact, Tolerance
from foretell.decoding.sizing import FLAT_COST, MAX_NODES
from foretell.models.llama import LlamaState
from foretell.vla.actions import BINS
from foretell.vla.policy import Encode, Policy
from foretell.vla.repeat import RepeatDrafter
from foretell.vla.selection import keep_informative

_PREFILL_TOKENS = 512  # an observation is prefilled in one pass, since its robot can do nothing before that
_WARMING_TOKENS = 4
_NOT_FINITE = "the policy's output is not finite; state or images may be far outside its training data"


class Task(NamedTuple):
    encode: Encode
    forced: list[int]
    guess: list[int]
    """At the tokens after those, and as many as are wanted."""
    last: list[int]
    """A guess at the action before the chunk."""
    radii: tuple[int, ...]
    options: ControlOptions
    meter: Meter


class Written(NamedTuple):
    tokens: list[int]
    """After the forced ones. At a deadline there are fewer than were wanted."""
    confirmed: int


class Writer:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._loop = DecodeLoop(policy.decoder, FLAT_COST, _PREFILL_TOKENS)  # drafts have a fixed size

    def write(self, task: Task) -> Job[Written]:
        decoder = self._policy.decoder
        before, visual, after = yield from task.encode()
        if not all(part.isfinite().all() for part in (visual, after)):
            raise InputError(_NOT_FINITE)
        if task.options.keep_visual < 1:
            visual = keep_informative(visual, task.options.keep_visual)
            task.meter.lossy.add("keep_visual")
        rows = torch.cat([before, visual, after])
        prompt = [0] * len(rows) + task.forced
        cache = (
            yield from when_free(decoder.pool, lambda: decoder.reserve(len(prompt) + len(task.guess) - 1))
        ).cache
        offsets = self._policy.offsets
        state = LlamaState(cache, {0: rows}, None if offsets is None else torch.cat([0 * rows, offsets]))
        try:
            yield Decode(self._loop, Prefill(state, prompt[:-1]))
            return (yield from self._decode(task, state, prompt))
        finally:
            decoder.release(state)

    def _decode(self, task: Task, state: LlamaState, prompt: list[int]) -> Job[Written]:
        options, meter, count = task.options, task.meter, len(task.guess)
        block = min(count, MAX_NODES)
        rule = Tolerance(range(BINS), task.radii, block) if any(task.radii) else Exact(block)
        generation = Generation(state=state, prompt=prompt, max_tokens=count, rule=rule)
        jacobi = JacobiDrafter(task.guess, len(prompt), block)
        if options.draft == "repeat":
            generation.drafter = RepeatDrafter(task.last, len(prompt) - len(task.forced))
        elif options.draft != "none":
            generation.drafter = jacobi
        if rule.lossy:
            meter.lossy.add(rule.lossy)
        if options.early_exit:
            generation.stop_policy = EarlyExit(options.early_exit, block, count)
        try:
            yield Decode(self._loop, generation)
        except TimeoutError:
            tail: Sequence[int] = ()
        else:
            tail = jacobi.guesses(range(len(generation.tokens), len(prompt) + count))
        if not math.isfinite(sum(generation.logprobs)):
            raise InputError(_NOT_FINITE)
        if tail:
            meter.lossy.add("early_exit")
            meter.tokens += len(tail)
        return Written([*generation.output, *tail], len(generation.output))


class EarlyExit(StopPolicy):
    """Stops after so many passes. A chunk longer than a block goes on until a pass has reached its end."""

    def __init__(self, passes: int, block: int, max_tokens: int) -> None:
        self._passes_left, self._block, self._max_tokens = passes, block, max_tokens
        self._pass_start = 0

    def stop_after_pass(self, output: list[int]) -> bool:
        reached_end = self._pass_start + self._block + 1 >= self._max_tokens
        self._passes_left, self._pass_start = self._passes_left - 1, len(output)
        return self._passes_left <= 0 and reached_end


def warm_up(policy: Policy) -> None:
    """Call on the model's thread. A first call of each kernel is slow, and a robot should not meet it."""
    decoder, rows = policy.decoder, torch.cat(complete(policy.blank()()))
    state = decoder.reserve(len(rows) + _WARMING_TOKENS)
    state.embeddings[0] = rows
    prompt, rule = [0] * len(rows), Exact(_WARMING_TOKENS)
    generation = Generation(
        state=state, prompt=prompt, max_tokens=_WARMING_TOKENS, rule=rule, drafter=JacobiDrafter()
    )
    DecodeLoop(decoder, FLAT_COST).run(generation)
    decoder.release(state)
