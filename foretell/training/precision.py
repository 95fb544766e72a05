"""The type in which training multiplies matrices."""

import torch


def matmul_type(device: torch.device) -> torch.dtype:
    """bf16 where the hardware has it. Emulated, it is many times slower than fp32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32
