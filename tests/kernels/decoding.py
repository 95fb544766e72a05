"""Decoding a tiny model with drafts whose accepted path is never the first branch."""

from foretell.decoding.draft import ROOT, Draft
from foretell.decoding.generation import Generation
from foretell.decoding.loop import DecodeLoop
from foretell.decoding.rules import Exact
from foretell.decoding.sizing import PassCost


class BranchingDrafter:
    """Knows the answer, and puts a decoy before each true token, so every accepted row must be moved."""

    def __init__(self, answer):
        self.answer = answer
        self.paths = []

    def propose(self, tokens, limit):
        draft, parent = Draft(), ROOT
        for token in self.answer[len(tokens) : len(tokens) + 3]:
            draft.add(abs(token - 1), parent, 0.5)
            parent = draft.add(token, parent, 0.9)
        return draft

    def observe(self, verdict):
        self.paths.append(verdict.path)


def loop_for(target):
    """Under this cost extra nodes are free and a pass is slow, so no draft is cut or paused."""
    return DecodeLoop(target, PassCost((1, 2), (1e3, 1e3)))


def decode(target, states, prompts, samplings, answers=None, max_tokens=9):
    generations = [
        Generation(
            state=state,
            prompt=prompt,
            max_tokens=max_tokens,
            sampling=sampling,
            rule=Exact(draft_size=6),  # fixed, so that the nodes keep their order
            drafter=answers and BranchingDrafter(answers[stream].tokens),
        )
        for stream, (state, prompt, sampling) in enumerate(zip(states, prompts, samplings, strict=True))
    ]
    loop_for(target).run(*generations)
    return generations
