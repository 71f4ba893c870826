"""Turns each of an encoder's ops into native steps.

A new op registers with `lower`. It takes buffers from the plan, and gives the plan a function
that makes the step from their tensors, which is called once the weights have addresses.
"""

import math
from functools import partial, singledispatch

import numpy as np

from ebbtide._kernels import (
    STRIP_WIDTH,
    AttentionLayer,
    EncoderStep,
    Nonlinearity,
    NormResult,
    PoolKind,
    Tensor,
    bounded_head_bytes,
    kv_layer_bytes,
)
from ebbtide.backends.cpu.encoder.plan import NO_BUFFER, EncoderBuffer, Plan
from ebbtide.backends.cpu.formats import BOUNDED_BITS
from ebbtide.backends.cpu.native_layers import check_head_size, epilogue_of
from ebbtide.ops.elementwise import Clamp, JoinColumns, Multiply, Standardize
from ebbtide.ops.encoder import (
    GRID,
    PER_SEQUENCE,
    POSITIONS,
    TOKENS,
    Activate,
    AddTableRows,
    EncoderAttention,
    MergeRows,
    Normalize,
    Pool,
    RelativeBias,
    RowInput,
)
from ebbtide.ops.trace import AddPositions, Embed, MatMul, Op, PostNorm, PreNorm, Scale
from ebbtide.ops.weights import Linear, Parameter
from ebbtide.types.errors import ModelLoadError
from ebbtide.weights.views import row_runs

_NO_ARRAY = -1
_ANY_DISTANCE = 2**30
_BF16_BYTES = 2
_KV_BYTES = 2


def plan_steps(plan: Plan) -> None:
    """An output is copied out at once, so a later op may overwrite it."""
    for op in plan.encoder.ops:
        for weight in op.weights:
            plan.weights.add(weight)
        lower(op, plan)
        for number, output in enumerate(plan.encoder.outputs.values()):
            if output is op:
                write = partial(EncoderStep.write_output, number)
                plan.add(op, write, _floats(op, plan), outputs=1 << number)
    plan.place()


@singledispatch
def lower(op: Op, plan: Plan) -> None:
    raise ModelLoadError(f"the CPU backend cannot run the {op.name} op in an encoder.")


def _floats(op: Op, plan: Plan) -> EncoderBuffer:
    """The result of an op, for a step that cannot read activations."""
    if op.only_feeds_products:
        raise ModelLoadError(f"the result of the encoder's {op.name} op is only for a product.")
    return plan.results[op]


def _require_batch_rows(op: Op, plan: Plan) -> None:
    if plan.encoder.rows_per_result[op] != 1:
        raise ModelLoadError(f"the CPU backend cannot run the {op.name} op on merged rows.")


@lower.register
def _row_input(op: RowInput, plan: Plan) -> None:
    number = plan.inputs[op.key]
    plan.add(op, partial(EncoderStep.read_input, number), plan.result_of(op))


@lower.register
def _embed(op: Embed, plan: Plan) -> None:
    tokens = plan.inputs[TOKENS]

    def make(result: Tensor) -> EncoderStep:
        return EncoderStep.embed(plan.weights.matrix(op.table), tokens, op.scale, result)

    plan.add(op, make, plan.result_of(op))


@lower.register
def _add_positions(op: AddPositions, plan: Plan) -> None:
    _add_rows(op, op.table, POSITIONS, None, plan)


@lower.register
def _add_table_rows(op: AddTableRows, plan: Plan) -> None:
    _add_rows(op, op.table, op.ids, op.factors, plan)


def _add_rows(op: Op, table: Linear, ids: str, factors: str | None, plan: Plan) -> None:
    _require_batch_rows(op, plan)
    ids_number = plan.inputs[ids]
    factors_number = plan.inputs[factors] if factors else _NO_ARRAY

    def make(*tensors: Tensor) -> EncoderStep:
        matrix = plan.weights.matrix(table)
        return EncoderStep.add_table_rows(matrix, ids_number, factors_number, *tensors)

    plan.add(op, make, plan.new_buffer(op, op.width), plan.result_of(op))


@lower.register
def _norm(op: PreNorm | PostNorm, plan: Plan) -> None:
    kind = NormResult.ACTIVATIONS
    if isinstance(op, PostNorm):
        kind = NormResult.FLOATS if op.residual is None else NormResult.ADDED

    def make(*tensors: Tensor) -> EncoderStep:
        vectors = plan.weights.vectors
        weight, bias = vectors.weight_address(op.norm), vectors.bias_address(op.norm)
        return EncoderStep.norm(weight, bias, op.width, op.norm.epsilon, kind, *tensors)

    plan.add(op, make, _floats(op.x, plan), plan.result_of(op))


@lower.register
def _matmul(op: MatMul, plan: Plan) -> None:
    x = plan.results[op.x]
    if x.element_bytes != plan.kernels.activation_bytes:
        floats, x = x, plan.new_buffer(op, x.width, holds_activations=True)
        plan.add(op, partial(EncoderStep.to_activations, x.width), floats, x)
    epilogue, nonlinearity = epilogue_of(op.weight, adds=op.residual is not None)

    def make(*tensors: Tensor) -> EncoderStep:
        matrices = plan.weights.segments(op.weight)
        return EncoderStep.linear(matrices, epilogue, nonlinearity, op.scale, *tensors)

    plan.add(op, make, x, plan.result_of(op))


@lower.register
def _attention(op: EncoderAttention, plan: Plan) -> None:
    """Queries are copied out, so that `qkv` needs only the rows of a wave."""
    _require_batch_rows(op, plan)
    check_head_size(op.head_size)
    angles = _angles(op, plan)
    is_bounded = _can_be_bounded(op) and plan.kernels.name in BOUNDED_BITS
    query_bytes, tile_bytes = _head_bytes(op.head_size, is_bounded)
    queries = plan.new_buffer(op, op.num_heads * query_bytes // 4)
    kv = plan.new_buffer(op, op.num_kv_heads * tile_bytes // 4)
    kv.rows_per_result = "tile"
    bias: Parameter | None = None
    if op.relative_bias is not None:
        make_bias = partial(_by_distance, op.relative_bias, is_bounded, plan)
        bias = plan.once((op.relative_bias.table, is_bounded), make_bias)

    def split(*tensors: Tensor) -> EncoderStep:
        layer = _attention_layer(op, plan)
        return EncoderStep.split_qkv(layer, is_bounded, op.rope_sections, *tensors)

    def attend(*tensors: Tensor) -> EncoderStep:
        layer = _attention_layer(op, plan)
        reach = _ANY_DISTANCE if op.reach is None else op.reach
        lookahead = 0 if op.causal else reach
        bias_address = plan.weights.vectors.address(bias)
        bias_reach = bias.shape[0] // 2 if bias else 0
        return EncoderStep.attend(layer, is_bounded, lookahead, bias_address, bias_reach, *tensors)

    plan.add(op, split, _floats(op.qkv, plan), angles, queries, kv)
    plan.add(op, attend, queries, kv, plan.result_of(op), read_across=[kv])


def _can_be_bounded(op: EncoderAttention) -> bool:
    return not op.softcap and not (op.relative_bias and op.num_heads > op.num_kv_heads)


def _head_bytes(head_size: int, is_bounded: bool) -> tuple[int, int]:
    """Of one query, and of a tile of keys and values."""
    if is_bounded:
        return bounded_head_bytes(head_size)
    return 4 * head_size, kv_layer_bytes(1, head_size, 0, STRIP_WIDTH, _KV_BYTES)


def _by_distance(bias: RelativeBias, backwards: bool, plan: Plan) -> Parameter:
    """The bias as the kernel takes it."""
    (table,) = bias.table.parts
    rows = row_runs(table, bias.buckets[:: -1 if backwards else 1].tolist(), 1)
    by_distance = Parameter((rows,), convert=lambda values: values * np.float32(math.log2(math.e)))
    plan.weights.add(by_distance)
    return by_distance


def _angles(op: EncoderAttention, plan: Plan) -> EncoderBuffer:
    """The first layer that needs them has them made."""
    rope = op.rope
    if rope is None:
        return NO_BUFFER

    def add_step() -> EncoderBuffer:
        frequencies = rope.frequencies.tolist()
        axes = rope.axes or [0] * len(frequencies)
        positions = plan.inputs[GRID if rope.axes else POSITIONS]
        settings = frequencies, axes, op.rope_sections, rope.scale, positions
        angles = plan.new_buffer(op, 2 * len(frequencies))
        every_output = (1 << len(plan.encoder.outputs)) - 1
        plan.add(op, partial(EncoderStep.rope_angles, *settings), angles, outputs=every_output)
        return angles

    return plan.once((rope, op.rope_sections), add_step)


def _attention_layer(op: EncoderAttention, plan: Plan) -> AttentionLayer:
    query_norm, key_norm = op.qk_norms or (None, None)
    layer = AttentionLayer(
        num_heads=op.num_heads,
        num_kv_heads=op.num_kv_heads,
        head_size=op.head_size,
        block_size=STRIP_WIDTH,
        window=0 if op.reach is None else op.reach + 1,
        element_bytes=_KV_BYTES,
        scale=op.scale,
        num_frequencies=len(op.rope.frequencies) if op.rope else 0,
        soft_cap=op.softcap or 0,
        query_norm_address=plan.weights.vectors.weight_address(query_norm),
        key_norm_address=plan.weights.vectors.weight_address(key_norm),
        norm_epsilon=query_norm.epsilon if query_norm else 0,
    )
    if op.value_norm_epsilon is not None:
        layer.value_norm_epsilon = op.value_norm_epsilon
    if plan.encoder.dtype == "float16":
        layer.store_float16(plan.kernels)
    return layer


@lower.register
def _regroup(op: MergeRows | Pool, plan: Plan) -> None:
    x, rows_per_result = _floats(op.x, plan), plan.encoder.rows_per_result[op.x]
    if rows_per_result == PER_SEQUENCE:
        raise ModelLoadError(f"the encoder's {op.name} op cannot take rows that are pooled.")
    if isinstance(op, MergeRows):
        make = partial(EncoderStep.merge_rows, x.width, op.count, op.kind == "mean")
    else:
        kinds = [PoolKind[kind.upper()] for kind in op.kinds]
        make = partial(EncoderStep.pool, x.width, kinds, rows_per_result)
    plan.add(op, make, x, plan.result_of(op), read_across=[x])


@lower.register
def _elementwise(op: Activate | Normalize | Clamp | Multiply | Standardize, plan: Plan) -> None:
    address = plan.weights.vectors.address

    def make(*tensors: Tensor) -> EncoderStep:
        match op:
            case Activate(function="tanh"):
                return EncoderStep.tanh(op.width, *tensors)
            case Activate(function="sigmoid"):
                return EncoderStep.sigmoid(op.width, *tensors)
            case Activate():
                return EncoderStep.activate(op.width, Nonlinearity[op.function.upper()], *tensors)
            case Normalize():
                return EncoderStep.normalize(op.width, *tensors)
            case Clamp():
                return EncoderStep.clamp(op.width, address(op.bounds), *tensors)
            case Multiply():
                return EncoderStep.multiply(op.width, *tensors)
            case Standardize():
                vectors = address(op.mean), address(op.scale)
                return EncoderStep.standardize(op.width, *vectors, *tensors)

    if isinstance(op, Clamp):
        inputs = [_widened(op, plan)]
    else:
        inputs = [_floats(each, plan) for each in op.inputs]
    plan.add(op, make, *inputs, plan.result_of(op))


def _widened(op: Clamp, plan: Plan) -> EncoderBuffer:
    """A clamp may stand between a product and the result that was rounded for it."""
    x = plan.results[op.x]
    if x.element_bytes == _BF16_BYTES:
        halves, x = x, plan.new_buffer(op, x.width)
        plan.add(op, partial(EncoderStep.from_bf16, x.width), halves, x)
    return x


@lower.register
def _scale(op: Scale, plan: Plan) -> None:
    def make(x: Tensor) -> EncoderStep:
        return EncoderStep.scale(op.width, plan.weights.vectors.address(op.factor), x)

    plan.add(op, make, plan.result_of(op))


@lower.register
def _join_columns(op: JoinColumns, plan: Plan) -> None:
    column = 0
    for part in op.parts:
        copy = partial(EncoderStep.copy_columns, part.width, column)
        plan.add(op, copy, _floats(part, plan), plan.result_of(op))
        column += part.width
