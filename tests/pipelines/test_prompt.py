"""A prompt may respell speech. It must never remove or add any."""

import pytest

from foretell import TranscribeOptions
from foretell.asr.whisper.result import same_speech
from tests.speech import PCM, SENTENCES, finals, load, pcm, spoken

SAID = SENTENCES[1]


@pytest.mark.parametrize("live", [False, True], ids=["file", "live"])
@pytest.mark.parametrize("beam", [1, 3])
@pytest.mark.parametrize("prompt", ["We went to the hous", SAID[:18], SAID[:-3], SAID, SAID[:-3].lower()])
def test_no_prompt_makes_speech_vanish(prompt, beam, live):
    options = TranscribeOptions(prompt=prompt, beam=beam)
    found = finals(load().stream([pcm(3.4, 7.6)], PCM, options, live=live))
    assert spoken(*(final.text for final in found)) == spoken(SAID)


@pytest.mark.parametrize(
    ("plain", "prompted", "same"),
    [
        ("Ask cuber netties about it.", "ask Kubernetes about it", True),
        ("It costs twenty five thousand euros.", "It costs 25,000 euros.", True),
        ("我们明天见", "我們明天見", True),
        ("It follows the river.", "e", False),
        ("It follows the river.", "follows the river.", False),
        ("It follows the long and winding river.", "It follows the river.", False),
        ("Good morning.", "Good morning. Foretell, Kubernetes, Nguyen.", False),
    ],
)
def test_respelling_is_told_from_losing_or_adding_speech(plain, prompted, same):
    assert same_speech(plain, prompted) is same
