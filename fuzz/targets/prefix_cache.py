"""The files of --prefix-cache-dir. A block that is taken from one must have the right bytes."""

import contextlib
import shutil
import tempfile
from pathlib import Path

from ebbtide.engine_core.disk_cache.key import DIGESTS_FILE, read_digests
from ebbtide.types.errors import InvalidRequestError
from ebbtide.types.sizes import MIB
from fuzz.target import Target, as_seeds
from tests.kv_cache.driving import prompt
from tests.kv_cache.on_disk import SECTOR, Rig, segments

_PROMPT = prompt(1, 3)
_SHAPE = {"block_bytes": 16, "most_bytes": 4 * MIB, "num_blocks": 8}
_ENDS = 80  # bytes at each end of a sector, which is where all the fields are


def _without_middles(data):
    sectors = (data[start : start + SECTOR] for start in range(0, len(data), SECTOR))
    return b"".join(sector[:_ENDS] + sector[-_ENDS:] for sector in sectors)


def _with_middles(data):
    parts = (data[start : start + 2 * _ENDS] for start in range(0, len(data), 2 * _ENDS))
    return b"".join(part[:_ENDS] + bytes(SECTOR - 2 * _ENDS) + part[_ENDS:] for part in parts)


@contextlib.contextmanager
def prefix_cache_segment(folder):
    """The input leaves out the zeros in the middle of each sector, so that mutations count."""
    # The fuzzer's own folder is in memory, which the cache refuses.
    with tempfile.TemporaryDirectory(dir="/var/tmp") as on_disk:
        yield _segment_target(Path(on_disk, "cache"))


def _segment_target(cache):
    with Rig(cache, **_SHAPE) as rig:
        rig.serve(_PROMPT)
        rig.expire()
    (path,) = segments(cache)
    seed = _without_middles(path.read_bytes())

    def parse(data):
        shutil.rmtree(cache)
        cache.mkdir()
        path.write_bytes(_with_middles(data))
        with Rig(cache, **_SHAPE) as rig:
            hit = rig.hit_of(_PROMPT)
        if hit < len(_PROMPT):
            raise InvalidRequestError(f"only {hit} tokens are a hit")

    return Target(parse, [seed], ["memory/disk_store.py"])


@contextlib.contextmanager
def prefix_cache_digests(folder):
    def parse(data):
        (folder / DIGESTS_FILE).write_bytes(data)
        digests = read_digests(folder)
        assert all(len(bytes.fromhex(digest)) == 32 for digest in digests.values())
        if not digests:
            raise InvalidRequestError("the weights are hashed again")

    seeds = as_seeds({"version": 1, "by_stamp": {"ab" * 32: "cd" * 32, "01" * 32: "23" * 32}})
    yield Target(parse, seeds, ["engine_core/disk_cache/key.py"])
