"""Hands a GGUF file's tensors to a model, and sees that none is missing or left over."""

import math
from collections import Counter
from collections.abc import Callable
from typing import cast

from ebbtide.config.model import ModelSettings
from ebbtide.weights.checkpoint import StoredCheckpoint
from ebbtide.weights.gguf.model import GgufModel
from ebbtide.weights.gguf.tensors import GgufTensor
from ebbtide.weights.stored import StoredTensor

ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")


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
    is_float = usual_type in ("F16", "F32")
    if settings.load_format == "dummy":
        if is_float or usual_type == "BF16":
            return []
        made = settings.quantization or "bf16"
        return [f"{model.name} has {usual_type} weights, but dummy weights are {made}."]
    if settings.quantization is not None and num_narrow:
        return [
            f"{model.name} has {num_narrow / weights.total():.0%} of its weights in 4 to 6 bits. "
            f"Quantization {settings.quantization} has no effect on those."
        ]
    if is_float and settings.quantization is None:
        return [f"{model.name} has {usual_type} weights, which are rounded to bf16."]
    return []


class GgufCheckpoint(StoredCheckpoint):
    """`restore` undoes what llama.cpp's converter did to a tensor's values."""

    def __init__(
        self, model: GgufModel, restore: Callable[[GgufTensor], GgufTensor] = lambda tensor: tensor
    ) -> None:
        super().__init__(model.name, model.tensors, "its metadata")
        self.pass_over("|".join(ROPE_TENSORS))
        self._restore = restore

    def take(self, name: str, *shape: int) -> GgufTensor:
        return self._restore(cast(GgufTensor, super().take(name, *shape)))

    def _fits(self, tensor: StoredTensor, shape: tuple[int, ...]) -> bool:
        """The converter adds and drops axes of size 1, and folds Mamba2's norm into rows."""
        if tensor.type.unpack and (len(shape) == 1 or tensor.shape[-1] != shape[-1]):
            return False  # blocks of integers are read in whole rows
        if len(shape) == 1:
            return math.prod(tensor.shape) == shape[0]
        return [size for size in tensor.shape if size != 1] == [size for size in shape if size != 1]
