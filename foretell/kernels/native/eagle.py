"""Packing an EAGLE drafter for `eagle.c`, and calling it."""

import ctypes
import struct
from collections.abc import Sequence
from itertools import chain

from torch import Tensor

from foretell.kernels.native.conformer import check_contiguous, require
from foretell.kernels.native.decoder import check_cache
from foretell.kernels.native.huge_pages import move_to_huge_pages
from foretell.kernels.native.linear import layer_address
from foretell.kernels.torch.eagle import EPS, EagleLayer, EagleTree, Guess

_GUESS = struct.Struct("iif")


class NativeEagleStep:
    def __init__(self, library: ctypes.CDLL, threads: int, layer: EagleLayer) -> None:
        self._kernel, self._threads, self._layer = library.eagle_step, threads, layer
        (taps, size), head_dim = layer.scale.shape, 2 * layer.freqs_cis.shape[1]
        self._width = width = getattr(layer.o_proj, "out_features", 0)
        heads = getattr(layer.o_proj, "in_features", 0) // head_dim
        mlp_size = getattr(layer.mlps[0][0], "out_features", 0)
        require(head_dim % 64 == 0 and width % 16 == size % 16 == 0, "the drafter's widths divisible by 16")
        self._cache_shape, self._vocabulary = (2, heads, head_dim), layer.vocabulary.int()
        self._freqs_cis = layer.freqs_cis.view(layer.scale.dtype)
        fields = [
            layer_address(layer.feature_proj, (taps + 1) * size, width),
            layer_address(layer.hidden_proj, width + size, width),
            layer_address(layer.qkv_proj, width, 3 * heads * head_dim),
            layer_address(layer.o_proj, heads * head_dim, width),
            *(layer_address(layer.head, width, len(self._vocabulary)), self._vocabulary.data_ptr()),
            *(check_contiguous(layer.scale, taps, size), check_contiguous(layer.shift, taps, size)),
            check_contiguous(self._freqs_cis, len(layer.freqs_cis), head_dim),
            *(taps, size, width, heads, head_dim, mlp_size, len(self._vocabulary), len(layer.mlps)),
        ]
        for up_proj, down_proj in layer.mlps:
            fields += layer_address(up_proj, width, mlp_size), layer_address(down_proj, mlp_size, width)
        self._struct = struct.pack(f"d{len(fields)}q", EPS, *fields)
        projections = layer.feature_proj, layer.hidden_proj, layer.qkv_proj, layer.o_proj
        move_to_huge_pages([*projections, *chain(*layer.mlps), layer.head])

    def __call__(
        self, tree: EagleTree, features: Tensor | None, embeddings: Tensor, floors: Sequence[float]
    ) -> list[Guess]:
        (cache, prefix_len, parents, positions, hidden), (taps, size) = tree, self._layer.scale.shape
        nodes, rows, outputs = len(parents), embeddings.shape[0], len(floors)
        capacity, new = check_cache(cache, *self._cache_shape), range(nodes - rows, nodes)
        if not (
            0 < outputs <= rows <= nodes <= min(hidden.shape[0], len(positions), capacity - prefix_len)
            and min(floors) > 0 <= min(prefix_len, *positions) <= max(positions) < self._freqs_cis.shape[0]
            and all(-(features is not None) <= parents[node] < node for node in new)
        ):
            raise ValueError(f"{rows} new nodes do not fit the tree {parents} at the positions {positions}")
        most = sum(int(1.01 / floor) for floor in floors)
        guesses, count = ctypes.create_string_buffer(most * _GUESS.size), ctypes.c_long(most)
        self._kernel(
            self._struct,
            None if features is None else check_contiguous(features.flatten(1), rows, taps * size),
            *(check_contiguous(embeddings, rows, size), rows, cache.data_ptr(), capacity, prefix_len, nodes),
            *(struct.pack(f"{nodes}i", *parents), struct.pack(f"{rows}i", *positions[new.start : nodes])),
            *(struct.pack(f"{outputs}f", *floors), outputs),
            *(check_contiguous(hidden, hidden.shape[0], self._width), guesses, ctypes.byref(count)),
            self._threads,
        )
        return list(_GUESS.iter_unpack(guesses.raw[: count.value * _GUESS.size]))
