"""The device's copies of the block tables and of the token table, kept current by small patches.

A slot's row changes only from the start of its next chunk on, or as a whole when the slot gets a
new sampler. So a decode step sends one entry for each sequence, however long the contexts are.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch

from ebbtide.backends.cuda.kernels.paging import LayerCache, element_type
from ebbtide.backends.cuda.kernels.patches import fill_pending, patch_table
from ebbtide.backends.cuda.transfers import Transfers
from ebbtide.types.arrays import Int32Array
from ebbtide.types.cache import KvSpec
from ebbtide.types.errors import SettingsError
from ebbtide.types.ranges import spread
from ebbtide.types.step import PENDING_TOKEN

MAX_PATCHES = 1 << 16  # sent at a time, of three words each


class DrawnTokens:
    """The tokens of the last step, which the next one uses before the host has seen them."""

    def __init__(self, max_outputs: int, max_slots: int, device: torch.device) -> None:
        self.tokens = torch.zeros(max_outputs, dtype=torch.int32, device=device)
        self._row_of_slot = np.zeros(max_slots, np.int32)

    def expect(self, output_slots: Int32Array) -> None:
        """Call it once the step's own pending tokens are dealt with. A slot's last row counts."""
        self._row_of_slot.fill(0)
        np.maximum.at(self._row_of_slot, output_slots, np.arange(len(output_slots), dtype=np.int32))

    def refer(self, tokens: Int32Array, slots: Int32Array) -> Int32Array:
        """Replaces each pending token with the reference that the patch kernels follow."""
        return np.where(tokens == PENDING_TOKEN, -1 - self._row_of_slot[slots], tokens)

    def fill(self, tokens: torch.Tensor) -> None:
        fill_pending(tokens, self.tokens)


class Mirror:
    """A table of [slots, columns] on the device."""

    def __init__(
        self,
        slots: int,
        columns: int,
        device: torch.device,
        transfers: Transfers,
        drawn: DrawnTokens,
    ) -> None:
        self.table = torch.zeros((slots, columns), dtype=torch.int32, device=device)
        self._current = np.zeros(slots, np.int32)  # how many leading columns equal the host's
        self._transfers = transfers
        self._drawn = drawn

    def invalidate(self, slots: Int32Array, first_columns: Int32Array | int) -> None:
        self._current[slots] = np.minimum(self._current[slots], first_columns)

    def extend(
        self,
        slots: Int32Array,
        stops: Int32Array,
        read: Callable[[Int32Array, Int32Array], Int32Array],
    ) -> None:
        """Makes distinct slots current up to their stops. `read` takes rows and columns."""
        starts = self._current[slots]
        run, index = spread(np.maximum(stops - starts, 0))
        for first in range(0, len(run), MAX_PATCHES):
            part = slice(first, first + MAX_PATCHES)
            rows, columns = slots[run[part]], starts[run[part]] + index[part]
            patches = np.stack([rows, columns, read(rows, columns)], axis=1, dtype=np.int32)
            patch_table(self.table, self._transfers.send(patches), self._drawn.tokens)
        self._current[slots] = np.maximum(starts, stops)


class CacheGroup:
    """A cache group's layers, and where each block lies in them."""

    def __init__(
        self,
        spec: KvSpec,
        block_size: int,
        layers: Sequence[torch.Tensor],
        dtype: torch.dtype,
    ) -> None:
        """Each layer is bytes of [pages, blocks in a page, block], and they have one shape."""
        dtype = element_type(spec, dtype)
        self._spec = spec
        self._block_size = block_size
        self._bases = [layer[0, 0].view(dtype) for layer in layers]
        num_pages, self._blocks_per_page, block_bytes = layers[0].shape
        page_bytes = layers[0].stride(0)
        # The table holds offsets, to spare the kernels a division, in a unit that fits 32 bits.
        unit_bytes = math.gcd(page_bytes, block_bytes)
        self._unit = unit_bytes // dtype.itemsize
        self._page_units, self._block_units = page_bytes // unit_bytes, block_bytes // unit_bytes
        if num_pages * self._page_units >= 2**31:
            raise SettingsError(
                f"a layer's KV cache of {num_pages * page_bytes:,} bytes is too large for blocks "
                f"of {block_bytes:,}. Raise --block-size or lower the memory limit."
            )

    def layers(self, table: torch.Tensor) -> list[LayerCache]:
        spec, block_size = self._spec, self._block_size
        return [LayerCache(spec, block_size, base, table, self._unit) for base in self._bases]

    def offsets(self, blocks: Int32Array, rows: Int32Array, columns: Int32Array) -> Int32Array:
        # Entries behind a window name no block, and are never read.
        page, place = np.divmod(np.maximum(blocks[rows, columns], 0), self._blocks_per_page)
        offsets: Int32Array = page * self._page_units + place * self._block_units
        return offsets
