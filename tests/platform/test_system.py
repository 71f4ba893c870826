"""Limits are read as containers present them, from made-up /proc and /sys trees."""

import os
import subprocess
import sys

import numpy as np
import pytest

from ebbtide.platform.system import HostLimits, proportional_bytes, resident_bytes
from ebbtide.types.sizes import GIB, MIB

V2_MOUNT = "30 23 0:26 {top} /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw"
V1_MOUNTS = (
    "31 25 0:27 {top} /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n"
    "32 25 0:28 {top} /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset\n"
    "33 25 0:29 {top} /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct"
)


@pytest.fixture(autouse=True)
def thirty_two_cpus(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(32)))


def machine(root, files, *, version=2, group="/", top="/"):
    """A host of 64 GiB with 40 available. `files` are relative to /sys/fs/cgroup."""
    membership = f"0::{group}" if version == 2 else f"4:memory:{group}\n2:cpu,cpuacct:{group}"
    everything = {
        "proc/meminfo": f"MemTotal: {64 << 20} kB\nMemFree: 5 kB\nMemAvailable: {40 << 20} kB",
        "proc/self/cgroup": membership,
        "proc/self/mountinfo": (V2_MOUNT if version == 2 else V1_MOUNTS).format(top=top),
        **{f"sys/fs/cgroup/{name}": text for name, text in files.items()},
    }
    for name, text in everything.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return HostLimits(root)


def test_reclaimable_file_cache_is_not_counted_as_used(tmp_path):
    files = {
        "memory.max": 2 * GIB,
        "memory.current": int(1.9 * GIB),
        "memory.stat": f"anon 1\ninactive_file {int(1.4 * GIB)}",
    }
    memory = machine(tmp_path, files).memory()
    assert memory.total == 2 * GIB
    assert memory.available == pytest.approx(1.5 * GIB)


@pytest.mark.parametrize(
    ("version", "files"),
    [
        (2, {"memory.max": "max", "memory.current": GIB}),
        (1, {"memory/memory.limit_in_bytes": 9223372036854771712}),
        (2, {}),
    ],
)
def test_a_group_without_a_limit_falls_back_to_the_host(tmp_path, version, files):
    memory = machine(tmp_path, files, version=version).memory()
    assert (memory.total, memory.available) == (64 * GIB, 40 * GIB)


def test_every_group_along_the_path_limits_memory(tmp_path):
    files = {
        "pod/memory.max": 8 * GIB,
        "pod/memory.current": 7 * GIB,  # most of it held by a sibling
        "pod/app/memory.max": "max",
        "pod/app/memory.high": 4 * GIB,
        "pod/app/memory.current": GIB,
    }
    memory = machine(tmp_path, files, group="/pod/app").memory()
    assert (memory.total, memory.available) == (4 * GIB, GIB)


@pytest.mark.parametrize(
    ("group", "top", "folder"),
    [("/docker/1f", "/", "docker/1f/"), ("/docker/1f", "/docker/1f", ""), ("/../x", "/", "")],
)
def test_version_1_is_read_wherever_its_mount_begins(tmp_path, group, top, folder):
    files = {
        f"memory/{folder}memory.limit_in_bytes": 4 * GIB,
        f"memory/{folder}memory.usage_in_bytes": 3 * GIB,
        f"memory/{folder}memory.stat": f"inactive_file 5\ntotal_inactive_file {GIB}",
        f"cpu,cpuacct/{folder}cpu.cfs_quota_us": 400000,
        f"cpu,cpuacct/{folder}cpu.cfs_period_us": 100000,
    }
    limits = machine(tmp_path, files, version=1, group=group, top=top)
    assert (limits.memory().total, limits.memory().available) == (4 * GIB, 2 * GIB)
    assert limits.num_threads() == 4


@pytest.mark.parametrize(
    ("quota", "threads"),
    [("150000 100000", 2), ("10000 100000", 1), ("max 100000", 32), ("6400000 100000", 32)],
)
def test_threads_follow_the_cpu_quota(tmp_path, quota, threads):
    assert machine(tmp_path, {"cpu.max": quota}).num_threads() == threads


def test_a_parent_groups_quota_counts(tmp_path):
    files = {"pod/cpu.max": "300000 100000", "pod/app/cpu.max": "max 100000"}
    assert machine(tmp_path, files, group="/pod/app").num_threads() == 3


def test_a_system_without_proc_still_has_limits(tmp_path):
    limits = HostLimits(tmp_path)
    assert 0 < limits.memory().available <= limits.memory().total
    assert limits.num_threads() == 32


def test_resident_bytes_follow_touched_memory():
    before = resident_bytes()
    touched = np.ones(64 * MIB, np.uint8)
    assert resident_bytes() - before == pytest.approx(touched.nbytes, rel=0.1)


def test_proportional_bytes_include_child_processes():
    before = proportional_bytes(os.getpid())
    code = "held = b'x' * (64 << 20); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as child:
        child.stdout.readline()
        during = proportional_bytes(os.getpid())
        child.communicate(b"\n")
    assert during - before > 56 * MIB
    assert proportional_bytes(child.pid) == 0
