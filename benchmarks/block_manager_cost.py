"""What the block manager alone adds to an admission and to a decode step, on real pages.

python benchmarks/block_manager_cost.py
"""

import statistics
import time

import numpy as np

from ebbtide.kv_cache.manager import BlockManager
from ebbtide.kv_cache.null_store import NullStore
from ebbtide.memory.pages import Ledger, PageLayout, PagePool
from ebbtide.types.cache import FullAttentionSpec

BATCH, PROMPT, OUTPUT, BLOCK_SIZE = 256, 1500, 50, 16
TOKEN_BYTES = 40_960  # SmolLM2-360M's. The pages are never written, so they cost no memory.
ROUNDS = 9


def run_round(manager: BlockManager, seed: int) -> dict[str, float]:
    """Returns seconds for each kind of call."""
    tokens = manager.tables.tokens
    tokens[:] = np.random.default_rng(seed).integers(0, 49_152, tokens.shape)
    slots = np.arange(BATCH, dtype=np.int32)
    lengths = np.full(BATCH, PROMPT, np.int32)

    start = time.perf_counter()
    for slot in range(BATCH):
        manager.open(slot, manager.new_hashes(), PROMPT, PROMPT - 1)
        manager.tokens_in_flight(slot)
        if not manager.reserve(slot, PROMPT):
            raise RuntimeError("the pool is too small")
        manager.commit(slots[slot : slot + 1], lengths[:1])
    admitted = time.perf_counter()
    for _ in range(OUTPUT):
        lengths += 1
        manager.reserve_many(slots, lengths)
        manager.commit(slots, lengths)
    decoded = time.perf_counter()
    for slot in range(BATCH):
        manager.free(slot)
    return {
        "admission": (admitted - start) / BATCH,
        "decode step": (decoded - admitted) / OUTPUT,
        "free": (time.perf_counter() - decoded) / BATCH,
    }


def new_manager() -> BlockManager:
    layout = PageLayout.for_blocks(BLOCK_SIZE * TOKEN_BYTES)
    num_blocks = BATCH * -(-(PROMPT + OUTPUT) // BLOCK_SIZE)
    ledger = Ledger(layout.bytes_for(num_blocks))
    return BlockManager(
        [PagePool(ledger, layout, max_blocks=num_blocks, reserve_bytes=0)],
        [FullAttentionSpec(num_layers=32, num_kv_heads=5, head_size=64)],
        NullStore(),
        block_size=BLOCK_SIZE,
        max_slots=BATCH,
        max_model_len=PROMPT + OUTPUT,
    )


def main() -> None:
    results: dict[str, list[dict[str, float]]] = {"empty": [], "all hits": [], "evicting": []}
    for _ in range(ROUNDS):
        manager = new_manager()
        for rounds, seed in zip(results.values(), (0, 0, 1), strict=True):
            rounds.append(run_round(manager, seed))
    print(f"{BATCH} sequences of {PROMPT:,} + {OUTPUT} tokens; medians of {ROUNDS} rounds")
    for case, rounds in results.items():
        medians = {call: statistics.median(times[call] for times in rounds) for call in rounds[0]}
        print(
            f"{case:9}", *(f"  {call} {seconds * 1e6:.1f} us" for call, seconds in medians.items())
        )


if __name__ == "__main__":
    main()
