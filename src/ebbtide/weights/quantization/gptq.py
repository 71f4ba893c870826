"""GPTQ, as AutoGPTQ and GPTQModel write it."""

from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ebbtide.types.arrays import Float32Array
from ebbtide.types.quantized import TensorSource
from ebbtide.weights.json_files import Fields
from ebbtide.weights.quantization.integers import IntegerScheme, read_bits, read_group_size
from ebbtide.weights.quantization.module_lists import MAX_RULES, REGEX_MARK, ModuleList, names_at
from ebbtide.weights.quantization.scheme import QuantizationConfig, Scheme
from ebbtide.weights.quantization.stored_module import Block, StoredModule, damaged_tensor
from ebbtide.weights.quantization.transposed import TransposedTensors
from ebbtide.weights.quantization.words import across_rows, along_rows


@dataclass(frozen=True)
class Gptq(IntegerScheme):
    name = "GPTQ"
    is_v1: bool = True  # which stores each zero point less one

    def take(self, module: StoredModule) -> TensorSource:
        stored = TransposedTensors(module, self.bits, self.block, packs_outputs=False)
        # Added to whole words, since a zero point of 0 has borrowed from its neighbour.
        ones = np.uint32(self.is_v1 * 0xFFFFFFFF // (2**self.bits - 1))

        def zero_words(start: int, stop: int) -> NDArray[Any]:
            words: NDArray[Any] = stored.zeros.read(start, stop).view("<u4") + ones
            return words

        zeros = across_rows(zero_words, self.bits)

        def symmetric_scales(start: int, stop: int) -> Float32Array:
            if (zeros(start, stop) != 2 ** (self.bits - 1)).any():
                problem = "has zero points that the config's sym and checkpoint_format rule out"
                raise damaged_tensor(stored.zeros.tensor, problem)
            return stored.scales(start, stop)

        return self.matrix(
            module,
            stored.codes.tensor,
            codes=along_rows(stored.codes.read, self.bits, module.width),
            scales=symmetric_scales if self.symmetric else stored.scales,
            zeros=None if self.symmetric else zeros,
            index_part="g_idx",
            held_bytes=stored.held_bytes,
        )


def read(config: Fields) -> QuantizationConfig:
    for key in ("is_marlin_format", "rotation", "adapter"):
        if config.get(key):
            raise config.error(f"{key} is set, which is not supported.")
    if config.get("pack_dtype", "int32") != "int32":
        raise config.wrong("pack_dtype", "int32")
    scheme = _read_scheme(config)
    skips_head = not config.boolean("lm_head", False)
    head = ModuleList(["lm_head"], config, "lm_head"), None if skips_head else scheme
    return QuantizationConfig("gptq", [*_read_dynamic(config), head, (_targets(config), scheme)])


def _read_scheme(config: Fields) -> Gptq:
    key = max("checkpoint_format", "format", key=config.has)
    if (layout := str(config.get(key, "gptq")).lower()) not in ("gptq", "gptq_v2"):
        raise config.wrong(key, "gptq or gptq_v2")
    return Gptq(
        read_bits(config, "bits"),
        Block(1, read_group_size(config, "group_size", 128)),
        symmetric=config.boolean("sym", False),  # unless it is stated, the zero points are used
        reorders=config.boolean("desc_act", False) and not config.boolean("static_groups", False),
        is_v1=layout == "gptq",
    )


def _read_dynamic(config: Fields) -> list[tuple[ModuleList, Scheme | None]]:
    """Regular expressions: after `-:` for modules that are skipped, or with their own settings."""
    dynamic = config.part("dynamic")

    def scheme_of(entry: str) -> Scheme | None:
        if entry.startswith("-:"):
            return None
        own = dynamic.part(entry)
        return _read_scheme(Fields({**config.values, **own.values}, own.origin))

    rules: list[tuple[ModuleList, Scheme | None]] = []
    for scheme, entries in groupby(dynamic.values, scheme_of):
        if len(rules) == MAX_RULES:
            raise config.error(f"dynamic changes its settings over {MAX_RULES} times, the limit.")
        patterns = [REGEX_MARK + each.removeprefix("-:").removeprefix("+:") for each in entries]
        rules.append((ModuleList(patterns, config, "dynamic"), scheme))
    return rules


def _targets(config: Fields) -> ModuleList:
    key = "modules_in_block_to_quantize"
    if not (stated := config.get(key)):
        return ModuleList.every_linear(config)
    if isinstance(stated, list) and all(isinstance(each, list) for each in stated):
        stated = [name for stage in stated for name in stage]
    return ModuleList(names_at(Fields({key: stated}, config.origin), key), config, key)
