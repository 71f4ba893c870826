"""Decides whether requests get the memory that they ask for, and who makes way when there is none.

Holders count their bytes in `Account`s. Work that needs memory only while it runs `reserve`s it.
Nothing waits here for another request to finish: what does not fit is refused, or takes the place
of a client that keeps the server waiting. The only queue is the scheduler's.
"""

import asyncio
import contextlib
import itertools
import time
from collections.abc import AsyncIterator, Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from operator import attrgetter
from typing import Self

from ebbtide.memory.lease import Lease
from ebbtide.serving.memory.account import Account, Spare
from ebbtide.serving.memory.leasing import Leaseholder
from ebbtide.serving.memory.spool import SpoolFolder
from ebbtide.types.errors import EbbtideError, InvalidRequestError, OverloadedError
from ebbtide.types.sizes import KIB, MIB, format_bytes

# Reading stops with this much left. It covers one read, one piece of a reply and one report.
_HEADROOM = 3 * MIB
_CLAIM_MARGIN = 5 * MIB  # so that claims wait before reading has to
_LEAST_WORK_BYTES = 3 * MIB  # left by all others, so that a small request can be tokenised
_SMALL_BYTES = 64 * KIB
_PART_OF_THE_SMALL = 1 / 16  # of the room; while small requests hold less, large ones make way
_LEAST_SHED_BYTES = 32 * KIB  # the backstop leaves alone what a small request's connection holds
_LETTING_GO_SECONDS = 0.05  # until a holder that was shed has freed its memory
_MEASURE_EVERY_BYTES = 1 * MIB  # of charges that come and go
_PATIENCE_SECONDS = 1.0  # a client that has kept the server waiting for less is never shed
_MOST_WAIT_SECONDS = 6.0  # of a small request, for room that is about to come
_SEARCH_SECONDS = 0.05  # between searches for such clients, when the last found too few
_LAST_CONNECTIONS = 16  # may be open without a request however full the queue is, for /health
_UNLIMITED = 1 << 60
_SIZE = attrgetter("num_bytes_with_shared")


@dataclass(frozen=True)
class HelperProcess:
    """A key of shared memory that neither the server's nor the engine's process holds."""

    name: Hashable


@dataclass(slots=True)
class _Shared:
    num_bytes: int
    num_users: int = 0


class RequestBudget:
    """For one event loop at a time. Without a `spool_folder` all output stays in memory."""

    def __init__(self, lease: Leaseholder, spool_folder: SpoolFolder | None = None) -> None:
        self._lease = lease
        self.spool_folder = spool_folder
        self.held_bytes = 0  # by accounts
        self._reserved_bytes = 0  # by work
        self._pending_bytes = 0  # claims and reservations that wait for the engine's answer
        self._leaving_bytes = 0  # of holders that have just been shed
        self._unmeasured_bytes = 0
        self._shared: dict[Hashable, _Shared] = {}
        self._large: set[Account] = set()
        self._lasting: set[Account] = set()
        self._waiting: dict[Account, float] = {}  # for their clients, and since when
        self._next_search = 0.0
        self._last_shortage = 0.0  # when one began or ended; what was read since may yet be refused
        self._may_ease_soon = False  # the last search for room failed, but time would mend that
        self._sleepers: list[asyncio.Future[None]] = []
        # Set while nothing more may be read, until the engine has granted more or those
        # that were shed have let go.
        self.is_short = False
        self.on_shortage_change: Callable[[], None] = lambda: None
        lease.on_settle = self._settle

    @classmethod
    def fixed(cls, num_bytes: int = _UNLIMITED) -> Self:
        """For a process that is outside any engine's limit."""
        return cls(Leaseholder(Lease(num_bytes, num_bytes, num_bytes, planned=0)))

    @property
    def most_for_work(self) -> int:
        """What one reservation could have now, once all others have ended."""
        left = self._left_by_accounts
        return max(left - self._spare_beside(left), min(left, _LEAST_WORK_BYTES), 0)

    @property
    def usual_room(self) -> int:
        return min(self._lease.room, self._lease.most) - _CLAIM_MARGIN - _LEAST_WORK_BYTES

    def open(self, on_shed: Callable[[EbbtideError], None] | None = None) -> Account:
        """`on_shed` must make the holder end soon. Without it the account is never shed."""
        return Account(self, on_shed)

    def open_lasting(self, on_shed: Callable[[EbbtideError], None]) -> Account:
        """For a holder that outlasts requests. `on_shed` must make it hold less at once."""
        account = Account(self, on_shed)
        self._lasting.add(account)
        return account

    def update(self, lease: Lease) -> None:
        self._lease.update(lease, self._in_use + _CLAIM_MARGIN + _LEAST_WORK_BYTES)
        self._measure()
        self._changed()

    async def reserve(self, least: int, wanted: int, advice: str, own_bytes: int = 0) -> int:
        """Returns the bytes reserved: as much of `wanted` as accounts leave, and at least `least`.

        It waits for the engine and for other work, which both take a bounded time. `own_bytes` is
        what the same request holds already.
        """
        most = self._lease.most_when_idle - _CLAIM_MARGIN - self._spare_beside(least)
        # Nothing lasting is shed for large work, which may come back for more until it is refused.
        most -= self._lasting_bytes if least > _LEAST_WORK_BYTES else 0
        if own_bytes + least > most:
            raise too_large(own_bytes + least, most, advice)
        is_small = own_bytes <= _SMALL_BYTES and least <= _LEAST_WORK_BYTES
        start = time.monotonic()
        while True:
            missing = least + self._spare_beside(least) - self._left_by_accounts
            if not self._make_room(missing, is_small):
                await self._wait_or_refuse(is_small, start)
                continue
            num_bytes = max(least, min(wanted, self.most_for_work))
            with_spare = num_bytes + self._spare_beside(num_bytes)
            if self._free - with_spare >= _CLAIM_MARGIN:
                break
            with self._pending(with_spare):
                await self._next_change()
        self._reserved_bytes += num_bytes
        self._changed()
        return num_bytes

    def release(self, num_bytes: int) -> None:
        """Ends a reservation."""
        self._reserved_bytes -= num_bytes
        self._unmeasured_bytes += num_bytes
        self._changed()

    async def wait_for_connection(self, num_bytes: int) -> None:
        """Until one more connection may be accepted."""
        while True:
            if not self.is_short:
                missing = self.held_bytes + num_bytes - self._most_held(Spare.NOTHING, 0)
                fits = self._shed_waiting(missing) and self._free - num_bytes >= _HEADROOM
                if fits or len(self._waiting) < _LAST_CONNECTIONS:
                    return
            await asyncio.sleep(_SEARCH_SECONDS)

    def shed_longest_waiting(self) -> None:
        """For when it is open files that have run out."""
        now = time.monotonic()
        for account, since in list(itertools.islice(self._waiting.items(), _LAST_CONNECTIONS)):
            if now - since >= _PATIENCE_SECONDS:
                account.shed(self._full())

    def refusal_of_large(self) -> OverloadedError | None:
        """For bytes that came unasked, and that no small request has."""
        missing = self.held_bytes - self._most_held(Spare.LARGE_REQUEST, 0)
        return None if self._shed_waiting(missing) else self._full()

    @contextlib.asynccontextmanager
    async def borrowed(self, num_bytes: int) -> AsyncIterator[None]:
        """Reserves what room there is, up to so much, for a change to the server."""
        num_bytes = await self.reserve(0, num_bytes, "Remove a model")
        try:
            yield
        finally:
            self.release(num_bytes)

    async def wait_while_short(self) -> None:
        while self.is_short:
            await self._next_change()

    # What an `Account` calls.

    async def wait_for_room(
        self,
        account: Account,
        added: Callable[[], int],
        advice: str,
        spare: Spare,
        shared: Mapping[Hashable, int],
    ) -> None:
        """Until the engine has granted what the account would add, and `shared`. Or refuses it."""
        start = time.monotonic()
        while True:
            more = added() + sum(size for key, size in shared.items() if key not in self._shared)
            if not self._has_room(account.num_bytes + more, more, spare, advice):
                await self._wait_or_refuse(more <= _SMALL_BYTES, start)
                continue
            is_urgent = spare is Spare.NOTHING and more <= _SMALL_BYTES
            if is_urgent or self._free - more >= _CLAIM_MARGIN:
                return
            with self._pending(more):
                await self._next_change()

    def count(self, account: Account, added: int) -> None:
        """The account has grown by so much. That may shed a holder, even this one."""
        if account.num_bytes_with_shared > _SMALL_BYTES:
            self._large.add(account)
        else:
            self._large.discard(account)
        self._add(added)
        if added > 0:
            self._relieve()

    def join_shared(self, key: Hashable, num_bytes: int) -> None:
        entry = self._shared.setdefault(key, _Shared(num_bytes))
        entry.num_users += 1
        self._add(num_bytes if entry.num_users == 1 else 0)

    def leave_shared(self, key: Hashable) -> None:
        entry = self._shared[key]
        entry.num_users -= 1
        if not entry.num_users:
            self._add(-self._shared.pop(key).num_bytes)

    def shared_bytes(self, keys: Iterable[Hashable]) -> int:
        return sum(self._shared[key].num_bytes for key in keys)

    def set_waiting(self, account: Account, is_waiting: bool) -> None:
        if is_waiting:
            self._waiting.setdefault(account, time.monotonic())
        else:
            self._waiting.pop(account, None)

    def forget(self, account: Account, freed: int) -> None:
        self._large.discard(account)
        self._lasting.discard(account)
        self._waiting.pop(account, None)
        if freed:
            self._add(-freed)

    def count_as_leaving(self, num_bytes: int) -> None:
        """Measured as uncharged memory, they would have one holder shed after another."""

        def have_left() -> None:
            self._leaving_bytes -= num_bytes
            self._unmeasured_bytes += num_bytes
            self._changed()

        self._leaving_bytes += num_bytes
        asyncio.get_running_loop().call_later(_LETTING_GO_SECONDS, have_left)

    @property
    def _in_use(self) -> int:
        return self.held_bytes + self._reserved_bytes

    @property
    def _lasting_bytes(self) -> int:
        return sum(each.num_bytes for each in self._lasting)

    @property
    def _left_by_accounts(self) -> int:
        return self._lease.most - _CLAIM_MARGIN - self.held_bytes

    def _spare_beside(self, work_bytes: int) -> int:
        """Large work leaves room for small requests to be read and tokenised beside it."""
        return 0 if work_bytes <= _LEAST_WORK_BYTES else min(self.usual_room // 8, 4 * MIB)

    @property
    def _free(self) -> int:
        return self._lease.granted - self._in_use

    def _most_held(self, spare: Spare, own_bytes: int) -> int:
        """The largest holder does not count against the usual room, so a lone one can have more."""
        usual = self.usual_room
        if self.held_bytes + own_bytes > usual * (1 - Spare.LARGE_REQUEST.value):
            own_bytes = max([own_bytes, *(each.num_bytes_with_shared for each in self._large)])
        ceiling = self._lease.most - _CLAIM_MARGIN - _LEAST_WORK_BYTES
        return min(usual + own_bytes, ceiling) - int(usual * spare.value)

    def _has_room(self, own_bytes: int, added: int, spare: Spare, advice: str) -> bool:
        """`own_bytes` is what the account would hold in all. Raises if that could never fit."""
        if own_bytes > _SMALL_BYTES:
            spare = Spare.LARGE_REQUEST
        missing = self.held_bytes + added - self._most_held(spare, own_bytes)
        if missing <= 0 or (spare is Spare.NOTHING and own_bytes <= _SMALL_BYTES):
            return True
        ceiling = self._lease.most_when_idle - _CLAIM_MARGIN - _LEAST_WORK_BYTES
        most = ceiling - int(min(self._lease.room, ceiling) * spare.value)
        if own_bytes > most:
            raise too_large(own_bytes, most, advice)
        return self._shed_lasting(missing) or self._make_room(missing, own_bytes <= _SMALL_BYTES)

    def _make_room(self, missing: int, is_small: bool) -> bool:
        """Large holders grow after they are let in, but not into the small ones' part."""
        if self._shed_waiting(missing):
            return True
        large_bytes = sum(each.num_bytes for each in self._large)
        large_bytes += sum(each.num_bytes for each in self._shared.values())
        if not is_small or self.held_bytes - large_bytes > self._lease.room * _PART_OF_THE_SMALL:
            return False
        target = self.held_bytes - missing
        if large_bytes >= missing:
            for account in sorted(self._large, key=_SIZE, reverse=True):
                if self.held_bytes > target:
                    account.shed(self._full())
        # What cannot be shed goes by itself: a trial's process, or the engine's garbage.
        self._may_ease_soon = self._may_ease_soon or self.held_bytes > target
        return self.held_bytes <= target

    def _shed_lasting(self, missing: int) -> bool:
        """Only if a retry may never help: the one large request, if any, may be the caller's."""
        if self._lasting_bytes < missing or len(self._large - self._lasting) > 1:
            return False
        target = self.held_bytes - missing
        while self.held_bytes > target:
            max(self._lasting, key=_SIZE).shed(self._full())
        return True

    async def _wait_or_refuse(self, is_small: bool, start: float) -> None:
        has_time = time.monotonic() - start < _MOST_WAIT_SECONDS
        is_in_flux = time.monotonic() - self._last_shortage < 2 * _PATIENCE_SECONDS
        if not (is_small and has_time and (self._may_ease_soon or is_in_flux)):
            raise self._full()
        await asyncio.sleep(_SEARCH_SECONDS)

    def _shed_waiting(self, missing: int) -> bool:
        """Frees so much of what slow clients hold above a quarter of the room, or else nothing."""
        if missing <= 0:
            return True
        now = time.monotonic()
        if now < self._next_search:
            return False
        waiting_bytes = sum(account.num_bytes for account in self._waiting)
        self._may_ease_soon = waiting_bytes - self.usual_room // 4 >= missing
        slow = [each for each, since in self._waiting.items() if now - since >= _PATIENCE_SECONDS]
        surplus = sum(account.num_bytes for account in slow) - self.usual_room // 4
        if surplus < missing:
            self._next_search = now + _SEARCH_SECONDS
            return False
        # More than is missing, so that the next newcomers need no search.
        target = self.held_bytes - min(surplus, missing + self.usual_room // 32)
        for account in sorted(slow, key=attrgetter("num_bytes"), reverse=True):
            if self.held_bytes <= target:
                break
            account.shed(self._full())
        return True

    def _relieve(self) -> None:
        """The backstop: ends the largest holders while there is more than could be granted."""
        while self._in_use + _HEADROOM > self._lease.most:
            holders = (each for each in (*self._large, *self._waiting) if each.on_shed is not None)
            largest = max(holders, key=_SIZE, default=None)
            if largest is None or (size := largest.num_bytes_with_shared) <= _LEAST_SHED_BYTES:
                return
            if size > self._lease.most_when_idle // 2:
                advice = "Ask for fewer logprobs, tokens or choices"
                largest.shed(too_large(size, self._lease.most_when_idle // 2, advice))
            else:
                largest.shed(self._full())

    def _add(self, num_bytes: int) -> None:
        self.held_bytes += num_bytes
        self._unmeasured_bytes += abs(num_bytes)
        self._changed()

    def _changed(self) -> None:
        if self._unmeasured_bytes >= _MEASURE_EVERY_BYTES:
            self._unmeasured_bytes = 0
            asyncio.get_running_loop().call_soon(self._look_again)  # once the holder has let go
        in_use = self._in_use
        self._lease.need(in_use + self._pending_bytes)
        granted = self._lease.granted
        will_ease = granted < self._lease.most or self._leaving_bytes > 0
        is_short = will_ease and granted - in_use - self._leaving_bytes < _HEADROOM
        if is_short != self.is_short:
            self.is_short, self._last_shortage = is_short, time.monotonic()
            if not is_short:  # it was this server that kept them waiting
                self._waiting = dict.fromkeys(self._waiting, time.monotonic())
            self.on_shortage_change()
        sleepers, self._sleepers = self._sleepers, []
        for sleeper in sleepers:
            if not sleeper.done():
                sleeper.set_result(None)

    @property
    def _measurable(self) -> int:
        """A helper's charge must not pass for memory of these two processes that nobody charged."""
        helpers = (each for key, each in self._shared.items() if isinstance(key, HelperProcess))
        return self._in_use + self._leaving_bytes - sum(each.num_bytes for each in helpers)

    def _measure(self) -> None:
        self._lease.measure(self._measurable, is_partial=self._reserved_bytes > 0)
        self._relieve()

    def _look_again(self) -> None:
        before = self._lease.uncharged
        self._measure()
        if self._lease.uncharged != before:
            self._changed()

    def _settle(self) -> None:
        is_quiet = self._lease.was_quiet and not self._reserved_bytes
        self._measure()
        self._lease.settle(self._measurable, self._in_use + self._pending_bytes, is_quiet)
        self._changed()

    @contextlib.contextmanager
    def _pending(self, num_bytes: int) -> Iterator[None]:
        self._pending_bytes += num_bytes
        self._lease.need(self._in_use + self._pending_bytes)
        try:
            yield
        finally:
            self._pending_bytes -= num_bytes

    async def _next_change(self) -> None:
        self._sleepers.append(asyncio.get_running_loop().create_future())
        await self._sleepers[-1]

    def _full(self) -> OverloadedError:
        return OverloadedError(
            f"open requests hold {format_bytes(self.held_bytes)}, which is all that the memory "
            "limit leaves for them. Retry shortly, or raise --memory-limit."
        )


def too_large(num_bytes: int, most: int, advice: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"this request needs {format_bytes(num_bytes)} of memory, and the limit leaves "
        f"{format_bytes(max(most, 0))} for one. {advice}, or raise --memory-limit."
    )
