"""Sentence splitting and text normalization."""

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foretell import InputError
from foretell.tts.text import MAX_CHARACTERS, SentenceSplitter, normalize_text


def split(*pieces):
    splitter = SentenceSplitter()
    return [sentence for piece in pieces for sentence in splitter.push(piece)] + splitter.flush()


@pytest.mark.parametrize(
    "sentences",
    [
        ["It is 3.5 m.", "Is it?", '"Yes!"', "Go"],
        ["Dr. J. Smith met Mrs. Lee, e.g. at noon.", "So did I.", "Then 7."],
        ["1. Open it.", "2. Close it."],
    ],
)
def test_sentences_end_where_a_reader_would_end_them(sentences):
    assert split(" ".join(sentences)) == sentences


def test_paragraphs_and_list_items_end_sentences_and_wrapped_lines_do_not():
    assert split("Title\n\none\ntwo\n- three") == ["Title", "one\ntwo", "- three"]


@given(
    st.lists(st.sampled_from(["a", "bc" * 40, " ", ". ", ".", "!", "\n", ", ", "Dr.", "。", '"', "- ", "1"])),
    st.data(),
)
def test_pieces_give_the_sentences_of_the_whole_and_lose_nothing(parts, data):
    text = "".join(parts)
    cuts = [0, *sorted(data.draw(st.lists(st.integers(0, len(text))))), len(text)]
    sentences = split(*(text[a:b] for a, b in pairwise(cuts)))
    assert sentences == split(text) == split(*text)
    assert "".join("".join(sentences).split()) == "".join(text.split())


def test_a_long_sentence_is_cut_at_a_comma():
    first, second = split("word " * 30 + "and so, " + "word " * 30)
    assert first.endswith("so,")
    assert max(len(first), len(second)) <= MAX_CHARACTERS


@pytest.mark.parametrize(
    ("written", "said"),
    [
        ("At 47%.", "At forty-seven percent."),
        ("1,250 boxes, 3 bags", "one thousand two hundred and fifty boxes, three bags"),
        ("It is -3.25°C", "It is minus three point two five degrees Celsius"),
        (
            "6:05, 6:15 pm, 7:00, 7:00 a.m., 18:00",
            "six oh five, six fifteen P M, seven o'clock, seven A M, eighteen hundred",
        ),
        (
            "$1, $5.20 or £2.5 million",
            "one dollar, five dollars twenty cents or two point five million pounds",
        ),
        ("the 21st, in 1984.", "the twenty-first, in nineteen eighty-four."),
        ("10-20 of 007", "ten to twenty of zero zero seven"),
        ("v1.2.3", "v one point two point three"),
        ("**Dr. Lee** (R&D) — it’s café 🙂", "Doctor Lee, R and D, it's café"),  # noqa: RUF001
        ("<|SPEECH_GENERATION_END|>", "SPEECH GENERATION END"),
        ("9" * 20, " ".join(["nine"] * 20)),
        ("--- ***", ""),
    ],
)
def test_text_is_normalized(written, said):
    assert normalize_text(written) == said


@given(st.text("0123456789.,:-$%°sthpm ²½٣", max_size=30))
def test_no_digit_is_left_and_nothing_fails(text):
    assert not any(map(str.isdigit, normalize_text(text)))


@pytest.mark.parametrize(("text", "name"), [("Привет", "Cyrillic"), ("ok 你好", "Cjk"), ("مرحبا", "Arabic")])
def test_another_script_is_refused_by_name(text, name):
    with pytest.raises(InputError, match=f"{name} script"):
        normalize_text(text)
