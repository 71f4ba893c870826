"""Memory at a fixed address, laid out before it exists, that can be given back and used again.

The recorded step holds addresses, so weights and scratch must return to where they were.
"""

import contextlib
import mmap
from functools import cached_property

import numpy as np

from ebbtide.types.arrays import ByteArray, Int64Array
from ebbtide.types.sizes import round_up

HUGE_PAGE_BYTES = 2 << 20
_ALIGNMENT = 128
# A call holds the GIL, and another thread may have a step to run.
_RELEASED_AT_ONCE = 64 << 20


class Arena:
    """Reserve the parts first. The address space is mapped at the first use of `memory`."""

    def __init__(self) -> None:
        self._size = 0

    def reserve(self, num_bytes: int) -> int:
        """Returns the offset of a new part."""
        offset = self._size
        self._size += round_up(num_bytes, _ALIGNMENT)
        return offset

    @property
    def resident_bytes(self) -> int:
        """What it takes when all of it has been touched."""
        return round_up(self._size, HUGE_PAGE_BYTES)

    @cached_property
    def _mapping(self) -> mmap.mmap:
        # Python's default is a shared mapping, of which MADV_DONTNEED would free nothing.
        mapping = mmap.mmap(-1, self.resident_bytes + HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):  # a kernel built without huge pages
            mapping.madvise(mmap.MADV_HUGEPAGE)
        return mapping

    @cached_property
    def memory(self) -> ByteArray:
        """Zeros until written."""
        whole = np.frombuffer(self._mapping, np.uint8)
        start = -whole.ctypes.data % HUGE_PAGE_BYTES
        return whole[start : start + self.resident_bytes]

    @cached_property
    def address(self) -> int:
        return self.memory.ctypes.data

    def use_huge_pages(self, wanted: bool) -> None:
        """For pages that are not yet resident. At first it is on."""
        with contextlib.suppress(OSError):
            self._mapping.madvise(mmap.MADV_HUGEPAGE if wanted else mmap.MADV_NOHUGEPAGE)

    def touch(self, offsets: Int64Array) -> None:
        """Makes the pages at these offsets resident, before anything is written to them."""
        self.memory[offsets] = 0

    def release(self) -> None:
        """Gives the pages back. They read as zeros again."""
        first = self.address - np.frombuffer(self._mapping, np.uint8).ctypes.data
        for start in range(first, first + self.resident_bytes, _RELEASED_AT_ONCE):
            self._mapping.madvise(mmap.MADV_DONTNEED, start, _RELEASED_AT_ONCE)
