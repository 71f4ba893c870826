"""Has every rank load its part of a LoRA adapter."""

from collections.abc import Callable

from ebbtide.backends.interface import AdapterSize, AdapterStore
from ebbtide.distributed.group import RankGroup
from ebbtide.distributed.member import Member
from ebbtide.distributed.messages import RankCall
from ebbtide.lora.deltas import Fitted
from ebbtide.request import AdapterRef


class ParallelAdapterStore:
    """Rank 0's `AdapterStore`. Its sizes are those of the `num_ranks` that share a ledger."""

    def __init__(
        self,
        runner: int,
        own: AdapterStore,
        member: Member,
        group: Callable[[], RankGroup],
        num_ranks: int,
    ) -> None:
        self._runner = runner
        self._own = own
        self._member = member
        self._group = group
        self._num_ranks = num_ranks
        self.scratch_bytes = num_ranks * own.scratch_bytes

    def size_at_rank(self, rank: int) -> AdapterSize:
        return self._of_all(self._own.size_at_rank(rank))

    def size_of(self, fitted: Fitted) -> AdapterSize:
        return self._of_all(self._own.size_of(self._member.shard_of(fitted)))

    def load(self, number: int, ref: AdapterRef, fitted: Fitted) -> None:
        def load_own() -> None:
            with self._member.placement.bound():
                self._own.load(number, ref, self._member.shard_of(fitted))

        self._group().ask_aside(RankCall("load_adapter", (self._runner, number, ref)), load_own)

    def attach(self, number: int) -> None:
        self._group().tell(RankCall("attach_adapter", (self._runner, number)))
        self._own.attach(number)

    def unload(self, number: int) -> None:
        self._group().tell(RankCall("unload_adapter", (self._runner, number)))
        self._own.unload(number)

    def _of_all(self, own: AdapterSize) -> AdapterSize:
        return AdapterSize(self._num_ranks * own.resident, self._num_ranks * own.loading)
