"""Says where a GGUF model's weights in memory will not be what the user may expect."""

import math
from collections import Counter
from collections.abc import Callable

from ebbtide.config.model import ModelSettings
from ebbtide.types.quantized import GroupFormat
from ebbtide.types.sizes import format_bytes
from ebbtide.weights.gguf.model import GgufModel
from ebbtide.weights.gguf.tensors import GgufTensor
from ebbtide.weights.stored import FLOAT_TYPES

_QUIET_GROWTH = 1.15
_NEVER_LOADED = "per_layer_token_embd.weight"


def format_notices(model: GgufModel, settings: ModelSettings) -> list[str]:
    """Says where the weights in memory will be neither the file's nor those that were asked for."""
    weights = Counter[str]()
    num_narrow = 0
    for tensor in model.tensors.values():
        weights[tensor.type.name] += math.prod(tensor.shape)
        if tensor.type.group_format is not None and tensor.type.group_format.bits < 8:
            num_narrow += math.prod(tensor.shape)
    if not weights:
        return []
    usual_type = weights.most_common(1)[0][0]
    if settings.load_format == "dummy":
        if usual_type in FLOAT_TYPES:
            return []
        made = settings.quantization or "bf16"
        return [f"{model.name} has {usual_type} weights, but dummy weights are {made}."]
    if settings.quantization is None or not num_narrow:
        return []
    return [
        f"{model.name} has {num_narrow / weights.total():.0%} of its weights in 2 to 6 bits. "
        f"Quantization {settings.quantization} has no effect on those."
    ]


def growth_notices(
    model: GgufModel,
    settings: ModelSettings,
    grouped_bits: Callable[[GroupFormat, GroupFormat | None, str | None], float],
) -> list[str]:
    """Names the types that take more memory than file. `grouped_bits` is the hardware's."""
    if settings.load_format == "dummy":
        return []
    types, file_bytes, memory_bytes = set(), 0, 0.0
    for tensor in model.tensors.values():
        if (kept := tensor.type.group_format) is None or tensor.name == _NEVER_LOADED:
            continue
        bits = grouped_bits(kept, _partner(model, tensor).type.group_format, settings.quantization)
        if (num_bytes := math.prod(tensor.shape) * bits / 8) > _QUIET_GROWTH * tensor.num_bytes:
            types.add(tensor.type.name)
            file_bytes += tensor.num_bytes
            memory_bytes += num_bytes
    if not types:
        return []
    return [
        f"{model.name} has weights in {', '.join(sorted(types))} that are widened as they load: "
        f"{format_bytes(file_bytes)} in the file take about {format_bytes(memory_bytes)} in memory."
    ]


def _partner(model: GgufModel, tensor: GgufTensor) -> GgufTensor:
    """A gate and its up projection share one matrix."""
    for own, other in ((".ffn_gate", ".ffn_up"), (".ffn_up", ".ffn_gate")):
        if own in tensor.name:
            return model.tensors.get(tensor.name.replace(own, other), tensor)
    return tensor
