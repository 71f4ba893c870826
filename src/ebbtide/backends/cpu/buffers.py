"""The CPU backend's tensors, and their places in the scratch memory."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar

from ebbtide._kernels import PANEL_WIDTH
from ebbtide.backends.cpu.arena import Arena
from ebbtide.types.sizes import round_up

_CACHE_LINE_BYTES = 64


@dataclass(eq=False)
class Buffer:
    """Rows of floats, or of the activations that products read."""

    width: int
    holds_activations: bool
    element_bytes: int
    first_op: int
    last_op: int
    offset: int = -1  # in the scratch arena
    row_limit: int | None = None  # of one that takes a step's rows in waves

    def num_rows(self, step_rows: int) -> int:
        return min(step_rows, self.row_limit or step_rows)

    @property
    def stride(self) -> int:
        """An odd number of cache lines, so that a tile's rows fall in different cache sets."""
        lines = round_up(self.width, PANEL_WIDTH) * self.element_bytes // _CACHE_LINE_BYTES
        return (lines | 1) * _CACHE_LINE_BYTES


_AnyBuffer = TypeVar("_AnyBuffer", bound=Buffer)


def share_rooms(
    buffers: Iterable[_AnyBuffer], size_of: Callable[[_AnyBuffer], int]
) -> list[list[_AnyBuffer]]:
    """Groups buffers whose lives do not overlap. The first of each group is its largest."""
    rooms: list[list[_AnyBuffer]] = []
    for buffer in buffers:
        free = [room for room in rooms if room[-1].last_op < buffer.first_op]
        fitting = [room for room in free if size_of(room[0]) >= size_of(buffer)]
        if fitting:
            min(fitting, key=lambda room: size_of(room[0])).append(buffer)
        else:
            rooms.append([buffer])
    return rooms


def place_buffers(buffers: Iterable[Buffer], scratch: Arena, max_rows: int) -> int:
    """Returns the bytes taken."""

    def size_of(buffer: Buffer) -> int:
        return buffer.num_rows(max_rows) * buffer.stride

    rooms = share_rooms(buffers, size_of)
    for room in rooms:
        offset = scratch.reserve(size_of(room[0]))
        for buffer in room:
            buffer.offset = offset
    return sum(size_of(room[0]) for room in rooms)
