"""How each of an encoder's ops runs on one batch.

Rows have the model's type. From a `Pool` on they are float32, since they are few and are results.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial, singledispatch
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from ebbtide.backends.cuda.kernels.encoder.attention import attend_within, prepare_heads, tile_for
from ebbtide.backends.cuda.kernels.encoder.pooling import pool
from ebbtide.backends.cuda.kernels.paging import RopeAngles
from ebbtide.backends.cuda.kernels.rowwise import normalize
from ebbtide.backends.cuda.linear.products import look_up, multiply
from ebbtide.backends.cuda.step.passes import SharedByLayers
from ebbtide.backends.cuda.weights import Weights
from ebbtide.ops.elementwise import Clamp, JoinColumns, Multiply, Standardize
from ebbtide.ops.encoder import (
    GRID,
    PER_SEQUENCE,
    POSITIONS,
    TOKENS,
    Activate,
    AddTableRows,
    Encoder,
    EncoderAttention,
    EncoderBatch,
    MergeRows,
    Normalize,
    Pool,
    RelativeBias,
    RowInput,
)
from ebbtide.ops.trace import AddPositions, Embed, MatMul, Op, PostNorm, PreNorm, Scale
from ebbtide.ops.weights import Rope
from ebbtide.types.ranges import spread

_FUNCTIONS: Mapping[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "relu2": lambda x: functional.relu(x).square_(),
}


@dataclass
class Pass(SharedByLayers):
    encoder: Encoder
    weights: Weights
    dtype: torch.dtype
    device: torch.device
    batch: EncoderBatch
    inputs: Mapping[str, torch.Tensor]  # each is [rows, width]

    def send(self, values: NDArray[Any]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)


@singledispatch
def execute(op: Op, run: Pass, *inputs: torch.Tensor) -> torch.Tensor:
    raise NotImplementedError(op.name)


def can_execute(op: Op) -> bool:
    return type(op) in execute.registry


@execute.register
def _row_input(op: RowInput, run: Pass) -> torch.Tensor:
    return run.inputs[op.key].to(run.dtype, copy=True)


@execute.register
def _embed(op: Embed, run: Pass) -> torch.Tensor:
    return look_up(run.weights.matrices[op.table], run.inputs[TOKENS][:, 0].contiguous(), op.scale)


@execute.register
def _add_positions(op: AddPositions, run: Pass, x: torch.Tensor) -> torch.Tensor:
    return x.add_(look_up(run.weights.matrices[op.table], run.inputs[POSITIONS][:, 0]))


@execute.register
def _add_table_rows(op: AddTableRows, run: Pass, x: torch.Tensor) -> torch.Tensor:
    ids, total = run.inputs[op.ids], x.float()
    for index in range(ids.shape[1]):
        rows = look_up(run.weights.matrices[op.table], ids[:, index])
        if op.factors is None:
            total.add_(rows)
        else:
            total.addcmul_(rows, run.inputs[op.factors][:, index, None])
    return x.copy_(total)


@execute.register
def _norm(
    op: PreNorm | PostNorm, run: Pass, x: torch.Tensor, residual: torch.Tensor | None = None
) -> torch.Tensor:
    return normalize(x, *run.weights.norms[op.norm], op.norm.epsilon, residual)


@execute.register
def _matmul(
    op: MatMul, run: Pass, x: torch.Tensor, residual: torch.Tensor | None = None
) -> torch.Tensor:
    matrix = run.weights.matrices[op.weight]
    if run.encoder.rows_per_result[op] != PER_SEQUENCE:
        return multiply(x, matrix, residual=residual, scale=op.scale)
    out = x.new_empty((x.shape[0], op.width), dtype=torch.float32)
    multiply(x.to(run.dtype), matrix, out=out, scale=op.scale)
    return out if residual is None else residual.add_(out)


@execute.register
def _attention(op: EncoderAttention, run: Pass, qkv: torch.Tensor) -> torch.Tensor:
    if op.rope or op.qk_norms or op.value_norm_epsilon is not None:
        angles = run.once(op.rope, partial(_angles, op.rope, run)) if op.rope else None
        gains = None
        if op.qk_norms:
            gains = run.weights.norms[op.qk_norms[0]][0], run.weights.norms[op.qk_norms[1]][0]
        prepare_heads(qkv, op, angles, gains)
    bias = None
    if op.relative_bias is not None:
        bias = run.once(op.relative_bias.table, partial(_by_distance, op.relative_bias, run))
    num_queries = tile_for(op.head_size).queries
    return attend_within(qkv, op, run.once(num_queries, partial(_tiles, num_queries, run)), bias)


def _angles(rope: Rope, run: Pass) -> RopeAngles:
    if rope.axes:
        positions = run.inputs[GRID].index_select(1, run.send(np.array(rope.axes)))
    else:
        positions = run.inputs[POSITIONS][:, :1]
    return RopeAngles.at(positions, run.weights.frequencies[rope], rope.scale)


def _by_distance(bias: RelativeBias, run: Pass) -> torch.Tensor:
    table = run.weights.parameters[bias.table]
    return table.index_select(0, run.send(bias.buckets)).t().contiguous()


def _tiles(num_queries: int, run: Pass) -> torch.Tensor:
    """The last of a sequence first: in causal attention they take longest."""
    lengths = run.batch.lengths
    sequence, index = spread(-(-lengths // num_queries))
    fields = (lengths.cumsum() - lengths)[sequence], lengths[sequence], index * num_queries
    return run.send(np.stack(fields, axis=1)[np.argsort(-index, kind="stable")])


@execute.register
def _merge_rows(op: MergeRows, run: Pass, x: torch.Tensor) -> torch.Tensor:
    if op.kind == "mean":
        return x.view(-1, op.count, x.shape[1]).mean(1)
    return x.view(-1, op.width).clone()  # later ops may add to either in place


@execute.register
def _pool(op: Pool, run: Pass, x: torch.Tensor) -> torch.Tensor:
    lengths = run.batch.lengths // run.encoder.rows_per_result[op.x]
    starts = run.batch.pool_starts
    starts = np.zeros_like(lengths) if starts is None else starts.clip(0, lengths - 1)
    spans = run.send(np.stack([lengths.cumsum() - lengths, starts, lengths], axis=1))
    return torch.cat([pool(x, spans, kind) for kind in op.kinds], dim=1)


@execute.register
def _activate(op: Activate, run: Pass, x: torch.Tensor) -> torch.Tensor:
    return _FUNCTIONS[op.function](x)


@execute.register
def _normalize(op: Normalize, run: Pass, x: torch.Tensor) -> torch.Tensor:
    return functional.normalize(x.float(), dim=1).to(x.dtype)


@execute.register
def _clamp(op: Clamp, run: Pass, x: torch.Tensor) -> torch.Tensor:
    return x.clamp(*run.weights.parameters[op.bounds].flatten().to(x.dtype))


@execute.register
def _multiply(op: Multiply, run: Pass, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    return left * right


@execute.register
def _standardize(op: Standardize, run: Pass, x: torch.Tensor) -> torch.Tensor:
    parameters = run.weights.parameters
    return (x - parameters[op.mean]).mul_(parameters[op.scale]).to(x.dtype)


@execute.register
def _scale(op: Scale, run: Pass, x: torch.Tensor) -> torch.Tensor:
    return x.mul_(run.weights.parameters[op.factor])


@execute.register
def _join_columns(op: JoinColumns, run: Pass, *parts: torch.Tensor) -> torch.Tensor:
    return torch.cat(parts, dim=1)
