import numpy as np
import pytest

from foretell.pipelines.transcriber import LagTracker


@pytest.mark.parametrize(
    ("waits", "work", "expected"),
    [
        ([0.9] * 5, 0.1, 0.1),  # at speaking pace, with time to spare
        ([1, 0, 0, 0, 0], 0.1, 0.1),  # a file, sent as fast as it is taken
        ([1, 0, 0, 0, 0], 1.5, 3.5),  # each second takes one and a half
        ([1, 0, 0, 60, 0], 1.5, 3.5),  # nor does a pause of the sender's count
    ],
)
def test_lag_is_the_time_since_the_audio_was_there(waits, work, expected):
    def audio():
        for wait in waits:
            now[0] += wait
            yield np.zeros((1, 16000))

    now = [0.0]
    tracker = LagTracker(16000, lambda: now[0])
    for _ in tracker.track(audio()):
        now[0] += work
    assert tracker.lag(6) == pytest.approx(expected)
    assert tracker.lag(4.5) > tracker.lag(6)
