"""Cuts a step's latent attention into pieces of about equal work."""

from dataclasses import dataclass

import numpy as np
import torch

from ebbtide.backends.cuda.kernels.common import ceil_div
from ebbtide.backends.cuda.kernels.latent import PIECE_FIELDS, TILE_LINES, LatentPieces
from ebbtide.backends.cuda.step.inputs import Layout
from ebbtide.types.arrays import Int32Array
from ebbtide.types.ranges import spread
from ebbtide.types.sizes import round_up
from ebbtide.types.step import StepBatch

# Cutting adds at most this many pieces. An H100 runs 132 or 264 of these programs at once.
_PROGRAMS = 256
# A shorter piece would write more as its partial result than it reads from the cache.
_MIN_PIECE_POSITIONS = 128
_ALIGNMENT_WORDS = 4


def max_cut_pieces() -> int:
    return 2 * _PROGRAMS


@dataclass(frozen=True)
class LatentTiling:
    num_heads: int
    outputs_only: bool  # whether there are queries only for the output rows

    def num_words(self, layout: Layout) -> int:
        return _records_at() + (self._max_tiles(layout) + _PROGRAMS) * PIECE_FIELDS

    def pieces(self, words: torch.Tensor, layout: Layout) -> LatentPieces:
        """Takes what `describe` made, on the device."""
        records = words[_records_at() :].view(-1, PIECE_FIELDS)
        max_cut_tiles = min(self._max_tiles(layout), _PROGRAMS)
        return LatentPieces(records, words[:max_cut_tiles], max_cut_tiles + _PROGRAMS)

    def describe(self, batch: StepBatch, layout: Layout) -> Int32Array:
        slots, starts, counts = batch.slots, batch.starts, batch.counts
        if self.outputs_only:
            ends = counts.cumsum()
            chunk = ends.searchsorted(batch.output_rows, side="right")
            slots, starts = slots[chunk], (starts + counts - ends)[chunk] + batch.output_rows
            counts = np.ones_like(slots)
        if not len(slots):
            return np.empty(0, np.int32)
        tiles = self._tiles(slots, starts, counts)
        lengths = tiles[:, 3].astype(np.int64) + 1
        longest = max(ceil_div(int(lengths.sum()), _PROGRAMS), _MIN_PIECE_POSITIONS)
        tiles[:, 5] = num_pieces = -(-lengths // longest)
        tile, piece = spread(tiles[:, 5])
        pieces = tiles[tile]
        pieces[:, 4] = piece

        cut = num_pieces[num_pieces > 1]
        cut_tiles = np.zeros(_records_at(), np.int32)
        cut_tiles[: len(cut)] = cut.cumsum() - cut + 1
        return np.concatenate([cut_tiles, pieces.ravel()])

    def _max_tiles(self, layout: Layout) -> int:
        rows = layout.num_outputs if self.outputs_only else layout.rows
        return rows * ceil_div(self.num_heads, TILE_LINES)

    def _tiles(self, slots: Int32Array, starts: Int32Array, counts: Int32Array) -> Int32Array:
        """The longest contexts first: they start soonest, and they are the ones that get cut."""
        lines = counts * self.num_heads
        chunk, index = spread(-(-lines // TILE_LINES))
        skipped = index * TILE_LINES
        tiles = np.zeros((len(chunk), PIECE_FIELDS), np.int32)
        tiles[:, 0] = (lines.cumsum() - lines)[chunk] + skipped
        tiles[:, 1] = np.minimum(lines[chunk] - skipped, TILE_LINES)
        tiles[:, 2] = slots[chunk]
        tiles[:, 3] = starts[chunk] + skipped // self.num_heads
        return tiles[np.argsort(-tiles[:, 3], kind="stable")]


def _records_at() -> int:
    return round_up(_PROGRAMS, _ALIGNMENT_WORDS)
