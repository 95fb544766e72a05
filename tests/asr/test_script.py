import pytest

from foretell import HotWord, TranscribeOptions
from foretell.asr.script import ChineseScript

SIMPLIFIED, TRADITIONAL = "他看着美国的头发", "他看著美國的頭髮"


def convert(text, language="zh", **options):
    return "".join(ChineseScript.of(TranscribeOptions(**options)).convert(list(text), language))


@pytest.mark.parametrize("written", [SIMPLIFIED, TRADITIONAL])
@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({}, SIMPLIFIED),
        ({"languages": ("zh-CN",), "prompt": "這是繁體"}, SIMPLIFIED),
        ({"languages": ("zh-Hans-TW",)}, SIMPLIFIED),
        ({"languages": ("zh-TW",)}, TRADITIONAL),
        ({"languages": ("en", "zh_Hant")}, TRADITIONAL),
        ({"prompt": "這是繁體"}, TRADITIONAL),
        ({"prompt": "这是简体"}, SIMPLIFIED),
    ],
)
def test_the_request_decides_the_script_whichever_the_model_wrote(written, options, wanted):
    assert convert(written, **options) == wanted


def test_a_hot_word_keeps_its_characters():
    assert convert("我叫張偉", languages=("zh-CN",), hot_words=(HotWord("張偉"),)) == "我叫張偉"


def test_japanese_is_left_alone():
    assert convert("東京の電車", "ja") == "東京の電車"


def test_each_piece_keeps_its_place():
    script = ChineseScript.of(TranscribeOptions())
    assert script.convert(["美國", " GDP", "的頭", "髮。"], "zh") == ["美国", " GDP", "的头", "发。"]
