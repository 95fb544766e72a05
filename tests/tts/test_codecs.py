"""Streamed sound against sound that is decoded whole."""

import pytest
import torch

from foretell.kernels import select_backend
from foretell.models.checkpoint import Checkpoint
from foretell.tts.codecs import CodecState, Mimi, WindowedCodec
from tests.tiny_speech import CODEBOOKS, SIZE, write_tiny_codec, write_tiny_mimi


def streamed(codec, codes, sizes):
    state, pieces = CodecState(), codes.tensor_split(sizes)
    return torch.cat([codec.decode(piece, state, last=piece is pieces[-1]) for piece in pieces])


def random_codes(frames, codebooks):
    return torch.randint(SIZE, (frames, codebooks), generator=torch.Generator().manual_seed(0))


@torch.no_grad()
@pytest.mark.parametrize(
    "cuts", [[], [1, 2, 2, 9, 20], list(range(1, 20))], ids=["whole", "uneven", "frames"]
)
def test_mimi_in_pieces_gives_transformers_sound_past_the_attention_window(tmp_path, cuts):
    codes = random_codes(20, CODEBOOKS)
    expected = write_tiny_mimi(tmp_path).decode(codes.T[None]).audio_values[0, 0]
    mimi = Mimi(Checkpoint(str(tmp_path)), CODEBOOKS, select_backend("cpu", "fp32", 1))
    assert len(expected) == 20 * mimi.frame_samples
    torch.testing.assert_close(
        streamed(mimi, codes, cuts), expected, rtol=0, atol=1e-4 * expected.abs().max()
    )


@torch.no_grad()
@pytest.mark.parametrize("kind", ["xcodec2", "neucodec"])
def test_windows_are_within_a_fifth_of_the_whole_and_exact_for_a_local_codec(tmp_path, kind):
    """These codecs attend to, and take norms over, all that they are given, so no window can be exact."""
    write_tiny_codec(tmp_path, kind)
    codec, codes = (
        WindowedCodec(Checkpoint(str(tmp_path)), select_backend("cpu", "fp32", 1)),
        random_codes(160, 1),
    )
    whole = codec.decode_window(codes)
    errors = (streamed(codec, codes, [3, 30, 95, 160]) - whole).view(160, codec.frame_samples)
    assert errors.std() < 0.2 * whole.std()

    def local(codes):
        """Depends on four frames to each side."""
        mixed = torch.nn.functional.conv1d(codes.T.float(), torch.arange(9.0)[None, None], padding=4)
        return mixed[0].repeat_interleave(codec.frame_samples)

    codec.decode_window = local
    torch.testing.assert_close(streamed(codec, codes, [3, 30, 95, 160]), local(codes))
