"""Keeps output that nobody has read yet in unlinked private files, so that it takes no memory."""

import functools
import os
import shutil
import tempfile
from array import array
from collections.abc import Iterable, Iterator
from io import FileIO
from itertools import chain

from ebbtide.platform.system import lives_in_memory
from ebbtide.types.sizes import MIB

MAX_SPOOLED_BYTES = 8 * 2**30  # of all requests
_LEAST_FREE_DISK_BYTES = 256 * MIB
_WORD_BYTES = 4


class SpoolFolder:
    def __init__(self, path: str | None) -> None:
        """By default the temporary folder."""
        self._given = path
        self.num_bytes = 0

    @functools.cached_property
    def path(self) -> str:
        return os.path.expanduser(self._given) if self._given else tempfile.gettempdir()

    @functools.cached_property
    def _is_on_disk(self) -> bool:
        return not lives_in_memory(self.path)

    def has_room(self, num_bytes: int) -> bool:
        return (
            self._is_on_disk
            and self.num_bytes + num_bytes <= MAX_SPOOLED_BYTES
            and shutil.disk_usage(self.path).free - num_bytes >= _LEAST_FREE_DISK_BYTES
        )


class Spool:
    """One request's file, which is made when it is first needed."""

    def __init__(self, folder: SpoolFolder) -> None:
        self._folder = folder
        self._file: FileIO | None = None
        self._size = 0

    def append(self, data: bytes) -> int | None:
        """Returns the offset, or None if the data must stay in memory."""
        try:
            if not self._folder.has_room(len(data)):
                return None
            if self._file is None:
                self._file = tempfile.TemporaryFile(dir=self._folder.path, buffering=0)  # noqa: SIM115
            if os.pwrite(self._file.fileno(), data, self._size) < len(data):
                return None
        except OSError:
            return None
        self._folder.num_bytes += len(data)
        self._size += len(data)
        return self._size - len(data)

    def read(self, offset: int, num_bytes: int) -> bytes:
        assert self._file is not None
        return os.pread(self._file.fileno(), num_bytes, offset)

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
        self._folder.num_bytes -= self._size
        self._file, self._size = None, 0


class Tape:
    """32-bit words that are appended to `tail`. The earlier ones may have been moved to a spool."""

    __slots__ = ("_extents", "_spool", "is_spilled", "tail")

    def __init__(self) -> None:
        self.tail = array("i")
        self.is_spilled = False
        self._extents: array[int] | None = None  # pairs of an offset and a length, in bytes
        self._spool: Spool | None = None

    @property
    def resident_bytes(self) -> int:
        return len(self.tail) * _WORD_BYTES + len(self._extents or ()) * 8

    def batches(self, most_words: int) -> Iterable["array[int]"]:
        """If all that is appended is records, and `most_words` is whole ones, so is each batch."""
        is_one = not self.is_spilled and len(self.tail) <= most_words
        return (self.tail,) if is_one else self._read(most_words)

    def words(self) -> Iterable[int]:
        return chain.from_iterable(self._read(4096)) if self.is_spilled else self.tail

    def _read(self, most_words: int) -> Iterator["array[int]"]:
        if self._spool is not None and self._extents is not None:
            most_bytes = most_words * _WORD_BYTES
            for offset, size in zip(self._extents[::2], self._extents[1::2], strict=True):
                for start in range(0, size, most_bytes):
                    data = self._spool.read(offset + start, min(most_bytes, size - start))
                    yield array("i", data)
        for start in range(0, len(self.tail), most_words):
            yield self.tail[start : start + most_words]


def spill(tapes: list[Tape], spool: Spool) -> None:
    """Moves the tapes' tails to the spool in one write, if it has room."""
    tapes = [tape for tape in tapes if tape.tail]
    offset = spool.append(b"".join(tape.tail for tape in tapes))
    if offset is None:
        return
    for tape in tapes:
        size = len(tape.tail) * _WORD_BYTES
        if tape._extents is None:
            tape._extents, tape._spool, tape.is_spilled = array("q"), spool, True
        tape._extents.extend((offset, size))
        tape.tail = array("i")
        offset += size
