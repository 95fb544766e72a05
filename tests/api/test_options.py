"""The validation that follows from an option's declaration."""

import dataclasses
import math
from pathlib import Path

import numpy as np
import pytest

from foretell import (
    AudioFormat,
    ControlOptions,
    DescribeOptions,
    HotWord,
    ModelOptions,
    OptionError,
    SpeakOptions,
    TranscribeOptions,
)
from foretell.api.modalities import ASR, MODALITIES


@pytest.mark.parametrize(
    ("cls", "values", "message"),
    [
        (TranscribeOptions, {"beam": 65}, "beam must be between 1 and 64, not 65"),
        (TranscribeOptions, {"beam": 1.5}, "beam must be a whole number, not 1.5"),
        (TranscribeOptions, {"beam": "2"}, "beam must be a number, not '2'"),
        (TranscribeOptions, {"seed": None}, "seed must be a number, not None"),
        (TranscribeOptions, {"words": "no"}, "words must be true or false, not 'no'"),
        (TranscribeOptions, {"task": "sing"}, "task must be one of transcribe, translate, not 'sing'"),
        (TranscribeOptions, {"languages": "en"}, "languages must be a tuple or list, not 'en'"),
        (TranscribeOptions, {"languages": ["english"]}, "languages must be a code such as en, not 'english'"),
        (TranscribeOptions, {"hot_words": ["a"]}, "hot_words must be of type HotWord, not 'a'"),
        (TranscribeOptions, {"prompt": "a\udcff"}, "prompt is not valid Unicode at character 1"),
        (TranscribeOptions, {"prompt": "a" * 10_001}, "prompt may have at most 10000 characters, not 10001"),
        (DescribeOptions, {"top_p": 0}, "top_p must be above 0 and at most 1, not 0"),
        (DescribeOptions, {"top_p": math.nan}, "top_p must be above 0 and at most 1, not nan"),
        (DescribeOptions, {"stop": ["."] * 17}, "stop may have at most 16 items, not 17"),
        (ControlOptions, {"tolerance": [1, 256]}, "tolerance must be between 0 and 255, not 256"),
        (
            SpeakOptions,
            {"accept": "groups", "draft": "none"},
            "accept 'groups' needs a draft, not draft 'none'",
        ),
        (ModelOptions, {"model": 3}, "model must be a string, not 3"),
        (HotWord, {"text": "\udcff"}, "a hot word is not valid Unicode at character 0"),
    ],
)
def test_a_bad_value_is_named_with_what_is_expected(cls, values, message):
    with pytest.raises(OptionError) as raised:
        cls(**values)
    assert str(raised.value) == message


def test_values_from_numpy_lists_and_paths_become_the_declared_types():
    assert repr(AudioFormat(sample_rate=44100.0, channels=np.int64(2))) == repr(
        AudioFormat(sample_rate=44100, channels=2)
    )
    limits = ControlOptions(max_action=np.array([0.5, math.inf], np.float32), tolerance=[1])
    assert (repr(limits.max_action), limits.tolerance) == ("(0.5, inf)", (1,))
    assert ModelOptions(model=Path("folder")).model == "folder"


def test_options_are_frozen_and_replace_validates():
    options = TranscribeOptions(languages=["en"])
    assert hash(dataclasses.replace(options, beam=2)) == hash(TranscribeOptions(languages=("en",), beam=2))
    with pytest.raises(OptionError, match="beam"):
        dataclasses.replace(options, beam=0)
    with pytest.raises(dataclasses.FrozenInstanceError):
        options.beam = 2


@pytest.mark.parametrize("modality", MODALITIES.values(), ids=MODALITIES)
@pytest.mark.parametrize("name", ["head", "language_model"])
def test_a_modalitys_own_model_options_are_refused_by_the_others(modality, name):
    modality.check(ModelOptions(model="any", threads=1))
    if modality is ASR:
        modality.check(ModelOptions(**{name: "any"}))
    else:
        with pytest.raises(OptionError, match=f"{name} applies only to asr, not to {modality.title}"):
            modality.check(ModelOptions(**{name: "any"}))
