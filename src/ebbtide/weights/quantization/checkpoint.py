"""Safetensors in which some matrices are quantised.

The tensors say which: tools disagree on what a list of skipped modules means, and some keep the
config when they save a model in bf16. The config says what their bytes stand for.
"""

from collections.abc import Sequence
from pathlib import Path

from ebbtide.types.errors import ModelLoadError
from ebbtide.types.quantized import TensorSource
from ebbtide.weights.checkpoint import SafetensorsCheckpoint
from ebbtide.weights.quantization.scheme import QuantizationConfig
from ebbtide.weights.quantization.stored_module import StoredModule
from ebbtide.weights.stored import FLOAT_TYPES, StoredTensor

# They are for rounding activations and the KV cache, which the engine does in its own way.
_CALIBRATION = (
    r".*[._]((input|output|activation|[qkv]|kv|prob)_(global_scale|scale|zero_point)"
    r"|input_scale_ub|[kv]_proj\.[kv]_bias|shape|_amax)"
)
_PACKED_PARTS = ("qweight", "weight_packed")
# Older tools write these though a module has no use for them, and fill them with zeros.
_IDLE_PARTS = ("bias", "weight_zero_point")
_MOST_IDLE_BYTES = 64 << 20


class QuantizedCheckpoint(SafetensorsCheckpoint):
    def __init__(self, model: str, paths: Sequence[Path], config: QuantizationConfig) -> None:
        super().__init__(model, paths)
        self._quantization = config
        self._quantized: list[str] = []  # modules

    def has(self, name: str) -> bool:
        return super().has(name) or any(map(self._module(name, 1, 1).has, _PACKED_PARTS))

    def take(self, name: str, *shape: int) -> TensorSource:
        if len(shape) < 2 or not self._is_quantized(name):
            return super().take(name, *shape)
        owner, schemes = name.removesuffix(".weight"), self._quantization.schemes
        if len(schemes) > 1 and (listed := self._quantization.scheme_of(owner)):
            schemes = [listed]
        # A module may be listed under a name that it had only in memory. Then its tensors pick.
        fitting, errors = [], []
        for scheme in schemes:
            module = self._module(name, *shape)
            try:
                fitting.append((scheme.take(module), module.taken))
            except ModelLoadError as error:
                errors.append(error)
        if not fitting:
            raise errors[0]
        matrix, taken = max(fitting, key=lambda each: len(each[1]))
        self._unclaimed.difference_update(taken)
        self._quantized.append(owner)
        return matrix

    def take_transposed(self, name: str, num_rows: int, width: int) -> TensorSource:
        """Tools that quantise GPT-2 store its matrices as they do any others."""
        if self._is_quantized(name):
            return self.take(name, num_rows, width)
        return super().take_transposed(name, num_rows, width)

    def finish(self, among: str = ".*") -> None:
        self.pass_over(_CALIBRATION)
        idle = {f"{module}.{part}" for module in self._quantized for part in _IDLE_PARTS}
        self._unclaimed -= {
            name for name in idle & self._unclaimed if _is_zero(self._tensors[name])
        }
        super().finish(among)

    def _module(self, name: str, *shape: int) -> StoredModule:
        return StoredModule(self._model, self._tensors, name, shape)

    def _is_quantized(self, name: str) -> bool:
        if not self._quantization.schemes:
            return False
        if name in self._tensors:
            return self._tensors[name].type.name not in FLOAT_TYPES
        return self.has(name)


def _is_zero(tensor: StoredTensor) -> bool:
    size = tensor.num_bytes
    return 0 < size <= _MOST_IDLE_BYTES and not tensor.source.read(tensor.offset, size).any()
