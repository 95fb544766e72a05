"""The base of the four pipelines: it loads a model onto a thread of its own, and closes it."""

import contextlib
import os
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from foretell.api.modalities import Modality, Urgency
from foretell.api.options import ModelOptions
from foretell.api.shutdown import Closeable
from foretell.decoding.engine import Engine
from foretell.decoding.jobs import Job
from foretell.kernels import Backend, select_backend

T = TypeVar("T")


@dataclass(frozen=True)
class ModelInfo:
    """What `ModelOptions` resolved to."""

    model: str
    precision: str
    device: str
    backend: str
    threads: int
    drafter: str
    """What `draft="auto"` uses. Empty for a CTC model."""
    helpers: tuple[str, ...]
    """Other trained parts that are loaded."""


class Pipeline(Closeable):
    def __init__(self, options: ModelOptions, modality: Modality) -> None:
        modality.check(options)
        self._backend = select_backend(options.device, options.precision, options.threads)
        self._name = options.model or modality.default_model
        self._engine, self._urgency = Engine(), modality.urgency

    def _load(self, load: Callable[[str, Backend], T]) -> T:
        """Call `load` on the model's thread, because torch keeps a thread pool for each calling thread."""

        def job() -> Job[T]:
            self._backend.claim_threads()
            yield None
            return load(self._name, self._backend)

        try:
            return self._engine.submit(job()).result()
        except KeyboardInterrupt:
            self._engine.abort()
            raise
        except BaseException:
            self.close()
            raise

    def _info(self, drafter: str, helpers: tuple[str, ...] = ()) -> ModelInfo:
        backend = self._backend
        where = (backend.precision, str(backend.device), backend.name, backend.threads)
        return ModelInfo(self._name, *where, drafter, helpers)

    def share_cores(self, served: Collection[str]) -> None:
        """Lower this process's priority below that of the more urgent of these modalities, for good."""
        if sys.platform != "linux":  # Only there does each thread have a niceness.
            return
        own, background = (urgency.niceness(served) for urgency in (self._urgency, Urgency.OTHER))
        niceness = os.nice(0) + own
        for thread in Path("/proc/self/task").iterdir():
            with contextlib.suppress(OSError):  # It has ended, or is nicer already.
                os.setpriority(os.PRIO_PROCESS, int(thread.name), niceness)
        if background > own and self._backend.device.type == "cpu":
            self._engine.lower_background(background - own)

    def close(self) -> None:
        """Stop the model's thread. Streams that still need it end with `UnavailableError`."""
        self._engine.close()
