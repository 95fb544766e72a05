"""A Whisper checkpoint with random weights and a byte vocabulary, written without any download."""

import json
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import WhisperConfig, WhisperForConditionalGeneration

SPECIALS = (
    "endoftext startoftranscript en de fr ja translate transcribe startoflm startofprev nospeech notimestamps"
)
END, START = 256, 257


def write_tiny_whisper(folder, *, mel_bins=80, encoder_layers=2, decoder_layers=2, multilingual=True):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.add_special_tokens([f"<|{name}|>" for name in SPECIALS.split()])
    config = WhisperConfig(
        vocab_size=tokenizer.get_vocab_size(),
        num_mel_bins=mel_bins,
        d_model=128,
        encoder_layers=encoder_layers,
        decoder_layers=decoder_layers,
        encoder_attention_heads=2,
        decoder_attention_heads=2,
        encoder_ffn_dim=192,
        decoder_ffn_dim=192,
        max_target_positions=96,
        init_std=0.15,  # large enough that the output depends on the audio and does not repeat one token
        pad_token_id=END,
        bos_token_id=END,
        eos_token_id=END,
        decoder_start_token_id=START,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = WhisperForConditionalGeneration(config)
        for name, parameter in model.named_parameters():
            if name.endswith("bias") or "layer_norm" in name:
                parameter.data += torch.randn_like(parameter) * 0.1
    model.save_pretrained(folder)
    tokenizer.save(f"{folder}/tokenizer.json")
    generation = {
        "is_multilingual": multilingual,
        "suppress_tokens": [1, 2],
        "begin_suppress_tokens": [220, END],
    }
    Path(folder, "generation_config.json").write_text(json.dumps(generation))
