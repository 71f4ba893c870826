"""Which cores and which memory node a thread uses. Threads that it starts inherit both."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Self

from ebbtide.platform.system import HostLimits

# The C library has no wrappers for set_mempolicy and get_mempolicy.
_POLICY_CALLS = {"x86_64": (238, 239), "aarch64": (237, 236)}.get(platform.machine())
_PREFERRED = 1  # unlike a strict binding, it takes another node's memory rather than fail
_MAX_NODES = 1024
_NodeMask = ctypes.c_uint64 * (_MAX_NODES // 64)
_libc = ctypes.CDLL(None)


@dataclass(frozen=True)
class Placement:
    """The default binds nothing."""

    num_threads: int = 1
    cpus: frozenset[int] = frozenset()
    node: int | None = None

    @classmethod
    def of_part(cls, index: int, count: int, host: HostLimits) -> Self:
        """One of `count` equal parts of this process's cores, with neighbours kept together."""
        cores = host.cores()
        first = index * len(cores) // count
        own = cores[first : max((index + 1) * len(cores) // count, first + 1)]
        nodes = {core.node for core in own}
        has_choice = len({core.node for core in cores}) > 1
        return cls(
            num_threads=max(host.num_threads() // count, 1),
            cpus=frozenset(cpu for core in own for cpu in core.cpus),
            node=own[0].node if has_choice and len(nodes) == 1 else None,
        )

    @contextmanager
    def bound(self) -> Iterator[None]:
        """For the calling thread, which may be a user's, and so gets its own settings back."""
        if not self.cpus:
            yield
            return
        before = os.sched_getaffinity(0)
        _set_affinity(self.cpus)
        try:
            with _preferring(self.node):
                yield
        finally:
            _set_affinity(before)


@contextmanager
def never_preempting() -> Iterator[None]:
    """Threads started here wait, when they wake, until the thread on their core gives it up."""
    policy, parameters = os.sched_getscheduler(0), os.sched_getparam(0)
    with suppress(OSError):
        if policy == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, parameters)
    try:
        yield
    finally:
        with suppress(OSError):
            os.sched_setscheduler(0, policy, parameters)


def _set_affinity(cpus: frozenset[int] | set[int]) -> None:
    with suppress(OSError):  # a container's cores can be taken from it while it runs
        os.sched_setaffinity(0, cpus)


@contextmanager
def _preferring(node: int | None) -> Iterator[None]:
    """Where a container forbids the calls, a page still goes to the node that first touches it."""
    if node is None or _POLICY_CALLS is None:
        yield
        return
    set_policy, get_policy = map(ctypes.c_long, _POLICY_CALLS)
    mode, before, wanted = ctypes.c_int(), _NodeMask(), _NodeMask()
    size, nothing = ctypes.c_ulong(_MAX_NODES), ctypes.c_ulong(0)
    wanted[node // 64] = 1 << node % 64
    _libc.syscall(get_policy, ctypes.byref(mode), before, size, nothing, nothing)
    _libc.syscall(set_policy, _PREFERRED, wanted, size)
    try:
        yield
    finally:
        _libc.syscall(set_policy, mode, before, size)
