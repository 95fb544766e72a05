import torch

from foretell.kernels.torch.decoder import apply_rope
from foretell.models.rope import (
    RotaryEmbedding,
    compute_freqs_cis,
    interleave,
    inverse_frequencies,
    rotate_halves,
)


def test_the_fused_rotation_is_the_checkpoint_s_with_its_columns_reordered():
    heads, kv_heads, head_dim, positions = 4, 2, 8, torch.tensor([0, 3, 3, 17])
    inv_freq = inverse_frequencies(head_dim, 100)
    qkv = torch.randn(
        heads + 2 * kv_heads, len(positions), head_dim, generator=torch.Generator().manual_seed(0)
    )
    rotated = rotate_halves(qkv[:-kv_heads], compute_freqs_cis(inv_freq, positions))

    def fused(x):
        return interleave(x.transpose(1, 2).flatten(0, 1), head_dim).T.contiguous()

    actual = fused(qkv)
    apply_rope(actual, RotaryEmbedding(inv_freq, 20, heads, kv_heads, qkv.device).freqs_cis(positions))
    torch.testing.assert_close(actual, fused(torch.cat([rotated, qkv[-kv_heads:]])))
    assert not torch.allclose(actual, fused(qkv))
