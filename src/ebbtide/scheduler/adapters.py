"""Which LoRA adapter each slot has. A sequence runs only while its slot holds its adapter."""

import enum
from collections import Counter
from collections.abc import Iterable
from typing import Protocol

import numpy as np

from ebbtide.metrics.engine import LoraRequests
from ebbtide.request import AdapterRef
from ebbtide.scheduler.sequence import Request
from ebbtide.scheduler.waiting import PATIENCE
from ebbtide.types.arrays import Int32Array
from ebbtide.types.errors import EbbtideError
from ebbtide.types.step import NO_ADAPTER


class Hold(enum.Enum):
    DONE = enum.auto()
    LATER = enum.auto()  # others may go first
    NO_ROOM = enum.auto()


class AdapterSource(Protocol):
    """Keeps adapters in memory."""

    @property
    def most_in_step(self) -> int | None: ...

    def acquire(self, ref: AdapterRef) -> int | Hold:
        """Keeps it and returns its number, or else says why not. LATER means that it is loading."""

    def release(self, ref: AdapterRef) -> None: ...


class SlotAdapters:
    def __init__(self, num_slots: int, source: AdapterSource | None) -> None:
        """Without a `source`, no request may have an adapter."""
        self.failures: dict[int, str] = {}  # requests that the scheduler is to end, and why
        self._source = source
        self._numbers = np.full(num_slots, NO_ADAPTER, np.int32)
        self._held: dict[int, AdapterRef] = {}  # by slot
        self._num_slots = Counter[str]()  # by digest
        # The first request that found the step full of other adapters, and how many have passed.
        self._passed: Request | None = None
        self._times_passed = 0

    def hold(self, slot: int, request: Request) -> Hold:
        """It cannot fail for a request that has another slot."""
        ref, source = request.source.adapter, self._source
        if ref is None:
            return Hold.DONE
        assert source is not None
        is_full = len(self._num_slots) == source.most_in_step
        if is_full and ref.digest not in self._num_slots:
            return self._wait_for_turn(request)
        try:
            number = source.acquire(ref)
        except (EbbtideError, OSError, MemoryError) as error:
            cause = f"cannot load the adapter {ref.name!r} again: {error}"
            self.failures[request.source.request_id] = cause
            return Hold.LATER
        if isinstance(number, Hold):
            return number
        self._numbers[slot], self._held[slot] = number, ref
        self._num_slots[ref.digest] += 1
        return Hold.DONE

    def note_admission(self) -> None:
        self._times_passed += 1

    def release(self, slot: int) -> None:
        """Safe to repeat. No uncollected step may use the slot."""
        if (ref := self._held.pop(slot, None)) is None:
            return
        assert self._source is not None
        self._numbers[slot] = NO_ADAPTER
        self._source.release(ref)
        self._num_slots[ref.digest] -= 1
        if not self._num_slots[ref.digest]:
            del self._num_slots[ref.digest]
        if not self._held:
            self._passed = None

    def numbers_of(self, slots: Int32Array) -> Int32Array | None:
        return self._numbers[slots] if self._held else None

    def requests(self, open_requests: Iterable[Request]) -> LoraRequests | None:
        if self._source is None:
            return None
        running, waiting = set[str](), set[str]()
        for request in open_requests:
            if (ref := request.source.adapter) is not None:
                (running if request.num_running else waiting).add(ref.name)
        return LoraRequests(sorted(running), sorted(waiting))

    def _wait_for_turn(self, request: Request) -> Hold:
        """Once enough have passed, none may, and so the running adapters come to an end."""
        passed = self._passed
        if passed is None or passed.num_running or not passed.sequences:
            self._passed, self._times_passed = request, 0
        return Hold.LATER if self._times_passed < PATIENCE else Hold.NO_ROOM
