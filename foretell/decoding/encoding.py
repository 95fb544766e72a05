"""Batched encoding: a job yields an `Encode`, and the scheduler runs several as one `EncoderBatch`."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any, Generic, Protocol, TypeVar

InputT = TypeVar("InputT", contravariant=True)
OutputT = TypeVar("OutputT", covariant=True)


class Encoder(Protocol[InputT, OutputT]):
    @property
    def batch_frames(self) -> int:
        """The most frames in a batch, so that its slices stay short. A longer input is encoded alone."""

    def encode(self, inputs: Sequence[InputT]) -> Generator[None, None, Sequence[OutputT]]:
        """One output for each input, which must not depend on the other inputs. It yields between layers."""


@dataclass(eq=False)
class Encode:
    """Yielded by a job, which resumes when `output` is set."""

    encoder: Encoder[Any, Any]
    input: Any
    frames: int
    """The input's size, in the unit of `encoder.batch_frames`."""
    alone: bool = False
    """Set after a shared batch has failed, so that only the input at fault gets an error."""
    batch: "EncoderBatch | None" = field(default=None, init=False)
    output: Any = field(default=None, init=False)
    finished: bool = field(default=False, init=False)


class EncoderBatch:
    """Inputs on their way through one encoder together. One whose job is cancelled is still carried along."""

    def __init__(self, requests: Sequence[Encode]) -> None:
        self.requests = requests
        self._slices: Generator[None, None, Sequence[Any]] | None = None
        for request in requests:
            request.batch = self

    def step(self) -> None:
        """Run the encoder up to its next yield."""
        self._slices = self._slices or self.requests[0].encoder.encode([r.input for r in self.requests])
        try:
            next(self._slices)
        except StopIteration as stop:
            for request, output in zip(self.requests, stop.value, strict=True):
                request.output, request.finished, request.batch = output, True, None


def encode(encoder: Encoder[InputT, OutputT], input: InputT, frames: int) -> Generator[Encode, None, OutputT]:
    """Encode one input, in a batch with those of other jobs. Use it in a job, with `yield from`."""
    request = Encode(encoder, input, frames)
    try:
        yield request
    finally:
        request.batch = None  # the last job to leave a batch frees its activations
    output: OutputT = request.output
    return output


@dataclass(frozen=True, eq=False)
class ItemEncoder(Generic[InputT, OutputT]):
    """An `Encoder` of items of about one size, such as pictures. Each is a frame, and an input is several."""

    encode_batch: Callable[[list[InputT]], Generator[None, None, Sequence[OutputT]]]
    batch_frames: int

    def encode(self, inputs: Sequence[Sequence[InputT]]) -> Generator[None, None, list[list[OutputT]]]:
        outputs = iter((yield from self.encode_batch([*chain.from_iterable(inputs)])))
        return [[*islice(outputs, len(items))] for items in inputs]

    def __call__(self, items: Sequence[InputT]) -> Generator[Encode, None, list[OutputT]]:
        """Encode a job's items, in batches with those of other jobs. Use it with `yield from`."""
        outputs: list[OutputT] = []
        for start in range(0, len(items), self.batch_frames):
            batch = items[start : start + self.batch_frames]
            outputs += yield from encode(self, batch, len(batch))
        return outputs
