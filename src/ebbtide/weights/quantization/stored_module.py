"""The tensors that together hold one quantised matrix, or a stack of experts' matrices."""

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ebbtide.types.arrays import Float32Array
from ebbtide.types.checks import shown
from ebbtide.types.errors import ModelLoadError
from ebbtide.weights.damage import damaged
from ebbtide.weights.stored import FLOAT_TYPES, StoredTensor

RowReader: TypeAlias = Callable[[int, int], NDArray[Any]]  # gives rows [start:stop]

FP8_TYPES = ("F8_E4M3", "F8_E5M2")
EXPONENT_TYPES = ("F8_E8M0", "U8")  # a power of two in a byte
WHOLE = 2**31  # as the size of a block: all the rows, or all the inputs
_LARGEST_SCALE = 1e30  # so that no weight passes float32's range


class Block(NamedTuple):
    """The weights that share a scale. The last blocks of a matrix may be smaller."""

    rows: int
    inputs: int


BY_TENSOR, BY_CHANNEL = Block(WHOLE, WHOLE), Block(1, WHOLE)


class StoredModule:
    """A part is what follows the module's name in that of a tensor, such as `weight_scale`."""

    def __init__(
        self, model: str, tensors: Mapping[str, StoredTensor], weight: str, shape: Sequence[int]
    ) -> None:
        """`weight` and `shape` are those that the matrix would have if it were not quantised."""
        self._model, self._tensors, self._weight = model, tensors, weight
        *self._stack, self.num_rows, self.width = shape
        self.shape = (math.prod(shape[:-1]), self.width)
        self.taken: list[str] = []

    def has(self, part: str) -> bool:
        return self._name_of(part) in self._tensors

    def type_of(self, part: str) -> str:
        return self._find(part).type.name

    def error(self, part: str, problem: str) -> ModelLoadError:
        return ModelLoadError(f"{self._model}: tensor {self._name_of(part)} {problem}.")

    def take(self, part: str, types: Collection[str], *shapes: tuple[int, int]) -> StoredTensor:
        """As a matrix of the first of `shapes` that fits, with a stack's rows one after another."""
        tensor = self._find(part)
        if tensor.type.name not in types:
            expected = f"its quantization config calls for {' or '.join(types)}"
            raise self.error(part, f"is stored as {shown(tensor.type.name)}, where {expected}")
        for rows, columns in shapes:
            if _squeezed(tensor.shape) == _squeezed((*self._stack, rows, columns)):
                self.taken.append(tensor.name)
                return replace(tensor, shape=(math.prod(self._stack) * rows, columns))
        expected = " or ".join(str([*self._stack, *shape]) for shape in shapes)
        raise self.error(
            part, f"has shape {list(tensor.shape)}, where its config calls for {expected}"
        )

    def take_grid(self, part: str, types: Collection[str], *blocks: Block) -> "Grid":
        shapes = [self.grid_shape(block) for block in blocks]
        tensor = self.take(part, types, *shapes)
        found = tensor.shape[0] // math.prod(self._stack), tensor.shape[1]
        return Grid(tensor, self.num_rows, blocks[shapes.index(found)])

    def grid_shape(self, block: Block) -> tuple[int, int]:
        return -(-self.num_rows // block.rows), -(-self.width // block.inputs)

    def _find(self, part: str) -> StoredTensor:
        if not self.has(part):
            raise self.error(part, "is missing, and its quantization config calls for it")
        return self._tensors[self._name_of(part)]

    def _name_of(self, part: str) -> str:
        if self._weight.endswith(".weight"):
            return self._weight.removesuffix("weight") + part
        # A stack is a parameter and no module: up_proj has up_proj_scale or up_proj_weight_scale.
        longer = f"{self._weight}_{part}"
        if longer in self._tensors or not part.startswith("weight"):
            return longer
        return self._weight + part.removeprefix("weight")


@dataclass(frozen=True, eq=False)
class Grid:
    """A number for each block of a matrix, or of each in a stack."""

    tensor: StoredTensor
    matrix_rows: int
    block: Block

    def read(self, start: int, stop: int) -> Float32Array:
        """Returns [rows of the matrix, blocks in a row]."""
        if self.block.rows == 1 or start == stop:
            return checked_scales(read_numbers(self.tensor, start, stop), self.tensor)
        matrix, row = np.divmod(np.arange(start, stop), self.matrix_rows)
        rows = matrix * -(-self.matrix_rows // self.block.rows) + row // self.block.rows
        stored = read_numbers(self.tensor, int(rows[0]), int(rows[-1]) + 1)
        spread: Float32Array = checked_scales(stored, self.tensor).take(rows - rows[0], axis=0)
        return spread


def read_numbers(tensor: StoredTensor, start: int, stop: int) -> Float32Array:
    return as_numbers(tensor.read_bytes(start, stop), tensor)


def as_numbers(stored: NDArray[Any], tensor: StoredTensor) -> Float32Array:
    """Of contiguous rows of `tensor`'s type."""
    values = stored.view(tensor.type.block)
    if tensor.type.name in FP8_TYPES + EXPONENT_TYPES:
        return _values_of_bytes(tensor.type.name).take(values)
    if tensor.type is FLOAT_TYPES["BF16"]:
        return (values.astype(np.uint32) << 16).view(np.float32)
    return values.astype(np.float32, copy=False)


def checked_scales(scales: Float32Array, tensor: StoredTensor) -> Float32Array:
    if not np.abs(scales).max(initial=0) < _LARGEST_SCALE:
        raise damaged_tensor(tensor, "has a scale that is out of range or not a number")
    return scales


def damaged_tensor(tensor: StoredTensor, problem: str) -> ModelLoadError:
    return damaged(tensor.source.name, f"tensor {shown(tensor.name)} {problem}")


@functools.cache
def _values_of_bytes(type_name: str) -> Float32Array:
    import ml_dtypes  # only here: most checkpoints are spared its import

    every_byte = np.arange(256, dtype=np.uint8)
    if type_name in EXPONENT_TYPES:
        return np.append(np.ldexp(np.float32(1), np.arange(255) - 127), np.float32("nan"))
    kind = ml_dtypes.float8_e4m3fn if type_name == "F8_E4M3" else ml_dtypes.float8_e5m2
    values: Float32Array = every_byte.view(kind).astype(np.float32)
    return values


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]
