"""The recurrence of a prompt, 32 rows at a time on the tensor cores (the chunked form).

Within a tile, with d[i, j] the decay from row j to row i and S the matrix before the tile:

    updates = solver @ (values - d[:, start] * keys @ S)     in Mamba2, steps * values
    answers = d[:, start] * queries @ S + scores @ updates
    S = d[end, start] * S + (d[end, :] * keys).T @ updates

`scores` is d * (queries @ keys.T), and `solver` is the inverse of 1 + beta * d * (keys @ keys.T)
below the diagonal, times beta. Neither needs S, so one kernel makes them for all tiles at once, and
a second goes through each sequence's tiles in order.

Both are triangular, so their part for a run of rows is what that run alone would give. Tiles are
therefore fixed on the step's rows, wherever sequences begin and checkpoints fall.
"""

import torch
import triton
import triton.language as tl

from ebbtide.backends.cuda.kernels.common import ceil_div, dot
from ebbtide.backends.cuda.kernels.recurrent.layout import (
    Chunks,
    Layer,
    block_at,
    blocks_of,
    gates_of,
    load_matrix,
    matrix_places,
    rows_of,
    stop_at,
    stops_of,
)

TILE_ROWS = 32
_ROWS = tl.constexpr(TILE_ROWS)
_LEVELS = tl.constexpr(TILE_ROWS.bit_length() - 1)
_TILE_ELEMENTS = 4096  # of a head's matrix
_MOST_PROGRAMS = 16  # for the chunks; with the heads, that is several waves
# Nothing outlasts a faster decay, and the sums of logarithms keep their precision.
_LEAST_LOG_DECAY = tl.constexpr(-40.0)


def scan(
    projected: torch.Tensor, mixed: torch.Tensor, layer: Layer, chunks: Chunks, out: torch.Tensor
) -> None:
    """Fills the scanned chunks' final rows of `out`, and stores their matrices at each stop."""
    sizes, num_rows = layer.sizes, projected.shape[0]
    tiles = ceil_div(num_rows, TILE_ROWS), sizes.num_heads
    gates = mixed.new_empty((*tiles, 2, TILE_ROWS), dtype=torch.float32)
    scores = mixed.new_empty((*tiles, TILE_ROWS, TILE_ROWS))
    solvers = torch.empty_like(scores) if sizes.is_delta else None
    _prepare_tiles[tiles](
        projected,
        mixed,
        layer.decay_rates,
        layer.step_bias,
        chunks.counts,
        chunks.of_row,
        gates,
        scores,
        solvers,
        num_rows,
        SIZES=sizes,
    )
    values = sizes.value_tile(_TILE_ELEMENTS)
    num_programs = min(chunks.num_programs, _MOST_PROGRAMS)
    _scan[(ceil_div(sizes.value_size, values), sizes.num_heads, num_programs)](
        mixed,
        gates,
        scores,
        solvers,
        layer.states,
        chunks.counts,
        chunks.records,
        chunks.stops,
        out,
        SIZES=sizes,
        PAGES=layer.pages,
        VALUES=values,
        num_stages=2,
    )


@triton.jit
def _queries_and_keys(mixed, row, inside, head, SIZES: tl.constexpr):
    key = tl.arange(0, SIZES.key_tile)[None, :]
    places = mixed + row[:, None] * SIZES.channels + head // SIZES.heads_per_key * SIZES.key_size
    is_read = inside[:, None] & (key < SIZES.key_size)
    queries = tl.load(places + SIZES.queries_at + key, is_read, 0.0)
    return queries, tl.load(places + SIZES.keys_at + key, is_read, 0.0)


@triton.jit(do_not_specialize=["num_rows"])
def _prepare_tiles(
    projected,
    mixed,
    decay_rates,
    step_bias,
    counts,
    chunk_of_row,
    gates,
    scores,
    solvers,
    num_rows,
    SIZES: tl.constexpr,
):
    """A NaN of one sequence must not reach another's rows, which zero times it would."""
    tile, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    index = tl.arange(0, _ROWS)
    row = tile * _ROWS + index
    listed = tl.load(chunk_of_row + row, row < num_rows, 0)
    inside = (listed > 0) & (listed <= tl.load(counts + 1))
    if tl.max(inside.to(tl.int32), 0) == 0:
        return
    inputs = projected + row * SIZES.input_width
    log_decay, factor = gates_of(inputs, decay_rates, step_bias, head, inside, SIZES)
    log_decay = tl.where(log_decay > _LEAST_LOG_DECAY, log_decay, _LEAST_LOG_DECAY)
    summed = tl.cumsum(tl.where(inside, log_decay, 0.0), 0)
    own = tile * SIZES.num_heads + head
    tl.store(gates + own * 2 * _ROWS + index, summed)
    tl.store(gates + (own * 2 + 1) * _ROWS + index, factor)

    later, earlier = index[:, None], index[None, :]
    decays = tl.exp(tl.minimum(summed[:, None] - summed[None, :], 0.0))
    queries, keys = _queries_and_keys(mixed, row, inside, head, SIZES)
    zeros = tl.full([_ROWS, _ROWS], 0.0, tl.float32)
    places = own * _ROWS * _ROWS + later * _ROWS + earlier
    products = tl.where(later >= earlier, dot(queries, tl.trans(keys), zeros) * decays, 0.0)
    tl.store(scores + places, products.to(scores.dtype.element_ty))

    if solvers is not None:
        overlaps = dot(keys, tl.trans(keys), zeros) * decays * factor[:, None]
        overlaps = tl.where((later > earlier) & (overlaps == overlaps), overlaps, 0.0)
        # The inverses of diagonal blocks of 2, 4, ... rows, each from those of its two halves.
        # Summing powers would take as many products, and loses every digit when keys are alike.
        apart = later ^ earlier
        inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -overlaps, 0.0))
        for level in tl.static_range(1, _LEVELS):
            corners = tl.where(apart >> level == 1, overlaps, 0.0)
            half = tl.dot(inverse, corners, input_precision="tf32x3")
            inverse -= tl.dot(half, inverse, input_precision="tf32x3")
        solver = tl.where(later >= earlier, inverse * factor[None, :], 0.0)
        tl.store(solvers + places, solver.to(solvers.dtype.element_ty))


@triton.jit
def _scan(
    mixed,
    gates,
    scores,
    solvers,
    states,
    counts,
    records,
    stops,
    out,
    SIZES: tl.constexpr,
    PAGES: tl.constexpr,
    VALUES: tl.constexpr,
):
    """The matrix is [values, keys], so all is transposed. Left operands stay in registers."""
    value = tl.program_id(0) * VALUES + tl.arange(0, VALUES)
    head = tl.program_id(1)
    key = tl.arange(0, SIZES.key_tile)
    tensors = mixed, gates, scores, out
    for chunk in range(tl.program_id(2), tl.load(counts + 1), tl.num_programs(2)):
        start, _end, _drafts_end = rows_of(records, chunk)
        source, _target, num_replayed = blocks_of(records, chunk)
        first_stop, end_stop = stops_of(records, chunk)
        from_block = block_at(states, source, PAGES)
        matrix = load_matrix(from_block, source >= 0, num_replayed, head, value, key, SIZES)
        for index in range(first_stop, end_stop):
            stop, block = stop_at(stops, index)
            num_tiles = tl.where(stop > start, (stop - 1) // _ROWS - start // _ROWS + 1, 0)
            for offset in range(num_tiles):
                tile = start // _ROWS + offset
                matrix = _take_tile(matrix, tile, start, stop, head, value, tensors, solvers, SIZES)
            places, inside = matrix_places(head, value, key, SIZES)
            tl.store(block_at(states, block, PAGES) + places, matrix, inside)
            start = stop


@triton.jit
def _take_tile(matrix, tile, start, stop, head, value, tensors, solvers, SIZES: tl.constexpr):
    """Takes in the tile's rows from `start` up to `stop`, and stores their answers."""
    mixed, gates, scores, out = tensors
    dtype: tl.constexpr = mixed.dtype.element_ty
    index = tl.arange(0, _ROWS)
    first, end = tl.maximum(start - tile * _ROWS, 0), tl.minimum(stop - tile * _ROWS, _ROWS)
    inside = (index >= first) & (index < end)
    row = tile.to(tl.int64) * _ROWS + index
    own = tile.to(tl.int64) * SIZES.num_heads + head

    sums = gates + own * 2 * _ROWS
    before, last = tl.load(sums + first - 1, first > 0, 0.0), tl.load(sums + end - 1)
    summed = tl.load(sums + index)
    since_start = tl.where(inside, tl.exp(summed - before), 0.0)[None, :]
    until_end = tl.where(inside, tl.exp(last - summed), 0.0)[None, :]

    queries, keys = _queries_and_keys(mixed, row, inside, head, SIZES)
    column = (head * SIZES.value_size + value)[:, None]
    is_value = (value < SIZES.value_size)[:, None] & inside[None, :]
    values = tl.load(
        mixed + row[None, :] * SIZES.channels + SIZES.values_at + column, is_value, 0.0
    )
    # Whole lines are loaded, since a mask that changes along them would load element by element.
    square = own * _ROWS * _ROWS + index[None, :] * _ROWS + index[:, None]
    in_square = inside[:, None] & inside[None, :]
    zeros = tl.full(values.shape, 0.0, tl.float32)

    rounded = matrix.to(dtype)
    if solvers is None:
        updates = values.to(tl.float32) * tl.load(sums + _ROWS + index, inside, 0.0)[None, :]
    else:
        news = values.to(tl.float32) - dot(rounded, tl.trans(keys), zeros) * since_start
        solver = tl.load(solvers + square)
        updates = dot(news.to(dtype), tl.where(in_square, solver, tl.zeros_like(solver)), zeros)
    score = tl.load(scores + square)
    answers = dot(rounded, tl.trans(queries), zeros) * since_start
    answers = dot(updates.to(dtype), tl.where(in_square, score, tl.zeros_like(score)), answers)
    tl.store(out + row[None, :] * SIZES.width + column, answers, is_value)
    return dot((updates * until_end).to(dtype), keys, matrix * tl.exp(last - before))
