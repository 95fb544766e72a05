"""One chunk's work on the engine's thread: encode the observation, prefill it, and decode action tokens."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

from foretell.api.control import ControlOptions
from foretell.api.errors import InputError
from foretell.decoding.draft import Draft, Drafter
from foretell.decoding.drafters.jacobi import JacobiDrafter
from foretell.decoding.generation import Generation, Prefill, StopPolicy
from foretell.decoding.jobs import Decode, Job, Meter, complete, when_free
from foretell.decoding.loop import DecodeLoop
from foretell.decoding.rules import Exact, Tolerance
from foretell.decoding.sizing import FLAT_COST, MAX_NODES
from foretell.kernels import Backend
from foretell.models.llama import LlamaState
from foretell.models.repository import Repository
from foretell.models.weights import Weights
from foretell.vla.openvla.policy import load_openvla
from foretell.vla.policy import BINS, Encoding, Policy, peak_at_mean
from foretell.vla.small import KIND, SmallPolicy, policy_file
from foretell.vla.smolvlm import SmolVLMPolicy, is_adapter
from foretell.vla.vla0.checkpoint import is_vla0
from foretell.vla.vla0.numerals import DRAFT_NODES, ChunkText, Numerals, spell
from foretell.vla.vla0.policy import VLA0

_PREFILL_TOKENS = 512  # an observation is prefilled in one pass, since its robot can do nothing before that
_RANK_FLOOR = 0.01  # of the largest singular value
_NOT_FINITE = "the policy's output is not finite; state or images may be far outside its training data"


def load_policy(name: str, backend: Backend) -> Policy:
    if (path := policy_file(name)) is None:
        repository = Repository(name)
        return VLA0(repository, backend) if is_vla0(repository) else load_openvla(name, backend)
    weights = Weights.load(path, KIND)
    return (SmolVLMPolicy if is_adapter(weights) else SmallPolicy)(name, weights, backend)


class ChunkRequest(NamedTuple):
    """Its tokens are bins, one for each value, even if the policy spells them."""

    encoding: Encoding
    options: ControlOptions
    meter: Meter
    guess: list[int]
    """A first guess at the tokens after the forced ones. Its length is the number that are wanted."""
    forced: Sequence[int] = ()
    """The tokens of the scheduled actions, with which the chunk starts."""
    previous: Sequence[int] = ()
    """A guess at the tokens of the action before the chunk."""
    radii: tuple[int, ...] = ()
    averaged: Sequence[bool] = ()
    """For each value of an action, whether it decodes as its expected bin."""


class ChunkTokens(NamedTuple):
    tokens: list[int]
    """Those after the forced ones. At a deadline there are fewer than were wanted."""
    confirmed: int
    """How many of them the policy verified."""


class PolicyRunner:
    def __init__(self, policy: Policy) -> None:
        """Call on the engine's thread. It warms the kernels up, since their first calls are slow."""
        self.policy, self._numerals = policy, policy.numerals if isinstance(policy, VLA0) else None
        self.drafter = "previous chunk" if self._numerals else "jacobi"
        policy.decoder.prepare()
        self.loop = DecodeLoop(policy.decoder, FLAT_COST, _PREFILL_TOKENS)  # its drafts have a fixed size
        complete(self.generate(ChunkRequest(policy.dummy_input(), ControlOptions(), Meter(), [0] * 4)))

    def check(self, options: ControlOptions) -> None:
        """Raises an `OptionError` for a way of decoding that the policy does not have."""
        if isinstance(self.policy, VLA0):
            self.policy.check(options)

    def generate(self, request: ChunkRequest) -> Job[ChunkTokens]:
        decoder, positions = self.policy.decoder, self.policy.action_positions
        before, visual, after = yield from request.encoding
        if not (visual.isfinite().all() and after.isfinite().all()):
            raise InputError(_NOT_FINITE)
        if request.options.keep_visual < 1:
            visual = keep_informative(visual, request.options.keep_visual)
            request.meter.lossy.add("keep_visual")
        embeddings = torch.cat([before, visual, after])  # [rows, width]
        numerals = self._numerals
        forced = spell(request.forced) if numerals else request.forced
        prompt = [*[0] * len(embeddings), *forced]  # the embeddings replace the zeros
        rows = len(prompt) + len(request.guess) * (numerals.max_tokens if numerals else 1) - 1
        cache = (yield from when_free(decoder.pool, lambda: decoder.reserve(rows))).cache
        position_embeddings = None if positions is None else torch.cat([0 * embeddings, positions])
        state = LlamaState(cache, {0: embeddings}, position_embeddings)
        try:
            yield Decode(self.loop, Prefill(state, prompt[:-1]))
            if numerals:
                return (yield from self._decode_text(request, state, prompt, numerals))
            return (yield from self._decode(request, state, prompt))
        finally:
            decoder.release(state)

    def _decode(self, request: ChunkRequest, state: LlamaState, prompt: list[int]) -> Job[ChunkTokens]:
        options, meter, count = request.options, request.meter, len(request.guess)
        block = min(count, MAX_NODES)  # each draft is the whole rest of the chunk, if that fits
        rule = Tolerance(range(BINS), request.radii, block) if any(request.radii) else Exact(block)
        generation = Generation(state=state, prompt=prompt, max_tokens=count, rule=rule)
        if any(request.averaged):
            generation.logit_rule = ExpectedBins(request.averaged, count, self.policy.decoder.backend.device)
        jacobi = JacobiDrafter(request.guess, len(prompt), block)
        if options.draft == "repeat":
            generation.drafter = RepeatDrafter(request.previous, len(prompt) - len(request.forced))
        elif options.draft != "none":
            generation.drafter = jacobi
        if options.early_exit:
            generation.stop_policy = EarlyExit(options.early_exit, block, count)
        if rule.lossy:
            meter.lossy.add(rule.lossy)
        try:
            yield Decode(self.loop, generation)
            unverified = jacobi.guesses(range(len(generation.tokens), len(prompt) + count))
        except TimeoutError:
            unverified = []
        if not math.isfinite(sum(generation.logprobs)):
            raise InputError(_NOT_FINITE)
        if unverified:
            meter.lossy.add("early_exit")
            meter.tokens += len(unverified)
        return ChunkTokens(generation.output + unverified, len(generation.output))

    def _decode_text(
        self, request: ChunkRequest, state: LlamaState, prompt: list[int], numerals: Numerals
    ) -> Job[ChunkTokens]:
        draft = request.options.draft
        text = ChunkText(
            numerals, len(prompt), request.forced, request.guess, request.previous, use_guess=draft == "auto"
        )
        generation = Generation(
            state=state,
            prompt=prompt,
            max_tokens=len(request.guess) * numerals.max_tokens,
            rule=Exact(DRAFT_NODES),
            logit_rule=text,
            stop_policy=text,
            drafter=None if draft == "none" else text,
        )
        with suppress(TimeoutError):
            yield Decode(self.loop, generation)
        if not math.isfinite(sum(generation.logprobs)):
            raise InputError(_NOT_FINITE)
        bins = text.numbers(generation.output)
        return ChunkTokens(bins, len(bins))


class ExpectedBins:
    """The logit rule that makes greedy decoding take the expected bin of some values of each action."""

    def __init__(self, averaged: Sequence[bool], max_tokens: int, device: torch.device) -> None:
        self._where = torch.tensor(averaged).repeat(max_tokens // len(averaged)).to(device, non_blocking=True)

    def __call__(self, logits: Tensor, output: list[int], draft: Draft) -> None:
        """A robot's drafts are chains, so the rows are those of the next tokens in turn."""
        logits.copy_(peak_at_mean(logits, self._where[len(output) : len(output) + len(logits)]))


class EarlyExit(StopPolicy):
    """Stops after so many passes. A chunk longer than a block goes on until a pass has reached its end."""

    def __init__(self, passes: int, block: int, max_tokens: int) -> None:
        self._passes_left, self._block, self._max_tokens = passes, block, max_tokens
        self._pass_start = 0

    def stop_after_pass(self, output: list[int]) -> bool:
        reached_end = self._pass_start + self._block + 1 >= self._max_tokens
        self._passes_left, self._pass_start = self._passes_left - 1, len(output)
        return self._passes_left <= 0 and reached_end


class RepeatDrafter(Drafter):
    """Guesses that the last action repeats. It is the baseline that Jacobi iteration has to beat."""

    def __init__(self, previous: Sequence[int], chunk_start: int) -> None:
        """`previous` is the action before the chunk, whose first token is at position `chunk_start`."""
        self._previous, self._chunk_start = previous, chunk_start

    def propose(self, tokens: Sequence[int], limit: int) -> Draft:
        last = [*self._previous, *tokens[self._chunk_start :]][-len(self._previous) :]
        return Draft.chain([last[node % len(last)] for node in range(limit)], [0.5] * limit)


def keep_informative(tokens: Tensor, share: float) -> Tensor:
    """That share of visual [tokens, width], in order, by FlashVLA's information score (arXiv:2505.21200).

    The paper scores the tokens after the decoder's second layer. This scores them before the first, so that
    no layer reads a token that is dropped.
    """
    left, values, _ = torch.linalg.svd(tokens.float(), full_matrices=False)
    scores = left.abs() @ (values * (values >= _RANK_FLOOR * values[0]))
    return tokens[scores.topk(math.ceil(share * len(tokens))).indices.sort().values]
