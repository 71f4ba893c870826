"""The prefix cache's hit rate on a Mooncake trace, beside that of a plain LRU cache of its size.

    python benchmarks/mooncake_hit_rate.py mooncake_conversation_trace.jsonl

Each hash of the trace becomes one block of 16 tokens, and there is room for a tenth of the distinct
ones. The requests go through the real scheduler and block manager, with no model.

The disk tier has room for all the blocks, which are 64 bytes each. No model takes any time here, so
each step waits for the disk to have written the last one's blocks.
"""

import argparse
import sys
import time
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path

import numpy as np

from ebbtide.bench.data.traces import read_mooncake_trace
from ebbtide.bench.offline.free_runner import VOCAB_SIZE, free_engine
from ebbtide.config.memory import CacheSettings
from ebbtide.config.scheduler import SchedulerSettings
from ebbtide.kv_cache.manager import BlockManager
from ebbtide.kv_cache.null_store import NullStore
from ebbtide.memory.disk_store import KEY_BYTES, open_disk_store
from ebbtide.memory.pages import Ledger, PageLayout, PagePool
from ebbtide.request import EngineRequest
from ebbtide.sampling_params import SamplingParams
from ebbtide.types.cache import attention_spec
from ebbtide.types.errors import EbbtideError
from ebbtide.types.sizes import GIB

BLOCK_SIZE, BLOCK_BYTES = 16, 64
SECONDS_A_TOKEN = 0.001  # as for a small model on two cores


def with_disk(num_blocks: int, **sizes: int) -> BlockManager:
    layout = PageLayout.for_blocks(BLOCK_BYTES)
    pool = PagePool(Ledger(GIB), layout, max_blocks=num_blocks)
    blocks = BlockManager([pool], [attention_spec(1, 1, 1)], NullStore(), **sizes)
    store = open_disk_store(CacheSettings(), [pool.region], [BLOCK_BYTES])
    if store is None:
        sys.exit("there is no disk")
    store.open(bytes(KEY_BYTES))
    blocks.attach_disk(store, lambda start, end: (end - start) * SECONDS_A_TOKEN, "the trace")
    return blocks


def engine_hits(
    prompts: list[tuple[int, ...]], capacity: int, make_blocks: Callable[..., BlockManager]
) -> int:
    longest = max(map(len, prompts))
    settings = SchedulerSettings()
    blocks = make_blocks(
        max(capacity, longest + 1),
        block_size=BLOCK_SIZE,
        max_slots=settings.max_num_seqs,
        max_model_len=BLOCK_SIZE * (longest + 1),
    )
    engine = free_engine(blocks, settings)
    params = SamplingParams(max_tokens=1)
    for request_id, hashes in enumerate(prompts):
        # The last token is always computed, so one more lets every block be a hit.
        tokens = np.zeros(BLOCK_SIZE * len(hashes) + 1, np.int32)
        tokens[0:-1:BLOCK_SIZE], tokens[1:-1:BLOCK_SIZE] = np.divmod(hashes, VOCAB_SIZE)
        engine.add(EngineRequest(request_id, tokens, params))
    while engine.has_work:
        engine.step()
        blocks.flush(60)
        if engine.awaits_disk:
            time.sleep(0.001)
    return engine.stats().prefix_cache_hits // BLOCK_SIZE


def lru_hits(prompts: list[tuple[int, ...]], capacity: int) -> int:
    """Counts each prompt's leading blocks that are present, and then uses all of its blocks."""
    cache: OrderedDict[int, None] = OrderedDict()
    hits = 0
    for hashes in prompts:
        hits += next((at for at, block in enumerate(hashes) if block not in cache), len(hashes))
        for block in hashes:
            cache[block] = None
            cache.move_to_end(block)
        while len(cache) > capacity:
            cache.popitem(last=False)
    return hits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("trace", type=Path)
    try:
        prompts = [entry.hash_ids for entry in read_mooncake_trace(parser.parse_args().trace)]
    except EbbtideError as error:
        sys.exit(str(error))
    total = sum(map(len, prompts))
    if not total:
        sys.exit("the trace has no hash_ids")
    capacity = len({block for hashes in prompts for block in hashes}) // 10
    print(f"{len(prompts):,} requests, {total:,} blocks, room for {capacity:,}")
    print(f"Ebbtide    {engine_hits(prompts, capacity, BlockManager.simulated) / total:.2%}")
    print(f"with disk  {engine_hits(prompts, capacity, with_disk) / total:.2%}")
    print(f"plain LRU  {lru_hits(prompts, capacity) / total:.2%}")
    print(f"unbounded  {lru_hits(prompts, total) / total:.2%}")


if __name__ == "__main__":
    main()
