"""Runs an encoder on a GPU, a layer at a time, on the stream that the decoders use."""

import time
from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import torch

from ebbtide.backends.cuda.allocator import OUT_OF_MEMORY, StepOutOfMemory, failing_if_out_of_memory
from ebbtide.backends.cuda.device import GAPS_BETWEEN_TENSORS, Allowance, OpenGpu
from ebbtide.backends.cuda.encoder.executors import Pass, can_execute, execute
from ebbtide.backends.cuda.encoder.sizes import TensorSizes
from ebbtide.backends.cuda.linear.products import MOST_FUSED_ROWS
from ebbtide.backends.cuda.step.passes import check_head_size, with_frees
from ebbtide.backends.cuda.step.spans import SpanRecorder
from ebbtide.backends.cuda.weights import WeightPlan, Weights
from ebbtide.backends.encoder_inputs import Inputs
from ebbtide.config.model import Quantization
from ebbtide.ops.encoder import Encoder, EncoderAttention, EncoderBatch, EncoderShape
from ebbtide.ops.trace import Op, trace
from ebbtide.types.arrays import Float32Array
from ebbtide.types.errors import ModelLoadError
from ebbtide.types.sizes import MIB, round_up
from ebbtide.types.step import Span, StepInterrupted

# Torch's allocator takes 20 MiB at a time for middling tensors, and 2 MiB for small ones.
_ROUNDING_BYTES = 32 * MIB


class CudaEncoderRunner:
    """An `EncoderRunner`, but for the same bits in any batch. Without a device it can only size."""

    def __init__(
        self,
        encoder: Encoder,
        shape: EncoderShape,
        device: OpenGpu | None,
        dtype: torch.dtype,
        quantization: Quantization | None = None,
    ) -> None:
        for op in encoder.ops:
            _check(op)
        self._encoder = encoder
        self._shape = shape
        self._open_device = device
        self._dtype = dtype
        self._inputs = Inputs(encoder, shape)
        self._plan = WeightPlan(encoder.ops, dtype, quantization)
        self._sizes = TensorSizes(encoder, dtype.itemsize)
        self._weights: Weights | None = None
        self._is_compiled = False
        self._held = 0  # scratch, as it is counted in the cap on torch's allocator
        self._allowance = Allowance()
        self._pass: Generator[None, None, dict[str, Float32Array]] | None = None
        self._recorder: SpanRecorder | None = None

    @property
    def weight_bytes(self) -> int:
        return round_up(self._plan.num_bytes, 2 * MIB) + _ROUNDING_BYTES

    @property
    def loading_bytes(self) -> int:
        return max(
            self.scratch_bytes(self._trial_rows[0]), self._plan.loading_bytes + _ROUNDING_BYTES
        )

    def scratch_bytes(self, num_rows: int) -> int:
        tensors = self._sizes.peak_bytes(num_rows, min(num_rows, self._shape.max_sequences))
        tensors += self._plan.scratch_bytes(num_rows)
        return round_up(int(tensors * (1 + GAPS_BETWEEN_TENSORS)), 2 * MIB) + _ROUNDING_BYTES

    def load_weights(self) -> None:
        """The first time, this also compiles the kernels."""
        try:
            with self._on_device():
                self._device.allocator.give_back()  # or they would be cut from another's scratch
                self._allowance.set(self._device, self.weight_bytes + self.loading_bytes)
                self._weights = self._plan.load(self._device.allocator.device)
            for num_rows in () if self._is_compiled else self._trial_rows:
                self.start(self._inputs.zeros(num_rows))
                self.advance()
        except BaseException as error:
            self.unload_weights()
            if isinstance(error, StepOutOfMemory):
                raise ModelLoadError(f"cannot load the encoder: {OUT_OF_MEMORY}") from None
            raise
        self._is_compiled = True
        self._give_back()

    def unload_weights(self) -> None:
        self._weights = None
        if self._allowance.num_bytes:
            self._give_back()

    def release_scratch(self) -> None:
        if self._held:
            self._give_back()

    def start(self, batch: EncoderBatch) -> None:
        self._pass = None
        if self._weights is None:
            raise RuntimeError("the model's weights are not loaded")
        self._pass = self._layers(self._weights, batch, self._inputs.take(batch))

    def advance(self, seconds: float | None = None) -> Mapping[str, Float32Array] | None:
        running, self._pass = self._pass, None
        if running is None:
            raise RuntimeError("no pass has been started")
        device, deadline = self._device, time.monotonic() + (seconds or 0)
        with self._on_device():
            if self._recorder:
                self._recorder.mark(None)
            wait_for_layer = device.allocator.marker()
            while True:
                if device.interrupted:
                    raise StepInterrupted
                device.progress += 1
                try:
                    next(running)
                except StopIteration as end:
                    outputs: dict[str, Float32Array] = end.value
                    return outputs
                # The host stays one layer ahead, so its clock tells the GPU's time, and a step of
                # another model finds little in the queue.
                wait_for_last, wait_for_layer = wait_for_layer, device.allocator.marker()
                wait_for_last()
                if seconds is not None and time.monotonic() >= deadline:
                    self._pass = running
                    return None

    def start_profile(self) -> None:
        with self._on_device():
            self._recorder = SpanRecorder(self._device.allocator.device)

    def stop_profile(self) -> list[Span]:
        recorder, self._recorder = self._recorder, None
        with self._on_device():
            return recorder.spans() if recorder else []

    @property
    def _device(self) -> OpenGpu:
        assert self._open_device is not None
        return self._open_device

    @property
    def _trial_rows(self) -> list[int]:
        """Quantised products have other kernels for many rows, for some and for few."""
        multiple, most = self._inputs.length_multiple, self._shape.max_rows
        sizes = [1]
        if self._plan.scratch_bytes(1):
            sizes = [MOST_FUSED_ROWS * multiple + 1, MOST_FUSED_ROWS, 1]
        return [min(round_up(size, multiple), most // multiple * multiple) for size in sizes]

    def _layers(
        self, weights: Weights, batch: EncoderBatch, arrays: Mapping[str, np.ndarray]
    ) -> Generator[None, None, dict[str, Float32Array]]:
        """Yields once each layer's attention is queued."""
        self._hold(self.scratch_bytes(int(batch.lengths.sum())))
        device, encoder = self._device.allocator.device, self._encoder
        inputs = {name: torch.tensor(values, device=device) for name, values in arrays.items()}
        run = Pass(encoder, weights, self._dtype, device, batch, inputs)
        wanted = {name: encoder.outputs[name] for name in batch.outputs or encoder.outputs}
        needed = set(trace(*wanted.values()))
        results: dict[Op, torch.Tensor] = {}
        outputs = {}
        for op, frees in with_frees([op for op in encoder.ops if op in needed]):
            results[op] = execute(op, run, *[results[each] for each in op.inputs])
            for name in (name for name, output in wanted.items() if output is op):
                outputs[name] = results[op].float().to("cpu", copy=True).numpy()
            for each in frees:
                del results[each]
            if self._recorder:
                self._recorder.mark(op.name)
            if isinstance(op, EncoderAttention):
                yield
        return outputs

    def _hold(self, num_bytes: int) -> None:
        allocator = self._device.allocator
        if num_bytes > self._held:
            allocator.give_back()  # the smaller piece would stay beside the new one
            self._held = num_bytes
            self._allowance.set(
                self._device, max(self._allowance.num_bytes, self.weight_bytes + num_bytes)
            )
        allocator.hold_in_one_piece(self._held - _ROUNDING_BYTES)

    def _give_back(self) -> None:
        self._pass, self._held = None, 0
        with self._device.allocator.current():
            self._device.allocator.give_back()
        self._allowance.set(self._device, 0 if self._weights is None else self.weight_bytes)

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        allocator = self._device.allocator
        with allocator.current_for_loading(), failing_if_out_of_memory("An encoder's pass"):
            yield


def _check(op: Op) -> None:
    if not can_execute(op):
        raise ModelLoadError(f"the CUDA backend cannot run the {op.name} op in an encoder.")
    if isinstance(op, EncoderAttention):
        check_head_size(op.head_size)
