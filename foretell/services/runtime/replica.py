"""The Serve deployment that holds a model: its resources, its number of replicas, and a replica's life."""

import asyncio
import importlib
import logging
import math
import os
from dataclasses import replace
from typing import Any

from ray import serve
from ray.serve.config import AutoscalingContext

from foretell.api.modalities import MODALITIES
from foretell.services.apps.servicer import FINALS_SECONDS, Servicer
from foretell.services.config import Application
from foretell.services.runtime import notices, patches

logger = logging.getLogger(__name__)


class Replica:
    """Serve places, checks, scales and replaces it. Calls come to its own gRPC server, not through Serve."""

    def __init__(self, application: Application, module: str) -> None:
        with notices.fatal_errors():
            self._service: Servicer = importlib.import_module(module).Service(application)
            self._contact: tuple[str, str] = self._service.start(patches.bind_to_node())
        if application.name in MODALITIES and len(application.served) * application.scaling.most > 1:
            self._service.pipeline.share_cores(application.served)  # Only now, after it has timed its model.
        logger.info("%s: %s", application.name, self._service.summary)

    async def contact(self) -> tuple[str, str]:
        """Its server's address and secret, for the front doors."""
        return self._contact

    async def record_autoscaling_stats(self) -> dict[str, float]:
        """The replicas that this one's load would fill to the target. A full one counts as busy."""
        service = self._service
        load = max(service.gauge.take_load(), *(len(a.held()) / a.limit() for a in service.admissions))
        return {"demand": load / service.application.scaling.target_load}

    async def check_health(self) -> None:
        """A thread cannot be stopped, so a stalled process exits. Serve replaces it, and streams resume."""
        application, seconds = self._service.application, self._service.gauge.stalled_seconds
        if seconds > application.limits.stall_seconds:
            logger.error("%s has been in one step for %.0f s, and is replaced", application.name, seconds)
            os._exit(1)

    async def __del__(self) -> None:
        """Serve awaits this as it stops the replica."""
        if hasattr(self, "_contact"):
            await asyncio.to_thread(self._service.drain)


def build(application: Application, module: str) -> serve.Application:
    model, scaling = application.model, application.scaling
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
        max_constructor_retry_count=3,
        graceful_shutdown_timeout_s=application.limits.drain_seconds + FINALS_SECONDS,
        graceful_shutdown_wait_loop_s=0.2,
        health_check_period_s=3,
        health_check_timeout_s=15,
        **number,
    )(Replica)
    return deployment.bind(replace(application, model=model), module)


def by_load(context: AutoscalingContext) -> tuple[int, dict[str, Any]]:
    """The autoscaling policy. Serve's own counts the calls that pass through Serve, and none does."""
    reported = (context.aggregated_metrics or {}).get("demand", {})
    demands = [reported[replica] for replica in context.running_replicas if replica in reported]
    return math.ceil(sum(demands)) if demands else context.target_num_replicas, {}
