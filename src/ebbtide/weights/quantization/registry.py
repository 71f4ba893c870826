"""Finds a checkpoint's quantization config, and the reader of its method."""

import importlib
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ebbtide.config.model import ModelSettings
from ebbtide.types.checks import shown
from ebbtide.types.errors import SettingsError
from ebbtide.weights.json_files import Fields, read_optional_object

if TYPE_CHECKING:
    from ebbtide.weights.quantization.scheme import QuantizationConfig

KEYS = ("quantization_config", "compression_config", "quantization")  # the last is MLX's
# Where config.json may not tell. Each has its method, and keys by which it is known.
SIDE_FILES = {
    "hf_quant_config.json": ("modelopt", {"quantization", "quant_algo"}),
    "quantize_config.json": ("gptq", {"bits"}),
    "quant_config.json": ("awq", {"w_bit"}),
}
# By quant_method. A module is imported only for a checkpoint that needs it.
_READERS = {
    **dict.fromkeys(("fp8", "fbgemm_fp8"), "fp8"),
    **dict.fromkeys(("compressed-tensors", "compressed_tensors"), "compressed_tensors"),
    **dict.fromkeys(("modelopt", "modelopt_fp4", "modelopt_mixed"), "modelopt"),
    "awq": "awq",
    "gptq": "gptq",
}
_ORIGIN = "_file"  # our own key in a config that came from one of SIDE_FILES


def with_side_file(config: Mapping[str, Any], folder: Path) -> Mapping[str, Any]:
    """config.json, with a quantization_config if it has none and a file beside it does."""
    if not any(map(config.get, KEYS)):
        for name, (method, keys) in SIDE_FILES.items():
            stated = read_optional_object(folder / name)
            if not keys.isdisjoint(stated):
                return {**config, KEYS[0]: {"quant_method": method, **stated, _ORIGIN: name}}
    return config


def read_quantization(model: str, config: Mapping[str, Any]) -> "QuantizationConfig | None":
    """None also for gpt-oss's MXFP4, which is up to the family."""
    if (key := next(filter(config.get, KEYS), None)) is None:
        return None
    stated = Fields(config, f"config.json of {model}").part(key)
    if (file := stated.get(_ORIGIN)) in list(SIDE_FILES):
        stated = Fields(stated.values, f"{file} of {model}")
    is_modelopt = stated.has("quant_algo") or stated.has("quantization")
    method = str(stated.get("quant_method", "modelopt" if is_modelopt else None)).lower()
    if (key, method) == (KEYS[0], "mxfp4"):
        return None
    if method not in _READERS:
        raise stated.error(
            f"the model is quantized ({shown(stated.get('quant_method', stated.values))}) in a way "
            "that is not supported. Use a checkpoint in bf16, FP8, compressed-tensors, ModelOpt, "
            "AWQ or GPTQ, or a GGUF file."
        )
    reader = importlib.import_module(f"{__package__}.{_READERS[method]}")
    found: QuantizationConfig = reader.read(stated)
    return found


def check_method(settings: ModelSettings, found: "QuantizationConfig | None") -> None:
    """vLLM's command lines name the checkpoint's method, which here changes nothing."""
    asked = settings.quantization
    if asked is None or settings.rounding is not None:
        return
    if found is None:
        raise SettingsError(
            f"quantization is {asked}, but {settings.model} is not a checkpoint of that kind. "
            "Leave it out, or use int8 or int4, which round any checkpoint as it loads."
        )
    if found.method not in (("awq", "gptq") if asked == "moe_wna16" else (asked,)):
        raise SettingsError(
            f"quantization is {asked}, but {settings.model} is quantized with {found.method}. "
            "Leave it out: the checkpoint says what it holds."
        )
