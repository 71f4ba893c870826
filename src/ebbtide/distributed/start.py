"""Starts the other ranks, and connects them all."""

import contextlib
import importlib.util
import logging
import shutil
import tempfile
from collections.abc import Sequence

import msgspec

from ebbtide.config.cpu import CpuSettings
from ebbtide.config.parallel import ParallelSettings
from ebbtide.distributed import messages
from ebbtide.distributed.backend import ParallelBackend
from ebbtide.distributed.group import RankGroup
from ebbtide.distributed.member import Member, OpenBackend
from ebbtide.distributed.messages import LOOPBACK, Hardware, Meeting, Seat
from ebbtide.distributed.processes import LocalProcesses, RankProcesses
from ebbtide.types.errors import SettingsError

logger = logging.getLogger(__name__)


def plan_ranks(
    size: int, cpu: CpuSettings, device: str, open_backend: OpenBackend
) -> ParallelBackend:
    """Starts nothing. Sizes models for ranks that are all on a machine like this one."""
    return ParallelBackend(
        Member(0, [Seat(LOOPBACK, device)] * size, cpu.num_threads, open_backend)
    )


def start_ranks(
    settings: ParallelSettings,
    cpu: CpuSettings,
    gpus: range | None,
    open_backend: OpenBackend,
) -> ParallelBackend:
    """`gpus` are the ordinals of this machine's that may be used, or None for the CPU."""
    if importlib.util.find_spec("torch") is None:
        raise SettingsError(
            "tensor parallelism needs torch, which is not installed. "
            "Install the cluster extra: pip install 'ebbtide[cluster]'"
        )
    return join_ranks(_launch(settings, cpu, gpus), cpu, open_backend)


def join_ranks(
    processes: RankProcesses, cpu: CpuSettings, open_backend: OpenBackend
) -> ParallelBackend:
    """Owns the processes from here on."""
    seats = list(processes.seats)
    with contextlib.ExitStack() as undo:
        group = RankGroup(processes)
        undo.callback(group.close)
        member = Member(0, seats, cpu.num_threads, open_backend)
        undo.callback(member.backend.close)
        answers = group.ask(messages.Start(seats, cpu.num_threads), member.get_ready)
        others = msgspec.convert(answers, list[Hardware])
        _check_alike(member.backend.arithmetic, others)
        _connect(member, group)
        undo.pop_all()
    machines = sorted({seat.address for seat in seats})
    where = "this machine" if len(machines) == 1 else ", ".join(machines)
    logger.info("%d tensor-parallel ranks run on %s", len(seats), where)
    return ParallelBackend(member, group, [each.gpu for each in others if each.gpu])


def _launch(settings: ParallelSettings, cpu: CpuSettings, gpus: range | None) -> RankProcesses:
    size = settings.tensor_parallel_size
    if settings.distributed_executor_backend == "ray":
        from ebbtide.cluster.ranks import RayProcesses

        return RayProcesses(size, max((cpu.num_threads or 0) // size, 1), gpus is not None)
    if gpus is None:
        return LocalProcesses(["cpu"] * size)
    if len(gpus) < size:
        raise SettingsError(
            f"a tensor-parallel size of {size} needs as many GPUs, and from cuda:{gpus.start} on "
            f"this machine has {len(gpus)}. Lower it, or reach other machines with "
            "--distributed-executor-backend ray."
        )
    return LocalProcesses([f"cuda:{ordinal}" for ordinal in gpus[:size]])


def _check_alike(arithmetic: str, others: Sequence[Hardware]) -> None:
    for rank, other in enumerate(others, start=1):
        if other.arithmetic != arithmetic:
            raise SettingsError(
                f"tensor-parallel rank {rank} has {other.arithmetic} and rank 0 has {arithmetic}, "
                "which round differently. Set EBBTIDE_ISA to one that every machine has."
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

    def connect() -> None:
        with group.in_step():
            member.connect(meeting)

    group.ask(messages.Connect(meeting), connect)
    assert member.tp_group is not None
    group.on_end.callback(member.tp_group.abort)
