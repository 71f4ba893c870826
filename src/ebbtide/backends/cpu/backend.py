"""The CPU backend as the engine sees it: one thread pool, and KV caches in host memory."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from ebbtide.backends.cpu.block_store import CpuBlockStore
from ebbtide.backends.cpu.isa import choose_kernels
from ebbtide.backends.cpu.packed_cache import origin_of
from ebbtide.backends.cpu.runner import CpuRunner
from ebbtide.backends.cpu.threads import Threads
from ebbtide.backends.interface import (
    AdapterStore,
    Backend,
    Footprint,
    Hardware,
    KvMemory,
    StepShape,
    TpGroup,
)
from ebbtide.config.choices import Choice, derived
from ebbtide.config.cpu import (
    BINDING_VARIABLE,
    KV_SPACE_VARIABLE,
    CpuSettings,
    kv_space_from_environment,
)
from ebbtide.config.engine import EngineSettings
from ebbtide.config.memory import BudgetSettings, limit_in_bytes
from ebbtide.config.presets import Machine
from ebbtide.config.scheduler import DEFAULT_TOKEN_BUDGET
from ebbtide.memory.disk_store import open_disk_store
from ebbtide.memory.needs import ModelNeeds
from ebbtide.memory.pages import DEFAULT_RESERVE_BYTES, Ledger, PageLayout, PagePool
from ebbtide.memory.plan import MemoryPlan, RankCount
from ebbtide.ops import Model
from ebbtide.ops.encoder import Encoder, EncoderRunner, EncoderShape
from ebbtide.platform.system import HostLimits, HostMemory
from ebbtide.platform.thread_layout import AUTO, Role
from ebbtide.types.cache import CacheSpec, RecurrentStateSpec
from ebbtide.types.errors import SettingsError
from ebbtide.types.quantized import BLOCK_INPUTS, GroupFormat
from ebbtide.types.sizes import GIB, MIB

logger = logging.getLogger(__name__)

# Operations a second on one core, with 16-bit weights and with integer weights.
_CORE_RATES = {
    "portable": (20e9, 20e9),
    "neon": (60e9, 200e9),
    "avx2": (100e9, 190e9),
    "avx2_vnni": (100e9, 400e9),
    "avx512": (170e9, 300e9),
    "avx512_vnni": (170e9, 600e9),
    "avx512_bf16": (350e9, 700e9),
    "amx": (700e9, 1200e9),
}
_CORE_BANDWIDTH = 20e9
_BANDWIDTH_EXPONENT = 0.7  # cores share the memory's channels: 64 of them read 370 GB/s
_INT4_BITS = 5  # with the scales, and some matrices in 5 bits


def int8_for_fp8() -> Choice:
    logger.warning(
        "The KV cache is int8 in place of fp8: 8 bits too, with a scale for each token and head, "
        "which is more exact and needs no calibration."
    )
    return derived("int8", "the CPU's KV cache of 8 bits")


@dataclass(frozen=True, kw_only=True)
class CpuHardware(Hardware):
    """Its `arithmetic` is the kernels' instruction set."""

    smaller_formats: ClassVar = {"quantization": ("int8", "int4"), "kv_cache_dtype": ("int8",)}

    num_threads: int  # of all the ranks on a machine
    count_reason: str = ""  # why so many, unless the user said
    binding_reason: str = ""  # where they run, and why

    def machine(self, has_float16: bool = False) -> Machine:
        kernels = choose_kernels(has_float16).name if has_float16 else self.arithmetic
        flops, integer_ops = (rate * self.num_threads for rate in _CORE_RATES[kernels])
        bandwidth = _CORE_BANDWIDTH * self.num_threads**_BANDWIDTH_EXPONENT
        return Machine(flops, integer_ops, bandwidth, host_seconds=300e-6)

    def grouped_bits(
        self, kept: GroupFormat, partner: GroupFormat | None, rounding: str | None
    ) -> float:
        if partner != kept:  # the matrix is then int8
            return 8
        if kept.bits == 8:
            return _INT4_BITS if rounding == "int4" else 8
        if kept.span_blocks:
            unit_bits = 32 * (1 + kept.has_offsets)
            return kept.bits + 8 / kept.group_size + unit_bits / (kept.span_blocks * BLOCK_INPUTS)
        return kept.bits + kept.plain_scale_bits / kept.group_size

    @property
    def ranks_in_ledger(self) -> int:
        return self.ranks.on_machine

    def with_ranks(self, ranks: RankCount, others: Sequence[Self]) -> Self:
        return replace(self, ranks=ranks, num_threads=ranks.on_machine * self.num_threads)

    def defaults(self, settings: EngineSettings) -> dict[str, Choice]:
        if settings.budget.host_memory_limit is not None:
            raise SettingsError("--host-memory-limit is for a GPU. On the CPU, use --memory-limit.")
        for name in ("enforce_eager", "max_seq_len_to_capture"):
            if getattr(settings.model, name):
                settings.notice(name, "on the CPU there are no CUDA graphs")
        chosen = {}
        if settings.device.device == "auto":
            chosen["device"] = derived("cpu", "no GPU can be used")
        chosen |= self._thread_choices(settings) | self._kv_choices(settings)
        if settings.model.kv_cache_dtype == "fp8":
            chosen["kv_cache_dtype"] = int8_for_fp8()
        if settings.scheduler.leaves_token_budget_open:
            reason = "long enough for prompts to run at full speed on a CPU"
            chosen["max_num_batched_tokens"] = derived(DEFAULT_TOKEN_BUDGET, reason)
        return chosen

    def _thread_choices(self, settings: EngineSettings) -> dict[str, Choice]:
        chosen = {}
        if not settings.was_set("num_threads"):
            reason = self.count_reason or "this replica's part of its machine's cores"
            chosen["num_threads"] = derived(self.num_threads, reason)
        if not settings.was_set("cpu_binding"):
            binding = settings.cpu.binding
            source = "" if binding == AUTO else f"from ${BINDING_VARIABLE}: "
            chosen["cpu_binding"] = derived(binding, source + self.binding_reason)
        return chosen

    def _kv_choices(self, settings: EngineSettings) -> dict[str, Choice]:
        cache, space = settings.cache, kv_space_from_environment()
        if space is None or cache.kv_cache_memory_bytes or cache.num_gpu_blocks_override:
            return {}
        size = space * self.ranks_in_ledger
        return {"kv_cache_memory_bytes": derived(size, f"from ${KV_SPACE_VARIABLE}")}

    def memory_plan(self, settings: BudgetSettings, host: HostMemory, serving: bool) -> MemoryPlan:
        return MemoryPlan(
            limit=limit_in_bytes(settings.limit, host),
            may_raise_limit=settings.limit is None,
            serving=serving,
            elastic=settings.elastic_kv,
            num_threads=self.num_threads,
            ranks=self.ranks,
        )


class CpuBackend(Backend[CpuRunner]):
    def __init__(self, settings: CpuSettings, role: Role | None = None) -> None:
        arithmetic = choose_kernels().name
        self._threads = Threads(settings, role)
        self._pool, layout = self._threads.pool, self._threads.layout
        self.placement = layout.placement
        self.hardware = CpuHardware(
            arithmetic=arithmetic,
            num_threads=layout.num_threads,
            count_reason=layout.count_reason,
            binding_reason=layout.binding_reason,
        )

    @property
    def progress(self) -> int:
        return self._pool.progress

    def set_interrupted(self, value: bool) -> None:
        self._pool.interrupted = value

    def shortage(self, host: HostLimits) -> int:
        memory = host.memory()
        # Half of what the default limit leaves free, so that a full cache is not a shortage.
        low_mark = min(max(memory.total // 25, 32 * MIB), 2 * GIB)
        return low_mark - memory.available

    def runner(
        self,
        model: Model,
        settings: EngineSettings,
        shape: StepShape,
        tp_group: TpGroup | None = None,
    ) -> CpuRunner:
        part = "" if tp_group is None else f"rank {tp_group.rank} of {tp_group.size}"
        origin = origin_of(settings.model, model.weight_files, part)
        rounding, node_pages = settings.model.rounding, self._threads.node_pages
        return CpuRunner(model, self._pool, shape, rounding, origin, tp_group, node_pages)

    def encoder_runner(
        self, encoder: Encoder, settings: EngineSettings, shape: EncoderShape, part: str = ""
    ) -> EncoderRunner:
        from ebbtide.backends.cpu.encoder.runner import CpuEncoderRunner  # most launches need none

        origin = origin_of(settings.model, encoder.weight_files, part)
        rounding, node_pages = settings.model.rounding, self._threads.node_pages
        return CpuEncoderRunner(encoder, self._pool, shape, rounding, origin, node_pages)

    def adapter_store(self, runner: CpuRunner) -> AdapterStore:
        return runner.adapter_store()

    def footprint(self, runner: CpuRunner, context: int, host_tables: int) -> Footprint:
        layouts = tuple(map(PageLayout.for_blocks, runner.block_bytes))
        return Footprint(runner.weight_bytes, runner.scratch_bytes, host_tables, layouts)

    def open_cache(
        self, runner: CpuRunner, needs: ModelNeeds, settings: EngineSettings, ledger: Ledger
    ) -> KvMemory:
        cache = settings.cache
        with self.placement.bound():  # a static cache is touched here
            pools = [
                PagePool(
                    ledger,
                    layout,
                    max_blocks=needs.max_blocks[group] if needs.max_blocks else None,
                    elastic=needs.static_blocks is None,
                    ttl=cache.prefix_cache_ttl or None,
                    reserve_bytes=_reserve_bytes(needs.specs[group], layout),
                )
                for group, layout in enumerate(needs.layouts)
            ]
        regions = [pool.region for pool in pools]
        runner.attach_cache(regions)
        store = CpuBlockStore(
            regions,
            runner.block_bytes,
            ledger,
            swap_bytes=settings.swap_bytes,
            swap_dir=cache.swap_dir,
            name=f"{needs.name}/swap",
            num_ranks=needs.layouts[0].num_ranks,
        )
        ranks = () if runner.tp_group is None else (runner.tp_group.rank, runner.tp_group.size)
        disk = open_disk_store(cache, regions, runner.block_bytes, *ranks)

        def close() -> None:
            store.close()
            if disk is not None:
                disk.close()

        return KvMemory(pools, store, close, disk)

    def close(self) -> None:
        self._pool.close()


def _reserve_bytes(spec: CacheSpec, layout: PageLayout) -> int:
    """A page of states can be too large to keep while idle, and all the threads fault it in."""
    is_large = isinstance(spec, RecurrentStateSpec) and layout.page_bytes > DEFAULT_RESERVE_BYTES
    return 0 if is_large else DEFAULT_RESERVE_BYTES
