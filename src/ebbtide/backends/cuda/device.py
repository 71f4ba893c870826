"""An open GPU, and the measuring of what runs on it."""

from collections.abc import Callable
from typing import NamedTuple

from ebbtide._blocks import CudaContext
from ebbtide.backends.cuda.allocator import Allocator, GpuAllocator
from ebbtide.backends.cuda.discovery import Gpu
from ebbtide.backends.cuda.planning import GpuHardware
from ebbtide.types.errors import SettingsError
from ebbtide.types.sizes import GIB, MIB

# The driver tells only what the whole GPU has free, and only to a process that has a context.
# Memory outside torch's allocator is taken for ours up to these sizes, and for others' beyond.
_MOST_CONTEXT_BYTES = GIB
_MOST_OUTSIDE_BYTES = 2 * GIB
# For what comes after any measuring: cuBLAS loads kernels as it meets new shapes and keeps a
# workspace for each thread, and the driver keeps tables for the KV cache's pages.
_UNMEASURED_BYTES = 384 * MIB
_WORKSPACE_BYTES = 128 * MIB  # the part of that which comes from torch's allocator
GAPS_BETWEEN_TENSORS = 0.25  # as a share of the tensors

# For a plan that is made without the GPU.
ESTIMATED_RUNTIME_BYTES = _MOST_CONTEXT_BYTES + _UNMEASURED_BYTES


class Measured(NamedTuple):
    total: int  # all that a runner holds at its worst, within torch's allocator and outside it
    step: int  # the part of it from which a step's passing tensors are cut
    outside: int  # the part of it that is not in torch's allocator


class OpenGpu:
    def __init__(self, gpu: Gpu, *, owns_process: bool = False) -> None:
        """In a user's process torch's allocator gets no cap, which would bind their tensors too."""
        self._owns_process = owns_process
        self.is_stand_in = gpu.is_stand_in
        self.interrupted = False
        self.progress = 0
        try:
            self.context = CudaContext(gpu.driver, gpu.ordinal)
            free, total = self.context.memory_info()
            self.allocator = Allocator() if gpu.is_stand_in else GpuAllocator(gpu.ordinal)
            self.context.set_stream(self.allocator.stream_handle)
            with self.allocator.current():
                self.allocator.start_libraries()
                self._allowed = self.allocator.held().reserved + _WORKSPACE_BYTES
            libraries = _ours(free - self._free())
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
            raise SettingsError(
                f"cuda:{gpu.ordinal} ({gpu.name}) cannot be opened: {cause}. See nvidia-smi for "
                "what else is using it."
            ) from None
        context = min(total - free, _MOST_CONTEXT_BYTES)
        runtime = context + libraries + _UNMEASURED_BYTES
        self.hardware = GpuHardware(
            name=gpu.name, total=total, available=free + context, runtime=runtime
        )

    def allow(self, more_bytes: int) -> None:
        """Moves the cap on torch's allocator, up or down."""
        self._allowed += more_bytes
        if self._owns_process:
            self.allocator.set_cap(min(self._allowed / self.hardware.total, 1.0))

    def lift_cap(self) -> None:
        if self._owns_process:
            self.allocator.set_cap(1.0)

    def measure(self, load: Callable[[], None], run: Callable[[], None]) -> Measured:
        """The allocator must be current, and no KV page may come or go meanwhile."""
        allocator = self.allocator
        allocator.give_back()
        allocator.take_peak()
        before, free_before = allocator.held(), self._free()
        load()
        allocator.give_back()
        loading = allocator.take_peak()
        run()
        allocator.give_back()
        running, after = allocator.take_peak(), allocator.held()
        step = int((running.allocated - after.allocated) * (1 + GAPS_BETWEEN_TENSORS))
        if step:
            # Again as real steps run, which shows whether the gaps are as small as was supposed.
            allocator.hold_in_one_piece(step)
            run()
            allocator.give_back()
            after = allocator.held()
            step = max(step, allocator.take_peak().reserved - after.reserved)
        outside = _ours(free_before - self._free() - (after.reserved - before.reserved))
        most_reserved = max(loading.reserved, running.reserved, after.reserved + step)
        return Measured(most_reserved - before.reserved + outside, step, outside)

    def _free(self) -> int:
        return self.context.memory_info()[0]


class Allowance:
    """One runner's part of the cap on torch's allocator."""

    def __init__(self) -> None:
        self.num_bytes = 0

    def set(self, device: OpenGpu, num_bytes: int) -> None:
        device.allow(num_bytes - self.num_bytes)
        self.num_bytes = num_bytes


def _ours(growth: int) -> int:
    return min(max(growth, 0), _MOST_OUTSIDE_BYTES)
