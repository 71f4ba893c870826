"""Hands a GGUF file's tensors to a model, and sees that none is missing or left over."""

import math
import re
from collections import Counter
from collections.abc import Callable

from ebbtide.config.model import ModelSettings
from ebbtide.types.checks import shown
from ebbtide.types.errors import ModelLoadError
from ebbtide.types.quantized import TensorSource
from ebbtide.weights.checkpoint import unstacked
from ebbtide.weights.gguf.model import GgufModel
from ebbtide.weights.gguf.tensors import GgufTensor, QuantizedMatrix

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


class GgufCheckpoint:
    """A `Checkpoint`. `restore` undoes what llama.cpp's converter did to a tensor's values."""

    def __init__(
        self, model: GgufModel, restore: Callable[[GgufTensor], GgufTensor] = lambda tensor: tensor
    ) -> None:
        self._model = model
        self._restore = restore
        self._unclaimed = set(model.tensors).difference(ROPE_TENSORS)

    def has(self, name: str) -> bool:
        return name in self._model.tensors

    def pass_over(self, pattern: str) -> None:
        self._unclaimed = {name for name in self._unclaimed if not re.fullmatch(pattern, name)}

    def take(self, name: str, *shape: int) -> TensorSource:
        return self._restore(self._take(name, shape))

    def take_tied(self, name: str, twin: str, *shape: int) -> tuple[TensorSource, TensorSource]:
        table = self.take(name, *shape)
        return table, self.take(twin, *shape) if self.has(twin) else table

    def finish(self) -> None:
        if self._unclaimed:
            more = f" and {len(self._unclaimed) - 1:,} more" if len(self._unclaimed) > 1 else ""
            raise ModelLoadError(
                f"{self._model.name} has unclaimed tensor {shown(min(self._unclaimed))}{more}: "
                "the model that its metadata describes has no use for it."
            )

    def _take(self, name: str, shape: tuple[int, ...]) -> GgufTensor:
        file, entry = self._model.name, self._model.tensors.get(name)
        if entry is None:
            raise ModelLoadError(f"{file} is missing tensor {name}, which its metadata calls for.")
        if not _fits(entry.shape, shape):
            raise ModelLoadError(
                f"{file} has tensor {name} of shape {list(entry.shape)}, where its metadata calls "
                f"for {list(shape)}."
            )
        self._unclaimed.discard(name)
        shape = unstacked(shape)
        if entry.type.group_format is None:
            return GgufTensor(entry, shape)
        if len(shape) == 1 or shape[1] != entry.shape[-1]:
            raise ModelLoadError(
                f"{file} stores {name} as {entry.type.name}, which is for matrices."
            )
        return QuantizedMatrix(entry, shape)


def _fits(stored: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    """The converter adds and drops axes of size 1, and folds Mamba2's norm into rows."""
    if len(shape) == 1:
        return math.prod(stored) == shape[0]
    return [size for size in stored if size != 1] == [size for size in shape if size != 1]
