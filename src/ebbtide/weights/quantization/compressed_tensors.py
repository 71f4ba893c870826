"""compressed-tensors, as llm-compressor writes it: groups of modules, each with its own scheme."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from ebbtide.types.arrays import ByteArray, Float32Array
from ebbtide.types.quantized import TensorSource
from ebbtide.weights.json_files import Fields
from ebbtide.weights.quantization.fp4 import Fp4
from ebbtide.weights.quantization.fp8 import Fp8, read_block
from ebbtide.weights.quantization.integers import IntegerScheme, read_bits, read_group_size
from ebbtide.weights.quantization.module_lists import MAX_RULES, REGEX_MARK, ModuleList, names_at
from ebbtide.weights.quantization.scheme import QuantizationConfig, Scheme
from ebbtide.weights.quantization.stored_module import (
    BY_CHANNEL,
    BY_TENSOR,
    Block,
    RowReader,
    StoredModule,
    damaged_tensor,
)
from ebbtide.weights.quantization.words import across_rows, along_rows, num_words
from ebbtide.weights.stored import FLOAT_TYPES, StoredTensor

_FORMATS = (
    *("dense", "mixed-precision", "naive-quantized", "int-quantized", "float-quantized"),
    *("pack-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)
_FP4_BY_GROUP = {
    Block(1, 16): Fp4(16, "weight_packed", "weight_global_scale", divides=True),
    Block(1, 32): Fp4(32, "weight_packed"),
}
_CLASSES = ("Linear", "Embedding")
_ZEROS = "weight_zero_point"


@dataclass(frozen=True)
class Integers(IntegerScheme):
    """Packed in words, from the lowest code up, or else each in a signed byte."""

    @property
    def name(self) -> str:
        return f"compressed-tensors int{self.bits}"

    def take(self, module: StoredModule) -> TensorSource:
        num_rows, width = module.num_rows, module.width
        if module.has("weight_packed"):
            tensor = module.take("weight_packed", ["I32"], (num_rows, num_words(width, self.bits)))
            codes = along_rows(tensor.read_bytes, self.bits, width)
        else:
            tensor = module.take("weight", ["I8"], (num_rows, width))
            codes = partial(self._unsigned_codes, tensor)
        return self.matrix(
            module,
            tensor,
            codes=codes,
            scales=module.take_grid("weight_scale", FLOAT_TYPES, self.block).read,
            zeros=None if self.symmetric else self._take_zeros(module),
            index_part="weight_g_idx",
        )

    def _unsigned_codes(self, tensor: StoredTensor, start: int, stop: int) -> ByteArray:
        codes = tensor.read_bytes(start, stop) + np.uint8(2 ** (self.bits - 1))
        if int(codes.max(initial=0)) >= 2**self.bits:
            raise damaged_tensor(tensor, f"has a weight of more than {self.bits} bits")
        return codes

    def _take_zeros(self, module: StoredModule) -> RowReader:
        is_packed = module.type_of(_ZEROS) == "I32" and module.has("weight_packed")
        if is_packed and self.block.rows == 1:
            shape = num_words(module.num_rows, self.bits), module.grid_shape(self.block)[1]
            if module.shape[0] > module.num_rows and module.num_rows * self.bits % 32:
                raise module.error(_ZEROS, "is of a stack whose matrices do not fill whole words")
            return across_rows(module.take(_ZEROS, ["I32"], shape).read_bytes, self.bits)
        grid = module.take_grid(_ZEROS, ["I8", "I32"], self.block)

        def unsigned(start: int, stop: int) -> Float32Array:
            return grid.read(start, stop) + np.float32(2 ** (self.bits - 1))

        return unsigned


def read(config: Fields) -> QuantizationConfig:
    _refuse_other_arithmetic(config)
    if config.has("quantization_config"):  # as the first releases nested it
        config = config.part("quantization_config")
    _check_format(config)
    groups = config.part("config_groups")
    if len(groups.values) > MAX_RULES:
        raise config.error(f"config_groups has over {MAX_RULES} groups, which is the limit.")
    ranked = []
    for group in map(groups.part, groups.values):
        _check_format(group)
        scheme = _read_scheme(group.part("weights")) if group.has("weights") else None
        targets = names_at(group, "targets")
        for rank in set(map(_rank, targets)):
            own = [target for target in targets if _rank(target) == rank]
            ranked.append((rank, ModuleList(own, group, "targets"), scheme))
    ranked.sort(key=lambda rule: rule[0])
    rules = [(ModuleList.read(config, "ignore"), None), *(rule[1:] for rule in ranked)]
    return QuantizationConfig("compressed-tensors", rules)


def _rank(target: str) -> int:
    """A name wins over a regular expression, and that over a class."""
    return 2 if target in _CLASSES else int(target.startswith(REGEX_MARK))


def _check_format(config: Fields) -> None:
    if config.get("format", "dense") not in _FORMATS:
        raise config.wrong("format", f"one of {', '.join(_FORMATS)}")


def _refuse_other_arithmetic(config: Fields) -> None:
    sparsity = config.part("sparsity_config")
    if sparsity.get("format", "dense") != "dense":
        raise sparsity.wrong("format", "dense, since compressed sparse weights are not supported")
    groups = config.part("transform_config").part("config_groups")
    for group in map(groups.part, groups.values):
        uses = group.get("apply", [])
        for use in uses if isinstance(uses, list) else [uses]:
            location = use.get("location") if isinstance(use, dict) else None
            if location not in ("weight_input", "weight_output"):  # which are in the weights
                raise group.error("it transforms activations, which is not supported.")


def _read_scheme(weights: Fields) -> Scheme:
    bits, block = read_bits(weights, "num_bits"), _read_block(weights)
    symmetric, kind = weights.boolean("symmetric", True), str(weights.get("type", "int")).lower()
    if kind == "int":
        reorders = weights.get("actorder") in (True, "group", "dynamic")
        return Integers(bits, block, symmetric, reorders)
    if kind != "float":
        raise weights.wrong("type", "int or float")
    if not symmetric:
        raise weights.wrong("symmetric", "true for floats")
    if bits == 8:
        return Fp8((block,))
    if block not in _FP4_BY_GROUP:
        raise weights.wrong("group_size", "16 (NVFP4) or 32 (MXFP4) for 4-bit floats")
    return _FP4_BY_GROUP[block]


def _read_block(weights: Fields) -> Block:
    match str(weights.get("strategy", "group" if weights.has("group_size") else "tensor")).lower():
        case "tensor":
            return BY_TENSOR
        case "channel":
            return BY_CHANNEL
        case "group" | "tensor_group":
            return Block(1, read_group_size(weights, "group_size"))
        case "block":
            return read_block(weights, "block_structure")
    raise weights.wrong("strategy", "tensor, channel, group, tensor_group or block")
