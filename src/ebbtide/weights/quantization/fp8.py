"""8-bit floats with a scale for the tensor, for each output, or for each block."""

from dataclasses import dataclass
from functools import partial

from ebbtide.types.quantized import ScaledFormat, TensorSource
from ebbtide.weights.json_files import Fields, is_whole_number
from ebbtide.weights.quantization.module_lists import ModuleList
from ebbtide.weights.quantization.scaled import ScaledMatrix
from ebbtide.weights.quantization.scheme import QuantizationConfig
from ebbtide.weights.quantization.stored_module import (
    BY_CHANNEL,
    BY_TENSOR,
    EXPONENT_TYPES,
    FP8_TYPES,
    WHOLE,
    Block,
    StoredModule,
    read_numbers,
)
from ebbtide.weights.stored import FLOAT_TYPES


@dataclass(frozen=True)
class Fp8:
    name = "FP8"
    blocks: tuple[Block, ...] = (BY_TENSOR, BY_CHANNEL)  # the scales' shape picks one

    def group_format(self, width: int) -> None:
        return None

    def scaled_format(self, width: int) -> ScaledFormat:
        return ScaledFormat("e4m3", min(self.blocks[0].inputs, width))

    def take(self, module: StoredModule) -> TensorSource:
        codes = module.take("weight", FP8_TYPES, (module.num_rows, module.width))
        # Both multiply. The second is the inverse of what the weights were multiplied by.
        part = max("weight_scale", "weight_scale_inv", key=module.has)
        scales = module.take_grid(part, [*FLOAT_TYPES, *EXPONENT_TYPES], *self.blocks)
        size = min(scales.block.inputs, module.width)
        return ScaledMatrix(
            scheme=self,
            scaled_format=ScaledFormat("e4m3" if codes.type.name == "F8_E4M3" else "e5m2", size),
            shape=module.shape,
            tensor=codes,
            codes=partial(read_numbers, codes),
            scales=scales.read,
        )


def read(config: Fields) -> QuantizationConfig:
    if config.get("expert_dtype", "fp8") != "fp8":
        raise config.wrong("expert_dtype", "fp8")
    key = "weight_block_size"
    scheme = Fp8((read_block(config, key),)) if config.has(key) else Fp8()
    keys = ("modules_to_not_convert", "ignored_layers")
    skipped = ModuleList.read(config, *keys, besides=["lm_head"])
    converted = ModuleList.read(config, "modules_to_convert", besides=["Linear"])
    return QuantizationConfig("fp8", [(skipped, None), (converted, scheme)])


def read_block(config: Fields, key: str) -> Block:
    sizes = config.get(key)
    if isinstance(sizes, str):  # older compressed-tensors wrote 128x128
        sizes = [int(each) if each.isdecimal() else 0 for each in sizes[:24].split("x")]
    is_pair = isinstance(sizes, list | tuple) and len(sizes) == 2
    if not is_pair or not all(is_whole_number(size) and 0 < size < WHOLE for size in sizes):
        raise config.wrong(key, "two positive whole numbers: a block's outputs and inputs")
    return Block(*map(int, sizes))
