"""Hands a checkpoint's tensors to a model by name, and sees that none is missing or left over."""

import logging
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

import numpy as np

from ebbtide.types.arrays import Float32Array
from ebbtide.types.checks import shown
from ebbtide.types.errors import ModelLoadError
from ebbtide.types.quantized import TensorSource
from ebbtide.weights.mxfp4 import GROUP_SIZE, Mxfp4Matrix
from ebbtide.weights.safetensors_file import open_safetensors
from ebbtide.weights.stored import FLOAT_TYPES, StoredTensor, by_name
from ebbtide.weights.views import finite, read_floats, transposed

logger = logging.getLogger(__name__)

# Older checkpoints saved these tables, which follow from the config.
_DERIVED = r".*\.rotary_emb\.(inv_freq|cos_cached|sin_cached)"
_COMPARED_ROWS = 256
_MOST_SCALES = 1 << 16


class Checkpoint:
    """By itself it has shapes alone: enough to size a model whose weights are not downloaded."""

    def has(self, name: str) -> bool:
        """Picks among the spellings of a name. False for all where the tensors are made up."""
        return False

    def pass_over(self, pattern: str) -> None:
        """Lets the tensors whose whole name matches this regular expression go unclaimed."""

    def rename_endings(self, endings: Mapping[str, str]) -> None:
        """From here on, a tensor whose name has one of these endings goes by the other."""

    def take(self, name: str, *shape: int) -> TensorSource:
        """A stack of matrices comes as one matrix, with the rows of each in turn."""
        return _Outline(unstacked(shape))

    def take_transposed(self, name: str, num_rows: int, width: int) -> TensorSource:
        """As `take`, for a matrix that is stored as [inputs, outputs]."""
        return transposed(self.take(name, width, num_rows))

    def take_flattened(self, name: str, *shape: int) -> TensorSource:
        """A convolution's kernel, as a matrix with a row for each output."""
        return self.take(name, shape[0], math.prod(shape[1:]))

    def take_bound(self, name: str) -> TensorSource:
        """One number, as a vector. An infinity becomes the largest float."""
        return self.take(name, 1)

    def is_stored_as(self, name: str, *shape: int) -> bool:
        """Picks among the layouts of a tensor. False for all where the tensors are made up."""
        return False

    def take_mxfp4(self, name: str, *shape: int) -> TensorSource:
        """As `take`, for a matrix that is stored as NAME_blocks and NAME_scales."""
        return Mxfp4Matrix(unstacked(shape), _unreadable, _unreadable)

    def take_tied(self, name: str, twin: str, *shape: int) -> tuple[TensorSource, TensorSource]:
        """Takes two tensors that the config says are one. They come back as one object if so."""
        # Tools that save tied weights keep the first name, the second, or both.
        tensors = [self.take(each, *shape) for each in [*filter(self.has, (name, twin))] or [name]]
        return tensors[0], tensors[-1]

    def read_calibration(self, name: str) -> Float32Array | None:
        """A few scales, in any shape, or None if there is no such tensor."""
        return None

    def finish(self, among: str = ".*") -> None:
        """Call when the model has taken all that it needs of the tensors whose names match."""


def unstacked(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape that `take` gives a tensor."""
    return (shape[0] * shape[1], shape[2]) if len(shape) == 3 else shape


def _unreadable(start: int, stop: int) -> NoReturn:
    raise RuntimeError("this model was located without its weights")


@dataclass(frozen=True, eq=False)
class _Outline:
    shape: tuple[int, ...]
    read = staticmethod(_unreadable)


class StoredCheckpoint(Checkpoint):
    def __init__(self, model: str, tensors: Mapping[str, StoredTensor], config: str) -> None:
        """`config` is what errors call the model's description of itself."""
        self._model, self._tensors, self._config = model, tensors, config
        self._unclaimed = set(tensors)

    def has(self, name: str) -> bool:
        return name in self._tensors

    def pass_over(self, pattern: str) -> None:
        self._unclaimed -= {name for name in self._unclaimed if re.fullmatch(pattern, name)}

    def rename_endings(self, endings: Mapping[str, str]) -> None:
        tensors = dict(self._tensors)
        for old, new in endings.items():
            for name in [each for each in self._unclaimed if each.endswith(old)]:
                if (renamed := name.removesuffix(old) + new) not in tensors:
                    tensors[renamed] = replace(tensors.pop(name), name=renamed)
                    self._unclaimed ^= {name, renamed}
        self._tensors = tensors

    def take(self, name: str, *shape: int) -> TensorSource:
        tensor = self._find(name)
        if tensor.type.name not in FLOAT_TYPES and tensor.type.unpack is None:
            raise ModelLoadError(
                f"{self._model} stores tensor {name} as {shown(tensor.type.name)}. Only bf16, fp16 "
                f"and fp32 are supported where {self._config} tells of no quantization."
            )
        self._claim(tensor, shape)
        shape = unstacked(shape)
        return tensor if tensor.shape == shape else replace(tensor, shape=shape)

    def take_flattened(self, name: str, *shape: int) -> TensorSource:
        tensor = self.take(name, *shape)
        if len(shape) == 2:
            return tensor
        if not isinstance(tensor, StoredTensor) or tensor.type.unpack:
            raise ModelLoadError(f"{self._model} has quantised {name}, which is no matrix.")
        return replace(tensor, shape=(shape[0], math.prod(shape[1:])))

    def take_bound(self, name: str) -> TensorSource:
        tensor = self._find(name)
        if tensor.type.name not in FLOAT_TYPES or math.prod(tensor.shape) != 1:
            raise ModelLoadError(f"{self._model} has tensor {name}, which must be one float.")
        self._unclaimed.discard(name)
        return finite(replace(tensor, shape=(1,)))

    def is_stored_as(self, name: str, *shape: int) -> bool:
        return name in self._tensors and self._tensors[name].shape == shape

    def take_mxfp4(self, name: str, *shape: int) -> TensorSource:
        (num_rows, width), groups = unstacked(shape), (*shape[:-1], shape[-1] // GROUP_SIZE)

        def take_bytes(ending: str, *stored_shape: int) -> StoredTensor:
            tensor = self._find(name + ending)
            if tensor.type.name != "U8":
                raise ModelLoadError(
                    f"{self._model} stores tensor {tensor.name} as {shown(tensor.type.name)}, "
                    "where MXFP4 calls for U8."
                )
            self._claim(tensor, stored_shape)
            return replace(tensor, shape=(num_rows, tensor.num_bytes // num_rows))

        codes = take_bytes("_blocks", *groups, GROUP_SIZE // 2)
        scales = take_bytes("_scales", *groups)
        origin = scales.source.name, scales.name
        return Mxfp4Matrix((num_rows, width), codes.read_bytes, scales.read_bytes, *origin)

    def read_calibration(self, name: str) -> Float32Array | None:
        if (tensor := self._tensors.get(name)) is None:
            return None
        size = math.prod(tensor.shape)
        if not 0 < size <= _MOST_SCALES or tensor.type.name not in FLOAT_TYPES:
            raise ModelLoadError(
                f"{self._model} has tensor {name} of {size:,} {shown(tensor.type.name)} values, "
                "where a few scales are called for."
            )
        self._unclaimed.discard(name)
        return read_floats(replace(tensor, shape=(size,)), 0, size)

    def _find(self, name: str) -> StoredTensor:
        if name not in self._tensors:
            raise ModelLoadError(
                f"{self._model} is missing tensor {name}, which {self._config} calls for."
            )
        return self._tensors[name]

    def _claim(self, tensor: StoredTensor, shape: tuple[int, ...]) -> None:
        if not self._fits(tensor, shape):
            raise ModelLoadError(
                f"{self._model} has tensor {tensor.name} of shape {list(tensor.shape)}, where "
                f"{self._config} calls for {list(shape)}."
            )
        self._unclaimed.discard(tensor.name)

    def _fits(self, tensor: StoredTensor, shape: tuple[int, ...]) -> bool:
        return tensor.shape == shape

    def finish(self, among: str = ".*") -> None:
        if unclaimed := [name for name in self._unclaimed if re.fullmatch(among, name, re.DOTALL)]:
            more = f" and {len(unclaimed) - 1:,} more" if len(unclaimed) > 1 else ""
            raise ModelLoadError(
                f"{self._model} has unclaimed tensor {shown(min(unclaimed))}{more}: the "
                f"architecture in {self._config} has no use for it. Check that the two match."
            )


class SafetensorsCheckpoint(StoredCheckpoint):
    def __init__(self, model: str, paths: Sequence[Path]) -> None:
        tensors = by_name(each for path in paths for each in open_safetensors(path).values())
        super().__init__(model, tensors, "its config.json")
        self.pass_over(_DERIVED)

    def take_tied(self, name: str, twin: str, *shape: int) -> tuple[TensorSource, TensorSource]:
        first, last = super().take_tied(name, twin, *shape)
        runs = ((row, row + _COMPARED_ROWS) for row in range(0, shape[0], _COMPARED_ROWS))
        if first is last or all(np.array_equal(first.read(*run), last.read(*run)) for run in runs):
            return first, first
        notice = (
            "%s is marked as tied, but its %s differs from %s. Using both, as transformers does."
        )
        logger.warning(notice, self._model, twin, name)
        return first, last
