"""Hands a GGUF file's tensors to a model, and sees that none is missing or left over."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import cast

from ebbtide.weights.checkpoint import StoredCheckpoint
from ebbtide.weights.gguf.model import GgufModel
from ebbtide.weights.gguf.tensors import GgufTensor
from ebbtide.weights.stored import StoredTensor

ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")


class GgufCheckpoint(StoredCheckpoint):
    """`restore` undoes what llama.cpp's converter did to a tensor's values."""

    def __init__(
        self, model: GgufModel, restore: Callable[[GgufTensor], GgufTensor] = lambda tensor: tensor
    ) -> None:
        super().__init__(model.name, model.tensors, "its metadata")
        self.pass_over("|".join(ROPE_TENSORS))
        self.pass_over(
            r".*\.input_scale"
        )  # for kernels that round their inputs to 4 or 8-bit floats
        self._restore = restore

    def take(self, name: str, *shape: int) -> GgufTensor:
        tensor = cast(GgufTensor, super().take(name, *shape))
        # NVFP4 has a scale for the whole matrix, and what is quantised from it keeps that.
        if tensor.type.unpack and self.has(beside := name.removesuffix(".weight") + ".scale"):
            count = shape[0] if len(shape) == 3 else 1
            if self._fits(self._tensors[beside], (count,)):
                tensor = replace(tensor, factors=cast(GgufTensor, super().take(beside, count)))
        return self._restore(tensor)

    def _fits(self, tensor: StoredTensor, shape: tuple[int, ...]) -> bool:
        """The converter adds and drops axes of size 1, and folds Mamba2's norm into rows."""
        if tensor.type.unpack and (len(shape) == 1 or tensor.shape[-1] != shape[-1]):
            return False  # blocks of integers are read in whole rows
        if len(shape) == 1:
            return math.prod(tensor.shape) == shape[0]
        return [size for size in tensor.shape if size != 1] == [size for size in shape if size != 1]
