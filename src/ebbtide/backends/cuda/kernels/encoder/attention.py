"""Attention within each sequence, straight from the product that made Q, K and V."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ebbtide.backends.cuda.kernels.common import (
    LOG2_E,
    NO_SCORE,
    ceil_div,
    dot,
    dot_size,
    power_of_two,
    tanh,
)
from ebbtide.backends.cuda.kernels.paging import RopeAngles
from ebbtide.ops.encoder import EncoderAttention

# A tile is three int32: its sequence's first row, that one's length, and its own first position.
TILE_FIELDS = 3

_FIELDS = tl.constexpr(TILE_FIELDS)
_ANY_DISTANCE = 1 << 30
_TILE_ELEMENTS = 2048
_KEYS_WITH_BIAS = 32  # each score then has an address too, in registers


class Tile(NamedTuple):
    queries: int
    keys: int
    num_warps: int


def tile_for(head_size: int) -> Tile:
    """Each fits the 99 KiB of shared memory of sm_86."""
    if head_size <= 128:
        return Tile(64, 64, 4)
    return Tile(64, 32, 8) if head_size <= 256 else Tile(32, 16, 8)


def prepare_heads(
    qkv: torch.Tensor,
    op: EncoderAttention,
    rope: RopeAngles | None,
    gains: tuple[torch.Tensor, torch.Tensor] | None,
) -> None:
    """Norms Q, K and V and applies RoPE, in place, as far as the op does any of that."""
    changed_heads = op.num_heads + op.num_kv_heads * (1 if op.value_norm_epsilon is None else 2)
    num_listed = qkv.shape[0] * changed_heads
    elements = power_of_two(op.head_size)
    heads = max(_TILE_ELEMENTS // elements, 1)
    _prepare_heads[(ceil_div(num_listed, heads),)](
        qkv,
        *(rope or (None, None, 1.0)),
        *(gains or (None, None)),
        op.qk_norms[0].epsilon if op.qk_norms else 0.0,
        num_listed,
        VALUE_EPSILON=op.value_norm_epsilon,
        FREQUENCIES=rope.cosines.shape[1] if rope else 0,
        SECTIONS=op.rope_sections,
        NUM_HEADS=op.num_heads,
        NUM_KV_HEADS=op.num_kv_heads,
        CHANGED_HEADS=changed_heads,
        HEAD_SIZE=op.head_size,
        HEADS=heads,
        ELEMENTS=elements,
        num_warps=8,
    )


@triton.jit(do_not_specialize=["num_listed"])
def _prepare_heads(
    qkv,
    cosines,
    sines,
    rope_scale,
    query_gain,
    key_gain,
    epsilon,
    num_listed,
    VALUE_EPSILON: tl.constexpr,
    FREQUENCIES: tl.constexpr,
    SECTIONS: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    CHANGED_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    ELEMENTS: tl.constexpr,
):
    listed = tl.program_id(0) * HEADS + tl.arange(0, HEADS)[:, None]
    row, head = (listed // CHANGED_HEADS).to(tl.int64), listed % CHANGED_HEADS
    is_query, is_value = head < NUM_HEADS, head >= NUM_HEADS + NUM_KV_HEADS
    element = tl.arange(0, ELEMENTS)[None, :]
    inside = (listed < num_listed) & (element < HEAD_SIZE)
    source = qkv + (row * (NUM_HEADS + 2 * NUM_KV_HEADS) + head) * HEAD_SIZE
    given = tl.load(source + element, inside, 0.0).to(tl.float32)
    square = tl.sum(given * given, 1)[:, None] / HEAD_SIZE

    x = given
    if query_gain is not None:
        x *= tl.rsqrt(square + epsilon) * _gain(query_gain, key_gain, is_query, element, inside)
    if cosines is not None:
        RUN: tl.constexpr = FREQUENCIES // SECTIONS
        turns = inside & (element < 2 * FREQUENCIES)
        is_first = element % (2 * RUN) < RUN
        partner = tl.where(is_first, element + RUN, element - RUN)
        other = tl.load(source + partner, turns, 0.0).to(tl.float32)
        if query_gain is not None:
            other *= tl.rsqrt(square + epsilon)
            other *= _gain(query_gain, key_gain, is_query, partner, turns)
        angle = row * FREQUENCIES + element // (2 * RUN) * RUN + element % RUN
        cosine, sine = tl.load(cosines + angle, turns, 0.0), tl.load(sines + angle, turns, 0.0)
        rotated = x * cosine + tl.where(is_first, -other, other) * sine
        x = tl.where(turns, rotated * rope_scale, x)
    if VALUE_EPSILON is not None:
        x = tl.where(is_value, given * tl.rsqrt(square + VALUE_EPSILON), x)
    tl.debug_barrier()  # an element's partner is another thread's to write
    tl.store(source + element, x.to(qkv.dtype.element_ty), inside)


@triton.jit
def _gain(query_gain, key_gain, is_query, element, inside):
    return tl.load(tl.where(is_query, query_gain, key_gain) + element, inside, 0.0)


def attend_within(
    qkv: torch.Tensor, op: EncoderAttention, tiles: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    """`bias` is float32 of [heads, distances], with the distance 0 in the middle."""
    out, tile = qkv.new_empty((qkv.shape[0], op.width)), tile_for(op.head_size)
    reach = _ANY_DISTANCE if op.reach is None else min(op.reach, _ANY_DISTANCE)
    _attend_within[(tiles.shape[0], op.num_heads)](
        qkv,
        tiles,
        bias,
        out,
        op.scale,
        reach,
        0 if op.causal else reach,
        CAP=op.softcap,
        BIAS_REACH=0 if bias is None else bias.shape[1] // 2,
        NUM_HEADS=op.num_heads,
        NUM_KV_HEADS=op.num_kv_heads,
        HEAD_SIZE=op.head_size,
        ELEMENTS=dot_size(op.head_size),
        QUERIES=tile.queries,
        KEYS=tile.keys if bias is None else min(tile.keys, _KEYS_WITH_BIAS),
        num_warps=tile.num_warps,
        num_stages=2,
    )
    return out


@triton.jit(do_not_specialize=["behind", "ahead"])
def _attend_within(
    qkv,
    tiles,
    bias,
    out,
    scale,
    behind,
    ahead,
    CAP: tl.constexpr,
    BIAS_REACH: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    ELEMENTS: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
):
    """A query sees the keys up to `behind` rows before its own, and `ahead` after it."""
    WIDTH: tl.constexpr = (NUM_HEADS + 2 * NUM_KV_HEADS) * HEAD_SIZE
    record, head = tiles + tl.program_id(0) * _FIELDS, tl.program_id(1)
    first_row, length = tl.load(record).to(tl.int64), tl.load(record + 1)
    first_query = tl.load(record + 2)
    own = (first_query + tl.arange(0, QUERIES))[:, None]
    element = tl.arange(0, ELEMENTS)[None, :]
    inside = (own < length) & (element < HEAD_SIZE)
    query = tl.load(qkv + (first_row + own) * WIDTH + head * HEAD_SIZE + element, inside, 0.0)
    keys_at = qkv + (NUM_HEADS + head // (NUM_HEADS // NUM_KV_HEADS)) * HEAD_SIZE + element

    start = tl.maximum(first_query - behind, 0)
    stop = tl.minimum(first_query + QUERIES + ahead, length)
    # Every query of the tile sees the keys between these two.
    seen_from = first_query + QUERIES - 1 - behind
    seen_until = tl.minimum(first_query + 1 + ahead, length)
    best = tl.full([QUERIES], NO_SCORE, tl.float32)  # scores are logarithms to base 2
    total = tl.full([QUERIES], 0.0, tl.float32)
    mixed = tl.full([QUERIES, ELEMENTS], 0.0, tl.float32)
    for first in range(start, stop, KEYS):
        position = first + tl.arange(0, KEYS)
        is_read = (position < stop)[:, None] & (element < HEAD_SIZE)
        places = keys_at + ((first_row + position) * WIDTH)[:, None]
        keys = tl.load(places, is_read, 0.0)
        values = tl.load(places + NUM_KV_HEADS * HEAD_SIZE, is_read, 0.0)

        scores = dot(query, tl.trans(keys), tl.full([QUERIES, KEYS], 0.0, tl.float32)) * scale
        if CAP is not None:
            scores = tanh(scores / CAP) * CAP
        if bias is not None:
            held = tl.minimum(tl.maximum(position[None, :] - own, -BIAS_REACH), BIAS_REACH)
            scores += tl.load(bias + head * (2 * BIAS_REACH + 1) + BIAS_REACH + held)
        scores *= LOG2_E
        if (seen_from > first) | (seen_until < first + KEYS):
            distance = position[None, :] - own
            is_seen = (distance >= -behind) & (distance <= ahead) & (position < stop)[None, :]
            scores = tl.where(is_seen, scores, float("-inf"))

        new_best = tl.maximum(best, tl.max(scores, 1))
        weights = tl.exp2(scores - new_best[:, None])
        fade = tl.exp2(best - new_best)
        total = total * fade + tl.sum(weights, 1)
        mixed = dot(weights.to(values.dtype), values, mixed * fade[:, None])
        best = new_best

    places = out + ((first_row + own) * NUM_HEADS + head) * HEAD_SIZE + element
    tl.store(places, (mixed / total[:, None]).to(out.dtype.element_ty), inside)
