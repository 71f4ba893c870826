"""What the schemes with codes of 4 or 8 bits share: AWQ, GPTQ and compressed-tensors' integers."""

import hashlib
import threading
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import numpy as np

from ebbtide.types.arrays import Int32Array
from ebbtide.types.quantized import (
    BLOCK_INPUTS,
    GroupedRows,
    GroupFormat,
    Grouping,
    InputOrder,
    ScaledCodes,
    ScaledFormat,
)
from ebbtide.weights.json_files import Fields
from ebbtide.weights.quantization.scaled import ScaledMatrix, clipped
from ebbtide.weights.quantization.scheme import Scheme
from ebbtide.weights.quantization.stored_module import (
    WHOLE,
    Block,
    RowReader,
    StoredModule,
    damaged_tensor,
)
from ebbtide.weights.stored import StoredTensor

_GROUP_SIZE = 32  # of the kernels, which repeat the scale of a larger group
_thread = threading.local()


def read_bits(config: Fields, key: str) -> int:
    if config.get(key) not in (4, 8):
        raise config.wrong(key, "4 or 8")
    return int(config.get(key))


def read_group_size(config: Fields, key: str, default: int | None = None) -> int:
    if config.get(key) == -1:
        return WHOLE
    return config.integer(key, 1, WHOLE, default)


@dataclass(frozen=True)
class IntegerScheme:
    bits: int
    block: Block
    symmetric: bool
    reorders: bool = False  # the config says that groups follow the order of the activations

    def group_format(self, width: int) -> GroupFormat | None:
        size = min(self.block.inputs, width)
        if self.bits != 4 or width % _GROUP_SIZE or size % _GROUP_SIZE:
            return None
        spans_blocks = not self.symmetric and (size == width or size % BLOCK_INPUTS == 0)
        order = None
        if self.reorders and size < width:  # any will do until the tensors tell
            order = InputOrder(b"", partial(_any_order, width))
        return GroupFormat(4, 32, not self.symmetric, spans_blocks=spans_blocks, order=order)

    def scaled_format(self, width: int) -> ScaledFormat:
        size, grouping = min(self.block.inputs, width), None
        if self.reorders and size < width:  # any will do until the tensors tell
            grouping = Grouping(b"", True, lambda: _any_order(width) // size)
        codes: ScaledCodes = "int4" if self.bits == 4 else "int8"
        return ScaledFormat(codes, size, not self.symmetric, grouping)

    def matrix(
        self,
        module: StoredModule,
        tensor: StoredTensor,
        *,
        codes: RowReader,
        scales: RowReader,
        zeros: RowReader | None,
        index_part: str | None = None,
        held_bytes: int = 0,
    ) -> ScaledMatrix:
        """Codes and zero points are unsigned. `index_part` may give the group of each input."""
        size = min(self.block.inputs, module.width)
        parts: dict[str, Any] = {
            "scheme": cast(Scheme, self),
            "shape": module.shape,
            "tensor": tensor,
            "codes": codes,
            "scales": scales,
            "zeros": zeros,
            "middle": 2 ** (self.bits - 1),
            "held_bytes": held_bytes,
        }
        group_format, order, grouping = self.group_format(module.width), None, None
        if index_part and (module.has(index_part) or (self.reorders and size < module.width)):
            index = module.take(index_part, ["I32"], (module.width, 1))
            groups, in_runs = _read_index(index, size), np.arange(module.width) // size
            if not np.array_equal(groups, in_runs):
                digest = hashlib.sha256(groups.data).digest()
                is_even = np.array_equal(np.sort(groups), in_runs)
                grouping = Grouping(digest, is_even, partial(_read_index, index, size))
                order = InputOrder(digest, partial(_order, index, size))
                if not is_even:
                    group_format = None
        parts["scaled_format"] = replace(
            self.scaled_format(module.width), has_zeros=zeros is not None, grouping=grouping
        )
        if group_format is None:
            return ScaledMatrix(**parts)
        return _FourBitMatrix(**parts, group_format=replace(group_format, order=order))


@dataclass(frozen=True, eq=False, kw_only=True)
class _FourBitMatrix(ScaledMatrix):
    """A `GroupedSource`."""

    group_format: GroupFormat

    def read_groups(self, start: int, stop: int) -> GroupedRows:
        start, stop = clipped(start, stop, self.shape[0])
        codes, scales = self.codes(start, stop), self.scales(start, stop)
        if (order := self.group_format.order) is not None:
            codes = codes.take(order.read(), axis=1)
        groups = np.arange(0, self.shape[1], _GROUP_SIZE) // self.group_size
        offsets = None
        if self.zeros is not None:
            offsets = scales * (np.float32(self.middle) - self.zeros(start, stop))
            offsets = offsets.take(groups, axis=1)
        return GroupedRows(np.ascontiguousarray(codes), scales.take(groups, axis=1), offsets)


def _any_order(width: int) -> Int32Array:
    return np.random.default_rng(0).permutation(width).astype(np.int32)


def _read_index(tensor: StoredTensor, group_size: int) -> Int32Array:
    width = tensor.shape[0]
    groups = tensor.read_bytes(0, width).view("<i4").reshape(-1)
    if (groups == -1).all():  # as compressed-tensors leaves one that it has not used
        return np.arange(width, dtype=np.int32) // group_size
    if groups.min() < 0 or int(groups.max()) * group_size >= width:
        raise damaged_tensor(tensor, "puts an input in a group that has no scale")
    return groups


def _order(index: StoredTensor, group_size: int) -> Int32Array:
    """A thread keeps its last one. Those of all a model's experts would take a hundred MiB."""
    if getattr(_thread, "index", None) is not index:
        _thread.order = _read_index(index, group_size).argsort(kind="stable").astype(np.int32)
        _thread.index = index
    return cast(Int32Array, _thread.order)
