"""The conversions behind the page's captions, without a browser."""

import json

import httpx2
import pytest

from benchmarks.page import tones
from benchmarks.page.talk import read_cues

WORDS = tones.script("the morning train is ready to leave our station it follows a river past green fields")


def subtitles(server, *texts, **settings):
    words = [(word, start, start + 0.3) for word, start in WORDS]
    lines = [{"text": text, "start": 0.5, "end": words[-1][2], "words": words} for text in texts]
    body = "\n".join(map(json.dumps, [{"format": "srt", "duration": 9, **settings}, *lines]))
    return httpx2.post(f"http://{server.http_address}/captions/subtitles", content=body, trust_env=False)


@pytest.mark.parametrize(
    "first",
    [
        "The extraordinarily overdue express is ready to leave our station.",  # replaced and added
        "Well, the morning train is ready to leave our station now.",  # added at an edge and in a pause
        "The train is to leave.",  # removed
    ],
)
def test_a_correction_leaves_the_other_words_at_their_times(server, first):
    cues = read_cues(subtitles(server, f"{first} it follows a river. Past green fields").content)
    assert (
        " ".join(cue.text for cue in cues).split() == f"{first} it follows a river. Past green fields".split()
    )
    cues = read_cues(
        subtitles(server, f"{first} it follows a river past green fields", max_line_count=1).content
    )
    assert (cues[-1].text[:2], cues[-1].start) == ("it", pytest.approx(dict(WORDS)["it"], abs=0.26))


def test_too_much_text_and_a_bad_line_are_refused(server):
    assert "too long" in subtitles(server, *["word " * 2000] * 101).json()["error"]["message"]
    assert subtitles(server, 7).json()["error"]["param"] == "text"
