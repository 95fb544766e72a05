"""Timing several ways to decode, a pass at a time in turn, so that a busy moment slows them all alike."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from foretell.decoding.draft import Drafter
from foretell.decoding.generation import Generation, Prefill
from foretell.decoding.loop import DecodeLoop, measure_cost
from foretell.decoding.sizing import MAX_NODES
from foretell.kernels import Backend
from foretell.models.checkpoint import Checkpoint
from foretell.models.llama import Llama
from foretell.vlm.model import FAMILIES, VisionLanguageModel

MakeDrafter = Callable[[list[int]], Drafter | None]
"""From the prompt."""


@dataclass
class Variant:
    """The generations that one way of decoding steps together, and its totals."""

    generations: Sequence[Generation] = field(default_factory=list)
    tokens: int = 0
    passes: int = 0
    seconds: float = 0.0

    @property
    def speed(self) -> float:
        return self.tokens / self.seconds


class TimedModel:
    def __init__(self, name: str, backend: Backend) -> None:
        self.checkpoint = checkpoint = Checkpoint(name)
        self.tokenizer = checkpoint.tokenizer()
        if checkpoint.config["model_type"] in FAMILIES:  # rounded as it is served
            self.model = VisionLanguageModel(checkpoint, backend, kv_rows=8192).decoder
        else:
            self.model = Llama(checkpoint, backend, kv_rows=8192)
        backend.claim_threads()
        state = self.model.reserve(256)
        self.loop = DecodeLoop(self.model, measure_cost(self.model, state))
        self.model.release(state)

    def encode(self, question: str) -> list[int]:
        """In SmolVLM's chat format."""
        return self.tokenizer.encode(f"<|im_start|>User: {question}<end_of_utterance>\nAssistant:").ids

    def start(self, prompt: list[int], tokens: int, drafter: Drafter | None, ends: bool = True) -> Generation:
        """A generation that has prefilled its prompt but for the last token, which the first pass takes."""
        state = self.model.reserve(len(prompt) + tokens + MAX_NODES)
        self.loop.run(Prefill(state, prompt[:-1]))
        end_tokens = self.model.config.end_tokens if ends else ()
        return Generation(
            state=state, prompt=prompt, max_tokens=tokens, end_tokens=end_tokens, drafter=drafter
        )

    def run_interleaved(self, variants: Sequence[Variant]) -> None:
        """Run all generations to their ends, always stepping the variant that is furthest behind."""
        while running := [
            variant for variant in variants if not all(g.finished for g in variant.generations)
        ]:
            variant = min(running, key=lambda variant: len(variant.generations[0].output))
            began = time.perf_counter()
            self.loop.step([g for g in variant.generations if not g.finished])
            variant.seconds += time.perf_counter() - began
            variant.passes += 1
        for variant in variants:
            for generation in variant.generations:
                variant.tokens += len(generation.output)
                self.model.pool.release(generation.state.cache)

    def compare(
        self, question: str, tokens: int, drafters: Mapping[str, MakeDrafter], ends: bool = True
    ) -> dict[str, Variant]:
        """One stream with each drafter and one, named plain, without. All must write the same tokens."""
        prompt = self.encode(question)
        variants = {"plain": Variant([self.start(prompt, tokens, None, ends)])}
        for name, make in drafters.items():
            variants[name] = Variant([self.start(prompt, tokens, make(prompt), ends)])
        self.run_interleaved(list(variants.values()))
        for name, variant in variants.items():
            if variant.generations[0].output != variants["plain"].generations[0].output:
                print(f"{name} departs from plain decoding on {question[:40]!r}")
        return variants
