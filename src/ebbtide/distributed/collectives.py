"""The ranks' exchanges, over torch.distributed: NCCL between GPUs, and otherwise gloo.

The group is an object of its own. torch's default group stays free for the user's program, and for
other engines in the same process.
"""

import contextlib
import os
import socket
import threading
from collections.abc import Iterable, Sequence
from datetime import timedelta
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from ebbtide.distributed.messages import LOOPBACK, Meeting, Seat
from ebbtide.platform.placement import never_preempting
from ebbtide.types.arrays import Float32Array

_CONNECT_TIMEOUT = timedelta(seconds=60)
# Only a rank that is frozen uses this up. One that has ended is noticed at once.
_TIMEOUT = timedelta(minutes=30)
_ABORT_SECONDS = 5.0
# Floats that a rank receives at a time, from all the others together: 4 MiB.
_INBOX_FLOATS = 1 << 20
# Up to this many, each rank sends its values to every other, which takes one round and not two.
_FEW_FLOATS = 16 << 10
_DATA_TAG, _UNUSED_TAG = 0, 1


def serve_store(address: str) -> Any:
    """For ranks on several machines. Left to itself, the store would listen on every address."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    listener = socket.create_server((address, 0), family=family)
    port = listener.getsockname()[1]
    return dist.TCPStore(
        address,
        port,
        is_master=True,
        timeout=_CONNECT_TIMEOUT,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


class TorchTpGroup:
    """A `TpGroup`. Making one waits for all the others."""

    def __init__(self, rank: int, seats: Sequence[Seat], meeting: Meeting, device: Any) -> None:
        self.rank = rank
        self.size = len(seats)
        self._others = [other for other in range(self.size) if other != rank]
        self._aborting: threading.Thread | None = None
        self._inbox = np.empty(_INBOX_FLOATS, np.float32)
        if meeting.folder:
            store = dist.FileStore(os.path.join(meeting.folder, "store"), self.size)
            store.set_timeout(_CONNECT_TIMEOUT)
        else:
            store = dist.TCPStore(seats[0].address, meeting.port, timeout=_CONNECT_TIMEOUT)
        self._is_nccl = device is not None and device.type == "cuda"
        if self._is_nccl:
            self._group = _nccl_group(store, rank, seats, device)
        else:
            self._group = _gloo_group(store, rank, seats)

    def sum(self, values: Float32Array) -> None:
        """Not gloo's all-reduce, whose order of addition follows the number of values."""
        in_one_round = self.size == 2 or len(values) <= _FEW_FLOATS
        piece = _INBOX_FLOATS // self.size * (1 if in_one_round else self.size)
        add_up = self._sum_in_one_round if in_one_round else self._sum_in_two_rounds
        for start in range(0, len(values), piece):
            add_up(values[start : start + piece])

    def gather(self, rows: Float32Array, bounds: Sequence[int]) -> None:
        widths = [stop - start for start, stop in pairwise(bounds)]
        step = max(_INBOX_FLOATS // widths[0], 1)
        for first in range(0, len(rows), step):
            some = rows[first : first + step]
            if self.rank:
                own = np.ascontiguousarray(some[:, : widths[self.rank]])
                self._exchange(sends=[(0, own)])
                continue
            for other in self._others:
                inbox = self._room_for(len(some) * widths[other])
                self._exchange(receipts=[(other, inbox)])
                some[:, bounds[other] : bounds[other + 1]] = inbox.reshape(len(some), -1)

    def sum_tensor(self, tensor: torch.Tensor) -> None:
        self._group.allreduce([tensor]).wait()

    def gather_tensors(self, tensor: torch.Tensor) -> Sequence[torch.Tensor]:
        parts = list(tensor.new_empty((self.size, *tensor.shape)).unbind())
        self._group.allgather([parts], [tensor]).wait()
        return parts

    def broadcast_tensor(self, tensor: torch.Tensor) -> None:
        self._group.broadcast([tensor]).wait()

    def abort(self) -> None:
        """Ends another thread's wait for a rank that will never answer."""
        if self._is_nccl:
            # It stops the kernels at once, but returns only when the graphs that use it are gone.
            self._aborting = threading.Thread(target=self._group.abort, daemon=True)
            self._aborting.start()
            return
        # Gloo has no such call, but it closes all its connections when any wait times out.
        for other in self._others:
            with contextlib.suppress(RuntimeError):
                never_sent = self._group.recv([torch.empty(1)], other, _UNUSED_TAG)
                never_sent.wait(timedelta(milliseconds=1))

    def close(self) -> None:
        """Call `abort` first."""
        if self._aborting is not None:
            self._aborting.join(_ABORT_SECONDS)
        self._group = None

    def _sum_in_one_round(self, values: Float32Array) -> None:
        self._add_others_to(values, sends=[(other, values) for other in self._others])

    def _sum_in_two_rounds(self, values: Float32Array) -> None:
        """Each rank adds up one part, and then hands it round."""
        parts = np.array_split(values, self.size)
        own, theirs = parts[self.rank], [(other, parts[other]) for other in self._others]
        self._add_others_to(own, sends=theirs)
        self._exchange(receipts=theirs, sends=[(other, own) for other in self._others])

    def _add_others_to(self, own: Float32Array, sends: Iterable[tuple[int, Float32Array]]) -> None:
        by_rank = self._room_for(self.size * len(own)).reshape(self.size, -1)
        self._exchange([(other, by_rank[other]) for other in self._others], sends)
        terms = [own if rank == self.rank else by_rank[rank] for rank in range(self.size)]
        total = by_rank[self.rank]  # nothing was received there
        with np.errstate(all="ignore"):  # rows come with their padding, which may hold anything
            so_far = terms[0]
            for term in terms[1:-1]:
                so_far = np.add(so_far, term, out=total)
            np.add(so_far, terms[-1], out=own)

    def _room_for(self, count: int) -> Float32Array:
        return self._inbox[:count] if count <= _INBOX_FLOATS else np.empty(count, np.float32)

    def _exchange(
        self,
        receipts: Iterable[tuple[int, Float32Array]] = (),
        sends: Iterable[tuple[int, Float32Array]] = (),
    ) -> None:
        group = self._group
        begun = [group.recv([torch.from_numpy(into)], rank, _DATA_TAG) for rank, into in receipts]
        begun += [group.send([torch.from_numpy(data)], rank, _DATA_TAG) for rank, data in sends]
        for work in begun:
            work.wait(_TIMEOUT)


def _gloo_group(store: Any, rank: int, seats: Sequence[Seat]) -> Any:
    # Gloo's thread spins on a lock that this one holds as it sends. Where they share a core and it
    # may preempt, each exchange takes a tick of the scheduler: 4 ms in place of 0.1.
    with never_preempting():
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname=seats[rank].address)]
        options._threads = 1
        options._timeout = _CONNECT_TIMEOUT
        group = dist.ProcessGroupGloo(store, rank, len(seats), options)
    group._set_default_timeout(_TIMEOUT)
    return group


def _nccl_group(store: Any, rank: int, seats: Sequence[Seat], device: torch.device) -> Any:
    # Without this torch ends the whole process, which may be the user's, when a rank is lost.
    os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "2")
    if seats[rank].address == LOOPBACK:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = _TIMEOUT
    with torch.cuda.device(device):
        group = dist.ProcessGroupNCCL(store, rank, len(seats), options)
        # The first exchange connects the ranks, which a graph's capture would not allow.
        group.allreduce([torch.zeros(1, device=device)]).wait()
        torch.cuda.synchronize(device)
    return group
