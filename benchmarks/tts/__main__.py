"""Run the speech generation benchmarks on a quiet machine."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from statistics import mean

from benchmarks import intervals
from benchmarks.tts import served, speech
from foretell import ModelOptions, Speaker, Transcriber
from foretell.services.config import ServerOptions, select_applications
from foretell.services.launcher import launch
from foretell.training.tts.reports import sample_reports

SUITES = ("rules", "sweep", "reference", "served")


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tts", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; all by default")
    parser.add_argument("--model")
    parser.add_argument("--draft", help="a trained file")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--sentences", type=int, default=120)
    parser.add_argument("--seed", type=int, default=1000)
    parser.add_argument("--sizes", type=int, nargs="+", default=[8, 32, 128], help="of groups, for `sweep`")
    parser.add_argument("--plot", type=Path, help="where `sweep` draws")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"unknown suites: {', '.join(sorted(unknown))}")
    return arguments


def _compare(speaker: Speaker, texts: Sequence[str], suites: set[str], arguments: argparse.Namespace) -> None:
    modes = {
        "plain": speech.rule_mode(speaker, draft="none"),
        "exact": speech.rule_mode(speaker, accept="exact"),
    }
    if "rules" in suites:
        modes["groups"] = speech.rule_mode(speaker, accept="groups")
        modes["random groups"] = speech.rule_mode(
            speaker, speech.group_table(speaker, None, shuffled=True)[0]
        )
    for size in arguments.sizes if "sweep" in suites else ():
        table, thresholds = speech.group_table(speaker, size)
        modes[f"{size} ({mean(thresholds):.2f})"] = speech.rule_mode(speaker, table)
    results, points = speech.run(modes, texts), {}
    with Transcriber(ModelOptions(model="openai/whisper-small", threads=arguments.threads)) as whisper:
        errors = {}
        for name, own in results.items():
            errors[name], speedup = (
                speech.word_errors(whisper, texts, own),
                speech.speed(own, results["plain"]),
            )
            passes, exact = speech.acceptance(own), speech.acceptance(results["exact"])
            token_ms = 1000 * sum(t.stats.decode_seconds for t in own) / sum(t.stats.tokens for t in own)
            print(
                f"{name}: WER {intervals.ratio(errors[name], 100)}%; {sum(t.runaway for t in own)} ran away"
            )
            if "exact" in errors:
                print(f"  against exact: {intervals.difference(errors[name], errors['exact'])} points")
            print(
                f"  {intervals.ratio(passes)} tokens a pass, {intervals.change(passes, exact)}% against exact"
            )
            print(f"  decoding: {token_ms:.2f} ms a token, {intervals.ratio(speedup)}x")
            print(f"  with the codec: {intervals.ratio(speech.speed(own, results['plain'], 'seconds'))}x")
            points[name] = _pooled(speedup), 100 * _pooled(errors[name])
        if "reference" in suites:
            (own,) = speech.run({"": speech.teacher_mode(speaker, arguments.threads)}, texts).values()
            wer = intervals.ratio(speech.word_errors(whisper, texts, own), 100)
            print(f"piper through the codec: WER {wer}%")
    if "sweep" in suites and arguments.plot:
        from benchmarks.tts import plot

        sweep = {name: points.pop(name) for name in modes if name[0].isdigit()}
        plot.draw(arguments.plot, sweep, {name: point for name, point in points.items() if name != "groups"})


def _pooled(counts: intervals.Counts) -> float:
    above, below = map(sum, zip(*counts, strict=True))
    return above / below


def main() -> None:
    arguments = _parse()
    suites = set(arguments.suites or SUITES)
    texts = sample_reports(arguments.sentences, arguments.seed, unseen=True)
    model = ModelOptions(
        model=arguments.model, drafter=arguments.draft, device="cpu", threads=arguments.threads
    )
    if suites - {"served"}:
        with Speaker(model) as speaker:
            print(speaker.info)
            _compare(speaker, texts, suites, arguments)
    if "served" in suites:
        options = ServerOptions(
            applications=select_applications(["tts"]), grpc_port=0, http_port=0, model=model
        )
        with launch(options) as server:
            served.measure(server.grpc_address, texts)


if __name__ == "__main__":
    main()
