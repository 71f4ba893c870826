"""AWQ, in AutoAWQ's GEMM layout."""

from dataclasses import dataclass

from ebbtide.types.quantized import TensorSource
from ebbtide.weights.json_files import Fields
from ebbtide.weights.quantization.integers import IntegerScheme, read_group_size
from ebbtide.weights.quantization.module_lists import ModuleList
from ebbtide.weights.quantization.scheme import QuantizationConfig
from ebbtide.weights.quantization.stored_module import Block, StoredModule
from ebbtide.weights.quantization.transposed import TransposedTensors
from ebbtide.weights.quantization.words import across_rows

_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)  # a word has the even outputs of eight, and then the odd ones


@dataclass(frozen=True)
class Awq(IntegerScheme):
    name = "AWQ"

    def take(self, module: StoredModule) -> TensorSource:
        stored = TransposedTensors(module, self.bits, self.block, packs_outputs=True)
        return self.matrix(
            module,
            stored.codes.tensor,
            codes=across_rows(stored.codes.read, self.bits, _PLACES),
            scales=stored.scales,
            zeros=across_rows(stored.zeros.read, self.bits, _PLACES),
            held_bytes=stored.held_bytes,
        )


def read(config: Fields) -> QuantizationConfig:
    for key in ("version", "format", "checkpoint_format"):
        if str(config.get(key, "gemm")).lower() != "gemm":
            raise config.wrong(key, "gemm, the one layout of AWQ that is supported")
    if config.get("backend") == "llm-awq":
        raise config.wrong("backend", "autoawq: the layout of llm-awq is not supported")
    if config.get(key := max("bits", "w_bit", key=config.has), 4) != 4:
        raise config.wrong(key, "4")
    group_size = read_group_size(config, max("group_size", "q_group_size", key=config.has), 128)
    skipped = ModuleList.read(config, "modules_to_not_convert", besides=["lm_head"])
    scheme = Awq(4, Block(1, group_size), symmetric=False)
    return QuantizationConfig("awq", [(skipped, None), (ModuleList.every_linear(config), scheme)])
