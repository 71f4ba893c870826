"""torch's side of a GPU: the stream that all work goes on, and the allocator of its tensors."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from ebbtide.types.step import StepInterrupted

logger = logging.getLogger(__name__)

OUT_OF_MEMORY = (
    "the GPU is out of memory, or the memory limit is reached. See nvidia-smi for what other "
    "programs hold, or lower --max-num-batched-tokens."
)
# How torch's allocator, CUDA itself (for a graph or a kernel's code) and cuBLAS say so.
_OUT_OF_MEMORY_SIGNS = ("out of memory", "CUBLAS_STATUS_ALLOC_FAILED")


class StepOutOfMemory(StepInterrupted, Exception):
    """As an exception it fails the open requests; as an interruption it spares the engine."""


def is_out_of_memory(error: RuntimeError) -> bool:
    return any(sign in str(error) for sign in _OUT_OF_MEMORY_SIGNS)


@contextmanager
def failing_if_out_of_memory(work: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        logger.error("%s failed: %s", work, OUT_OF_MEMORY)
        raise StepOutOfMemory(OUT_OF_MEMORY) from None


class Held(NamedTuple):
    allocated: int  # bytes of live tensors
    reserved: int  # bytes that the allocator has from the driver


class Allocator:
    """For tensors on the CPU, under the driver's stand-in: there is nothing to keep track of."""

    def __init__(self) -> None:
        self.device = torch.device("cpu")
        self.stream_handle = 0

    @contextmanager
    def current(self) -> Iterator[None]:
        """Makes the device and the stream current on this thread. Hold it for the other calls."""
        yield

    @contextmanager
    def current_for_loading(self) -> Iterator[None]:
        """`LLM()` loads on its caller's thread, whose torch modes the steps' thread lacks."""
        with (
            self.current(),
            torch.inference_mode(False),
            torch.autocast(self.device.type, enabled=False),
        ):
            yield

    def start_libraries(self) -> None:
        """Makes cuBLAS take now what it keeps for this thread and stream."""

    def held(self) -> Held:
        return Held(0, 0)

    def take_peak(self) -> Held:
        """The most since the last call."""
        return Held(0, 0)

    def hold_in_one_piece(self, num_bytes: int) -> None:
        """Has the allocator take that much at once, and cut the coming tensors from it.

        Left to itself it takes a new piece for each step that is larger than those before, and
        keeps the smaller ones, so it can come to hold several times what any step needs.
        """

    def give_back(self) -> None:
        """Waits for the stream, and returns to the driver what no tensor uses."""

    def marker(self) -> Callable[[], None]:
        """Returns what waits for the work that is on the stream now."""
        return lambda: None

    def set_cap(self, share_of_gpu: float) -> None:
        """For the whole process. At the cap it gives back what it can, and then refuses."""


class GpuAllocator(Allocator):
    def __init__(self, ordinal: int) -> None:
        self.device = torch.device("cuda", ordinal)
        with torch.cuda.device(self.device):
            self._stream = torch.cuda.Stream(self.device)
        self.stream_handle = self._stream.cuda_stream
        self._piece_bytes = 0

    @contextmanager
    def current(self) -> Iterator[None]:
        # In this order, or leaving the stream would make a context on the thread's default GPU.
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            yield

    def start_libraries(self) -> None:
        square = torch.zeros(64, 64, dtype=torch.bfloat16, device=self.device)
        torch.mm(square, square)
        torch.addmm(square[0], square, square)  # with a bias it goes to cuBLASLt

    def held(self) -> Held:
        return Held(
            torch.cuda.memory_allocated(self.device), torch.cuda.memory_reserved(self.device)
        )

    def take_peak(self) -> Held:
        peak = Held(
            torch.cuda.max_memory_allocated(self.device),
            torch.cuda.max_memory_reserved(self.device),
        )
        torch.cuda.reset_peak_memory_stats(self.device)
        return peak

    def hold_in_one_piece(self, num_bytes: int) -> None:
        if num_bytes > self._piece_bytes:
            self.start_libraries()  # first, or their workspace would pin the piece for ever
            torch.empty(num_bytes, dtype=torch.uint8, device=self.device)
            self._piece_bytes = num_bytes

    def give_back(self) -> None:
        self._stream.synchronize()
        torch.cuda.empty_cache()
        self._piece_bytes = 0

    def marker(self) -> Callable[[], None]:
        wait: Callable[[], None] = self._stream.record_event().synchronize
        return wait

    def set_cap(self, share_of_gpu: float) -> None:
        torch.cuda.set_per_process_memory_fraction(share_of_gpu, self.device)
