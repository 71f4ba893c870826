"""What `--device` comes to on this machine. The only place that names a backend."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from ebbtide.backends.cuda.discovery import (
    Gpu,
    NoGpuError,
    find_gpu,
    notice_cpu,
    require_extra,
    self_check_failure,
)
from ebbtide.backends.interface import Backend
from ebbtide.config.cpu import CpuSettings
from ebbtide.platform.thread_layout import Role
from ebbtide.types.errors import SettingsError
from ebbtide.types.sizes import GIB

_ANY_GPU_BYTES = 80 * GIB


@dataclass(frozen=True)
class Device:
    _gpu: Gpu | int | None  # an int is the bytes of one that is elsewhere, and only planned for

    @classmethod
    def find(cls, name: str) -> Self:
        return cls(find_gpu(name))

    @classmethod
    def to_plan_for(cls, name: str, limit: int | float | None) -> Self:
        """It may be on another machine, if the memory limit gives its size."""
        try:
            return cls.find(name)
        except NoGpuError as lack:
            if isinstance(limit, int):
                return cls(limit)
            raise NoGpuError(
                f"{lack} To plan for a GPU elsewhere, give a size: --memory-limit 72GiB."
            ) from None

    @classmethod
    def cpu(cls) -> Self:
        return cls(None)

    def checked(self, refusal: Callable[[Self], str | None]) -> Self:
        """The CPU, with a notice, in place of a GPU that fails its self-check or has a `refusal`.

        That gets a GPU which is only planned for, so neither makes a CUDA context in this process.
        """
        if not isinstance(self._gpu, Gpu):
            return self
        reason = self_check_failure(self._gpu, lambda: refusal(type(self)(_ANY_GPU_BYTES)))
        if reason is None:
            return self
        notice_cpu(reason)
        return self.cpu()

    @property
    def resource(self) -> str:
        """What a rank reserves of a cluster, under Ray's name."""
        return "CPU" if self._gpu is None else "GPU"

    def open(self, cpu: CpuSettings, role: Role, *, owns_process: bool) -> Backend[Any]:
        """`owns_process` says that no user's code runs beside the models."""
        if self._gpu is None:
            from ebbtide.backends.cpu.backend import CpuBackend

            return CpuBackend(cpu, role)
        require_extra()
        from ebbtide.backends.cuda.backend import CudaBackend

        return CudaBackend(self._gpu, owns_process=owns_process)

    def names_for_ranks(self, size: int) -> list[str]:
        """The device of each, for ranks that are all on this machine."""
        if not isinstance(gpu := self._gpu, Gpu):
            return ["cpu"] * size
        if (count := gpu.driver.count_devices() - gpu.ordinal) < size:
            raise SettingsError(
                f"a tensor-parallel size of {size} needs as many GPUs, and from cuda:{gpu.ordinal} "
                f"on this machine has {count}. Lower it, or reach other machines with "
                "--distributed-executor-backend ray."
            )
        return [f"cuda:{gpu.ordinal + rank}" for rank in range(size)]


def count_gpus() -> int:
    """Those of this machine that can be used."""
    gpu = find_gpu("auto")
    return gpu.driver.count_devices() if gpu else 0
