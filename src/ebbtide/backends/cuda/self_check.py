"""Runs a model of one layer on a GPU, and compares its logits with those of plain torch.

`--device auto` runs this module as a process, so that a crash or a spoilt context costs the engine
nothing. It takes the GPU's ordinal. On a failure its status is 1, and it prints the cause.
"""

import sys

import numpy as np
import torch
import torch.nn.functional as F

from ebbtide.backends.cuda.discovery import Gpu, find_gpu
from ebbtide.backends.interface import StepShape
from ebbtide.ops import Model
from ebbtide.ops.attention import Attention
from ebbtide.ops.experts import MoE
from ebbtide.ops.trace import Embed, LmHead, MatMul, OutputRows, PreNorm, trace
from ebbtide.ops.weights import Linear, Norm
from ebbtide.types.arrays import Int32Array
from ebbtide.types.cache import attention_spec
from ebbtide.types.step import DRAW, NO_LOGPROBS, SamplerSpec, SequenceTables, StepBatch
from ebbtide.weights.dummy import DummyCheckpoint
from ebbtide.weights.views import read_floats

_WIDTH = 64  # of the rows, the head, the experts and the vocabulary
_LENGTH = 24  # a prompt that takes long tiles, and one token that takes short ones
_SHAPE = StepShape(max_tokens=_LENGTH, max_slots=1, block_size=32, max_top_logprobs=0)
_EPSILON = 1e-5
_MOST_ERROR = 0.05  # as a share of the logits' length; bf16 accounts for about 0.01


class _OneLayer:
    """Attention with two query heads, and two experts in MXFP4, which every row takes."""

    def __init__(self) -> None:
        checkpoint = DummyCheckpoint(seed=0)

        def floats(name: str, num_rows: int, width: int = _WIDTH) -> Linear:
            return Linear((checkpoint.take(name, num_rows, width),))

        def expert(name: str) -> tuple[Linear, Linear]:
            gate, up, down = (checkpoint.take_mxfp4(name + each, _WIDTH, _WIDTH) for each in "gud")
            return Linear((gate, up), activation="silu", gated=True), Linear((down,))

        self.table, self.router = floats("table", _WIDTH), floats("router", 2)
        self.qkv, self.output = floats("qkv", 4 * _WIDTH), floats("output", _WIDTH, 2 * _WIDTH)
        self.experts = expert("first"), expert("second")
        self.norm = Norm(checkpoint.take("norm", _WIDTH), _EPSILON)

    def model(self) -> Model:
        cache, embedded = attention_spec(1, 1, _WIDTH), Embed(self.table)
        qkv = MatMul(PreNorm(embedded, self.norm), self.qkv)
        x = MatMul(Attention(qkv, 2, _WIDTH**-0.5, cache), self.output, residual=embedded)
        mixed = MoE(PreNorm(x, self.norm), self.router, self.experts, 2, True, residual=x)
        return Model(trace(LmHead(OutputRows(mixed), self.table)), (cache,), _WIDTH, _LENGTH)

    def plain_logits(self, tokens: Int32Array) -> torch.Tensor:
        def values(weight: Linear) -> torch.Tensor:
            parts = [read_floats(part, 0, part.shape[0]) for part in weight.parts]
            return torch.from_numpy(np.concatenate(parts))

        x = values(self.table)[tokens]
        qkv = F.rms_norm(x, [_WIDTH], eps=_EPSILON) @ values(self.qkv).T
        *queries, keys, attended = qkv.split(_WIDTH, dim=1)
        heads = [F.scaled_dot_product_attention(q, keys, attended, is_causal=True) for q in queries]
        x = x + torch.cat(heads, dim=1) @ values(self.output).T
        normed = F.rms_norm(x, [_WIDTH], eps=_EPSILON)
        shares = (normed @ values(self.router).T).softmax(dim=1)
        for share, (up, down) in zip(shares.split(1, dim=1), self.experts, strict=True):
            gates, ups = (normed @ values(up).T).chunk(2, dim=1)
            x = x + share * (F.silu(gates) * ups) @ values(down).T
        return x @ values(self.table).T


def check(gpu: Gpu) -> None:
    """Raises whatever goes wrong."""
    # Only now: finding the GPU decides whether Triton compiles or interprets.
    from ebbtide.backends.cuda.device import OpenGpu
    from ebbtide.backends.cuda.runner import CudaRunner

    layer, allocator = _OneLayer(), OpenGpu(gpu).allocator
    tokens = np.arange(_LENGTH + 1, dtype=np.int32)
    tables = SequenceTables(tokens[None], (np.zeros((1, 1), np.int32),))
    with allocator.current():
        runner = CudaRunner(layer.model(), _SHAPE, device=allocator.device, dtype=torch.bfloat16)
        size = 1, 1, runner.layer_block_bytes[0]
        runner.attach_cache(
            [[torch.zeros(size, dtype=torch.uint8, device=allocator.device)]], _LENGTH
        )
        runner.load_weights()
        last = _batch(tables, _LENGTH - 1, 1)
        logits = np.concatenate(
            [runner.logits_of(_batch(tables, 0, _LENGTH - 1)), runner.logits_of(last)]
        )
        runner.submit(last)
        drawn = runner.collect().token_ids[0]
    expected = layer.plain_logits(tokens[:_LENGTH])[-2:].numpy()
    error = np.linalg.norm(logits - expected) / np.linalg.norm(expected)
    if not error < _MOST_ERROR:
        raise ArithmeticError(f"the logits differ from plain torch's by {error:.0%}")
    if drawn != logits[-1].argmax():
        raise ArithmeticError("the sampler did not draw the best token")


def _batch(tables: SequenceTables, start: int, count: int) -> StepBatch:
    def one(value: int) -> Int32Array:
        return np.array([value], np.int32)

    return StepBatch(
        tables=tables,
        slots=one(0),
        starts=one(start),
        counts=one(count),
        output_rows=one(count - 1),
        output_slots=one(0),
        output_targets=one(DRAW),
        output_num_top=one(NO_LOGPROBS),
        new_samplers=[(0, SamplerSpec(prompt_len=_LENGTH))],
    )


def main(ordinal: str) -> int:
    try:
        gpu = find_gpu(f"cuda:{ordinal}")
        assert gpu is not None
        check(gpu)
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        print(f"{type(error).__name__}: {first_line}")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
