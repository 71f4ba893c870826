"""The mixers that keep a state of a fixed size: Gated DeltaNet, Mamba2 and short convolutions."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from ebbtide.models.layers.attention import LayerPlace
from ebbtide.models.tensors import Name, Tensors, split_rows
from ebbtide.ops.recurrent import GatedDeltaNet, Mamba2, Recurrent, ShortConv, StateShape
from ebbtide.ops.trace import MatMul, Op, OutputRows
from ebbtide.ops.weights import Linear, Parameter, ShardAxis
from ebbtide.types.arrays import Float32Array
from ebbtide.types.cache import RecurrentStateSpec
from ebbtide.types.quantized import TensorSource
from ebbtide.weights.views import column_runs, row_runs


@dataclass(frozen=True)
class _RecurrentSpec:
    shape: StateShape

    @property
    def cache(self) -> RecurrentStateSpec:
        return self.shape.cache


@dataclass(frozen=True)
class ShortConvSpec(_RecurrentSpec):
    has_bias: bool
    output = Name("conv.out_proj", "shortconv.out_proj")

    def __call__(self, tensors: Tensors, x: Op, place: LayerPlace) -> MatMul:
        width = self.shape.value_width
        projection = tensors.linear(
            [Name("conv.in_proj", "shortconv.in_proj")],
            [width] * 3,
            x.width,
            "qkv",
            _by_head(width, width, width),
            self.has_bias,
        )
        conv = Name("conv.conv", "shortconv.conv")
        taps = tensors.weight(conv, width, 1, self.shape.conv_size)
        bias = Parameter((tensors.bias(conv, width),), _by_head(width)) if self.has_bias else None
        mixed = ShortConv(
            projected=MatMul(x, projection),
            shape=self.shape,
            conv=Parameter((taps,), _by_head(width)),
            conv_bias=bias,
            group=place.group,
            layer=place.layer,
        )
        by_channel = ShardAxis("inputs", (width,))
        output = tensors.linear(
            [self.output], [x.width], width, "attention_output", by_channel, self.has_bias
        )
        return MatMul(_needed_rows(mixed, place), output)


@dataclass(frozen=True)
class Mamba2Spec(_RecurrentSpec):
    module: str  # in safetensors
    epsilon: float
    step_limits: tuple[float, float]
    conv_bias: bool
    projection_bias: bool

    @property
    def output(self) -> Name:
        return self._name("out_proj", "ssm_out")

    def __call__(self, tensors: Tensors, x: Op, place: LayerPlace) -> MatMul:
        shape, heads, groups = self.shape, self.shape.num_heads, self.shape.num_key_heads
        channels = [shape.value_width, shape.key_width, shape.key_width]  # x, B and C
        projection = tensors.linear(
            [self._name("in_proj", "ssm_in")],
            [shape.value_width, *channels, heads],
            x.width,
            "qkv",
            _by_head(heads, heads, groups, groups, heads),
            self.projection_bias,
        )

        def by_channel(source: TensorSource) -> Parameter:
            return Parameter(tuple(split_rows(source, channels)), _by_head(heads, groups, groups))

        def for_each_head(name: str, gguf: str) -> TensorSource:
            return tensors.take(self._name(name, gguf), heads)

        conv = self._name("conv1d", "ssm_conv1d")
        norm_weight = tensors.weight(self._name("norm", "ssm_norm"), shape.value_width)
        bias = by_channel(tensors.bias(conv, shape.num_channels)) if self.conv_bias else None
        mixed = Mamba2(
            projected=MatMul(x, projection),
            shape=shape,
            conv=by_channel(tensors.weight(conv, shape.num_channels, 1, shape.conv_size)),
            conv_bias=bias,
            group=place.group,
            layer=place.layer,
            decay_rates=_decay_rates(tensors, for_each_head("A_log", "ssm_a")),
            step_bias=Parameter((for_each_head("dt_bias", "ssm_dt.bias"),), _by_head(heads)),
            skip=Parameter((for_each_head("D", "ssm_d"),), _by_head(heads)),
            norm_weight=Parameter((norm_weight,), _by_head(heads)),
            epsilon=self.epsilon,
            step_limits=self.step_limits,
        )
        by_head = ShardAxis("inputs", (heads,))
        output = tensors.linear(
            [self.output], [x.width], mixed.width, "attention_output", by_head, self.projection_bias
        )
        return MatMul(_needed_rows(mixed, place), output)

    def _name(self, safetensors: str, gguf: str) -> Name:
        return Name(f"{self.module}.{safetensors}", gguf)


@dataclass(frozen=True)
class GatedDeltaNetSpec(_RecurrentSpec):
    epsilon: float
    # Qwen3-Next stores q, k, v and z for one key head after another, and b and a likewise.
    interleaved: bool
    output = Name("linear_attn.out_proj", "ssm_out")

    def __call__(self, tensors: Tensors, x: Op, place: LayerPlace) -> MatMul:
        shape, heads, key_heads = self.shape, self.shape.num_heads, self.shape.num_key_heads
        # For Qwen3.5, llama.cpp's converter puts the first value head of every key head first.
        is_tiled = tensors.is_gguf and not self.interleaved
        stored_heads = np.arange(heads).reshape(-1, key_heads).T.ravel().tolist()

        def in_order(source: TensorSource) -> TensorSource:
            size = source.shape[0] // heads
            return (
                row_runs(source, [at * size for at in stored_heads], size) if is_tiled else source
            )

        def for_each_head(name: str, gguf: str) -> TensorSource:
            return in_order(tensors.take(Name(f"linear_attn.{name}", gguf), heads))

        query, key, *by_value_head = self._take_qkvz(tensors, x) + self._take_ba(tensors, x)
        projection = Linear(
            (query, key, *map(in_order, by_value_head)),
            role="qkv",
            shard_axis=_by_head(key_heads, key_heads, heads, heads, heads, heads),
        )
        conv = Name("linear_attn.conv1d", "ssm_conv1d")
        query_taps, key_taps, value_taps = split_rows(
            tensors.weight(conv, shape.num_channels, 1, shape.conv_size),
            [shape.key_width, shape.key_width, shape.value_width],
        )
        taps = (query_taps, key_taps, in_order(value_taps))
        norm_weight = tensors.weight(Name("linear_attn.norm", "ssm_norm"), shape.value_size)
        mixed = GatedDeltaNet(
            projected=MatMul(x, projection),
            shape=shape,
            conv=Parameter(taps, _by_head(key_heads, key_heads, heads)),
            group=place.group,
            layer=place.layer,
            decay_rates=_decay_rates(tensors, for_each_head("A_log", "ssm_a")),
            step_bias=Parameter((for_each_head("dt_bias", "ssm_dt.bias"),), _by_head(heads)),
            norm_weight=Parameter((norm_weight,)),
            epsilon=self.epsilon,
        )
        matrix, size = tensors.weight(self.output, x.width, mixed.width), shape.value_size
        if is_tiled:
            matrix = column_runs(matrix, [at * size for at in stored_heads], size)
        output = Linear(
            (matrix,), role="attention_output", shard_axis=ShardAxis("inputs", (heads,))
        )
        return MatMul(_needed_rows(mixed, place), output)

    def _take_qkvz(self, tensors: Tensors, x: Op) -> list[TensorSource]:
        widths = [self.shape.key_width] * 2 + [self.shape.value_width] * 2
        qkv, stacked = Name("linear_attn.in_proj_qkv", "attn_qkv"), Name("attn_qkv_gate")
        # Only the first GGUF files of Qwen3-Next are interleaved here too.
        if self.interleaved and not tensors.has(qkv):
            name = Name("linear_attn.in_proj_qkvz", "ssm_in")
            return self._take_interleaved(tensors, name, widths, x)
        if tensors.has(stacked):
            return split_rows(tensors.weight(stacked, sum(widths), x.width), widths)
        gate = tensors.weight(Name("linear_attn.in_proj_z", "attn_gate"), widths[3], x.width)
        return [*split_rows(tensors.weight(qkv, sum(widths[:3]), x.width), widths[:3]), gate]

    def _take_ba(self, tensors: Tensors, x: Op) -> list[TensorSource]:
        widths = [self.shape.num_heads] * 2
        if self.interleaved:
            name = Name("linear_attn.in_proj_ba", "ssm_ba")
            return self._take_interleaved(tensors, name, widths, x)
        stacked = Name("ssm_beta_alpha")
        apart = (
            Name("linear_attn.in_proj_b", "ssm_beta"),
            Name("linear_attn.in_proj_a", "ssm_alpha"),
        )
        return list(
            tensors.linear([stacked] if tensors.has(stacked) else apart, widths, x.width).parts
        )

    def _take_interleaved(
        self, tensors: Tensors, name: Name, widths: Sequence[int], x: Op
    ) -> list[TensorSource]:
        whole = tensors.weight(name, sum(widths), x.width)
        sizes = [width // self.shape.num_key_heads for width in widths]
        return [
            row_runs(whole, range(first, sum(widths), sum(sizes)), size)
            for first, size in zip(accumulate(sizes, initial=0), sizes, strict=False)
        ]


def _by_head(*num_heads: int) -> ShardAxis:
    return ShardAxis("outputs", num_heads)


def _needed_rows(mixed: Recurrent, place: LayerPlace) -> Op:
    return OutputRows(mixed) if place.is_last else mixed


def _decay_rates(tensors: Tensors, stored: TensorSource) -> Parameter:
    """GGUF stores the rates themselves, and safetensors `A_log`."""
    convert = None if tensors.is_gguf else _negated_exponential
    return Parameter((stored,), _by_head(stored.shape[0]), convert)


def _negated_exponential(values: Float32Array) -> Float32Array:
    # A float32 exponential differs in its last bit from one CPU to another; a rounded float64 not.
    return (-np.exp(values.astype(np.float64))).astype(np.float32)
