"""A mixture of experts' first and last steps: the routing, and the weighted sum.

The host never learns the routing, so every launch is sized for the worst and can be captured in a
graph. A pair is one row's use of one expert, and is numbered row * top_k + its place in the choice.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ebbtide.backends.cuda.kernels.common import ceil_div, elementwise_tiles, power_of_two
from ebbtide.ops.experts import MoE

MAX_EXPERTS = 1024

_ROUTED_SCORES = 2048  # for each program
# Below every merit, and above the minus infinity of an expert that is taken or does not exist.
_RULED_OUT = tl.constexpr(-1e38)


class Routing(NamedTuple):
    counts: torch.Tensor  # [experts]
    pairs: torch.Tensor  # [experts, rows]: each expert's first `counts` entries, in no order
    experts: torch.Tensor  # [rows, top_k]
    shares: torch.Tensor  # [rows, top_k] float32


def route(
    scores: torch.Tensor,
    op: MoE,
    choice_bias: torch.Tensor | None,
    expert_scales: torch.Tensor | None,
) -> Routing:
    """`scores` is the router's float32 result. The shares include the op's `routed_scale`."""
    (num_rows, width), num_experts = scores.shape, len(op.experts)
    routing = Routing(
        scores.new_zeros(num_experts, dtype=torch.int32),
        scores.new_empty((num_experts, num_rows), dtype=torch.int32),
        scores.new_empty((num_rows, op.top_k), dtype=torch.int32),
        scores.new_empty((num_rows, op.top_k)),
    )
    experts = max(power_of_two(num_experts), 16)
    rows = _ROUTED_SCORES // experts
    _route[(ceil_div(num_rows, rows),)](
        scores,
        choice_bias,
        expert_scales,
        *routing,
        num_rows,
        float(op.epsilon),
        float(op.routed_scale),
        NUM_EXPERTS=num_experts,
        WIDTH=width,
        TOP_K=op.top_k,
        IS_SIGMOID=op.scoring == "sigmoid",
        NUM_GROUPS=op.num_groups,
        TOP_GROUPS=op.top_groups,
        RENORMALIZE=op.renormalize,
        ROWS=rows,
        EXPERTS=experts,
        CHOICES=max(power_of_two(op.top_k), 8),
    )
    return routing


@triton.jit
def _first_best(values, labels):
    """The highest of each row, and the lowest label that has it."""
    best = tl.max(values, 1)[:, None]
    return best, tl.min(tl.where(values == best, labels, 1 << 30), 1)[:, None]


@triton.jit
def _within_best_groups(
    merits, expert, SIZE: tl.constexpr, NUM_GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr
):
    group = expert // SIZE
    of_group = tl.full(merits.shape, float("-inf"), tl.float32)
    for each in range(NUM_GROUPS):
        own = tl.where(group == each, merits, float("-inf"))
        best, winner = _first_best(own, expert)
        second = tl.max(tl.where(expert == winner, _RULED_OUT, own), 1)[:, None]
        of_group = tl.where(group == each, best + second, of_group)
    kept = tl.where(group < NUM_GROUPS, _RULED_OUT, merits)
    for _turn in range(TOP_GROUPS):
        _, winner = _first_best(of_group, group)
        kept = tl.where(group == winner, merits, kept)
        of_group = tl.where(group == winner, float("-inf"), of_group)
    return kept


@triton.jit(do_not_specialize=["num_rows"])
def _route(
    all_scores,
    choice_bias,
    expert_scales,
    counts,
    pairs,
    experts,
    shares,
    num_rows,
    epsilon,
    routed_scale,
    NUM_EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    IS_SIGMOID: tl.constexpr,
    NUM_GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    ROWS: tl.constexpr,
    EXPERTS: tl.constexpr,
    CHOICES: tl.constexpr,
):
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    expert = tl.arange(0, EXPERTS)[None, :]
    is_expert = expert < NUM_EXPERTS
    scores = tl.load(all_scores + row * WIDTH + expert, (row < num_rows) & is_expert, 0.0)
    # A padding row may hold anything, and must still choose experts that exist and differ.
    scores = tl.where(tl.abs(scores) < 1e37, scores, 0.0)
    scores = tl.where(is_expert, scores, float("-inf"))
    if IS_SIGMOID:
        odds = 1.0 / (1.0 + tl.exp(-scores))
        merits = tl.where(is_expert, odds, float("-inf"))
        if choice_bias is not None:
            merits += tl.load(choice_bias + expert, is_expert, 0.0)
        if TOP_GROUPS < NUM_GROUPS:
            SIZE: tl.constexpr = NUM_EXPERTS // NUM_GROUPS
            merits = _within_best_groups(merits, expert, SIZE, NUM_GROUPS, TOP_GROUPS)
    else:
        merits = scores
        odds = tl.exp(scores - tl.max(scores, 1)[:, None])
        odds /= tl.sum(odds, 1)[:, None]

    choice = tl.arange(0, CHOICES)[None, :]
    chosen = tl.full([ROWS, CHOICES], 0, tl.int32)
    weights = tl.full([ROWS, CHOICES], 0.0, tl.float32)
    for place in range(TOP_K):
        _, winner = _first_best(merits, expert)
        weight = tl.sum(tl.where(expert == winner, odds, 0.0), 1)[:, None]
        chosen = tl.where(choice == place, winner, chosen)
        weights = tl.where(choice == place, weight, weights)
        merits = tl.where(expert == winner, float("-inf"), merits)
    if RENORMALIZE:
        weights /= tl.sum(weights, 1)[:, None] + epsilon
    if expert_scales is not None:
        weights *= tl.load(expert_scales + chosen)

    pair = row * TOP_K + choice
    inside = (row < num_rows) & (choice < TOP_K)
    tl.store(shares + pair, weights * routed_scale, inside)
    tl.store(experts + pair, chosen, inside)
    ticket = tl.atomic_add(counts + chosen, 1, inside, sem="relaxed")
    tl.store(pairs + chosen * num_rows + ticket, pair, inside)


def sum_experts(
    out: torch.Tensor,
    routed: tuple[torch.Tensor, Routing] | None,
    *,
    shared: torch.Tensor | None = None,
    gates: torch.Tensor | None = None,
    gate_column: int = 0,
    scale: float = 1.0,
    adds: bool = False,
) -> torch.Tensor:
    """Stores scale * (the pairs' weighted sum + shared) in `out`, or adds it.

    `routed` has the pairs' [splits, pairs, width]. With `gates`, the sigmoid of their `gate_column`
    multiplies `shared`.
    """
    num_rows, width = out.shape
    results, shares = (routed[0], routed[1].shares) if routed else (None, None)
    grid, rows, columns = elementwise_tiles(num_rows, width)
    _sum_pairs[grid](
        results,
        shares,
        shared,
        gates,
        out,
        0 if results is None else results.shape[0],
        num_rows,
        float(scale),
        TOP_K=0 if shares is None else shares.shape[1],
        GATE_COLUMN=gate_column,
        GATES_WIDTH=0 if gates is None else gates.shape[1],
        ADDS=adds,
        WIDTH=width,
        ROWS=rows,
        COLUMNS=columns,
    )
    return out


@triton.jit(do_not_specialize=["num_splits", "num_rows"])
def _sum_pairs(
    results,
    shares,
    shared,
    gates,
    out,
    num_splits,
    num_rows,
    scale,
    TOP_K: tl.constexpr,
    GATE_COLUMN: tl.constexpr,
    GATES_WIDTH: tl.constexpr,
    ADDS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < num_rows) & (column < WIDTH)
    total = tl.full([ROWS, COLUMNS], 0.0, tl.float32)
    if shared is not None:
        total = tl.load(shared + row * WIDTH + column, inside, 0.0).to(tl.float32)
        if gates is not None:
            gate = tl.load(gates + row * GATES_WIDTH + GATE_COLUMN, row < num_rows, 0.0)
            total /= 1.0 + tl.exp(-gate)
    if results is not None:
        for split in range(num_splits):
            for place in tl.static_range(TOP_K):
                share = tl.load(shares + row * TOP_K + place, row < num_rows, 0.0)
                at = results + ((split * num_rows + row) * TOP_K + place) * WIDTH + column
                total += share * tl.load(at, inside, 0.0).to(tl.float32)
    total *= scale
    if ADDS:
        total += tl.load(out + row * WIDTH + column, inside, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + column, total.to(out.dtype.element_ty), inside)
