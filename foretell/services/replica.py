"""What the applications that hold a model share: the replica's resources, and its start."""

import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ray import serve

from foretell.api.options import ModelOptions
from foretell.services import notices
from foretell.services.ingress import Ingress, deployment_options
from foretell.services.tunnel import About

logger = logging.getLogger(__name__)


def bind(ingress: type[Ingress], options: ModelOptions, max_calls: int) -> serve.Application:
    # Ray would limit OpenMP to the one CPU that the replica reserves.
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    environment = {"OMP_NUM_THREADS": str(options.threads or cores)}
    deployment = serve.deployment(
        ray_actor_options={"num_cpus": 1, "runtime_env": {"env_vars": environment}},
        **deployment_options(max_calls),
    )(ingress)
    return deployment.bind(options)


def load(application: str, start: Callable[[], notices.PipelineT]) -> notices.PipelineT:
    """`start` names the pipeline's class, so that only the replica imports torch."""
    with notices.fatal_errors():
        pipeline = start()
    logger.info("%s: %s", application, notices.describe(pipeline.info))
    return pipeline


def about(application: str, info: Any, cameras: Sequence[str] = ()) -> About:
    """Clients get the name of a model's folder, and not its path."""
    return About(
        application, Path(info.model).name if Path(info.model).is_absolute() else info.model, cameras
    )
