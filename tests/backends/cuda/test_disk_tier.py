"""The disk tier's way to a GPU's blocks. tests/kv_cache has the tier itself."""

import hashlib
import time

import numpy as np
import pytest
import torch

from ebbtide._blocks import CudaContext
from ebbtide.config.memory import CacheSettings
from ebbtide.kv_cache.disk_tier import ReadStart
from ebbtide.memory.disk_store import open_disk_store
from ebbtide.memory.pages import Ledger
from ebbtide.types.sizes import GIB
from tests.backends.cuda.test_memory import BLOCK, Cache
from tests.kv_cache.on_disk import PATIENCE

LENGTH = 4 * BLOCK


class OnDisk:
    """A block of three layers takes several pieces, which end within its layers."""

    def __init__(self, gpu, folder):
        context = CudaContext(gpu.driver, gpu.ordinal)
        self.cache = cache = Cache(gpu, context, Ledger(GIB, background=False))
        settings, sizes = CacheSettings(prefix_cache_dir=str(folder)), [cache.layout.block_bytes]
        self.store = open_disk_store(settings, [cache.backing.block_memory()], sizes)
        cache.blocks.attach_disk(self.store, lambda start, end: PATIENCE, "the model")
        self.blocks, self.written = cache.blocks, []

    def open_store(self):
        self.store.open(hashlib.sha256().digest())
        return self.store.flush(PATIENCE)

    def compute(self):
        assert self.cache.open(0, LENGTH)
        for view in self.cache.views(0, LENGTH):
            self.written.append(torch.randint(256, view.shape, dtype=torch.uint8))
            view.copy_(self.written[-1])

    def read_again(self):
        """Returns the length of the hit, whose bytes are checked."""
        self.blocks.free(0)
        self.blocks.sleep()
        assert self.blocks.wake()
        assert self.blocks.open(0, self.blocks.new_hashes(), LENGTH + 1, LENGTH) == 0
        if self.blocks.disk.begin_read(0, 0, LENGTH + 1) is not ReadStart.BEGUN:
            return 0
        while (hit := self.blocks.disk.finish_read(0)) is None:
            time.sleep(0.001)
        for view, expected in zip(self.cache.views(0, hit), self.written, strict=False):
            assert torch.equal(view.cpu(), expected)
        return hit


@pytest.fixture
def on_disk(gpu, tmp_path):
    rig = OnDisk(gpu, tmp_path)
    yield rig
    rig.store.close()


def test_blocks_come_back_in_new_pages_though_a_copy_of_them_was_under_way(on_disk):
    """The stand-in notes a breach if the tier's stream touches what the steps' stream may."""
    on_disk.compute()
    blocks = np.ascontiguousarray(on_disk.blocks.tables.blocks[0][0, :4])
    places = on_disk.cache.store.swap_out(0, blocks)
    on_disk.cache.store.swap_in(0, places, blocks)
    assert on_disk.open_store()
    assert on_disk.read_again() == LENGTH


@pytest.mark.parametrize("call", ["cuMemcpyDtoHAsync_v2", "cuMemcpyHtoDAsync_v2"])
def test_a_copy_that_fails_is_a_miss(call, stand_in, on_disk):
    on_disk.compute()
    stand_in.fail(call, after=2)
    on_disk.open_store()
    assert on_disk.read_again() == 0
    stats = on_disk.store.stats()
    assert stats.write_failures + stats.read_failures > 0
