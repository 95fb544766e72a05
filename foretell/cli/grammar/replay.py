"""The options of `foretell replay`."""

from pathlib import Path
from typing import Annotated

import typer

from foretell.api.errors import OptionError
from foretell.api.extras import require_sim_extra
from foretell.cli.grammar.control import Policy, ReportFormat, with_policy


@with_policy
def replay(
    policy: Policy,
    dataset: Annotated[str, typer.Argument(metavar="DATASET", help="A folder in LeRobot's format.")],
    output_format: ReportFormat = "text",
    episodes: Annotated[int | None, typer.Option(help="Replay the first so many. [default: all]")] = None,
    every: Annotated[int, typer.Option(metavar="N", help="Ask at every N-th frame.")] = 1,
    camera: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[POLICY_NAME=]DATASET_NAME",
            help="Send this camera, under the policy's name for it. Repeatable. [default: all]",
        ),
    ] = None,
    instruction: Annotated[str | None, typer.Option(help="Send this in place of the recorded task.")] = None,
) -> None:
    """Measure a policy's error on recorded episodes."""
    for flag, count in (("--episodes", episodes), ("--every", every)):
        if count is not None and count < 1:
            raise OptionError(f"{flag} must be at least 1, not {count}")
    cameras = _cameras(camera or [])
    require_sim_extra("`foretell replay`", "pyarrow")

    from foretell.cli.replay import Job, run

    job = Job(
        dataset=Path(dataset),
        episodes=episodes,
        every=every,
        cameras=cameras,
        instruction=instruction,
        options=policy.options,
        as_json=output_format == "json",
    )
    raise typer.Exit(run(job, policy.model))


def _cameras(values: list[str]) -> dict[str, str]:
    cameras: dict[str, str] = {}
    for text in values:
        name, equals, source = text.partition("=")
        if not name or (equals and not source):
            raise OptionError(f"--camera takes NAME or POLICY_NAME=DATASET_NAME, not {text!r}")
        if name in cameras:
            raise OptionError(f"--camera is given twice for {name!r}")
        cameras[name] = source or name
    return cameras
