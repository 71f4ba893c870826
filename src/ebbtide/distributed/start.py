"""Starts the other ranks, and connects them all."""

import contextlib
import importlib.util
import logging
import shutil
import tempfile
from collections.abc import Sequence

import msgspec

from ebbtide.backends.device import Device
from ebbtide.backends.interface import Hardware
from ebbtide.config.engine import EngineSettings
from ebbtide.distributed.backend import ParallelBackend
from ebbtide.distributed.group import RankGroup
from ebbtide.distributed.member import Member, import_collectives
from ebbtide.distributed.messages import LOOPBACK, Meeting, RankCall, Seat
from ebbtide.distributed.processes import LocalProcesses, RankProcesses
from ebbtide.types.errors import SettingsError

logger = logging.getLogger(__name__)


def plan_ranks(settings: EngineSettings, device: Device) -> ParallelBackend:
    """Starts nothing. Sizes models for ranks that are all on a machine like this one."""
    seats = [Seat(LOOPBACK, settings.device.device)] * settings.parallel.tensor_parallel_size
    return ParallelBackend(Member(0, seats, settings.cpu, device, serving=True))


def start_ranks(settings: EngineSettings, device: Device, *, owns_process: bool) -> ParallelBackend:
    if importlib.util.find_spec("torch") is None:
        raise SettingsError(
            "tensor parallelism needs torch, which is not installed. "
            "Install the cluster extra: pip install 'ebbtide[cluster]'"
        )
    processes = _launch(settings, device)
    seats, cpu = list(processes.seats), settings.cpu
    with contextlib.ExitStack() as undo:
        group = RankGroup(processes)
        undo.callback(group.close)
        device = Device.find(seats[0].device)  # Ray may have given it another of this machine's
        member = Member(0, seats, cpu, device, serving=owns_process, owns_process=owns_process)
        undo.callback(member.backend.close)
        own = member.backend.hardware
        answers = group.ask(RankCall("start", (seats, cpu, owns_process)), import_collectives)
        others = [msgspec.convert(answer, type(own)) for answer in answers]
        _check_alike(own, others)
        _connect(member, group)
        undo.pop_all()
    machines = sorted({seat.address for seat in seats})
    where = "this machine" if len(machines) == 1 else ", ".join(machines)
    logger.info("%d tensor-parallel ranks run on %s", len(seats), where)
    return ParallelBackend(member, group, others)


def _launch(settings: EngineSettings, device: Device) -> RankProcesses:
    size = settings.parallel.tensor_parallel_size
    if settings.parallel.has_ranks_on_ray:
        from ebbtide.distributed.ray_ranks import RayProcesses

        return RayProcesses(size, max((settings.cpu.num_threads or 0) // size, 1), device.resource)
    return LocalProcesses(device.names_for_ranks(size))


def _check_alike(own: Hardware, others: Sequence[Hardware]) -> None:
    for rank, other in enumerate(others, start=1):
        if other.arithmetic != own.arithmetic:
            raise SettingsError(
                f"tensor-parallel rank {rank} has the {other.arithmetic} kernels and rank 0 has "
                f"the {own.arithmetic} kernels, which round differently. Set EBBTIDE_ISA to one "
                "that every machine has."
            )


def _connect(member: Member, group: RankGroup) -> None:
    from ebbtide.distributed.collectives import serve_store

    if len({seat.address for seat in member.seats}) == 1:
        meeting = Meeting(folder=tempfile.mkdtemp(prefix="ebbtide-ranks-"))
        group.on_end.callback(shutil.rmtree, meeting.folder, ignore_errors=True)
    else:
        stores = [serve_store(member.seats[0].address)]
        meeting = Meeting(port=stores[0].port)
        group.on_end.callback(stores.clear)  # it listens for as long as it is held
    group.ask(RankCall("connect", (meeting,)), lambda: member.connect(meeting), in_step=True)
    assert member.tp_group is not None
    group.on_end.callback(member.tp_group.abort)
