"""Shorthands for driving a block manager as a scheduler would."""

import numpy as np

from ebbtide.kv_cache.manager import BlockManager
from ebbtide.kv_cache.null_store import NullStore
from ebbtide.memory.pages import PageLayout, PagePool
from ebbtide.types.cache import attention_spec

BLOCK = 4
# With this layout a ledger's bytes are blocks, four to a page.
UNIT_LAYOUT = PageLayout(block_bytes=1, blocks_per_page=4, page_bytes=4)


def ints(*values):
    return np.array(values, np.int32)


def specs_of(windows):
    return [attention_spec(1, 1, 1, sliding_window=window) for window in windows]


def small_manager(num_blocks, windows=(None,), **options):
    return BlockManager.simulated(
        num_blocks,
        block_size=BLOCK,
        max_slots=8,
        max_model_len=256,
        specs=specs_of(windows),
        **options,
    )


def manager_on(ledger, windows=(None,), *, layout=UNIT_LAYOUT, store=None, **pool_options):
    """A model on a shared ledger. `store` makes a block store from the pools."""
    options = {"reserve_bytes": 0, "simulated": layout is UNIT_LAYOUT, **pool_options}
    pools = [PagePool(ledger, layout, **options) for _ in windows]
    return BlockManager(
        pools,
        specs_of(windows),
        store(pools) if store else NullStore(),
        block_size=BLOCK,
        max_slots=64,
        max_model_len=1024,
    )


def prompt(name, num_blocks, extra=0):
    """Prompts of one name are prefixes of each other, and share nothing with other names."""
    return [name * 10_000 + position for position in range(num_blocks * BLOCK + extra)]


def open_slot(manager, slot, tokens, *, salt=None, max_cached=None):
    manager.tables.tokens[slot, : len(tokens)] = tokens
    max_cached = len(tokens) if max_cached is None else max_cached
    return manager.open(slot, manager.new_hashes(salt), len(tokens), max_cached)


def compute(manager, slot, tokens, **options):
    """Leaves the slot open with all the tokens committed, and returns the length of its hit."""
    hit = open_slot(manager, slot, tokens, **options)
    assert manager.reserve(slot, len(tokens))
    manager.commit(ints(slot), ints(len(tokens)))
    return hit


def serve(manager, tokens, **options):
    hit = compute(manager, 0, tokens, **options)
    manager.free(0)
    return hit


def hit_of(manager, tokens, **options):
    hit = open_slot(manager, 7, tokens, **options)
    manager.free(7)
    return hit
