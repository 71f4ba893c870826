"""Cuts a step's attention into pieces of about equal work.

Prompts go in long tiles, and decodes and drafts in short ones. Tiles are too few to fill a GPU when
a step has few rows, and too uneven when one context is long, so their contexts are also cut.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ebbtide.backends.cuda.kernels.attention import MAX_PIECES, PIECE_FIELDS, long_tile_lines
from ebbtide.backends.cuda.kernels.common import LEAST_DOT_SIZE
from ebbtide.types.arrays import Int32Array
from ebbtide.types.cache import KvSpec
from ebbtide.types.ranges import spread

MAX_SHORT_CHUNK = 17  # a token and the longest draft
# Programs to aim for. An H100 runs about 400 of short tiles at once, or 132 of long ones, which aim
# for half as many. The last wave should be a small part.
_PROGRAMS = 1024
# A shorter piece would spend as long on starting and merging as on its positions.
_MIN_SHORT_PIECE, _MIN_LONG_PIECE = 128, 512
_NO_WINDOW = 2**30


class TileKind(NamedTuple):
    rows: int  # in a tile, at most
    max_extra: int  # cutting adds at most this many pieces
    min_positions: int  # in a piece
    reach: int  # the most positions that a row sees

    @property
    def max_cut(self) -> int:
        """The most pieces that the tiles which are cut have together."""
        return 2 * self.max_extra

    def max_pieces(self, num_tiles: int) -> int:
        return min(num_tiles * MAX_PIECES, num_tiles + self.max_extra)

    def cut(self, chunks: Int32Array) -> Int32Array:
        """Takes [chunks, 4], the first fields of a piece. Returns whole pieces."""
        tiles = _tiles(chunks, self.rows)
        lengths = np.minimum(tiles[:, 3] + 1, self.reach)
        longest = max(-(-int(lengths.sum()) // self.max_extra), self.min_positions)
        if not len(tiles) or lengths[0] <= longest:
            return tiles
        tiles[:, 5] = np.minimum(-(-lengths // longest), MAX_PIECES)
        tile, piece = spread(tiles[:, 5])
        pieces = tiles[tile]
        pieces[:, 4] = piece
        return pieces


class Tiling:
    """One way of cutting serves all of a model's layers."""

    def __init__(self, num_heads: int, specs: Sequence[KvSpec]) -> None:
        """`num_heads` is the most query heads of a layer."""
        groups = {spec: max(num_heads // spec.num_kv_heads, 1) for spec in specs}
        short_rows = min(LEAST_DOT_SIZE // group for group in groups.values())
        long_rows = max(long_tile_lines(spec.head_size) // group for spec, group in groups.items())
        pieces = _PROGRAMS // max(spec.num_kv_heads for spec in specs)
        reach = max(min(spec.sliding_window or _NO_WINDOW, _NO_WINDOW) for spec in specs)
        self.short = TileKind(max(short_rows, 1), max(pieces, 1), _MIN_SHORT_PIECE, reach)
        self.long = TileKind(max(long_rows, 1), max(pieces // 2, 1), _MIN_LONG_PIECE, reach)

    def max_short_pieces(self, num_tiles: int) -> int:
        return self.short.max_pieces(num_tiles)

    def max_long_pieces(self, num_rows: int, num_chunks: int) -> int:
        num_chunks = min(num_chunks, num_rows // (MAX_SHORT_CHUNK + 1))
        return num_chunks and self.long.max_pieces(num_rows // self.long.rows + num_chunks)

    def cut(
        self, slots: Int32Array, starts: Int32Array, counts: Int32Array
    ) -> tuple[Int32Array, Int32Array]:
        """Returns the short pieces and the long ones."""
        chunks = np.stack([counts.cumsum(dtype=np.int32) - counts, counts, slots, starts], axis=1)
        is_short = counts <= MAX_SHORT_CHUNK
        return self.short.cut(chunks[is_short]), self.long.cut(chunks[~is_short])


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
