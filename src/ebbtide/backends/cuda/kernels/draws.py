"""Samples a token from each row of logits by Gumbel-max, and reports logprobs. One program a row.

Nothing is sorted. A token's key is a number that orders it by logit and then by lower id, so any
set of best tokens is "the keys from some cut up", and a few passes over the row find the cut.
"""

import torch
import triton
import triton.language as tl

from ebbtide.backends.cuda.kernels.logits import ROW_FIELDS, field, read_logits, scan_width

# The words of a row of `report_logprobs` that come before its best tokens.
SCORE_FIELDS = 3

_TARGET, _NUM_TOP, _FALLBACK = field("target"), field("num_top"), field("fallback")
_NOISE_LOW, _NOISE_HIGH = field("noise_low"), field("noise_high")
_SCALE, _MIN_P_GAP = field("scale"), field("min_p_gap")
_TOP_K, _TOP_P = field("top_k"), field("top_p")
_SCORE_FIELDS = tl.constexpr(SCORE_FIELDS)
_LAST_ID = tl.constexpr(2**31 - 1)
_LAST_KEY = tl.constexpr(2**63 - 1)
_NOISE_UNIT = tl.constexpr(2.0**-31)
_TOKENS_PER_WARP = 128  # one load of 16 bytes for each thread


@triton.jit
def _key_of(logit, token):
    """32 bits that order the logit, both zeros alike, and then 31 that order the id."""
    bits = logit.to(tl.int32, bitcast=True)
    order = tl.where(bits < 0, -(bits & _LAST_ID), bits).to(tl.int64) + _LAST_ID
    return (order << 31) | (token ^ _LAST_ID).to(tl.int64)


@triton.jit
def _nth_largest(keys, place):
    """Counts from 1. The keys differ, except that negative ones stand for none."""
    floor = tl.full([], 0, tl.int64)
    step = tl.full([], 2**62, tl.int64)
    while step > 0:
        count = tl.sum((keys >= floor + step).to(tl.int32), 0)
        floor = tl.where(count >= place, floor + step, floor)
        step = tl.where(count == place, 0, step >> 1)
    return tl.min(tl.where(keys >= floor, keys, _LAST_KEY), 0)


@triton.jit
def _cut_of_best(logits, wanted, PADDED: tl.constexpr, SCAN: tl.constexpr):
    """A cut that keeps exactly `wanted` tokens.

    Each lane of the scan finds its nearest key beyond the present cut, and the cut moves past as
    many of those as it is off by. It overshoots only by the tokens that shared a lane, so the
    error shrinks about quadratically: a top-k of 50 takes one or two rounds.
    """
    lane = tl.arange(0, SCAN)
    low = tl.full([], 0, tl.int64)  # keeps too many
    high = tl.full([], _LAST_KEY, tl.int64)  # keeps too few
    cut = high
    missing = wanted
    while missing != 0:
        mirror = tl.where(missing > 0, 0, tl.full([], _LAST_KEY, tl.int64))  # reverses the order
        nearest = tl.full([SCAN], -1, tl.int64)
        for first in range(0, PADDED, SCAN):
            keys = _key_of(tl.load(logits + first + lane), first + lane)
            nearest = tl.maximum(
                nearest, tl.where((keys >= low) & (keys < high), keys ^ mirror, -1)
            )
        # Stopping short of the last sample keeps the cut strictly between `low` and `high`.
        most = tl.maximum(tl.sum((nearest >= 0).to(tl.int32), 0) - 1, 1)
        cut = _nth_largest(nearest, tl.minimum(tl.abs(missing), most)) ^ mirror
        cut += (missing < 0).to(tl.int64)

        kept = tl.full([SCAN], 0, tl.int32)
        for first in range(0, PADDED, SCAN):
            kept += (_key_of(tl.load(logits + first + lane), first + lane) >= cut).to(tl.int32)
        missing = wanted - tl.sum(kept, 0)
        low = tl.where(missing < 0, cut, low)
        high = tl.where(missing > 0, cut, high)
    return cut


@triton.jit
def _waiting_time(token, noise_low, noise_high):
    """-log(1 - u), for the u that the CPU's sampler gives this token under this key."""
    bits = (token.to(tl.uint32) ^ noise_low) * 0x9E3779B1
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13) ^ noise_high) * 0xC2B2AE35
    bits = (bits ^ (bits >> 16)) * 0x27D4EB2F
    steps = (bits >> 1).to(tl.int32)
    u = (steps.to(tl.float32) + 0.5) * _NOISE_UNIT
    rest = ((steps ^ _LAST_ID).to(tl.float32) + 0.5) * _NOISE_UNIT
    # Winners have a tiny u, of which 1 - u in float32 keeps hardly a digit.
    series = u * (1.0 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5)))))
    return tl.where(u < 1 / 16, series, -tl.log(rest))


@triton.jit
def _race(logits, record, best, cut, PADDED: tl.constexpr, SCAN: tl.constexpr):
    """Of the tokens that the cut keeps: the first to arrive, and the weight of them all."""
    scale = tl.load(record + _SCALE).to(tl.float32, bitcast=True)
    noise_low = tl.load(record + _NOISE_LOW).to(tl.uint32, bitcast=True)
    noise_high = tl.load(record + _NOISE_HIGH).to(tl.uint32, bitcast=True)
    lane = tl.arange(0, SCAN)
    fastest = tl.full([SCAN], -1.0, tl.float32)
    winners = lane
    totals = tl.full([SCAN], 0.0, tl.float32)
    for first in range(0, PADDED, SCAN):
        token = first + lane
        logit = tl.load(logits + token)
        weight = tl.where(_key_of(logit, token) >= cut, tl.exp((logit - best) * scale), 0.0)
        speed = weight / _waiting_time(token, noise_low, noise_high)
        winners = tl.where(speed > fastest, token, winners)
        fastest = tl.maximum(fastest, speed)
        totals += weight
    winner = tl.min(tl.where(fastest == tl.max(fastest, 0), winners, _LAST_ID), 0)
    return winner, tl.sum(totals, 0)


def draw_tokens(
    logits: torch.Tensor, vocab_size: int, rows: torch.Tensor, tokens: torch.Tensor
) -> None:
    """Fills `tokens` with each row's draw, or with its target."""
    scan = scan_width(vocab_size)
    _draw[(rows.shape[0],)](
        logits, rows, tokens, PADDED=logits.shape[1], SCAN=scan, num_warps=scan // _TOKENS_PER_WARP
    )


@triton.jit
def _draw(logits, rows, tokens, PADDED: tl.constexpr, SCAN: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    record = rows + row * ROW_FIELDS
    target = tl.load(record + _TARGET)
    if target >= 0:
        tl.store(tokens + row, target)
        return
    logits += row * PADDED

    lane = tl.arange(0, SCAN)
    highest = tl.full([SCAN], float("-inf"), tl.float32)
    leaders = lane
    for first in range(0, PADDED, SCAN):
        logit = tl.load(logits + first + lane)
        leaders = tl.where(logit > highest, first + lane, leaders)
        highest = tl.maximum(highest, logit)
    best = tl.max(highest, 0)
    best_token = tl.min(tl.where(highest == best, leaders, _LAST_ID), 0)
    is_barred = best == float("-inf")
    if is_barred | (tl.load(record + _SCALE) == 0):
        tl.store(tokens + row, tl.where(is_barred, tl.load(record + _FALLBACK), best_token))
        return

    least = best + tl.load(record + _MIN_P_GAP).to(tl.float32, bitcast=True)
    cut = _key_of(least, tl.full([], _LAST_ID, tl.int32))
    top_k = tl.load(record + _TOP_K)
    if top_k > 0:
        cut = tl.maximum(cut, _cut_of_best(logits, top_k, PADDED, SCAN))

    # Top-p without its boundary. Gumbel-max runs again among the tokens ahead of the winner, which
    # also weighs them. If they fill the nucleus the winner was outside it, and the new one is next.
    top_p = tl.load(record + _TOP_P).to(tl.float32, bitcast=True)
    winner = tl.full([], -1, tl.int32)
    nucleus = tl.full([], -1.0, tl.float32)
    is_open = winner < 0
    while is_open:
        challenger, weight = _race(logits, record, best, cut, PADDED, SCAN)
        is_inside = weight < nucleus
        nucleus = tl.where(winner < 0, top_p * weight, nucleus)
        winner = tl.where(is_inside, winner, challenger)
        cut = _key_of(tl.load(logits + winner), winner) + 1
        is_open = (top_p < 1) & (winner != best_token) & ~is_inside
    tl.store(tokens + row, winner)


def report_logprobs(
    head: torch.Tensor,
    cap: float | None,
    logits: torch.Tensor,
    rows: torch.Tensor,
    tokens: torch.Tensor,
    width: int,
) -> torch.Tensor:
    """`logits` are the head's with only the unknown tokens barred.

    Returns [rows, SCORE_FIELDS + 2 * width] words, of which rows that ask have: the token's rank,
    its logit, the logarithm of the sum of the exponentials, and then an id and a logit for each of
    the best tokens, in order of id.
    """
    num_rows, vocab_size = head.shape
    report = rows.new_empty((num_rows, SCORE_FIELDS + 2 * width))
    scan = scan_width(vocab_size)
    _report[(num_rows,)](
        head,
        logits,
        rows,
        tokens,
        report,
        report.stride(0),
        HEAD_STRIDE=head.stride(0),
        CAP=cap,
        VOCAB_SIZE=vocab_size,
        PADDED=logits.shape[1],
        SCAN=scan,
        num_warps=scan // _TOKENS_PER_WARP,
    )
    return report


@triton.jit(do_not_specialize=["report_stride"])
def _report(
    head,
    logits,
    rows,
    tokens,
    report,
    report_stride,
    HEAD_STRIDE: tl.constexpr,
    CAP: tl.constexpr,
    VOCAB_SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    SCAN: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    num_top = tl.load(rows + row * ROW_FIELDS + _NUM_TOP)
    if num_top < 0:
        return
    head += row * HEAD_STRIDE
    logits += row * PADDED
    report += row * report_stride
    chosen = tl.load(tokens + row)
    chosen_logit = read_logits(head + chosen, chosen < VOCAB_SIZE, CAP)
    chosen_key = _key_of(chosen_logit, chosen)

    lane = tl.arange(0, SCAN)
    highest = tl.full([SCAN], -3e38, tl.float32)
    totals = tl.full([SCAN], 0.0, tl.float32)
    ahead = tl.full([SCAN], 0, tl.int32)
    for first in range(0, PADDED, SCAN):
        token = first + lane
        logit = read_logits(head + token, token < VOCAB_SIZE, CAP)
        new_highest = tl.maximum(highest, logit)
        totals = totals * tl.exp(highest - new_highest) + tl.exp(logit - new_highest)
        highest = new_highest
        # The token's logit was capped apart from the row's, and must not outrank itself.
        is_ahead = (_key_of(tl.load(logits + token), token) > chosen_key) & (token != chosen)
        ahead += is_ahead.to(tl.int32)
    best = tl.max(highest, 0)
    log_total = best + tl.log(tl.sum(totals * tl.exp(highest - best), 0))
    tl.store(report, tl.sum(ahead, 0) + 1)
    tl.store(report + 1, chosen_logit.to(tl.int32, bitcast=True))
    tl.store(report + 2, log_total.to(tl.int32, bitcast=True))

    if num_top > 0:
        cut = _cut_of_best(logits, num_top, PADDED, SCAN)
        num_listed = 0
        for first in range(0, PADDED, SCAN):
            logit = tl.load(logits + first + lane)
            is_listed = _key_of(logit, first + lane) >= cut
            place = num_listed + tl.cumsum(is_listed.to(tl.int32), 0) - 1
            entry = report + _SCORE_FIELDS + 2 * place
            tl.store(entry, first + lane, is_listed)
            tl.store(entry + 1, logit.to(tl.int32, bitcast=True), is_listed)
            num_listed += tl.sum(is_listed.to(tl.int32), 0)
