"""Each figure is a ratio of timings that were interleaved within this run."""

import argparse
import statistics
import time
from collections.abc import Mapping, Sequence

import torch

from benchmarks.decoding.agreement import measure_agreement
from benchmarks.decoding.controls import BestChain, Useless
from benchmarks.decoding.prompts import REPORT, TUNING
from benchmarks.decoding.race import Lane, MakeDrafter, Track
from foretell.decoding.draft import ROOT, Draft, Drafter, Verdict
from foretell.decoding.drafters.jacobi import JacobiDrafter
from foretell.decoding.drafters.merged import MergedDrafter
from foretell.decoding.drafters.model import Follower, ModelDrafter, require_same_vocabulary
from foretell.decoding.drafters.recycling import RecyclingDrafter
from foretell.decoding.drafters.suffix import SuffixDrafter
from foretell.decoding.generation import Generation
from foretell.decoding.loop import DecodeLoop
from foretell.decoding.sizing import PassCost
from foretell.kernels import select_backend
from foretell.models.llama import Llama, LlamaState

TARGET, SMALL = "HuggingFaceTB/SmolVLM-500M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
PARTS = ("passes", "batch", "useless", "drafters", "model", "int8")
_ROUNDS = 20


class _BinaryTree:
    def __init__(self, nodes: int) -> None:
        self._nodes = nodes

    def propose(self, tokens: Sequence[int], limit: int) -> Draft:
        draft = Draft()
        for node in range(self._nodes):
            draft.add(node, max(node // 2 - 1, ROOT), 1.0)
        return draft

    def observe(self, verdict: Verdict) -> None:
        """The tree is fixed."""


def passes(track: Track, questions: Mapping[str, str]) -> None:
    """Whole steps of the loop, with logits and acceptance, on a tree of drafted nodes below the root."""
    flat = DecodeLoop(track.model, PassCost((1, 2), (1.0, 1.0)))  # so that no tree is cut
    prompt = track.encode(questions["summary"])
    times: dict[int, list[float]] = {nodes: [] for nodes in (0, 4, 7, 8, 16, 32)}
    state = track.start(prompt, 64, None).state
    for _ in range(_ROUNDS):
        for nodes, seconds in times.items():
            state.cache.length = len(prompt) - 1
            generation = Generation(state=state, prompt=prompt, max_tokens=64, drafter=_BinaryTree(nodes))
            began = time.perf_counter()
            flat.step([generation])
            seconds.append(time.perf_counter() - began)
    track.model.pool.release(state.cache)
    plain = times.pop(0)
    print(f"\nA single-token pass after {len(prompt)} tokens: {statistics.median(plain) * 1000:.1f} ms")
    for nodes, seconds in times.items():
        ratio = statistics.median(tree / single for tree, single in zip(seconds, plain, strict=True))
        verdict = _target(nodes == 8, ratio <= 1.5, "1.5")
        print(f"  with a tree of {nodes:2} drafted nodes below that token: {ratio:.2f} passes{verdict}")


def batch(track: Track, questions: Mapping[str, str], tokens: int) -> None:
    prompts = [track.encode(question) for question in questions.values()]
    alone = [Lane([track.start(prompt, tokens, None, ends=False)]) for prompt in prompts]
    together = Lane([track.start(prompt, tokens, None, ends=False) for prompt in prompts])
    track.race([*alone, together])
    one = _total(alone).speed
    ratio = together.speed / one
    print(f"\nOne stream: {one:.0f} tokens/s. {len(prompts)} together: {together.speed:.0f} tokens/s")
    print(f"  {ratio:.2f}x{_target(True, ratio >= 4, '4')}")


def useless(track: Track, questions: Mapping[str, str], tokens: int) -> None:
    vocabulary, one_pass = track.model.config.vocab_size, track.loop.cost.seconds[0]
    drafters: dict[str, MakeDrafter] = {
        f"{cost:g} passes a proposal": lambda _, cost=cost: Useless(vocabulary, cost * one_pass)
        for cost in (0, 0.5, 2)
    }
    lanes = drafters | {"control": lambda _: None}
    # It is wrong whatever the question, so two suffice. Answers run to their full length.
    races = [track.compare(questions[kind], tokens, lanes, ends=False) for kind in ("explain", "summary")]
    plain = _total([race["plain"] for race in races])
    print(f"\nA useless drafter, over {plain.tokens} tokens in {len(races)} answers")
    for name in (*drafters, "control"):  # the control is plain decoding again, and shows the noise
        loss = plain.speed / _total([race[name] for race in races]).speed - 1
        print(f"  {name}: {loss:+.1%} time{_target(name in drafters, loss <= 0.05, '5%')}")


def model_free(track: Track, questions: Mapping[str, str], tokens: int) -> None:
    def merged() -> Drafter:
        return MergedDrafter(SuffixDrafter(), RecyclingDrafter(), JacobiDrafter())

    drafters: dict[str, MakeDrafter] = {
        "suffix": lambda _: SuffixDrafter(),
        "suffix, best chain": lambda _: BestChain(SuffixDrafter()),
        "recycling": lambda _: RecyclingDrafter(),
        "recycling, best chain": lambda _: BestChain(RecyclingDrafter()),
        "jacobi": lambda _: JacobiDrafter(),
        "all three": lambda _: merged(),
        "all three, best chain": lambda _: BestChain(merged()),
    }
    _table({kind: track.compare(question, tokens, drafters) for kind, question in questions.items()})


def small_model(track: Track, small: Track, questions: Mapping[str, str], tokens: int) -> None:
    require_same_vocabulary(track.tokenizer, small.tokenizer)
    step_cost = small.loop.cost.seconds[0] / track.loop.cost.seconds[0]
    print(f"\nA pass of {small.checkpoint.name} costs {step_cost:.2f} of the target's")
    states: list[LlamaState] = []

    def drafter(prompt: list[int]) -> Drafter:
        states.append(small.model.reserve(len(prompt) + tokens + 32))
        follower = Follower(small.model, states[-1], track.model.config.vocab_size)
        for _ in follower.read(prompt):  # untimed, like the target's reading of it
            pass
        return ModelDrafter(follower, step_cost)

    drafters: dict[str, MakeDrafter] = {
        "model": drafter,
        "model, best chain": lambda p: BestChain(drafter(p)),
    }
    races = {}
    for kind in list(questions)[::2]:
        races[kind] = track.compare(questions[kind], tokens, drafters)
        while states:
            small.model.release(states.pop())
    _table(races)


def int8(track: Track, judged: bool) -> None:
    exact = Llama(track.checkpoint, select_backend("cpu", "fp32", track.model.backend.threads), 512)
    agreement = measure_agreement(exact, track.model, track.tokenizer)
    positions = torch.cat(list(agreement.values())).float()
    share, name = positions.mean().item(), track.checkpoint.name
    print(f"\n{name} in int8 has fp32's top token at {share:.1%} of {len(positions)} positions", end="")
    print(_target(judged, share >= 0.95, "95%"))
    print(" ", ", ".join(f"{kind} {same.float().mean():.0%}" for kind, same in agreement.items()))


def _table(races: Mapping[str, Mapping[str, Lane]]) -> None:
    names = list(next(iter(races.values())))
    totals = {name: _total([race[name] for race in races.values()]) for name in names}
    print(f"\n{'':22}{'tokens/pass':>12}{'speed-up':>11}", *(f"{kind:>10}" for kind in races))
    lengths = (f"{race['plain'].tokens:10}" for race in races.values())
    print(f"{'tokens':34}{totals['plain'].tokens:11}", *lengths)
    for name in names[1:]:
        total, each = totals[name], (race[name].speed / race["plain"].speed for race in races.values())
        overall = f"{total.tokens / total.passes:12.2f}{total.speed / totals['plain'].speed:10.2f}x"
        print(f"{name:22}{overall}", *(f"{ratio:9.2f}x" for ratio in each))


def _total(lanes: Sequence[Lane]) -> Lane:
    return Lane(
        tokens=sum(lane.tokens for lane in lanes),
        passes=sum(lane.passes for lane in lanes),
        seconds=sum(lane.seconds for lane in lanes),
    )


def _target(applies: bool, met: bool, figure: str) -> str:
    return f" (target {figure}: {'met' if met else 'MISSED'})" if applies else ""


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.decoding", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--model", default=TARGET)
    parser.add_argument("--small", default=SMALL, help="a smaller model of the same vocabulary")
    parser.add_argument(
        "--tokens",
        type=int,
        default=64,
        help="the most tokens in an answer; `batch` takes half as many, and `useless` twice as many",
    )
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--tuning", action="store_true", help="use the prompts that are kept for tuning")
    arguments = parser.parse_args()
    if arguments.tokens < 2:
        parser.error("--tokens must be at least 2")

    backend, tokens = select_backend("cpu", "int8", arguments.threads), arguments.tokens
    track, questions = Track(arguments.model, backend), TUNING if arguments.tuning else REPORT
    print(f"{arguments.model}, int8, {backend.name}, {backend.threads} threads")
    if "passes" in arguments.only:
        passes(track, questions)
    if "batch" in arguments.only:
        batch(track, questions, tokens // 2)
    if "useless" in arguments.only:
        useless(track, questions, 2 * tokens)
    if "drafters" in arguments.only:
        model_free(track, questions, tokens)
    if {"model", "int8"} & set(arguments.only):
        small = Track(arguments.small, backend)
        if "model" in arguments.only:
            small_model(track, small, questions, tokens)
        if "int8" in arguments.only:
            int8(small, judged=True)
            int8(track, judged=False)


if __name__ == "__main__":
    with torch.inference_mode():
        main()
