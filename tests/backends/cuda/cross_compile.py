"""Compiles the kernels for GPUs that are not there, and prints what came of it as JSON.

It runs in a process of its own, because a process has either Triton's compiler or its interpreter.
Real runners take real steps on CPU tensors, with a driver that launches nothing, so each kernel is
compiled with the very arguments that a GPU would get.
"""

import json
import sys
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from ebbtide.backends.cpu.standalone import Chunk
from ebbtide.backends.interface import StepShape
from ebbtide.ops import Model
from ebbtide.ops.attention import Attention
from ebbtide.ops.experts import MoE
from ebbtide.ops.trace import Embed, LmHead, MatMul, OutputRows, PostNorm, PreNorm, trace
from ebbtide.ops.weights import Linear, Norm, Rope
from ebbtide.types.cache import attention_spec
from ebbtide.types.step import PENDING_TOKEN, SamplerSpec
from ebbtide.weights.dummy import DummyCheckpoint
from tests.backends.cuda.rig import Rig

HIDDEN, INNER, LLAMA_VOCABULARY = 16, 192, 128_256
EXPERT_WIDTH = 1024  # enough turns for a product's loop to be pipelined, which takes shared memory
SHAPE = StepShape(max_tokens=40, max_slots=3, block_size=16, max_top_logprobs=5)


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
    vocab_size: int = LLAMA_VOCABULARY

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
            wide, is_plain = MatMul(x, linear(EXPERT_WIDTH, HIDDEN)), self.plain_routing
            square = EXPERT_WIDTH, EXPERT_WIDTH
            experts = ((gated("silu", *square), linear(*square)),) * self.experts
            biases = () if is_plain else (take(self.experts),)
            router = linear(self.experts, EXPERT_WIDTH, biases=biases)
            unused.append(MoE(wide, router, experts, 2, is_plain, wide if is_plain else None))
        ops = trace(*unused, LmHead(OutputRows(x), table, self.cap))
        return Model(ops, (cache,), self.vocab_size, 2**20)


MODELS = {
    "llama": lambda: OneLayer(torch.bfloat16, 32, 8, 128, 64, gated=("silu",), experts=4),
    "gemma": lambda: OneLayer(
        torch.bfloat16, 8, 4, 256, 128, True, 50.0, post_norm=True, gated=("gelu_tanh",)
    ),
    "opt": lambda: OneLayer(
        torch.float16,
        4,
        4,
        40,
        layer_norm=True,
        plain=("gelu", "relu"),
        experts=3,
        plain_routing=False,
    ),
}


class AbsentGpu:
    def __init__(self, capability):
        self.capability = capability
        self.kernels = []
        self.utils = SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": 1 << 30},
            load_binary=lambda *args: (object(), 0, 0, 0, 1024),
            unload_module=lambda module: None,
        )

    def get_current_device(self):
        return self.capability  # Triton keeps its kernels by device

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def launcher_cls(self, source, metadata):
        self.kernels.append({"name": metadata.name, "shared_bytes": metadata.shared})
        return _clear_pending if metadata.name == "_fill_pending" else lambda *args: None


def _clear_pending(*args):
    """Torch looks these tokens up, so they must be valid."""
    next(arg for arg in args if isinstance(arg, torch.Tensor)).clamp_(min=0)


def take_other_steps(rig):
    """Steps of other sizes and settings than the worst case's."""
    rig.tables.tokens[2, 33] = PENDING_TOKEN
    for chunks, sampler, num_top in [
        ([Chunk(0, 0, 1)], SamplerSpec(0), -1),
        ([Chunk(0, 0, 32, 0)], SamplerSpec(0, presence_penalty=1.0), 0),
        ([Chunk(1, 190, 3, 3), Chunk(0, 7, 19), Chunk(2, 33, 1)], SamplerSpec(0, top_k=1), 1),
        ([Chunk(1, 0, 16)], SamplerSpec(0, logit_bias=((1, 1.0),), repetition_penalty=2.0), 2),
    ]:
        rig.step(rig.batch(chunks, sampler, num_top))


def main(capabilities):
    gpus = [AbsentGpu(capability) for capability in capabilities]
    late = []
    for make in MODELS.values():
        layer = make()
        rig = Rig(layer.model(), SHAPE, context=200, dtype=layer.dtype)
        for gpu in gpus:
            triton.runtime.driver.set_active(gpu)
            rig.runner.run_worst_case()
            num_compiled = len(gpu.kernels)
            take_other_steps(rig)
            late += gpu.kernels[num_compiled:]
    print(json.dumps({"compiled": {gpu.capability: gpu.kernels for gpu in gpus}, "late": late}))


if __name__ == "__main__":
    main([int(capability) for capability in sys.argv[1:]])
