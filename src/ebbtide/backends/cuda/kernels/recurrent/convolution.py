"""The causal convolution, and the keeping of what later steps need of this one's inputs."""

import torch
import triton
import triton.language as tl

from ebbtide.backends.cuda.kernels.common import activate, ceil_div, power_of_two
from ebbtide.backends.cuda.kernels.recurrent.layout import (
    Chunks,
    Layer,
    block_at,
    blocks_of,
    gates_of,
    only_if,
    rows_of,
    stop_at,
    stops_of,
)

_TILE_ELEMENTS = 1024
_RUN = 128  # channels, where no head has to lie in one program
_KEPT_COLUMNS = 512


def convolve(projected: torch.Tensor, layer: Layer, chunks: Chunks) -> torch.Tensor:
    """Returns [rows, channels] after SiLU and any norms, or LFM2's gated result."""
    sizes, num_rows = layer.sizes, projected.shape[0]
    mixed = projected.new_empty((num_rows, sizes.channels))
    run = sizes.key_size if sizes.is_delta else _RUN
    columns = power_of_two(run)
    rows = _TILE_ELEMENTS // columns
    _convolve[(ceil_div(num_rows, rows), ceil_div(sizes.channels, run))](
        projected,
        layer.states,
        layer.conv,
        layer.conv_bias,
        chunks.records,
        chunks.of_row,
        mixed,
        num_rows,
        SIZES=sizes,
        PAGES=layer.pages,
        RUN=run,
        ROWS=rows,
        COLUMNS=columns,
    )
    return mixed


@triton.jit(do_not_specialize=["num_rows"])
def _convolve(
    projected,
    states,
    taps,
    bias,
    records,
    chunk_of_row,
    mixed,
    num_rows,
    SIZES: tl.constexpr,
    PAGES: tl.constexpr,
    RUN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    channel = tl.program_id(1) * RUN + column
    is_channel = (column < RUN) & (channel < SIZES.channels)
    listed = tl.load(chunk_of_row + row, row < num_rows, 0)
    inside = (listed > 0) & is_channel
    chunk = tl.maximum(listed - 1, 0)

    x = tl.full([ROWS, COLUMNS], 0.0, tl.float32)
    if bias is not None:
        x += tl.load(bias + channel, is_channel, 0.0)
    TAPS: tl.constexpr = SIZES.conv_size
    for tap in tl.static_range(TAPS):
        earlier = row - (SIZES.conv_size - 1 - tap)
        inputs = _inputs(projected, states, records, chunk, earlier, channel, inside, SIZES, PAGES)
        x += inputs * tl.load(taps + channel * SIZES.conv_size + tap, is_channel, 0.0)

    row = row.to(tl.int64)
    if SIZES.key_size == 0:
        gates = projected + row * SIZES.input_width + SIZES.width + channel
        x *= tl.load(gates, inside, 0.0).to(tl.float32)
    else:
        x = activate(x, "silu")
    if SIZES.is_delta:
        first = tl.program_id(1) * RUN
        shrink = tl.rsqrt(tl.sum(x * x, 1)[:, None] + 1e-6)
        shrink *= tl.where(first < SIZES.keys_at, SIZES.key_size**-0.5, 1.0)
        x = tl.where(first < SIZES.values_at, x * shrink, x)
    tl.store(mixed + row * SIZES.channels + channel, x.to(mixed.dtype.element_ty), inside)


@triton.jit
def _inputs(
    projected,
    states,
    records,
    chunk,
    row,
    channel,
    inside,
    SIZES: tl.constexpr,
    PAGES: tl.constexpr,
):
    """The convolution's inputs at rows that may lie before the chunk, and so in its source."""
    first_row, _, _ = rows_of(records, chunk)
    source, _, num_replayed = blocks_of(records, chunk)
    logged = num_replayed + row - first_row
    in_log = SIZES.log_at + logged * SIZES.log_stride
    kept_at = tl.where(logged >= 0, in_log, (SIZES.conv_size - 1 + logged) * SIZES.channel_stride)
    is_kept = only_if(source >= 0, inside & (row < first_row))
    kept = tl.load(block_at(states, source, PAGES) + kept_at + channel, is_kept, 0.0)
    return kept + _own_inputs(projected, row, channel, inside & (row >= first_row), SIZES)


@triton.jit
def _own_inputs(projected, row, channel, inside, SIZES: tl.constexpr):
    places = projected + row.to(tl.int64) * SIZES.input_width + SIZES.channels_at + channel
    x = tl.load(places, inside, 0.0).to(tl.float32)
    if SIZES.key_size == 0:
        x *= tl.load(places + 2 * SIZES.width, inside, 0.0).to(tl.float32)
    return x


def keep_inputs(projected: torch.Tensor, mixed: torch.Tensor, layer: Layer, chunks: Chunks) -> None:
    """Stores the last inputs at each stop, and all of the drafts' log but their updates."""
    sizes = layer.sizes
    _keep_inputs[(ceil_div(sizes.channels, _KEPT_COLUMNS), chunks.num_programs)](
        projected,
        mixed,
        layer.states,
        layer.decay_rates,
        layer.step_bias,
        chunks.counts,
        chunks.records,
        chunks.stops,
        SIZES=sizes,
        PAGES=layer.pages,
        TAPS=power_of_two(max(sizes.conv_size - 1, 1)),
        COLUMNS=_KEPT_COLUMNS,
        num_stages=1,
    )


@triton.jit
def _keep_inputs(
    projected,
    mixed,
    states,
    decay_rates,
    step_bias,
    counts,
    records,
    stops,
    SIZES: tl.constexpr,
    PAGES: tl.constexpr,
    TAPS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    channel = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    is_channel = channel < SIZES.channels
    tap = tl.arange(0, TAPS)[:, None]
    inside = (tap < SIZES.conv_size - 1) & is_channel[None, :]
    for chunk in range(tl.program_id(1), tl.load(counts), tl.num_programs(1)):
        first_stop, end_stop = stops_of(records, chunk)
        for index in range(first_stop, end_stop):
            stop, block = stop_at(stops, index)
            last_rows = stop - (SIZES.conv_size - 1) + tap
            last = _inputs(
                projected, states, records, chunk, last_rows, channel[None, :], inside, SIZES, PAGES
            )
            tl.debug_barrier()  # the inputs move up within the block, between threads
            places = tap * SIZES.channel_stride + channel[None, :]
            tl.store(block_at(states, block, PAGES) + places, last, inside)

        _first_row, end, drafts_end = rows_of(records, chunk)
        _source, target, _num_replayed = blocks_of(records, chunk)
        for draft in range(drafts_end - end):
            row = (end + draft).to(tl.int64)
            logged = block_at(states, target, PAGES) + SIZES.log_at + draft * SIZES.log_stride
            inputs = _own_inputs(projected, row, channel, is_channel, SIZES)
            tl.store(logged + channel, inputs, is_channel)
            if SIZES.key_size > 0:
                is_key = channel < SIZES.key_width
                keys = tl.load(mixed + row * SIZES.channels + SIZES.keys_at + channel, is_key, 0.0)
                tl.store(logged + SIZES.channel_stride + channel, keys.to(tl.float32), is_key)
                is_head = channel < SIZES.num_heads
                head = tl.where(is_head, channel, 0)
                own = projected + row * SIZES.input_width
                log_decay, _factor = gates_of(own, decay_rates, step_bias, head, is_head, SIZES)
                tl.store(logged + SIZES.logged_decays_at + head, tl.exp(log_decay), is_head)
