"""`ops.Ops` on torch tensors, for one step.

A tensor is a plain contiguous [rows, width] one in the model's type, so whoever wraps these ops can
hand it to a collective. Nothing here reads a value on the host or depends on one, and each launch
follows from the inputs' sizes alone, which is what lets a graph stand for the pass.
"""

from collections.abc import Sequence

import torch

from ebbtide.backends.cuda.inputs import Inputs
from ebbtide.backends.cuda.kernels.attention import PIECE_FIELDS, Pieces, attend
from ebbtide.backends.cuda.kernels.experts import mix_experts
from ebbtide.backends.cuda.kernels.paging import HeadNorms, LayerCache, Turning, write_cache
from ebbtide.backends.cuda.kernels.rowwise import apply_activation, normalize
from ebbtide.backends.cuda.tiles import Tiling
from ebbtide.backends.cuda.weights import Matrix, Weights
from ebbtide.backends.interface import Peers
from ebbtide.ops import Attention, GatedLinear, Linear, Mixture, Norm, Rope


def multiply(x: torch.Tensor, matrix: Matrix, out: torch.Tensor | None = None) -> torch.Tensor:
    if matrix.bias is None:
        return torch.mm(x, matrix.transposed, out=out)
    return torch.addmm(matrix.bias, x, matrix.transposed, out=out)


class Forward:
    def __init__(
        self,
        weights: Weights,
        caches: Sequence[Sequence[LayerCache]],
        tiling: Tiling,
        inputs: Inputs[torch.Tensor],
        peers: Peers | None = None,
    ) -> None:
        self.hidden: torch.Tensor  # the head's input, once the pass has ended
        self._weights = weights
        self._caches = caches
        self._inputs = inputs
        self._peers = peers
        self._turnings: dict[Rope, Turning] = {}
        kinds = (
            (inputs.long_pieces, tiling.long_rows, 0),
            (inputs.short_pieces, tiling.short_rows, tiling.max_cut),
        )
        self._pieces = [
            Pieces(records.view(-1, PIECE_FIELDS), rows_per_tile, max_cut)
            for records, rows_per_tile, max_cut in kinds
            if records.numel()
        ]

    def embed(self, table: Linear, scale: float = 1.0) -> torch.Tensor:
        rows, tokens = self._weights.matrices[table].rows, self._inputs.tokens
        if table.share is None:
            x = rows.index_select(0, tokens)
        else:
            own = table.share.tokens
            nearest = tokens.clamp(own.start, own.stop - 1)
            x = rows.index_select(0, nearest - own.start)
            x.masked_fill_((nearest != tokens).unsqueeze(1), 0)
        return x if scale == 1 else x.mul_(scale)

    def add_positions(self, x: torch.Tensor, table: Linear) -> torch.Tensor:
        return x.add_(self._weights.matrices[table].rows.index_select(0, self._inputs.positions))

    def norm(self, x: torch.Tensor, norm: Norm) -> torch.Tensor:
        return normalize(x, *self._weights.norms[norm], norm.epsilon)

    def post_norm(
        self, x: torch.Tensor, norm: Norm, residual: torch.Tensor | None = None
    ) -> torch.Tensor:
        return normalize(x, *self._weights.norms[norm], norm.epsilon, residual)

    def linear(
        self, x: torch.Tensor, weight: Linear, residual: torch.Tensor | None = None
    ) -> torch.Tensor:
        matrix = self._weights.matrices[weight]
        if residual is not None:
            residual.addmm_(x, matrix.transposed)  # the sum is part of cuBLAS's epilogue
            return residual if matrix.bias is None else residual.add_(matrix.bias)
        product = multiply(x, matrix)
        if weight.activation is None:
            return product
        return apply_activation(product, weight.activation, gated=False)

    def gated_linear(self, x: torch.Tensor, weight: GatedLinear) -> torch.Tensor:
        product = multiply(x, self._weights.matrices[weight])
        return apply_activation(product, weight.activation, gated=True)

    def experts(
        self, x: torch.Tensor, mixture: Mixture, residual: torch.Tensor | None = None
    ) -> torch.Tensor:
        weights = self._weights.mixtures[mixture]
        activation = mixture.experts[0].gate_up.activation
        return mix_experts(x, weights, mixture.top_k, mixture.renormalize, activation, residual)

    def attention(
        self, qkv: torch.Tensor, layer: Attention, outputs_only: bool = False
    ) -> torch.Tensor:
        cache, inputs = self._caches[layer.group][layer.layer], self._inputs
        turning = None if layer.rope is None else self._turning(layer.rope)
        norms = None
        if layer.query_norm is not None and layer.key_norm is not None:
            gains = self._weights.norms[layer.query_norm][0], self._weights.norms[layer.key_norm][0]
            norms = HeadNorms(*gains, layer.query_norm.epsilon)
        queries = write_cache(qkv, cache, inputs.slots, inputs.positions, turning, norms)
        # Padding rows stay as they are found. No op mixes rows, so that harms no other.
        attended = torch.empty_like(queries)
        for pieces in self._pieces:
            attend(queries, cache, pieces, attended, layer.scale, layer.score_cap)
        return self.output_rows(attended) if outputs_only else attended

    def output_rows(self, x: torch.Tensor) -> torch.Tensor:
        rows = self._inputs.output_rows
        return x.index_select(0, rows) if rows.numel() else x

    def sum_over_ranks(self, x: torch.Tensor, residual: torch.Tensor | None = None) -> torch.Tensor:
        assert self._peers is not None
        self._peers.sum_tensor(x)
        return x if residual is None else residual.add_(x)

    def head(self, x: torch.Tensor, weight: Linear, cap: float | None = None) -> None:
        """The runner multiplies, a slice at a time and outside any graph."""
        self.hidden = x

    def _turning(self, rope: Rope) -> Turning:
        if rope not in self._turnings:
            angles = self._inputs.positions.unsqueeze(1) * self._weights.frequencies[rope]
            self._turnings[rope] = Turning(angles.cos(), angles.sin(), float(rope.scale))
        return self._turnings[rope]
