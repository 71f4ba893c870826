"""The sequences that wait for a slot, in the order in which they will get one."""

import heapq

from ebbtide.scheduler.sequence import FRONT, Sequence

# The sequence that has waited longest goes to the front once this many that arrived in later steps
# have passed it. Requests that arrive together are served strictly by priority.
PATIENCE = 32


class _Heap:
    """Sequences by a unique integer. A removed one's key is skipped when it reaches the top."""

    def __init__(self) -> None:
        self.members: dict[int, Sequence] = {}
        self._keys: list[int] = []

    def push(self, key: int, sequence: Sequence) -> None:
        self.members[key] = sequence
        heapq.heappush(self._keys, key)

    def remove(self, key: int) -> None:
        self.members.pop(key, None)
        if len(self._keys) > 2 * len(self.members) + 64:
            self._keys = sorted(self.members)

    def first(self) -> Sequence | None:
        while self._keys:
            if (sequence := self.members.get(self._keys[0])) is not None:
                return sequence
            heapq.heappop(self._keys)
        return None


class WaitingQueue:
    def __init__(self, by_priority: bool) -> None:
        self._by_rank = _Heap()
        self._by_age = _Heap() if by_priority else None
        self._times_passed = 0
        self.num_prompt_tokens = 0  # of all its sequences

    def __len__(self) -> int:
        return len(self._by_rank.members)

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence.rank in self._by_rank.members

    def push(self, sequence: Sequence) -> None:
        if sequence not in self:
            self.num_prompt_tokens += sequence.request.prompt_len
        self._by_rank.push(sequence.rank, sequence)
        if self._by_age is not None and not sequence.is_surplus:
            self._by_age.push(sequence.age, sequence)

    def clear(self) -> None:
        self.num_prompt_tokens = 0
        self._by_rank = _Heap()
        self._by_age = None if self._by_age is None else _Heap()

    def first(self) -> Sequence | None:
        return self._by_rank.first()

    def foremost(self, count: int) -> list[Sequence]:
        members = self._by_rank.members
        return [members[rank] for rank in heapq.nsmallest(count, members)]

    def remove(self, sequence: Sequence) -> None:
        """Does nothing if the sequence is not here."""
        if sequence in self:
            self.num_prompt_tokens -= sequence.request.prompt_len
        self._by_rank.remove(sequence.rank)
        if self._by_age is not None:
            self._by_age.remove(sequence.age)

    def serve(self, sequence: Sequence) -> None:
        """Removes a sequence that has got its slot, and sees that nothing starves for it."""
        oldest = None if self._by_age is None else self._by_age.first()
        self.remove(sequence)
        if oldest is sequence:
            self._times_passed = 0
        elif oldest is not None and sequence.request.arrival_step > oldest.request.arrival_step:
            self._times_passed += 1
            if self._times_passed >= PATIENCE:
                self.remove(oldest)
                oldest.set_rank(FRONT, oldest.is_surplus)
                self.push(oldest)
