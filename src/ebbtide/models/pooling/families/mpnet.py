"""MPNet: RoBERTa without token types, and with a bias on each score by the tokens' distance."""

import functools
from dataclasses import replace

import numpy as np

from ebbtide.models.config import Config
from ebbtide.models.pooling.backbone import Backbone
from ebbtide.models.pooling.families import bert, roberta
from ebbtide.models.tensors import Name, Tensors
from ebbtide.ops.encoder import RelativeBias
from ebbtide.ops.trace import MatMul, Op
from ebbtide.ops.weights import Parameter
from ebbtide.types.arrays import Int32Array

_PADDING_ID = 1  # transformers takes neither this nor the number of buckets from the config
_NUM_BUCKETS = 32
_FARTHEST = 128  # tokens; all beyond share a bucket
_BIAS = Name("encoder.relative_attention_bias")
_PREFIX = "mpnet."


def _buckets() -> Int32Array:
    """Half are for keys before the query. Of those, half are exact, and the rest logarithmic."""
    half, exact = _NUM_BUCKETS // 2, _NUM_BUCKETS // 4
    offsets = np.arange(-_FARTHEST, _FARTHEST + 1)
    distances = np.abs(offsets)
    # Each bucket is sqrt(2) times as far as the one before, and whole numbers round nothing.
    squared_starts = exact**2 << np.arange(half - exact)
    far = exact - 1 + np.searchsorted(squared_starts, distances**2, side="right")
    buckets = half * (offsets > 0) + np.where(distances < exact, distances, far)
    return np.array(buckets, np.int32)


def read(config: Config) -> Backbone:
    config.require("relative_attention_num_buckets", _NUM_BUCKETS)
    qkv = [f"attention.attn.{part}" for part in "qkv"]
    plain = bert.attention(config, qkv, "attention.attn.o")

    @functools.cache
    def shared_bias(whole: Tensors) -> RelativeBias:
        holder = max((whole, replace(whole, prefix=_PREFIX)), key=lambda each: each.has(_BIAS))
        table = holder.weight(_BIAS, _NUM_BUCKETS, config.num_heads)
        return RelativeBias(Parameter((table,)), _buckets())

    def attention(tensors: Tensors, x: Op) -> MatMul:
        return replace(plain, relative_bias=shared_bias(replace(tensors, prefix="")))(tensors, x)

    norms = "attention.LayerNorm", "output.LayerNorm"
    each = bert.layer(config, (attention, bert.mlp(config)), norms)
    return roberta.with_offset(config, bert.backbone(config, _PREFIX, each, 0), _PADDING_ID)


FAMILY = replace(bert.FAMILY, read=read)
