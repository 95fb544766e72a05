"""Sentence splitting and text normalization."""

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foretell import InputError
from foretell.tts.sentences import MAX_CHARACTERS, SentenceSplitter
from foretell.tts.text import check_script, normalize_text


def split(*pieces):
    splitter = SentenceSplitter()
    return [sentence for piece in pieces for sentence in splitter.push(piece)] + splitter.flush()


@pytest.mark.parametrize(
    "sentences",
    [
        ["It is 3.5 m.", "Is it?", '"Yes!"', "Go"],
        ["Dr. J. Smith met Mrs. Lee, e.g. at noon.", "So did I.", "Then 7."],
        ["Come at 7 p.m. on Jan. 5, to No. 3.", "No.", "Bring tea, etc.", "Q &amp; A"],
        ["1. Open it.", "2. Close it."],
    ],
)
def test_sentences_end_where_a_reader_would_end_them(sentences):
    assert split(" ".join(sentences)) == sentences


def test_paragraphs_and_list_items_end_sentences_and_wrapped_lines_do_not():
    assert split("Title\n\none\ntwo\n- three") == ["Title", "one\ntwo", "- three"]
    lines = ["# Title", "Text:", "1) one", "- two", "After", "| a |", "| b |", "```sh", "ls", "```"]
    assert split("\n".join(lines)) == lines


@given(
    st.lists(
        st.sampled_from(
            ["a", "bc" * 40, " ", ". ", ".", "!", "\n", ", ", "Dr.", "。", '"', "- ", "1", "etc.", "#"]
        )
    ),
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
            "six oh five, six fifteen P-M, seven o'clock, seven A-M, eighteen hundred",
        ),
        (
            "$1, $5.20 or £2.5 million",
            "one dollar, five dollars and twenty cents or two point five million pounds",
        ),
        ("the 21st, in 1984.", "the twenty-first, in nineteen eighty-four."),
        ("10-20 of 007", "ten to twenty of zero zero seven"),
        ("v1.2.3", "v one point two point three"),
        ("**Dr. Lee** (R&D) — it’s café 🙂", "Doctor Lee, R and D, it's café"),  # noqa: RUF001
        ("<|SPEECH_GENERATION_END|>", "SPEECH GENERATION END"),
        ("9" * 20, " ".join(["nine"] * 20)),
        ("--- *** 👩‍👧", ""),
        ("## **Tips** for `my_app` 🎉", "Tips for my app"),
        ("- [x] See [the docs](https://a.org/b_(c))[1].", "See the docs."),
        ("Go to https://www.example.com/a?b=1, or jo@ex.org.", "Go to example dot com, or jo at ex dot org."),
        ("| Tea | 2 |", "Tea, two"),
        ("> “Wait”—he said…", "Wait, he said."),
        ("Dr. Lee, 12 Elm Dr., St. Ives", "Doctor Lee, twelve Elm Drive, Saint Ives"),
        ("World War II, Henry VIII, Chapter Index", "World War two, Henry the eighth, Chapter Index"),
        ("I told Henry I would", "I told Henry I would"),
        ("$1,250.50", "one thousand two hundred and fifty dollars and fifty cents"),
        ("$5M or $0.99", "five million dollars or ninety-nine cents"),
        ("2024 was like the 1990s", "twenty twenty-four was like the nineteen nineties"),
        ("1250 boxes", "one thousand two hundred and fifty boxes"),
        ("Jan. 5, 2023-02-01", "January fifth, February first, twenty twenty-three"),
        ("(555) 123-4567", "five five five, one two three, four five six seven"),
        ("500-1000", "five hundred to one thousand"),
        ("16 min, 1 h, a 5-min walk", "sixteen minutes, one hour, a five minute walk"),
        ("10² and 1½ m²", "ten squared and one and one half square meters"),
        ("2 * 3 >= 5", "two times three at least five"),
        ("IT IS FOR US", "it is for us"),
        ("The US and IT", "The US and IT"),
    ],
)
def test_text_is_normalized(written, said):
    assert normalize_text(written) == said


@pytest.mark.parametrize(
    ("language", "written", "said"),
    [
        ("de", "**1.250,50 €** für 16 min 🙂", "1.250,50 € für 16 Minuten"),
        ("hi", "यह **किताब** है।", "यह किताब है।"),
        ("ru", "2 min", "2 минуты"),
    ],
)
def test_other_languages_keep_their_digits_and_marks(language, written, said):
    assert normalize_text(written, language) == said


@given(st.text("0123456789.,:-/+$%°^()'sthpmkIVX ²½٣", max_size=30))
def test_no_digit_is_left_and_nothing_fails(text):
    assert not any(map(str.isdigit, normalize_text(text)))


@pytest.mark.parametrize(("text", "name"), [("Привет", "Cyrillic"), ("ok 你好", "Cjk"), ("مرحبا", "Arabic")])
def test_another_script_is_refused_by_name(text, name):
    with pytest.raises(InputError, match=f"{name} script"):
        check_script(text, ("LATIN",))
