"""Keeps finished responses in memory, each for the API key that made it.

A conversation's turns repeat one another, so each piece of JSON is kept once for an owner. When
the store is full, the owner who holds the most loses the oldest response.
"""

import functools
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import NamedTuple

from ebbtide.serving.memory.account import Account
from ebbtide.serving.memory.budget import RequestBudget

MAX_STORED_BYTES = 128 * 2**20
_PART_OF_THE_ROOM = 1 / 8  # of what the memory limit leaves for open requests
_PIECE_BYTES = 192  # a piece's object, and its places in two tables
_REFERENCE_BYTES = 8
_RESPONSE_BYTES = 512
_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{32})([0-9a-f]{6})")


def item_id(prefix: str, response_id: str, index: int) -> str:
    """It says where the item is stored."""
    return f"{prefix}_{response_id.removeprefix('resp_')}{index:06x}"


def stored_bytes(pieces: Iterable[bytes]) -> int:
    """The most that they take in the store."""
    return sum(len(piece) + _PIECE_BYTES + _REFERENCE_BYTES for piece in pieces)


class StoredResponse(NamedTuple):
    """All are JSON."""

    parts: Sequence[bytes]  # they join to the response
    inputs: Sequence[bytes]  # the items that it followed, with those of earlier responses
    outputs: Sequence[bytes]


class _Shelf:
    """One owner's."""

    def __init__(self) -> None:
        self.responses: dict[str, StoredResponse] = {}  # oldest first
        self.num_bytes = 0
        self.account: Account | None = None
        self._pieces: dict[bytes, bytes] = {}  # the one copy of each
        self._num_users: Counter[bytes] = Counter()

    def add(self, response_id: str, response: StoredResponse) -> None:
        shared = (tuple(map(self._share, pieces)) for pieces in response)
        self.responses[response_id] = StoredResponse(*shared)
        self.num_bytes += _RESPONSE_BYTES

    def remove(self, response_id: str) -> None:
        for pieces in self.responses.pop(response_id):
            for piece in pieces:
                self._let_go(piece)
        self.num_bytes -= _RESPONSE_BYTES

    def remove_oldest(self) -> None:
        self.remove(next(iter(self.responses)))

    def _share(self, piece: bytes) -> bytes:
        self.num_bytes += _REFERENCE_BYTES
        if piece not in self._pieces:
            self._pieces[piece] = piece
            self.num_bytes += len(piece) + _PIECE_BYTES
        self._num_users[piece] += 1
        return self._pieces[piece]

    def _let_go(self, piece: bytes) -> None:
        self.num_bytes -= _REFERENCE_BYTES
        self._num_users[piece] -= 1
        if not self._num_users[piece]:
            del self._pieces[piece], self._num_users[piece]
            self.num_bytes -= len(piece) + _PIECE_BYTES


class ResponseStore:
    """Any thread may read it, and the event loop changes it. Without keys the owner is None."""

    def __init__(self, budget: RequestBudget) -> None:
        self._budget = budget
        self._shelves: dict[str | None, _Shelf] = {}

    @property
    def capacity(self) -> int:
        return max(min(MAX_STORED_BYTES, int(self._budget.usual_room * _PART_OF_THE_ROOM)), 0)

    @property
    def num_bytes(self) -> int:
        return sum(shelf.num_bytes for shelf in self._shelves.values())

    def has_room_for(self, pieces: Iterable[bytes]) -> bool:
        """One response may take half of it, so that it does not push all others out."""
        return stored_bytes(pieces) + _RESPONSE_BYTES <= self.capacity // 2

    def get(self, owner: str | None, response_id: str) -> StoredResponse | None:
        shelf = self._shelves.get(owner)
        return None if shelf is None else shelf.responses.get(response_id)

    def recall(self, owner: str | None, given_id: str) -> Sequence[bytes] | None:
        """For a response, the conversation up to its end. For an output item, that item."""
        if (response := self.get(owner, given_id)) is not None:
            return (*response.inputs, *response.outputs)
        if (found := _ITEM_ID.fullmatch(given_id)) is None:
            return None
        response, index = self.get(owner, f"resp_{found[1]}"), int(found[2], 16)
        return None if response is None else response.outputs[index : index + 1] or None

    def put(self, owner: str | None, response_id: str, response: StoredResponse) -> None:
        self._shelves.setdefault(owner, _Shelf()).add(response_id, response)
        self.trim()

    def delete(self, owner: str | None, response_id: str) -> bool:
        """Later responses of its conversation keep its items."""
        if self.get(owner, response_id) is None:
            return False
        self._shelves[owner].remove(response_id)
        self._charge(self._shelves[owner])
        return True

    def trim(self) -> None:
        """To its capacity, which follows the memory limit."""
        while self.num_bytes > self.capacity:
            max(self._shelves.values(), key=attrgetter("num_bytes")).remove_oldest()
        for shelf in self._shelves.values():
            self._charge(shelf)

    def _charge(self, shelf: _Shelf) -> None:
        if shelf.account is None:
            shelf.account = self._budget.open_lasting(functools.partial(self._make_way, shelf))
        shelf.account.charge("responses", shelf.num_bytes)

    def _make_way(self, shelf: _Shelf, _: Exception) -> None:
        """Open requests need the memory. The budget has closed the account."""
        half, shelf.account = shelf.num_bytes // 2, None
        while shelf.num_bytes > half:
            shelf.remove_oldest()
        self._charge(shelf)
