"""What the operating system allows this process, and what it holds. Linux's calls stay here."""

import ctypes
import functools
import mmap
import os
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ebbtide.platform.kernel_files import (
    format_list,
    parse_list,
    read_fields,
    read_number,
    read_text,
)
from ebbtide.platform.topology import Core, CoreKind, count_nodes, read_cores
from ebbtide.types.errors import SettingsError
from ebbtide.types.sizes import KIB, MIB

NODES_VARIABLE = "CPU_VISIBLE_MEMORY_NODES"
_SPARE_OBJECT_ARENAS = 8  # of 1 MiB; late imports and an everyday load fit in them
_M_TRIM_THRESHOLD = -1  # from <malloc.h>
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8
_MEMORY_FILE_SYSTEMS = ("tmpfs", "ramfs", "devtmpfs")


@dataclass(frozen=True)
class HostMemory:
    total: int  # the machine's, or the tightest container's around this process
    available: int  # what could be taken now without swapping or being killed


class HostLimits:
    """Reads limits along the whole cgroup path, v1 and v2. `root` is where /proc and /sys lie."""

    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root
        self._memory_groups = list(_cgroup_folders(root, "memory"))

    def memory(self) -> HostMemory:
        machine = self._machine_memory()
        total, available = machine.total, machine.available
        for folder in self._memory_groups:
            # Past memory.high a process is not killed, but throttled until it is of no use.
            names = ("memory.max", "memory.high", "memory.limit_in_bytes")
            limits = [limit for name in names if (limit := read_number(folder / name)) is not None]
            if limits and min(limits) < machine.total:
                total = min(total, *limits)
                available = min(available, max(0, min(limits) - _cgroup_usage(folder)))
        return HostMemory(total, available)

    def resident(self) -> int:
        """What this process holds of it."""
        return resident_bytes()

    def cores(self) -> list[Core]:
        """The physical cores that this process may use and that are worth using, by memory node."""
        cores = self.cores_of(allowed_cpus())
        if visible := self.visible_nodes():
            present = format_list({core.node for core in cores})
            cores = [core for node in visible for core in cores if core.node == node]
            if not cores:
                raise SettingsError(
                    f"${NODES_VARIABLE} names no node with a CPU that this process may use. "
                    f"Choose from {present}."
                )
        return [core for core in cores if core.kind != CoreKind.LOW_POWER] or cores

    def cores_of(self, cpus: Collection[int]) -> list[Core]:
        return read_cores(self._root, cpus)

    def count_nodes(self) -> int:
        return count_nodes(self._root)

    def visible_nodes(self) -> list[int]:
        """Empty unless vLLM's variable hides some."""
        text = os.environ.get(NODES_VARIABLE, "").strip()
        try:
            return parse_list(text) if text else []
        except ValueError as error:
            raise SettingsError(f"${NODES_VARIABLE} is {text[:80]!r}; it {error}.") from None

    def cpu_quota(self) -> float | None:
        """The tightest along the path, in cores."""
        quotas = map(_cpu_quota, _cgroup_folders(self._root, "cpu"))
        return min(filter(None, quotas), default=None)

    def num_threads(self) -> int:
        """One for each of `cores`, within the CPU quota."""
        return threads_within(len(self.cores()), self.cpu_quota())

    def _machine_memory(self) -> HostMemory:
        fields = read_fields(self._root / "proc/meminfo")
        if "MemAvailable:" in fields:
            return HostMemory(fields["MemTotal:"] * KIB, fields["MemAvailable:"] * KIB)
        import psutil

        memory = psutil.virtual_memory()
        return HostMemory(memory.total, memory.available)


def default_num_threads() -> int:
    return HostLimits().num_threads()


def threads_within(num_cores: int, quota: float | None) -> int:
    return num_cores if quota is None else max(1, min(num_cores, int(quota + 0.5)))


def allowed_cpus() -> set[int]:
    """For the calling thread."""
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def resident_bytes() -> int:
    """This process's resident memory. Cheap, but it counts shared libraries in full."""
    with suppress(OSError), open("/proc/self/statm", "rb", buffering=0) as statm:
        return int(statm.read(256).split()[1]) * mmap.PAGESIZE
    import psutil

    return psutil.Process().memory_info().rss


def proportional_bytes(pid: int) -> int:
    """The proportional set size of a process and all its descendants; 0 once it has ended."""
    import psutil

    total = 0
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        for process in (parent, *parent.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                if process is not parent and process.cmdline() == parent.cmdline():
                    continue  # between vfork and exec, a child shows its parent's memory again
                memory = process.memory_full_info()
                total += getattr(memory, "pss", memory.rss)
    return total


def lives_in_memory(folder: str) -> bool:
    """Whether files in the folder take the host's memory rather than a disk's space."""
    import psutil

    path = os.path.realpath(folder)
    mounts = [
        mount
        for mount in psutil.disk_partitions(all=True)
        if os.path.commonpath([path, os.path.abspath(mount.mountpoint)]) == mount.mountpoint
    ]
    # Of two mounts on one folder, the later hides the earlier.
    nearest = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return nearest is not None and nearest.fstype in _MEMORY_FILE_SYSTEMS


def trim_heap() -> None:
    """Gives the free pages of every malloc arena back to the system, where the C library can."""
    if trim := _c_function("malloc_trim"):
        trim(0)


def keep_heaps_trimmable() -> None:
    """For a process of Ebbtide's own, once it has loaded, so that `trim_heap` can do its work.

    glibc raises these two thresholds as large blocks are freed, until each thread keeps up to
    64 MiB at the top of its heap, where `trim_heap` does not reach. Setting them stops that.
    """
    from ebbtide._blocks import limit_object_arenas

    limit_object_arenas(_SPARE_OBJECT_ARENAS)
    if set_option := _c_function("mallopt"):
        set_option(_M_MMAP_THRESHOLD, 2 * MIB)
        set_option(_M_TRIM_THRESHOLD, 4 * MIB)
        set_option(_M_ARENA_MAX, 1)  # new threads share the heaps that there are


@functools.cache
def _c_function(name: str) -> Callable[..., int] | None:
    return getattr(ctypes.CDLL(None), name, None)


def _cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """This process's groups for a controller, each followed by those above it."""
    paths = {}  # by version
    for line in read_text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            paths["cgroup2"] = path
        elif controller in controllers.split(","):
            paths["cgroup"] = path
    for line in read_text(root / "proc/self/mountinfo").splitlines():
        mount, _, filesystem = (part.split() for part in line.partition(" - "))
        version = filesystem[0]
        if version not in paths:
            continue
        if version == "cgroup" and controller not in filesystem[-1].split(","):
            continue
        top = root / mount[4].lstrip("/")
        # In a container the mount often begins at the container's own group, or below the path.
        group = Path(paths[version])
        inside = group.is_relative_to(mount[3]) and ".." not in group.parts
        parts = group.relative_to(mount[3]).parts if inside else ()
        for depth in range(len(parts), -1, -1):
            yield top.joinpath(*parts[:depth])


def _cgroup_usage(folder: Path) -> int:
    """What a group holds, less the file cache that the kernel would drop to make room."""
    used = (
        read_number(folder / "memory.current") or read_number(folder / "memory.usage_in_bytes") or 0
    )
    stat = read_fields(folder / "memory.stat")
    prefix = "total_" if "total_inactive_file" in stat else ""  # v1's names for the whole subtree
    # A checkpoint that was read twice is on the active list, and is just as easy to drop.
    cache = stat.get(f"{prefix}inactive_file", 0) + stat.get(f"{prefix}active_file", 0)
    return max(0, used - cache)


def _cpu_quota(folder: Path) -> float | None:
    """In cores, or None without a quota."""
    words = read_text(folder / "cpu.max").split()
    if not words:
        words = [read_text(folder / "cpu.cfs_quota_us"), read_text(folder / "cpu.cfs_period_us")]
    if len(words) == 2 and all(word.isdecimal() for word in words) and int(words[1]):
        return int(words[0]) / int(words[1])
    return None
