"""Tells what a file holds: a stamp says when it may have changed, and a digest whether it has."""

import hashlib
import os
import re
import stat
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, Self, TypeAlias

from ebbtide.types.errors import ModelLoadError
from ebbtide.weights.damage import changed, reading

_SHA256 = re.compile(r"[0-9a-f]{64}")
_CHUNK_BYTES = 1 << 20
_SECOND_NS = 10**9
# File times come from a clock that ticks at least every 10 ms. FAT rounds them to two seconds.
_TICK_NS, _COARSE_TICK_NS = 20_000_000, 2 * _SECOND_NS


class Stamp(NamedTuple):
    """Every write or replacement changes it, since no program can set a file's change time."""

    device: int
    inode: int
    size: int
    modified_ns: int
    changed_ns: int

    @classmethod
    def of(cls, status: os.stat_result) -> Self:
        times = status.st_mtime_ns, status.st_ctime_ns
        return cls(status.st_dev, status.st_ino, status.st_size, *times)


Stamps: TypeAlias = dict[Path, Stamp | None]  # None where there is no file

# The digests that this process has found. A stamp always means the same bytes, so none goes stale.
known_digests: dict[Stamp, str] = {}
hashed_mib = 0  # shows a watchdog that a long hash is progress


def current_stamps(paths: Iterable[Path]) -> Stamps:
    """For comparing with earlier ones. It never waits."""
    stamps: Stamps = {}
    for path in paths:
        try:
            stamps[path] = Stamp.of(path.stat())
        except OSError:
            stamps[path] = None
    return stamps


def settled_stamps(paths: Iterable[Path]) -> Stamps:
    """For files that are about to be read."""
    stamps = current_stamps(paths)
    for stamp in filter(None, stamps.values()):
        _wait_for_next_tick(stamp)
    return stamps


def settled_stamp(path: Path) -> Stamp:
    """For a file that is about to be read. Refuses what `open` would fail or wait on, as a pipe."""
    with reading(path):
        status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise ModelLoadError(f"{path} is not a regular file.")
    stamp = Stamp.of(status)
    _wait_for_next_tick(stamp)
    return stamp


def _wait_for_next_tick(stamp: Stamp) -> None:
    """A second write within the same tick of the clock would leave the stamp as it is."""
    tick = _TICK_NS if stamp.changed_ns % _SECOND_NS else _COARSE_TICK_NS
    age = time.time_ns() - stamp.changed_ns
    if abs(age) < tick:
        time.sleep((tick - age) / _SECOND_NS)


def is_known_to_match(first: Stamp, second: Stamp) -> bool:
    """Whether both stand for the same bytes, as far as is known without hashing."""
    if first == second:
        return True
    return first in known_digests and known_digests[first] == known_digests.get(second)


def file_digest(path: Path, stamp: Stamp | None = None) -> str:
    """The file's SHA-256 in hex. With a `stamp` it is of that version, or ModelLoadError."""
    stamp = stamp or settled_stamp(path)
    if stamp not in known_digests:
        known_digests[stamp] = _blob_name(path, stamp) or hash_file(path, stamp)
    return known_digests[stamp]


def _blob_name(path: Path, stamp: Stamp) -> str | None:
    """The hub's cache names a large file by its digest."""
    target = Path(os.path.realpath(path))
    if target.parent.name != "blobs" or not _SHA256.fullmatch(target.name):
        return None
    # Copying onto a snapshot's link overwrites the blob, so one that has changed is not believed.
    has_changed = current_stamps([target])[target] != stamp or any(
        earlier.device == stamp.device and (earlier.inode == stamp.inode or digest == target.name)
        for earlier, digest in known_digests.copy().items()
    )
    return None if has_changed else target.name


def hash_file(path: Path, stamp: Stamp) -> str:
    """`file_digest`, but always from the bytes."""
    global hashed_mib
    digest = hashlib.sha256()
    # Without O_NONBLOCK, a pipe in the file's place would block for ever.
    with reading(path), open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as file:
        while True:
            chunk = file.read(_CHUNK_BYTES) if file.seekable() and stamp.size else b""
            if Stamp.of(os.fstat(file.fileno())) != stamp:
                raise changed(path)
            if not chunk:
                return digest.hexdigest()
            digest.update(chunk)
            hashed_mib += 1
