"""The op of attention over the paged cache."""

from collections.abc import Iterator, Mapping
from functools import cache

import numpy as np
import torch

from ebbtide.backends.cuda.kernels.attention import (
    PIECE_FIELDS,
    Gates,
    Pieces,
    Scoring,
    attend,
    partial_bytes,
)
from ebbtide.backends.cuda.kernels.paging import HeadNorms, RopeAngles, RowForm, write_cache
from ebbtide.backends.cuda.step.forward import Executor, Forward
from ebbtide.backends.cuda.step.inputs import ExtraInput, Layout
from ebbtide.backends.cuda.step.passes import check_head_size
from ebbtide.backends.cuda.step.tiles import TileKind, Tiling
from ebbtide.ops.attention import Attention
from ebbtide.ops.trace import Op
from ebbtide.ops.weights import Rope
from ebbtide.types.arrays import Int32Array
from ebbtide.types.cache import KvSpec
from ebbtide.types.ranges import spread
from ebbtide.types.step import StepBatch

_ROPE_AXES = 3


def _describe_rope_positions(batch: StepBatch, layout: Layout) -> Int32Array:
    if batch.rope_positions is not None:
        return batch.rope_positions.ravel()
    chunk, index = spread(batch.counts)
    return np.repeat(batch.starts[chunk] + index, _ROPE_AXES)


def _describe_seen_ahead(batch: StepBatch, layout: Layout) -> Int32Array:
    """A row of an image sees to the end of it."""
    ahead = np.zeros(layout.rows, np.int32)
    for first_row, encoded in batch.images:
        ahead[first_row : first_row + len(encoded)] = np.arange(len(encoded))[::-1]
    return ahead


_ROPE_POSITIONS = ExtraInput(lambda layout: _ROPE_AXES * layout.rows, _describe_rope_positions)
_SEEN_AHEAD = ExtraInput(lambda layout: layout.rows, _describe_seen_ahead)


@cache
def _rope_axes(axes: tuple[int, ...]) -> ExtraInput:
    words = np.array(axes, np.int32)
    return ExtraInput(lambda layout: len(axes), lambda batch, layout: words)


@cache
def _output_pieces(kind: TileKind) -> ExtraInput:
    """For layers that have only the output rows. Those that follow one another share tiles."""

    def describe(batch: StepBatch, layout: Layout) -> Int32Array:
        rows, ends = batch.output_rows, batch.counts.cumsum(dtype=np.int32)
        chunk = np.searchsorted(ends, rows, "right")
        is_first = (np.diff(rows, prepend=-2) != 1) | (np.diff(chunk, prepend=-1) != 0)
        (firsts,) = is_first.nonzero()
        chunk = chunk[firsts]
        positions = (batch.starts + batch.counts - ends)[chunk] + rows[firsts]
        runs = firsts, np.diff(firsts, append=len(rows)), batch.slots[chunk], positions
        return kind.cut(np.stack(runs, axis=1, dtype=np.int32)).ravel()

    return ExtraInput(lambda layout: PIECE_FIELDS * kind.max_pieces(layout.num_outputs), describe)


@cache
def _output_tiles(num_heads: int, spec: KvSpec) -> TileKind:
    return Tiling(num_heads, [spec]).short


def rope_angles(forward: Forward, rope: Rope, *, outputs_only: bool = False) -> RopeAngles:
    def make() -> RopeAngles:
        positions = forward.inputs.positions.unsqueeze(1)
        if rope.axes:
            by_axis = forward.extras[_ROPE_POSITIONS].view(-1, _ROPE_AXES)
            positions = by_axis.index_select(1, forward.extras[_rope_axes(rope.axes)])
        if outputs_only:
            positions = forward.output_rows(positions)
        return RopeAngles.at(positions, forward.weights.frequencies[rope], rope.scale)

    return forward.once((rope, outputs_only), make)


def _pieces(forward: Forward, op: Attention) -> list[Pieces]:
    inputs, tiling = forward.inputs, forward.tiling
    kinds = [(inputs.long_pieces, tiling.long), (inputs.short_pieces, tiling.short)]
    if op.qkv.outputs_only:
        kind = _output_tiles(op.num_heads, op.cache)
        kinds = [(forward.extras[_output_pieces(kind)], kind)]
    return [
        Pieces(records.view(-1, PIECE_FIELDS), kind.rows, kind.max_cut)
        for records, kind in kinds
        if records.numel()
    ]


def _row_form(forward: Forward, op: Attention) -> RowForm:
    angles = norms = None
    if op.rope is not None:
        angles = rope_angles(forward, op.rope, outputs_only=op.qkv.outputs_only)
    if op.qk_norms is not None:
        gains = [forward.weights.norms[norm][0] for norm in op.qk_norms]
        norms = HeadNorms(gains[0], gains[-1], op.qk_norms[0].epsilon)
    return RowForm(op.num_heads, op.kv_in_row, angles, norms, op.value_norm_epsilon, op.query_scale)


def _attention(forward: Forward, op: Attention, qkv: torch.Tensor) -> torch.Tensor:
    def of_own_rows(name: str, by_row: torch.Tensor) -> torch.Tensor:
        if not op.qkv.outputs_only:
            return by_row
        return forward.once(f"{name} of the output rows", lambda: forward.output_rows(by_row))

    # An op that shares a layer comes after the one that writes it, and gets that one's scales.
    layer = forward.once(
        ("cache", op.group, op.layer),
        lambda: forward.caches[op.group][op.layer]._replace(scales=op.kv_scales),
    )
    positions = of_own_rows("positions", forward.inputs.positions)
    queries = write_cache(qkv, layer, forward.inputs.slots, positions, _row_form(forward, op))
    sinks = None if op.sinks is None else forward.weights.parameters[op.sinks]
    ahead = of_own_rows("sight", forward.extras[_SEEN_AHEAD]) if op.bidirectional_images else None
    scoring = Scoring(op.scale, op.softcap, sinks, ahead)
    gates = None if op.gate is None else Gates(qkv, 1 if op.gate == "head" else op.cache.head_size)
    # Padding rows stay as they are found. No op mixes rows, so that harms no other.
    attended = torch.empty_like(queries)
    for pieces in _pieces(forward, op):
        attend(queries, layer, pieces, attended, scoring, gates)
    if op.outputs_only and not op.qkv.outputs_only:
        return forward.output_rows(attended)
    return attended


def split_kv_bytes(op: Attention, tiling: Tiling) -> int:
    """What it allocates for the pieces' results, however many rows the step has."""
    kinds = [tiling.long, tiling.short]
    if op.qkv.outputs_only:
        kinds = [_output_tiles(op.num_heads, op.cache)]
    return max(
        kind.max_cut * partial_bytes(op.num_heads, op.cache.head_size, kind.rows) for kind in kinds
    )


def _widths(op: Attention) -> Mapping[object, int]:
    # In float32: angles, cosines and sines, and for M-RoPE a position for each.
    angles = 2 * (4 if op.rope.axes else 3) * len(op.rope.frequencies) if op.rope else 0
    return {
        (op.rope, op.qkv.outputs_only): angles,
        "last layer's qkv": op.qkv.width,
        "queries, and two layers' results": 3 * op.width,
    }


def _check(op: Attention) -> None:
    check_head_size(op.cache.head_size)


def _extras(op: Attention) -> Iterator[ExtraInput]:
    if op.rope is not None and op.rope.axes:
        yield from (_ROPE_POSITIONS, _rope_axes(op.rope.axes))
    if op.bidirectional_images:
        yield _SEEN_AHEAD
    if op.qkv.outputs_only:
        yield _output_pieces(_output_tiles(op.num_heads, op.cache))


EXECUTORS: dict[type[Op], Executor] = {Attention: Executor(_attention, _widths, _check, _extras)}
