"""The kernels that a model calls, for one device and precision."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from foretell.api.options import Precision
from foretell.kernels.batch import Accepted, TreeBatch
from foretell.kernels.torch import (
    attention,
    kv_compaction,
    recurrent_draft,
    rejection_sampling,
    sampling,
    verify_tree,
)
from foretell.kernels.torch.conformer import ConformerBlock, PackedLayer, PaddedConformerBlock, Subsampling
from foretell.kernels.torch.decoder import Decoder, DecoderLayer, DecoderStack
from foretell.kernels.torch.eagle import EagleLayer, EagleStep
from foretell.kernels.torch.linear import (
    Activation,
    Linear,
    Norm,
    Rounding,
    UnfusedLinear,
    int8_engine,
    int8_matmul,
)
from foretell.kernels.torch.transducer import TransducerNetworks, TransducerStep

_DTYPES = {"int8": torch.float32, "fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class Backend:
    """The torch back end. The Triton and C back ends are subclasses that override the kernels they have."""

    tree_attention = staticmethod(attention.tree_attention)
    cross_attention = staticmethod(attention.cross_attention)
    dense_attention = staticmethod(attention.dense_attention)
    pick_tokens = staticmethod(sampling.pick_tokens)
    draw = staticmethod(sampling.draw)
    accept_exact = staticmethod(verify_tree.accept_exact)
    accept_tolerance = staticmethod(verify_tree.accept_tolerance)
    accept_rejection = staticmethod(rejection_sampling.accept_rejection)
    compact = staticmethod(kv_compaction.compact)
    slot_logits = staticmethod(recurrent_draft.slot_logits)
    draw_chain = staticmethod(recurrent_draft.draw_chain)

    def __init__(self, device: torch.device, precision: Precision, threads: int) -> None:
        self.name = f"torch ({int8_engine()})" if precision == "int8" else "torch"
        self.device = device
        self.precision = precision
        self.threads = threads
        self.dtype = _DTYPES[precision]
        """The type of activations."""
        self.cache_dtype = self.dtype
        self.pads_batches = device.type == "cuda"
        """Whether encoders pad a batch. On a GPU, launches for each input would cost more than padding."""
        self.uses_graphs = False
        """Whether decoders capture CUDA graphs. Only the Triton attention can be captured."""

    def compile_kernels(
        self, heads: int, kv_heads: int, head_dim: int, cross_attention: bool = False
    ) -> None:
        """Compile now all that a decoder of this shape will launch. Only Triton has anything to compile."""

    def claim_threads(self) -> None:
        """Set torch's thread count. Call it on the thread that will run the model."""
        torch.set_num_threads(self.threads)

    def place(self, tensor: Tensor) -> Tensor:
        """Move a tensor to this device, and convert it to the type of activations."""
        return tensor.to(self.device, self.dtype)

    def linear(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        norm: Norm | None = None,
        activation: Activation | None = None,
        rounding: Rounding | None = None,
    ) -> Linear:
        """Build a layer from a CPU weight of [out_features, in_features], of any float type."""
        if self.precision == "int8":
            matmul = int8_matmul(weight, bias)
        else:
            bias = None if bias is None else self.place(bias)
            matmul = partial(functional.linear, weight=self.place(weight), bias=bias)
        return UnfusedLinear(matmul, norm and norm.to(self.device, self.dtype), activation)

    def subsampling(self, model: Subsampling) -> Callable[[Tensor], Tensor]:
        """The fastest form of a model whose layers came from `linear`."""
        return model

    def transducer_step(self, networks: TransducerNetworks) -> TransducerStep:
        """The fastest form of networks whose layers came from `linear`."""
        return networks

    def conformer_block(self, block: ConformerBlock) -> PackedLayer:
        """The fastest form of a block whose layers came from `linear`."""
        return PaddedConformerBlock(**vars(block)) if self.pads_batches else block

    def encoder_attention(
        self, lengths: Sequence[int], key_biases: Sequence[Tensor | None]
    ) -> attention.EncoderAttention:
        """The attention of one batch, for all its layers.

        `lengths` counts each input's queries. An input that has more keys than that needs a key bias.
        """
        if self.pads_batches and len(lengths) > 1:
            return attention.padded_attention(lengths, key_biases, self.device, self.dtype)
        return attention.separate_attention(self.dense_attention, lengths, key_biases)

    def decoder(self, layers: Sequence[DecoderLayer]) -> Decoder:
        """The fastest form of a stack whose layers came from `linear`."""
        return DecoderStack(layers, self.tree_attention)

    def eagle_step(self, layer: EagleLayer) -> EagleStep:
        """The fastest form of a drafter whose layers came from `linear`."""
        return layer

    def accept_groups(
        self,
        logits: Tensor,
        tokens: Tensor,
        batch: TreeBatch,
        samplings: Sequence[sampling.Sampling],
        draft_probs: rejection_sampling.DraftProbs,
        table: rejection_sampling.GroupTable,
    ) -> Accepted:
        """Group acceptance: rejection sampling over the groups of `table`. Every draft must be a chain."""
        return self.accept_rejection(logits, tokens, batch, samplings, draft_probs, table)
