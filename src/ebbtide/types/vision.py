"""What a model that takes images tells the front end, and where an image's tokens stand.

A tile is what the tower encodes at once: a whole resized image, or one of SmolVLM's crops. It
becomes one run of the prompt's tokens.
"""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple, TypeAlias

import msgspec
import numpy as np

from ebbtide.types.arrays import Int32Array

# Whose resizing and placeholder tokens a model uses. Qwen3.5 has Qwen3-VL's.
ProcessorKind: TypeAlias = Literal["idefics3", "qwen3_vl", "gemma3", "gemma4"]


class VisionConfig(msgspec.Struct, frozen=True):
    kind: ProcessorKind
    patch_size: int  # pixels on a side
    merge_size: int  # patches on a side of the square that becomes one token
    tile_size: int | None  # pixels on a side, where the tower takes only that square
    max_side: int | None  # pixels, where a table of positions bounds a tile's sides
    # The image processor's settings under transformers' names, unchecked. Those that the checkpoint
    # leaves out are missing. The tower rescales and normalises pixels itself.
    processor: dict[str, Any]
    image_token_id: int | None  # None in GGUF, where only the vocabulary has it
    has_mrope: bool  # a step needs `rope_positions` for sequences that have images
    is_bidirectional: bool  # a tile's tokens see one another, so no chunk may end inside them

    @property
    def pixels_per_token(self) -> int:
        """On a side. A tile's sides are multiples of it."""
        return self.patch_size * self.merge_size

    def token_grid(self, height: int, width: int) -> tuple[int, int]:
        """The rows and columns of tokens that a tile of so many pixels becomes."""
        return height // self.pixels_per_token, width // self.pixels_per_token


class TilePlace(NamedTuple):
    """A tile's tokens in a sequence, row after row."""

    start: int
    num_rows: int
    num_columns: int

    @property
    def stop(self) -> int:
        return self.start + self.num_rows * self.num_columns


def mrope_positions(tiles: Iterable[TilePlace], start: int, count: int) -> Int32Array:
    """[count, 3]: the time, row and column of a sequence's tokens from `start` on.

    `tiles` are all of the sequence's, in order. Text after one goes on from its longer side.
    """
    stop = start + count
    positions = np.arange(start, stop, dtype=np.int32)[:, None].repeat(3, axis=1)
    num_skipped = 0  # how far the text before a tile lags behind its place in the sequence
    for tile in tiles:
        if tile.start >= stop:
            break
        if tile.stop > start:
            own = np.arange(max(start, tile.start), min(stop, tile.stop))
            rows, columns = np.divmod(own - tile.start, tile.num_columns)
            grid = np.stack([np.zeros_like(rows), rows, columns], axis=1)
            positions[own - start] = tile.start - num_skipped + grid
        lag = tile.stop - tile.start - max(tile.num_rows, tile.num_columns)
        positions[max(tile.stop - start, 0) :] -= lag
        num_skipped += lag
    return positions
