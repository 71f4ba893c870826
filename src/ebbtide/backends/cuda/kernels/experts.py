"""A mixture of experts: route, two products grouped by expert, and the weighted sum.

The host never learns the routing, so every launch is sized for the worst and can be captured in a
graph. A pair is one row's use of one expert, and is numbered row * top_k + its place in the choice.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ebbtide.backends.cuda.kernels.common import activate, ceil_div, dot, power_of_two
from ebbtide.ops.weights import Activation

MAX_EXPERTS = 512

_ROUTED_ROWS = 16
_ROUTER_TILE_ELEMENTS = 8192
# Pairs in a tile. With few for each expert the products only stream weights, and more would idle.
_FEW_PAIRS, _MANY_PAIRS = 16, 64
# Tiles that run side by side, so that an expert's weights are shared through the L2 cache.
_TILES_ABREAST = 8
_SUM_ELEMENTS = 1024


class ExpertWeights(NamedTuple):
    router: torch.Tensor  # [experts, hidden]
    router_bias: torch.Tensor | None
    gate_up: torch.Tensor  # [experts, 2 * inner, hidden], the gates first
    down: torch.Tensor  # [experts, hidden, inner]


class _Routing(NamedTuple):
    counts: torch.Tensor  # [experts]
    pairs: torch.Tensor  # [experts, rows]: each expert's first `counts` entries, in no order
    shares: torch.Tensor  # [rows, top_k] float32


def mix_experts(
    x: torch.Tensor,
    weights: ExpertWeights,
    top_k: int,
    renormalize: bool,
    activation: Activation,
    residual: torch.Tensor | None,
) -> torch.Tensor:
    num_rows, hidden = x.shape
    routing = _route_rows(x, weights, top_k, renormalize)
    inner = _grouped_product(x, weights.gate_up, routing, top_k, activation)
    results = _grouped_product(inner, weights.down, routing, 1, None)
    out = torch.empty_like(x)
    columns = min(power_of_two(hidden), _SUM_ELEMENTS)
    rows = _SUM_ELEMENTS // columns
    _sum_pairs[(ceil_div(num_rows, rows), ceil_div(hidden, columns))](
        results,
        routing.shares,
        residual,
        out,
        num_rows,
        TOP_K=top_k,
        WIDTH=hidden,
        ROWS=rows,
        COLUMNS=columns,
    )
    return out


def _route_rows(x: torch.Tensor, weights: ExpertWeights, top_k: int, renormalize: bool) -> _Routing:
    num_rows, hidden = x.shape
    num_experts = weights.router.shape[0]
    routing = _Routing(
        x.new_zeros(num_experts, dtype=torch.int32),
        x.new_empty((num_experts, num_rows), dtype=torch.int32),
        x.new_empty((num_rows, top_k), dtype=torch.float32),
    )
    experts = max(power_of_two(num_experts), 16)
    _route[(ceil_div(num_rows, _ROUTED_ROWS),)](
        x,
        weights.router,
        weights.router_bias,
        *routing,
        num_rows,
        NUM_EXPERTS=num_experts,
        HIDDEN=hidden,
        TOP_K=top_k,
        RENORMALIZE=renormalize,
        ROWS=_ROUTED_ROWS,
        EXPERTS=experts,
        CHOICES=max(power_of_two(top_k), 8),
        INPUTS=min(_ROUTER_TILE_ELEMENTS // experts, 256),
        num_stages=4,
    )
    return routing


@triton.jit(do_not_specialize=["num_rows"])
def _route(
    x,
    router,
    bias,
    counts,
    pairs,
    shares,
    num_rows,
    NUM_EXPERTS: tl.constexpr,
    HIDDEN: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    ROWS: tl.constexpr,
    EXPERTS: tl.constexpr,
    CHOICES: tl.constexpr,
    INPUTS: tl.constexpr,
):
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    expert = tl.arange(0, EXPERTS)[None, :]
    is_expert = expert < NUM_EXPERTS
    scores = tl.full([ROWS, EXPERTS], 0.0, tl.float32)
    for first in range(0, HIDDEN, INPUTS):
        across = first + tl.arange(0, INPUTS)[None, :]
        down = first + tl.arange(0, INPUTS)[:, None]
        left_at = x + row.to(tl.int64) * HIDDEN + across
        left = tl.load(left_at, (row < num_rows) & (across < HIDDEN), 0.0)
        right = tl.load(router + expert * HIDDEN + down, is_expert & (down < HIDDEN), 0.0)
        scores = dot(left, right, scores)
    if bias is not None:
        scores += tl.load(bias + expert, is_expert, 0.0).to(tl.float32)
    # A padding row may hold anything, and must still choose experts that exist and differ.
    scores = tl.where(tl.abs(scores) < 1e38, scores, 0.0)
    scores = tl.where(is_expert, scores, float("-inf"))
    best = tl.max(scores, 1)[:, None]
    total = tl.sum(tl.exp(scores - best), 1)[:, None]

    choice = tl.arange(0, CHOICES)[None, :]
    chosen = tl.full([ROWS, CHOICES], 0, tl.int32)
    weights = tl.full([ROWS, CHOICES], 0.0, tl.float32)
    for place in range(TOP_K):
        score = tl.max(scores, 1)[:, None]
        winner = tl.min(tl.where(scores == score, expert, EXPERTS), 1)[:, None]
        chosen = tl.where(choice == place, winner, chosen)
        weights = tl.where(choice == place, tl.exp(score - best), weights)
        scores = tl.where(expert == winner, float("-inf"), scores)
    if RENORMALIZE:
        total = tl.sum(weights, 1)[:, None]

    pair = row * TOP_K + choice
    inside = (row < num_rows) & (choice < TOP_K)
    tl.store(shares + pair, weights / total, inside)
    ticket = tl.atomic_add(counts + chosen, 1, inside, sem="relaxed")
    tl.store(pairs + chosen * num_rows + ticket, pair, inside)


def _grouped_product(
    x: torch.Tensor,
    matrices: torch.Tensor,
    routing: _Routing,
    pairs_per_row: int,
    gate: Activation | None,
) -> torch.Tensor:
    """Returns a row for each pair. `pairs_per_row` pairs share each row of `x`."""
    num_experts, num_outputs, num_inputs = matrices.shape
    if gate is not None:
        num_outputs //= 2
    num_pairs = routing.shares.numel()
    out = x.new_empty((num_pairs, num_outputs))
    are_few = num_pairs <= _FEW_PAIRS * num_experts
    pairs = _FEW_PAIRS if are_few else _MANY_PAIRS
    # A gated tile multiplies two matrices, so it is half as wide.
    outputs = (64 if are_few else 128) // (1 if gate is None else 2)
    max_tiles = min(num_pairs, num_pairs // pairs + num_experts)
    abreast = min(max_tiles, _TILES_ABREAST)
    _multiply_tile[(abreast, ceil_div(num_outputs, outputs), ceil_div(max_tiles, abreast))](
        x,
        matrices,
        routing.counts,
        routing.pairs,
        out,
        routing.pairs.shape[1],
        GATE=gate,
        PAIRS_PER_ROW=pairs_per_row,
        NUM_EXPERTS=num_experts,
        NUM_OUTPUTS=num_outputs,
        NUM_INPUTS=num_inputs,
        EXPERTS=power_of_two(num_experts),
        PAIRS=pairs,
        OUTPUTS=outputs,
        INPUTS=128 if are_few else 64,
        num_stages=4,
    )
    return out


@triton.jit(do_not_specialize=["num_rows"])
def _multiply_tile(
    x,
    matrices,
    counts,
    pairs,
    out,
    num_rows,
    GATE: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    NUM_EXPERTS: tl.constexpr,
    NUM_OUTPUTS: tl.constexpr,
    NUM_INPUTS: tl.constexpr,
    EXPERTS: tl.constexpr,
    PAIRS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
):
    """Tiles are numbered expert by expert. One that no row chose has none, and is not read."""
    tile = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
    experts = tl.arange(0, EXPERTS)
    num_tiles = (tl.load(counts + experts, experts < NUM_EXPERTS, 0) + PAIRS - 1) // PAIRS
    is_earlier = tl.cumsum(num_tiles, 0) <= tile
    expert = tl.sum(is_earlier.to(tl.int32), 0)
    if expert >= NUM_EXPERTS:
        return
    ticket = (tile - tl.sum(tl.where(is_earlier, num_tiles, 0), 0)) * PAIRS + tl.arange(0, PAIRS)
    is_pair = ticket < tl.load(counts + expert)
    pair = tl.load(pairs + expert * num_rows + ticket, is_pair, 0).to(tl.int64)[:, None]

    MATRIX: tl.constexpr = NUM_OUTPUTS * NUM_INPUTS
    output = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)[None, :]
    across = tl.arange(0, INPUTS)[None, :]
    down = tl.arange(0, INPUTS)[:, None]
    left_at = x + pair // PAIRS_PER_ROW * NUM_INPUTS + across
    matrix = matrices + expert.to(tl.int64) * (MATRIX if GATE is None else 2 * MATRIX)
    right_at = matrix + output * NUM_INPUTS + down
    result = tl.full([PAIRS, OUTPUTS], 0.0, tl.float32)
    up = tl.full([PAIRS, OUTPUTS], 0.0, tl.float32)
    for first in range(0, NUM_INPUTS, INPUTS):
        left = tl.load(left_at + first, is_pair[:, None] & (first + across < NUM_INPUTS), 0.0)
        is_weight = (output < NUM_OUTPUTS) & (first + down < NUM_INPUTS)
        result = dot(left, tl.load(right_at + first, is_weight, 0.0), result)
        if GATE is not None:
            up = dot(left, tl.load(right_at + MATRIX + first, is_weight, 0.0), up)
    if GATE is not None:
        result = activate(result, GATE) * up
    inside = is_pair[:, None] & (output < NUM_OUTPUTS)
    tl.store(out + pair * NUM_OUTPUTS + output, result.to(out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["num_rows"])
def _sum_pairs(
    results,
    shares,
    residual,
    out,
    num_rows,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < num_rows) & (column < WIDTH)
    total = tl.full([ROWS, COLUMNS], 0.0, tl.float32)
    for place in tl.static_range(TOP_K):
        pair = row * TOP_K + place
        share = tl.load(shares + pair, row < num_rows, 0.0)
        total += share * tl.load(results + pair * WIDTH + column, inside, 0.0).to(tl.float32)
    if residual is not None:
        total += tl.load(residual + row * WIDTH + column, inside, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + column, total.to(out.dtype.element_ty), inside)
