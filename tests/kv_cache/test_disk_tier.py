"""Blocks come back from disk as they were, within its limit, and only when that is worth it."""

import ctypes
import mmap
import os
import stat
from collections import OrderedDict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ebbtide import _blocks
from ebbtide.config.memory import CacheSettings
from ebbtide.kv_cache import disk_tier
from ebbtide.kv_cache.disk_tier import ReadStart
from ebbtide.memory import disk_store
from ebbtide.memory.disk_store import ReadProgress
from ebbtide.types.errors import SettingsError
from ebbtide.types.sizes import KIB, MIB
from tests.kv_cache.driving import BLOCK, open_slot, prompt
from tests.kv_cache.on_disk import PATIENCE, SECTOR, Rig, segments


@pytest.fixture(params=["private file", "folder"])
def place(request, tmp_path):
    return tmp_path / "cache" if request.param == "folder" else None


@pytest.mark.parametrize(
    ("data", "seed", "expected"),
    [
        (bytes(range(0)), 0, 0xEF46DB3751D8E999),
        (bytes(range(15)), 1, 0xC60AA95976ED0E4E),
        (bytes(range(32)), 0, 0xCBF59C5116FF32B4),
        (bytes(range(255)), 7, 0x4B526A3591BEE7C9),
    ],
)
def test_the_checksum_is_xxh64(data, seed, expected):
    """The values are those of the xxHash library."""
    assert _blocks.xxh64(data, seed) == expected


# With a trailer that just fits and just does not; of several pieces; and of several buffers.
@pytest.mark.parametrize("block_bytes", [64, 4048, 4049, 256 * KIB, 300_000, 2 * MIB + 64])
def test_what_has_expired_comes_back_from_disk(place, block_bytes):
    with Rig(place, block_bytes) as rig:
        assert rig.serve(prompt(1, 5, extra=2)) == 0
        rig.expire()
        assert rig.serve(prompt(1, 3) + prompt(2, 2)) == 3 * BLOCK
        assert rig.hit_of(prompt(1, 9)) == 5 * BLOCK
        assert rig.hit_of(prompt(1, 9), salt="another") == 0
        assert rig.disk.stats().read_failures == 0


def test_only_the_blocks_that_a_window_needs_and_memory_lacks_are_read():
    with Rig(windows=(None, 2 * BLOCK)) as rig:
        rig.serve(prompt(1, 20))
        rig.expire()
        assert rig.hit_of(prompt(1, 10)) == 10 * BLOCK
        assert rig.hit_of(prompt(1, 20)) == 20 * BLOCK
        assert rig.disk.stats().read_bytes == (20 + 2 + 2) * SECTOR


def test_a_block_is_written_once_however_often_it_is_used(place):
    with Rig(place) as rig:
        for _ in range(3):
            rig.serve(prompt(1, 6))
            rig.expire()
        assert rig.disk.stats().written_bytes == rig.disk.stats().stored_bytes == 6 * SECTOR


def test_a_folder_outlasts_its_process_and_serves_only_the_same_key(tmp_path):
    with Rig(tmp_path, key=b"one") as rig:
        rig.serve(prompt(1, 6))
        rig.expire()
    with Rig(tmp_path, key=b"two") as other, Rig(tmp_path, key=b"one") as same:
        assert (other.hit_of(prompt(1, 6)), same.hit_of(prompt(1, 6))) == (0, 6 * BLOCK)


def test_blocks_wait_for_the_key_and_so_does_a_prompt_that_the_folder_may_have(tmp_path):
    with Rig(tmp_path, key=None) as first:
        first.serve(prompt(1, 6))
        first.store.open(bytes(32))
        first.expire()
    with Rig(tmp_path, key=None) as second:
        hit = open_slot(second.blocks, 1, prompt(1, 6))
        assert second.disk.begin_read(1, hit, 6 * BLOCK) is ReadStart.LATER
        assert second.disk.is_awaited
        second.store.open(bytes(32))
        second.expire()
        assert second.hit_of(prompt(1, 6)) == 6 * BLOCK


@settings(max_examples=8)
@given(names=st.lists(st.integers(1, 9), min_size=20, max_size=40), in_folder=st.booleans())
def test_the_disk_keeps_what_a_plain_lru_cache_of_its_size_would(
    tmp_path_factory, names, in_folder
):
    """So small a limit has one block in a segment. A folder's order outlasts a restart."""
    folder = tmp_path_factory.mktemp("cache") if in_folder else None
    most_bytes, recent = 5 * 2 * SECTOR, OrderedDict()
    for part in (names[:12], names[12:]) if in_folder else (names,):
        with Rig(folder, most_bytes=most_bytes) as rig:
            for name in part:
                assert rig.serve(prompt(name, 1)) == BLOCK * (name in recent)
                rig.expire()
                recent[name] = recent.pop(name, None)
                if len(recent) > 5:
                    recent.popitem(last=False)
                assert not folder or sum(p.stat().st_size for p in segments(folder)) <= most_bytes


def test_a_prefix_outlasts_its_continuation_and_other_models_give_way_by_age(tmp_path):
    most_bytes = 8 * 2 * SECTOR
    with Rig(tmp_path, most_bytes=most_bytes, key=b"old") as old:
        for _ in range(2):
            old.serve(prompt(1, 8))
            old.expire()
    with Rig(tmp_path, most_bytes=most_bytes, key=b"new") as new:
        new.serve(prompt(2, 3))
        new.expire()
        assert new.hit_of(prompt(2, 3)) == 3 * BLOCK
    with Rig(tmp_path, most_bytes=most_bytes, key=b"old") as old:
        assert old.hit_of(prompt(1, 8)) == 5 * BLOCK


def test_the_private_file_has_no_name_and_stays_within_its_limit(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with Rig(block_bytes=60_000, windows=(None, 9), most_bytes=MIB) as rig:
        for name in range(12):
            rig.serve(prompt(name, 4))
            rig.expire()
        links = [entry.path for entry in os.scandir("/proc/self/fd")]
        (file,) = (os.stat(link) for link in links if str(tmp_path) in os.path.realpath(link))
        assert (file.st_nlink, stat.S_IMODE(file.st_mode)) == (0, 0o600)
        assert MIB / 2 < file.st_blocks * 512 <= MIB
        assert rig.hit_of(prompt(11, 4)) == 4 * BLOCK


def test_a_folder_is_private_and_a_reset_takes_all_of_the_cache_and_nothing_else(tmp_path):
    folder = tmp_path / "new" / "cache"
    with Rig(folder, key=b"other") as other, Rig(folder) as rig:
        (folder / "notes.kv").write_text("the user's")
        for each in (other, rig):
            each.serve(prompt(1, 4))
            each.expire()
        modes = {stat.S_IMODE(path.stat().st_mode) for path in folder.glob("*-*.kv")}
        assert (stat.S_IMODE(folder.stat().st_mode), modes) == (0o700, {0o600})
        rig.compute(1, prompt(3, 2), rig.look_up(1, prompt(3, 2)))  # it runs across the reset
        rig.blocks.reset_prefix_cache()
        rig.blocks.free(1)
        assert rig.store.flush(PATIENCE)
        assert [path.name for path in folder.iterdir()] == ["notes.kv"]
        assert [rig.hit_of(prompt(1, 4)), rig.hit_of(prompt(3, 2))] == [0, 0]
        assert other.serve(prompt(1, 4)) == 0
        other.expire()
        assert other.hit_of(prompt(1, 4)) == 4 * BLOCK


def test_nothing_that_is_written_or_read_stays_in_the_page_cache(tmp_path):
    with Rig(tmp_path, 256 * KIB) as rig:
        rig.serve(prompt(1, 16))
        rig.expire()
        assert rig.hit_of(prompt(1, 16)) == 16 * BLOCK
    for path in segments(tmp_path):
        with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
            pages = (ctypes.c_ubyte * -(-len(mapped) // mmap.PAGESIZE))()
            start = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(mapped)))
            assert ctypes.CDLL(None).mincore(start, ctypes.c_size_t(len(mapped)), pages) == 0
            assert not any(page & 1 for page in pages)
    assert segments(tmp_path)


def test_a_memory_file_system_is_passed_over_by_default_and_refused_by_name(tmp_path, monkeypatch):
    if not disk_store.lives_in_memory("/dev/shm"):
        pytest.skip("/dev/shm is no tmpfs")
    with pytest.raises(SettingsError, match=r"^--prefix-cache-dir \S+ is on a memory file system"):
        Rig("/dev/shm/ebbtide-never-made")
    assert not os.path.exists("/dev/shm/ebbtide-never-made")
    monkeypatch.setenv("TMPDIR", "/dev/shm")
    with Rig():
        links = [os.path.realpath(entry.path) for entry in os.scandir("/proc/self/fd")]
        assert not any(link.startswith("/dev/shm/#") for link in links)
    monkeypatch.setattr(disk_store, "lives_in_memory", lambda folder: True)
    assert disk_store.open_disk_store(CacheSettings(), [], []) is None


def test_a_folder_that_cannot_be_made_is_refused_by_name(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(SettingsError, match=r"--prefix-cache-dir .* is not a folder"):
        Rig(tmp_path / "file")


def test_a_read_that_would_take_longer_than_computing_is_not_made(monkeypatch):
    with Rig(cost=1.0) as rig:
        rig.serve(prompt(1, 10))
        rig.expire()
        measured = rig.store.stats()
        slow = type(measured)(0, 0, 0, 1e4, 0, 0, "", is_kept=False)
        monkeypatch.setattr(rig.store, "stats", lambda: slow)
        assert rig.hit_of(prompt(1, 10)) == 0
        later = disk_tier.time.monotonic() + 3600
        monkeypatch.setattr(disk_tier.time, "monotonic", lambda: later)
        assert rig.hit_of(prompt(1, 10)) == 10 * BLOCK


def test_a_read_that_is_overdue_ends_with_what_it_has(monkeypatch, caplog):
    with Rig() as rig:
        rig.serve(prompt(1, 10))
        rig.expire()
        open_slot(rig.blocks, 0, prompt(1, 10))
        assert rig.disk.begin_read(0, 0, 10 * BLOCK) is ReadStart.BEGUN
        while not rig.store.progress(rig.disk.reads[0].number).is_done:
            pass
        monkeypatch.setattr(rig.store, "progress", lambda *_, **__: ReadProgress(False, 4, 0))
        assert rig.disk.finish_reads() == {}
        rig.disk.reads[0].deadline = 0
        assert rig.disk.finish_reads() == {0: 4 * BLOCK}
        rig.verify(0, prompt(1, 10), 4 * BLOCK)
        assert "reads too slowly" in caplog.text


_PROMPTS = st.builds(
    lambda name, shared, own: prompt(name, shared) + prompt(name + 5, own, extra=1),
    *(st.integers(1, 3), st.integers(1, 4), st.integers(0, 2)),
)


@settings(max_examples=20)
@given(
    events=st.lists(st.tuples(st.integers(0, 12), st.integers(1, 2), _PROMPTS), min_size=30),
    windows=st.sampled_from([(None,), (7,), (None, 5), (1,)]),
)
def test_no_history_gives_a_wrong_block_or_leaks_one(events, windows):
    """The writer races with eviction, and reads are ended at any time."""
    with Rig(None, 20_000, windows, num_blocks=32, most_bytes=600 * KIB) as rig:
        reading = {}
        for event, slot, tokens in events:
            if event < 4:
                rig.serve(tokens)
            elif event < 9 and slot in reading:
                if event % 2:
                    rig.verify(slot, reading[slot], rig.finish_read(slot))
                rig.blocks.free(slot)
                del reading[slot]
            elif event < 9:
                hit = open_slot(rig.blocks, slot, tokens)
                if rig.disk.begin_read(slot, hit, len(tokens)) is ReadStart.BEGUN:
                    reading[slot] = tokens
                else:
                    rig.blocks.free(slot)
            elif event < 12:
                rig.store.flush(PATIENCE * (event % 2))
                rig.ledger.settle(1e4)
            else:
                rig.blocks.reset_prefix_cache()
        for slot in reading:
            rig.blocks.free(slot)
        rig.blocks.check()
        assert (rig.blocks.live_blocks, rig.disk.reads) == (0, {})
