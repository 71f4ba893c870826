"""The open requests of one caller, the memory that they hold, and what is new for that caller.

An update is only a mark on a request. Tokens lie on its tapes until the caller takes them, so a
slow caller gets more at a time, and no queue of chunks builds up.
"""

import asyncio
import hashlib
import math
import sys
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from ebbtide.serving.memory import sizes
from ebbtide.serving.memory.account import Account
from ebbtide.serving.memory.spool import spill
from ebbtide.serving.models import ServedModel
from ebbtide.serving.output_processor import ChoiceDelta, RequestState
from ebbtide.types.sizes import KIB

ONLY_AT_THE_END = math.inf
MAX_BUFFERED_BYTES = 64 * KIB  # of a caller's untaken output; the rest goes to its spool

_AUDIT_TOKENS = 64  # a request's tokens are charged this many at a time
_SMALL_TEXT = 4 * KIB
_COPIES_OF_TEXT = 4  # whole, in its parts, and as JSON


class Generation:
    """Made in any thread; after that it belongs to the event loop.

    `interval` is how many tokens of each choice make an update. `arrival` is on `time.monotonic`.
    """

    def __init__(
        self, model: ServedModel, states: Sequence[RequestState], interval: float, arrival: float
    ) -> None:
        self.model = model
        self.states = states
        self.interval = interval
        self.arrival = arrival
        # All its requests have the same, but for the lengths.
        self.params, self.constraint = states[0].request.params, states[0].constraint
        for state in self.states:
            # A first token never waits for the interval.
            state.due_tokens = ONLY_AT_THE_END if interval == ONLY_AT_THE_END else 1
        self.num_sequences = self.params.n * len(states)
        self.queue_weight = 0  # what it counts for in its model's queue
        self.num_open_requests = len(states)
        self.num_cached_tokens = 0  # of the prompts that are computed
        self.is_submitted = False
        self.on_progress: Callable[[RequestState, int], None] | None = None
        self.account: Account  # from when it is opened
        self._list_bytes = sizes.list_bytes(states[0].request)
        # What it holds of its input. Whoever keeps more of that for the reply adds it.
        self.front_bytes = sum(sizes.front_bytes(each.request, each.prompt_text) for each in states)
        self.front_bytes += self._list_bytes
        self.front_bytes += sys.getsizeof(self.constraint.text) if self.constraint else 0
        self._text_bytes = 0
        self._buffered_bytes = 0  # at most
        self._next_spill = MAX_BUFFERED_BYTES
        self._grown_bytes = 0  # in the engine, since it was sent
        self._num_unreported = len(self.states)  # whose end the caller has not been told of
        self._updated: dict[int, RequestState] = {}
        self._error: Exception | None = None
        self._waiter: asyncio.Future[None] | None = None
        # Only while the caller sleeps in `updates`.
        self._relay: Callable[[RequestState], bool] | None = None

    @property
    def is_over(self) -> bool:
        return not self._num_unreported

    @property
    def engine_bytes(self) -> int:
        limits = self.model.limits
        return sum(
            sizes.engine_bytes(state.request, limits, self._list_bytes) for state in self.states
        )

    def belong_to(self, tenant: str | None) -> None:
        """A server's caller shares slots with other callers, and prefixes with its tenant."""
        salt = self.states[0].request.cache_salt
        if tenant is not None:
            # Without a tenant no caller has one, so none can send another's salt as its own.
            salt = hashlib.sha256(repr((tenant, salt)).encode()).hexdigest()
        for state in self.states:
            state.request.group = self.states[0].request_id
            state.request.cache_salt = salt

    def leave_engine(self) -> None:
        """From here on its reply holds nothing that the engine or another request needs."""
        self.account.leave_shared()
        self.account.charge("sequences", 0)
        # What is kept for each choice until it is written stays charged.
        self.account.charge("engine", self.num_sequences * sizes.PER_CHOICE * self.is_submitted)

    async def unless_aborted(self, wait: Coroutine[Any, Any, None]) -> bool:
        """Before it is submitted. Returns whether the wait came to its end."""
        if self.constraint is None:
            await wait
            return True
        task = asyncio.ensure_future(wait)
        self._waiter = asyncio.get_running_loop().create_future()
        try:
            await asyncio.wait([task, self._waiter], return_when=asyncio.FIRST_COMPLETED)
        finally:
            is_done = not task.cancel()
        if is_done:
            task.result()
        return is_done

    def take(self, state: RequestState, index: int) -> ChoiceDelta:
        """`state.take`, with a long text charged until the next is taken."""
        delta = state.take(index)
        if len(delta.text) > _SMALL_TEXT or self._text_bytes:
            is_long = len(delta.text) > _SMALL_TEXT
            self._text_bytes = _COPIES_OF_TEXT * sys.getsizeof(delta.text) if is_long else 0
            self.account.charge("text", self._text_bytes)
        return delta

    async def updates(
        self, relay: Callable[[RequestState], bool] | None = None
    ) -> list[RequestState]:
        """Waits for requests that have something to take. One that has finished comes only once.

        Meanwhile unfinished ones are offered to `relay`, which returns whether it has
        dealt with one. That spares waking the caller's task for every token.
        """
        while not self._updated:
            self.raise_if_failed()
            self._waiter = asyncio.get_running_loop().create_future()
            self._relay = relay
            await self._waiter
        states = list(self._updated.values())
        self._updated.clear()
        for state in states:
            self._num_unreported -= state.finished
            self._set_next_due(state)
        return states

    async def wait_until_over(self) -> None:
        while not self.is_over:
            await self.updates()

    def announce(self, state: RequestState) -> None:
        try:
            if self._relay is not None and state.num_open_choices and self._relay(state):
                if self.interval > 1:
                    self._set_next_due(state)
                return
        except Exception as error:  # it is this caller's, and the others still need their outputs
            self.fail(error)
            return
        self._updated[state.index] = state
        self._wake()

    def announce_progress(self, state: RequestState, num_computed_tokens: int) -> None:
        """A caller that is busy misses it, and another follows."""
        if self.on_progress is not None and self._relay is not None:
            self.on_progress(state, num_computed_tokens)

    def fail(self, error: Exception) -> None:
        self._error = self._error or error
        self._wake()

    def raise_if_failed(self) -> None:
        if self._error is not None:
            raise self._error

    def count_tokens(self, state: RequestState) -> None:
        """Due when the request has reached its `next_audit`, and when it has finished."""
        num_tokens = state.metrics.num_generation_tokens
        added = num_tokens - max(state.next_audit - _AUDIT_TOKENS, 0)
        state.next_audit = num_tokens + _AUDIT_TOKENS
        per_token = sizes.output_token_bytes(state.request)
        self.count_engine_growth(state, state.num_tokens_of_open_choices * per_token)
        self.count_output(4 * added)

    def count_engine_growth(self, state: RequestState, num_bytes: int) -> None:
        self._grown_bytes += num_bytes - state.grown_bytes
        state.grown_bytes = num_bytes
        self.account.charge("sequences", self._grown_bytes)

    def count_output(self, added_bytes: int) -> None:
        """What the caller has taken meanwhile is found only when the allowance seems used up."""
        self._buffered_bytes += added_bytes
        if self._buffered_bytes > self._next_spill:
            tapes = [tape for state in self.states for tape in state.tapes()]
            is_behind = sum(tape.resident_bytes for tape in tapes) > MAX_BUFFERED_BYTES // 2
            if is_behind and (spool := self.account.spool) is not None:
                spill(tapes, spool)
            self._buffered_bytes = sum(tape.resident_bytes for tape in tapes)
            self._next_spill = self._buffered_bytes + MAX_BUFFERED_BYTES
        self.account.charge("output", self._buffered_bytes)

    def _set_next_due(self, state: RequestState) -> None:
        # All the choices' tokens of one step less than the interval, and one of the last step.
        awaited = (self.interval - 1) * self.params.n + 1
        state.due_tokens = state.metrics.num_generation_tokens + awaited

    def _wake(self) -> None:
        self._relay = None
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)
