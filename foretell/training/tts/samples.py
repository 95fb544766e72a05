"""The model's own speech, as the drafter's data."""

import hashlib
import logging
from collections.abc import Sequence
from pathlib import Path

import torch

from foretell.api.errors import InputError, OptionError
from foretell.api.speak import SpeakOptions
from foretell.decoding.draft import Draft
from foretell.decoding.loop import verify
from foretell.training.cache import Example, FeatureCache
from foretell.tts.sentences import Splitter
from foretell.tts.synthesis import Synthesizer

logger = logging.getLogger(__name__)

_WARMER = 1.4  # than the model speaks, since acceptance by group strays further than the model does
_TOGETHER_ROWS = 8192  # of KV memory, for the phrases that share passes


def read_sentences(folder: Path) -> list[str]:
    """Of every .txt file at any depth. A line's end also ends a sentence."""
    sentences = []
    for path in sorted(folder.rglob("*.txt")):
        try:
            text = path.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            logger.warning("Skipping %r: %s", str(path), error)
            continue
        sentences += Splitter().push(text.replace("\n", "\n\n") + "\n\n")
    if not sentences:
        raise OptionError(f"{folder} holds no .txt file with text")
    return sentences


def split(synthesizer: Synthesizer, sentences: Sequence[str]) -> list[str]:
    phrases = []
    for sentence in sentences:
        try:
            phrases += synthesizer.phrases(sentence)
        except InputError as error:
            logger.warning("Skipping %r: %s", sentence, error)
    return phrases


def sample(synthesizer: Synthesizer, phrases: Sequence[str], folder: Path) -> list[Example]:
    """For each phrase, its `tokens` and the `hidden` state that predicted each."""
    names = (
        hashlib.sha256(f"{number} {phrase}".encode()).hexdigest()[:32]
        for number, phrase in enumerate(phrases)
    )
    paths = [folder / f"{name}.safetensors" for name in names]
    missing = [number for number, path in enumerate(paths) if not path.exists()]
    model = synthesizer.model
    options = SpeakOptions(draft="none", temperature=min(_WARMER * model.layout.temperature, 1))
    while missing:
        logger.info("Sampled %d of %d phrases", len(phrases) - len(missing), len(phrases))
        batch = {}
        while missing and model.pool.used < _TOGETHER_ROWS:
            number = missing.pop()
            batch[number] = synthesizer.begin(phrases[number], None, options, number)
        synthesizer.loop.run(*batch.values())
        for number, generation in batch.items():
            generation.state.cache.length = 0
            _, _, output = verify(model, [(generation.state, generation.tokens[:-1], Draft())])
            hidden = output.hidden[len(generation.prompt) - 1 :, :-1]
            FeatureCache.write(
                paths[number], {"tokens": torch.tensor(generation.output), "hidden": hidden.bfloat16()}
            )
            model.pool.release(generation.state.cache)
    return [*map(FeatureCache.read, paths)]
