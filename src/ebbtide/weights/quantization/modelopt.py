"""NVIDIA's ModelOpt, from config.json or from hf_quant_config.json."""

from collections import defaultdict

from ebbtide.weights.json_files import Fields
from ebbtide.weights.quantization.fp4 import Fp4
from ebbtide.weights.quantization.fp8 import Fp8
from ebbtide.weights.quantization.module_lists import MAX_MODULE_NAMES, MAX_RULES, ModuleList
from ebbtide.weights.quantization.scheme import QuantizationConfig, Scheme
from ebbtide.weights.quantization.stored_module import BY_CHANNEL, BY_TENSOR, WHOLE, Block

_NVFP4 = Fp4(16, "weight", "weight_scale_2")
_MXFP4 = Fp4(32, "weight")
# With the group size that each must have. W4A16 differs only in its activations.
_SCHEMES: dict[str, tuple[Scheme, int | None]] = {
    "FP8": (Fp8((BY_TENSOR,)), None),
    "FP8_PER_CHANNEL_PER_TOKEN": (Fp8((BY_CHANNEL,)), None),
    "MXFP8": (Fp8((Block(1, 32),)), 32),
    "NVFP4": (_NVFP4, 16),
    "W4A16_NVFP4": (_NVFP4, 16),
    "MXFP4": (_MXFP4, 32),
    "W4A16_MXFP4": (_MXFP4, 32),
}
_BY_BLOCK = "FP8_PB_WO"


def read(config: Fields) -> QuantizationConfig:
    if config.has("quantization"):
        config = config.part("quantization")
    rules: list[tuple[ModuleList, Scheme | None]] = [
        (ModuleList.read(config, "ignore", "exclude_modules"), None)
    ]
    if config.get("quant_algo") == "MIXED_PRECISION":
        rules += _read_layers(config)
    elif config.has("quant_algo"):  # which one that quantises only the KV cache lacks
        rules.append((ModuleList.every_linear(config), _read_scheme(config)))
    return QuantizationConfig("modelopt", rules)


def _read_layers(config: Fields) -> list[tuple[ModuleList, Scheme]]:
    key = "quantized_layers"
    layers = config.part(key)
    if not 0 < len(layers.values) <= MAX_MODULE_NAMES:
        raise config.wrong(key, f"an object with 1 to {MAX_MODULE_NAMES:,} modules")
    names = defaultdict(list)
    for name in layers.values:
        names[_read_scheme(layers.part(name))].append(name)
    if len(names) > MAX_RULES:
        raise config.error(f"{key} has over {MAX_RULES} schemes, which is the limit.")
    return [(ModuleList(own, config, key), scheme) for scheme, own in names.items()]


def _read_scheme(config: Fields) -> Scheme:
    algorithm = str(config.get("quant_algo")).upper()
    if algorithm == _BY_BLOCK:
        size = config.integer("group_size", 1, WHOLE, 128)
        return Fp8((Block(size, size),))
    if algorithm not in _SCHEMES:
        raise config.wrong("quant_algo", f"one of {', '.join([*_SCHEMES, _BY_BLOCK])}")
    scheme, group_size = _SCHEMES[algorithm]
    if group_size and config.get("group_size", group_size) != group_size:
        raise config.wrong("group_size", f"{group_size} for {algorithm}")
    return scheme
