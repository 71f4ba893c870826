"""Finds the scales that a checkpoint was calibrated with for an FP8 KV cache."""

from ebbtide.models.tensors import Name, Tensors
from ebbtide.types.errors import ModelLoadError

# Within the attention module: compressed-tensors', ModelOpt's, and older ones. {0} is k or v.
_SPELLINGS = (
    "{0}_scale",
    "{0}_proj.{0}_scale",
    "qkv_proj.{0}_scale",
    "{0}_proj.output_scale",
    "kv_scale",
)
_RANGE = 1e-12, 1e12


def read_kv_scales(tensors: Tensors, output: Name) -> tuple[float, float]:
    """Of keys and of values, or 1. `output` names a matrix of the attention module."""
    module = tensors.full_name(output, "").rpartition(".")[0]
    return _read_scale(tensors, module, "k"), _read_scale(tensors, module, "v")


def _read_scale(tensors: Tensors, module: str, letter: str) -> float:
    for spelling in _SPELLINGS:
        name = f"{module}.{spelling.format(letter)}"
        if (scales := tensors.checkpoint.read_calibration(name)) is None:
            continue
        # Of scales by head the largest serves all, since FP8 is as precise for smaller values.
        scale = float(scales.max())
        if not _RANGE[0] <= scale <= _RANGE[1]:
            raise ModelLoadError(
                f"the checkpoint's {name} is {scale}, which cannot be the scale of an FP8 KV "
                "cache. Leave out --kv-cache-dtype."
            )
        return scale
    return 1.0
