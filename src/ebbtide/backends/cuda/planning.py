"""What suits a GPU: its defaults, and a plan in which the host has a second budget of its own."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self

from ebbtide.backends.interface import Hardware
from ebbtide.config.choices import Choice, derived
from ebbtide.config.engine import EngineSettings
from ebbtide.config.memory import BudgetSettings, limit_in_bytes
from ebbtide.config.presets import Machine
from ebbtide.memory.lease import LEAST_REQUEST_BYTES, Lease
from ebbtide.memory.needs import ModelNeeds
from ebbtide.memory.plan import SHARE_FOR_STEPS, MemoryPlan, RankCount, Row, format_rows
from ebbtide.platform.system import HostMemory
from ebbtide.types.errors import SettingsError
from ebbtide.types.quantized import GroupFormat
from ebbtide.types.sizes import GIB, MIB, format_bytes, round_up, size_flag

logger = logging.getLogger(__name__)

# An allowance for Python, torch, Triton's compiler and CUDA's libraries.
_HOST_RUNTIME_BYTES = 3 * GIB
_NCCL_BYTES = 768 * MIB  # an allowance for its kernels and buffers on each GPU
_LEAST_IMAGE_BYTES = 256 * MIB  # on the host, for each tower's pixels and encodings
_OVERRUN_STEP = 64 * MIB
_INT4_BITS = 5  # with the scales, and some matrices in 5 bits
_STACKED_MEMORY_BYTES = 38 * GIB  # GPUs have it from this size on
# Sequences and tokens in a step, by default. The large GPU's are those of vLLM's server.
_LARGE_GPU_BYTES = 70 * GIB
_LARGE_GPU_STEP = (1024, 8192)
_SMALL_GPU_STEP = (256, 2048)


@dataclass(frozen=True, kw_only=True)
class GpuHardware(Hardware):
    """A GPU as it was when this process opened it."""

    device = "cuda"
    has_trial_run = True
    has_own_memory = True
    smaller_token_budgets = (4096, 2048, 1024)
    rounds_activations = True
    smaller_formats: ClassVar = {"quantization": ("int8", "int4"), "kv_cache_dtype": ("fp8",)}

    arithmetic: str = "CUDA"
    name: str
    total: int
    available: int  # all that other processes left
    runtime: int  # what this process takes of it with no model: its context and libraries

    def machine(self, has_float16: bool = False) -> Machine:
        is_stacked = self.total >= _STACKED_MEMORY_BYTES
        flops, bandwidth = (500e12, 2.5e12) if is_stacked else (120e12, 7e11)
        return Machine(flops, flops, bandwidth, host_seconds=1e-3)

    def grouped_bits(
        self, kept: GroupFormat, partner: GroupFormat | None, rounding: str | None
    ) -> float:
        if kept.bits == 8 and rounding == "int4":
            return _INT4_BITS
        return kept.bits + kept.plain_scale_bits / kept.group_size

    @property
    def ranks_in_ledger(self) -> int:
        return 1

    def with_ranks(self, ranks: RankCount, others: Sequence[Self]) -> Self:
        """The tightest of the GPUs stands for each."""
        gpus = [self, *others]
        return replace(
            min(gpus, key=lambda gpu: gpu.available),
            total=min(gpu.total for gpu in gpus),
            runtime=max(gpu.runtime for gpu in gpus) + _NCCL_BYTES,
            ranks=ranks,
        )

    def defaults(self, settings: EngineSettings) -> dict[str, Choice]:
        if settings.was_set("quantization_cache_dir"):
            settings.notice("quantization_cache_dir", "a GPU rounds the weights at each load")
        for name in ("num_threads", "cpu_binding"):
            if getattr(settings.cpu, name) is not None:
                settings.notice(name, "the models run on a GPU")
        chosen = {}
        if settings.device.device == "auto":
            chosen["device"] = derived("cuda", self.name)
        if settings.model.kv_cache_dtype not in (
            "auto",
            "int8",
            "fp8",
            settings.model.asked_dtype,
        ):
            settings.notice("kv_cache_dtype", "on a GPU the KV cache has the type of --dtype")
        reason = f"for a GPU of {format_bytes(self.total)}"
        is_large = self.total >= _LARGE_GPU_BYTES
        num_seqs, num_tokens = _LARGE_GPU_STEP if is_large else _SMALL_GPU_STEP
        if settings.scheduler.leaves_token_budget_open:
            chosen["max_num_batched_tokens"] = derived(num_tokens, reason)
        if not settings.was_set("max_num_seqs"):
            most = settings.scheduler.max_num_batched_tokens or num_seqs
            chosen["max_num_seqs"] = derived(min(num_seqs, most), reason)
        return chosen

    def memory_plan(self, settings: BudgetSettings, host: HostMemory, serving: bool) -> MemoryPlan:
        asked = limit_in_bytes(settings.limit, HostMemory(self.total, self.available))
        if asked > self.available:
            logger.warning(
                "The memory limit is lowered from %s to the %s that %s has free, of %s",
                *(format_bytes(asked), format_bytes(self.available), self.name),
                format_bytes(self.total),
            )
        return GpuPlan(
            limit=min(asked, self.available),
            may_raise_limit=False,
            serving=serving,
            elastic=settings.elastic_kv,
            num_threads=1,
            ranks=self.ranks,
            gpu=self,
            host_limit=min(limit_in_bytes(settings.host_memory_limit, host), host.total),
            host_limit_was_set=settings.host_memory_limit is not None,
        )


@dataclass(frozen=True, kw_only=True)
class GpuPlan(MemoryPlan):
    """The limit and the ledger count the GPU's memory."""

    other_remedies = (
        " --tensor-parallel-size shares a model among GPUs, and --device cpu runs it in the host's "
        "memory."
    )

    gpu: GpuHardware
    host_limit: int
    host_limit_was_set: bool

    def pool(self, host: HostMemory) -> HostMemory:
        return HostMemory(self.gpu.total, self.gpu.available)

    def after_measuring(self, resident: int, of_models: int) -> Self:
        """The host's budget keeps the overrun from then on, and so it is taken from requests."""
        uses = self.on_host
        planned = uses["runtime"] + uses.get("sequence_tables", 0) + uses.get("swap", 0)
        more = round_up(max(resident - planned, 0), _OVERRUN_STEP)
        return replace(self, overrun=self.overrun + more)

    def step_growth(self, model: ModelNeeds) -> float:
        on_host = SHARE_FOR_STEPS * self._host_slack / model.on_host["sequence_tables"]
        return min(super().step_growth(model), on_host)

    def limit_choices(self, settings: BudgetSettings, replicas: int | None) -> dict[str, Choice]:
        chosen = super().limit_choices(settings, replicas=None)  # each has GPUs of its own
        if settings.host_memory_limit is None:
            reason = f"{format_bytes(self.host_limit)}, most of what the host has available now"
            chosen["host_memory_limit"] = derived(self.host_limit, reason)
        return chosen

    @cached_property
    def shared(self) -> dict[str, int]:
        return {"runtime": self.gpu.runtime}

    @cached_property
    def on_host(self) -> dict[str, int]:
        """By use, at their worst but for the requests, which may borrow what is left."""
        uses: Counter[str] = Counter()
        for model in self.models:
            uses.update(model.on_host)
        uses["images"] = self._num_towers * _LEAST_IMAGE_BYTES
        runtime = self.ranks.on_machine * _HOST_RUNTIME_BYTES + self.overrun
        return {**uses, **self.of_processes, "runtime": runtime}

    @property
    def _host_slack(self) -> int:
        return max(self.host_limit - sum(self.on_host.values()), 0)

    @property
    def host_room_for_images(self) -> int:
        return _LEAST_IMAGE_BYTES + self._slack_for_images // max(self._num_towers, 1)

    @property
    def _slack_for_images(self) -> int:
        """Requests have the rest."""
        return self._host_slack // 2 if self._num_towers else 0

    @property
    def _num_towers(self) -> int:
        return sum(model.images is not None for model in self.models)

    def checked(self) -> Self:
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
        slack = self._host_slack - self._slack_for_images
        return self._lease_within(asked, slack // 2, slack, overrun=0)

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
            ("Disk cache", uses["disk_cache"], "buffers and index of the prefixes on disk"),
            ("Tokenizers", uses["tokenizers"], ""),
            ("Runtime", uses["runtime"], ""),
        ]
        if self._num_towers:
            room = format_bytes(self.host_room_for_images)
            rows.append(
                ("Images", uses["images"], f"up to {room} for a model's pixels and encodings")
            )
        if self.serving:
            note = f"up to {format_bytes(self.lease(0).room)} under load"
            rows.append(("HTTP process", uses["http"], ""))
            rows.append(("Queued prompts and replies", LEAST_REQUEST_BYTES, note))
        return rows
