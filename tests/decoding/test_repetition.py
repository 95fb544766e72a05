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


def numbered(item, count=200):
    return "".join(item.replace("#", str(number)) for number in range(1, count + 1))


@pytest.mark.parametrize(
    ("item", "copies"),
    [
        ("#. a cat ", 45),
        ("#. 猫 é €5 ", 40),
        ("#) **A cat**\n", 31),
        ("#. There are 2 cats on the mat by the door, and one of them is asleep.\n", 10),
        ('{"id": #, "legs": 4, "name": "cat"}, ', 41),
    ],
)
def test_a_loop_that_counts_is_found(item, copies):
    assert len(numbered(item, copies - 1)) < stopped_after(numbered(item)) <= len(numbered(item, copies))


@pytest.mark.parametrize(
    "text",
    [
        "0, " * 200,
        "| Coffee | large | free |\n" * 30,
        numbered("#. The seat is free.\n", 15),
        numbered("#. Seat # is free.\n"),
        numbered("#, "),
        numbered("#. ", 900),
        numbered("# sheep, "),
        numbered("| # | free |\n"),
        numbered("| #. | free seat |\n", 100),
        numbered("#) Seat\tfree\n", 130),
        numbered("A coffee costs 2.#. "),
        "".join(f"The next reading is {7 * number % 100}. " for number in range(100)),
        "I will not run in the hall. " * 10,
        "-" * 200,
    ],
    ids=lambda text: text[:24],
)
def test_repetition_with_a_reason_goes_on(text):
    assert stopped_after(text) is None
