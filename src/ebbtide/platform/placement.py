"""Which cores and which memory nodes a thread uses. Threads that it starts inherit both."""

import ctypes
import os
import platform
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Self

from ebbtide.platform.system import HostLimits
from ebbtide.platform.topology import Core

# The C library has no wrappers for set_mempolicy and get_mempolicy.
_POLICY_CALLS = {"x86_64": (238, 239), "aarch64": (237, 236)}.get(platform.machine())
_DEFAULT_POLICY = 0
_PREFERRED = 1  # unlike a strict binding, it takes another node's memory rather than fail
_INTERLEAVE = 3
_MAX_NODES = 1024
_NodeMask = ctypes.c_uint64 * (_MAX_NODES // 64)
_libc = ctypes.CDLL(None)


@dataclass(frozen=True)
class Placement:
    """The default binds nothing."""

    cpus: frozenset[int] = frozenset()
    nodes: frozenset[int] = frozenset()  # new pages go to these in turn

    @classmethod
    def on(cls, cores: Sequence[Core], host: HostLimits) -> Self:
        """Its memory is on the cores' node, if they have just one and the machine has more."""
        nodes = frozenset(core.node for core in cores)
        cpus = frozenset(cpu for core in cores for cpu in core.cpus)
        return cls(cpus, nodes if len(nodes) == 1 < host.count_nodes() else frozenset())

    @contextmanager
    def bound(self) -> Iterator[None]:
        """For the calling thread, which may be a user's, and so gets its own settings back."""
        with _running_on(self.cpus), _allocating_on(self.nodes):
            yield


def part_of(cores: Sequence[Core], index: int, count: int) -> Sequence[Core]:
    """One of `count` equal parts, with neighbours kept together."""
    first = index * len(cores) // count
    return cores[first : max((index + 1) * len(cores) // count, first + 1)]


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


@contextmanager
def _running_on(cpus: frozenset[int]) -> Iterator[None]:
    if not cpus:
        yield
        return
    before = os.sched_getaffinity(0)
    _set_affinity(cpus)
    try:
        yield
    finally:
        _set_affinity(before)


def _set_affinity(cpus: frozenset[int] | set[int]) -> None:
    with suppress(OSError):  # a container's cores can be taken from it while it runs
        os.sched_setaffinity(0, cpus)


@contextmanager
def _allocating_on(nodes: frozenset[int]) -> Iterator[None]:
    """Where a container forbids the calls, a page still goes to the node that first touches it."""
    if not nodes or _POLICY_CALLS is None:
        yield
        return
    set_policy, get_policy = map(ctypes.c_long, _POLICY_CALLS)
    mode, before, wanted = ctypes.c_int(), _NodeMask(), _NodeMask()
    size, nothing = ctypes.c_ulong(_MAX_NODES), ctypes.c_ulong(0)
    for node in nodes:
        wanted[node // 64] |= 1 << node % 64
    _libc.syscall(get_policy, ctypes.byref(mode), before, size, nothing, nothing)
    if mode.value == _DEFAULT_POLICY:  # any other is from numactl, or from an outer `bound`
        _libc.syscall(set_policy, _PREFERRED if len(nodes) == 1 else _INTERLEAVE, wanted, size)
    try:
        yield
    finally:
        _libc.syscall(set_policy, mode, before, size)
