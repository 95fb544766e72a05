"""The layouts of published checkpoints, Llasa and NeuTTS, told apart by their tokenizers."""

from collections.abc import Callable
from dataclasses import dataclass

from foretell.api.errors import ModelError
from foretell.api.extras import require_extra
from foretell.models.checkpoint import Checkpoint
from foretell.models.tokenizer import Tokenizer
from foretell.tts.layout import Layout, Said

_ASK = "Convert the text to speech:"
_START, _STOP = "<|SPEECH_GENERATION_START|>", "<|SPEECH_GENERATION_END|>"
_NEUTTS = f"user: {_ASK}<|TEXT_PROMPT_START|>{{}}<|TEXT_PROMPT_END|>\nassistant:{_START}"
_LLASA = f"{_ASK}<|TEXT_UNDERSTANDING_START|>{{}}<|TEXT_UNDERSTANDING_END|>"


@dataclass(kw_only=True)
class Templated(Layout):
    tokenizer: Tokenizer
    template: Callable[[str], str]
    """From text to the prompt. `read_aloud` leaves no character with which to spell a special token."""

    def prompt(self, phrase: str, before: Said | None) -> list[int]:
        text = self.template(phrase if before is None else f"{before.phrase} {phrase}")
        return [
            *self.tokenizer.encode(text, add_special_tokens=False).ids,
            *(before.tokens if before else ()),
        ]


def read_layout(checkpoint: Checkpoint) -> Layout:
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
    return Templated(
        first_code=first,
        size=size,
        slots=1,
        stop=vocabulary[_STOP],
        codec=str(checkpoint.folder / "codec") if checkpoint.has("codec") else codec,
        temperature=0.8 if llasa else 1.0,
        top_k=0 if llasa else 50,
        scripts=("LATIN", "CJK") if llasa else ("LATIN",),
        tokenizer=tokenizer,
        template=_llasa(checkpoint) if llasa else _neutts(),
    )


def _llasa(checkpoint: Checkpoint) -> Callable[[str], str]:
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


def _neutts() -> Callable[[str], str]:
    from phonemizer.backend import EspeakBackend

    try:
        espeak = EspeakBackend("en-us", preserve_punctuation=True, with_stress=True)
    except RuntimeError as error:
        raise ModelError(f"NeuTTS reads phonemes from espeak-ng, which must be installed: {error}") from error
    return lambda phrase: _NEUTTS.format(" ".join(" ".join(espeak.phonemize([phrase])).split()))
