"""What the decoding tests share: fixed pass costs, and drafters that know the answer."""

import random

from foretell.decoding.draft import ROOT, Draft
from foretell.decoding.generation import Generation, StopPolicy
from foretell.decoding.loop import DecodeLoop
from foretell.decoding.sizing import PassCost
from foretell.kernels import select_backend
from foretell.models.checkpoint import Checkpoint
from foretell.models.llama import Llama
from tests.tiny_llama import VOCABULARY, write_tiny_llama

# A pass is said to take so long that the real time spent drafting decides nothing.
FREE = PassCost((1, 2), (1e6, 1e6))
CPU_LIKE = PassCost((1, 4, 8, 16, 32), (1e6, 1.05e6, 1.2e6, 1.4e6, 2.2e6))


def tiny_model(folder, precision="fp32", rows=1024, **changes):
    """Its unwritten KV rows are NaN, so that reading one shows."""
    model = Llama(Checkpoint(write_tiny_llama(folder, **changes)), select_backend("cpu", precision, 1), rows)
    model.backend.claim_threads()
    model.pool.tensor.fill_(float("nan"))
    return model


def random_prompt(seed, length):
    return random.Random(seed).choices(range(VOCABULARY), k=length)


def start(model, prompt, max_tokens=32, spare=40, **options):
    state = model.reserve(len(prompt) + max_tokens - 1 + spare)
    return Generation(state=state, prompt=prompt, max_tokens=max_tokens, **options)


def decode(model, prompt, max_tokens=32, cost=FREE, **options):
    """The finished generation, and the number of passes that it took."""
    generation, loop, passes = start(model, prompt, max_tokens, **options), DecodeLoop(model, cost), 0
    try:
        while not generation.finished:
            loop.step([generation])
            passes += 1
    finally:
        model.release(generation.state)
    return generation, passes


class StopWhen(StopPolicy):
    def __init__(self, predicate):
        self.stop_at_token = predicate


class RandomTrees:
    """The true tokens, scattered among decoys: twins, right tokens under wrong parents, and absurd probs."""

    def __init__(self, truth, seed, nodes=24):
        self.truth, self.random, self.nodes = truth, random.Random(seed), nodes

    def propose(self, tokens, limit):
        draft, depths, choose = Draft(), {ROOT: 0}, self.random.choice
        for _ in range(self.random.randint(0, self.nodes)):  # heedless of the limit
            parent = choose([len(draft) - 1, self.random.randrange(ROOT, len(draft))])
            true = self.truth[min(len(tokens) + depths[parent], len(self.truth) - 1)]
            token = choose([true, true, self.random.randrange(VOCABULARY)])
            prob = choose([0.2, 0.5, 0.9, 1.0, 7.0] * 4 + [0.0, -1.0, float("nan"), float("inf")])
            depths[draft.add(token, parent, prob)] = depths[parent] + 1
        return draft

    def observe(self, verdict):
        pass
