import contextlib
import errno
import os
import tempfile

import numpy as np
import psutil
import pytest

from ebbtide.backends.cpu.block_store import CpuBlockStore
from ebbtide.memory.pages import Ledger
from ebbtide.platform.system import lives_in_memory
from ebbtide.types.cache import BlockRegion
from ebbtide.types.errors import SettingsError
from tests.kv_cache.driving import ints

BLOCK_BYTES = 5000
PAGE_BYTES = 16_384  # three blocks and some padding


@pytest.fixture
def memory():
    return np.random.default_rng(0).integers(0, 256, 4 * PAGE_BYTES, np.uint8)


def blocks_of(memory):
    return memory.reshape(4, -1)[:, : 3 * BLOCK_BYTES].reshape(12, BLOCK_BYTES).copy()


def new_store(memory, folder, swap_blocks=12, ledger=None):
    return CpuBlockStore(
        [BlockRegion(memory, PAGE_BYTES, 3)],
        [BLOCK_BYTES],
        ledger or Ledger(1 << 30, background=False),
        swap_bytes=swap_blocks * BLOCK_BYTES,
        swap_dir=str(folder),
    )


def unlinked_files(folder):
    paths = (f"/proc/self/fd/{number}" for number in os.listdir("/proc/self/fd"))
    inside = [path for path in paths if os.path.realpath(path).startswith(f"{folder}/")]
    return [os.stat(path) for path in inside]


def test_a_copy_changes_its_targets_alone(memory, tmp_path):
    expected = blocks_of(memory)
    expected[[3, 11]] = expected[[2, 7]]
    new_store(memory, tmp_path).copy(0, ints(2, 7), ints(3, 11))
    assert np.array_equal(blocks_of(memory), expected)


def test_blocks_come_back_from_swap_as_they_went(memory, tmp_path):
    store, before = new_store(memory, tmp_path, swap_blocks=5), blocks_of(memory)
    dropped = store.swap_out(0, ints(0, 1))
    kept = store.swap_out(0, ints(5, 2))
    store.drop(0, dropped)
    reused = store.swap_out(0, ints(11, 3, 8))
    assert store.swap_out(0, ints(4)) is None
    memory[:] = 0
    store.swap_in(0, np.concatenate([kept, reused]), ints(0, 1, 2, 3, 4))
    assert np.array_equal(blocks_of(memory)[:5], before[[5, 2, 11, 3, 8]])
    store.close()


def test_swap_is_private_has_no_name_and_gives_its_space_back(memory, tmp_path):
    store = new_store(memory, tmp_path)
    first, second = store.swap_out(0, ints(0, 1)), store.swap_out(0, ints(2, 3, 4))
    (file,) = unlinked_files(tmp_path)
    assert (file.st_nlink, file.st_mode & 0o077, file.st_size) == (0, 0, 5 * BLOCK_BYTES)
    store.drop(0, second)
    assert unlinked_files(tmp_path)[0].st_size == 2 * BLOCK_BYTES
    store.drop(0, first)
    assert unlinked_files(tmp_path) == []


def test_a_full_disk_is_a_refusal_that_keeps_earlier_blocks(memory, tmp_path, monkeypatch):
    real_write = os.pwrite

    def write_to_small_disk(descriptor, data, offset):
        room = 2 * BLOCK_BYTES + 100 - offset
        if room <= 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real_write(descriptor, data[: min(room, 999)], offset)

    monkeypatch.setattr(os, "pwrite", write_to_small_disk)
    store, before = new_store(memory, tmp_path), blocks_of(memory)
    kept = store.swap_out(0, ints(7))
    assert store.swap_out(0, ints(1, 2)) is None
    assert store.swap_out(0, ints(1, 2)) is None
    assert unlinked_files(tmp_path)[0].st_size == BLOCK_BYTES
    store.swap_in(0, kept, ints(0))
    assert np.array_equal(blocks_of(memory)[0], before[7])
    store.close()


def test_a_folder_that_is_missing_is_refused_at_the_start(memory, tmp_path):
    with pytest.raises(SettingsError, match="nowhere"):
        new_store(memory, tmp_path / "nowhere")


def test_a_folder_may_be_named_from_the_home_folder(memory, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    with contextlib.closing(new_store(memory, "~")) as store:
        assert store.swap_out(0, ints(0)) is not None
        assert len(unlinked_files(tmp_path)) == 1


def test_a_folder_that_vanishes_later_is_a_refusal(memory, tmp_path):
    store = new_store(memory, tmp_path)
    tmp_path.rmdir()
    assert store.swap_out(0, ints(0)) is None
    assert store.swap_used == 0


def test_swap_on_tmpfs_is_charged_to_the_ledger(memory):
    mounts = {mount.mountpoint: mount.fstype for mount in psutil.disk_partitions(all=True)}
    if mounts.get("/dev/shm") != "tmpfs":
        pytest.skip("/dev/shm is not a tmpfs")
    ledger = Ledger(3 * BLOCK_BYTES, background=False)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        store = new_store(memory, folder, ledger=ledger)
        places = store.swap_out(0, ints(0, 1))
        assert ledger.charges == {"swap": 2 * BLOCK_BYTES}
        assert store.swap_out(0, ints(2, 3)) is None
        store.drop(0, places)
    assert ledger.used == 0
    assert not lives_in_memory("/proc")
