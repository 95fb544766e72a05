"""The back end that calls the C kernels. C checks nothing, so every shape and bound is checked here."""

import ctypes
from collections.abc import Callable, Sequence
from ctypes import c_int32, c_long, c_uint32, c_void_p

import torch
from torch import Tensor

from foretell.kernels import rng
from foretell.kernels.backend import Backend
from foretell.kernels.batch import Accepted, Paths, TreeBatch
from foretell.kernels.native.conformer import NativeConformerBlock, NativeSubsampling, require
from foretell.kernels.native.decoder import NativeDecoder, check_cache
from foretell.kernels.native.eagle import NativeEagleStep
from foretell.kernels.native.linear import NativeLinear, check_rows, layer_address, pack_linear
from foretell.kernels.native.transducer import NativeTransducerStep
from foretell.kernels.torch.conformer import ConformerBlock, PackedLayer, Subsampling
from foretell.kernels.torch.decoder import Decoder, DecoderLayer
from foretell.kernels.torch.eagle import EagleLayer, EagleStep
from foretell.kernels.torch.linear import Activation, Linear, LinearWeights, Norm, Rounding
from foretell.kernels.torch.recurrent_draft import CodebookHeads, RecurrentDrafter
from foretell.kernels.torch.rejection_sampling import DraftProbs, GroupTable, check_arguments
from foretell.kernels.torch.sampling import Sampling
from foretell.kernels.torch.transducer import TransducerNetworks, TransducerStep


class NativeBackend(Backend):
    def __init__(self, library: ctypes.CDLL, threads: int) -> None:
        super().__init__(torch.device("cpu"), "int8", threads)
        instructions = "AVX-512" if library.lanes() == 16 else "AVX2"
        self.name = f"native ({instructions}{' VNNI' if library.has_vnni() else ''})"
        self.cache_dtype = torch.float16  # decoding is bound by memory traffic
        self._library = library

    def claim_threads(self) -> None:
        # The C kernels have their own threads, and torch's would spin beside them.
        torch.set_num_threads(1)

    def linear(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        norm: Norm | None = None,
        activation: Activation | None = None,
        rounding: Rounding | None = None,
    ) -> Linear:
        return self.packed_linear(self.pack_linear(LinearWeights(weight, bias, norm, activation, rounding)))

    def pack_linear(self, weights: LinearWeights) -> Tensor:
        """A layer as bytes, which any back end of the same `name` can run."""
        return pack_linear(self._library, weights)

    def packed_linear(self, packed: Tensor) -> Linear:
        return NativeLinear(self._library, self.threads, packed)

    def subsampling(self, model: Subsampling) -> Callable[[Tensor], Tensor]:
        return NativeSubsampling(self._library, self.threads, model)

    def transducer_step(self, networks: TransducerNetworks) -> TransducerStep:
        return NativeTransducerStep(self._library, self.threads, networks)

    def conformer_block(self, block: ConformerBlock) -> PackedLayer:
        return NativeConformerBlock(self._library, self.threads, block)

    def decoder(self, layers: Sequence[DecoderLayer]) -> Decoder:
        return NativeDecoder(self._library, self.threads, layers)

    def eagle_step(self, layer: EagleLayer) -> EagleStep:
        return NativeEagleStep(self._library, self.threads, layer)

    def tree_attention(self, q: Tensor, k: Tensor, v: Tensor, kv_cache: Tensor, batch: TreeBatch) -> Tensor:
        stride, shape = _node_stride(k), (batch.num_nodes, kv_cache.shape[1], kv_cache.shape[3])
        if k.shape != shape or v.shape != shape or _node_stride(v) != stride:
            raise ValueError(f"keys and values must both be {shape}, with the same strides")
        return self._attention(q, (k.data_ptr(), v.data_ptr(), stride), kv_cache, batch, None)

    def cross_attention(
        self, q: Tensor, kv_cache: Tensor, batch: TreeBatch, key_bias: Tensor | None = None
    ) -> Tensor:
        return self._attention(q, None, kv_cache, batch, _bias_address(key_bias, kv_cache.shape[2]))

    def _attention(
        self, q: Tensor, kv: tuple[int, int, int] | None, kv_cache: Tensor, batch: TreeBatch, bias: int | None
    ) -> Tensor:
        """`kv` has the addresses of the nodes' keys and values and their stride. Cross-attention has none."""
        (num_nodes, heads, head_dim), kv_heads = q.shape, kv_cache.shape[1]
        capacity = check_cache(kv_cache, 2, kv_heads, head_dim)
        kv_end = batch.tree_end if kv else batch.prefix_end
        if num_nodes != batch.num_nodes or heads % kv_heads or kv_end > capacity:
            raise ValueError(f"queries of {q.shape} and a cache of {kv_cache.shape} do not fit this batch")
        out = torch.empty(num_nodes, heads * head_dim, dtype=torch.float32)
        self._library.tree_attention(
            *(q.data_ptr(), _node_stride(q), *(kv or (None, None, 0))),
            *(kv_cache.data_ptr(), capacity, heads, kv_heads, head_dim),
            *(batch.span_table.data_ptr(), len(batch.spans), batch.parents.data_ptr(), bias),
            *(out.data_ptr(), self.threads),
        )
        return out

    def dense_attention(self, q: Tensor, k: Tensor, v: Tensor, key_bias: Tensor | None = None) -> Tensor:
        (rows, heads, head_dim), length, stride = q.shape, len(k), _node_stride(k)
        if not length or k.shape[1:] != q.shape[1:] or v.shape != k.shape or _node_stride(v) != stride:
            raise ValueError("keys and values must have the same shape and strides, and the queries' heads")
        out = torch.empty(rows, heads * head_dim, dtype=torch.float32)
        self._library.dense_attention(
            *(
                q.data_ptr(),
                _node_stride(q),
                rows,
                k.data_ptr(),
                v.data_ptr(),
                stride,
                length,
                heads,
                head_dim,
            ),
            *(_bias_address(key_bias, length), out.data_ptr(), self.threads),
        )
        return out

    def pick_tokens(
        self, logits: Tensor, batch: TreeBatch, samplings: Sequence[Sampling]
    ) -> tuple[Tensor, Tensor]:
        if not any(sampling.temperature for sampling in samplings):
            return self._argmax(logits)
        if all(map(_is_top_k, samplings)):
            return self._sample_top_k(logits, batch, samplings)[1:]
        return Backend.pick_tokens(logits, batch, samplings)

    def draw(self, logits: Tensor, sampling: Sampling, key: int) -> tuple[int, Tensor]:
        if not _is_top_k(sampling):
            return Backend.draw(logits, sampling, key)
        _check_logits(logits)
        token, probs = c_int32(), torch.empty(logits.shape[1], dtype=torch.float32)
        params = _sampling_params(sampling, len(probs))
        self._library.sample_draft(logits.data_ptr(), params, key, ctypes.byref(token), probs.data_ptr())
        return token.value, probs

    def accept_rejection(
        self,
        logits: Tensor,
        tokens: Tensor,
        batch: TreeBatch,
        samplings: Sequence[Sampling],
        draft_probs: DraftProbs,
        table: GroupTable | None = None,
    ) -> Accepted:
        """C takes chains in which every token was sampled under a top-k. Anything else is left to torch."""
        parents = (n for s in batch.spans for n in range(s.node_start, s.node_start + s.num_nodes - 1))
        all_sampled = all(node in draft_probs and draft_probs[node].is_contiguous() for node in parents)
        if batch.has_branches or not all_sampled or not all(map(_is_top_k, samplings)):
            return Backend.accept_rejection(logits, tokens, batch, samplings, draft_probs, table)
        check_arguments(logits, batch, samplings, draft_probs, table)
        lengths, *picked = self._sample_top_k(logits, batch, samplings, tokens.tolist(), draft_probs, table)
        return Accepted(Paths.pack([range(length) for length in lengths], batch), *picked)

    def _argmax(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        _check_logits(logits)
        (rows, vocab_size), stride = logits.shape, logits.stride(0)
        tokens, logprobs = torch.empty(rows, dtype=torch.int32), torch.empty(rows, dtype=torch.float32)
        self._library.argmax(
            logits.data_ptr(), stride, rows, vocab_size, tokens.data_ptr(), logprobs.data_ptr(), self.threads
        )
        return tokens, logprobs

    def _sample_top_k(
        self,
        logits: Tensor,
        batch: TreeBatch,
        samplings: Sequence[Sampling],
        draft_tokens: Sequence[int] = (),
        draft_probs: DraftProbs | None = None,
        table: GroupTable | None = None,
    ) -> tuple[list[int], Tensor, Tensor]:
        """The length of each request's accepted chain, and each node's next token and its log-probability."""
        tokens, logprobs = self._argmax(logits)  # C overwrites both, and reuses the softmax's denominator
        (rows, vocab_size), stride = logits.shape, logits.stride(0)
        if rows != batch.num_nodes or (draft_probs is not None and len(draft_tokens) != rows):
            raise ValueError(f"the batch has {batch.num_nodes} nodes, and each needs one row")
        groups = table and (c_void_p * 5)(*(tensor.data_ptr() for tensor in table.tensors))
        length, lengths = c_int32(), []
        for (first, num_nodes, _, prefix_len), sampling in zip(batch.spans, samplings, strict=True):
            nodes, probs = range(first, first + num_nodes), None
            keys = [rng.position_key(sampling.seed, prefix_len + batch.depths[node]) for node in nodes]
            if draft_probs is not None:
                probs = (c_void_p * num_nodes)(*(draft_probs[node].data_ptr() for node in nodes[:-1]))
            self._library.sample_top_k(
                *(logits.data_ptr() + 4 * first * stride, stride, num_nodes),
                *(_sampling_params(sampling, vocab_size), (c_uint32 * num_nodes)(*keys)),
                *((c_int32 * num_nodes)(*draft_tokens[first : nodes.stop]), probs, groups),
                *(tokens.data_ptr() + 4 * first, logprobs.data_ptr() + 4 * first, ctypes.byref(length)),
            )
            lengths.append(length.value)
        return lengths, tokens, logprobs

    def slot_logits(self, codebooks: CodebookHeads, hidden: Tensor, slots: Sequence[int]) -> Tensor:
        heads, rows = _pack_heads(codebooks, hidden), len(slots)
        if len(hidden) != rows:
            raise ValueError(f"{len(hidden)} rows need as many slots, not {rows}")
        logits = torch.empty(rows, codebooks.vocab_size, dtype=torch.float32)
        self._library.slot_logits(
            heads, hidden.data_ptr(), hidden.stride(0), rows, _longs(*slots), logits.data_ptr(), self.threads
        )
        return logits

    def draw_chain(
        self,
        drafter: RecurrentDrafter,
        hidden: Tensor,
        token: int,
        slot: int,
        sampling: Sampling,
        keys: Sequence[int],
    ) -> tuple[list[int], Tensor]:
        if not _is_top_k(sampling):
            return Backend.draw_chain(drafter, hidden, token, slot, sampling, keys)
        codebooks, vocab_size = drafter.codebooks, drafter.codebooks.vocab_size
        if not (0 <= token < vocab_size and 0 <= slot < len(codebooks.heads) and len(hidden) == 1):
            raise ValueError("a chain starts from one hidden state, a token and a slot")
        chain, probs = _longs(*keys), torch.empty(len(keys), vocab_size, dtype=torch.float32)
        self._library.draw_chain(
            *(_pack_drafter(drafter, hidden.shape[1]), _pack_heads(codebooks, hidden)),
            *(hidden.data_ptr(), token, slot, _sampling_params(sampling, vocab_size)),
            *(len(keys), chain, probs.data_ptr(), self.threads),
        )
        return [token for token in chain if token >= 0], probs


class _SamplingParams(ctypes.Structure):
    _fields_ = (("temperature", ctypes.c_double), ("top_k", c_long), ("vocab_size", c_long))


def _sampling_params(sampling: Sampling, vocab_size: int) -> object:
    return ctypes.byref(_SamplingParams(sampling.temperature, min(sampling.top_k, vocab_size), vocab_size))


def _is_top_k(sampling: Sampling) -> bool:
    """Whether C samples this request. Without a top-k, torch's vectorised noise is faster."""
    return sampling.temperature > 0 and sampling.top_k > 0 and sampling.top_p == 1


def _longs(*values: int) -> "ctypes.Array[c_long]":
    """A C array, or a structure whose every field is a pointer or a long."""
    return (c_long * len(values))(*values)


def _pack_heads(codebooks: CodebookHeads, hidden: Tensor) -> object:
    """The `CodebookHeads` of recurrent_draft.c, for inputs like `hidden`."""
    check_rows(hidden, hidden_size := hidden.shape[1])
    fields = [len(codebooks.heads), codebooks.vocab_size, hidden_size]
    for head, tokens in zip(codebooks.heads, codebooks.token_ranges, strict=True):
        if not 0 <= tokens.start < tokens.stop <= codebooks.vocab_size:
            raise ValueError("a slot's tokens must be within the vocabulary")
        fields += layer_address(head, hidden_size, len(tokens)), tokens.start, len(tokens)
    return _longs(*fields)


def _pack_drafter(drafter: RecurrentDrafter, hidden_size: int) -> object:
    """The `RecurrentDrafter` of recurrent_draft.c."""
    embeddings, shape = drafter.embeddings, (drafter.codebooks.vocab_size, hidden_size)
    if embeddings.shape != shape or embeddings.dtype is not torch.float32 or not embeddings.is_contiguous():
        raise ValueError(f"the embeddings must be contiguous fp32 of {shape}")
    mlp_size = getattr(drafter.up_proj, "out_features", 0)
    state_proj = layer_address(drafter.state_proj, hidden_size, hidden_size)
    up_proj = layer_address(drafter.up_proj, hidden_size, mlp_size)
    down_proj = layer_address(drafter.down_proj, mlp_size, hidden_size)
    return _longs(state_proj, up_proj, down_proj, embeddings.data_ptr(), mlp_size, drafter.stop_token)


def _check_logits(logits: Tensor) -> None:
    if logits.dtype is not torch.float32 or logits.stride(1) != 1 or not logits.numel():
        raise ValueError("logits must be fp32 rows of adjacent values")


def _node_stride(x: Tensor) -> int:
    (_, heads, head_dim), (node_stride, head_stride, dim_stride) = x.shape, x.stride()
    require(head_dim % 2 == 0, f"an even head size, not {head_dim}")
    if x.dtype is not torch.float32 or dim_stride != 1 or (heads > 1 and head_stride != head_dim):
        raise ValueError("expected fp32 [nodes, heads, head_dim] with each node's heads contiguous")
    return node_stride


def _bias_address(key_bias: Tensor | None, length: int) -> int | None:
    if key_bias is None:
        return None
    if key_bias.shape != (length,) or key_bias.dtype is not torch.float32 or not key_bias.is_contiguous():
        raise ValueError(f"the key bias must be contiguous fp32 of [{length}]")
    return key_bias.data_ptr()
