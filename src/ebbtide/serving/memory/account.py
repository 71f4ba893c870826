"""Counts what one connection or request holds against the memory limit, as it comes to exist.

A holder `charge`s bytes that exist already, a bounded amount at a time, and `claim`s those that it
is about to make. Its `RequestBudget` decides whether there is room.
"""

import enum
from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING, Self

from ebbtide.serving.memory.spool import Spool
from ebbtide.types.errors import EbbtideError

if TYPE_CHECKING:
    from ebbtide.serving.memory.budget import RequestBudget


class Spare(enum.Enum):
    """The share of the usual room that a claim must leave, so that smaller ones still get in."""

    LARGE_REQUEST = 1 / 4
    CROWDED_MODEL = 1 / 8
    REQUEST = 1 / 16
    NOTHING = 0


class Account:
    """What one connection or request holds, by use. Close it, or leave its `with` block."""

    __slots__ = ("_is_closed", "_keys", "_spool", "_uses", "budget", "num_bytes", "on_shed")

    def __init__(
        self, budget: "RequestBudget", on_shed: Callable[[EbbtideError], None] | None
    ) -> None:
        self.budget = budget
        self.on_shed = on_shed
        self.num_bytes = 0
        self._uses: dict[str, int] = {}
        self._keys: tuple[Hashable, ...] = ()
        self._spool: Spool | None = None
        self._is_closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def num_bytes_with_shared(self) -> int:
        return self.num_bytes + (self.budget.shared_bytes(self._keys) if self._keys else 0)

    @property
    def spool(self) -> Spool | None:
        if self._spool is None and self.budget.spool_folder is not None and not self._is_closed:
            self._spool = Spool(self.budget.spool_folder)
        return self._spool

    def charge(self, use: str, num_bytes: int) -> None:
        """Sets what a use holds. It never fails, but it may shed a holder, even this one."""
        added = num_bytes - self._uses.get(use, 0)
        if not added or self._is_closed:
            return
        self._uses[use] = num_bytes
        self.num_bytes += added
        self.budget.count(self, added)

    async def claim(
        self,
        use: str,
        num_bytes: int,
        advice: str,
        spare: Spare = Spare.REQUEST,
        shared: Mapping[Hashable, int] | None = None,
    ) -> None:
        """Sets what a use is about to hold, once the engine has granted it.

        Each of `shared` counts once for all the accounts that name its key. Raises
        OverloadedError if there is no room now, and InvalidRequestError if there never would be.
        """
        shared = shared or {}
        await self.budget.wait_for_room(
            self, lambda: num_bytes - self._uses.get(use, 0), advice, spare, shared
        )
        for key, size in () if self._is_closed else shared.items():
            self.budget.join_shared(key, size)
            self._keys += (key,)
        self.charge(use, num_bytes)

    def leave_shared(self) -> None:
        keys, self._keys = self._keys, ()
        for key in keys:
            self.budget.leave_shared(key)

    def set_waiting(self, is_waiting: bool) -> None:
        """Says whether it is the client that this holder waits for. Then it is the first to go."""
        self.budget.set_waiting(self, is_waiting and not self._is_closed)

    def close(self) -> None:
        """May be called more than once."""
        self._release()
        self.on_shed = None
        if self._spool is not None:
            self._spool.close()

    def shed(self, error: EbbtideError) -> None:
        """For the budget. Its holder lets go in the next pass of the event loop."""
        if self.on_shed is not None and not self._is_closed:
            self.budget.count_as_leaving(self.num_bytes)
            self._release()
            self.on_shed(error)

    def _release(self) -> None:
        if self._is_closed:
            return
        self.leave_shared()
        freed, self.num_bytes, self._is_closed = self.num_bytes, 0, True
        self.budget.forget(self, freed)
