"""Prefill with Llama-3.1-8B's KV cache on the stand-in driver, which charges an A100's times.

A runner that computes nothing takes as long as 50,000 tokens a second would.
"""

import threading
from types import SimpleNamespace

import numpy as np

from ebbtide._blocks import CudaContext
from ebbtide.backends.cuda.discovery import find_gpu
from ebbtide.backends.cuda.memory import open_pools, page_layouts
from ebbtide.bench.offline.free_runner import VOCAB_SIZE, FreeRunner
from ebbtide.config.memory import CacheSettings
from ebbtide.config.scheduler import SchedulerSettings
from ebbtide.engine_core.engine import Engine
from ebbtide.kv_cache.manager import BlockManager
from ebbtide.kv_cache.null_store import NullStore
from ebbtide.request import EngineRequest, ModelLimits
from ebbtide.sampling_params import SamplingParams
from ebbtide.types.cache import attention_spec
from ebbtide.types.sizes import GIB, KIB, MIB

TOKENS_PER_SECOND = 50_000
MICROSECONDS = {"create_us": 190, "access_us": 36, "unmap_us": 26}  # for each 2 MiB
LIMIT, CONTEXT, BLOCK, SLOTS, STEP_TOKENS = 72 * GIB, 131_072, 16, 256, 8192
LOADS = {"one long prompt": [100_000], "many short prompts": [500] * 200}


class PacedRunner:
    """`spend` is told of each step's seconds as the step is collected."""

    overlaps = True

    def __init__(self, spend):
        self._spend = spend
        self._steps = []

    def submit(self, batch):
        runner = FreeRunner(SLOTS)
        runner.submit(batch)
        self._steps.append((runner, int(batch.counts.sum()) / TOKENS_PER_SECOND))

    def collect(self):
        runner, seconds = self._steps.pop(0)
        self._spend(seconds)
        return runner.collect()


def idle_engine(stand_in, ledger, spend):
    """Its reserve is ready. From here on, the driver counts this thread's time apart."""
    for name, value in {"total": 80 * GIB, "fills": 0, **MICROSECONDS}.items():
        stand_in[name] = value
    gpu, specs = find_gpu("cuda"), (attention_spec(32, 8, 128),)
    needs = SimpleNamespace(
        specs=specs,
        layouts=page_layouts(specs, [64 * KIB], 2 * MIB, BLOCK, LIMIT),
        max_blocks=None,
        static_blocks=None,
        token_budget=STEP_TOKENS,
        cache=CacheSettings(),
    )
    pools, _ = open_pools(CudaContext(gpu.driver, gpu.ordinal), needs, ledger, 80 * GIB)
    sizes = {"block_size": BLOCK, "max_slots": SLOTS, "max_model_len": CONTEXT}
    blocks = BlockManager(pools, specs, NullStore(0), **sizes)
    assert blocks.wake()
    ledger.settle()
    stand_in["watched_thread"] = threading.get_native_id()
    settings = SchedulerSettings(max_num_seqs=SLOTS, max_num_batched_tokens=STEP_TOKENS)
    limits = ModelLimits(CONTEXT, VOCAB_SIZE, SLOTS, max_logprobs=0)
    return Engine(PacedRunner(spend), blocks, settings, limits), blocks


def prefill(engine, lengths):
    random = np.random.default_rng(0)
    for number, length in enumerate(lengths):
        prompt = random.integers(VOCAB_SIZE, size=length, dtype=np.int32)
        engine.add(EngineRequest(number, prompt, SamplingParams(max_tokens=1)))
    while engine.has_work:
        engine.step()
    assert engine.stats().prompt_tokens == sum(lengths)
