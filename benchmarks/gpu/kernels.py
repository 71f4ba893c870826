"""Each op's time in a few steps, as a share of the GPU's roofline.

The roofline is the longer of an op's bytes at the rate of a large copy, and its arithmetic at the
rate of a large 16-bit product. Both rates are measured here.
"""

import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from benchmarks.gpu.models import KV_CACHE_DTYPES, Sizes, config_of, write_config
from ebbtide.backends.cpu.standalone import Chunk, Rig
from ebbtide.backends.cuda.memory import num_ranges
from ebbtide.backends.cuda.runner import CudaRunner
from ebbtide.backends.cuda.weights import WeightPlan
from ebbtide.backends.interface import StepShape
from ebbtide.config.model import ModelSettings
from ebbtide.models.build import build_model
from ebbtide.ops import Model
from ebbtide.ops.attention import Attention
from ebbtide.ops.experts import MoE
from ebbtide.ops.recurrent import Recurrent
from ebbtide.ops.trace import LmHead, MatMul, Op
from ebbtide.types.cache import RecurrentStateSpec
from ebbtide.types.step import SamplerSpec, SequenceTables, StepBatch
from ebbtide.weights.files import locate_model

DTYPE = torch.bfloat16
BLOCK_SIZE = 16
SAMPLER = SamplerSpec(prompt_len=0, temperature=1.0)


class Cost(NamedTuple):
    num_bytes: float
    operations: float


class Peaks:
    def __init__(self, device: torch.device, sizes: Sizes) -> None:
        self._device = device
        side = 64 if sizes.is_tiny else 8192
        self._square = torch.randn(side, side, device=device).to(DTYPE)
        source = self._square.repeat(8, 1)
        target = torch.empty_like(source)
        self.bandwidth = 2 * source.nbytes / self._seconds(lambda: target.copy_(source))
        self.flops = 2 * side**3 / self._seconds(self._multiply)

    def roofline_seconds(self, cost: Cost) -> float:
        return max(cost.num_bytes / self.bandwidth, cost.operations / self.flops)

    def keep_busy(self) -> None:
        """So that a step is queued before it starts, and finds nothing in the GPU's caches."""
        for _ in range(16):
            self._multiply()

    def _multiply(self) -> torch.Tensor:
        return self._square @ self._square

    def _seconds(self, work: Callable[[], object], repeats: int = 10) -> float:
        for _ in range(2):  # the first round warms up
            start = time.perf_counter()
            for _ in range(repeats):
                work()
            if self._device.type == "cuda":
                torch.cuda.synchronize(self._device)
        return (time.perf_counter() - start) / repeats


def steps_of(sizes: Sizes) -> dict[str, list[Chunk]]:
    context, turn = sizes.input_len + sizes.output_len, sizes.turn_lens[len(sizes.turn_lens) // 2]
    steps = {
        f"1 decode at {sizes.prefix_len:,}": [Chunk(0, sizes.prefix_len, 1)],
        f"{sizes.batch_size} decodes at {context}": [
            Chunk(slot, context, 1) for slot in range(sizes.batch_size)
        ],
        f"a prompt of {sizes.prefill_len:,}": [Chunk(0, 0, sizes.prefill_len)],
        f"a turn of {turn} at {sizes.prefix_len:,}": [Chunk(0, sizes.prefix_len, turn)],
    }
    return dict(list(steps.items())[-1:]) if sizes.is_tiny else steps


def cost_of(op: Op, chunks: list[Chunk]) -> Cost:
    rows = len(chunks) if op.outputs_only else sum(chunk.length for chunk in chunks)
    num_bytes: float = rows * DTYPE.itemsize * (op.width + sum(each.width for each in op.inputs))
    operations: float = 2 * rows * sum(matrix.num_weights for matrix in op.products)
    if isinstance(op, MatMul | LmHead):
        num_bytes += WeightPlan([op], DTYPE).num_bytes
    elif isinstance(op, MoE):
        share_read = 1 - (1 - op.top_k / len(op.experts)) ** rows
        num_bytes += share_read * WeightPlan([op], DTYPE).num_bytes
    elif isinstance(op, Attention):
        for _, start, length, *_ in chunks:
            num_bytes += (start + length) * op.cache.token_bytes
            operations += 2 * op.products_per_position * length * (start + (length + 1) / 2)
    elif isinstance(op, Recurrent):
        num_bytes += 2 * len(chunks) * op.cache.state_bytes
        operations += rows * op.operations
    return Cost(num_bytes, operations)


def label_of(op: Op) -> str:
    if isinstance(op, MatMul):
        return f"{op.name} {op.weight.num_inputs} to {op.width}"
    return op.name


class LoadedModel:
    """With a cache of zeros, in which a step's sequences lie one after another."""

    def __init__(self, model: Model, device: torch.device, steps: list[list[Chunk]]) -> None:
        num_slots = max(map(len, steps))
        max_tokens = max(sum(chunk.length for chunk in chunks) for chunks in steps)
        context = max(chunk.start + chunk.length for chunks in steps for chunk in chunks)
        shape = StepShape(max_tokens, num_slots, BLOCK_SIZE, max_top_logprobs=0)
        self.runner = CudaRunner(model, shape, device=device, dtype=DTYPE, enforce_eager=True)
        num_blocks = max(sum(map(_blocks_of, chunks)) for chunks in steps)
        groups = []
        for spec, block_bytes in zip(model.cache_specs, self.runner.layer_block_bytes, strict=True):
            count = num_slots if isinstance(spec, RecurrentStateSpec) else num_blocks
            size = num_ranges(spec), count, 1, block_bytes
            groups.append(list(torch.zeros(size, dtype=torch.uint8, device=device)))
        self.runner.attach_cache(groups, context)
        self.runner.load_weights()
        self.has_states = len(model.cache_specs) > len(model.kv_specs)
        self._blocks = np.zeros((num_slots, context // BLOCK_SIZE + 1), np.int32)
        tokens = np.zeros((num_slots, context + 1), np.int32)
        self.tables = SequenceTables(tokens, (self._blocks,) * len(model.kv_specs))
        self._vocab_size = model.vocab_size

    def batch(self, chunks: list[Chunk]) -> StepBatch:
        random, first = np.random.default_rng(0), 0
        for chunk in chunks:
            count, end = _blocks_of(chunk), chunk.start + chunk.length
            self._blocks[chunk.slot, :count] = np.arange(first, first + count)
            tokens = random.integers(self._vocab_size, size=chunk.length)
            self.tables.tokens[chunk.slot, chunk.start : end] = tokens
            first += count
        return Rig.batch(self, chunks, SAMPLER)

    def seconds_by_span(self, batch: StepBatch, peaks: Peaks) -> list[float]:
        self.runner.start_profile()
        peaks.keep_busy()
        self.runner.submit(batch)
        self.runner.collect()
        return [(span.end_ns - span.start_ns) / 1e9 for span in self.runner.stop_profile()]


def _blocks_of(chunk: Chunk) -> int:
    return -(-(chunk.start + chunk.length) // BLOCK_SIZE)


def two_layers_of(name: str, sizes: Sizes) -> Model:
    with tempfile.TemporaryDirectory() as folder:
        write_config(Path(folder), config_of(name, sizes, two_layers=True))
        kv_dtype = KV_CACHE_DTYPES.get(name, "auto")
        settings = ModelSettings(folder, load_format="dummy", kv_cache_dtype=kv_dtype)
        return build_model(locate_model(settings, with_weights=True), settings)


def measure_kernels(name: str, sizes: Sizes, device_name: str) -> Iterator[tuple[str, object]]:
    """On the CPU they run in Triton's interpreter, which only tries this code."""
    device = torch.device(device_name)
    model = two_layers_of(name, sizes)
    steps = steps_of(sizes)
    if device.type == "cuda":
        torch.cuda.set_device(device.index or 0)
    peaks, loaded = Peaks(device, sizes), LoadedModel(model, device, list(steps.values()))
    yield "peaks", {"bytes_per_second": peaks.bandwidth, "operations_per_second": peaks.flops}
    for step, chunks in steps.items():
        batch = loaded.batch(chunks)
        # The first run of a step waits for the compiler, and the median leaves it out.
        runs = [loaded.seconds_by_span(batch, peaks) for _ in range(sizes.timings)]
        _, *times = map(statistics.median, zip(*runs, strict=True))  # the first is the inputs'
        costs = [(label_of(op), cost_of(op, chunks)) for op in model.ops]
        costs.append(("sampling", Cost(4 * len(chunks) * model.vocab_size, 0)))
        shares = {}
        for (label, cost), seconds in zip(costs, times, strict=True):
            if seconds and label not in shares:  # the second layer has fewer rows
                share = peaks.roofline_seconds(cost) / seconds
                shares[label] = {"microseconds": 1e6 * seconds, "share_of_roofline": share}
        yield step, shares
