"""Keeps Python's garbage collector cheap, and measures its pauses. It stays on."""

import functools
import gc
import time
from collections.abc import Callable

from ebbtide._blocks import call_if_stack_allows
from ebbtide.metrics.engine import PAUSE_BOUNDS, Histogram

_OLDEST = 2  # the generation of a full collection


class PauseListener:
    """Calls `on_pause(generation, start_ns, end_ns)` after each collection, until it is closed."""

    def __init__(self, on_pause: Callable[[int, int, int], None]) -> None:
        self._on_pause = on_pause
        self._start_ns = time.monotonic_ns()
        self._callback = functools.partial(call_if_stack_allows, self._notice)
        gc.callbacks.append(self._callback)

    def close(self) -> None:
        if self._callback in gc.callbacks:
            gc.callbacks.remove(self._callback)

    def _notice(self, phase: str, info: dict[str, int]) -> None:
        if phase == "start":
            self._start_ns = time.monotonic_ns()
        else:
            self._on_pause(info["generation"], self._start_ns, time.monotonic_ns())


class GCMonitor(PauseListener):
    """Made when start-up is over: what exists by then is left out of every later collection."""

    def __init__(self, *, in_users_process: bool = False) -> None:
        """A user's own objects are frozen with ours, so there `gc.collect()` must still see all."""
        self.pauses = Histogram.empty(PAUSE_BOUNDS)  # seconds
        self.collections = [0, 0, 0]  # by generation; the last is a full collection
        self._thaws_when_asked = in_users_process
        self._is_thawed = False
        super().__init__(self._record)
        gc.freeze()

    def close(self) -> None:
        """Thaws too, or a cycle that was alive at start-up could never be freed."""
        super().close()
        gc.unfreeze()

    def _notice(self, phase: str, info: dict[str, int]) -> None:
        is_full = phase == "start" and info["generation"] == _OLDEST
        if is_full and self._thaws_when_asked and not _is_full_collection_due():
            self._is_thawed = True
            gc.unfreeze()
        elif self._is_thawed:
            self._is_thawed = False
            gc.freeze()
        super()._notice(phase, info)

    def _record(self, generation: int, start_ns: int, end_ns: int) -> None:
        self.collections[generation] += 1
        self.pauses.observe((end_ns - start_ns) / 1e9)


def _is_full_collection_due() -> bool:
    """Whether Python could be starting one by itself."""
    counts, thresholds = gc.get_count(), gc.get_threshold()
    return counts[0] > thresholds[0] and counts[_OLDEST] > thresholds[_OLDEST]
