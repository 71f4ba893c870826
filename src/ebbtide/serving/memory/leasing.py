"""Keeps the front end's lease from the engine in step with what it charges and what is resident."""

import asyncio
import gc
import time
from collections.abc import Callable

from ebbtide.memory.lease import LEAST_REQUEST_BYTES, Lease
from ebbtide.platform.system import keep_heaps_trimmable, resident_bytes, trim_heap
from ebbtide.types.sizes import MIB, round_up

_STEP = 4 * MIB
# Asked for ahead of need, since the engine answers only between its steps.
_LEAST_AHEAD = 12 * MIB
_ASK_AGAIN_WITHIN = 8 * MIB
_SETTLE_SECONDS = 1.0


class Leaseholder:
    """Lives on one event loop. `ask` sends a number of bytes to `Budget.ask_lease`.

    Without `ask` the lease is fixed, and nothing is measured.
    """

    def __init__(self, lease: Lease, ask: Callable[[int], None] | None = None) -> None:
        self._lease = lease
        self._send_ask = ask
        self._asked = lease.granted
        # Resident in the two processes, and in neither the plan nor a charge.
        self.uncharged = 0
        # After the limit was lowered: what was held above the new one, and has not yet gone back.
        self._inherited = 0
        self._uncharged_at_trim = 0
        self._next_collection = 0.0
        self._is_active = False
        self._settling: asyncio.TimerHandle | None = None
        self.on_settle: Callable[[], None] = lambda: None
        if ask is not None:
            keep_heaps_trimmable()
            trim_heap()
            self.uncharged = self._uncharged_at_trim = self._measured_beyond(0)
        self._uncharged_at_rest = self.uncharged

    @property
    def granted(self) -> int:
        """What may be charged now. The engine may use what is handed back before it answers."""
        return min(self._lease.granted, self._asked) - self.uncharged + self._inherited

    @property
    def most(self) -> int:
        """What may be charged once the engine has answered."""
        return self._lease.most - self.uncharged + self._inherited

    @property
    def most_when_idle(self) -> int:
        return max(self._lease.most - self._uncharged_at_rest, LEAST_REQUEST_BYTES)

    @property
    def room(self) -> int:
        return self._lease.room

    def update(self, lease: Lease, in_use: int) -> None:
        """`in_use` is what is charged, with the margin that keeps the server reading."""
        is_lowered = lease.most < self._lease.most
        self._lease = lease
        self.uncharged = min(self.uncharged, lease.most - LEAST_REQUEST_BYTES)
        if is_lowered:
            self._inherited = max(0, in_use + self.uncharged - lease.most)

    def need(self, num_bytes: int) -> None:
        """Asks for more if the charges, with those that wait, come near what has been asked for."""
        if self._send_ask is None:
            return
        if num_bytes + self.uncharged + _ASK_AGAIN_WITHIN > self._asked:
            self._ask(self._amount_for(num_bytes))
        self._is_active = True
        if self._settling is None:
            self._settling = asyncio.get_running_loop().call_later(_SETTLE_SECONDS, self._tick)

    def measure(self, charged: int, is_partial: bool) -> None:
        """`is_partial` says that some of what is charged is only reserved, and may hide a rise."""
        if self._send_ask is None:
            return
        uncharged = self._measured_beyond(charged)
        if uncharged > self._uncharged_at_trim + _STEP:
            uncharged = self._give_back_garbage(charged)
        self._uncharged_at_trim = min(self._uncharged_at_trim, uncharged)
        self.uncharged = max(uncharged, self.uncharged) if is_partial else uncharged

    def settle(self, charged: int, wanted: int, is_quiet: bool) -> None:
        """Hands back what is no longer wanted, once it is no longer resident either."""
        self._inherited = min(self._inherited, max(0, wanted + self.uncharged - self._lease.most))
        if is_quiet:
            if self.uncharged > self._uncharged_at_rest + MIB:
                self.uncharged = self._give_back_garbage(charged)
            if charged < MIB:
                self._uncharged_at_rest = self.uncharged
        elif self.uncharged > self._uncharged_at_rest + _STEP:
            trim_heap()  # what was live at the last trim may be free by now
        if (amount := self._amount_for(wanted)) < self._asked:
            self._ask(amount)

    @property
    def was_quiet(self) -> bool:
        """Whether no charge has changed since the last tick."""
        return not self._is_active

    def _tick(self) -> None:
        was_active = self._is_active
        self.on_settle()
        self._is_active = False
        self._settling = None
        if was_active:
            self._settling = asyncio.get_running_loop().call_later(_SETTLE_SECONDS, self._tick)

    def _amount_for(self, num_bytes: int) -> int:
        needed = num_bytes + self.uncharged
        return max(round_up(needed + max(_LEAST_AHEAD, needed // 8), _STEP), LEAST_REQUEST_BYTES)

    def _ask(self, num_bytes: int) -> None:
        assert self._send_ask is not None
        self._asked = num_bytes
        self._send_ask(num_bytes)

    def _measured_beyond(self, charged: int) -> int:
        """At most so much that the least lease is left: no refusal would give the rest back."""
        lease = self._lease
        beyond = resident_bytes() - lease.planned + lease.overrun - charged
        return max(0, min(beyond, lease.most - LEAST_REQUEST_BYTES))

    def _give_back_garbage(self, charged: int) -> int:
        if (now := time.monotonic()) >= self._next_collection:
            self._next_collection = now + _SETTLE_SECONDS / 2
            gc.collect()  # an idle process makes no objects, so its cycles would stay for good
        trim_heap()
        self._uncharged_at_trim = self._measured_beyond(charged)
        return self._uncharged_at_trim
