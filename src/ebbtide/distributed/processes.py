"""The processes of the ranks from 1 on, and how they start on this machine."""

import os
import socket
from collections.abc import Mapping, Sequence
from typing import Protocol

from ebbtide.distributed.messages import LOOPBACK, Seat
from ebbtide.platform.children import Child, cause_of_death, spawn


class RankProcesses(Protocol):
    """Each ends by itself when its socket closes."""

    @property
    def seats(self) -> Sequence[Seat]:
        """Of all the ranks, this process's first."""

    @property
    def sockets(self) -> Mapping[int, socket.socket]:
        """By rank."""

    def cause_of_death(self, rank: int) -> str: ...

    def kill(self) -> None:
        """For those that are frozen. Does not wait, and any thread may call it."""

    def close(self) -> None: ...


def spawn_rank(rank: int, sock: socket.socket, variables: Mapping[str, str] | None = None) -> Child:
    """`sock` leads to rank 0."""
    arguments = (rank, sock.fileno(), os.getpid())
    return spawn("ebbtide.distributed.rank", arguments, files=[sock.fileno()], variables=variables)


class LocalProcesses:
    """A `RankProcesses`."""

    def __init__(self, devices: Sequence[str]) -> None:
        self.seats = [Seat(LOOPBACK, device) for device in devices]
        self.sockets: dict[int, socket.socket] = {}
        self._children: dict[int, Child] = {}
        try:
            for rank in range(1, len(devices)):
                self.sockets[rank], theirs = socket.socketpair()
                with theirs:
                    self._children[rank] = spawn_rank(rank, theirs)
        except BaseException:
            self.close()
            raise

    def cause_of_death(self, rank: int) -> str:
        return cause_of_death(self._children[rank])

    def kill(self) -> None:
        for child in self._children.values():
            child.kill()  # it holds nothing that outlives it

    def close(self) -> None:
        self.kill()
        for child in self._children.values():
            child.wait()
        for sock in self.sockets.values():
            sock.close()
