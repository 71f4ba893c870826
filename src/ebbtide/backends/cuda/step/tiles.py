"""Cuts a step's attention into pieces of about equal work.

Prompts go in long tiles. Decodes and drafts go in short ones, which are too few to fill a GPU when
the batch is small and too uneven when one context is long, so they are also cut along the context.
"""

from collections.abc import Sequence

import numpy as np

from ebbtide.backends.cuda.kernels.attention import (
    MAX_PIECES,
    MIN_LINES,
    PIECE_FIELDS,
    long_tile_lines,
)
from ebbtide.types.arrays import Int32Array
from ebbtide.types.cache import KvSpec
from ebbtide.types.ranges import spread

MAX_SHORT_CHUNK = 17  # a token and the longest draft
# Programs to aim for: an H100 runs about 400 at once, and the last wave should be a small part.
_PROGRAMS = 1024
# A shorter piece would spend as long on starting and merging as on its positions.
_MIN_PIECE_POSITIONS = 128


class Tiling:
    """One way of cutting serves all of a model's layers."""

    def __init__(self, group: int, specs: Sequence[KvSpec]) -> None:
        """`group` is the most query heads that share a KV head."""
        self.short_rows = max(MIN_LINES // group, 1)
        self.long_rows = max(long_tile_lines(max(spec.head_size for spec in specs)) // group, 1)
        # Cutting adds at most this many pieces, so cut tiles have at most twice as many.
        self.max_extra = max(_PROGRAMS // max(spec.num_kv_heads for spec in specs), 1)
        self.max_cut = 2 * self.max_extra
        self._reach = max(min(spec.sliding_window or 2**30, 2**30) for spec in specs)

    def max_short_pieces(self, num_tiles: int) -> int:
        return min(num_tiles * MAX_PIECES, num_tiles + self.max_extra)

    def max_long_pieces(self, num_rows: int, num_chunks: int) -> int:
        num_chunks = min(num_chunks, num_rows // (MAX_SHORT_CHUNK + 1))
        return num_chunks and num_rows // self.long_rows + num_chunks

    def cut(
        self, slots: Int32Array, starts: Int32Array, counts: Int32Array
    ) -> tuple[Int32Array, Int32Array]:
        """Returns the short pieces and the long ones, as the attention kernel reads them."""
        chunks = np.stack([counts.cumsum(dtype=np.int32) - counts, counts, slots, starts], axis=1)
        is_short = counts <= MAX_SHORT_CHUNK
        short = self._cut_contexts(_tiles(chunks[is_short], self.short_rows))
        return short, _tiles(chunks[~is_short], self.long_rows)

    def _cut_contexts(self, tiles: Int32Array) -> Int32Array:
        lengths = np.minimum(tiles[:, 3] + 1, self._reach)
        longest = max(-(-int(lengths.sum()) // self.max_extra), _MIN_PIECE_POSITIONS)
        tiles[:, 5] = np.minimum(-(-lengths // longest), MAX_PIECES)
        tile, piece = spread(tiles[:, 5])
        pieces = tiles[tile]
        pieces[:, 4] = piece
        return pieces


def _tiles(chunks: Int32Array, rows_per_tile: int) -> Int32Array:
    """The longest contexts first: they start soonest, and they are the ones that get cut."""
    if not len(chunks):
        return np.empty((0, PIECE_FIELDS), np.int32)
    chunk, index = spread(-(-chunks[:, 1] // rows_per_tile))
    first_row, count, slot, start = chunks[chunk].T
    skipped = index * rows_per_tile
    tiles = np.empty((len(chunk), PIECE_FIELDS), np.int32)
    tiles[:, 0] = first_row + skipped
    tiles[:, 1] = np.minimum(count - skipped, rows_per_tile)
    tiles[:, 2] = slot
    tiles[:, 3] = start + skipped
    tiles[:, 4:] = 0, 1
    return tiles[np.argsort(-tiles[:, 3], kind="stable")]
