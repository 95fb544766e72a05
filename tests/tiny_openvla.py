"""A tiny random OpenVLA with the real tensor names and head sizes, built of timm and transformers."""

import json
import string

import torch
from safetensors.torch import save_file
from timm.models.vision_transformer import VisionTransformer
from tokenizers import Tokenizer, models, normalizers, processors
from torch import nn
from torchvision.transforms import InterpolationMode, functional
from transformers import LlamaConfig, LlamaForCausalLM

SIZE, END = 56, 400
"""Pixels along an edge, and the token after the last action bin."""
NORMS = [
    {"mean": [0.484375, 0.455078125, 0.40625], "std": [0.228515625, 0.2236328125, 0.224609375]},
    {"mean": [0.5] * 3, "std": [0.5] * 3},
]
TEXT = {
    "vocab_size": END + 64,
    "hidden_size": 128,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
ARM = {"q01": [-1, -2, -3, -4, -5, -6, 0], "q99": [2, 3, 4, 5, 6, 7, 1], "mask": [True] * 6 + [False]}
CONFIG = {
    "model_type": "openvla",
    "timm_model_ids": ["vit_large_patch14_reg4_dinov2.lvd142m", "vit_so400m_patch14_siglip_224"],
    "timm_override_act_layers": [None, None],
    "image_sizes": [SIZE, SIZE],
    "image_resize_strategy": "resize-naive",
    "n_action_bins": 256,
    "pad_to_multiple_of": 64,
    "text_config": TEXT,
    "norm_stats": {"arm": {"action": ARM}, "unit": {"action": {"q01": [-1] * 7, "q99": [1] * 7}}},
}
LETTERS = ["<unk>", "<s>", "</s>", "\u2581", "\n", *string.ascii_letters, *string.punctuation]


def write_json(path, content):
    path.write_text(json.dumps(content))


class TinyOpenVLA(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        shared = {"img_size": SIZE, "patch_size": 14, "depth": 3, "num_heads": 2, "num_classes": 0}
        dino = VisionTransformer(embed_dim=128, init_values=1, reg_tokens=4, no_embed_class=True, **shared)
        siglip = VisionTransformer(
            embed_dim=144, mlp_ratio=3.7362, class_token=False, global_pool="map", **shared
        )
        self.vision_backbone = nn.ModuleDict({"featurizer": dino, "fused_featurizer": siglip})
        self.projector = nn.ModuleDict(
            {"fc1": nn.Linear(272, 200), "fc2": nn.Linear(200, 128), "fc3": nn.Linear(128, 128)}
        )
        self.language_model = LlamaForCausalLM(LlamaConfig(**TEXT))
        self.requires_grad_(False).eval()
        for name, tensor in self.named_parameters():  # so that no gain is 1 and no bias is 0
            if "norm" in name or "gamma" in name:
                tensor.add_(0.2 * torch.randn_like(tensor))
            elif "embed_tokens" in name or "q_proj" in name:  # large, so that every input has a say
                tensor.normal_(0, 0.35)
            else:
                tensor.normal_(0, tensor[0].numel() ** -0.5 if tensor.ndim > 1 else 0.1)

    def tensors(self):
        return {name.replace(".gamma", ".scale_factor"): tensor for name, tensor in self.state_dict().items()}

    def save(self, folder):
        save_file(self.tensors(), folder / "model.safetensors")
        write_json(folder / "config.json", CONFIG)
        write_json(folder / "preprocessor_config.json", {"tvf_normalize_params": NORMS})
        tokenizer = Tokenizer(models.BPE({text: n for n, text in enumerate(LETTERS)}, [], unk_token="<unk>"))
        tokenizer.normalizer = normalizers.Sequence(
            [normalizers.Prepend("\u2581"), normalizers.Replace(" ", "\u2581")]
        )
        tokenizer.add_special_tokens(LETTERS[:3])
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
        tokenizer.save(str(folder / "tokenizer.json"))
        return folder

    def visual(self, picture, strategy="resize-naive"):
        if strategy == "letterbox":
            margins = [(max(picture.size) - edge) // 2 for edge in picture.size]
            picture = functional.pad(picture, margins, (127, 127, 127))
        size = [SIZE, SIZE] if strategy == "resize-naive" else SIZE
        picture = functional.center_crop(functional.resize(picture, size, InterpolationMode.BICUBIC), SIZE)
        pixels = functional.to_tensor(picture)[None]
        features = [
            tower.get_intermediate_layers(functional.normalize(pixels, **norm), n=[1])[0][0]
            for tower, norm in zip(self.vision_backbone.values(), NORMS, strict=True)
        ]
        first, second, third = self.projector.values()
        return third(nn.functional.gelu(second(nn.functional.gelu(first(torch.cat(features, 1))))))

    def embed(self, tokens):
        return self.language_model.model.embed_tokens(torch.tensor(tokens))

    def text(self, instruction):
        prompt = f" In: What action should the robot take to {instruction.lower()}?\nOut: "
        return self.embed([LETTERS.index(letter) for letter in prompt.replace(" ", "\u2581")])

    def greedy(self, picture, instruction, count):
        """Token ids, chosen among the action rows."""
        rows, tokens = torch.cat([self.embed([1]), self.visual(picture), self.text(instruction)]), []
        for _ in range(count):
            logits = self.language_model(inputs_embeds=rows[None]).logits[0, -1]
            tokens.append(END - 256 + int(logits[END - 256 : END].argmax()))
            rows = torch.cat([rows, self.embed(tokens[-1:])])
        return tokens
