"""Jobs: generators that yield what they wait for, so that an engine can run many of them on one thread."""

from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from foretell.api.errors import OverloadedError
from foretell.api.events import Stats
from foretell.decoding.encoding import Encode, EncoderBatch
from foretell.decoding.generation import Request
from foretell.decoding.loop import DecodeLoop
from foretell.models.cache import KVCache, KVPool

DEADLOCK = "KV memory is full, and no running work will free it"

T = TypeVar("T")


class Decode(NamedTuple):
    """Yielded by a job, which resumes when the generation or prefill has finished."""

    loop: DecodeLoop
    request: Request


class AwaitMemory(NamedTuple):
    """Yielded by a job, which resumes when it is its turn to ask for KV memory."""

    pool: KVPool
    refused: bool = True
    """Whether it has just asked in vain, and so should wait until another job may have freed some."""


class AwaitRows(NamedTuple):
    """Yielded by a job, which resumes when a cache that gets its rows on demand has that many."""

    pool: KVPool
    cache: KVCache
    rows: int


class AwaitJobs(NamedTuple):
    """Yielded by a job, which resumes when these others of its engine are done. Hold no memory meanwhile."""

    futures: Sequence[Future[Any]]


class Prioritize(NamedTuple):
    """Yielded by a job, whose later steps are then due after this slack, or at `due` if that is sooner."""

    slack: float
    due: float


Wait = Encode | Decode | AwaitMemory | AwaitRows | AwaitJobs | Prioritize | None
Job = Generator[Wait, None, T]
"""Work in short slices. Each yield is a point at which others may run and the job may be cancelled."""


def when_free(pool: KVPool, reserve: Callable[[], T]) -> Job[T]:
    """Reserve KV memory for work that is already admitted, and so waits rather than fails."""
    yield AwaitMemory(pool, refused=False)  # or small requests could take every gap while a large one waits
    while True:
        try:
            return reserve()
        except OverloadedError:
            yield AwaitMemory(pool)


def complete(job: Job[T]) -> T:
    """Run a job to its end on this thread, with no engine. It must not wait for other jobs."""
    while True:
        try:
            wait = next(job)
        except StopIteration as stop:
            result: T = stop.value
            return result
        while isinstance(wait, Decode) and not wait.request.finished and not allocate([wait]):
            wait.loop.step([wait.request])
        if isinstance(wait, Encode):
            batch = EncoderBatch([wait])
            while not wait.finished:
                batch.step()
        elif allocate([wait]) or (isinstance(wait, AwaitMemory) and wait.refused):
            raise OverloadedError(DEADLOCK)


@dataclass
class Meter:
    """The running cost of some jobs. Only the engine's thread writes to it."""

    tokens: int = 0
    passes: int = 0
    decode_seconds: float = 0.0
    seconds: float = 0.0
    lossy: set[str] = field(default_factory=set)

    def stats(self) -> Stats:
        return Stats(
            tokens=self.tokens,
            passes=self.passes,
            decode_seconds=self.decode_seconds,
            seconds=self.seconds,
            lossy=tuple(sorted(self.lossy)),
        )


def allocate(waits: Sequence[Wait | TimeoutError]) -> set[int]:
    """Give each cache the KV rows for its next pass. Returns the indices of the waits that must go on."""
    needs, indices = dict[KVPool, dict[KVCache, int]](), dict[KVCache, int]()
    for index, wait in enumerate(waits):
        if isinstance(wait, Decode):
            wait = AwaitRows(wait.loop.target.pool, wait.request.state.cache, wait.request.rows_needed)
        if isinstance(wait, AwaitRows):
            needs.setdefault(wait.pool, {})[wait.cache] = min(wait.rows, wait.cache.limit)
            indices[wait.cache] = index
    return {indices[cache] for pool, rows in needs.items() for cache in pool.allocate(rows)}
