"""All the ranks as one backend. Rank 0 decides everything, and the others do as it does."""

import itertools
import os
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

import msgspec

from ebbtide.backends.interface import (
    AdapterStore,
    Backend,
    Footprint,
    Hardware,
    KvMemory,
    StepShape,
    TpGroup,
)
from ebbtide.config.engine import EngineSettings
from ebbtide.distributed.block_store import ParallelBlockStore
from ebbtide.distributed.disk_store import ParallelDiskStore
from ebbtide.distributed.group import RankGroup
from ebbtide.distributed.lora import ParallelAdapterStore
from ebbtide.distributed.member import Member
from ebbtide.distributed.messages import Command, RankCall, RankUsage, Seat
from ebbtide.distributed.runner import ParallelRunner
from ebbtide.memory.needs import ModelNeeds
from ebbtide.memory.pages import Ledger, PagePool
from ebbtide.memory.plan import RankCount
from ebbtide.ops import Model
from ebbtide.platform.system import HostLimits, HostMemory


class ParallelBackend(Backend[ParallelRunner]):
    """Its sizes are those of the ranks that share a ledger, on the machine that has the most.

    Every rank is taken to be as large as rank 0, which none exceeds.
    """

    def __init__(
        self, member: Member, group: RankGroup | None = None, others: Sequence[Hardware] = ()
    ) -> None:
        """Without a `group` it can only size models."""
        self._member = member
        self._group = group
        addresses = [seat.address for seat in member.seats]
        ranks = RankCount(len(addresses), max(map(addresses.count, addresses)))
        self.hardware = self.local.hardware.with_ranks(ranks, others)
        self.placement = member.placement
        self._runner_ids = itertools.count()
        self._pools: dict[int, Sequence[PagePool]] = {}  # by runner
        self._disks: dict[int, ParallelDiskStore] = {}
        self._forgotten: list[int] = []
        self._is_interrupted = False
        if group is not None:
            group.take_news = self._take_news

    @property
    def local(self) -> Backend[Any]:
        return self._member.backend

    @property
    def progress(self) -> int:
        return self.local.progress

    def set_interrupted(self, value: bool) -> None:
        self._is_interrupted = value
        self.local.set_interrupted(value)

    def shortage(self, host: HostLimits) -> int:
        return self.local.shortage(host)

    def runner(
        self,
        model: Model,
        settings: EngineSettings,
        shape: StepShape,
        tp_group: TpGroup | None = None,
    ) -> ParallelRunner:
        number, own = next(self._runner_ids), self._member.runner(model, settings, shape)
        runner = ParallelRunner(number, own, model, shape, self._member, self._was_interrupted)
        weakref.finalize(runner, self._forgotten.append, number)
        return runner

    def adapter_store(self, runner: ParallelRunner) -> AdapterStore:
        own, count = self.local.adapter_store(runner.own), self.hardware.ranks_in_ledger
        return ParallelAdapterStore(runner.number, own, self._member, self._started_group, count)

    def footprint(self, runner: ParallelRunner, context: int, host_tables: int) -> Footprint:
        own = self.local.footprint(runner.own, context, host_tables)
        count, on_machine = self.hardware.ranks_in_ledger, self.hardware.ranks.on_machine
        scratch = {use: count * size for use, size in own.scratch.items()}
        # Trial runs may find different sizes.
        if (
            self.hardware.has_trial_run
            and (more := runner.others_scratch - sum(scratch.values())) > 0
        ):
            scratch["more_on_another_rank"] = more
        return Footprint(
            weights=count * own.weights,
            scratch=scratch,
            tables=count * own.tables,
            layouts=tuple(layout.for_ranks(count) for layout in own.layouts),
            on_host={use: on_machine * size for use, size in own.on_host.items()},
        )

    def open_cache(
        self, runner: ParallelRunner, needs: ModelNeeds, settings: EngineSettings, ledger: Ledger
    ) -> KvMemory:
        group = self._started_group()
        with self.placement.bound():
            own = self.local.open_cache(runner.own, needs, settings, ledger)
        close = partial(self._close_cache, runner.number, own)
        try:
            model = runner.number, settings, os.getcwd(), runner.identity(), runner.shape
            max_blocks = [pool.max_blocks for pool in own.pools]
            group.ask(RankCall("open_cache", (*model, needs.context, max_blocks)))
        except BaseException:
            close()
            raise
        self._pools[runner.number] = own.pools
        runner.attach(group, ledger)
        if own.disk is not None:
            self._disks[runner.number] = ParallelDiskStore(runner.number, own.disk, group)
        store = ParallelBlockStore(runner.number, own.store, group)
        return KvMemory(own.pools, store, close, self._disks.get(runner.number))

    def limits(self, own: HostLimits) -> HostLimits:
        return _LimitsOfRanks(own, self._member.seats, self._started_group())

    def keep_up(self) -> None:
        """The other ranks give back the pages that this one has. Raises if one of them is lost."""
        group = self._started_group()
        group.tell()
        group.check_alive()

    def close(self) -> None:
        if self._group is not None:
            self._group.close()
            self._group.take_news = list
        self._member.close()

    def _was_interrupted(self) -> bool:
        return self._is_interrupted

    def _started_group(self) -> RankGroup:
        if self._group is None:
            raise RuntimeError("the ranks have not been started")
        return self._group

    def _take_news(self) -> list[Command]:
        """A page changes after the disk tier has let go of it, and before a read fills it.

        A loading thread may be here while the engine's goes on, so these are taken in reverse.
        """
        disks = list(self._disks.values())
        reads = [call for disk in disks for call in disk.take_reads()]
        pages = [
            RankCall("follow_pages", (group, changes), runner)
            for runner, pools in list(self._pools.items())
            for group, pool in enumerate(pools)
            if (changes := pool.take_changes())
        ]
        journals = [call for disk in disks for call in disk.take_journal()]
        news: list[Command] = [*journals, *pages, *reads]
        while self._forgotten:
            runner = self._forgotten.pop()
            news.append(RankCall("forget", (runner,)))
            self._pools.pop(runner, None)  # of a model that failed to be built
            self._disks.pop(runner, None)
        return news

    def _close_cache(self, runner: int, own: KvMemory) -> None:
        for pool in own.pools:
            pool.sleep()
        self._started_group().tell(RankCall("close_cache", (runner,)))
        self._pools.pop(runner, None)
        self._disks.pop(runner, None)
        own.close()


class _LimitsOfRanks(HostLimits):
    """Those of the tightest machine, and what the ranks hold on the fullest."""

    def __init__(self, own: HostLimits, seats: Sequence[Seat], group: RankGroup) -> None:
        super().__init__()
        self._own = own
        self._addresses = [seat.address for seat in seats]
        self._group = group

    def memory(self) -> HostMemory:
        machines = [self._own.memory()]
        if len(set(self._addresses)) > 1:
            machines += [usage.machine for usage in self._others_usage()]
        available = min(machine.available for machine in machines)
        return HostMemory(min(machine.total for machine in machines), available)

    def resident(self) -> int:
        others = [usage.resident for usage in self._others_usage()]
        by_machine = dict.fromkeys(self._addresses, 0)
        for address, size in zip(self._addresses, [self._own.resident(), *others], strict=True):
            by_machine[address] += size
        return max(by_machine.values())

    def _others_usage(self) -> list[RankUsage]:
        return msgspec.convert(self._group.ask(RankCall("measure")), list[RankUsage])
