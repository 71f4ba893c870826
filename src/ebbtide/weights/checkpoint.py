"""Hands a checkpoint's tensors to a model by name, and sees that none is missing or left over."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from ebbtide.types.arrays import Bf16Array
from ebbtide.types.checks import shown
from ebbtide.types.errors import ModelLoadError
from ebbtide.types.quantized import TensorSource
from ebbtide.weights.finite import check_finite
from ebbtide.weights.safetensors_file import FLOAT_TYPES, StoredTensor, open_safetensors

logger = logging.getLogger(__name__)

_ROUNDED_TYPES = {"F16": "fp16", "F32": "fp32"}
# Older checkpoints saved these tables, which follow from the config.
_DERIVED_SUFFIXES = (".rotary_emb.inv_freq", ".rotary_emb.cos_cached", ".rotary_emb.sin_cached")
_COMPARED_ROWS = 256


class Checkpoint(Protocol):
    def has(self, name: str) -> bool:
        """Picks among the spellings of a name. False for all where the tensors are made up."""

    def pass_over(self, pattern: str) -> None:
        """Forgets the tensors whose whole name matches this regular expression."""

    def take(self, name: str, *shape: int) -> TensorSource:
        """A stack of matrices comes as one matrix, with the rows of each in turn."""

    def take_tied(self, name: str, twin: str, *shape: int) -> tuple[TensorSource, TensorSource]:
        """Takes two tensors that the config says are one. They come back as one object if so."""

    def finish(self) -> None:
        """Call when the model has taken all that it needs."""


def unstacked(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape that `take` gives a tensor."""
    return (shape[0] * shape[1], shape[2]) if len(shape) == 3 else shape


@dataclass(frozen=True)
class _CheckedTensor(StoredTensor):
    name: str

    def read(self, start: int, stop: int) -> Bf16Array:
        return check_finite(super().read(start, stop), str(self.file.path), self.name)

    def read_columns(self, start: int, stop: int, columns: slice) -> Bf16Array:
        values = super().read_columns(start, stop, columns)
        return check_finite(values, str(self.file.path), self.name)


class StoredCheckpoint:
    def __init__(self, model: str, paths: Sequence[Path]) -> None:
        self._model = model
        self._unclaimed: dict[str, StoredTensor] = {}
        self._claimed_types: set[str] = set()
        for path in paths:
            for name, tensor in open_safetensors(path).items():
                first = self._unclaimed.setdefault(name, tensor)
                if first is not tensor:
                    raise ModelLoadError(
                        f"{model} has tensor {shown(name)} twice: in {first.file.path.name} and "
                        f"in {path.name}. Remove the file that does not belong."
                    )

    def has(self, name: str) -> bool:
        return name in self._unclaimed

    def pass_over(self, pattern: str) -> None:
        for name in list(filter(re.compile(pattern).fullmatch, self._unclaimed)):
            del self._unclaimed[name]

    def take(self, name: str, *shape: int) -> TensorSource:
        tensor = self._unclaimed.pop(name, None)
        if tensor is None:
            raise ModelLoadError(
                f"{self._model} is missing tensor {name}, which its config.json calls for."
            )
        if tensor.dtype not in FLOAT_TYPES:
            raise ModelLoadError(
                f"{self._model} stores tensor {name} as {shown(tensor.dtype)}. Only bf16, fp16 and "
                "fp32 are supported: use a checkpoint that is not quantized."
            )
        if tensor.shape != shape:
            raise ModelLoadError(
                f"{self._model} has tensor {name} of shape {list(tensor.shape)}, where its "
                f"config.json calls for {list(shape)}."
            )
        if len(shape) > 1:  # a bf16 hybrid has some vectors in fp32, which are read as such
            self._claimed_types.add(tensor.dtype)
        return _CheckedTensor(tensor.file, tensor.dtype, unstacked(shape), tensor.offset, name)

    def take_tied(self, name: str, twin: str, *shape: int) -> tuple[TensorSource, TensorSource]:
        # Tools that save tied weights keep the first name, the second, or both.
        stored = [each for each in (name, twin) if each in self._unclaimed] or [name]
        tensors = [self.take(each, *shape) for each in stored]
        first, last = tensors[0], tensors[-1]
        if first is last or _are_equal(first, last):
            return first, first
        logger.warning(
            "%s is marked as tied, but its %s differs from %s. Using both, as transformers does.",
            self._model,
            twin,
            name,
        )
        return first, last

    def finish(self) -> None:
        names = sorted(name for name in self._unclaimed if not name.endswith(_DERIVED_SUFFIXES))
        if names:
            more = f" and {len(names) - 1:,} more" if len(names) > 1 else ""
            raise ModelLoadError(
                f"{self._model} has unclaimed tensor {shown(names[0])}{more}: the architecture "
                "in its config.json has no use for it. Check that the two belong together."
            )
        rounded = [label for dtype, label in _ROUNDED_TYPES.items() if dtype in self._claimed_types]
        if rounded:
            logger.warning(
                "%s has %s weights, which are rounded to bf16.", self._model, " and ".join(rounded)
            )


class OutlineCheckpoint:
    """Shapes alone: enough to size a model whose weights have not been downloaded."""

    def has(self, name: str) -> bool:
        return False

    def pass_over(self, pattern: str) -> None:
        pass

    def take(self, name: str, *shape: int) -> TensorSource:
        return _Outline(unstacked(shape))

    def take_tied(self, name: str, twin: str, *shape: int) -> tuple[TensorSource, TensorSource]:
        tensor = self.take(name, *shape)
        return tensor, tensor

    def finish(self) -> None:
        pass


@dataclass(frozen=True, eq=False)
class _Outline:
    shape: tuple[int, ...]

    def read(self, start: int, stop: int) -> Bf16Array:
        raise RuntimeError("this model was located without its weights")


def _are_equal(first: TensorSource, second: TensorSource) -> bool:
    return all(
        np.array_equal(
            first.read(row, row + _COMPARED_ROWS), second.read(row, row + _COMPARED_ROWS)
        )
        for row in range(0, first.shape[0], _COMPARED_ROWS)
    )
