"""Where a model's cached prefixes are kept on disk: in a folder, or in a file with no name.

The work is done in csrc/cache/disk, by a reading thread and a writing one that need no GIL.
"""

import logging
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ebbtide import _blocks
from ebbtide.config.memory import CacheSettings
from ebbtide.memory.pages import PageLayout
from ebbtide.platform.system import lives_in_memory
from ebbtide.types.cache import BlockRegion, DiskStats
from ebbtide.types.errors import SettingsError

logger = logging.getLogger(__name__)

KEY_BYTES = 32


class ReadProgress(NamedTuple):
    is_done: bool
    num_good: int  # of the first blocks, which are filled and have passed their checksums
    last_base: int  # of the last of those: where it stands, if it is a recurrent state


class DiskStore:
    """The block manager's native side saves and reads through it. Only `flush` waits for disk."""

    def __init__(self, native: _blocks.DiskStore, folder: Path | None) -> None:
        """`folder` is None for a file with no name."""
        self.native = native
        self.folder = folder
        self.other_builds: Sequence[str] = ()  # the other ranks' `build_digest`, for a folder
        self._is_closed = False

    def open(self, key: bytes) -> None:
        """Takes a digest of all that the KV's bits depend on. Any thread may call it, once."""
        self.native.open(key)

    @property
    def is_opening(self) -> bool:
        """Whether it has yet to get its key, or to learn what the folder holds."""
        return not (self.native.is_open or self._is_closed)

    def progress(self, read: int, *, is_last_look: bool = False) -> ReadProgress:
        """Of a read that is not done, the rest is exact only at its last look."""
        return ReadProgress(*self.native.progress(read))

    def clear(self) -> None:
        """Nothing is found from here on. The files are deleted in the background."""
        self.native.clear()

    def flush(self, seconds: float) -> bool:
        """Waits at most that long for what is to be written or deleted. Returns if all is."""
        return self.native.flush(seconds)

    def stats(self) -> DiskStats:
        return DiskStats(*self.native.stats(), is_kept=self.folder is not None)

    def close(self) -> None:
        """What is not written yet is lost. Safe to repeat."""
        self._is_closed = True
        self.native.close()


def disk_store_bytes(cache: CacheSettings, layouts: Sequence[PageLayout]) -> int:
    """The most memory that one process's store takes: its buffers and its index."""
    block_bytes = [layout.block_bytes // layout.num_ranks for layout in layouts]
    return _blocks.DiskStore.memory_bytes(cache.disk_bytes, block_bytes) if cache.disk_bytes else 0


def open_disk_store(
    cache: CacheSettings,
    regions: Sequence[BlockRegion | _blocks.BlockMemory],
    block_bytes: Sequence[int],
    rank: int = 0,
    num_ranks: int = 1,
) -> DiskStore | None:
    """None if the tier is off, or has no disk. A folder that will not do is a SettingsError."""
    if not cache.disk_bytes:
        return None
    memories = [
        (each.memory, each.page_bytes, each.blocks_per_page)
        if isinstance(each, BlockRegion)
        else each
        for each in regions
    ]
    groups = list(zip(memories, block_bytes, strict=True))
    if cache.prefix_cache_dir:
        folder = _checked_folder(cache.prefix_cache_dir)
        native = _blocks.DiskStore(os.fsencode(folder), cache.disk_bytes, groups, rank)
        return DiskStore(native, folder)
    for place in _places_for_file(cache):
        try:
            if lives_in_memory(place):
                continue
            with tempfile.TemporaryFile(buffering=0, dir=place) as file:
                most_bytes = cache.disk_bytes // num_ranks
                return DiskStore(_blocks.DiskStore(file.fileno(), most_bytes, groups, rank), None)
        except OSError:
            continue
    logger.warning(
        "Cached prefixes stay in memory alone, since no temporary folder is on a disk and can be "
        "written to. --prefix-cache-dir names one."
    )
    return None


def _places_for_file(cache: CacheSettings) -> list[str]:
    """Many systems keep /tmp in memory, and /var/tmp on a disk."""
    places = (cache.swap_dir, os.environ.get("TMPDIR"), "/tmp", "/var/tmp")
    return [os.path.expanduser(place) for place in places if place]


def _checked_folder(given: str) -> Path:
    folder = Path(os.path.abspath(os.path.expanduser(given)))
    try:
        if not lives_in_memory(str(folder)):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
            return folder
    except (OSError, ValueError) as error:
        raise SettingsError(
            f"--prefix-cache-dir {given!r} is not a folder that can be written to "
            f"({getattr(error, 'strerror', error)}). Name one that is."
        ) from None
    raise SettingsError(
        f"--prefix-cache-dir {given!r} is on a memory file system, where its files would take "
        "memory that the limit does not count. Name a folder on a disk."
    )
