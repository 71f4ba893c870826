"""Chooses the inputs of a pooling model's next pass, and keeps what is to be reported of them.

Callers take turns, and share each pass equally. Those with little left get a short pass of their
own between any two others, so a query waits for one pass, however many passages came before it.
"""

import time
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ebbtide.request import Finished, FinishReason, Pooled, PoolingRequest, Started
from ebbtide.scheduler.outputs import OutputBuffer
from ebbtide.types.arrays import Float32Array, Int32Array, Int64Array
from ebbtide.types.pooling import PoolingTask

_MOST_PASSED = 32  # then the oldest request gets a pass, whatever its priority
_SHORT_PASS_SHARE = 4  # a caller has little left if that fits in this fraction of a pass


@dataclass(slots=True, eq=False)
class _Caller:
    priority: int
    key: tuple[bool, int]
    requests: dict[int, "_OpenRequest"] = field(default_factory=dict)  # oldest first
    num_tokens_left: int = 0


@dataclass(slots=True, eq=False)
class _OpenRequest:
    source: PoolingRequest
    caller: _Caller
    offsets: Int64Array  # [inputs + 1] into its tokens
    num_done: int = 0  # inputs
    scheduled_time: float | None = None

    def num_tokens(self, first: int, stop: int) -> int:
        return int(self.offsets[stop] - self.offsets[first])


class Part(NamedTuple):
    """A request's consecutive inputs in a pass."""

    request: PoolingRequest
    inputs: slice
    tokens: slice

    @property
    def lengths(self) -> Int32Array:
        return self.request.lengths[self.inputs]

    @property
    def token_ids(self) -> Int32Array:
        return self.request.token_ids[self.tokens]

    @property
    def token_type_ids(self) -> Int32Array:
        stated = self.request.token_type_ids
        return np.zeros_like(self.token_ids) if stated is None else stated[self.tokens]


class _Packing:
    """A pass as it is filled. All its inputs have one task."""

    def __init__(self, max_tokens: int, max_inputs: int) -> None:
        self.tokens_left, self.inputs_left = max_tokens, max_inputs
        self.stops: dict[_OpenRequest, int] = {}  # where each one's inputs in the pass end
        self._task: PoolingTask | None = None

    @property
    def is_full(self) -> bool:
        return self.tokens_left <= 0 or self.inputs_left <= 0

    def take(self, caller: _Caller, num_tokens: int, num_inputs: int) -> None:
        """About that much, in order. A pass's first input may be longer than the pass."""
        for state in caller.requests.values():
            first, total = self.stops.get(state, state.num_done), len(state.source.lengths)
            if first == total:
                continue
            if self._task not in (None, state.source.params.task) or self.is_full:
                return
            if self.stops and state.num_tokens(first, first + 1) > self.tokens_left:
                return
            end = state.offsets[first] + min(num_tokens, self.tokens_left)
            fitting = int(state.offsets.searchsorted(end, side="right")) - 1
            stop = min(max(fitting, first + 1), first + min(num_inputs, self.inputs_left))
            self.stops[state], self._task = stop, state.source.params.task
            taken = state.num_tokens(first, stop)
            self.tokens_left -= taken
            num_tokens -= taken
            self.inputs_left -= stop - first
            num_inputs -= stop - first
            if stop < total or num_tokens <= 0 or num_inputs <= 0:
                return


class PoolingScheduler:
    """One pass is under way at a time. Until `commit`, it can be dropped and nothing is lost."""

    def __init__(self, max_num_seqs: int, by_priority: bool) -> None:
        self.outputs = OutputBuffer()
        self.running: set[int] = set()  # the requests that have been in a pass since `preempt`
        self.num_prompt_tokens = 0
        self._max_num_seqs = max_num_seqs
        self._by_priority = by_priority
        self._requests: dict[int, _OpenRequest] = {}  # oldest first
        self._queues: dict[int, OrderedDict[tuple[bool, int], _Caller]] = {}  # by priority
        self._was_short = False
        self._num_passed = 0  # passes in a row that the oldest request has lost to its priority

    @property
    def num_requests(self) -> int:
        return len(self._requests)

    def is_open(self, request: PoolingRequest) -> bool:
        state = self._requests.get(request.request_id)
        return state is not None and state.source is request

    def add(self, request: PoolingRequest) -> None:
        priority = request.priority if self._by_priority else 0
        key = (False, request.request_id) if request.group is None else (True, request.group)
        queue = self._queues.setdefault(priority, OrderedDict())
        caller = queue.setdefault(key, _Caller(priority, key))
        offsets = np.zeros(len(request.lengths) + 1, np.int64)
        request.lengths.cumsum(out=offsets[1:])
        state = _OpenRequest(request, caller, offsets)
        self._requests[request.request_id] = caller.requests[request.request_id] = state
        caller.num_tokens_left += len(request.token_ids)

    def abort(self, request_id: int, error: str | None = None) -> None:
        if request_id in self._requests:
            self._finish(self._requests[request_id], "abort" if error is None else "error", error)

    def abort_all(self, error: str | None = None) -> None:
        for request_id in list(self._requests):
            self.abort(request_id, error)

    def schedule(self, max_tokens: int) -> list[Part]:
        """There must be an open request. Only a pass of one input has more than `max_tokens`."""
        callers = self._next_callers(max_tokens)
        packing = _Packing(max_tokens, self._max_num_seqs)
        sharing = callers[: self._max_num_seqs]
        shares = max_tokens // len(sharing), self._max_num_seqs // len(sharing)
        for most in (shares, (max_tokens, self._max_num_seqs)):
            for caller in sharing:
                packing.take(caller, *most)
        parts = []
        for state, stop in packing.stops.items():
            state.scheduled_time = state.scheduled_time or time.monotonic()
            self.running.add(state.source.request_id)
            tokens = slice(int(state.offsets[state.num_done]), int(state.offsets[stop]))
            parts.append(Part(state.source, slice(state.num_done, stop), tokens))
        return parts

    def commit(self, results: Iterable[tuple[Part, Float32Array]]) -> None:
        """Takes parts of open requests, in the order in which they were scheduled."""
        for part, rows in results:
            request_id = part.request.request_id
            state = self._requests[request_id]
            caller = state.caller
            if not state.num_done:
                self.outputs.started.append(Started(request_id, 0, state.scheduled_time or 0.0))
            num_inputs, num_tokens = len(part.lengths), part.tokens.stop - part.tokens.start
            self.outputs.pooled.append(Pooled(request_id, num_inputs, rows.tobytes()))
            state.num_done += num_inputs
            caller.num_tokens_left -= num_tokens
            self.num_prompt_tokens += num_tokens
            self._queues[caller.priority].move_to_end(caller.key)
            if state.num_done == len(part.request.lengths):
                self._finish(state, "stop")

    def _next_callers(self, max_tokens: int) -> Sequence[_Caller]:
        priority, oldest = min(self._queues), next(iter(self._requests.values())).caller
        self._num_passed = self._num_passed + 1 if oldest.priority > priority else 0
        if self._num_passed > _MOST_PASSED:
            priority, self._num_passed = oldest.priority, 0
        callers = list(self._queues[priority].values())
        little = max_tokens // _SHORT_PASS_SHARE
        short = [caller for caller in callers if caller.num_tokens_left <= little]
        self._was_short = not self._was_short and 0 < len(short) < len(callers)
        return short if self._was_short else callers

    def _finish(self, state: _OpenRequest, reason: FinishReason, error: str | None = None) -> None:
        request_id, caller = state.source.request_id, state.caller
        del self._requests[request_id], caller.requests[request_id]
        self.running.discard(request_id)
        caller.num_tokens_left -= state.num_tokens(state.num_done, len(state.source.lengths))
        if not caller.requests:
            queue = self._queues[caller.priority]
            del queue[caller.key]
            if not queue:
                del self._queues[caller.priority]
        self.outputs.finished.append(Finished(request_id, 0, reason, error))
