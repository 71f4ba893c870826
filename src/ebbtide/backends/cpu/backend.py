"""The CPU backend as the builder sees it: one thread pool, and KV caches in host memory."""

from ebbtide.backends.cpu.block_store import CpuBlockStore
from ebbtide.backends.cpu.isa import choose_kernels
from ebbtide.backends.cpu.packed_cache import origin_of
from ebbtide.backends.cpu.runner import CpuRunner
from ebbtide.backends.cpu.threads import ThreadPool
from ebbtide.backends.interface import Footprint, KvMemory, StepShape, TpGroup
from ebbtide.config.cpu import CpuSettings
from ebbtide.config.engine import EngineSettings
from ebbtide.memory.needs import ModelNeeds
from ebbtide.memory.pages import Ledger, PageLayout, PagePool
from ebbtide.ops import Model
from ebbtide.platform.system import default_num_threads
from ebbtide.types.errors import SettingsError
from ebbtide.types.sizes import GIB


class CpuBackend:
    """A `Backend`."""

    gpu = None
    torch_device = None

    def __init__(self, settings: CpuSettings) -> None:
        self.num_threads = settings.num_threads or default_num_threads()
        self._pool = ThreadPool(self.num_threads)

    @property
    def arithmetic(self) -> str:
        return f"the {choose_kernels().name} kernels"

    @property
    def progress(self) -> int:
        return self._pool.progress

    def set_interrupted(self, value: bool) -> None:
        self._pool.interrupted = value

    def take_refused_bytes(self) -> int:
        return 0

    def adapt(self, settings: EngineSettings) -> EngineSettings:
        if settings.budget.host_memory_limit is not None:
            raise SettingsError("--host-memory-limit is for a GPU. On the CPU, use --memory-limit.")
        if settings.model.dtype in ("half", "float16"):
            settings.notice("dtype", "on the CPU, models run in bfloat16")
        for name in ("enforce_eager", "max_seq_len_to_capture"):
            if getattr(settings.model, name):
                settings.notice(name, "on the CPU there are no CUDA graphs")
        return settings

    def runner(
        self,
        model: Model,
        settings: EngineSettings,
        shape: StepShape,
        tp_group: TpGroup | None = None,
    ) -> CpuRunner:
        part = "" if tp_group is None else f"rank {tp_group.rank} of {tp_group.size}"
        origin = origin_of(settings.model, model.weight_files, part)
        return CpuRunner(model, self._pool, shape, settings.model.quantization, origin, tp_group)

    def footprint(self, runner: CpuRunner, context: int, host_tables: int) -> Footprint:
        layouts = tuple(map(PageLayout.for_blocks, runner.block_bytes))
        return Footprint(runner.weight_bytes, runner.scratch_bytes, host_tables, layouts)

    def open_cache(
        self, runner: CpuRunner, needs: ModelNeeds, settings: EngineSettings, ledger: Ledger
    ) -> KvMemory:
        cache = settings.cache
        pools = [
            PagePool(
                ledger,
                layout,
                max_blocks=needs.max_blocks[group] if needs.max_blocks else None,
                elastic=needs.static_blocks is None,
                ttl=cache.prefix_cache_ttl or None,
            )
            for group, layout in enumerate(needs.layouts)
        ]
        regions = [pool.region for pool in pools]
        runner.attach_cache(regions)
        swaps = settings.scheduler.preemption_mode == "swap"
        store = CpuBlockStore(
            regions,
            runner.block_bytes,
            ledger,
            swap_bytes=int(cache.swap_space * GIB) if swaps else 0,
            swap_dir=cache.swap_dir,
            name=f"{needs.name}/swap",
            num_ranks=needs.layouts[0].num_ranks,
        )
        return KvMemory(pools, store, store.close)

    def close(self) -> None:
        self._pool.close()
