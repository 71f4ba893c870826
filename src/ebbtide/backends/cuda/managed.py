"""A runner as the engine gets it: on the device's stream, behind its fence, and measured."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from ebbtide.backends.cuda.allocator import (
    OUT_OF_MEMORY,
    failing_if_out_of_memory,
    is_out_of_memory,
)
from ebbtide.backends.cuda.device import Allowance, Measured, OpenGpu
from ebbtide.backends.cuda.runner import CudaRunner
from ebbtide.config.engine import EngineSettings
from ebbtide.memory.pages import Ledger
from ebbtide.types.arrays import BoolArray
from ebbtide.types.cache import CacheSpec
from ebbtide.types.errors import ModelLoadError
from ebbtide.types.sizes import MIB
from ebbtide.types.step import ModelRunnerOutput, Span, StepBatch, StepInterrupted, TokenMasks

# Until the model has run: its graphs, its kernels' code and the allocator's rounding.
_ESTIMATED_GRAPH_BYTES = 768 * MIB
_ESTIMATED_EAGER_BYTES = 256 * MIB


class ManagedRunner:
    """An `ops.ModelRunner`. It can be sized before `attach`, and nothing else."""

    def __init__(
        self, runner: CudaRunner, specs: Sequence[CacheSpec], settings: EngineSettings
    ) -> None:
        self.inner = runner
        self.specs = specs
        self.settings = settings
        self._device: OpenGpu
        self._ledger: Ledger
        self._context = 0
        self._measured: Measured | None = None
        self._excess = 0  # what was measured beyond what the runner computes
        self._allowance = Allowance()

    @property
    def overlaps(self) -> bool:
        return self.inner.overlaps

    @property
    def scratch_bytes(self) -> dict[str, int]:
        computed = dict(self.inner.scratch_bytes)
        if self._measured is not None:
            return computed | {"the_rest,_as_measured": self._excess}
        is_eager = self.settings.model.enforce_eager
        fixed = _ESTIMATED_EAGER_BYTES if is_eager else _ESTIMATED_GRAPH_BYTES
        return computed | {"the_rest,_estimated": fixed + sum(computed.values()) // 2}

    def attach(
        self, device: OpenGpu, ledger: Ledger, layers: list[list[torch.Tensor]], context: int
    ) -> None:
        self._device, self._ledger, self._context = device, ledger, context
        with device.allocator.current():
            self.inner.attach_cache(layers, context)

    def load_weights(self) -> None:
        """The first time, this also runs the worst case and measures it."""
        # A page that came or went would spoil the measurement, and might spoil a capture.
        with self._ledger.paused(), self._device.allocator.current_for_loading():
            try:
                self._load()
                return
            except RuntimeError as error:
                # Leaving the handler frees the tensors that its traceback holds.
                if not is_out_of_memory(error):
                    raise
            finally:
                self._device.context.advance_fence()
        raise ModelLoadError(f"cannot load {self.settings.names[0]}: {OUT_OF_MEMORY}")

    def unload_weights(self) -> None:
        with self._device.allocator.current():
            self._device.context.wait_for_fence()
            self.inner.unload_weights()
            self._device.allocator.give_back()
            self._allowance.set(self._device, 0)

    def release_scratch(self) -> None:
        with self._device.allocator.current():
            self.inner.release_scratch()
            self._device.allocator.give_back()

    def submit(self, batch: StepBatch) -> None:
        device = self._device
        if device.interrupted and self.inner.tp_group is None:  # other ranks would wait for it
            raise StepInterrupted
        device.progress += 1
        with self._queueing():
            self._hold_step_memory()
            self.inner.submit(batch)

    def sample(self, masks: TokenMasks | None) -> None:
        with self._queueing():
            self.inner.sample(masks)

    def collect(self) -> ModelRunnerOutput:
        with self._device.allocator.current():
            return self.inner.collect()

    def forget_samplers(self, slots: Sequence[int]) -> None:
        self.inner.forget_samplers(slots)

    def set_known_tokens(self, known: BoolArray) -> None:
        self.inner.set_known_tokens(known)

    def start_profile(self) -> None:
        with self._device.allocator.current():
            self.inner.start_profile()

    def stop_profile(self) -> list[Span]:
        with self._device.allocator.current():
            return self.inner.stop_profile()

    @contextmanager
    def _queueing(self) -> Iterator[None]:
        device = self._device
        with device.allocator.current(), failing_if_out_of_memory("A step"):
            try:
                yield
            finally:
                device.context.advance_fence()

    def _load(self) -> None:
        runner, allocator = self.inner, self._device.allocator
        if self._measured is not None:
            allocator.give_back()  # or the weights would be cut from another model's scratch
            self._allowance.set(self._device, self._charged_bytes() - self._measured.outside)
            runner.load_weights()
            allocator.give_back()
            return
        # The trial may pass its estimate by as much as the limit has to spare.
        self._allowance.set(
            self._device, self._charged_bytes() + max(self._ledger.limit - self._ledger.used, 0)
        )
        self._measured = self._device.measure(runner.load_weights, runner.run_worst_case)
        computed = runner.weight_bytes + runner.table_bytes(self._context)
        self._excess = max(self._measured.total - computed - sum(runner.scratch_bytes.values()), 0)
        self._allowance.set(self._device, self._charged_bytes() - self._measured.outside)

    def _charged_bytes(self) -> int:
        lasting = self.inner.weight_bytes + self.inner.table_bytes(self._context)
        return lasting + sum(self.scratch_bytes.values())

    def _hold_step_memory(self) -> None:
        num_bytes = self._measured.step if self._measured else 0
        try:
            self._device.allocator.hold_in_one_piece(num_bytes)
        except torch.OutOfMemoryError:
            # Another program took it while the model was idle. A small step may fit even so.
            self._ledger.give_back(num_bytes)
