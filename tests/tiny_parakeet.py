"""A Parakeet checkpoint with random weights, written without any download."""

import string

import tokenizers
import torch
import transformers

MERGES = [("▁", "t"), ("▁t", "h"), ("▁th", "e"), ("▁", "a"), ("a", "t"), ("▁", "c")]
PIECES = ["<unk>", *"▁.,'-?Cжλ", *string.ascii_lowercase, *map("".join, MERGES)]
BLANK = len(PIECES)


def write_tiny_parakeet(folder, head="TDT"):
    """Returns the model as transformers runs it. The two heads differ as the real checkpoints do."""
    is_ctc = head == "CTC"
    encoder = {
        **{"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 192},
        **{"subsampling_conv_channels": 32, "num_mel_bins": 80 if is_ctc else 128},
        **dict.fromkeys(("attention_bias", "convolution_bias", "scale_input"), is_ctc),
    }
    settings = {"pad_token_id": BLANK} if is_ctc else {"blank_token_id": BLANK, "decoder_hidden_size": 64}
    config = getattr(transformers, f"Parakeet{head}Config")(
        encoder_config=encoder, vocab_size=BLANK + 1, **settings
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = getattr(transformers, f"ParakeetFor{head}")(config).eval()
        for name, tensor in model.state_dict().items():
            if tensor.ndim > 1:  # sized so that the audio, and not the biases, decides the output
                tensor.normal_(std=(0.5 if "encoder.layers" in name else 2) / tensor[0].numel() ** 0.5)
            elif tensor.ndim:
                tensor += torch.randn_like(tensor) * 0.1
            if name.endswith("head.bias"):
                tensor[BLANK] += 3
    model.save_pretrained(folder)
    transformers.ParakeetFeatureExtractor(feature_size=encoder["num_mel_bins"]).save_pretrained(folder)
    vocab = {piece: token for token, piece in enumerate(PIECES)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, MERGES, unk_token="<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    tokenizer.save(str(folder / "tokenizer.json"))
    return model
