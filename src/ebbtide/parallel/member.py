"""This process as one of the ranks: its cores or its GPU, and its connections to the others."""

import hashlib
import importlib
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from ebbtide.backends.interface import Backend, StepShape
from ebbtide.config.cpu import CpuSettings
from ebbtide.config.engine import EngineSettings
from ebbtide.memory.placement import Placement
from ebbtide.memory.system import HostLimits
from ebbtide.ops import Model, Runner
from ebbtide.parallel.messages import Hardware, Meeting, Seat
from ebbtide.parallel.sharding import ShardedModel
from ebbtide.types.errors import SettingsError

if TYPE_CHECKING:
    from ebbtide.parallel.collectives import TorchPeers

# Takes the threads and a seat's device.
OpenBackend: TypeAlias = Callable[[CpuSettings, str], Backend[Any]]

_NUM_SAMPLES, _SAMPLE_BYTES = 64, 256  # of each file of weights


class Member:
    """Until `connect`, it can only size models, and on the CPU needs no torch."""

    def __init__(
        self, rank: int, seats: Sequence[Seat], num_threads: int | None, open_backend: OpenBackend
    ) -> None:
        """`num_threads` is for all the ranks together."""
        self.rank = rank
        self.seats = seats
        self.peers: TorchPeers | None = None
        self.placement = Placement()
        seat = seats[rank]
        if seat.device == "cpu":
            here = [index for index, each in enumerate(seats) if each.address == seat.address]
            self.placement = Placement.of_part(here.index(rank), len(here), HostLimits())
        if num_threads is not None:
            self.placement = replace(self.placement, num_threads=max(num_threads // len(seats), 1))
        with self.placement.bound():
            self.backend = open_backend(CpuSettings(self.placement.num_threads), seat.device)

    def get_ready(self) -> Hardware:
        """Does what is slow, so that `connect` leaves the others little time to fail in."""
        try:
            importlib.import_module("ebbtide.parallel.collectives")
        except (ImportError, OSError) as error:
            cause = str(error).partition("\n")[0]
            raise SettingsError(
                f"tensor parallelism needs torch, which cannot be imported ({cause}). Install the "
                "cluster extra: pip install 'ebbtide[cluster]'"
            ) from None
        return Hardware(self.backend.arithmetic, self.backend.gpu)

    def connect(self, meeting: Meeting) -> None:
        from ebbtide.parallel.collectives import TorchPeers

        with self.placement.bound():
            self.peers = TorchPeers(self.rank, self.seats, meeting, self.backend.torch_device)

    def runner(self, whole: Model, settings: EngineSettings, shape: StepShape) -> Runner:
        part = ShardedModel(whole, self.rank, len(self.seats))
        runner: Runner = self.backend.runner(part, settings, shape, self.peers)
        return runner

    def close(self) -> None:
        if self.peers is not None:
            self.peers.close()
        self.backend.close()


def identity_of(model: Model) -> str:
    """Differs between most models that two machines might find under one name."""
    files = list(map(_sampled, model.weight_files))
    return hashlib.sha256(repr((model.vocab_size, model.cache_specs, files)).encode()).hexdigest()


def _sampled(path: Path) -> tuple[int, list[bytes]]:
    """A fine-tune, or another commit, has files of the same sizes. Reading all would be slow."""
    size = path.stat().st_size
    with path.open("rb", buffering=0) as file:
        offsets = (size * index // _NUM_SAMPLES for index in range(_NUM_SAMPLES))
        return size, [os.pread(file.fileno(), _SAMPLE_BYTES, offset) for offset in offsets]
