"""What the applications that hold a model share: their replicas' resources and number, and their start."""

import logging
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ray import serve
from ray.serve.config import AutoscalingContext

from foretell.api.modalities import MODALITIES
from foretell.services.apps.ingress import Ingress
from foretell.services.config import Application
from foretell.services.runtime import notices
from foretell.services.tunnel import About

if TYPE_CHECKING:
    from foretell.decoding.gauge import Gauge

logger = logging.getLogger(__name__)

FINALS_SECONDS = 10.0
"""What a replica gets after its draining time, to send its last results."""

_HEADROOM = 256


def bind(ingress: type[Ingress], application: Application, max_calls: int = 0) -> serve.Application:
    """`max_calls` is the default of an application that is not a modality."""
    max_calls = max_calls or MODALITIES[application.name].max_calls
    model, scaling = application.model, application.scaling
    max_calls = scaling.max_calls or max(max_calls, scaling.max_streams or 0)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if model.threads is None and (scaling.cpus or scaling.most > 1):
        model = replace(model, threads=max(int(scaling.cpus or cores / scaling.most), 1))
    # Ray would limit OpenMP to the CPUs that the replica reserves.
    variables = {"OMP_NUM_THREADS": str(model.threads or cores)}
    if scaling.gpus:
        variables["RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"] = ""  # Ray then picks the card.
    number: dict[str, Any] = {"num_replicas": scaling.replicas}
    if scaling.most > scaling.replicas:
        autoscaling = {
            "min_replicas": scaling.replicas,
            "max_replicas": scaling.most,
            "upscale_delay_s": scaling.upscale_seconds,
            "downscale_delay_s": scaling.downscale_seconds,
            "metrics_interval_s": 2,
            "look_back_period_s": 10,
            "policy": {"policy_function": f"{__name__}:by_load"},
        }
        number = {"autoscaling_config": autoscaling}
    deployment = serve.deployment(
        ray_actor_options={
            "num_cpus": scaling.cpus or 1,
            "num_gpus": scaling.gpus,
            "runtime_env": {"env_vars": variables},
        },
        # Serve queues, silently, whatever exceeds this. With headroom the replica refuses it at once.
        max_ongoing_requests=max_calls + _HEADROOM,
        max_queued_requests=_HEADROOM,
        max_constructor_retry_count=3,
        graceful_shutdown_timeout_s=application.limits.drain_seconds + FINALS_SECONDS,
        graceful_shutdown_wait_loop_s=0.2,
        health_check_period_s=3,
        health_check_timeout_s=15,
        **number,
    )(ingress)
    return deployment.bind(replace(application, model=model, scaling=replace(scaling, max_calls=max_calls)))


def by_load(context: AutoscalingContext) -> tuple[int, dict[str, Any]]:
    """The autoscaling policy. Serve's own counts open calls, which says little of their cost."""
    reported = (context.aggregated_metrics or {}).get("demand", {})
    demands = [reported[replica] for replica in context.running_replicas if replica in reported]
    return math.ceil(sum(demands)) if demands else context.target_num_replicas, {}


def load(application: Application, start: Callable[[], notices.PipelineT]) -> notices.PipelineT:
    """`start` names the pipeline's class, so that only the replica imports torch."""
    with notices.fatal_errors():
        pipeline = start()
    logger.info("%s: %s", application.name, notices.describe(pipeline.info))
    return pipeline


def facts(
    application: Application, pipeline: Any, cameras: Sequence[str] = ()
) -> tuple[Callable[[], About], "Gauge"]:
    """Clients get the name of a model's folder, and not its path."""
    from foretell.models.cache import rows_in_use

    path = Path(pipeline.info.model)
    name = path.name if path.is_absolute() else pipeline.info.model
    return lambda: About(application.name, name, cameras, rows_in_use()), pipeline._engine.gauge
