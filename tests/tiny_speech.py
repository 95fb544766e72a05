"""Speech models and codecs with random weights."""

import json
import queue
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from foretell import Audio, Flush, Interrupt, ModelOptions, SpeakOptions, Spoken
from foretell.kernels import select_backend
from foretell.models.small_llama import Blocks
from foretell.models.weights import Weights, fingerprint
from foretell.training.tts.drafter import DraftMLP
from foretell.tts import groups
from foretell.tts.families import load_model
from foretell.tts.voice import VoiceConfig
from tests.tiny_llama import write_tiny_llama

SIZE, CODEBOOKS = 16, 3
WORDS = ("door", "is", "open", "seven", "the")
CHAT = (
    "<|begin_of_text|>{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n"
    "{{ m.content }}<|eot_id|>{% endfor %}"
)


def write_tiny_mimi(folder):
    """With the names of the published checkpoint. Returns transformers' model of it."""
    from transformers import MimiConfig, MimiModel

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_filters": 4}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16, "sliding_window": 9}
    books = {"codebook_size": SIZE, "codebook_dim": 8, "vector_quantization_hidden_dimension": 8}
    settings = {**sizes, **heads, **books, "num_quantizers": 4, "upsample_groups": 32}
    torch.manual_seed(0)
    model = MimiModel(MimiConfig(**settings, layer_scale_initial_scale=0.5, initializer_range=0.2)).eval()
    for name, tensor in model.state_dict().items():
        if name.endswith("embed_sum"):
            tensor.normal_(std=0.05)
    model.save_pretrained(folder)
    return model


def write_tiny_voice(folder, stop=1.0):
    """Options that name a voice and its drafter. The larger `stop`, the sooner it ends a phrase."""
    folder = Path(folder)
    write_tiny_mimi(folder / "codec")
    config = VoiceConfig(WORDS, 4, str(folder / "codec"), SIZE, CODEBOOKS, width=64, inner=64, layers=1)
    torch.manual_seed(0)
    tensors = Blocks(64, 64, 1).state_dict()
    tensors["embeddings"] = torch.randn(config.start_token + 1 + len(WORDS), 64)
    tensors["head"] = torch.randn(config.start_token, 64) / 8
    tensors["embeddings"][:, 0], tensors["head"][:, 0], tensors["head"][0] = 4, 0, 0
    tensors["head"][0, 0] = stop
    voice, drafter = folder / "voice.safetensors", folder / "drafter.safetensors"
    Weights("voice", "", asdict(config), {}, tensors).save(voice)
    model = load_model(str(voice), select_backend("cpu", "fp32", 1))
    settings = {"depth": 3, "thresholds": groups.find_thresholds(groups.code_embeddings(model), 4)}
    Weights("speech-drafter", fingerprint(model.checkpoint), settings, {}, DraftMLP(64).state_dict()).save(
        drafter
    )
    return ModelOptions(model=str(voice), drafter=str(drafter), precision="fp32", device="cpu", threads=1)


def write_tiny_codec(folder, kind):
    from transformers import AutoConfig, AutoModel

    semantic = {"model_type": "wav2vec2-bert", "hidden_size": 32, "num_hidden_layers": 1}
    semantic |= {"num_attention_heads": 2, "intermediate_size": 32, "output_hidden_size": 32}
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "encoder_hidden_size": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32}
    books = {"quantization_dim": 96, "quantization_levels": [4, 4]}
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, semantic_model_config=semantic, **sizes, **heads, **books)
    AutoModel.from_config(config).save_pretrained(folder)


def write_tiny_family(folder, family):
    """A Llasa or a NeuTTS, with its codec in the folder. Returns its tokenizer."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: number for number, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    text, code = ("UNDERSTANDING", "s") if family == "llasa" else ("PROMPT", "speech")
    marks = [f"{name}_{side}" for name in (f"TEXT_{text}", "SPEECH_GENERATION") for side in ("START", "END")]
    marks += ["begin_of_text", "start_header_id", "end_header_id", "eot_id"]
    tokenizer.add_tokens([f"<|{name}|>" for name in (*marks, *(f"{code}_{n}" for n in range(SIZE)))])
    kind = "llama" if family == "llasa" else "qwen2"
    write_tiny_llama(
        folder, model_type=kind, vocab_size=tokenizer.get_vocab_size(), max_position_embeddings=2048
    )
    start = "<|begin_of_text|>"
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{start} $A", special_tokens=[(start, tokenizer.token_to_id(start))]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": CHAT}))
    write_tiny_codec(folder / "codec", "xcodec2" if family == "llasa" else "neucodec")
    return tokenizer


def sound(events):
    pcm = b"".join(event.pcm for event in events if isinstance(event, Audio))
    return np.frombuffer(pcm, "<i2") / 32767


def barge_in(speaker, text, played, sentences=1, **options):
    """The events of a stream that is interrupted once all of its audio has been sent."""
    inputs, events = queue.SimpleQueue(), []
    inputs.put(text)
    inputs.put(Flush())
    for event in speaker.speak(iter(inputs.get, None), SpeakOptions(**options)):
        events.append(event)
        if isinstance(event, Spoken) and len(outcomes(events)) == sentences:
            inputs.put(Interrupt(played))
            inputs.put(None)
    return events


def outcomes(events):
    return [(event.text, event.status) for event in events if isinstance(event, Spoken)]
