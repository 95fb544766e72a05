"""A server's defaults and limits, and how a request says which options it set."""

import copy
import math
import pickle
from dataclasses import asdict, replace

import pytest

from foretell import ControlOptions, DescribeOptions, HotWord, OptionError, SpeakOptions, TranscribeOptions
from foretell.api import wire
from foretell.api.defaults import RequestDefaults
from foretell.api.modalities import MODALITIES
from tests.api.test_wire import MESSAGES, round_trip

EVERY_OPTION = [
    pytest.param(modality, option, id=f"{modality.name}.{name}")
    for modality in MODALITIES.values()
    for name, option in modality.request_options.declared().items()
    if name != "split_channels"
]


def another_value(option):
    if option.choices:
        return next(choice for choice in option.choices if choice != option.default)
    if option.is_tuple:
        return ["en"] if option.type in (str, HotWord) else [1, 1]
    text = '{"type": "string"}' if option.name == "schema" else "x"
    return {bool: not option.default, str: text, int: max(option.ge or 0, 2), float: 0.375}[option.type]


@pytest.mark.parametrize(("modality", "option"), EVERY_OPTION)
def test_the_server_s_default_applies_unless_the_request_sets_the_option(modality, option):
    cls, name = modality.request_options, option.name
    server = RequestDefaults(modality.name, {name: another_value(option)})
    assert getattr(server.apply(round_trip(cls())), name) != option.default
    for own in (cls(**{name: option.default}), replace(cls(), **{name: option.default})):
        assert server.apply(round_trip(own)) == cls()
    # A client in another language says the same with the field alone, if the value is not empty.
    message = wire.encode(MESSAGES[cls.__name__], own)
    message.ClearField("explicit")
    assert option.default in (None, ()) or server.apply(wire.decode(cls, message)) == cls()


def test_copies_remember_which_options_were_set():
    options = DescribeOptions(temperature=0)
    for each in (
        copy.deepcopy(options),
        pickle.loads(pickle.dumps(options)),
        DescribeOptions(**asdict(options)),
    ):
        assert vars(each) == vars(options) and each.explicit == ("temperature",)
    assert replace(options, seed=0).explicit == ("temperature", "seed")
    assert options == DescribeOptions() and hash(options) == hash(DescribeOptions())


def test_a_message_may_name_some_options_and_hold_others():
    message = MESSAGES["DescribeOptions"](temperature=0, explicit=["stop", "of a newer version"])
    assert wire.decode(DescribeOptions, message).explicit == ("temperature", "stop")


def test_a_default_gives_way_to_a_request_that_contradicts_it():
    server = RequestDefaults("tts", {"accept": "groups", "seed": 3})
    assert server.apply(SpeakOptions(draft="none")) == SpeakOptions(draft="none", seed=3)


def test_hot_words_are_text_or_tables():
    server = RequestDefaults("asr", {"hot_words": ["Ray", {"text": "10:30", "weight": 2}], "languages": "en"})
    assert server.apply(TranscribeOptions()) == TranscribeOptions(
        languages=("en",), hot_words=(HotWord("Ray"), HotWord("10:30", 2))
    )


@pytest.mark.parametrize(
    ("limit", "asked", "applied"),
    [
        (0.5, (), (0.5,)),
        (0.5, (math.inf,), (0.5,)),
        (0.5, (0.1, 0.9), (0.1, 0.5)),
        ([0.1, math.inf], (0.3,), (0.1, 0.3)),
        ([0.1, 0.9], (0.2, 0), (0.1, 0)),
    ],
)
def test_a_request_can_only_tighten_a_limit(limit, asked, applied):
    server = RequestDefaults("vla", limits={"max_action": limit, "max_change": limit})
    options = server.apply(round_trip(ControlOptions(max_action=asked, max_change=asked)))
    assert options.max_action == options.max_change == applied


def test_a_request_of_another_size_than_the_limit_is_refused():
    with pytest.raises(OptionError, match="max_action has 2 values, and the server's limit has 3"):
        RequestDefaults("vla", limits={"max_action": [1, 1, 1]}).apply(ControlOptions(max_action=(1, 1)))
