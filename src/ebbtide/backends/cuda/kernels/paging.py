"""Where one layer's keys and values lie, and the kernel that puts them there.

A block of one layer is [keys, values][KV head][position][element], so that what a program of
attention reads from a block is two contiguous runs.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ebbtide.backends.cuda.kernels.common import ceil_div, power_of_two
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


class RopeAngles(NamedTuple):
    cosines: torch.Tensor  # [rows, frequencies] float32
    sines: torch.Tensor
    scale: float


class HeadNorms(NamedTuple):
    query: torch.Tensor  # [head size] float32
    key: torch.Tensor
    epsilon: float


def block_elements(spec: KvSpec, block_size: int) -> int:
    return 2 * spec.num_kv_heads * block_size * spec.head_size


def write_cache(
    qkv: torch.Tensor,
    cache: LayerCache,
    slots: torch.Tensor,
    positions: torch.Tensor,
    rope: RopeAngles | None,
    norms: HeadNorms | None,
) -> torch.Tensor:
    """Norms Q and K, applies RoPE, stores K and V (not in a negative slot), and returns Q."""
    spec = cache.spec
    num_rows = qkv.shape[0]
    heads_in_row = qkv.shape[1] // spec.head_size
    num_heads = heads_in_row - 2 * spec.num_kv_heads
    queries = qkv.new_empty((num_rows, num_heads * spec.head_size))
    elements = power_of_two(spec.head_size)
    heads = max(_TILE_ELEMENTS // elements, 1)
    _write_cache[(ceil_div(num_rows * heads_in_row, heads),)](
        qkv,
        queries,
        cache.base,
        cache.table,
        slots,
        positions,
        *(rope or (None, None, 1.0)),
        *(norms or (None, None, 0.0)),
        num_rows,
        cache.table.stride(0),
        NUM_HEADS=num_heads,
        NUM_KV_HEADS=spec.num_kv_heads,
        HEAD_SIZE=spec.head_size,
        FREQUENCIES=rope.cosines.shape[1] if rope else 0,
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
    num_rows,
    table_stride,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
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
    source = qkv + listed.to(tl.int64) * HEAD_SIZE
    x = tl.load(source + element, inside, 0.0).to(tl.float32)

    if query_weight is not None:
        shrink = tl.rsqrt(tl.sum(x * x, 1)[:, None] / HEAD_SIZE + epsilon)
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

    result = x.to(queries.dtype.element_ty)
    tl.store(queries + (row * NUM_HEADS + head) * HEAD_SIZE + element, result, inside & is_query)

    slot = tl.load(slots + row, row < num_rows, -1)
    position = tl.load(positions + row, row < num_rows, 0)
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
