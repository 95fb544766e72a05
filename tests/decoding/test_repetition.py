"""What counts as a loop."""

import pytest

from foretell.decoding import repetition


def stopped_after(text):
    ends = range(1, len(text) + 1)
    return next((end for end in ends if repetition.loop_in(text[:end], repetition.text_limit)), None)


@pytest.mark.parametrize(
    ("unit", "characters"),
    [
        (" very", 400),
        (" The cat is on 2 mats.", 400),
        (" The cat" + " and a dog" * 3 + ", on a mat by the door of the old house" * 2 + ".", 468),
        ("0", 128),
        (" 0,", 1500),
    ],
)
def test_a_loop_is_found_as_soon_as_it_passes_its_limit(unit, characters):
    assert stopped_after("Look:" + unit * 1000) == len("Look:") + characters


@pytest.mark.parametrize(
    "text",
    [
        "0, " * 200,
        "| Coffee | large | free |\n" * 30,
        "".join(f"{number}. The seat is free.\n" for number in range(200)),
        "I will not run in the hall. " * 10,
        "-" * 200,
    ],
    ids=["equal numbers", "equal rows", "a numbered list", "a refrain", "a rule"],
)
def test_repetition_with_a_reason_goes_on(text):
    assert stopped_after(text) is None
