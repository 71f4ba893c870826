"""Runs an encoder on the CPU: owns its weights, its scratch memory and its recorded pass."""

import math
from collections.abc import Iterable, Mapping
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from ebbtide._kernels import EncoderProgram, Progress, ThreadPool
from ebbtide.backends.cpu.arena import HUGE_PAGE_BYTES, Arena
from ebbtide.backends.cpu.encoder.lowering import plan_steps
from ebbtide.backends.cpu.encoder.plan import Plan
from ebbtide.backends.cpu.formats import BOUNDED_BITS
from ebbtide.backends.cpu.isa import choose_kernels
from ebbtide.backends.cpu.node_pages import NodePages
from ebbtide.backends.cpu.packed_cache import Origin
from ebbtide.backends.cpu.packing import PackedWeights
from ebbtide.backends.encoder_inputs import Inputs
from ebbtide.config.model import Quantization
from ebbtide.ops.encoder import PER_SEQUENCE, Encoder, EncoderBatch, EncoderShape
from ebbtide.types.arrays import Float32Array, Int32Array
from ebbtide.types.sizes import round_up
from ebbtide.types.step import Span, StepInterrupted

# A wave is two of a product's blocks of rows, or enough for every thread to have work.
_LEAST_WAVE_ROWS = 384
_WAVE_ROWS_PER_THREAD = 48
# For each thread: room to split the products of a few rows along their inputs.
_PARTIALS_BYTES_PER_THREAD = 64 << 10


class _Pass(NamedTuple):
    """The program holds only the addresses of these."""

    inputs: list[Int32Array | Float32Array]
    outputs: dict[str, Float32Array]


class CpuEncoderRunner:
    """Making this `EncoderRunner` reads no weight and maps no memory, so it can size any model."""

    def __init__(
        self,
        encoder: Encoder,
        pool: ThreadPool,
        shape: EncoderShape,
        quantization: Quantization | None = None,
        origin: Origin | None = None,
        node_pages: NodePages | None = None,
    ) -> None:
        self._kernels = choose_kernels(encoder.dtype == "float16")
        self._encoder = encoder
        self._pool = pool
        self._shape = shape
        bits = BOUNDED_BITS.get(self._kernels.name, ())
        self._weights = PackedWeights(
            self._kernels, pool.num_threads, quantization, origin, node_pages, encoder.dtype, bits
        )
        self._inputs = Inputs(encoder, shape)
        self._plan = Plan(encoder, self._kernels, self._weights, self._inputs.names)
        plan_steps(self._plan)
        self._wave_rows = max(_LEAST_WAVE_ROWS, _WAVE_ROWS_PER_THREAD * pool.num_threads)
        self._quantized_row_bytes = self._weights.quantized_row_bytes
        self._scratch = Arena()
        self._scratch.reserve(self.scratch_bytes(shape.max_rows))
        self._loaded = False
        self._pass: _Pass | None = None

    @property
    def weight_bytes(self) -> int:
        return self._weights.resident_bytes

    @cached_property
    def loading_bytes(self) -> int:
        return self._weights.loading_bytes

    def scratch_bytes(self, num_rows: int) -> int:
        sizes = self._scratch_sizes(num_rows, min(num_rows, self._shape.max_sequences))
        return round_up(sum(sizes), HUGE_PAGE_BYTES)

    def load_weights(self) -> None:
        self._weights.load()
        self._loaded = True

    def unload_weights(self) -> None:
        self._loaded = False
        self._weights.unload()
        self.release_scratch()

    def release_scratch(self) -> None:
        self._pass = None
        self._scratch.release()

    def start(self, batch: EncoderBatch) -> None:
        """Each pass lays its scratch out from the arena's start, so a small one takes little."""
        self._pass = None
        if not self._loaded:
            raise RuntimeError("the model's weights are not loaded")
        lengths = batch.lengths.tolist()
        pool_starts = [] if batch.pool_starts is None else batch.pool_starts.tolist()
        num_rows = sum(lengths)
        inputs = list(self._inputs.take(batch).values())
        names = list(self._encoder.outputs)
        outputs = {
            name: self._new_output(name, num_rows, len(lengths)) for name in batch.outputs or names
        }
        arrays = [
            (0, 0) if array is None else (array.ctypes.data, array.shape[1])
            for array in (*map(outputs.get, names), *inputs)
        ]
        sizes = self._scratch_sizes(num_rows, len(lengths))
        starts = list(accumulate(sizes[:-1], initial=self._scratch.address))
        quantized_inputs, partials = zip(starts[:2], sizes[:2], strict=True)
        wanted = sum(1 << names.index(name) for name in outputs)
        self._program.start(
            lengths, pool_starts, arrays, starts[2:], wanted, quantized_inputs, partials
        )
        self._pass = _Pass(inputs, outputs)

    def advance(self, seconds: float | None = None) -> Mapping[str, Float32Array] | None:
        running, self._pass = self._pass, None
        if running is None:
            raise RuntimeError("no pass has been started")
        progress = self._program.advance(math.inf if seconds is None else seconds)
        if progress == Progress.INTERRUPTED:
            raise StepInterrupted
        if progress == Progress.FINISHED:
            return running.outputs
        self._pass = running
        return None

    def start_profile(self) -> None:
        self._program.start_profile()

    def stop_profile(self) -> Iterable[Span]:
        return (Span(*timing) for timing in self._program.stop_profile())

    @cached_property
    def _program(self) -> EncoderProgram:
        program = EncoderProgram(self._kernels, self._pool, self._wave_rows)
        self._plan.record(program)
        return program

    def _scratch_sizes(self, num_rows: int, num_sequences: int) -> list[int]:
        """Of the quantised inputs, the partial sums, and then the plan's rooms."""
        return [
            min(num_rows, self._wave_rows) * self._quantized_row_bytes,
            self._pool.num_threads * _PARTIALS_BYTES_PER_THREAD,
            *self._plan.room_sizes(num_rows, num_sequences, self._wave_rows),
        ]

    def _new_output(self, name: str, num_rows: int, num_sequences: int) -> Float32Array:
        op = self._encoder.outputs[name]
        rows_per_result = self._encoder.rows_per_result[op]
        count = num_sequences if rows_per_result == PER_SEQUENCE else num_rows // rows_per_result
        return np.empty((count, op.width), np.float32)
