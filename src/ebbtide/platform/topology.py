"""The machine's physical cores as /sys describes them: their hyper-threads, kinds and nodes."""

import enum
import glob
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from ebbtide.platform.kernel_files import read_list, read_number, read_text

# Of the fastest core's capacity or clock. Cores of one kind differ by up to a tenth.
_EFFICIENCY_BELOW = 0.85
# Of its capacity: Arm's in-order cores.
_LOW_POWER_BELOW = 0.4


class CoreKind(enum.IntEnum):
    PERFORMANCE = 0
    EFFICIENCY = 1
    LOW_POWER = 2  # so slow that the others would wait for its task longer than it helps


class Core(NamedTuple):
    node: int  # of the memory that is nearest
    kind: CoreKind
    cpus: tuple[int, ...]  # its hardware threads, of those that were asked about


def read_cores(root: Path, cpus: Collection[int]) -> list[Core]:
    """By node, and the fastest first. A CPU of which /sys says nothing is a core of node 0."""
    devices = root / "sys/devices"
    by_siblings: dict[str | int, list[int]] = {}
    for cpu in sorted(cpus):
        siblings = read_text(_folder(devices, cpu) / "topology/thread_siblings_list")
        by_siblings.setdefault(siblings or cpu, []).append(cpu)
    nodes = _nodes_by_cpu(devices)
    kinds = _kinds(devices, [first for first, *_ in by_siblings.values()])
    return sorted(
        Core(nodes.get(own[0], 0), kinds[own[0]], tuple(own)) for own in by_siblings.values()
    )


def count_nodes(root: Path) -> int:
    """Those of the whole machine that have CPUs."""
    return max(len(set(_nodes_by_cpu(root / "sys/devices").values())), 1)


def _folder(devices: Path, cpu: int) -> Path:
    return devices / f"system/cpu/cpu{cpu}"


def _nodes_by_cpu(devices: Path) -> dict[int, int]:
    """Some firmware lists every CPU under every node, which makes them all one here."""
    folder = devices / "system/node"
    names = glob.glob(
        "node[0-9]*", root_dir=folder
    )  # `Path.glob` raises if only root may read /sys
    nodes = sorted((int(name.removeprefix("node")) for name in names), reverse=True)
    return {cpu: node for node in nodes for cpu in read_list(folder / f"node{node}/cpulist")}


def _kinds(devices: Path, cpus: list[int]) -> dict[int, CoreKind]:
    """Intel names the kinds, and Arm gives capacities. Elsewhere only the clocks tell."""
    if atoms := read_list(devices / "cpu_atom/cpus") + read_list(devices / "cpu_lowpower/cpus"):
        return _intel_kinds(devices, cpus, atoms)
    capacities = _relative(devices, cpus, "cpu_capacity")
    speeds = capacities or _relative(devices, cpus, "cpufreq/cpuinfo_max_freq")
    kinds = dict.fromkeys(cpus, CoreKind.PERFORMANCE)
    kinds |= {cpu: CoreKind.EFFICIENCY for cpu in speeds if speeds[cpu] < _EFFICIENCY_BELOW}
    kinds |= {cpu: CoreKind.LOW_POWER for cpu in capacities if speeds[cpu] < _LOW_POWER_BELOW}
    return kinds


def _intel_kinds(devices: Path, cpus: list[int], atoms: list[int]) -> dict[int, CoreKind]:
    """Low-power cores lie outside the L3 cache. If all small ones do, they are the efficient kind,
    as on Lunar Lake."""
    outside = {cpu for cpu in atoms if not (_folder(devices, cpu) / "cache/index3").exists()}
    kinds = dict.fromkeys(atoms, CoreKind.EFFICIENCY)
    if len(outside) < len(kinds):
        kinds |= dict.fromkeys(outside, CoreKind.LOW_POWER)
    return {cpu: kinds.get(cpu, CoreKind.PERFORMANCE) for cpu in cpus}


def _relative(devices: Path, cpus: list[int], name: str) -> dict[int, float]:
    """Each CPU's number over the largest. Empty if any lacks it, or if all are equal."""
    numbers = {cpu: read_number(_folder(devices, cpu) / name) or 0 for cpu in cpus}
    least, most = min(numbers.values(), default=0), max(numbers.values(), default=0)
    return {cpu: number / most for cpu, number in numbers.items()} if 0 < least < most else {}
