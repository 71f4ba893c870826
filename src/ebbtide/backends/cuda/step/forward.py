"""Executes a model's ops on torch tensors, for one step.

A tensor is a plain contiguous [rows, width] one in the model's type, as a collective takes it.
Nothing here reads a value on the host or depends on one, and each launch follows from the inputs'
sizes alone, which is what lets a graph stand for the pass.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from ebbtide.backends.cuda.kernels.attention import PIECE_FIELDS, Pieces, attend
from ebbtide.backends.cuda.kernels.experts import mix_experts
from ebbtide.backends.cuda.kernels.paging import HeadNorms, LayerCache, RopeAngles, write_cache
from ebbtide.backends.cuda.kernels.rowwise import apply_activation, normalize
from ebbtide.backends.cuda.step.inputs import Inputs
from ebbtide.backends.cuda.step.spans import SpanRecorder
from ebbtide.backends.cuda.step.tiles import Tiling
from ebbtide.backends.cuda.weights import Matrix, Weights
from ebbtide.backends.interface import TpGroup
from ebbtide.ops.attention import Attention
from ebbtide.ops.experts import MoE
from ebbtide.ops.trace import (
    AddPositions,
    AllReduce,
    Embed,
    MatMul,
    Op,
    OutputRows,
    PostNorm,
    PreNorm,
)
from ebbtide.ops.weights import Rope
from ebbtide.types.errors import ModelLoadError


class Launch(NamedTuple):
    op: Op
    execute: Callable[..., torch.Tensor]  # takes a `Forward`, the op, and its inputs' tensors
    frees: Sequence[Op]  # the inputs that no later op reads


def launch_order(ops: Sequence[Op]) -> list[Launch]:
    """All but the head, which the runner multiplies a slice at a time and outside any graph."""
    last_readers = {each: op for op in ops for each in op.inputs}
    launches = []
    for op in ops[:-1]:
        if type(op) not in _EXECUTORS:
            raise ModelLoadError(
                f"the CUDA backend cannot run the model's {op.name} op. Use --device cpu."
            )
        frees = [each for each in dict.fromkeys(op.inputs) if last_readers[each] is op]
        launches.append(Launch(op, _EXECUTORS[type(op)], frees))
    return launches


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
        tp_group: TpGroup | None = None,
    ) -> None:
        self._weights = weights
        self._caches = caches
        self._inputs = inputs
        self._tp_group = tp_group
        self._angles: dict[Rope, RopeAngles] = {}
        kinds = (
            (inputs.long_pieces, tiling.long_rows, 0),
            (inputs.short_pieces, tiling.short_rows, tiling.max_cut),
        )
        self._pieces = [
            Pieces(records.view(-1, PIECE_FIELDS), rows_per_tile, max_cut)
            for records, rows_per_tile, max_cut in kinds
            if records.numel()
        ]

    def run(self, launches: Sequence[Launch], recorder: SpanRecorder | None) -> torch.Tensor:
        """Returns the last op's result."""
        results: dict[Op, torch.Tensor] = {}
        for op, execute, frees in launches:
            results[op] = execute(self, op, *[results[each] for each in op.inputs])
            for each in frees:
                del results[each]
            if recorder:
                is_gated = isinstance(op, MatMul) and op.weight.gated
                recorder.mark("gated linear" if is_gated else op.name)
        return results[launches[-1].op]

    def embed(self, op: Embed) -> torch.Tensor:
        rows, tokens = self._weights.matrices[op.table].rows, self._inputs.tokens
        if op.table.vocab_shard is None:
            x = rows.index_select(0, tokens)
        else:
            own = op.table.vocab_shard.tokens
            nearest = tokens.clamp(own.start, own.stop - 1)
            x = rows.index_select(0, nearest - own.start)
            x.masked_fill_((nearest != tokens).unsqueeze(1), 0)
        return x if op.scale == 1 else x.mul_(op.scale)

    def add_positions(self, op: AddPositions, x: torch.Tensor) -> torch.Tensor:
        return x.add_(self._weights.matrices[op.table].rows.index_select(0, self._inputs.positions))

    def norm(
        self, op: PreNorm | PostNorm, x: torch.Tensor, residual: torch.Tensor | None = None
    ) -> torch.Tensor:
        return normalize(x, *self._weights.norms[op.norm], op.norm.epsilon, residual)

    def matmul(
        self, op: MatMul, x: torch.Tensor, residual: torch.Tensor | None = None
    ) -> torch.Tensor:
        matrix = self._weights.matrices[op.weight]
        if residual is not None:
            residual.addmm_(x, matrix.transposed)  # the sum is part of cuBLAS's epilogue
            return residual if matrix.bias is None else residual.add_(matrix.bias)
        product = multiply(x, matrix)
        if op.weight.activation is None:
            return product
        return apply_activation(product, op.weight.activation, gated=op.weight.gated)

    def moe(self, op: MoE, x: torch.Tensor, residual: torch.Tensor | None = None) -> torch.Tensor:
        weights, activation = self._weights.experts[op], op.experts[0][0].activation
        assert activation is not None
        return mix_experts(x, weights, op.top_k, op.renormalize, activation, residual)

    def attention(self, op: Attention, qkv: torch.Tensor) -> torch.Tensor:
        cache, inputs = self._caches[op.group][op.layer], self._inputs
        angles = None if op.rope is None else self._angles_of(op.rope)
        norms = None
        if op.qk_norms is not None:
            query_gain, key_gain = (self._weights.norms[norm][0] for norm in op.qk_norms)
            norms = HeadNorms(query_gain, key_gain, op.qk_norms[0].epsilon)
        queries = write_cache(qkv, cache, inputs.slots, inputs.positions, angles, norms)
        # Padding rows stay as they are found. No op mixes rows, so that harms no other.
        attended = torch.empty_like(queries)
        for pieces in self._pieces:
            attend(queries, cache, pieces, attended, op.scale, op.softcap)
        return self.output_rows(op, attended) if op.outputs_only else attended

    def output_rows(self, op: Op, x: torch.Tensor) -> torch.Tensor:
        rows = self._inputs.output_rows
        return x.index_select(0, rows) if rows.numel() else x

    def all_reduce(
        self, op: AllReduce, x: torch.Tensor, residual: torch.Tensor | None = None
    ) -> torch.Tensor:
        assert self._tp_group is not None
        self._tp_group.sum_tensor(x)
        return x if residual is None else residual.add_(x)

    def _angles_of(self, rope: Rope) -> RopeAngles:
        if rope not in self._angles:
            angles = self._inputs.positions.unsqueeze(1) * self._weights.frequencies[rope]
            self._angles[rope] = RopeAngles(angles.cos(), angles.sin(), float(rope.scale))
        return self._angles[rope]


_EXECUTORS: dict[type[Op], Callable[..., torch.Tensor]] = {
    Embed: Forward.embed,
    AddPositions: Forward.add_positions,
    PreNorm: Forward.norm,
    PostNorm: Forward.norm,
    MatMul: Forward.matmul,
    MoE: Forward.moe,
    Attention: Forward.attention,
    OutputRows: Forward.output_rows,
    AllReduce: Forward.all_reduce,
}
