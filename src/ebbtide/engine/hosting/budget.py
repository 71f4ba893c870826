"""Keeps a host's plan and its ledger in agreement while models, requests and the limit change."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import replace

from msgspec import structs

from ebbtide.config.memory import BudgetSettings
from ebbtide.engine.hosting.hosted_model import HostedModel
from ebbtide.engine.hosting.kv_sharing import KvSharing
from ebbtide.memory.fitting import Candidate, Sizer, fit_models, limit_in_bytes, raise_default_limit
from ebbtide.memory.pages import Ledger
from ebbtide.memory.plan import MemoryPlan, RankCount
from ebbtide.platform.system import HostLimits, HostMemory, trim_heap
from ebbtide.types.errors import SettingsError
from ebbtide.types.sizes import GIB, MIB, format_bytes, round_up, size_flag

logger = logging.getLogger(__name__)

_OVERRUN_STEP = 2 * MIB


class Budget:
    def __init__(
        self,
        plan: MemoryPlan,
        host: HostLimits,
        models: Collection[HostedModel],
        *,
        limit_was_set: bool,
    ) -> None:
        """`plan` has no model yet. `models` is a live view of the host's."""
        self._host = host
        self._limit_was_set = limit_was_set
        self._models = models
        self._lease_asked = 0
        self._overrun = 0  # what this process was last found to hold beyond its plan
        self.plan = plan
        self.lease = plan.lease(0)
        self.ledger = Ledger(plan.limit)
        self.sharing = KvSharing(self.ledger, models)

    @classmethod
    def of_host(
        cls,
        settings: BudgetSettings,
        host: HostLimits,
        models: Collection[HostedModel],
        *,
        serving: bool,
        num_threads: int,
        ranks: RankCount,
    ) -> "Budget":
        limit = _in_bytes(settings.limit, host.memory())
        plan = MemoryPlan(limit, serving, settings.elastic_kv, num_threads, ranks=ranks)
        return cls(plan, host, models, limit_was_set=settings.limit is not None)

    def plan_with(self, candidates: Sequence[Candidate]) -> MemoryPlan:
        """Changes nothing. Raises SettingsError if they do not fit."""
        plan = self.plan
        if not self._limit_was_set:
            plan = raise_default_limit(plan, candidates, self._host.memory())
        return fit_models(plan, candidates)

    def try_out(self, added: Sequence[tuple[HostedModel, Sizer]]) -> bool:
        """Returns False if models that were just built have proved too large for their plan."""
        return True  # their sizes are computed

    def shortage(self) -> int:
        """The bytes that the machine is short of, whatever the limit."""
        memory = self._host.memory()
        # Half of what the default limit leaves free, so that a full cache is not a shortage.
        low_mark = min(max(memory.total // 25, 32 * MIB), 2 * GIB)
        return low_mark - memory.available

    def adopt(self, plan: MemoryPlan) -> None:
        """Unloads and preempts as it must, so that what is charged is within the limit."""
        lease = structs.replace(plan.lease(self._lease_asked), overrun=self._overrun)
        wanted = plan.charges(lease)
        changes = {use: size - self.ledger.charges.get(use, 0) for use, size in wanted.items()}
        self.sharing.make_room(self.ledger.limit - plan.limit + sum(changes.values()))
        for use, change in changes.items():
            if change < 0:
                self.ledger.refund(use, -change)
        if plan.limit != self.ledger.limit:
            self.ledger.set_limit(plan.limit)
        for use, change in changes.items():
            if change > 0:
                self.ledger.charge(use, change, force=True)
        self.plan = plan
        if lease != self.lease:
            self.lease = lease

    def remove(self, name: str) -> None:
        others = tuple(model for model in self.plan.models if model.name != name)
        self.adopt(replace(self.plan, models=others))

    def set_limit(self, limit: int | float) -> int:
        plan = replace(self.plan, limit=_in_bytes(limit, self._memory()))
        if plan.limit < plan.least_limit:
            raise SettingsError(
                f"a memory limit of {format_bytes(plan.limit)} cannot hold the weights and one "
                f"sequence of the whole context. The least is {size_flag(plan.least_limit)}."
            )
        self.adopt(plan)
        self._limit_was_set = True
        logger.info("The memory limit is now %s", format_bytes(plan.limit))
        return plan.limit

    def ask_lease(self, num_bytes: int) -> None:
        self._lease_asked = num_bytes
        if self.plan.lease(num_bytes).granted < self.lease.granted:
            # The KV cache may fill what is handed back, so the requests' leavings must go first.
            self._trim()
            self._overrun = self._measure_overrun()
        self.adopt(self.plan)

    def charge_overrun(self) -> None:
        """Measures what the plan has no line for: requests, a fragmented heap, blocks' records.

        It goes to the HTTP process with the lease, and that asks for whatever it has not charged.
        """
        if not self.plan.serving:
            return  # the process is the user's, and so is most of its memory
        overrun = self._measure_overrun()
        if overrun > self._overrun:
            self._trim()
            overrun = self._measure_overrun()
        if overrun != self._overrun:
            self._overrun = overrun
            self.adopt(self.plan)

    def shared_memory(self) -> dict[str, int]:
        charges = self.ledger.charges
        swap = sum(size for account, size in charges.items() if account.endswith("/swap"))
        return {use: charges.get(use, 0) for use in self.plan.shared} | {"swap": swap}

    def _trim(self) -> None:
        for model in self._models:
            model.engine.trim()
        trim_heap()

    def _measure_overrun(self) -> int:
        kv_pages = self.ledger.used - sum(self.ledger.charges.values())
        models = sum(model.expected_bytes for model in self._models)
        overrun = self._host.resident() - self.plan.shared["runtime"] - models - kv_pages
        return round_up(max(overrun, 0), _OVERRUN_STEP)

    def _memory(self) -> HostMemory:
        """Of the hardware that the limit is for."""
        return self._host.memory()


def _in_bytes(limit: int | float | None, memory: HostMemory) -> int:
    num_bytes = limit_in_bytes(limit, memory)
    if num_bytes > memory.total:
        logger.warning(
            "The memory limit is lowered from %s to the %s that there is",
            *map(format_bytes, (num_bytes, memory.total)),
        )
    return min(num_bytes, memory.total)
