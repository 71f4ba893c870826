"""Runs callers' pooling requests in the engine's process, with all that they hold charged.

A call goes to the scheduler's queue whole. Its rows come back a step at a time, and past a small
allowance they wait in its spool, so what it holds does not grow with its results.
"""

import asyncio
import time
from collections.abc import Callable, Sequence

import numpy as np

from ebbtide.engine_core import messages
from ebbtide.engine_core.socket_client import SocketClient
from ebbtide.request import StepOutputs
from ebbtide.serving.generation import MAX_BUFFERED_BYTES
from ebbtide.serving.memory.account import Account, Spare
from ebbtide.serving.memory.spool import spill
from ebbtide.serving.models import ServedModel
from ebbtide.serving.pooling.results import PoolingState
from ebbtide.types.errors import EngineDeadError
from ebbtide.types.sizes import KIB

_PER_REQUEST = 4 * KIB
_PER_INPUT = 48  # its length, here and in the engine, and its score and rank
# Ids are here, in a message, in both ends' buffers, and in the engine, though not all at once.
_COPIES_OF_IDS = 4
# A step's rows are in the engine, its message and buffer, this end's buffer and message, the tape.
_COPIES_OF_ROWS = 6
_NO_IDS = np.empty(0, np.int32)


class PoolingCall:
    """One caller's requests. Made in any thread; after that it belongs to the event loop."""

    def __init__(self, model: ServedModel, states: Sequence[PoolingState], arrival: float) -> None:
        self.model = model
        self.states = states
        self.arrival = arrival  # on `time.monotonic`
        self.kept_bytes = 0  # of its input, by whoever writes the reply
        self.account: Account  # from when it is run
        self._error: Exception | None = None
        self._is_over = asyncio.Event()

    @property
    def num_tokens(self) -> int:
        return sum(state.num_tokens for state in self.states)

    @property
    def result_bytes(self) -> int:
        return sum(state.result_bytes for state in self.states)

    @property
    def ids_bytes(self) -> int:
        arrays = ((each.request.token_ids, each.request.token_type_ids) for each in self.states)
        return sum(ids.nbytes for pair in arrays for ids in pair if ids is not None)

    @property
    def lasting_bytes(self) -> int:
        """What it holds until its reply is written, without the rows."""
        per_request = (_PER_REQUEST + _PER_INPUT * each.num_inputs for each in self.states)
        return self.kept_bytes + sum(per_request)

    @property
    def step_bytes(self) -> int:
        """The most of its rows that one step can make."""
        scheduler = self.model.settings.scheduler
        step_tokens = scheduler.token_budget(self.model.limits.max_model_len)
        total = 0
        for state in self.states:
            longest = int(state.lengths.max())
            rows = max(step_tokens, longest) if state.is_per_token else scheduler.max_num_seqs
            total += min(4 * state.width * rows, state.result_bytes)
        return total

    def fail(self, error: Exception) -> None:
        self._error = self._error or error
        self._is_over.set()

    def notice_end(self, state: PoolingState) -> None:
        assert state.end is not None
        if state.end.reason != "stop" or all(each.end for each in self.states):
            self._is_over.set()

    async def wait_until_over(self) -> None:
        """Raises unless every input has its result."""
        await self._is_over.wait()
        if self._error is not None:
            raise self._error
        for state in self.states:
            if state.end is not None:
                state.check_ending()


class PoolingCalls:
    """The open calls of one `AsyncLLM`."""

    def __init__(self, client: SocketClient, spare_for: Callable[[ServedModel], Spare]) -> None:
        self._spare_for = spare_for
        self._client = client
        self._open: dict[int, tuple[PoolingCall, PoolingState]] = {}  # by request id, once sent

    async def run(
        self,
        call: PoolingCall,
        account: Account,
        most_queued: int | None = None,
        on_sent: Callable[[], None] = lambda: None,
    ) -> None:
        """Returns once every input has its result. Cancelling it aborts the call."""
        self._client.attach()
        self._client.check_alive()
        model = call.model
        # Its inputs share steps with other callers', so it holds up the queue as one sequence.
        weight = 0 if most_queued is None else model.queue_weight(1, most_queued)
        call.account = account
        account.charge("input", call.lasting_bytes + call.ids_bytes)
        model.num_open_sequences += weight
        model.num_open_requests += len(call.states)
        try:
            await self._claim_memory(call)
            self._send(call)
            on_sent()
            await call.wait_until_over()
        finally:
            model.num_open_sequences -= weight
            model.num_open_requests -= len(call.states)
            self._discard(call)

    def take_outputs(self, outputs: messages.EngineCoreOutputs) -> None:
        if not self._open:
            return
        for request_id, failure in outputs.refused.items():
            if request_id in self._open:
                self._open[request_id][0].fail(failure.to_error())
        for step in outputs.outputs:
            self._take_step(step)

    def fail_all(self, reason: str) -> None:
        for call, _ in self._open.values():
            call.fail(EngineDeadError(reason))

    async def _claim_memory(self, call: PoolingCall) -> None:
        account, advice = call.account, "Send fewer or shorter inputs"
        folder, rows_bytes = account.budget.spool_folder, call.result_bytes
        if rows_bytes > MAX_BUFFERED_BYTES and folder and folder.has_room(rows_bytes):
            rows_bytes = MAX_BUFFERED_BYTES
        passing = (_COPIES_OF_IDS - 1) * call.ids_bytes + _COPIES_OF_ROWS * call.step_bytes
        await account.claim("engine", passing + rows_bytes, advice, self._spare_for(call.model))
        account.charge("engine", passing)
        account.charge("output", rows_bytes)

    def _send(self, call: PoolingCall) -> None:
        self._client.check_alive()
        call.model.check_is_current()
        for state in call.states:
            state.request.group = call.states[0].request_id
            self._open[state.request_id] = (call, state)
            self._client.send(messages.Add(call.model.name, state.request))
            state.request.token_ids, state.request.token_type_ids = _NO_IDS, None

    def _discard(self, call: PoolingCall) -> None:
        for state in call.states:
            if self._open.pop(state.request_id, None) is not None:
                self._client.send(messages.Abort(state.request_id))
                call.model.stats.finished_choices["abort"] += state.num_inputs
        call.account.charge("engine", 0)
        call.account.charge("input", call.lasting_bytes)

    def _take_step(self, step: StepOutputs) -> None:
        for started in step.started:
            if found := self._open.get(started.request_id):
                found[1].scheduled_time = started.scheduled_time
        for pooled in step.pooled:
            if found := self._open.get(pooled.request_id):
                found[1].add(pooled)
                _spool_rows(found[0])
        for end in step.finished:
            if found := self._open.pop(end.request_id, None):
                call, state = found
                state.end = end
                call.model.stats.record_pooled(state, call.arrival, time.monotonic())
                call.notice_end(state)


def _spool_rows(call: PoolingCall) -> None:
    tapes = [state.tape for state in call.states]
    if sum(4 * len(tape.tail) for tape in tapes) <= MAX_BUFFERED_BYTES:
        return
    if (spool := call.account.spool) is not None:
        spill(tapes, spool)
    # If the disk has no room, they stay in memory, all of them.
    is_spooled = not any(tape.tail for tape in tapes)
    resident = MAX_BUFFERED_BYTES + sum(tape.resident_bytes for tape in tapes)
    call.account.charge("output", resident if is_spooled else call.result_bytes)
