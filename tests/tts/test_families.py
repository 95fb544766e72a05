"""The layouts of Llasa and NeuTTS, on tiny random checkpoints."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from foretell import Audio, ModelError, ModelOptions, OptionError, Speaker, SpeakOptions
from foretell.decoding.draft import Draft
from foretell.decoding.loop import verify
from foretell.kernels import select_backend
from foretell.tts.families import load_model
from foretell.tts.model import Reference
from tests.services.harness import need_programs
from tests.tiny_speech import SIZE, outcomes, sound, write_tiny_family

PROMPTS = {
    "llasa": "<|begin_of_text|><|start_header_id|>user<|end_header_id|>\n\nConvert the text to speech:"
    "<|TEXT_UNDERSTANDING_START|>Go. Stop!<|TEXT_UNDERSTANDING_END|><|eot_id|>"
    "<|start_header_id|>assistant<|end_header_id|>\n\n<|SPEECH_GENERATION_START|><|s_3|>",
    "neutts": "<|begin_of_text|>user: Convert the text to speech:"
    "<|TEXT_PROMPT_START|>ɡˈoʊ. stˈɑːp!<|TEXT_PROMPT_END|>\n"  # noqa: RUF001
    "assistant:<|SPEECH_GENERATION_START|><|speech_3|>",
}


@pytest.fixture(scope="module", params=list(PROMPTS))
def family(request, tmp_path_factory):
    need_programs("espeak-ng")
    folder = tmp_path_factory.mktemp(request.param)
    return request.param, folder, write_tiny_family(folder, request.param)


@torch.no_grad()
def test_the_prompt_is_the_family_s_and_the_cut_head_gives_transformers_logits(family):
    name, folder, tokenizer = family
    model = load_model(str(folder), select_backend("cpu", "fp32", 1))
    prompt = model.layout.prompt("Stop!", Reference("Go.", [model.layout.first_code + 3]))
    assert tokenizer.decode(prompt) == PROMPTS[name]
    _, _, output = verify(
        model, [(model.decoder.reserve(len(prompt)), model.to_compact_ids(prompt), Draft())]
    )
    expected = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([prompt])).logits[0]
    first, stop = model.layout.first_code, tokenizer.token_to_id("<|SPEECH_GENERATION_END|>")
    legal = [stop, *range(first, first + SIZE)]
    torch.testing.assert_close(model.logits(output.hidden), expected[:, legal], rtol=1e-3, atol=1e-3)


def test_it_speaks_the_same_with_model_free_drafts_as_with_none(family):
    name, folder, _ = family
    with Speaker(ModelOptions(model=str(folder), precision="fp32", device="cpu", threads=1)) as speaker:
        drafted, plain = (
            list(speaker.speak("Go now. Stop!", SpeakOptions(draft=d))) for d in ("auto", "none")
        )
        assert "model-free" in speaker.info.drafter
        with pytest.raises(OptionError, match="train speech-drafter"):
            speaker.speak("Go.", SpeakOptions(accept="groups"))
    assert [text for text, _ in outcomes(plain)] == ["Go now.", "Stop!"]
    assert {e.sample_rate for e in plain if isinstance(e, Audio)} == {16000 if name == "llasa" else 24000}
    assert sound(drafted) == pytest.approx(sound(plain), abs=0.05 * abs(sound(plain)).max())


def test_a_neutts_named_for_another_language_gets_its_phonemes_without_language_flags(tmp_path):
    need_programs("espeak-ng")
    tokenizer = write_tiny_family(folder := tmp_path / "neutts-nano-french", "neutts")
    layout = load_model(str(folder), select_backend("cpu", "fp32", 1)).layout
    prompt = tokenizer.decode(layout.prompt("le football, 3", None))
    assert (layout.language, layout.top_k, "tʁw" in prompt) == ("fr", 50, True)
    assert not set("(-") & set(prompt)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("<|s_0|>", "<custom_token_0>", "Orpheus"),
        ("<|s_0|>", "<|x|>", "not a speech model"),
        ("<|s_15|>", "<|x|>", "has 15 codes"),
    ],
)
def test_other_checkpoints_are_refused_by_name(tmp_path, old, new, message):
    write_tiny_family(tmp_path, "llasa")
    (file := tmp_path / "tokenizer.json").write_text(file.read_text().replace(old, new))
    with pytest.raises(ModelError, match=message):
        Speaker(ModelOptions(model=str(tmp_path), device="cpu", threads=1))
