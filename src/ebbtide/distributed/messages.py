"""What rank 0 says to the other ranks, and what they answer. Each gets every command, in order."""

from typing import Any, TypeAlias

import msgspec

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


class RankUsage(msgspec.Struct):
    machine: HostMemory
    resident: int


class RankCall(msgspec.Struct, tag=True, array_like=True):
    """Calls a method of the `Worker`, or of one of its runners."""

    method: str
    args: tuple[Any, ...] = ()
    runner: int | None = None
    is_question: bool = False  # it gets a `Reply`
    may_fail: bool = False  # otherwise others may be waiting, and a failure ends all the ranks


class Step(msgspec.Struct, tag=True, array_like=True):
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
    adapters: Int32Array | None
    images: list[tuple[int, int, int]]  # the first row of each, and the shape of its encoded rows
    rope_positions: Int32Array | None  # flat


Command: TypeAlias = RankCall | Step


class Reply(msgspec.Struct, array_like=True):
    value: Any = None
    failure: Failure | None = None
    is_last: bool = False  # the rank is about to exit, and this may answer no question
