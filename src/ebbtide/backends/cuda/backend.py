"""The CUDA backend as the engine sees it: one GPU, one stream, and KV caches in its memory."""

import logging

import torch

from ebbtide.backends.cuda.adapter_store import CudaAdapterStore
from ebbtide.backends.cuda.block_store import CudaBlockStore
from ebbtide.backends.cuda.device import ESTIMATED_RUNTIME_BYTES, OpenGpu
from ebbtide.backends.cuda.discovery import Gpu
from ebbtide.backends.cuda.encoder.runner import CudaEncoderRunner
from ebbtide.backends.cuda.managed import ManagedRunner
from ebbtide.backends.cuda.memory import num_ranges, open_pools, page_layouts
from ebbtide.backends.cuda.planning import GpuHardware
from ebbtide.backends.cuda.runner import CudaRunner
from ebbtide.backends.interface import Backend, Footprint, KvMemory, StepShape, TpGroup
from ebbtide.config.engine import EngineSettings
from ebbtide.config.memory import limit_in_bytes
from ebbtide.memory.disk_store import open_disk_store
from ebbtide.memory.needs import ModelNeeds
from ebbtide.memory.pages import Ledger
from ebbtide.ops import Model
from ebbtide.ops.encoder import Encoder, EncoderShape
from ebbtide.ops.trace import fits_float16
from ebbtide.platform.system import HostLimits, HostMemory
from ebbtide.types.errors import SettingsError
from ebbtide.types.sizes import MIB

logger = logging.getLogger(__name__)

_USUAL_GRANULARITY = 2 * MIB


class CudaBackend(Backend[ManagedRunner]):
    hardware: GpuHardware

    def __init__(self, gpu: Gpu | int, *, owns_process: bool = False) -> None:
        """Takes a GPU, or the bytes of one that is elsewhere. That one can only size models."""
        self._device: OpenGpu
        self._is_here = not isinstance(gpu, int)
        if isinstance(gpu, int):
            name, runtime = "another machine's GPU", ESTIMATED_RUNTIME_BYTES
            self.hardware = GpuHardware(name=name, total=gpu, available=gpu, runtime=runtime)
            self._granularity = _USUAL_GRANULARITY
            self.torch_device = torch.device("cuda", 0)
        else:
            self._device = OpenGpu(gpu, owns_process=owns_process)
            self.hardware = self._device.hardware
            self._granularity = self._device.context.granularity
            self.torch_device = self._device.allocator.device

    @property
    def progress(self) -> int:
        return self._device.progress

    def set_interrupted(self, value: bool) -> None:
        self._device.interrupted = value

    def shortage(self, host: HostLimits) -> int:
        """Asking the driver what is free is slow, so a shortage shows as pages that it refuses."""
        return self._device.context.take_refused_bytes()

    def runner(
        self,
        model: Model,
        settings: EngineSettings,
        shape: StepShape,
        tp_group: TpGroup | None = None,
    ) -> ManagedRunner:
        is_half = settings.model.asked_dtype == "float16"
        runner = CudaRunner(
            model,
            shape,
            device=self.torch_device,
            dtype=torch.float16 if is_half else torch.bfloat16,
            quantization=settings.model.rounding,
            enable_lora=settings.lora.enable_lora,
            enforce_eager=settings.model.enforce_eager,
            max_seq_len_to_capture=settings.model.max_seq_len_to_capture,
            tp_group=tp_group,
        )
        if is_half and not model.fits_float16:
            raise SettingsError(
                f"--dtype {settings.model.dtype} cannot run {settings.names[0]}: the activations "
                "of its architecture can overflow float16. Leave it out, for bfloat16."
            )
        return ManagedRunner(runner, model.cache_specs, settings)

    def adapter_store(self, runner: ManagedRunner) -> CudaAdapterStore:
        assert runner.inner.adapters is not None
        return CudaAdapterStore(runner.inner.adapters, self._device if self._is_here else None)

    def encoder_runner(
        self, encoder: Encoder, settings: EngineSettings, shape: EncoderShape, part: str = ""
    ) -> CudaEncoderRunner:
        is_half = encoder.dtype == "float16"
        if is_half and not fits_float16(encoder.ops):
            logger.info(
                "%s runs in bfloat16 on a GPU: its activations can overflow float16.",
                f"The {part} encoder of {settings.names[0]}" if part else settings.names[0],
            )
            is_half = False
        device = self._device if self._is_here else None
        dtype = torch.float16 if is_half else torch.bfloat16
        return CudaEncoderRunner(encoder, shape, device, dtype, settings.model.rounding)

    def footprint(self, runner: ManagedRunner, context: int, host_tables: int) -> Footprint:
        inner = runner.inner
        sizes = self._granularity, runner.settings.cache.block_size, self._most_cache_bytes(runner)
        layouts = page_layouts(runner.specs, inner.layer_block_bytes, *sizes)
        # Each group has one piece of a page for padding rows to write to.
        pairs = zip(runner.specs, layouts, strict=True)
        padding = sum(layout.page_bytes // num_ranges(spec) for spec, layout in pairs)
        return Footprint(
            weights=inner.weight_bytes,
            scratch=runner.scratch_bytes,
            tables=inner.table_bytes(context) + padding,
            layouts=layouts,
            on_host={"sequence_tables": host_tables, "swap": runner.settings.swap_bytes},
        )

    def _most_cache_bytes(self, runner: ManagedRunner) -> int:
        """Or 0 for the smallest pages: ranks must agree on them, whatever their GPUs."""
        settings, total = runner.settings, self.hardware.total
        if runner.inner.tp_group is not None or settings.cache.num_gpu_blocks_override:
            return 0
        limit = limit_in_bytes(settings.budget.limit, HostMemory(total, total))
        return min(limit, total, settings.cache.kv_cache_memory_bytes or total)

    def open_cache(
        self, runner: ManagedRunner, needs: ModelNeeds, settings: EngineSettings, ledger: Ledger
    ) -> KvMemory:
        device = self._device
        pools, backings = open_pools(device.context, needs, ledger, self.hardware.total)
        # DLPack names the device. Any other way in would ask the driver about the addresses.
        groups = [torch.from_dlpack(each.dlpack(device.is_stand_in)) for each in backings]
        runner.attach(device, ledger, [list(group.unbind()) for group in groups], needs.context)
        block_bytes = [layout.block_bytes for layout in needs.layouts]
        store = CudaBlockStore(backings, block_bytes, settings.swap_bytes)
        disk = None
        if settings.cache.disk_bytes:
            memories, group = [each.block_memory() for each in backings], runner.inner.tp_group
            ranks = () if group is None else (group.rank, group.size)
            disk = open_disk_store(settings.cache, memories, block_bytes, *ranks)

        def close() -> None:
            store.close()
            if disk is not None:
                disk.close()

        return KvMemory(pools, store, close, disk)

    def close(self) -> None:
        """The context goes with the last page and tensor that use it."""
        if self._is_here:
            self._device.lift_cap()
