"""Hot words are read as they were meant, or refused with their line named."""

import csv

import pytest

from foretell import HotWord, OptionError
from foretell.cli.hot_words import parse_hot_words, read_hot_words


@pytest.fixture
def read(tmp_path):
    def read(content):
        (path := tmp_path / "names.txt").write_bytes(
            content.encode() if isinstance(content, str) else content
        )
        return read_hot_words(path)

    return read


@pytest.mark.parametrize(
    ("entry", "text", "weight"),
    [
        *((entry, "Lyon", 2) for entry in ("Lyon:2", "Lyon,2", "Lyon\t2", "Lyon; 2", "Lyon = 2", "Lyon,2,,")),
        *(
            (entry, "Lyon", 2.5)
            for entry in ("Lyon:2,5", "Lyon;2,5", '"Lyon","2,5"', '"Lyon:2,5"', "Lyon, 2,5")
        ),
        *((entry, "Lyon", 1) for entry in (" Lyon ", "Lyon,", "\u201cLyon\u201d", "'Lyon'", "Lyon\u200b")),
        ("\u6771\u4eac\uff1a\uff12\uff0e\uff15", "\u6771\u4eac", 2.5),
        ("\u6771\u4eac\uff0c2", "\u6771\u4eac", 2),
        ("New\u00a0York : 2.5", "New York", 2.5),
        ("Zu\u0308rich", "Z\u00fcrich", 1),
        ("off:0", "off", 0),
        ("GPT-4:2", "GPT-4", 2),
        ("Route 66: 2", "Route 66", 2),
        ("std::vector:3", "std::vector", 3),
        ("16:9:1", "16:9", 1),
        ("10,000:2", "10,000", 2),
        ('"16:9"', "16:9", 1),
        ('"Route:66":1', "Route:66", 1),
        ('"Washington, D.C.",3', "Washington, D.C.", 3),
        ('"the ""Boss"""', 'the "Boss"', 1),
        *(
            (text, text, 1)
            for text in (
                *("Route 66", "std::vector", "Mission: Impossible", "Note:", "O'Brien", "C#", "1. FC Mainz"),
                *(
                    "10:05",
                    "3:16",
                    "John 3:16",
                    "10,000",
                    "1,000,000",
                    "10,000 Maniacs",
                    "1,2-dichloroethane",
                ),
            )
        ),
    ],
)
def test_an_entry_is_read_as_meant(read, entry, text, weight):
    assert read(entry) == parse_hot_words([entry]) == [HotWord(text, weight)]


@pytest.mark.parametrize(
    "entry",
    [
        *("Lyon, Nantes, Lille", "Lyon;Nantes", "Lyon\tNantes", "Lyon:2, Nantes:3", '"Lyon","Nantes"'),
        *("\u6771\u4eac\u3001\u5927\u962a", '["Lyon", "Nantes"]', "2,Lyon", "Lyon,2,city", "Lyon:2 # city"),
        *("Lyon,2,5", "Lyon:1,000", "Route:66", "Lyon:-1", "16:9", "John 3:5", "Python 3,5", '"Lyon', "---"),
        *("b" * 101, "b," * 1000, ":2", ",2", ";1,5", "a\0b"),
    ],
)
def test_a_doubtful_entry_is_refused_with_its_place(read, entry):
    with pytest.raises(OptionError, match=r"names\.txt, line 3: "):
        read(f"Paris\r\n\r\n{entry}\r\n")
    with pytest.raises(OptionError, match=r"^--hot-word: "):
        parse_hot_words([entry])


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize(("delimiter", "point"), [(",", "."), (",", ","), (";", ","), ("\t", ",")])
def test_a_spreadsheets_export(tmp_path, delimiter, point, quoting):
    words = [HotWord("Lyon", 2.5), HotWord("Route 66", 3), HotWord('a "b"', 2), HotWord("Nantes")]
    with (path := tmp_path / "names.csv").open("w", encoding="utf-8-sig", newline="") as file:
        rows = [(w.text, "" if w.weight == 1 else f"{w.weight:g}".replace(".", point), "") for w in words]
        writer = csv.writer(file, delimiter=delimiter, quoting=quoting)
        writer.writerows([("Phrase", "Weight", ""), *rows, ("", "", "")])
    assert read_hot_words(path) == words


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize(
    "header", [("Weight", "Word"), ("Note", "Term", "Boost"), ("word", "weight", "Remarks")]
)
def test_a_tables_columns_are_found_by_their_header(tmp_path, delimiter, header):
    words = [HotWord("Lyon", 2.5), HotWord("Nantes"), HotWord("Washington, D.C.", 3), HotWord('16:9 "HD"', 2)]
    text, weight = sorted(
        {*header} - {"Note", "Remarks"}, key=lambda name: name.lower() in ("weight", "boost")
    )
    with (path := tmp_path / "names.csv").open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, header, delimiter=delimiter)
        writer.writeheader()
        writer.writerows({text: w.text, weight: "" if w.weight == 1 else w.weight} for w in words)
    assert read_hot_words(path) == words


@pytest.mark.parametrize(
    "content",
    ["Lyon\rNantes", "# Cities\n- Lyon\n- Nantes\n", "1. Lyon\n2. Nantes", "sep=;\nLyon;\n;\n\ufeffNantes;"],
)
def test_what_surrounds_a_list_is_skipped(read, content):
    assert read(content) == [HotWord("Lyon"), HotWord("Nantes")]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"Hot words\nLyon", "line 1: .*header"),
        (b"\xef\xbb\xbfa\nZ\xfcrich\n", "line 2: .*not UTF-8"),
        ("a\nb".encode("utf-16"), "line 1: .*save the file as UTF-8"),
        ("a\nb".encode("utf-16-le"), "line 1: .*plain text"),
        (b"a\n" * 1001, "line 1001: .*at most 1000"),
        (bytes(2 << 20), "too large"),
        (b"weight,word\n2,5,Lyon", "line 2: .*2 cells"),
        (b"word,weight,note\nLyon,n/a,", "line 2: .*a number"),
        (b"weight,word\n2,", "line 2: .*length"),
    ],
    ids=range(9),
)
def test_a_fault_in_a_file_is_placed(read, content, cause):
    with pytest.raises(OptionError, match=rf"names\.txt.*{cause}"):
        read(content)
