"""CUDA graphs of the forward pass: which are captured, and which one a step is padded to.

Sequences, lengths and blocks all reach the kernels through the input buffer, so a graph depends on
nothing but its layout. Decode steps have their own graphs, and steps with prompts in them others.
"""

import functools
import gc
import threading
from bisect import bisect_left
from collections.abc import Callable
from typing import Protocol

import torch

from ebbtide.backends.cuda.step.inputs import Layout
from ebbtide.backends.cuda.step.tiles import Tiling
from ebbtide.backends.interface import StepShape

# Past these sizes a step takes the GPU far longer than its launches take the host.
_DECODE_ROWS = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, 1025, 32))
_MIXED_ROWS = (16, *range(32, 256, 32), *range(256, 1025, 64))
# Torch allows a process one capture at a time, and two engines may be loading.
_CAPTURING = threading.Lock()


class Capturer(Protocol):
    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Returns what repeats the launches of `work`, on the same addresses, without its Python.

        `work` may be run for real first. What it allocates is overwritten by any other replay.
        """


class CudaCapturer:
    """Its graphs share their memory. None keeps a result there, so they may run in any order."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        work()  # loads the kernels and starts cuBLAS, which a capture does not allow
        with _CAPTURING:
            return self._record(work)

    def _record(self, work: Callable[[], None]) -> Callable[[], None]:
        graph, stream = torch.cuda.CUDAGraph(), _capture_stream(torch.cuda.current_device())
        # A collection might destroy another model's graph, which would fail this capture.
        was_collecting = gc.isenabled()
        gc.disable()
        # Torch keeps one cuBLAS workspace for each stream, and frees it with any graph that was
        # captured there, under the other models' graphs. With none kept, the capture takes one
        # from this pool, which lasts as long as they do. torch.compile does the same.
        torch._C._cuda_clearCublasWorkspaces()
        try:
            with torch.cuda.graph(graph, self._pool, stream, capture_error_mode="thread_local"):
                work()
        finally:
            torch._C._cuda_clearCublasWorkspaces()
            if was_collecting:
                gc.enable()
        replay: Callable[[], None] = graph.replay
        return replay


@functools.cache
def _capture_stream(ordinal: int) -> torch.cuda.Stream:
    """Torch's default is one stream for the process, on whichever GPU captured first."""
    return torch.cuda.Stream(ordinal)


class Buckets:
    def __init__(self, shape: StepShape, tiling: Tiling) -> None:
        decodes = [
            Layout(rows, 0, tiling.max_short_pieces(rows), 0)
            for rows in _sizes_up_to(_DECODE_ROWS, min(shape.max_tokens, shape.max_slots))
        ]
        mixed = []
        for rows in _sizes_up_to(_MIXED_ROWS, shape.max_tokens):
            num_chunks = min(rows, shape.max_slots)
            long_pieces = tiling.max_long_pieces(rows, num_chunks)
            mixed.append(Layout(rows, num_chunks, tiling.max_short_pieces(rows), long_pieces))
        self.layouts = sorted(decodes + mixed)

    def padded(self, step: Layout) -> Layout | None:
        """The layout that holds the step with the fewest rows, if there is one."""
        for layout in self.layouts[bisect_left(self.layouts, (step.rows,)) :]:
            if layout.rows > max(2 * step.rows, _MIXED_ROWS[0]):
                break
            if layout.holds(step):
                return layout
        return None


def _sizes_up_to(sizes: tuple[int, ...], most: int) -> list[int]:
    return sorted({min(size, most) for size in sizes})
