"""Each figure is a ratio of timings that were interleaved within this run."""

import argparse
import statistics
import time
from collections.abc import Mapping, Sequence

import torch

from benchmarks.decoding.agreement import measure_agreement
from benchmarks.decoding.controls import BestChain, RandomDrafter
from benchmarks.decoding.prompts import REPORT, TUNING
from benchmarks.decoding.timing import MakeDrafter, TimedModel, Variant
from foretell.decoding.draft import ROOT, Draft, Drafter
from foretell.decoding.drafters.jacobi import JacobiDrafter
from foretell.decoding.drafters.merged import MergedDrafter
from foretell.decoding.drafters.model import Follower, ModelDrafter, require_same_vocabulary
from foretell.decoding.drafters.recycling import RecyclingDrafter
from foretell.decoding.drafters.suffix import SuffixDrafter
from foretell.decoding.generation import Generation
from foretell.decoding.loop import DecodeLoop
from foretell.decoding.sizing import FLAT_COST
from foretell.kernels import select_backend
from foretell.models.llama import Llama, LlamaState

TARGET, SMALL = "HuggingFaceTB/SmolVLM-500M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
PARTS = ("passes", "batch", "useless", "drafters", "model", "int8")
_ROUNDS = 20


class _BinaryTree(Drafter):
    def __init__(self, nodes: int) -> None:
        self._nodes = nodes

    def propose(self, tokens: Sequence[int], limit: int) -> Draft:
        draft = Draft()
        for node in range(self._nodes):
            draft.add(node, max(node // 2 - 1, ROOT), 1.0)
        return draft


def passes(target: TimedModel, questions: Mapping[str, str]) -> None:
    """Whole steps of the loop, with logits and acceptance, on a tree of drafted nodes below the root."""
    flat = DecodeLoop(target.model, FLAT_COST)  # so that no tree is cut
    prompt = target.encode(questions["summary"])
    times: dict[int, list[float]] = {nodes: [] for nodes in (0, 4, 7, 8, 16, 32)}
    state = target.start(prompt, 64, None).state
    for _ in range(_ROUNDS):
        for nodes, seconds in times.items():
            state.cache.length = len(prompt) - 1
            generation = Generation(state=state, prompt=prompt, max_tokens=64, drafter=_BinaryTree(nodes))
            began = time.perf_counter()
            flat.step([generation])
            seconds.append(time.perf_counter() - began)
    target.model.pool.release(state.cache)
    plain = times.pop(0)
    print(f"\nA single-token pass after {len(prompt)} tokens: {statistics.median(plain) * 1000:.1f} ms")
    for nodes, seconds in times.items():
        ratio = statistics.median(tree / single for tree, single in zip(seconds, plain, strict=True))
        goal = _goal(nodes == 8, ratio <= 1.5, "1.5")
        print(f"  with a tree of {nodes:2} drafted nodes below that token: {ratio:.2f} passes{goal}")


def batch(target: TimedModel, questions: Mapping[str, str], tokens: int) -> None:
    prompts = [target.encode(question) for question in questions.values()]
    alone = [Variant([target.start(prompt, tokens, None, ends=False)]) for prompt in prompts]
    together = Variant([target.start(prompt, tokens, None, ends=False) for prompt in prompts])
    target.run_interleaved([*alone, together])
    one = _total(alone).speed
    ratio = together.speed / one
    print(f"\nOne stream: {one:.0f} tokens/s. {len(prompts)} together: {together.speed:.0f} tokens/s")
    print(f"  {ratio:.2f}x{_goal(True, ratio >= 4, '4')}")


def useless(target: TimedModel, questions: Mapping[str, str], tokens: int) -> None:
    vocabulary, one_pass = target.model.config.vocab_size, target.loop.cost.seconds[0]
    drafters: dict[str, MakeDrafter] = {
        f"{cost:g} passes a proposal": lambda _, cost=cost: RandomDrafter(vocabulary, cost * one_pass)
        for cost in (0, 0.5, 2)
    }
    variants = drafters | {"control": lambda _: None}
    # It is wrong whatever the question, so two suffice. Answers run to their full length.
    results = [
        target.compare(questions[kind], tokens, variants, ends=False) for kind in ("explain", "summary")
    ]
    plain = _total([result["plain"] for result in results])
    print(f"\nA useless drafter, over {plain.tokens} tokens in {len(results)} answers")
    for name in (*drafters, "control"):  # the control is plain decoding again, and shows the noise
        loss = plain.speed / _total([result[name] for result in results]).speed - 1
        print(f"  {name}: {loss:+.1%} time{_goal(name in drafters, loss <= 0.05, '5%')}")


def model_free(target: TimedModel, questions: Mapping[str, str], tokens: int) -> None:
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
    _table({kind: target.compare(question, tokens, drafters) for kind, question in questions.items()})


def small_model(target: TimedModel, small: TimedModel, questions: Mapping[str, str], tokens: int) -> None:
    require_same_vocabulary(target.tokenizer, small.tokenizer)
    step_cost = small.loop.cost.seconds[0] / target.loop.cost.seconds[0]
    print(f"\nA pass of {small.checkpoint.name} costs {step_cost:.2f} of the target's")
    states: list[LlamaState] = []

    def drafter(prompt: list[int]) -> Drafter:
        states.append(small.model.reserve(len(prompt) + tokens + 32))
        follower = Follower(small.model, states[-1], target.model.config.vocab_size)
        for _ in follower.read(prompt):  # untimed, like the target's prefill
            pass
        return ModelDrafter(follower, step_cost)

    drafters: dict[str, MakeDrafter] = {
        "model": drafter,
        "model, best chain": lambda p: BestChain(drafter(p)),
    }
    results = {}
    for kind in list(questions)[::2]:
        results[kind] = target.compare(questions[kind], tokens, drafters)
        while states:
            small.model.release(states.pop())
    _table(results)


def int8(target: TimedModel, judged: bool) -> None:
    exact = Llama(target.checkpoint, select_backend("cpu", "fp32", target.model.backend.threads), 512)
    agreement = measure_agreement(exact, target.model, target.tokenizer)
    positions = torch.cat(list(agreement.values())).float()
    share, name = positions.mean().item(), target.checkpoint.name
    print(f"\n{name} in int8 has fp32's top token at {share:.1%} of {len(positions)} positions", end="")
    print(_goal(judged, share >= 0.95, "95%"))
    print(" ", ", ".join(f"{kind} {same.float().mean():.0%}" for kind, same in agreement.items()))


def _table(results: Mapping[str, Mapping[str, Variant]]) -> None:
    names = list(next(iter(results.values())))
    totals = {name: _total([result[name] for result in results.values()]) for name in names}
    print(f"\n{'':22}{'tokens/pass':>12}{'speed-up':>11}", *(f"{kind:>10}" for kind in results))
    lengths = (f"{result['plain'].tokens:10}" for result in results.values())
    print(f"{'tokens':34}{totals['plain'].tokens:11}", *lengths)
    for name in names[1:]:
        total, each = (
            totals[name],
            (result[name].speed / result["plain"].speed for result in results.values()),
        )
        overall = f"{total.tokens / total.passes:12.2f}{total.speed / totals['plain'].speed:10.2f}x"
        print(f"{name:22}{overall}", *(f"{ratio:9.2f}x" for ratio in each))


def _total(variants: Sequence[Variant]) -> Variant:
    return Variant(
        tokens=sum(variant.tokens for variant in variants),
        passes=sum(variant.passes for variant in variants),
        seconds=sum(variant.seconds for variant in variants),
    )


def _goal(applies: bool, met: bool, figure: str) -> str:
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
    target, questions = TimedModel(arguments.model, backend), TUNING if arguments.tuning else REPORT
    print(f"{arguments.model}, int8, {backend.name}, {backend.threads} threads")
    if "passes" in arguments.only:
        passes(target, questions)
    if "batch" in arguments.only:
        batch(target, questions, tokens // 2)
    if "useless" in arguments.only:
        useless(target, questions, 2 * tokens)
    if "drafters" in arguments.only:
        model_free(target, questions, tokens)
    if {"model", "int8"} & set(arguments.only):
        small = TimedModel(arguments.small, backend)
        if "model" in arguments.only:
            small_model(target, small, questions, tokens)
        if "int8" in arguments.only:
            int8(small, judged=True)
            int8(target, judged=False)


if __name__ == "__main__":
    with torch.inference_mode():
        main()
