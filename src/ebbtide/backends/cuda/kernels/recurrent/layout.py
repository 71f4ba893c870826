"""Where a recurrent layer's values lie: in its input, in a block of state, and in a step's records.

One layer's part of a block is float32, and has the size that `StateShape.cache` gives it:

    the convolution's last inputs   [conv_size - 1][channel], the oldest first
    the matrices                    [head][value][key]
    a log row for each draft        the convolution's inputs, the keys, the updates, the decays
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ebbtide.backends.cuda.kernels.common import dot_size
from ebbtide.ops.recurrent import GatedDeltaNet, Mamba2, Recurrent
from ebbtide.types.sizes import round_up

MAX_KEY_SIZE = 256
# A chunk is eight int32: first row, the row after its last final one, drafts, source, target,
# replayed rows, first stop, and the stop after its last. A stop is two: the row before which the
# state is stored, and the block that takes it. A chunk's last stop is its target's.
CHUNK_FIELDS = 8
STOP_FIELDS = 2

_CHUNK_FIELDS = tl.constexpr(CHUNK_FIELDS)
_STOP_FIELDS = tl.constexpr(STOP_FIELDS)
_LINE_FLOATS = 16


class Chunks(NamedTuple):
    """A step's sequences. Those that `scan` takes come first. All zeros is a step of padding."""

    counts: torch.Tensor  # of all the chunks, and of those that are scanned
    records: torch.Tensor
    stops: torch.Tensor
    of_row: torch.Tensor  # [rows] one more than the index of its chunk, or 0 in padding
    num_programs: int  # that share the chunks out, so that no launch follows their number


class Pages(NamedTuple):
    """Where a block begins, in floats. A constant of the kernels."""

    blocks_per_page: int
    page_floats: int
    block_floats: int


class Sizes(NamedTuple):
    """A constant of the kernels. Names that end in `_at` are offsets, in elements."""

    is_delta: bool
    is_mamba: bool
    conv_size: int
    num_heads: int
    heads_per_key: int
    key_size: int
    key_tile: int
    key_width: int
    value_size: int
    width: int
    channels: int
    # In a row of the op's input.
    input_width: int
    channels_at: int
    gates_at: int
    betas_at: int
    steps_at: int
    # In a row of the convolution's result.
    queries_at: int
    keys_at: int
    values_at: int
    # In a layer's part of a block, and then in a row of its log.
    channel_stride: int
    matrices_at: int
    log_at: int
    log_stride: int
    logged_updates_at: int
    logged_decays_at: int
    least_step: float
    most_step: float

    @classmethod
    def of(cls, op: Recurrent) -> "Sizes":
        shape, is_mamba = op.shape, isinstance(op, Mamba2)
        keys, values, channels = shape.key_width, shape.value_width, shape.num_channels
        channel_stride = round_up(channels, _LINE_FLOATS)
        logged_updates_at = channel_stride + round_up(keys, _LINE_FLOATS)
        least_step, most_step = op.step_limits if isinstance(op, Mamba2) else (0.0, 0.0)
        return cls(
            is_delta=isinstance(op, GatedDeltaNet),
            is_mamba=is_mamba,
            conv_size=shape.conv_size,
            num_heads=shape.num_heads,
            heads_per_key=shape.num_heads // max(shape.num_key_heads, 1),
            key_size=shape.key_size,
            key_tile=dot_size(shape.key_size),
            key_width=keys,
            value_size=shape.value_size,
            width=values,
            channels=channels,
            input_width=op.projected.width,
            channels_at=values if is_mamba else 0,
            gates_at=0 if is_mamba else channels,
            betas_at=channels + values,
            steps_at=op.projected.width - shape.num_heads,
            queries_at=values + keys if is_mamba else 0,
            keys_at=values if is_mamba else keys,
            values_at=0 if is_mamba else 2 * keys,
            channel_stride=channel_stride,
            matrices_at=(shape.conv_size - 1) * channel_stride,
            log_at=op.cache.state_bytes // 4,
            log_stride=op.cache.draft_row_bytes // 4,
            logged_updates_at=logged_updates_at,
            logged_decays_at=logged_updates_at + round_up(values, _LINE_FLOATS),
            least_step=float(least_step),
            most_step=min(float(most_step), torch.finfo(torch.float32).max),
        )

    def value_tile(self, most_elements: int) -> int:
        """The rows of a head's matrix that one program holds."""
        return dot_size(min(self.value_size, most_elements // self.key_tile))


class Layer(NamedTuple):
    sizes: Sizes
    pages: Pages
    # This layer's part of block 0. Only its address is used, and most behind it is not mapped.
    states: torch.Tensor
    conv: torch.Tensor  # the op's parameters, in float32
    conv_bias: torch.Tensor | None
    decay_rates: torch.Tensor | None
    step_bias: torch.Tensor | None


@triton.jit
def only_if(condition, mask):
    """The interpreter would spread a scalar `condition` as integers, which no load takes."""
    return (mask & condition) != 0


@triton.jit
def block_at(states, block, PAGES: tl.constexpr):
    """A negative block gives the address of block 0, which must then be masked."""
    block = tl.maximum(block, 0)
    page = (block // PAGES.blocks_per_page).to(tl.int64)
    place = (block % PAGES.blocks_per_page).to(tl.int64)
    return states + page * PAGES.page_floats + place * PAGES.block_floats


@triton.jit
def rows_of(records, chunk):
    """Its first row, the end of its final rows, and the end of its drafts."""
    record = records + chunk * _CHUNK_FIELDS
    end = tl.load(record + 1)
    return tl.load(record), end, end + tl.load(record + 2)


@triton.jit
def blocks_of(records, chunk):
    """Its source, its target, and the rows of the source's log that apply first."""
    record = records + chunk * _CHUNK_FIELDS
    return tl.load(record + 3), tl.load(record + 4), tl.load(record + 5)


@triton.jit
def stops_of(records, chunk):
    record = records + chunk * _CHUNK_FIELDS
    return tl.load(record + 6), tl.load(record + 7)


@triton.jit
def stop_at(stops, index):
    return tl.load(stops + index * _STOP_FIELDS), tl.load(stops + index * _STOP_FIELDS + 1)


@triton.jit
def gates_of(inputs, decay_rates, step_bias, head, inside, SIZES: tl.constexpr):
    """The logarithm of a head's decay, and the factor of its update. `inputs` points at rows."""
    x = tl.load(inputs + SIZES.steps_at + head, inside, 0.0).to(tl.float32)
    x += tl.load(step_bias + head)
    small = tl.exp(-tl.abs(x))
    # 1 + small would round away most of a small step, and those are what a long memory is made of.
    series = small * (1.0 - small * (0.5 - small / 3.0))
    step = tl.maximum(x, 0.0) + tl.where(small < 0.02, series, tl.log(1.0 + small))
    if SIZES.is_delta:
        beta = tl.load(inputs + SIZES.betas_at + head, inside, 0.0).to(tl.float32)
        factor = 1.0 / (1.0 + tl.exp(-beta))
    else:
        step = tl.minimum(tl.maximum(step, SIZES.least_step), SIZES.most_step)
        factor = step
    return tl.load(decay_rates + head) * step, factor


@triton.jit
def matrix_places(head, value, key, SIZES: tl.constexpr):
    """The offsets of [values, keys] of a head's matrix, and which of them exist."""
    lines = (head * SIZES.value_size + value[:, None]) * SIZES.key_size
    inside = (value < SIZES.value_size)[:, None] & (key < SIZES.key_size)[None, :]
    return SIZES.matrices_at + lines + key[None, :], inside


@triton.jit
def load_matrix(block, exists, num_replayed, head, value, key, SIZES: tl.constexpr):
    """With the accepted rows of the block's log applied."""
    places, inside = matrix_places(head, value, key, SIZES)
    matrix = tl.load(block + places, only_if(exists, inside), 0.0)
    keys_at = SIZES.channel_stride + head // SIZES.heads_per_key * SIZES.key_size
    updates_at = SIZES.logged_updates_at + head * SIZES.value_size
    for index in tl.range(num_replayed, num_stages=1):
        logged = block + SIZES.log_at + index * SIZES.log_stride
        keys = tl.load(logged + keys_at + key, key < SIZES.key_size, 0.0)
        update = tl.load(logged + updates_at + value, value < SIZES.value_size, 0.0)
        decay = tl.load(logged + SIZES.logged_decays_at + head)
        matrix = matrix * decay + update[:, None] * keys[None, :]
    tl.debug_barrier()  # all of the program's threads have read before any writes there
    return matrix
