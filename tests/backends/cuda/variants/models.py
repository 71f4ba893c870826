"""Whole steps of models that have one layer."""

from dataclasses import dataclass

import numpy as np
import torch

from ebbtide.ops import Model
from ebbtide.ops.attention import Attention
from ebbtide.ops.experts import MoE
from ebbtide.ops.trace import Embed, LmHead, MatMul, OutputRows, PostNorm, PreNorm, trace
from ebbtide.ops.weights import Linear, Norm, Rope
from ebbtide.types.cache import attention_spec
from ebbtide.weights.dummy import DummyCheckpoint
from tests.backends.cuda.rig import Rig
from tests.backends.cuda.variants import BF16, CONTEXT, FP16, SHAPE

HIDDEN, INNER = 16, 192


@dataclass
class OneLayer:
    """A model with any mix of what the families need."""

    dtype: torch.dtype
    heads: int
    kv_heads: int
    head_size: int
    frequencies: int = 0
    head_norms: bool = False
    cap: float | None = None
    layer_norm: bool = False
    post_norm: bool = False
    gated: tuple = ()  # activations
    plain: tuple = ()
    experts: int = 0
    plain_routing: bool = True  # or the other way of each of a mixture's options
    vocab_size: int = 300

    def rig(self):
        return Rig(self.model(), SHAPE, CONTEXT, self.dtype)

    def model(self):
        checkpoint = DummyCheckpoint(0)

        def take(*shape):
            return checkpoint.take("weight", *shape)

        def linear(*shape, **more):
            return Linear((take(*shape),), **more)

        def gated(activation, *shape):
            return Linear((take(*shape), take(*shape)), activation=activation, gated=True)

        cache = attention_spec(1, self.kv_heads, self.head_size)
        table = linear(self.vocab_size, HIDDEN, role="vocabulary")
        norm = Norm(take(HIDDEN), 1e-5, take(HIDDEN) if self.layer_norm else None)
        rope = Rope(np.ones(self.frequencies, np.float32)) if self.frequencies else None
        qk_norms = (Norm(take(self.head_size), 1e-6),) * 2 if self.head_norms else None

        x = Embed(table)
        qkv = linear((self.heads + 2 * self.kv_heads) * self.head_size, HIDDEN)
        options = {"rope": rope, "softcap": self.cap, "qk_norms": qk_norms}
        attended = Attention(MatMul(PreNorm(x, norm), qkv), self.heads, 0.1, cache, **options)
        x = MatMul(attended, linear(HIDDEN, attended.width), residual=x)
        if self.post_norm:
            x = PostNorm(x, norm, residual=x)
        unused = [MatMul(x, gated(each, INNER, HIDDEN)) for each in self.gated]
        unused += [MatMul(x, linear(INNER, HIDDEN, activation=each)) for each in self.plain]
        if self.experts:
            wide, is_plain = MatMul(x, linear(INNER, HIDDEN)), self.plain_routing
            square = INNER, INNER
            experts = ((gated("silu", *square), linear(*square)),) * self.experts
            biases = () if is_plain else (take(self.experts),)
            router = linear(self.experts, INNER, biases=biases)
            unused.append(MoE(wide, router, experts, 2, is_plain, wide if is_plain else None))
        ops = trace(*unused, LmHead(OutputRows(x), table, self.cap))
        return Model(ops, (cache,), self.vocab_size, 2**20)


def steps_llama():
    return OneLayer(BF16, 32, 8, 128, 64, gated=("silu",), experts=4).rig()


def steps_gemma():
    return OneLayer(BF16, 8, 4, 256, 128, True, 50.0, post_norm=True, gated=("gelu_tanh",)).rig()


def steps_opt():
    options = {"layer_norm": True, "plain": ("gelu", "relu"), "experts": 3, "plain_routing": False}
    return OneLayer(FP16, 4, 4, 40, **options).rig()
