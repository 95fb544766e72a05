"""Questions about a stream of frames, on a tiny model."""

import queue
import random
import threading
from dataclasses import replace

import numpy as np
import pytest

from foretell import (
    Answer,
    Cancel,
    Delta,
    DescribeOptions,
    Frame,
    InputError,
    Question,
    Refused,
    UnavailableError,
)
from tests.documents import page
from tests.speech import wait_until
from tests.tiny_vlm import picture

SHORT = DescribeOptions(max_tokens=24)
PLAIN = replace(SHORT, draft="none")


class Camera:
    """Inputs that a test hands over, and waits to see taken."""

    def __init__(self):
        self._queue = queue.Queue()

    def __iter__(self):
        while (item := self._queue.get()) is not None:
            yield item
            self._queue.task_done()

    def send(self, *items):
        for item in items:
            self._queue.put(item)
        self._queue.join()

    def end(self):
        self._queue.put(None)


def results(events):
    return [event for event in events if not isinstance(event, Delta)]


def test_without_live_every_frame_gets_the_answer_that_it_would_alone(describer):
    frames = [Frame(picture(seed), seed / 2) for seed in range(4)]
    answers = results(describer.watch([Question("What?", 7, repeat=True), *frames], SHORT, live=False))
    assert [(answer.question, answer.time) for answer in answers] == [(7, frame.time) for frame in frames]
    assert [a.text for a in answers] == [describer.describe(f.picture, "What?", PLAIN).text for f in frames]


def test_the_newest_frame_wins_and_the_others_are_not_even_decoded(describer, passes):
    camera = Camera()
    events = describer.watch(camera, PLAIN)
    camera.send(Question(repeat=True), Frame(picture(0), 0))
    passes.release(5)
    next(events)
    camera.send(Frame(b"not a picture", 1), Frame(picture(2), 2), Frame(picture(3), 3))
    camera.end()
    passes.release(100)
    assert [answer.time for answer in results(events)] == [0, 3]


def test_a_slow_reader_gets_fewer_answers_and_not_older_ones(describer):
    camera = Camera()
    events = describer.watch(camera, PLAIN)
    camera.send(Question(repeat=True), Frame(picture(0), 0))
    next(events)
    for seconds in (1, 2, 3):
        camera.send(Frame(picture(seconds), seconds))
        describer.describe(picture(9), options=PLAIN)  # as long as an answer would take
    camera.end()
    assert [answer.time for answer in results(events)] == [0, 3]


def test_a_question_is_about_the_frame_before_it_though_the_camera_reuses_its_buffer(describer):
    buffer = picture(0)

    def inputs():
        for number in range(3):
            buffer[:] = picture(number)
            yield from (Frame(buffer, number), Question("What?", number))
        buffer[:] = 0

    answers = {
        answer.question: (answer.time, answer.text) for answer in results(describer.watch(inputs(), SHORT))
    }
    assert answers == {n: (n, describer.describe(picture(n), "What?", SHORT).text) for n in range(3)}


@pytest.mark.parametrize(("min_change", "encoded"), [(0.02, [1, 0, 0, 1]), (0, [1, 0, 1, 1])])
def test_an_unchanged_frame_is_not_encoded_again_and_noise_is_no_change(describer, min_change, encoded):
    still = picture(0, 480, 640).clip(10, 245)
    noisy = (still + np.random.default_rng(0).integers(-8, 9, still.shape)).astype(np.uint8)
    visited = still.copy()
    visited[200:216, 300:316] ^= 128  # a thousandth of the picture
    inputs = [Question(repeat=True), *map(Frame, (still, still.copy(), noisy, visited))]
    answers = results(describer.watch(inputs, replace(SHORT, min_change=min_change), live=False))
    assert [answer.encoded_tiles for answer in answers] == encoded
    assert ["frame_reuse" in answer.stats.lossy for answer in answers] == [0, 0, 1 - encoded[2], 0]


@pytest.mark.parametrize("colour", [(255, 255, 255), (220, 40, 40)])
def test_a_small_lamp_is_a_change(describer, colour):
    dark = np.full((256, 256, 3), 40, np.uint8)
    lit = dark.copy()
    lit[126:130, 62:66] = colour  # one pixel of a tile, across the edges of any grid of cells
    answers = results(describer.watch([Question(repeat=True), Frame(dark), Frame(lit)], SHORT, live=False))
    assert [(answer.encoded_tiles, "frame_reuse" in answer.stats.lossy) for answer in answers] == [
        (1, False)
    ] * 2


@pytest.mark.parametrize("tiles", [None, 5])
def test_only_the_tiles_that_changed_are_encoded_again(describer, tiles):
    still = np.array(page((480, 480), 20, paper="#e0e0e0", ink="#202020"))
    marked = (still + np.random.default_rng(0).integers(-3, 4, still.shape)).astype(np.uint8)
    marked[365:380, 280:295] = 0
    inputs = [Question(repeat=True), Frame(still), Frame(marked)]
    first, second = results(describer.watch(inputs, replace(SHORT, tiles=tiles), live=False))
    assert 5 <= first.encoded_tiles <= 7
    assert second.encoded_tiles == 2  # the marked one and the whole picture
    assert "frame_reuse" in second.stats.lossy


def test_a_held_frame_is_answered_once_and_each_copy_keeps_its_time(describer):
    frames = [Frame(picture(seed), seconds) for seconds, seed in enumerate((0, 0, 0, 1, 1))]
    events = list(describer.watch([Question("What?", 3, repeat=True), *frames], SHORT, live=False))
    answers = results(events)
    assert [(a.time, a.stats.passes > 0) for a in answers] == list(enumerate([1, 0, 0, 1, 0]))
    assert [a.text for a in answers] == [describer.describe(f.picture, "What?", PLAIN).text for f in frames]
    assert "".join(e.text for e in events if isinstance(e, Delta)) == "".join(a.text for a in answers)


def test_a_slow_change_adds_up(describer):
    frames = [Frame(np.full((64, 64, 3), 2 * step, np.uint8)) for step in range(7)]
    answers = results(describer.watch([Question(repeat=True), *frames], SHORT, live=False))
    assert [answer.encoded_tiles for answer in answers] == [1, 0, 0, 1, 0, 0, 1]


def test_the_last_answer_drafts_the_next(describer):
    changed = picture(0)
    changed[:3, :3] ^= 1
    inputs = [Question(repeat=True), Frame(picture(0)), Frame(changed)]
    first, second = results(describer.watch(inputs, replace(SHORT, min_change=0), live=False))
    assert second.encoded_tiles == 1
    assert second.stats.passes < first.stats.passes / 3


def test_a_cancelled_question_returns_its_text_so_far_and_another_goes_on(describer, passes):
    camera = Camera()
    events = describer.watch(camera, PLAIN)
    camera.send(Frame(picture(0)), Question("One?", 1, repeat=True))
    passes.release(5)
    seen = [next(events)]
    camera.send(Question("Two?", 2), Cancel(1), Cancel(9), Frame(picture(1)))
    camera.end()
    passes.release(1000)
    seen += events
    cancelled, whole = results(seen)
    assert [(a.question, a.finish) for a in (cancelled, whole)] == [(1, "cancelled"), (2, "length")]
    assert cancelled.text == "".join(e.text for e in seen if isinstance(e, Delta) and e.question == 1)
    assert 0 < len(cancelled.text) <= 5
    assert describer.describe(picture(0), "One?", PLAIN).text.startswith(cancelled.text)


def test_bad_frames_and_questions_are_refused_and_the_stream_goes_on(describer):
    inputs = [Question(repeat=True), Frame(b"\x89PNG\r\n\x1a\n", 1), Frame(picture(0), 2)]
    bad, good = results(describer.watch(inputs, SHORT, live=False))
    assert (type(bad), bad.time, type(good), good.time) == (Refused, 1, Answer, 2)
    assert "corrupt" in bad.error
    (long,) = describer.watch([Frame(picture(0)), Question("a" * 2000, 4)])
    assert (long.question, "context" in long.error) == (4, True)
    errors = [(event.question, event.error) for event in describer.watch([Question(id=n) for n in range(9)])]
    assert errors == [(8, "8 questions are open already")] + [
        (n, "the video ended with no frame") for n in range(8)
    ]


def test_a_fault_in_the_inputs_comes_after_the_open_answers(describer):
    events = describer.watch([Frame(picture(0)), Question(), "a frame"], SHORT)
    assert next(event for event in events if isinstance(event, Answer)).finish == "length"
    with pytest.raises(InputError, match="not str"):
        next(events)


def test_closing_the_stream_or_the_model_ends_its_threads(describer):
    def endless():
        yield Question(repeat=True)
        while True:  # The frames differ, since an unchanged one is answered without the model.
            yield from (Frame(picture(0)), Frame(picture(1)))

    others = set(threading.enumerate())
    with describer.watch(endless(), SHORT, live=False) as closed:
        next(closed)
    orphaned = describer.watch(endless(), SHORT, live=False)
    next(orphaned)
    threads = set(threading.enumerate()) - others
    describer.close()
    with pytest.raises(UnavailableError):
        list(orphaned)
    assert len(threads) >= 2
    wait_until(lambda: not any(thread.is_alive() for thread in threads))


@pytest.mark.parametrize("seed", range(6))
def test_whatever_comes_each_question_ends_once_and_deltas_add_up(describer, seed):
    generator, inputs = random.Random(seed), []
    for step in range(60):
        number, frame = generator.randrange(3), generator.choice([picture(step % 4), picture(9), b"bad"])
        inputs.append(generator.choice([Frame(frame, step), Question("What?", number), Cancel(number)]))
    written, ends = {}, []
    for event in describer.watch(inputs, replace(SHORT, max_tokens=6), live=seed % 2 == 0):
        if isinstance(event, Delta):
            written[event.question] = written.get(event.question, "") + event.text
        else:
            assert written.pop(event.question, "") == getattr(event, "text", "")
            ends.append(event.question)
    assert not written
    assert sorted(ends) == sorted(item.id for item in inputs if isinstance(item, Question))
