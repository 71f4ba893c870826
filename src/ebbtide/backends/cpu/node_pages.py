"""Puts each page of the weights on the memory node whose threads read it.

A page goes to the node that first touches it, so threads on each node touch theirs before anything
is loaded. That needs no call that a container forbids, and `numactl` still has the last word.
"""

import mmap
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np

from ebbtide.backends.cpu.arena import HUGE_PAGE_BYTES, Arena
from ebbtide.platform.placement import Placement
from ebbtide.types.arrays import Int64Array

_PAGES_IN_A_HUGE_ONE = HUGE_PAGE_BYTES // mmap.PAGESIZE
# A huge page that is less of one node's is made of small ones. They cost more TLB misses, but
# most of a node's ranges are far shorter than a huge page, and an expert's always are.
_LEAST_SHARE_OF_A_HUGE_PAGE = 0.9
_CHUNK_BYTES = 16 * HUGE_PAGE_BYTES
_THREADS_ON_A_NODE = 4


class Extent(NamedTuple):
    """A packed matrix, which is [strip][panel][bytes]."""

    offset: int
    num_strips: int
    num_panels: int
    num_bytes: int


class NodePages:
    def __init__(
        self, cpus: Sequence[frozenset[int]], panel_bounds: Callable[[int], Sequence[int]]
    ) -> None:
        """Node k has `cpus[k]`, and reads a matrix's panels from `panel_bounds(num_panels)[k]`."""
        self._cpus = cpus
        self._panel_bounds = cache(panel_bounds)

    def place(self, arena: Arena, matrices: Iterable[Extent]) -> None:
        """For an arena with no page yet. It leaves every page resident, and zero."""
        starts = self._range_starts(matrices)
        touchers = list(product(range(len(self._cpus)), range(_THREADS_ON_A_NODE)))
        for huge in (True, False):
            # It stays off, or the kernel would later gather two nodes' pages into a huge one.
            arena.use_huge_pages(huge)
            with ThreadPoolExecutor(len(touchers), thread_name_prefix="ebbtide-place") as threads:
                jobs = [
                    threads.submit(self._touch, arena, starts, huge, *each) for each in touchers
                ]
            for job in jobs:
                job.result()

    def _range_starts(self, matrices: Iterable[Extent]) -> Int64Array:
        """Rising offsets. Range i is read by node i % nodes, and ends where the next starts."""
        starts = []
        for offset, num_strips, num_panels, num_bytes in sorted(matrices):
            firsts = np.array(self._panel_bounds(num_panels)[:-1], np.int64)
            places = np.arange(num_strips)[:, None] * num_panels + firsts
            starts.append(offset + places.ravel() * (num_bytes // (num_strips * num_panels)))
        return np.concatenate(starts)

    def _touch(self, arena: Arena, starts: Int64Array, huge: bool, node: int, turn: int) -> None:
        size = len(arena.memory)
        with Placement(self._cpus[node]).bound():
            for first in range(turn * _CHUNK_BYTES, size, _THREADS_ON_A_NODE * _CHUNK_BYTES):
                offsets = np.arange(first, min(first + _CHUNK_BYTES, size), mmap.PAGESIZE)
                pages = offsets.reshape(-1, _PAGES_IN_A_HUGE_ONE)
                ranges = starts.searchsorted(pages + mmap.PAGESIZE // 2, "right") - 1
                is_own = ranges % len(self._cpus) == node
                if huge:
                    arena.touch(pages[is_own.mean(axis=1) >= _LEAST_SHARE_OF_A_HUGE_PAGE].ravel())
                else:
                    arena.touch(pages[is_own])  # those within a huge page stay where they are
