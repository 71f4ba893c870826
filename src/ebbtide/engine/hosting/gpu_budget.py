"""The budget of a host whose models run on a GPU. The ledger then counts the GPU's memory."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from ebbtide.engine.hosting.budget import Budget
from ebbtide.engine.hosting.hosted_model import HostedModel
from ebbtide.memory.fitting import Candidate, Sizer, fit_models
from ebbtide.memory.gpu_plan import GpuPlan
from ebbtide.memory.plan import MemoryPlan
from ebbtide.platform.system import HostLimits, HostMemory
from ebbtide.types.errors import SettingsError
from ebbtide.types.sizes import MIB, format_bytes, round_up

_HOST_OVERRUN_STEP = 64 * MIB


class GpuBudget(Budget):
    plan: GpuPlan

    def __init__(
        self,
        plan: GpuPlan,
        host: HostLimits,
        models: Collection[HostedModel],
        take_refused_bytes: Callable[[], int],
    ) -> None:
        super().__init__(plan, host, models, limit_was_set=True)
        self._take_refused_bytes = take_refused_bytes

    def plan_with(self, candidates: Sequence[Candidate]) -> MemoryPlan:
        return fit_models(self.plan, candidates).fitted_to_host()

    def try_out(self, added: Sequence[tuple[HostedModel, Sizer]]) -> bool:
        """A runner's first load runs its worst case, and from then on its size is as measured."""
        for model, size in added:
            self.sharing.make_room(model.needs.loaded_bytes)
            model.load()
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
                    f"the GPU lacks the {format_bytes(model.needs.least_kv_bytes)} for the static "
                    f"KV cache of {model.name}; another program may have taken them. Lower "
                    "--gpu-memory-utilization, or drop --no-elastic-kv."
                )
        return True

    def shortage(self) -> int:
        """Asking the driver what is free is slow, so a shortage shows as pages that it refuses."""
        return self._take_refused_bytes()

    def charge_overrun(self) -> None:
        """What the engine's process holds of the host beyond its plan is taken from requests."""
        if not self.plan.serving:
            return
        uses = self.plan.on_host
        planned = uses["runtime"] + uses.get("sequence_tables", 0) + uses.get("swap", 0)
        if (overrun := self._host.resident() - planned) > 0:
            runtime = uses["runtime"] + round_up(overrun, _HOST_OVERRUN_STEP)
            self.adopt(replace(self.plan, host_runtime=runtime))

    def ask_lease(self, num_bytes: int) -> None:
        self._lease_asked = num_bytes
        self.adopt(self.plan)

    def _memory(self) -> HostMemory:
        return HostMemory(self.plan.gpu.total, self.plan.gpu.available)
