"""The recurrence token by token, for decodes, drafts and other short chunks.

A program holds some rows of one head's matrix in registers, so memory sees one read and one write
of the state. A row of it is contiguous, and sums along it stay within a warp.
"""

import torch
import triton
import triton.language as tl

from ebbtide.backends.cuda.kernels.common import ceil_div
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

_TILE_ELEMENTS = 4096  # 32 registers of each thread


def recur(
    projected: torch.Tensor, mixed: torch.Tensor, layer: Layer, chunks: Chunks, out: torch.Tensor
) -> None:
    """Fills the rows of `out`, float32 of [rows, width], that `scan` leaves."""
    sizes = layer.sizes
    values = sizes.value_tile(_TILE_ELEMENTS)
    _recur[(ceil_div(sizes.value_size, values), sizes.num_heads, chunks.num_programs)](
        projected,
        mixed,
        layer.states,
        layer.decay_rates,
        layer.step_bias,
        chunks.counts,
        chunks.records,
        chunks.stops,
        out,
        SIZES=sizes,
        PAGES=layer.pages,
        VALUES=values,
        num_stages=1,
    )


@triton.jit
def _recur(
    projected,
    mixed,
    states,
    decay_rates,
    step_bias,
    counts,
    records,
    stops,
    out,
    SIZES: tl.constexpr,
    PAGES: tl.constexpr,
    VALUES: tl.constexpr,
):
    value = tl.program_id(0) * VALUES + tl.arange(0, VALUES)
    head = tl.program_id(1)
    key = tl.arange(0, SIZES.key_tile)
    places, inside = matrix_places(head, value, key, SIZES)
    tensors = projected, mixed, decay_rates, step_bias, out
    for chunk in range(tl.program_id(2), tl.load(counts), tl.num_programs(2)):
        start, end, drafts_end = rows_of(records, chunk)
        source, target, num_replayed = blocks_of(records, chunk)
        first_stop, end_stop = stops_of(records, chunk)
        if chunk < tl.load(counts + 1):  # only its drafts are left, and they start from its target
            source = tl.where(drafts_end > end, target, -1)
            num_replayed *= 0
            first_stop = end_stop
        from_block = block_at(states, source, PAGES)
        matrix = load_matrix(from_block, source >= 0, num_replayed, head, value, key, SIZES)

        for index in range(first_stop, end_stop):
            stop, block = stop_at(stops, index)
            for offset in range(stop - start):
                matrix, _update = _advance(matrix, start + offset, head, value, key, tensors, SIZES)
            tl.store(block_at(states, block, PAGES) + places, matrix, inside)
            start = stop

        updates_at = SIZES.log_at + SIZES.logged_updates_at + head * SIZES.value_size
        updates = block_at(states, target, PAGES) + updates_at + value
        for draft in range(drafts_end - end):
            matrix, update = _advance(matrix, end + draft, head, value, key, tensors, SIZES)
            tl.store(updates + draft * SIZES.log_stride, update, value < SIZES.value_size)


@triton.jit
def _advance(matrix, row, head, value, key, tensors, SIZES: tl.constexpr):
    """Takes one token in, and stores the answer to its query."""
    projected, mixed, decay_rates, step_bias, out = tensors
    row = row.to(tl.int64)
    is_key, is_value = key < SIZES.key_size, value < SIZES.value_size
    of_key_head = mixed + row * SIZES.channels + head // SIZES.heads_per_key * SIZES.key_size + key
    column = head * SIZES.value_size + value
    query = tl.load(of_key_head + SIZES.queries_at, is_key, 0.0).to(tl.float32)
    keys = tl.load(of_key_head + SIZES.keys_at, is_key, 0.0).to(tl.float32)
    values = tl.load(mixed + row * SIZES.channels + SIZES.values_at + column, is_value, 0.0)
    inputs = projected + row * SIZES.input_width
    log_decay, factor = gates_of(inputs, decay_rates, step_bias, head, row >= 0, SIZES)

    matrix *= tl.exp(log_decay)
    update = values.to(tl.float32)
    if SIZES.is_delta:
        update -= tl.sum(matrix * keys[None, :], 1)
    update *= factor
    matrix += update[:, None] * keys[None, :]
    tl.store(out + row * SIZES.width + column, tl.sum(matrix * query[None, :], 1), is_value)
    return matrix, update
