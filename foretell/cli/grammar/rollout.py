"""The options of `foretell rollout`."""

from pathlib import Path
from typing import Annotated

import typer

from foretell.api.errors import OptionError
from foretell.api.extras import require_sim_extra
from foretell.cli.grammar.control import Policy, ReportFormat, with_policy
from foretell.sim.tasks import TASKS


@with_policy
def rollout(
    policy: Policy,
    output_format: ReportFormat = "text",
    episodes: Annotated[int, typer.Option(help="In all. The tasks take turns.")] = len(TASKS),
    task: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help=f"{', '.join(TASKS)}. Repeatable. [default: all]")
    ] = None,
    seed: Annotated[int, typer.Option(help="Seeds where the objects stand.")] = 0,
    video: Annotated[
        Path | None, typer.Option(metavar="FILE", readable=False, help="Film the episodes, as .mp4 or .gif.")
    ] = None,
    realtime: Annotated[
        bool, typer.Option("--realtime", help="The simulator does not wait for the policy.")
    ] = False,
) -> None:
    """Run a robot's policy in the simulator."""
    if episodes < 1:
        raise OptionError(f"--episodes must be at least 1, not {episodes}")
    if seed < 0:
        raise OptionError(f"--seed must be at least 0, not {seed}")
    if unknown := [name for name in task or () if name not in TASKS]:
        raise OptionError(f"there is no task {unknown[0]!r}; choose from {', '.join(TASKS)}")
    require_sim_extra("`foretell rollout`")

    from foretell.cli.rollout import Job, run

    job = Job(
        tasks=tuple(dict.fromkeys(task or TASKS)),
        episodes=episodes,
        seed=seed,
        video=video,
        realtime=realtime,
        options=policy.options,
        as_json=output_format == "json",
    )
    raise typer.Exit(run(job, policy.model))
