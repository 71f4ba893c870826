"""What rank 0 says to the other ranks, and what they answer. Each gets every command, in order."""

from typing import Any, TypeAlias

import msgspec

from ebbtide.backends.interface import StepShape
from ebbtide.memory.gpu_plan import GpuMemory
from ebbtide.platform.failure import Failure
from ebbtide.platform.system import HostMemory
from ebbtide.types.arrays import Int32Array

LOOPBACK = "127.0.0.1"


class Seat(msgspec.Struct, frozen=True):
    """Where a rank runs."""

    address: str  # of its machine; LOOPBACK if all the ranks are on one
    device: str  # "cpu" or "cuda:N", as that rank sees it


class Meeting(msgspec.Struct, frozen=True):
    """Where the ranks learn of one another: in a folder, or at a port of rank 0's machine."""

    folder: str = ""
    port: int = 0


class Hardware(msgspec.Struct):
    arithmetic: str
    gpu: GpuMemory | None


class Usage(msgspec.Struct):
    machine: HostMemory
    resident: int


class _Command(msgspec.Struct, tag=True, array_like=True):
    pass


class Question(_Command):
    """A command that gets a `Reply`."""


class Start(Question):
    """Answered with `Hardware`."""

    seats: list[Seat]
    num_threads: int | None


class Connect(Question):
    meeting: Meeting


class Measure(Question):
    """Answered with `Usage`."""


class Open(Question):
    """Makes the runner, unless it has been open before, and gives it a KV cache."""

    runner: int
    settings: dict[str, Any]  # `EngineSettings.to_wire`
    folder: str  # what relative paths in them start from
    identity: str  # of the model, as rank 0 found it
    shape: StepShape
    context: int
    max_blocks: tuple[int, ...]


class Load(Question):
    """Answered with the bytes of the runner's scratch."""

    runner: int
    spare_bytes: int  # of the limit
    digests: list[str | None]  # of the files of weights, where rank 0 has hashed them


class SwapOut(Question):
    """Answered with whether the blocks were saved. `places` are rank 0's names for them."""

    runner: int
    group: int
    blocks: Int32Array
    places: Int32Array


class SwapIn(Question):
    runner: int
    group: int
    places: Int32Array
    blocks: Int32Array


class DropSwapped(_Command):
    runner: int
    group: int
    places: Int32Array


class CopyBlocks(_Command):
    runner: int
    group: int
    sources: Int32Array
    targets: Int32Array


class Pages(_Command):
    runner: int
    group: int
    changes: list[int]  # `PagePool.take_changes`


class Step(_Command):
    """A `StepBatch` without its sampling, and with only the news of its tables."""

    runner: int
    slots: Int32Array
    starts: Int32Array
    counts: Int32Array
    tokens: Int32Array  # of the chunks, end to end
    output_rows: Int32Array
    output_slots: Int32Array
    seated: list[int]  # slots that have a new sequence
    block_slots: Int32Array
    block_columns: Int32Array
    blocks: list[Int32Array]  # for each attention group, the entries at those slots and columns
    states: list[Int32Array]  # the columns of `StateRows`, if the step has those
    is_mtp: bool


class ReleaseScratch(_Command):
    """The rank also forgets its tables."""

    runner: int


class Unload(_Command):
    runner: int


class CloseCache(_Command):
    runner: int


class Forget(_Command):
    runner: int


Command: TypeAlias = (
    Start
    | Connect
    | Measure
    | Open
    | Load
    | SwapOut
    | SwapIn
    | DropSwapped
    | CopyBlocks
    | Pages
    | Step
    | ReleaseScratch
    | Unload
    | CloseCache
    | Forget
)


class Reply(msgspec.Struct, array_like=True):
    value: Any = None
    failure: Failure | None = None
    is_last: bool = False  # the rank is about to exit, and this may answer no question
