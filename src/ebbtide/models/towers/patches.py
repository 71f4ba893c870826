"""Turns a tile's pixels into a tower's input: a row for each patch, and where each lies.

The patches that become one token follow one another, so that a tower merges consecutive rows.
Attention does not depend on the order, since every row brings its own position.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from ebbtide.ops.encoder import GRID, AddTableRows, EncoderBatch, RowInput
from ebbtide.ops.trace import Op
from ebbtide.ops.weights import Linear
from ebbtide.types.arrays import ByteArray, Float32Array, Int32Array
from ebbtide.types.quantized import TensorSource
from ebbtide.weights.json_files import Fields

ROW, COLUMN = 0, 1  # the axes of `GRID`
_PATCHES, _TAP_ROWS, _TAP_FACTORS = "patches", "position rows", "position factors"
# Of a patch's place and its taps, with what computing them takes.
_POSITION_BYTES = 256

# From each patch's place, [patches, 2], to the rows of the table of positions that are added to it,
# and their factors unless they are all 1.
Taps: TypeAlias = Callable[[Int32Array], tuple[Int32Array, Float32Array | None]]


class PatchLayout(NamedTuple):
    patch_size: int  # pixels on a side
    merge_size: int  # patches on a side
    channels_first: bool = True  # in a patch's row; otherwise a pixel's channels are neighbours
    is_centred: bool = False  # the tower takes 2x - 1 for the processor's x

    @property
    def width(self) -> int:
        return 3 * self.patch_size**2

    @property
    def rows_per_token(self) -> int:
        return self.merge_size**2

    @property
    def input_bytes_per_token(self) -> int:
        """Its floats, and a reordered copy of its pixels."""
        return self.rows_per_token * (5 * self.width + _POSITION_BYTES)

    def input(self) -> RowInput:
        return RowInput(_PATCHES, self.width)


def add_positions(x: Op, table: TensorSource, has_factors: bool = False) -> Op:
    """Adds the rows that the tower's `Taps` name."""
    factors = _TAP_FACTORS if has_factors else None
    return AddTableRows(x, Linear((table,), role="positions"), _TAP_ROWS, factors)


class Normalization(NamedTuple):
    """A pixel's channel c becomes value * scales[c] + offsets[c]."""

    scales: Float32Array
    offsets: Float32Array


def read_normalization(processor: Fields, layout: PatchLayout) -> Normalization:
    scales, offsets = np.ones(3), np.zeros(3)
    if processor.boolean("do_rescale", True):
        scales *= processor.number("rescale_factor", 1e-6, 1e6, default=1 / 255)
    if processor.boolean("do_normalize", True):
        deviations = _by_channel(processor, "image_std", least=1e-6)
        offsets = -_by_channel(processor, "image_mean", least=-1e6) / deviations
        scales /= deviations
    if layout.is_centred:
        scales, offsets = 2 * scales, 2 * offsets - 1
    return Normalization(scales.astype(np.float32), offsets.astype(np.float32))


def _by_channel(processor: Fields, key: str, least: float) -> np.typing.NDArray[np.float64]:
    stated = processor.get(key)
    values = stated if isinstance(stated, list | tuple) else [stated] * 3
    if len(values) != 3:
        raise processor.wrong(key, "a number, or one for each of 3 channels")
    checked = (Fields({key: each}, processor.origin).number(key, least, 1e6) for each in values)
    return np.fromiter(checked, np.float64)


@dataclass(frozen=True, eq=False)
class PatchCutter:
    layout: PatchLayout
    normalization: Normalization
    taps: Taps

    def __call__(self, pixels: ByteArray) -> EncoderBatch:
        """Pixels past the last whole token are left out, as a convolution leaves them."""
        side = self.layout.patch_size * self.layout.merge_size
        num_rows, num_columns = pixels.shape[0] // side, pixels.shape[1] // side
        patches = self._patches(pixels[: num_rows * side, : num_columns * side])
        grid = self._grid(num_rows, num_columns)
        tap_rows, tap_factors = self.taps(grid)
        inputs: dict[str, Int32Array | Float32Array] = {
            _PATCHES: patches,
            GRID: grid,
            _TAP_ROWS: np.ascontiguousarray(tap_rows, np.int32),
        }
        if tap_factors is not None:
            inputs[_TAP_FACTORS] = np.ascontiguousarray(tap_factors, np.float32)
        return EncoderBatch(np.array([len(grid)], np.int32), inputs)

    def _patches(self, pixels: ByteArray) -> Float32Array:
        size, merge = self.layout.patch_size, self.layout.merge_size
        # Along each side: the token, the patch in the token, and the pixel in the patch.
        cut = pixels.reshape(len(pixels) // (merge * size), merge, size, -1, merge, size, 3)
        scales, offsets = self.normalization
        if self.layout.channels_first:
            ordered = cut.transpose(0, 3, 1, 4, 6, 2, 5)
            scales, offsets = scales.repeat(size * size), offsets.repeat(size * size)
        else:
            ordered = cut.transpose(0, 3, 1, 4, 2, 5, 6)
            scales, offsets = np.tile(scales, size * size), np.tile(offsets, size * size)
        patches = ordered.reshape(-1, self.layout.width).astype(np.float32, order="C")
        patches *= scales
        patches += offsets
        return patches

    def _grid(self, num_rows: int, num_columns: int) -> Int32Array:
        merge = self.layout.merge_size
        shape = (num_rows, num_columns, merge, merge)
        row, column, inner_row, inner_column = np.indices(shape, np.int32).reshape(4, -1)
        return np.stack([row * merge + inner_row, column * merge + inner_column], axis=1)
