"""Robot actions in this process."""

import time
from collections.abc import Iterable

from PIL import Image

from foretell.api.control import Chunk, ControlOptions, Observation, Status, check_observation
from foretell.api.errors import InputError, OptionError, OverloadedError
from foretell.api.modalities import VLA
from foretell.api.options import ModelOptions
from foretell.pipelines.pipeline import Pipeline
from foretell.pipelines.stream import Stream, StreamWorker
from foretell.vla.runner import PolicyRunner, load_policy
from foretell.vla.session import Session

_MAX_UNREAD_CHUNKS = 256  # beyond these, no more observations are read


class Controller(Pipeline):
    """A loaded, warm policy. Many robots may use it at once, and share its batches."""

    def __init__(self, options: ModelOptions = ModelOptions()) -> None:
        super().__init__(options, VLA)
        self._runner = self._load(lambda name, backend: PolicyRunner(load_policy(name, backend)))
        self.info = self._info(self._runner.drafter)
        self.cameras = self._runner.policy.cameras
        """Those that an observation must have. Empty if the policy takes one picture, of any name."""

    def act(self, observation: Observation, options: ControlOptions = ControlOptions()) -> Chunk:
        """Answer one observation by itself. A bad one raises, where a stream would give a refused chunk."""
        check_observation(observation)
        return self._session(options).answer(observation, time.monotonic())

    def control(
        self, observations: Iterable[Observation], options: ControlOptions = ControlOptions()
    ) -> Stream[Chunk]:
        """One chunk for each observation. They are read on another thread, and the newest wins."""
        return Stream(_ControlWorker(self._session(options)).start(observations))

    def check_instruction(self, instruction: str) -> None:
        """Raises the `InputError` that an observation with this instruction would get."""
        policy = self._runner.policy
        images = [Image.new("RGB", (1, 1))] * max(len(policy.cameras), 1)
        policy.preprocess(images, instruction, [0.0] * policy.state_size).close()

    def _session(self, options: ControlOptions) -> Session:
        return Session(self._engine, self._runner, options)


class _ControlWorker(StreamWorker[Chunk]):
    """Answers the newest observation. It replaces one that waits, but not one that has been started.

    Otherwise a robot that sent faster than the policy runs would never get an action.
    """

    def __init__(self, session: Session) -> None:
        super().__init__(_MAX_UNREAD_CHUNKS)
        self._session = session
        self._waiting: tuple[Observation, float] | None = None  # with the time of its arrival

    def add_input(self, item: Observation) -> None:
        arrival = time.monotonic()
        check_observation(item)
        with self.events.lock():
            self.events.wait_for_room()
            if self._waiting is not None:
                self._put_empty_chunk(self._waiting[0], "replaced")
            self._waiting = item, arrival

    def run(self) -> None:
        while True:
            with self.events.lock():
                self.events.wait_for(lambda: self._waiting or self.input_ended)
                if self._waiting is None:
                    return
                (observation, arrival), self._waiting = self._waiting, None
            try:
                self.events.put(self._session.answer(observation, arrival, self.events.cancel_on_close))
            except (InputError, OptionError, OverloadedError) as error:
                self._put_empty_chunk(observation, "refused", str(error))

    def _put_empty_chunk(self, observation: Observation, status: Status, error: str = "") -> None:
        self.events.put(Chunk(episode=observation.episode, step=observation.step, status=status, error=error))
