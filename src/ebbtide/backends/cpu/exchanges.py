"""The points of a recorded step at which the ranks of a split model exchange rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ebbtide.backends.cpu.arena import Arena
from ebbtide.backends.cpu.buffers import Buffer
from ebbtide.backends.interface import Peers
from ebbtide.types.arrays import Float32Array


@dataclass(frozen=True)
class _Exchange:
    buffer: Buffer
    bounds: Sequence[int] | None  # of the columns that are gathered; None for a sum


class Exchanges:
    """Each has a number, by which the program calls `run`."""

    def __init__(self) -> None:
        self._exchanges: list[_Exchange] = []

    def add_sum(self, buffer: Buffer) -> int:
        self._exchanges.append(_Exchange(buffer, None))
        return len(self._exchanges) - 1

    def add_gather(self, buffer: Buffer, bounds: Sequence[int]) -> int:
        self._exchanges.append(_Exchange(buffer, bounds))
        return len(self._exchanges) - 1

    def run(self, peers: Peers, scratch: Arena, number: int, num_rows: int, stopped: bool) -> bool:
        """Returns whether the step goes on, and the same on every rank."""
        exchange = self._exchanges[number]
        if exchange.bounds is not None:
            peers.gather(_rows(scratch, exchange.buffer, num_rows), exchange.bounds)
            return True
        # A stride ends with a line that no op reads. The first row's counts the ranks that have
        # given up, so that all of them leave the step at the same point.
        rows = _rows(scratch, exchange.buffer, max(num_rows, 1))
        rows[0, -1] = stopped
        peers.sum(rows.reshape(-1))
        return not rows[0, -1]


def _rows(scratch: Arena, buffer: Buffer, num_rows: int) -> Float32Array:
    """With their padding."""
    data = scratch.memory[buffer.offset : buffer.offset + num_rows * buffer.stride]
    return data.view(np.float32).reshape(num_rows, -1)
