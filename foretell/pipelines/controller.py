"""Robot actions in this process."""

import time
from collections.abc import Iterable

from foretell.api.control import Chunk, ControlOptions, Observation, check_observation
from foretell.api.errors import OptionError
from foretell.api.options import ModelOptions
from foretell.kernels import Backend
from foretell.pipelines.control_stream import ControlStream
from foretell.pipelines.outbox import Outbox, Stream
from foretell.pipelines.pipeline import Pipeline
from foretell.vla.loading import DEFAULT_MODEL, load_policy
from foretell.vla.policy import Policy
from foretell.vla.session import Session
from foretell.vla.writer import Writer, warm_up

_UNREAD_CHUNKS = 256  # beyond these, no more observations are read


class Controller(Pipeline):
    """A loaded, warm policy. Many robots may use it at once, and share its batches."""

    def __init__(self, options: ModelOptions = ModelOptions()) -> None:
        if (options.drafter, options.head, options.language_model) != (None, None, None):
            raise OptionError("a policy takes no drafter, head or language model; name its file as the model")
        super().__init__(options, DEFAULT_MODEL)

        def load(name: str, backend: Backend) -> Policy:
            policy = load_policy(name, backend)
            warm_up(policy)
            return policy

        self._policy = self._load(load)
        self._writer = Writer(self._policy)
        self.info = self._info("jacobi")
        self.cameras = self._policy.cameras
        """Those that an observation must have. Empty if the policy takes one picture, of any name."""

    def act(self, observation: Observation, options: ControlOptions = ControlOptions()) -> Chunk:
        """One observation by itself. A bad one raises, where a stream would give a refused chunk."""
        check_observation(observation)
        return self._session(options).answer(observation, time.monotonic())

    def control(
        self, observations: Iterable[Observation], options: ControlOptions = ControlOptions()
    ) -> Stream[Chunk]:
        """One chunk for each observation. They are read on another thread, and the newest wins."""
        outbox = Outbox[Chunk](_UNREAD_CHUNKS)
        ControlStream(self._session(options), outbox).start(observations)
        return Stream(outbox)

    def _session(self, options: ControlOptions) -> Session:
        return Session(self._engine, self._policy, self._writer, options)
