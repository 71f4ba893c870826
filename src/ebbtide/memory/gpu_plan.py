"""The plan on a GPU: the limit is the GPU's, and the host has a second budget of its own."""

import logging
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from ebbtide.config.memory import BudgetSettings
from ebbtide.memory.fitting import limit_in_bytes
from ebbtide.memory.lease import LEAST_REQUEST_BYTES, Lease
from ebbtide.memory.plan import MemoryPlan, RankCount, Row, format_rows
from ebbtide.platform.system import HostMemory
from ebbtide.types.errors import SettingsError
from ebbtide.types.sizes import GIB, format_bytes, size_flag

logger = logging.getLogger(__name__)

# An allowance for Python, torch, Triton's compiler and CUDA's libraries.
_HOST_RUNTIME_BYTES = 3 * GIB
_ONE_RANK = RankCount()


@dataclass(frozen=True)
class GpuMemory:
    """A GPU as it was when this process opened it."""

    name: str
    total: int
    available: int  # all that other processes left
    runtime: int  # what this process takes of it with no model: its context and libraries


@dataclass(frozen=True, kw_only=True)
class GpuPlan(MemoryPlan):
    gpu: GpuMemory
    host_limit: int
    host_limit_was_set: bool
    host_runtime: int = _HOST_RUNTIME_BYTES

    @classmethod
    def empty(
        cls,
        settings: BudgetSettings,
        gpu: GpuMemory,
        host: HostMemory,
        *,
        serving: bool,
        ranks: RankCount = _ONE_RANK,
    ) -> Self:
        asked = limit_in_bytes(settings.limit, HostMemory(gpu.total, gpu.available))
        if asked > gpu.available:
            logger.warning(
                "The memory limit is lowered from %s to the %s that %s has free, of %s",
                *(format_bytes(asked), format_bytes(gpu.available), gpu.name),
                format_bytes(gpu.total),
            )
        return cls(
            limit=min(asked, gpu.available),
            serving=serving,
            elastic=settings.elastic_kv,
            num_threads=1,
            ranks=ranks,
            gpu=gpu,
            host_runtime=ranks.on_machine * _HOST_RUNTIME_BYTES,
            host_limit=min(limit_in_bytes(settings.host_memory_limit, host), host.total),
            host_limit_was_set=settings.host_memory_limit is not None,
        )

    @cached_property
    def shared(self) -> dict[str, int]:
        return {"runtime": self.gpu.runtime}

    @cached_property
    def on_host(self) -> dict[str, int]:
        """By use, at their worst but for the requests, which may borrow what is left."""
        uses: Counter[str] = Counter()
        for model in self.models:
            uses.update(model.on_host)
        return {**uses, **self.of_processes, "runtime": self.host_runtime}

    def fitted_to_host(self) -> Self:
        """Raises SettingsError if the host's limit was set, and is too low."""
        needed = sum(self.on_host.values())
        if needed <= self.host_limit:
            return self
        if self.host_limit_was_set:
            swap = ", or lower --swap-space" if self.on_host.get("swap") else ""
            raise SettingsError(
                f"--host-memory-limit is {format_bytes(self.host_limit)}, and running on a GPU "
                f"needs {size_flag(needed)} of the host's memory. Raise it{swap}."
            )
        logger.warning(
            "The host has %s available, and running on a GPU may need %s. Free some memory.",
            *map(format_bytes, (self.host_limit, needed)),
        )
        return replace(self, host_limit=needed)

    def charges(self, lease: Lease) -> dict[str, int]:
        return dict(self.shared)

    def lease(self, asked: int) -> Lease:
        """Requests lie in the host's memory, so they take nothing from the KV cache."""
        slack = max(self.host_limit - sum(self.on_host.values()), 0)
        return self._lease_within(asked, usual=slack // 2, slack=slack)

    def table(self) -> list[str]:
        gpu = self.gpu
        each = f"each of {self.ranks.total} GPUs, like " if self.ranks.total > 1 else ""
        return [
            f"Memory plan for a limit of {format_bytes(self.limit)} on {each}{gpu.name} "
            f"({format_bytes(gpu.total)}, of which others hold "
            f"{format_bytes(gpu.total - gpu.available)}):",
            *format_rows(self._rows()),
            f"Host memory, for a limit of {format_bytes(self.host_limit)}{self._whose_host()}:",
            *format_rows(self._host_rows()),
        ]

    def _shared_rows(self) -> list[Row]:
        return [("CUDA context and libraries", self.gpu.runtime, "")]

    def _host_rows(self) -> list[Row]:
        uses = self.on_host
        rows = [
            ("Sequence tables", uses.get("sequence_tables", 0), ""),
            ("Swap", uses.get("swap", 0), "pinned as it is used"),
            ("Tokenizers", uses["tokenizers"], ""),
            ("Runtime", uses["runtime"], ""),
        ]
        if self.serving:
            note = f"up to {format_bytes(self.lease(0).room)} under load"
            rows.append(("HTTP process", uses["http"], ""))
            rows.append(("Queued prompts and replies", LEAST_REQUEST_BYTES, note))
        return rows
