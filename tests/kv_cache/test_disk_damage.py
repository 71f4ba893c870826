"""Whatever happens to the folder costs a miss, and never gives a wrong block.

`Rig` checks every byte of every hit.
"""

import os
import resource
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ebbtide.types.sizes import KIB, MIB
from tests.kv_cache.driving import BLOCK, prompt
from tests.kv_cache.on_disk import PATIENCE, SECTOR, Rig, segments

PROMPTS = [prompt(1, 6), prompt(2, 6)]
WHOLE = [6 * BLOCK] * 2
SHAPE = {"windows": (None, 6), "most_bytes": 4 * MIB}  # with four blocks in a segment


def fill(rig):
    for tokens in PROMPTS:
        rig.serve(tokens)
    rig.expire()


def flip(path, where, other):
    data = bytearray(path.read_bytes())
    data[where % len(data)] ^= 1 << where % 8
    path.write_bytes(data)


def flip_in_head(path, where, other):
    flip(path, where % 80, other)


def flip_in_trailer(path, where, other):
    flip(path, 2 * SECTOR - 1 - where % 48, other)


def truncate(path, where, other):
    os.truncate(path, where % path.stat().st_size)


def zero_a_sector(path, where, other):
    with path.open("r+b") as file:
        file.seek(where % path.stat().st_size // SECTOR * SECTOR)
        file.write(bytes(SECTOR))


def take_anothers_records(path, where, other):
    path.write_bytes(path.read_bytes()[:SECTOR] + other.read_bytes()[SECTOR:])


def delete(path, where, other):
    path.unlink()


def replace_with_a_pipe(path, where, other):
    path.unlink()
    os.mkfifo(path)


def replace_with_a_link(path, where, other):
    path.unlink()
    path.symlink_to(other)


DAMAGES = [
    *(flip, flip_in_head, flip_in_trailer, truncate, zero_a_sector, take_anothers_records),
    *(delete, replace_with_a_pipe, replace_with_a_link),
]


@pytest.mark.parametrize("damage", DAMAGES, ids=lambda damage: damage.__name__)
@settings(max_examples=8)
@given(
    where=st.integers(0, 1 << 20),
    chosen=st.sets(st.integers(0, 5), min_size=1),
    restarts=st.booleans(),
)
def test_damage_is_a_miss_and_what_is_computed_again_is_kept(
    tmp_path_factory, damage, where, chosen, restarts
):
    folder = tmp_path_factory.mktemp("cache")
    with Rig(folder, **SHAPE) as rig:
        fill(rig)
        files = segments(folder)
        for index in chosen:
            other = files[index - 1] if files[index - 1].is_file() else files[index]
            damage(files[index], where, other)
        if not restarts:
            check_recovery(rig)
    if restarts:
        with Rig(folder, **SHAPE) as rig:
            check_recovery(rig)


def check_recovery(rig):
    # A miss in one segment can hide the damage in the next, until the first is written again.
    for _ in range(6):
        fill(rig)
        if [rig.hit_of(tokens) for tokens in PROMPTS] == WHOLE:
            return
    raise AssertionError("the cache has not healed")


def test_a_flipped_byte_costs_the_blocks_from_there_on_and_is_reported(tmp_path, caplog):
    with Rig(tmp_path) as rig:
        rig.serve(PROMPTS[0])
        rig.expire()
    (path,) = segments(tmp_path)
    flip(path, (1 + 4) * SECTOR + 500, None)
    with Rig(tmp_path) as rig:
        assert rig.hit_of(PROMPTS[0]) == 4 * BLOCK
        assert rig.disk.stats().read_failures == 1
    assert "damaged" in caplog.text


def test_another_keys_segments_are_refused_even_under_this_keys_name_and_head(tmp_path):
    """The same tokens, as other weights would have computed them."""
    for key in ("own", "other"):
        with Rig(tmp_path / key, key=key.encode()) as rig:
            fill(rig)
    take_anothers_records(*segments(tmp_path / "own"), 0, *segments(tmp_path / "other"))
    with Rig(tmp_path / "own", key=b"own") as rig:
        assert rig.hit_of(PROMPTS[0]) == 0


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_another_users_files_are_neither_read_nor_deleted(tmp_path):
    with Rig(tmp_path) as rig:
        fill(rig)
    (path,) = segments(tmp_path)
    os.chown(path, 65534, 65534)
    with Rig(tmp_path) as rig:
        assert rig.hit_of(PROMPTS[0]) == 0
        rig.blocks.reset_prefix_cache()
        assert rig.store.flush(PATIENCE)
    assert path.exists()


def test_a_folder_that_is_deleted_is_made_again(tmp_path):
    with Rig(tmp_path / "cache", **SHAPE) as rig:
        fill(rig)
        shutil.rmtree(tmp_path / "cache")
        assert rig.hit_of(PROMPTS[0]) == 0
        check_recovery(rig)


@pytest.mark.parametrize("in_folder", [False, True])
def test_a_full_disk_costs_only_the_blocks_that_do_not_fit(tmp_path, caplog, in_folder):
    """A limit on the size of files stands in for it. A write across that limit is cut short."""
    with Rig(tmp_path if in_folder else None, 256 * KIB) as rig:
        rig.serve(prompt(1, 4))
        rig.expire()
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2 * MIB, limits[1]))
        try:
            rig.serve(prompt(1, 12))
            assert not rig.store.flush(PATIENCE)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        rig.blocks.drop_cached()
        assert 4 * BLOCK <= rig.serve(prompt(1, 12)) < 8 * BLOCK
        assert rig.disk.stats().write_failures >= 1
    assert "cannot be written to" in caplog.text


def test_two_processes_share_a_folder_and_its_limit(tmp_path):
    """Each evicts what the other is reading and writing."""
    most_bytes = 400 * KIB

    def work(rig, names):
        for name in names * 6:
            rig.serve(prompt(name, 3))
            rig.expire()

    with (
        Rig(tmp_path, 10_000, most_bytes=most_bytes) as one,
        Rig(tmp_path, 10_000, most_bytes=most_bytes) as two,
        ThreadPoolExecutor(2) as threads,
    ):
        list(threads.map(work, (one, two), ([*range(1, 9)], [*range(12, 4, -1)])))
        work(one, [20])
        work(two, [21])  # it looks at the folder whenever it begins a segment
        assert two.hit_of(prompt(20, 3)) == 3 * BLOCK
        assert one.disk.stats().write_failures == two.disk.stats().write_failures == 0
    assert sum(path.stat().st_size for path in segments(tmp_path)) <= most_bytes


_WRITING = """
import itertools, sys
from tests.kv_cache.driving import prompt
from tests.kv_cache.on_disk import Rig
rig = Rig(sys.argv[1], 1_500_000)
rig.serve(prompt(0, 4))
rig.expire()
for name in itertools.count(1):
    rig.compute(0, prompt(name, 12), rig.look_up(0, prompt(name, 12)))
    print(name, flush=True)  # its blocks are just now on their way
    rig.blocks.free(0)
"""


def test_a_process_that_is_killed_as_it_writes_leaves_a_folder_that_works(tmp_path):
    command = [sys.executable, "-c", _WRITING, tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
        assert [child.stdout.readline() for _ in range(2)] == [b"1\n", b"2\n"]
        child.kill()
    with Rig(tmp_path, 1_500_000) as rig:
        assert rig.hit_of(prompt(0, 4)) == 4 * BLOCK
        for name in (1, 2):
            rig.serve(prompt(name, 12))
            rig.expire()
            assert rig.hit_of(prompt(name, 12)) == 12 * BLOCK
