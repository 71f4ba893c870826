"""Adds each row's own LoRA adapter to a product: x times A (shrink), and that times B (expand).

A row names its adapter by the address of its memory, or by 0. So one graph serves any adapters, of
any ranks, and those that are loaded later. That memory has:

    int32 [matrices + 1]   where each matrix's chunks start, in records from the address
    int64 [chunks, 8]      the records: where A and B lie, in bytes from the address; the first
                           output, and the end; the scale, as the bits of a float32
    floats                 for each chunk, A as [16, inputs] and B as [outputs, 16]

A chunk is 16 of a module's rank. Of each 16 rows, the first with an adapter takes all that have it.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ebbtide.backends.cuda.kernels.common import ceil_div, dot
from ebbtide.config.lora import MAX_LORA_RANK

CHUNK_RANK = 16
RECORD_WORDS = 8
MAX_CHUNKS = 4 * MAX_LORA_RANK // CHUNK_RANK  # of one matrix, which may fuse four modules

_SHRUNK_ROWS = 8192  # at a time, over all splits
SCRATCH_BYTES = 4 * _SHRUNK_ROWS * MAX_CHUNKS * CHUNK_RANK

_TILE = 16
_SHRINK_INPUTS, _EXPAND_OUTPUTS = 256, 128
_PROGRAMS = 512  # to aim for, if each tile of rows has one adapter
_MOST_SPLITS, _LEAST_SPLIT_INPUTS = 8, 512
_MOST_LANES = 4  # programs among which a matrix's chunks are shared out

_ROWS, _RANK = tl.constexpr(_TILE), tl.constexpr(CHUNK_RANK)
_RECORD_WORDS, _MAX_CHUNKS = tl.constexpr(RECORD_WORDS), tl.constexpr(MAX_CHUNKS)


class Adapted(NamedTuple):
    addresses: torch.Tensor  # [rows] int64
    matrix: int  # its number; the same matrix of the next expert has that plus 2

    def of_rows(self, rows: slice) -> "Adapted":
        return Adapted(self.addresses[rows], self.matrix)


def add_adapters(
    x: torch.Tensor,
    sums: torch.Tensor,
    adapted: Adapted,
    *,
    experts: torch.Tensor | None = None,
    num_tokens: int = 0,
    scale: float = 1.0,
) -> None:
    """`sums` is [rows or pairs, outputs]. For embeddings, `x` has ids below `num_tokens`."""
    num_rows, width = sums.shape
    dtype, num_inputs = (sums.dtype, num_tokens) if num_tokens else (x.dtype, x.shape[1])
    share = max(_PROGRAMS // ceil_div(num_rows, _TILE), 1)
    most_splits = 1 if num_tokens else min(num_inputs // _LEAST_SPLIT_INPUTS, _MOST_SPLITS)
    num_splits = max(min(share, most_splits), 1)
    step = min(num_rows, _SHRUNK_ROWS // num_splits // _TILE * _TILE)
    shrunk = sums.new_empty((num_splits, step, MAX_CHUNKS * CHUNK_RANK), dtype=torch.float32)
    lanes = max(min(share // num_splits, num_inputs // _LEAST_SPLIT_INPUTS, _MOST_LANES), 1)
    for first in range(0, num_rows, step):
        count = min(step, num_rows - first)
        rows = adapted.addresses, experts, adapted.matrix, first, first + count
        repeats = num_rows // adapted.addresses.shape[0]
        _shrink[(count, num_splits, lanes)](
            x,
            shrunk,
            *rows,
            repeats,
            num_rows // x.shape[0],
            num_inputs,
            float(scale),
            TYPE=getattr(tl, str(dtype).removeprefix("torch.")),
            IS_TABLE=bool(num_tokens),
            INPUTS=_SHRINK_INPUTS,
        )
        _expand[(count, min(share, ceil_div(width, _EXPAND_OUTPUTS)))](
            shrunk,
            sums,
            *rows,
            repeats,
            num_splits,
            width,
            TYPE=getattr(tl, str(dtype).removeprefix("torch.")),
            OUTPUTS=_EXPAND_OUTPUTS,
            maxnreg=128,  # left to itself, ptxas stops at 64 and spills
        )


@triton.jit
def _own_work(addresses, experts, matrix, first_row, end_row, repeats):
    """This program's rows, their adapter, and its chunks of the matrix: none, if it has no rows."""
    leader = first_row + tl.program_id(0)
    row = leader // _ROWS * _ROWS + tl.arange(0, _ROWS)
    address = tl.load(addresses + leader // repeats)
    is_own = tl.load(addresses + row // repeats, row < end_row, 0) == address
    if experts is not None:
        expert = tl.load(experts + leader)
        is_own &= tl.load(experts + row, row < end_row, -1) == expert
        matrix += 2 * expert
    has_work = (address != 0) & (tl.min(tl.where(is_own, row, end_row), 0) == leader)
    starts = address.to(tl.pointer_type(tl.int32)) + matrix
    first_chunk = tl.load(starts, has_work, 0)
    num_chunks = tl.load(starts + 1, has_work, 0) - first_chunk
    records = address.to(tl.pointer_type(tl.int64)) + first_chunk * _RECORD_WORDS
    return row, is_own, address, records, num_chunks


@triton.jit
def _floats_at(address, TYPE: tl.constexpr):
    return tl.multiple_of(address.to(tl.pointer_type(TYPE)), 16)


@triton.jit(do_not_specialize=["matrix", "first_row", "end_row", "repeats", "pairs_per_row"])
def _shrink(
    x,
    shrunk,
    addresses,
    experts,
    matrix,
    first_row,
    end_row,
    repeats,
    pairs_per_row,
    num_inputs,
    scale,
    TYPE: tl.constexpr,
    IS_TABLE: tl.constexpr,
    INPUTS: tl.constexpr,
):
    row, is_own, address, records, num_chunks = _own_work(
        addresses, experts, matrix, first_row, end_row, repeats
    )
    split, num_splits = tl.program_id(1), tl.num_programs(1)
    rank, across = tl.arange(0, _RANK), tl.arange(0, INPUTS)[None, :]
    num_turns = (num_inputs + INPUTS - 1) // INPUTS
    place = split * tl.num_programs(0) + row - first_row
    for chunk in range(tl.program_id(2), num_chunks, tl.num_programs(2)):
        record = records + chunk * _RECORD_WORDS
        a = _floats_at(address + tl.load(record), TYPE)
        if IS_TABLE:
            token = tl.load(x + row, is_own, 0)[:, None]
            total = tl.load(a + rank[None, :] * num_inputs + token).to(tl.float32)
        else:
            inputs_at = x + (row // pairs_per_row).to(tl.int64)[:, None] * num_inputs + across
            total = tl.full([_ROWS, _RANK], 0.0, tl.float32)
            first_turn = split * num_turns // num_splits
            for turn in range(first_turn, (split + 1) * num_turns // num_splits):
                is_input = turn * INPUTS + across < num_inputs
                inputs = tl.load(inputs_at + turn * INPUTS, is_own[:, None] & is_input, 0.0)
                at = a + rank[:, None] * num_inputs + turn * INPUTS + across
                total = dot(inputs, tl.trans(tl.load(at, is_input, 0.0)), total)
        total *= scale * tl.load(record + 4).to(tl.int32).to(tl.float32, bitcast=True)
        out = shrunk + (place[:, None] * _MAX_CHUNKS + chunk) * _RANK + rank[None, :]
        tl.store(out, total, is_own[:, None])


@triton.jit(do_not_specialize=["matrix", "first_row", "end_row", "repeats", "num_splits"])
def _expand(
    shrunk,
    sums,
    addresses,
    experts,
    matrix,
    first_row,
    end_row,
    repeats,
    num_splits,
    width,
    TYPE: tl.constexpr,
    OUTPUTS: tl.constexpr,
):
    row, is_own, address, records, num_chunks = _own_work(
        addresses, experts, matrix, first_row, end_row, repeats
    )
    if num_chunks == 0:
        return
    rank = tl.arange(0, _RANK)[None, :]
    for start in range(tl.program_id(1) * OUTPUTS, width, tl.num_programs(1) * OUTPUTS):
        output = start + tl.arange(0, OUTPUTS)
        total = tl.full([_ROWS, OUTPUTS], 0.0, tl.float32)
        for chunk in range(num_chunks):
            record = records + chunk * _RECORD_WORDS
            first, end = tl.load(record + 2), tl.load(record + 3)
            if (first < start + OUTPUTS) & (start < end):
                low = tl.full([_ROWS, _RANK], 0.0, tl.float32)
                for split in range(num_splits):
                    place = split * tl.num_programs(0) + row[:, None] - first_row
                    at = shrunk + (place * _MAX_CHUNKS + chunk) * _RANK + rank
                    low += tl.load(at, is_own[:, None], 0.0)
                b = _floats_at(address + tl.load(record + 1), TYPE)
                is_output = ((output >= first) & (output < end))[:, None]
                weights = tl.load(b + (output - first)[:, None] * _RANK + rank, is_output, 0.0)
                total = dot(low.to(TYPE), tl.trans(weights), total)
        targets = sums + row.to(tl.int64)[:, None] * width + output[None, :]
        inside = is_own[:, None] & (output < width)[None, :]
        total += tl.load(targets, inside, 0.0).to(tl.float32)
        tl.store(targets, total.to(sums.dtype.element_ty), inside)
