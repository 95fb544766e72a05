"""A recognizer as the judge of generated speech."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

from torch import Tensor

from foretell.api.options import AudioFormat, ModelOptions, TranscribeOptions
from foretell.pipelines.transcriber import Transcriber

_OPTIONS = TranscribeOptions(languages=("en", "zh"))  # all that the speech models say


@contextmanager
def listener(options: ModelOptions) -> Iterator[Callable[[Tensor, int], str]]:
    """From samples and their rate to text, by the default Whisper. It is loaded when it is first needed."""
    load = cache(lambda: Transcriber(ModelOptions(device=options.device, threads=options.threads)))

    def hear(samples: Tensor, rate: int) -> str:
        return load().transcribe(samples.numpy(), _OPTIONS, AudioFormat(sample_rate=rate)).text

    try:
        yield hear
    finally:
        if load.cache_info().currsize:
            load().close()
