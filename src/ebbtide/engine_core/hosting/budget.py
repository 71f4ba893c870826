"""Keeps the plan and the ledger in agreement while models, requests and the limit change."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import replace

from ebbtide.config.memory import limit_in_bytes
from ebbtide.engine_core.hosting.background import run_now
from ebbtide.engine_core.hosting.hosted_model import HostedModel
from ebbtide.engine_core.hosting.kv_sharing import KvSharing
from ebbtide.memory.fitting import Sizer
from ebbtide.memory.pages import Ledger
from ebbtide.memory.plan import MemoryPlan
from ebbtide.platform.system import HostLimits, HostMemory, trim_heap
from ebbtide.types.errors import SettingsError
from ebbtide.types.sizes import MIB, format_bytes, size_flag

_UNTRIMMED_BYTES = 8 * MIB  # a larger overrun is trimmed at every look, and not only as it grows

logger = logging.getLogger(__name__)


class Budget:
    def __init__(self, plan: MemoryPlan, host: HostLimits, models: Collection[HostedModel]) -> None:
        """`plan` has no model yet. `models` is a live view of the core's."""
        self.host = host
        self._models = models
        self._lease_asked = 0
        self.plan = _with_limit(plan, plan.limit, host.memory())
        self.lease = self.plan.lease(0)
        self.ledger = Ledger(self.plan.limit)
        self.sharing = KvSharing(self.ledger, models)

    def try_out(self, added: Sequence[tuple[HostedModel, Sizer]]) -> bool:
        """Measures models that were just built. Returns False if they outgrow the plan."""
        for model, size in added:
            self.sharing.make_room(model.needs.loaded_bytes)
            run_now(model.loading())
            needs = model.needs
            model.resize(replace(size(needs.context), static_blocks=needs.static_blocks))
        plan = replace(self.plan, models=tuple(model.needs for model in self._models))
        if plan.least_limit > plan.limit:
            return False
        self.adopt(plan)
        for model, _ in added:
            if model.needs.static_blocks:
                self.sharing.make_room(model.needs.least_kv_bytes)
            if not model.blocks.wake():
                raise SettingsError(
                    f"the device lacks the {format_bytes(model.needs.least_kv_bytes)} for the "
                    f"static KV cache of {model.name}; another program may have taken them. Lower "
                    "--gpu-memory-utilization, or drop --no-elastic-kv."
                )
        return True

    def adopt(self, plan: MemoryPlan) -> None:
        """Unloads and preempts as it must, so that what is charged is within the limit."""
        lease = plan.lease(self._lease_asked)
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

    def sure_room(self, name: str) -> int:
        [needs] = (model for model in self.plan.models if model.name == name)
        return self.plan.sure_room(needs)

    def host_room_for_images(self) -> int:
        return self.plan.host_room_for_images

    def remove(self, name: str) -> None:
        others = tuple(model for model in self.plan.models if model.name != name)
        self.adopt(replace(self.plan, models=others))

    def set_limit(self, limit: int | float) -> int:
        plan = _with_limit(self.plan, limit, self.host.memory())
        if plan.limit < plan.least_limit:
            raise SettingsError(
                f"a memory limit of {format_bytes(plan.limit)} cannot hold the weights and one "
                f"sequence of the whole context. The least is {size_flag(plan.least_limit)}."
            )
        self.adopt(replace(plan, may_raise_limit=False))
        logger.info("The memory limit is now %s", format_bytes(plan.limit))
        return plan.limit

    def ask_lease(self, num_bytes: int) -> None:
        self._lease_asked = num_bytes
        if self.plan.lease(num_bytes).granted < self.lease.granted:
            # The KV cache may fill what is handed back, so the requests' leavings must go first.
            self._trim()
            self.adopt(self._measured())
        else:
            self.adopt(self.plan)

    def charge_overrun(self) -> None:
        """Measures what the plan has no line for: requests, a fragmented heap, blocks' records.

        It goes to the HTTP process with the lease, and that asks for whatever it has not charged.
        """
        if not self.plan.serving:
            return  # the process is the user's, and so is most of its memory
        plan = self._measured()
        if plan.overrun > min(self.plan.overrun, _UNTRIMMED_BYTES):
            self._trim()
            plan = self._measured()
        if plan.overrun != self.plan.overrun:
            self.adopt(plan)

    def shared_memory(self) -> dict[str, int]:
        charges = self.ledger.charges
        swap = sum(size for account, size in charges.items() if account.endswith("/swap"))
        return {use: charges.get(use, 0) for use in self.plan.shared} | {"swap": swap}

    def _trim(self) -> None:
        for model in self._models:
            model.engine.trim()
        trim_heap()

    def _measured(self) -> MemoryPlan:
        kv_pages = self.ledger.used - sum(self.ledger.charges.values())
        models = sum(model.expected_bytes for model in self._models)
        images = sum(model.images.host_bytes for model in self._models if model.images)
        return self.plan.after_measuring(self.host.resident() - images, models + kv_pages)


def _with_limit(plan: MemoryPlan, limit: int | float, host: HostMemory) -> MemoryPlan:
    pool = plan.pool(host)
    num_bytes = limit_in_bytes(limit, pool)
    if num_bytes > pool.total:
        logger.warning(
            "The memory limit is lowered from %s to the %s that there is",
            *map(format_bytes, (num_bytes, pool.total)),
        )
    return replace(plan, limit=min(num_bytes, pool.total))
