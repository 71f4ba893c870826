"""Walks a model's forward pass with widths for tensors, to learn its weights and its sizes."""

from collections import defaultdict

import torch

from ebbtide.backends.cuda.kernels.attention import MAX_HEAD_SIZE
from ebbtide.backends.cuda.kernels.experts import MAX_EXPERTS
from ebbtide.backends.cuda.weights import WeightPlan
from ebbtide.ops import Attention, GatedLinear, Linear, Mixture, Model, Norm
from ebbtide.types.errors import ModelLoadError, SettingsError


class Survey:
    """Implements `ops.Ops`. Refuses what the kernels cannot run."""

    def __init__(self, model: Model, dtype: torch.dtype) -> None:
        self.weights = WeightPlan(dtype)
        self.layers: list[Attention] = []
        # Where a norm stands between a block and the residual, training did not keep the block's
        # outputs small, and they pass float16's 65,504.
        self.fits_float16 = True
        self.head_weight: Linear
        self.head_cap: float | None
        self.head_inputs: int
        self.head_outputs: int  # with the padding
        self._specs = model.cache_specs
        self._element_bytes = dtype.itemsize
        self._bytes_by_use: dict[object, int] = defaultdict(int)
        for spec in model.cache_specs:
            if spec.dtype == "int8":
                raise SettingsError(
                    f"--kv-cache-dtype {spec.dtype} is not supported on a GPU, where the KV cache "
                    "has the type of the weights. Leave it out, or use --device cpu."
                )
        model.forward(self)

    @property
    def bytes_per_row(self) -> int:
        """One tensor for each use, at its widest: torch's allocator keeps each size that it met."""
        return sum(self._bytes_by_use.values())

    def embed(self, table: Linear, scale: float = 1.0) -> int:
        self.weights.add_matrix(table)
        return self._take("embedding", table.parts[0].shape[1])

    def add_positions(self, x: int, table: Linear) -> int:
        self.weights.add_matrix(table)
        return self._take("positions", x)

    def norm(self, x: int, norm: Norm) -> int:
        self.weights.add_norm(norm)
        return self._take("norm", x)

    def post_norm(self, x: int, norm: Norm, residual: int | None = None) -> int:
        self.weights.add_norm(norm)
        self.fits_float16 &= residual is None
        return self._take("post norm", x)

    def linear(self, x: int, weight: Linear, residual: int | None = None) -> int:
        width = self.weights.add_matrix(weight)
        if weight.activation is not None:
            self._take("activation", width)
        return self._take(weight.role, width) if residual is None else residual

    def gated_linear(self, x: int, weight: GatedLinear) -> int:
        width = self._take("gate and up", self.weights.add_matrix(weight)) // 2
        # A model holds one layer's result until it has the next one's.
        self._take("gated", 2 * width)
        return width

    def experts(self, x: int, mixture: Mixture, residual: int | None = None) -> int:
        num_experts = len(mixture.experts)
        if num_experts > MAX_EXPERTS:
            raise ModelLoadError(
                f"the model has {num_experts:,} experts in a layer; "
                f"the CUDA kernels take at most {MAX_EXPERTS}."
            )
        self.weights.add_mixture(mixture)
        self._take("routing", num_experts + mixture.top_k, element_bytes=4)
        self._take("pairs", mixture.top_k * (mixture.experts[0].gate_up.gate.shape[0] + x))
        return self._take("mixed", x)

    def attention(self, qkv: int, layer: Attention, outputs_only: bool = False) -> int:
        head_size = self._specs[layer.group].head_size
        if head_size > MAX_HEAD_SIZE:
            raise ModelLoadError(
                f"the model's heads have {head_size:,} elements; "
                f"the CUDA kernels take at most {MAX_HEAD_SIZE}."
            )
        self.layers.append(layer)
        if layer.rope is not None:
            self.weights.add_rope(layer.rope)
            self._take(layer.rope, 3 * len(layer.rope.frequencies), element_bytes=4)
        for norm in (layer.query_norm, layer.key_norm):
            if norm is not None:
                self.weights.add_norm(norm)
        width = layer.num_heads * head_size
        self._take("last layer's qkv", qkv)
        self._take("queries, and two layers' results", 3 * width)
        return width

    def output_rows(self, x: int) -> int:
        return self._take("output rows", x)

    def sum_over_ranks(self, x: int, residual: int | None = None) -> int:
        return x

    def head(self, x: int, weight: Linear, cap: float | None = None) -> None:
        self.head_weight, self.head_cap = weight, cap
        self.head_inputs, self.head_outputs = x, self.weights.add_matrix(weight)

    def _take(self, use: object, width: int, element_bytes: int | None = None) -> int:
        size = width * (element_bytes or self._element_bytes)
        self._bytes_by_use[use] = max(self._bytes_by_use[use], size)
        return width
