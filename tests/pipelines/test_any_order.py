"""Each stream's inputs in any order, on tiny models: each is answered once, and the memory comes back."""

from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from foretell import (
    Answer,
    Audio,
    Cancel,
    Controller,
    Delta,
    DescribeOptions,
    Describer,
    Flush,
    Frame,
    InputError,
    Interrupt,
    Interrupted,
    ModelOptions,
    Question,
    Speaker,
    SpeakOptions,
    Spoken,
)
from tests.speech import wait_until
from tests.tiny_policy import observation, write_tiny_policy
from tests.tiny_speech import sound, write_tiny_voice
from tests.tiny_vlm import picture, write_tiny_vlm

TINY = {"precision": "fp32", "device": "cpu", "threads": 1}
QUICK = settings(max_examples=25)


@pytest.fixture(scope="module")
def controller(tmp_path_factory):
    with Controller(
        ModelOptions(model=write_tiny_policy(tmp_path_factory.mktemp("vla") / "a"), **TINY)
    ) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def watcher(tmp_path_factory):
    with Describer(ModelOptions(model=write_tiny_vlm(tmp_path_factory.mktemp("vlm")), **TINY)) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def speaker(tmp_path_factory):
    with Speaker(write_tiny_voice(tmp_path_factory.mktemp("tts"))) as loaded:
        yield loaded


@QUICK
@given(st.lists(st.sampled_from([{}, {"state": [1]}, {"deadline": 1e-9}, {"episode": 1}]), max_size=6))
def test_every_observation_gets_one_chunk_and_the_last_is_never_replaced(controller, changes):
    chunks = sorted(
        controller.control(observation(step=n, **c) for n, c in enumerate(changes)), key=lambda c: c.step
    )
    assert [chunk.step for chunk in chunks] == [*range(len(changes))]
    for chunk, change in zip(chunks, changes, strict=True):
        expected = "refused" if "state" in change else "expired" if "deadline" in change else "complete"
        assert chunk.status in (expected, "replaced" if chunk is not chunks[-1] else expected)
        assert bool(chunk.actions) == (chunk.status == "complete")
    assert controller._runner.policy.decoder.pool.used == 0


NUMBERS = st.integers(0, 1)
FRAMES = st.sampled_from([Frame(picture(0)), Frame(picture(1)), Frame(b"junk")])


@QUICK
@given(
    st.lists(
        FRAMES | st.builds(Question, st.just("What?"), NUMBERS) | st.builds(Cancel, NUMBERS), max_size=7
    ),
    st.booleans(),
)
def test_every_question_ends_once_and_its_deltas_add_up(watcher, inputs, live):
    texts, ends = {0: "", 1: ""}, []
    for event in watcher.watch([Frame(picture(2)), *inputs], DescribeOptions(max_tokens=3), live=live):
        if isinstance(event, Delta):
            texts[event.question] += event.text
        else:
            ends.append(event.question)
            if isinstance(event, Answer) and event.text:
                assert texts[event.question].startswith(event.text)
                texts[event.question] = texts[event.question].removeprefix(event.text)
    assert sorted(ends) == sorted(item.id for item in inputs if isinstance(item, Question))
    assert texts == {0: "", 1: ""}
    wait_until(lambda: watcher._answerer.model.decoder.pool.used == 0)


@QUICK
@given(st.lists(st.sampled_from(["Open. ", "the ", "zebra ", Flush(), Interrupt()]), max_size=6))
def test_every_word_is_accounted_for_in_order_and_every_interrupt_is_answered(speaker, inputs):
    events = list(speaker.speak(inputs := [*inputs, "seven"]))
    said = " ".join(event.text for event in events if isinstance(event, Spoken))
    assert said.split() == "".join(item for item in inputs if isinstance(item, str)).split()
    assert (events.count(Interrupted()), type(events[-1])) == (inputs.count(Interrupt()), Spoken)
    assert all(isinstance(b, Audio | Spoken) for a, b in pairwise(events) if isinstance(a, Audio))
    wait_until(lambda: speaker._catalogue.default.model.pool.used == 0)


def test_a_strict_stream_says_all_or_nothing(speaker):
    strict = SpeakOptions(strict=True)
    with pytest.raises(InputError, match="zebra"):
        next(speaker.speak(["Open. The ze", "bra."], strict))
    assert (
        sound(speaker.speak("Open. Seven.", strict)).tolist() == sound(speaker.speak("Open. Seven.")).tolist()
    )
