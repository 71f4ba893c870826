"""The IQ1, IQ2 and IQ3 types, in which an index picks four or eight weights from a fixed grid."""

import functools
from typing import Any, TypeAlias

import numpy as np

from ebbtide.types.arrays import ByteArray, Float32Array
from ebbtide.weights.gguf.bit_fields import Blocks, Groups, bytes_of, floats_of, spread

_Integers: TypeAlias = np.typing.NDArray[np.integer[Any]]
_Levels: TypeAlias = np.typing.NDArray[np.int8]

_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
_SIGNS = 1 - 2 * _BITS.view(np.int8)  # of eight weights, by a byte whose set bits mean minus
# By seven bits. The eighth makes the number of minuses even.
_EVEN_SIGNS = np.column_stack([_SIGNS[:128, :7], _SIGNS[:128, :7].prod(axis=1, dtype=np.int8)])


@functools.cache
def _grid(type_name: str) -> _Levels:
    """[entries, weights]."""
    from gguf import quants  # only here: most files are spared its import

    quant = getattr(quants, type_name)
    quant.init_grid()
    grid: _Levels = quant.grid.reshape(quant.grid_shape).astype(np.int8)
    return grid


def _rows(table: _Levels, indices: _Integers) -> _Levels:
    """Flat."""
    return table.view(f"u{table.shape[1]}").take(indices).view(np.int8)


def _four_fields(words: _Integers, bits: int) -> _Integers:
    """The four lowest of each word, flat."""
    fields = [(words >> index * bits) & (2**bits - 1) for index in range(4)]
    return np.stack(fields, axis=1).reshape(-1)


def _indices(blocks: Blocks, high_bits: _Integers) -> _Integers:
    return bytes_of(blocks, "indices") | high_bits.astype(np.uint16) << 8


def _odd_multiples(halves: _Integers, units: Float32Array, per_block: int) -> Float32Array:
    return (2 * halves + 1).astype(np.float32) * units.repeat(per_block)


def _part_of_scale(blocks: Blocks, divisor: int) -> Float32Array:
    return floats_of(blocks, "scale") / np.float32(divisor)


def _codes(levels: _Levels, bits: int) -> ByteArray:
    return levels.view(np.uint8) + np.uint8(2 ** (bits - 1))


def iq1_s(blocks: Blocks) -> Groups:
    """A group's word has its indices' high bits, its scale, and the sign of its offset."""
    words = bytes_of(blocks, "words").view("<u2")
    levels = _rows(_grid("IQ1_S"), _indices(blocks, _four_fields(words, 3)))
    scales = _odd_multiples((words >> 12) & 7, floats_of(blocks, "scale"), 8)
    offsets = np.where(words >> 15, -scales, scales)
    offsets /= 8
    return _codes(levels, 4), scales, offsets


def iq1_m(blocks: Blocks) -> Groups:
    """Each eight weights have their own offset of an eighth, so the levels count in eighths."""
    eighths = 8 * _grid("IQ1_S")
    # The offset's sign is the bit above those of the index.
    with_offsets = np.concatenate([eighths + 1, eighths - 1])
    levels = _rows(with_offsets, _indices(blocks, spread(bytes_of(blocks, "high"), 4, run=1)))
    words = bytes_of(blocks, "words").view("<u2")
    # The block's scale is in the top four bits of its four words.
    halves = ((words >> 12).reshape(-1, 4) << np.array([0, 4, 8, 12])).sum(axis=1, dtype=np.uint16)
    units = halves.view(np.float16).astype(np.float32) / np.float32(8)
    return _codes(levels, 6), _odd_multiples(_four_fields(words, 3), units, 16), None


def iq2_xxs(blocks: Blocks) -> Groups:
    """A group has a word of indices, and one of signs under its scale."""
    indices, words = bytes_of(blocks, "words").view("<u4").reshape(-1, 2).T
    levels = _rows(_grid("IQ2_XXS"), indices.copy().view(np.uint8))
    levels *= _rows(_EVEN_SIGNS, _four_fields(words, 7))
    return _codes(levels, 8), _odd_multiples(words >> 28, _part_of_scale(blocks, 8), 8), None


def _iq2_scales(blocks: Blocks) -> Float32Array:
    halves = spread(bytes_of(blocks, "multiples"), 4, run=1)
    return _odd_multiples(halves, _part_of_scale(blocks, 8), 16)


def iq2_xs(blocks: Blocks) -> Groups:
    words = bytes_of(blocks, "words").view("<u2")
    levels = _rows(_grid("IQ2_XS"), words & 511) * _rows(_EVEN_SIGNS, words >> 9)
    return _codes(levels, 8), _iq2_scales(blocks), None


def iq2_s(blocks: Blocks) -> Groups:
    levels = _rows(_grid("IQ2_S"), _indices(blocks, spread(bytes_of(blocks, "high"), 2, run=1)))
    levels *= _rows(_SIGNS, bytes_of(blocks, "signs"))
    return _codes(levels, 8), _iq2_scales(blocks), None


def iq3_xxs(blocks: Blocks) -> Groups:
    """The grid's levels are even and at most 62, so their halves fit 6 bits."""
    words = bytes_of(blocks, "words").view("<u4")
    levels = _rows(_grid("IQ3_XXS") // 2, bytes_of(blocks, "indices"))
    levels *= _rows(_EVEN_SIGNS, _four_fields(words, 7))
    scales = _odd_multiples(words >> 28, _part_of_scale(blocks, 2), 8)
    return _codes(levels, 6), scales.repeat(2), None


def iq3_s(blocks: Blocks) -> Groups:
    """The levels are the odd numbers from -15 to 15: twice a 4-bit code, and one."""
    high_bits = np.unpackbits(bytes_of(blocks, "high"), bitorder="little")
    levels = _rows(_grid("IQ3_S"), _indices(blocks, high_bits))
    levels *= _rows(_SIGNS, bytes_of(blocks, "signs"))
    halves = spread(bytes_of(blocks, "multiples"), 4, run=1)
    units = _odd_multiples(halves, floats_of(blocks, "scale"), 8)
    return _codes(levels >> 1, 4), 2 * units, units
