import hashlib
import json
from collections import OrderedDict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ebbtide.kv_cache.manager import BlockHashes, BlockManager
from tests.kv_cache.driving import (
    BLOCK,
    compute,
    hit_of,
    ints,
    open_slot,
    prompt,
    serve,
    small_manager,
)


class PlainLru:
    """A cache of prefixes that serves one request at a time, and forgets tails first."""

    def __init__(self, capacity):
        self.capacity = capacity
        self.blocks = OrderedDict()

    def serve(self, names):
        hit = next((at for at, name in enumerate(names) if name not in self.blocks), len(names))
        for name in reversed(names):
            self.blocks[name] = None
            self.blocks.move_to_end(name)
        while len(self.blocks) > self.capacity:
            self.blocks.popitem(last=False)
        return hit


@pytest.mark.parametrize("block_size", [1, 15, 16, 17, 32, 128])
def test_a_blocks_hash_is_the_sha256_of_its_whole_prefix(block_size):
    manager = BlockManager.simulated(8, block_size=block_size, max_slots=1, max_model_len=512)
    tokens = np.random.default_rng(0).integers(0, 2**31, 3 * block_size, np.int32)
    manager.tables.tokens[0, : len(tokens)] = tokens
    key = bytes(range(64))
    hashes = BlockHashes(key)
    manager.open(0, hashes, len(tokens), 0)

    blocks = np.pad(tokens.reshape(3, block_size), [(0, 0), (0, -block_size % 16)])
    prefixes = [key + blocks[:end].tobytes() for end in (1, 2, 3)]
    assert hashes.digests == [hashlib.sha256(prefix).digest() for prefix in prefixes]


def test_a_block_is_hashed_once_however_often_its_sequence_is_admitted():
    manager = small_manager(8)
    hashes = manager.new_hashes()
    manager.tables.tokens[0, : 2 * BLOCK] = prompt(1, 2)
    manager.open(0, hashes, 2 * BLOCK, 0)
    manager.free(0)
    before = hashes.digests
    # Slot 1 does not hold the tokens, so hashing again would show.
    manager.open(1, hashes, 2 * BLOCK, 0)
    assert hashes.digests == before


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    capacity=st.integers(6, 40),
    requests=st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6), max_size=60),
)
def test_hits_are_those_of_a_plain_lru_cache(capacity, requests):
    manager, oracle = small_manager(capacity), PlainLru(capacity)
    for blocks in requests:
        names = [tuple(blocks[: end + 1]) for end in range(len(blocks))]
        assert serve(manager, np.repeat(blocks, BLOCK)) == oracle.serve(names) * BLOCK
    manager.check()


def test_the_mooncake_trace_hits_as_a_plain_lru_cache_does(shared_data):
    lines = (shared_data / "mooncake_conversation_trace.jsonl").read_text().splitlines()
    requests = [json.loads(line)["hash_ids"] for line in lines]
    capacity = len({name for names in requests for name in names}) // 10
    manager = BlockManager.simulated(
        capacity, block_size=16, max_slots=1, max_model_len=16 * max(map(len, requests))
    )
    oracle = PlainLru(capacity)
    hits = [serve(manager, np.repeat(names, 16)) // 16 for names in requests]
    assert hits == [oracle.serve(names) for names in requests]
    assert sum(hits) > len(requests)


def test_only_committed_full_blocks_are_hits():
    manager = small_manager(16)
    open_slot(manager, 0, prompt(1, 4))
    manager.reserve(0, 4 * BLOCK)
    assert hit_of(manager, prompt(1, 4)) == 0
    manager.commit(ints(0), ints(3 * BLOCK - 1))
    assert hit_of(manager, prompt(1, 4)) == 2 * BLOCK


def test_generated_tokens_are_hits_for_the_next_turn():
    manager = small_manager(16)
    chat = prompt(1, 5)
    compute(manager, 0, chat[:6])
    for length in range(7, len(chat) + 1):
        manager.tables.tokens[0, length - 1] = chat[length - 1]
        assert manager.reserve_many(ints(0), ints(length)) == 1
        manager.commit(ints(0), ints(length))
    manager.free(0)
    assert hit_of(manager, prompt(1, 7)) == len(chat)


def test_positions_whose_logits_are_needed_are_not_hits():
    manager = small_manager(16)
    serve(manager, prompt(1, 3))
    assert hit_of(manager, prompt(1, 3), max_cached=3 * BLOCK - 1) == 2 * BLOCK
    assert hit_of(manager, prompt(1, 3), max_cached=0) == 0


def test_the_same_block_after_another_prefix_is_no_hit():
    manager = small_manager(16)
    serve(manager, prompt(1, 1) + prompt(3, 1))
    serve(manager, prompt(2, 1))
    assert hit_of(manager, prompt(2, 1) + prompt(3, 1)) == BLOCK


def test_each_salt_has_a_cache_of_its_own():
    manager = small_manager(32)
    salts = [None, "", "a", "b", "\ud800"]
    assert [serve(manager, prompt(1, 2), salt=salt) for salt in salts] == [0] * len(salts)
    assert [serve(manager, prompt(1, 2), salt=salt) for salt in salts] == [2 * BLOCK] * len(salts)


def test_nothing_is_hashed_or_kept_with_prefix_caching_off():
    manager = small_manager(16, enable_prefix_caching=False)
    hashes = manager.new_hashes()
    manager.open(0, hashes, 2 * BLOCK, 2 * BLOCK)
    manager.reserve(0, 2 * BLOCK)
    manager.commit(ints(0), ints(2 * BLOCK))
    manager.free(0)
    assert (hashes.digests, manager.cached_blocks) == ([], 0)


def test_a_hit_is_pinned_against_eviction():
    manager = small_manager(12)
    serve(manager, prompt(1, 4))
    assert open_slot(manager, 1, prompt(1, 5)) == 4 * BLOCK
    open_slot(manager, 0, prompt(2, 9))
    assert not manager.reserve(0, 9 * BLOCK)
    assert manager.reserve(0, 8 * BLOCK)


def test_a_refusal_evicts_nothing():
    manager = small_manager(12)
    serve(manager, prompt(1, 6))
    open_slot(manager, 0, prompt(2, 13))
    assert not manager.reserve(0, 13 * BLOCK)
    assert (manager.live_blocks, manager.cached_blocks) == (0, 6)


def test_a_block_that_was_computed_twice_stands_in_for_its_evicted_twin():
    manager = small_manager(6)
    serve(manager, prompt(1, 2))
    compute(manager, 1, prompt(1, 3), max_cached=0)
    serve(manager, prompt(2, 3))
    assert hit_of(manager, prompt(1, 3)) == 0
    manager.free(1)
    assert hit_of(manager, prompt(1, 3)) == 3 * BLOCK


def test_after_a_reset_nothing_computed_before_it_is_a_hit():
    manager = small_manager(16, swap_blocks=8)
    serve(manager, prompt(1, 2))
    compute(manager, 1, prompt(2, 2))
    compute(manager, 2, prompt(3, 2))
    ticket = manager.swap_out(2)
    manager.reset_prefix_cache()
    manager.swap_in(2, ticket)
    manager.free(1)
    manager.free(2)
    assert [serve(manager, prompt(name, 2)) for name in (1, 2, 3)] == [0, 0, 0]
    assert hit_of(manager, prompt(2, 2)) == 2 * BLOCK


def test_a_waiting_request_learns_that_its_prefix_is_being_computed():
    manager = small_manager(32)

    def in_flight(tokens, **options):
        open_slot(manager, 1, tokens, **options)
        count = manager.tokens_in_flight(1)
        manager.free(1)
        return count

    open_slot(manager, 0, prompt(1, 4) + prompt(2, 2))
    assert in_flight(prompt(1, 6)) == 0  # a slot that has no blocks yet promises nothing
    manager.reserve(0, BLOCK)
    assert in_flight(prompt(1, 6)) == 4 * BLOCK
    assert in_flight(prompt(1, 4), max_cached=4 * BLOCK - 1) == 3 * BLOCK
    assert in_flight(prompt(1, 6), salt="other") == 0
    assert in_flight(prompt(3, 6)) == 0
    manager.commit(ints(0), ints(BLOCK))
    assert in_flight(prompt(1, 6)) == 3 * BLOCK
    manager.free(0)
    assert in_flight(prompt(1, 6)) == 0


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    window=st.integers(1, 20),
    num_blocks=st.integers(1, 12),
    num_evicted=st.integers(0, 12),
    max_cached=st.integers(0, 12 * BLOCK),
)
def test_a_windowed_hit_needs_only_the_blocks_in_its_window(
    window, num_blocks, num_evicted, max_cached
):
    manager = small_manager(12, windows=[window])
    serve(manager, prompt(1, num_blocks))
    # Blocks age in the order that they were given up: those behind the window, then tails first.
    behind = max(num_blocks * BLOCK - window + 1, 0) // BLOCK
    by_age = [*range(behind), *reversed(range(behind, num_blocks))]
    kept = set(by_age[num_evicted:])
    open_slot(manager, 0, [])
    assert manager.reserve(0, (12 - len(kept)) * BLOCK)

    def is_hit(length):
        seen = range(max(length - max(window - 1, 1), 0), length)
        return all(position // BLOCK in kept for position in seen)

    lengths = range(0, min(max_cached, num_blocks * BLOCK) + 1, BLOCK)
    assert hit_of(manager, prompt(1, num_blocks), max_cached=max_cached) == max(
        filter(is_hit, lengths)
    )
