"""Chooses a replica for each request, from what was sent to each and what is open there."""

import bisect
import itertools
import threading
from collections import Counter, OrderedDict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

REMEMBERED_BLOCKS = 1 << 15  # of each replica: about a million tokens, in 4 MB
# A replica is overloaded with more open requests than `ratio * fewest + slack`, where `fewest` is
# what the least loaded one has.
OVERLOAD_RATIO = 1.5
OVERLOAD_SLACK = 4
# A shorter match counts for nothing, or a common system prompt would draw every new conversation
# to the replica that saw it first.
_LEAST_MATCH = 1 / 8
_MOST_SILENCES = 4  # Ray waits 0.1 s for a replica to answer, and twice as long each time


@dataclass
class _Replica:
    num_open: int = 0
    last_turn: int = -1
    blocks: OrderedDict[int, None] = field(default_factory=OrderedDict)  # oldest first

    def match(self, keys: Sequence[int]) -> int:
        """How many of the keys it holds. With a key it holds all before it."""
        return bisect.bisect_left(keys, True, key=lambda key: key not in self.blocks)

    def remember(self, keys: Sequence[int], most: int) -> None:
        for key in reversed(keys):  # so that a prompt is forgotten from its end
            self.blocks[key] = None
            self.blocks.move_to_end(key)
        while len(self.blocks) > most:
            self.blocks.popitem(last=False)


class Balancer:
    """Any thread may call it: Ray Serve asks for the choices on one of its own."""

    def __init__(self, policy: str, remembered_blocks: int = REMEMBERED_BLOCKS) -> None:
        self._policy = policy
        self._remembered_blocks = remembered_blocks
        self._replicas: dict[str, _Replica] = {}
        self._turns = itertools.count()
        self._lock = threading.Lock()
        self.reasons = Counter({"prefix": 0, "overload": 0, "load": 0, "turn": 0})

    def route(self, keys: Sequence[int]) -> "Route":
        """`keys` are the request's `prefix_keys`. The route must be closed."""
        return Route(self, keys)

    def forget_prefixes(self) -> None:
        with self._lock:
            for replica in self._replicas.values():
                replica.blocks.clear()

    def _assign(self, keys: Sequence[int], names: Collection[str], shunned: set[str]) -> str:
        self._replicas = {name: self._replicas.get(name) or _Replica() for name in names}
        offered = {name: self._replicas[name] for name in names if name not in shunned}
        name, reason = self._choose(keys, offered or self._replicas)
        self.reasons[reason] += 1
        replica = self._replicas[name]
        replica.num_open += 1
        replica.last_turn = next(self._turns)
        replica.remember(keys, self._remembered_blocks)
        return name

    def _choose(self, keys: Sequence[int], offered: dict[str, _Replica]) -> tuple[str, str]:
        if self._policy == "round-robin":
            return min(offered, key=lambda name: offered[name].last_turn), "turn"
        matches = {}
        for name, replica in offered.items():
            match = replica.match(keys)
            matches[name] = match if match >= _LEAST_MATCH * len(keys) else 0
        fewest = min(replica.num_open for replica in offered.values())
        most = OVERLOAD_RATIO * fewest + OVERLOAD_SLACK
        chosen = min(
            (name for name, replica in offered.items() if replica.num_open <= most),
            key=lambda name: (-matches[name], offered[name].num_open, offered[name].last_turn),
        )
        if matches[chosen] < max(matches.values()):
            return chosen, "overload"
        return chosen, "prefix" if matches[chosen] else "load"

    def _release(self, name: str | None) -> None:
        if name in self._replicas and self._replicas[name].num_open:
            self._replicas[name].num_open -= 1


class Route:
    """One request's place. It counts as load from the choice on, so a burst is spread too."""

    def __init__(self, balancer: Balancer, keys: Sequence[int]) -> None:
        self._balancer = balancer
        self._keys = keys
        self._shunned: set[str] = set()
        self._silences = 0
        self._is_closed = False
        self.replica: str | None = None

    def choose(self, names: Collection[str]) -> str:
        """`names` are the running replicas. Being asked again means that the choice was silent."""
        with self._balancer._lock:
            if self._is_closed:
                return next(iter(names))  # for a call that is about to be cancelled
            self._silences += 1
            if self.replica is None or self.replica not in names or self._silences > _MOST_SILENCES:
                self._leave()
                self.replica = self._balancer._assign(self._keys, names, self._shunned)
                self._silences = 1
            return self.replica

    def shun(self) -> None:
        """The replica has failed. The next choice is another, if there is one."""
        with self._balancer._lock:
            self._leave()

    def close(self) -> None:
        with self._balancer._lock:
            self._leave()
            self._is_closed = True

    def _leave(self) -> None:
        if self.replica is not None:
            self._balancer._release(self.replica)
            self._shunned.add(self.replica)
            self.replica = None

    def __reduce__(self) -> tuple[Any, ...]:
        """It is an argument of the call so that the router sees it. The replica gets None."""
        return type(None), ()
