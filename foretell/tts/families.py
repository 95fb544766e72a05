"""Loading a speech model: one of our own voices, or Llasa or NeuTTS, which their tokenizers tell apart."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from foretell.api.errors import ModelError
from foretell.api.extras import require_extra
from foretell.kernels import Backend
from foretell.models.checkpoint import Checkpoint
from foretell.models.tokenizer import Tokenizer
from foretell.tts.model import Layout, Reference, SpeechModel
from foretell.tts.voice import SHIPPED, load_voice

_INSTRUCTION = "Convert the text to speech:"
_START, _STOP = "<|SPEECH_GENERATION_START|>", "<|SPEECH_GENERATION_END|>"
_NEUTTS = f"user: {_INSTRUCTION}<|TEXT_PROMPT_START|>{{}}<|TEXT_PROMPT_END|>\nassistant:{_START}"
_LLASA = f"{_INSTRUCTION}<|TEXT_UNDERSTANDING_START|>{{}}<|TEXT_UNDERSTANDING_END|>"
# eSpeak's voice for each of NeuTTS's checkpoints in other languages. Only its name tells its language.
_NEUTTS_LANGUAGES = {"german": "de", "french": "fr-fr", "spanish": "es"}


@dataclass(kw_only=True)
class TemplateLayout(Layout):
    tokenizer: Tokenizer
    template: Callable[[str], str]
    """From text to the prompt. Normalized text has no character that could spell a special token."""
    add_special_tokens: bool
    """Whether the tokenizer adds its own, such as a start token. A chat template has them already."""

    def prompt(self, phrase: str, reference: Reference | None) -> list[int]:
        text, speech = (f"{reference.phrase} {phrase}", reference.tokens) if reference else (phrase, ())
        encoded = self.tokenizer.encode(self.template(text), add_special_tokens=self.add_special_tokens)
        return [*encoded.ids, *speech]


def load_model(name: str, backend: Backend) -> SpeechModel:
    path = SHIPPED.get(name) or Path(name).expanduser()
    if path.is_file() or path.suffix == ".safetensors":
        return SpeechModel(*load_voice(name, path), backend)
    checkpoint = Checkpoint(name)
    return SpeechModel(checkpoint, _read_layout(checkpoint), backend)


def _read_layout(checkpoint: Checkpoint) -> Layout:
    tokenizer = checkpoint.tokenizer()
    vocabulary = tokenizer.get_vocab()
    if "<custom_token_0>" in vocabulary:
        raise ModelError(f"{checkpoint.name} has Orpheus's layout, and its codec, SNAC, is not supported")
    code = next((form for form in ("<|s_{}|>", "<|speech_{}|>") if form.format(0) in vocabulary), None)
    if code is None or _STOP not in vocabulary:
        raise ModelError(f"{checkpoint.name} is not a speech model in the layout of Llasa or NeuTTS")
    first, size = vocabulary[code.format(0)], 0
    while (token := vocabulary.get(code.format(size))) is not None:
        if token != first + size:
            raise ModelError(f"the codes of {checkpoint.name} are not numbered in a row")
        size += 1
    require_extra("tts", "a Llasa or NeuTTS model", "transformers", "phonemizer")
    llasa = code == "<|s_{}|>"
    codec = "HKUSTAudio/xcodec2-hf" if llasa else "neuphonic/neucodec"
    named = re.search("|".join(_NEUTTS_LANGUAGES), Path(checkpoint.name).name.lower())
    espeak_voice = _NEUTTS_LANGUAGES[named[0]] if named and not llasa else "en-us"
    return TemplateLayout(
        first_code=first,
        codebook_size=size,
        num_codebooks=1,
        stop_token=vocabulary[_STOP],
        codec=str(checkpoint.folder / "codec") if checkpoint.has("codec") else codec,
        temperature=0.8 if llasa else 1.0,
        top_k=50,  # Llasa's makers leave it at the default of transformers.
        language=espeak_voice[:2],
        scripts=("LATIN", "CJK") if llasa else ("LATIN",),
        tokenizer=tokenizer,
        template=_llasa_template(checkpoint) if llasa else _neutts_template(espeak_voice),
        add_special_tokens=not llasa,
    )


def _llasa_template(checkpoint: Checkpoint) -> Callable[[str], str]:
    """The checkpoint's chat template, with the assistant's turn left open."""
    from transformers import PreTrainedTokenizerFast

    turns = [{"role": "user", "content": _LLASA}, {"role": "assistant", "content": _START}]
    try:
        tokenizer = PreTrainedTokenizerFast.from_pretrained(checkpoint.folder)
        text = str(tokenizer.apply_chat_template(turns, tokenize=False, continue_final_message=True))
    except Exception as error:  # the library and Jinja share no base class
        raise ModelError(f"cannot use the chat template of {checkpoint.name}: {error}") from error
    before, _, after = text.rpartition("{}")
    return lambda phrase: before + phrase + after


def _neutts_template(voice: str) -> Callable[[str], str]:
    from phonemizer.backend import EspeakBackend

    try:
        espeak = EspeakBackend(
            voice, preserve_punctuation=True, with_stress=True, language_switch="remove-flags"
        )
    except RuntimeError as error:
        raise ModelError(f"NeuTTS reads phonemes from espeak-ng, which must be installed: {error}") from error

    def template(phrase: str) -> str:
        phonemes = " ".join(" ".join(espeak.phonemize([phrase])).split())
        return _NEUTTS.format(phonemes.replace("-", "") if voice == "fr-fr" else phonemes)

    return template
