"""/sys trees of machines that the tests do not run on.

They are written here, and are not recordings. The server's and the first laptop's numbering,
siblings and clocks are those of machines that the hwloc project has recorded, and so are the Arm
desktop's capacities. The others follow the kernel's documentation and published listings.
"""

import os
from dataclasses import dataclass, field

from ebbtide.platform.system import HostLimits


@dataclass
class Machine:
    cores: list[tuple[int, ...]]  # each one's CPUs
    node_of: dict[int, int] = field(default_factory=dict)  # by a core's first CPU; else 0
    values: dict[str, dict[int, int]] = field(default_factory=dict)  # by file, then by first CPU
    without_l3: tuple[int, ...] = ()
    files: dict[str, str] = field(default_factory=dict)

    @property
    def cpus(self):
        return {cpu for core in self.cores for cpu in core}

    def cpus_of(self, node):
        own = (core for core in self.cores if self.node_of.get(core[0], 0) == node)
        return sorted(cpu for core in own for cpu in core)

    def install(self, root, monkeypatch, allowed=None, quota=None):
        """`allowed` is a container's cpuset, and `quota` its `cpu.max`."""
        files = dict(self.files)
        for core in self.cores:
            for cpu in core:
                folder = f"sys/devices/system/cpu/cpu{cpu}"
                files[f"{folder}/topology/thread_siblings_list"] = ",".join(map(str, core))
                files |= {f"{folder}/{name}": each[core[0]] for name, each in self.values.items()}
                if cpu not in self.without_l3:
                    files[f"{folder}/cache/index3/level"] = 3
        for node in {0, *self.node_of.values()}:
            listed = ",".join(map(str, self.cpus_of(node)))
            files[f"sys/devices/system/node/node{node}/cpulist"] = listed
        if quota:
            files["proc/self/cgroup"] = "0::/"
            files["proc/self/mountinfo"] = "30 23 0:26 / /sys/fs/cgroup ro - cgroup2 cgroup rw"
            files["sys/fs/cgroup/cpu.max"] = quota
        for name, text in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(f"{text}\n")
        permitted = set(allowed or self.cpus)
        mask = [permitted]

        def set_affinity(pid, cpus):
            if not permitted & set(cpus):
                raise OSError
            mask[0] = permitted & set(cpus)

        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(mask[0]))
        monkeypatch.setattr(os, "sched_setaffinity", set_affinity)
        return HostLimits(root)


def server(cores_on_a_node, nodes=(0, 1), alternating=False):
    """With two hyper-threads. On many, neighbouring numbers lie on different nodes."""
    count = cores_on_a_node * len(nodes)
    places = [
        core % len(nodes) if alternating else core // cores_on_a_node for core in range(count)
    ]
    cores = [(core, core + count) for core in range(count)]
    return Machine(cores, {core: nodes[place] for core, place in enumerate(places)})


def _pairs(first, end):
    return [(cpu, cpu + 1) for cpu in range(first, end, 2)]


def _singles(first, end):
    return [(cpu,) for cpu in range(first, end)]


TWO_SOCKETS = server(8)
# Six performance cores, two of them favoured, and eight efficiency cores. Only the clocks tell.
RAPTOR_LAKE = Machine(
    _pairs(0, 12) + _singles(12, 20),
    values={
        "cpufreq/cpuinfo_max_freq": dict.fromkeys(range(12), 5_000_000)
        | dict.fromkeys((4, 8), 5_200_000)
        | dict.fromkeys(range(12, 20), 3_900_000)
    },
)
METEOR_LAKE = Machine(
    _pairs(0, 12) + _singles(12, 22),
    without_l3=(20, 21),
    files={"sys/devices/cpu_core/cpus": "0-11", "sys/devices/cpu_atom/cpus": "12-21"},
)
ARROW_LAKE = Machine(
    _singles(0, 16),
    without_l3=(14, 15),
    files={"sys/devices/cpu_atom/cpus": "6-13", "sys/devices/cpu_lowpower/cpus": "14-15"},
)
LUNAR_LAKE = Machine(
    _singles(0, 8), without_l3=(4, 5, 6, 7), files={"sys/devices/cpu_atom/cpus": "4-7"}
)
ARM_DESKTOP = Machine(
    _singles(0, 20),
    values={"cpu_capacity": dict(enumerate([718] * 5 + [997] * 5 + [731] * 5 + [1017] * 5))},
)
ARM_BOARD = Machine(
    _singles(0, 8), values={"cpu_capacity": dict(enumerate([400] * 4 + [1024] * 4))}
)
