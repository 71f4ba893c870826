"""Times what the device does during a profile, with events that are read only at its end."""

import time
from itertools import pairwise
from typing import Any

import torch

from ebbtide.types.step import Span

_MAX_MARKS = 200_000  # each is an event that the driver holds


class SpanRecorder:
    def __init__(self, device: torch.device) -> None:
        self._is_gpu = device.type == "cuda"
        # The name of what ends at each mark, or None after a gap; and an event or the host's time.
        self._marks: list[tuple[str | None, Any]] = []
        self.mark(None)
        if self._is_gpu:
            self._marks[0][1].synchronize()
        self._start_ns = time.monotonic_ns()

    def mark(self, name: str | None) -> None:
        """Ends a span that began at the last mark."""
        if len(self._marks) < _MAX_MARKS:
            self._marks.append((name, self._now()))

    def spans(self) -> list[Span]:
        if self._is_gpu:
            self._marks[-1][1].synchronize()
        spans = []
        start_ns = self._start_ns if self._is_gpu else self._marks[0][1]
        # Times between events are float32 milliseconds, so each is taken from the event before.
        for (_, earlier), (name, later) in pairwise(self._marks):
            end_ns = start_ns + round(earlier.elapsed_time(later) * 1e6) if self._is_gpu else later
            if name is not None:
                spans.append(Span(name, start_ns, end_ns))
            start_ns = end_ns
        return spans

    def _now(self) -> torch.cuda.Event | int:
        if not self._is_gpu:
            return time.monotonic_ns()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event
