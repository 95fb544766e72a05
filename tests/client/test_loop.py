"""The fixed-rate loop, against a scripted policy and a clock that the test keeps."""

import queue
from dataclasses import replace
from itertools import islice, pairwise
from types import SimpleNamespace

import pytest

from foretell import Chunk, ControlLoop, InputError, Observation, UnavailableError
from foretell.client import loop as module

SEEN = Observation({"front": b""}, "go", episode=3)
RATE = 8


class Script:
    """Its nth chunk moves by n, and sets the gripper to n. A reply takes `delay` on the test's clock."""

    def __init__(self, monkeypatch, delay, horizon=8):
        self.now, self.asked, self.closed = 0.0, [], False
        self._delay, self._horizon, self._due = delay, horizon, None
        self._replies = queue.Queue()
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: self.now, sleep=self._sleep))

    def control(self, observations, options):
        self._observations = observations
        return self

    def observe(self):
        self._due = self.now + self._delay
        return SEEN

    def reply(self, seen):
        new = ((len(self.asked), len(self.asked)),) * (self._horizon - len(seen.scheduled))
        return Chunk(
            episode=3, step=seen.step, status="complete", actions=(*seen.scheduled, *new), grippers=(1,)
        )

    def _sleep(self, seconds):
        end = self.now + seconds
        if self._due is not None and self._due <= end:
            self.now, self._due = max(self._due, self.now), None
            self.asked.append(next(self._observations))
            self._replies.put(self.reply(self.asked[-1]))
            self._replies.join()
        self.now = end

    def __iter__(self):
        while (chunk := self._replies.get()) is not None:
            yield chunk
            self._replies.task_done()

    def close(self):
        self.closed = True
        self._replies.put(None)


def run(script, count):
    with ControlLoop(script, script.observe, RATE) as loop:
        return list(islice(loop, count))


def test_it_keeps_its_rate_asks_ahead_forces_what_will_pass_and_blends_all_but_the_gripper(monkeypatch):
    script = Script(monkeypatch, delay=2.5 / RATE)
    ticks = run(script, 40)
    assert script.now == 39 / RATE
    assert [tick.step for tick in ticks if tick.action is None] == [0, 0, 0]
    assert [(o.episode, o.step, len(o.scheduled), o.deadline) for o in script.asked[:3]] == [
        (3, 0, 0, None),
        (3, 4, 2, 4 / RATE),
        (3, 8, 2, 4 / RATE),
    ]
    assert [tick.action for tick in ticks[3:12]] == [(1, 1)] * 6 + [(1.7, 2)] * 2 + [(2, 2)]
    assert {tick.latency for tick in ticks if tick.chunk} == {2.5 / RATE}
    assert script.closed


@pytest.mark.parametrize(("horizon", "actions"), [(1, 1 + 1 + 1 + 1), (8, 8 + 4 + 5 + 4)])
def test_with_a_slow_policy_it_says_that_it_is_dry_and_still_makes_progress(monkeypatch, horizon, actions):
    """Four replies arrive. Each adds a chunk, less the actions that were still queued at its request."""
    ticks = run(Script(monkeypatch, delay=20 / RATE, horizon=horizon), 100)
    steps = [tick.step for tick in ticks if tick.action is not None]
    assert steps == list(range(actions))


def _swinging(script, positions):
    """Each chunk keeps to its limit of 1, and goes the other way than the last. `positions` has its start."""

    def reply(seen):
        start, sign = (*positions(seen), *seen.scheduled)[-1][0], (-1) ** len(script.asked)
        new = [(start + sign * (ahead + 1),) for ahead in range(8 - len(seen.scheduled))]
        actions = (*seen.scheduled, *new)
        return Chunk(episode=3, step=seen.step, status="complete", actions=actions, max_change=(1,))

    script.reply = reply


@pytest.mark.parametrize("delays", [[0], [2.5], [0, 3.5, 0, 1.5]])
def test_the_limit_on_a_step_holds_where_chunks_are_blended_or_come_late(monkeypatch, delays):
    script, done = Script(monkeypatch, delay=0), [(0.0,)]
    _swinging(script, lambda seen: done[: seen.step + 1])
    with ControlLoop(script, script.observe, RATE) as loop:
        for tick in islice(loop, 80):
            done += [tick.action] if tick.action else []
            script._delay = delays[len(script.asked) % len(delays)] / RATE
    assert max(abs(b[0] - a[0]) for a, b in pairwise(done)) == pytest.approx(1)


def test_a_robot_that_was_moved_while_the_loop_was_dry_is_not_pulled_back(monkeypatch):
    script = Script(monkeypatch, delay=0)
    _swinging(script, lambda seen: [(100.0 * bool(seen.step),)])
    answer = script.reply
    lost = Chunk(episode=3, step=0, status="lost")
    script.reply = lambda seen: lost if 0 < seen.step < 8 else answer(seen)
    actions = [tick.action[0] for tick in run(script, 12) if tick.action]
    assert (actions[7], abs(actions[8] - 100)) == (-8, 1)


def test_after_a_stall_it_does_not_rush_to_catch_up(monkeypatch):
    script, times = Script(monkeypatch, delay=0), []
    with ControlLoop(script, script.observe, RATE) as loop:
        for tick in islice(loop, 5):
            times.append(script.now * RATE)
            script.now += (tick.step == 1) * 10 / RATE
    assert times == [0, 1, 11, 12, 13]


def test_an_expired_reply_is_asked_for_again_and_a_refusal_raises(monkeypatch):
    script = Script(monkeypatch, delay=0)
    empty = Chunk(episode=3, step=0, status="expired")
    replies = iter([empty, replace(empty, status="refused", error="state has 2 values")])
    script.reply = lambda seen: next(replies)
    loop = ControlLoop(script, script.observe, RATE)
    assert (next(loop).action, script.closed) == (None, False)
    with pytest.raises(InputError, match="state has 2 values"):
        next(loop)
    assert script.closed


def test_a_stream_that_ends_is_an_error_and_not_a_silent_stop(monkeypatch):
    script = Script(monkeypatch, delay=0)
    script.close()
    with pytest.raises(UnavailableError, match="has ended"):
        next(ControlLoop(script, script.observe, None))
