"""A block manager with a disk tier, whose blocks hold bytes that only their tokens could give."""

import hashlib
import time

import numpy as np

from ebbtide.config.memory import CacheSettings
from ebbtide.kv_cache.disk_tier import ReadStart
from ebbtide.kv_cache.manager import BlockManager
from ebbtide.kv_cache.null_store import NullStore
from ebbtide.memory.disk_store import open_disk_store
from ebbtide.memory.pages import Ledger, PageLayout, PagePool
from ebbtide.types.sizes import GIB
from tests.kv_cache.driving import BLOCK, ints, open_slot, specs_of

PATIENCE = 60.0
SECTOR = 4096  # of the format: a segment's head is one, and a record is whole ones


def attach_disk(blocks, pools, block_bytes, folder=None, most_bytes=GIB, key=b"k", cost=PATIENCE):
    """By default computing takes so long that all is read, and no read is given up."""
    cache = CacheSettings(
        prefix_cache_dir=folder and str(folder), prefix_cache_disk_space=most_bytes / GIB
    )
    store = open_disk_store(cache, [pool.region for pool in pools], block_bytes)
    blocks.attach_disk(store, lambda start, end: cost, "the model")
    if key is not None:
        store.open(hashlib.sha256(key).digest())
        assert store.flush(PATIENCE)
    return store


def segments(folder):
    return sorted(folder.glob("*.kv"))


class Rig:
    def __init__(self, folder=None, block_bytes=1000, windows=(None,), num_blocks=64, **options):
        self.block_bytes = block_bytes
        self.windows = windows
        self.ledger = Ledger(GIB, background=False)
        layout = PageLayout.for_blocks(block_bytes)
        pools = [
            PagePool(self.ledger, layout, max_blocks=num_blocks, reserve_bytes=0, ttl=600)
            for _ in windows
        ]
        self.blocks = BlockManager(
            pools, specs_of(windows), NullStore(), block_size=BLOCK, max_slots=8, max_model_len=4096
        )
        self.store = attach_disk(self.blocks, pools, [block_bytes] * len(pools), folder, **options)
        self.disk = self.blocks.disk

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.store.close()

    def serve(self, tokens, **options):
        """Returns the length of the hit, whose every byte has been checked."""
        hit = self.look_up(0, tokens, **options)
        self.compute(0, tokens, hit)
        self.blocks.free(0)
        return hit

    def hit_of(self, tokens, **options):
        hit = self.look_up(0, tokens, **options)
        self.blocks.free(0)
        return hit

    def look_up(self, slot, tokens, **options):
        hit = open_slot(self.blocks, slot, tokens, **options)
        if self.disk.begin_read(slot, hit, len(tokens)) is ReadStart.BEGUN:
            hit = self.finish_read(slot)
        self.verify(slot, tokens, hit)
        return hit

    def finish_read(self, slot):
        while (hit := self.disk.finish_read(slot)) is None:
            time.sleep(0.0002)
        return hit

    def verify(self, slot, tokens, hit):
        for group, window in enumerate(self.windows):
            first = max(hit - window + 1, 0) // BLOCK if window else 0
            for entry in range(first, hit // BLOCK):
                expected = self._bytes_for(group, tokens, entry)
                assert self._memory_of(slot, group, entry).tobytes() == expected, "a wrong block"
        self.blocks.check()

    def compute(self, slot, tokens, hit):
        assert self.blocks.reserve(slot, len(tokens))
        for group in range(len(self.windows)):
            for entry in range(hit // BLOCK, len(tokens) // BLOCK):
                content = self._bytes_for(group, tokens, entry)
                self._memory_of(slot, group, entry)[:] = np.frombuffer(content, np.uint8)
        self.blocks.commit(ints(slot), ints(len(tokens)))

    def expire(self):
        """All that is cached leaves memory, once the disk has had its time."""
        self.store.flush(PATIENCE)
        self.ledger.settle(1e4)
        assert self.blocks.cached_blocks == 0

    def _bytes_for(self, group, tokens, entry):
        prefix = repr((group, tokens[: (entry + 1) * BLOCK]))
        return hashlib.shake_128(prefix.encode()).digest(self.block_bytes)

    def _memory_of(self, slot, group, entry):
        region = self.blocks.pools[group].region
        page, place = divmod(self.blocks.tables.blocks[group][slot, entry], region.blocks_per_page)
        start = int(page) * region.page_bytes + int(place) * self.block_bytes
        return region.memory[start : start + self.block_bytes]
