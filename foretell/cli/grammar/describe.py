"""The options of `foretell describe`."""

from typing import Annotated

import typer

from foretell.api.vision import DescribeOptions, DraftVisual
from foretell.cli.grammar.shared import DRAFTS, Bits, Device, OutputFormat, Server, Threads, choose_model

_DEFAULT = DescribeOptions()
_DRAFTS = ", ".join(DRAFTS["vlm"])


def describe(
    files: Annotated[
        list[str], typer.Argument(metavar="FILE", help="Pictures or video files; - is standard input.")
    ],
    output_format: OutputFormat = "text",
    prompt: Annotated[
        str | None, typer.Option(help="The question. [default: a description; for video, in one sentence]")
    ] = None,
    together: Annotated[bool, typer.Option("--together", help="Ask once, about all the pictures.")] = False,
    every: Annotated[
        float, typer.Option(metavar="SECONDS", help="The time between a video's captions.")
    ] = 2.0,
    max_tokens: Annotated[int | None, typer.Option(help="[default: 256; for video, one sentence]")] = None,
    tiles: Annotated[
        int | None,
        typer.Option(help="The most tiles for a picture. [default: 1 on a CPU, the model's on CUDA]"),
    ] = None,
    keep_visual: Annotated[
        float, typer.Option(help="The share of a picture's tokens to read. Under 1 is lossy.")
    ] = _DEFAULT.keep_visual,
    min_change: Annotated[
        float, typer.Option(help="A frame that differs by less counts as the last one. Above 0 is lossy.")
    ] = _DEFAULT.min_change,
    temperature: Annotated[float, typer.Option(help="0 is greedy.")] = _DEFAULT.temperature,
    top_k: Annotated[int, typer.Option(help="Sample among this many tokens; 0 is all.")] = _DEFAULT.top_k,
    top_p: Annotated[float, typer.Option(help="Sample within this much probability.")] = _DEFAULT.top_p,
    stop: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="End the answer before this. Repeatable.")
    ] = None,
    draft: Annotated[
        str, typer.Option(help=f"{_DRAFTS}, or a file from `foretell train eagle`.")
    ] = _DEFAULT.draft,
    draft_visual: Annotated[
        DraftVisual, typer.Option(help="What the trained drafter sees of the pictures.")
    ] = _DEFAULT.draft_visual,
    seed: Annotated[int, typer.Option(help="Seeds sampling.")] = _DEFAULT.seed,
    server: Server = None,
    model: Annotated[
        str | None,
        typer.Option(help="A SmolVLM, by hub name or folder. [default: HuggingFaceTB/SmolVLM-500M-Instruct]"),
    ] = None,
    precision: Bits = None,
    device: Device = None,
    threads: Threads = None,
) -> None:
    """Answer a question about pictures, or caption video."""
    engine, request_draft = choose_model(
        "vlm", server, draft, model=model, precision=precision, device=device, threads=threads
    )
    options = DescribeOptions(
        tiles=tiles,
        keep_visual=keep_visual,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
        stop=tuple(stop or ()),
        draft=request_draft,
        draft_visual=draft_visual,
        min_change=min_change,
    )

    from foretell.cli.describe import Job, run

    job = Job(
        files=tuple(files),
        together=together,
        prompt=prompt,
        max_tokens=max_tokens,
        options=options,
        every=every,
        output_format=output_format,
    )
    raise typer.Exit(run(job, engine))
