"""A block store with no bytes behind it, for benchmarks and tests of the bookkeeping alone."""

import numpy as np

from ebbtide.types.arrays import Int32Array


class NullStore:
    """Moves nothing, but runs out of swap after `swap_blocks` blocks as a real store would."""

    def __init__(self, swap_blocks: int = 0) -> None:
        self.free_swap_blocks = swap_blocks

    def copy(self, group: int, sources: Int32Array, targets: Int32Array) -> None:
        pass

    def swap_out(self, group: int, blocks: Int32Array) -> Int32Array | None:
        if len(blocks) > self.free_swap_blocks:
            return None
        self.free_swap_blocks -= len(blocks)
        return np.zeros_like(blocks)

    def swap_in(self, group: int, places: Int32Array, blocks: Int32Array) -> None:
        pass

    def drop(self, group: int, places: Int32Array) -> None:
        self.free_swap_blocks += len(places)
