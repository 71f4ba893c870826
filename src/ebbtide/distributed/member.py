"""This process as one of the ranks: its cores or its GPU, and its connections to the others."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TYPE_CHECKING

from ebbtide.backends.device import Device
from ebbtide.backends.interface import StepShape
from ebbtide.config.cpu import CpuSettings
from ebbtide.config.engine import EngineSettings
from ebbtide.distributed.messages import Meeting, Seat
from ebbtide.distributed.sharding import shard_model
from ebbtide.lora.deltas import Fitted
from ebbtide.ops import Model, ModelRunner
from ebbtide.platform.thread_layout import Role
from ebbtide.types.errors import SettingsError
from ebbtide.weights.content import file_digest, settled_stamp

if TYPE_CHECKING:
    from ebbtide.distributed.collectives import TorchTpGroup

_HASHING_THREADS = 8


class Member:
    """Until `connect`, it can only size models, and on the CPU needs no torch."""

    def __init__(
        self,
        rank: int,
        seats: Sequence[Seat],
        cpu: CpuSettings,
        device: Device,
        *,
        serving: bool,
        owns_process: bool = False,
    ) -> None:
        """`cpu.num_threads` is for all the ranks together."""
        self.rank = rank
        self.seats = seats
        self.tp_group: TorchTpGroup | None = None
        here = [index for index, each in enumerate(seats) if each.address == seats[rank].address]
        if cpu.num_threads is not None:
            cpu = replace(cpu, num_threads=max(cpu.num_threads // len(seats), 1))
        role = Role(serving, here.index(rank), len(here))
        self.backend = device.open(cpu, role, owns_process=owns_process)
        self.placement = self.backend.placement

    def connect(self, meeting: Meeting) -> None:
        from ebbtide.distributed.collectives import TorchTpGroup

        with self.placement.bound():
            self.tp_group = TorchTpGroup(self.rank, self.seats, meeting, self.backend.torch_device)

    def runner(self, whole: Model, settings: EngineSettings, shape: StepShape) -> ModelRunner:
        part = shard_model(whole, self.rank, len(self.seats))
        runner: ModelRunner = self.backend.runner(part, settings, shape, self.tp_group)
        return runner

    def shard_of(self, fitted: Fitted) -> Fitted:
        return fitted._replace(outline=shard_model(fitted.outline, self.rank, len(self.seats)))

    def identity(self, whole: Model) -> str:
        return identity_of(whole, on_one_machine=len({seat.address for seat in self.seats}) == 1)

    def close(self) -> None:
        if self.tp_group is not None:
            self.tp_group.close()
        self.backend.close()


def import_collectives() -> None:
    """It is slow. Done first, it leaves the others little time to fail in while a rank connects."""
    try:
        import ebbtide.distributed.collectives  # noqa: F401
    except (ImportError, OSError) as error:
        cause = str(error).partition("\n")[0]
        raise SettingsError(
            f"tensor parallelism needs torch, which cannot be imported ({cause}). Install the "
            "cluster extra: pip install 'ebbtide[cluster]'"
        ) from None


def identity_of(model: Model, on_one_machine: bool = False) -> str:
    """Differs between weights that two ranks might find under one name.

    Ranks on one machine open the very same files, which need no hashing to be recognised.
    """
    files: list[object]
    if on_one_machine:
        files = list(map(settled_stamp, model.weight_files))
    else:
        with ThreadPoolExecutor(_HASHING_THREADS) as threads:
            files = list(threads.map(file_digest, model.weight_files))
    return hashlib.sha256(repr((model.vocab_size, model.cache_specs, files)).encode()).hexdigest()
