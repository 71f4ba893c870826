"""Where one layer's keys and values lie, and the kernel that puts them there.

A block of one layer is [keys, values][KV head][position][element], so that what a program of
attention reads from a block is two contiguous runs.
"""

from typing import NamedTuple, Self

import torch
import triton
import triton.language as tl

from ebbtide.backends.cuda.kernels.common import ceil_div, power_of_two
from ebbtide.backends.cuda.kernels.fp8 import round_to_e4m3
from ebbtide.ops.attention import KvInRow, QueryScale
from ebbtide.types.cache import KvSpec

_TILE_ELEMENTS = 2048


class LayerCache(NamedTuple):
    spec: KvSpec
    block_size: int
    # Only its address is used. Most of what lies behind it is not mapped.
    base: torch.Tensor
    # [slots, blocks]: a block begins `unit` times its entry after `base`, counted in elements.
    table: torch.Tensor
    unit: int
    scales: tuple[float, float] = (1.0, 1.0)  # what a 1 stands for in FP8 keys, and in values


class RopeAngles(NamedTuple):
    cosines: torch.Tensor  # [rows, frequencies] float32
    sines: torch.Tensor
    scale: float

    @classmethod
    def at(cls, positions: torch.Tensor, frequencies: torch.Tensor, scale: float) -> Self:
        """`positions` has one column, or one for each frequency."""
        angles = positions * frequencies
        return cls(angles.cos(), angles.sin(), float(scale))


class HeadNorms(NamedTuple):
    query: torch.Tensor  # [head size] float32
    key: torch.Tensor
    epsilon: float


class RowForm(NamedTuple):
    """What a row of Q, K and V holds, and what is done to it. `Attention` describes each."""

    num_heads: int
    kv_in_row: KvInRow = "keys_and_values"
    rope: RopeAngles | None = None
    norms: HeadNorms | None = None
    value_norm_epsilon: float | None = None
    query_scale: QueryScale | None = None


def block_elements(spec: KvSpec, block_size: int) -> int:
    return 2 * spec.num_kv_heads * block_size * spec.head_size


def element_type(spec: KvSpec, model_dtype: torch.dtype) -> torch.dtype:
    return torch.int8 if spec.dtype == "fp8" else model_dtype


def write_cache(
    qkv: torch.Tensor,
    cache: LayerCache,
    slots: torch.Tensor,
    positions: torch.Tensor,
    form: RowForm,
) -> torch.Tensor:
    """Norms Q and K, applies RoPE, stores K and V (not in a negative slot), and returns Q."""
    spec, num_rows = cache.spec, qkv.shape[0]
    num_kv_heads = 0 if form.kv_in_row == "none" else spec.num_kv_heads
    queries = qkv.new_empty((num_rows, form.num_heads * spec.head_size))
    elements = power_of_two(spec.head_size)
    heads = max(_TILE_ELEMENTS // elements, 1)
    _write_cache[(ceil_div(num_rows * (form.num_heads + 2 * num_kv_heads), heads),)](
        qkv,
        queries,
        cache.base,
        cache.table,
        slots,
        positions,
        *(form.rope or (None, None, 1.0)),
        *(form.norms or (None, None, 0.0)),
        *(1.0 / scale for scale in cache.scales),
        num_rows,
        cache.table.stride(0),
        ROW_WIDTH=qkv.shape[1],
        NUM_HEADS=form.num_heads,
        NUM_KV_HEADS=num_kv_heads,
        HEAD_SIZE=spec.head_size,
        KEYS_ARE_VALUES=form.kv_in_row == "keys",
        VALUE_EPSILON=form.value_norm_epsilon,
        QUERY_BETA=form.query_scale.beta if form.query_scale else None,
        QUERY_PERIOD=form.query_scale.period if form.query_scale else None,
        FREQUENCIES=form.rope.cosines.shape[1] if form.rope else 0,
        BLOCK_SIZE=cache.block_size,
        UNIT=cache.unit,
        HEADS=heads,
        ELEMENTS=elements,
        num_warps=8,
    )
    return queries


@triton.jit(do_not_specialize=["num_rows", "table_stride"])
def _write_cache(
    qkv,
    queries,
    cache,
    table,
    slots,
    positions,
    cosines,
    sines,
    rope_scale,
    query_weight,
    key_weight,
    epsilon,
    key_factor,
    value_factor,
    num_rows,
    table_stride,
    ROW_WIDTH: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    KEYS_ARE_VALUES: tl.constexpr,
    VALUE_EPSILON: tl.constexpr,
    QUERY_BETA: tl.constexpr,
    QUERY_PERIOD: tl.constexpr,
    FREQUENCIES: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    UNIT: tl.constexpr,
    HEADS: tl.constexpr,
    ELEMENTS: tl.constexpr,
):
    """Takes `qkv` as a list of heads, so a tile may hold queries, keys and values of any rows."""
    listed = tl.program_id(0) * HEADS + tl.arange(0, HEADS)[:, None]
    row = (listed // (NUM_HEADS + 2 * NUM_KV_HEADS)).to(tl.int64)
    head = listed % (NUM_HEADS + 2 * NUM_KV_HEADS)
    is_query = head < NUM_HEADS
    is_value = head >= NUM_HEADS + NUM_KV_HEADS
    element = tl.arange(0, ELEMENTS)[None, :]
    in_head = element < HEAD_SIZE
    inside = (row < num_rows) & in_head
    position = tl.load(positions + row, row < num_rows, 0)
    source_head = head
    if KEYS_ARE_VALUES:
        source_head = tl.where(is_value, head - NUM_KV_HEADS, head)
    source = qkv + (row * ROW_WIDTH + source_head * HEAD_SIZE)
    x = tl.load(source + element, inside, 0.0).to(tl.float32)

    mean_square = tl.sum(x * x, 1)[:, None] / HEAD_SIZE  # not computed unless a norm reads it
    if VALUE_EPSILON is not None:
        x = tl.where(is_value, x * tl.rsqrt(mean_square + VALUE_EPSILON), x)
    if query_weight is not None:
        shrink = tl.rsqrt(mean_square + epsilon)
        gain = _weight_of(query_weight, key_weight, is_query, element, in_head)
        x = tl.where(is_value, x, x * shrink * gain)

    if cosines is not None:
        is_first = element < FREQUENCIES
        is_paired = element < 2 * FREQUENCIES
        has_rope = inside & is_paired & ~is_value
        partner = tl.where(is_first, element + FREQUENCIES, element - FREQUENCIES)
        other = tl.load(source + partner, has_rope, 0.0).to(tl.float32)
        if query_weight is not None:
            other *= shrink * _weight_of(query_weight, key_weight, is_query, partner, is_paired)
        angle = row * FREQUENCIES + tl.where(is_first, element, element - FREQUENCIES)
        cosine = tl.load(cosines + angle, has_rope, 0.0)
        sine = tl.load(sines + angle, has_rope, 0.0)
        rotated = x * cosine + tl.where(is_first, -other, other) * sine
        x = tl.where(has_rope, rotated * rope_scale, x)

    if QUERY_BETA is not None:
        periods = (position // QUERY_PERIOD).to(tl.float32)
        x *= tl.where(is_query, 1.0 + QUERY_BETA * tl.log(1.0 + periods), 1.0)

    result = x.to(queries.dtype.element_ty)
    tl.store(queries + (row * NUM_HEADS + head) * HEAD_SIZE + element, result, inside & is_query)

    if NUM_KV_HEADS > 0:
        if cache.dtype.element_ty == tl.int8:
            result = round_to_e4m3(x * tl.where(is_value, value_factor, key_factor))
        slot = tl.load(slots + row, row < num_rows, -1)
        is_stored = (slot >= 0) & ~is_query
        entry = table + slot.to(tl.int64) * table_stride + position // BLOCK_SIZE
        block = cache + tl.load(entry, is_stored, 0).to(tl.int64) * UNIT
        # A row has its keys and then its values, head by head, and so has a block.
        line = (head - NUM_HEADS) * BLOCK_SIZE + position % BLOCK_SIZE
        tl.store(block + line * HEAD_SIZE + element, result, is_stored & in_head)


@triton.jit
def _weight_of(query_weight, key_weight, is_query, element, inside):
    of_query = tl.load(query_weight + element, inside, 0.0)
    return tl.where(is_query, of_query, tl.load(key_weight + element, inside, 0.0))
