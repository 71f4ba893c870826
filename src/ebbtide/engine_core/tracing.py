"""Times the parts of one engine's steps for a `Profiler`. It exists only during a profile."""

import time
from collections.abc import Callable, Iterable
from typing import Any, cast

from ebbtide.kv_cache.manager import BlockManager
from ebbtide.metrics.profiling import Profiler
from ebbtide.types.step import Span


class Tracer:
    def __init__(self, profiler: Profiler, name: str, blocks: BlockManager) -> None:
        self._profiler = profiler
        self._name = name
        self._lap_start_ns = 0
        self._block_ns = 0  # within the lap
        self._last_submit_ns = 0  # when it began
        self.timed_blocks = cast(BlockManager, _TimedMethods(blocks, self._add_block_call))

    def begin(self) -> None:
        self._lap_start_ns = time.monotonic_ns()
        self._block_ns = 0

    def lap(self, name: str) -> None:
        """Ends a span that began with `begin` or with the last lap."""
        end_ns = time.monotonic_ns()
        self._profiler.add(name, self._lap_start_ns, end_ns, self._name, self._block_ns)
        self.begin()

    def lap_submit(self) -> None:
        self._last_submit_ns = self._lap_start_ns
        self.lap("submit, with its ops")

    def add_ops(self, spans: Iterable[Span]) -> None:
        track, end_ns = f"{self._name} ops", 0
        for name, start_ns, end_ns in spans:
            self._profiler.add(name, start_ns, end_ns, track)
        if 0 < end_ns < self._last_submit_ns:  # a runner keeps only so many
            self._profiler.mark_cut(track, end_ns)

    def add_draft_ops(self, spans: Iterable[Span]) -> None:
        """A draft model runs within the scheduling of a step."""
        self._profiler.add_spans(spans, f"{self._name} draft ops")

    def _add_block_call(self, method: str, start_ns: int, end_ns: int) -> None:
        self._block_ns += end_ns - start_ns
        self._profiler.add(f"blocks.{method}", start_ns, end_ns, self._name)


class _TimedMethods:
    """Stands in for an object, and reports each call of a method."""

    def __init__(self, target: object, report: Callable[[str, int, int], None]) -> None:
        self._target = target
        self._report = report

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._target, name)
        if not callable(member):
            return member

        def timed(*args: Any) -> Any:
            start_ns = time.monotonic_ns()
            try:
                return member(*args)
            finally:
                self._report(name, start_ns, time.monotonic_ns())

        return timed
