"""What elastic KV, prefix caching and n-gram drafts cost where they gain nothing.

    python benchmarks/feature_costs.py [REQUESTSxPROMPTxOUTPUT ...] [--model MODEL] [-q int8]

Each is too small for wall time to show, so the engine's thread is timed inside the code in
question, as a share of its CPU time in all the steps. The settings are a server's. Prompts are
random and so, nearly, is the output, so no prefix or n-gram comes twice. Before each burst all
pages but the reserve are given back. The figures are upper bounds:

- The block manager's whole time counts, although a static cache without prefixes needs much of it.
- The engine's thread faults in each new page that is not resident when a step first needs it. In
  real use all the threads share that work.
- Prefix caching is charged with those faults too, since it keeps pages that could be used again.

The background thread's own time is not counted. Some hypervisors take back a virtual machine's free
memory, and a fault on that costs a hundred times more. `--cold` measures that case: before each
burst it takes, and keeps, all the memory that is still quick to fault in.
"""

import argparse
import mmap
import time
from collections import Counter
from contextlib import ExitStack, closing
from unittest.mock import patch

import numpy as np

from ebbtide import SamplingParams
from ebbtide.backends.cpu.arena import HUGE_PAGE_BYTES, Arena
from ebbtide.backends.cpu.runner import CpuRunner
from ebbtide.bench.offline.workloads import STANDARD_MODEL, Workload
from ebbtide.bench.report import results
from ebbtide.config.engine import EngineSettings
from ebbtide.engine_core.core import EngineCore
from ebbtide.kv_cache.manager import BlockManager
from ebbtide.request import EngineRequest
from ebbtide.scheduler.commit import Committer
from ebbtide.scheduler.spec_decode.speculator import Speculator
from ebbtide.types.sizes import GIB, MIB

NAME = "model"
DEFAULT_BURSTS = (Workload(1, 128, 128), Workload(16, 48, 64), Workload(2, 1500, 16))
BLOCK_CALLS = (
    "hashes_for",
    "open",
    "tokens_in_flight",
    "reserve",
    "reserve_many",
    "commit",
    "free",
)
HIGHEST_TEMPERATURE = 2.0
LONG_IDLE_SECONDS = 60.0
MOST_WARM_BYTES = 4 * GIB
SLOW_PAGES_IN_A_ROW = 16
SLOW_NANOSECONDS_PER_BYTE = 0.5  # 1 ms for a huge page; the kernel alone takes a tenth of that


class Accounts:
    """The calling thread's CPU time by account. Time in a nested call goes to that call's alone."""

    def __init__(self, clock=time.thread_time_ns):
        self.nanoseconds = Counter()
        self._clock = clock
        self._nested = 0

    def timed(self, account, function):
        def timed(*args):
            outer, self._nested = self._nested, 0
            start = self._clock()
            result = function(*args)
            elapsed = self._clock() - start
            self.nanoseconds[account] += elapsed - self._nested
            self._nested = outer + elapsed
            return result

        return timed

    def share(self, *accounts):
        return sum(self.nanoseconds[each] for each in accounts) / self.nanoseconds.total()


class NewPages:
    """Touches each page just before the first step that writes to it, while it holds nothing."""

    def __init__(self, blocks, accounts):
        self.num_bytes = self.num_slow = 0
        self._accounts = accounts
        self._blocks = blocks
        self._used = set()
        self._write = accounts.timed("faults", self._write)

    def forget(self):
        self._used.clear()

    def fault_in(self, batch):
        for slot, start, count in zip(batch.slots, batch.starts, batch.counts, strict=True):
            entries = np.arange(start, start + count) // self._blocks.block_size
            for pool, table in zip(self._blocks.pools, batch.tables.blocks, strict=True):
                for page in set((table[slot, entries] // pool.layout.blocks_per_page).tolist()):
                    if (pool, page) not in self._used:
                        self._used.add((pool, page))
                        self._touch(pool.region, page)

    def _touch(self, region, page):
        before = self._accounts.nanoseconds["faults"]
        self._write(region, page)
        self.num_bytes += region.page_bytes
        elapsed = self._accounts.nanoseconds["faults"] - before
        self.num_slow += elapsed > SLOW_NANOSECONDS_PER_BYTE * region.page_bytes

    def _write(self, region, page):
        start = page * region.page_bytes
        region.memory[start : start + region.page_bytes : mmap.PAGESIZE] = 0


def take_warm_memory():
    """Returns an arena that holds it."""
    arena, num_slow = Arena(), 0
    arena.reserve(MOST_WARM_BYTES)
    for start in range(0, MOST_WARM_BYTES, HUGE_PAGE_BYTES):
        before = time.thread_time_ns()
        arena.memory[start : start + HUGE_PAGE_BYTES : mmap.PAGESIZE] = 0
        is_slow = time.thread_time_ns() - before > SLOW_NANOSECONDS_PER_BYTE * HUGE_PAGE_BYTES
        num_slow = num_slow + 1 if is_slow else 0
        if num_slow == SLOW_PAGES_IN_A_ROW:
            return arena
    raise SystemExit("this machine has no memory that is slow to fault in; leave out --cold")


def measure(core, burst, repeats, cold, random):
    """Returns the accounts, and counts of what was done."""
    accounts, model, held = Accounts(), core._model(NAME), []
    if model.blocks.has_state:
        raise SystemExit("the pages of recurrent state are not accounted for; use another model")
    pages, submit = NewPages(model.blocks, accounts), CpuRunner.submit
    fault_in = accounts.timed("measuring", pages.fault_in)

    def submit_on_resident_pages(runner, batch):
        fault_in(batch)
        submit(runner, batch)

    timed = [(BlockManager, name, "blocks") for name in BLOCK_CALLS]
    timed += [(Speculator, "extend", "drafts"), (Speculator, "commit", "drafts")]
    timed += [(Committer, "commit", "rest")]
    step, before = accounts.timed("rest", core.step), model.engine.stats()
    params = SamplingParams(
        temperature=HIGHEST_TEMPERATURE, max_tokens=burst.output_len, ignore_eos=True
    )
    with ExitStack() as undo:
        undo.enter_context(patch.object(CpuRunner, "submit", submit_on_resident_pages))
        for owner, name, account in timed:
            method = accounts.timed(account, getattr(owner, name))
            undo.enter_context(patch.object(owner, name, method))
        for _ in range(repeats):
            core.reset_prefix_cache()
            core.budget.ledger.settle(after=LONG_IDLE_SECONDS)
            if cold:
                held.append(take_warm_memory())
            pages.forget()
            size = (burst.requests, burst.input_len)
            prompts = random.integers(model.engine.limits.vocab_size, size=size, dtype=np.int32)
            for request_id, prompt in enumerate(prompts):
                core.add(NAME, EngineRequest(request_id, prompt, params))
            while core.has_work:
                step()
    del accounts.nanoseconds["measuring"]
    after = model.engine.stats()
    counts = {
        "steps": after.num_steps - before.num_steps,
        "new_bytes": pages.num_bytes,
        "slow": pages.num_slow,
        "hits": after.prefix_cache_hits - before.prefix_cache_hits,
        "drafted": after.drafts.num_draft_tokens - before.drafts.num_draft_tokens,
    }
    return accounts, counts


def describe(burst, accounts, counts):
    step_ms = accounts.nanoseconds.total() / counts["steps"] / 1e6
    return (
        f"{burst.requests} x {burst.input_len} / {burst.output_len}: "
        f"{counts['steps']} steps of {step_ms:.1f} ms, {counts['new_bytes'] // MIB} MiB of new "
        f"pages, {counts['hits']} cached tokens, {counts['drafted']} draft tokens\n"
        f"  elastic KV and prefix caching together {accounts.share('blocks', 'faults'):.2%}: "
        f"block manager {accounts.share('blocks'):.2%}, "
        f"page faults {accounts.share('faults'):.2%} ({counts['slow']} slow ones)\n"
        f"  n-gram drafts {accounts.share('drafts'):.2%}"
    )


def parse_burst(text):
    return Workload(*map(int, text.split("x")))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("bursts", nargs="*", type=parse_burst, default=DEFAULT_BURSTS)
    add("--model", default=STANDARD_MODEL)
    add("-q", "--quantization")
    add("--num-threads", type=int)
    add("--repeats", type=int, default=3, help="of each burst")
    add("--cold", action="store_true", help="use only memory that the hypervisor must supply")
    args = parser.parse_args()

    settings = EngineSettings.from_keywords(
        args.model, device="cpu", quantization=args.quantization, num_threads=args.num_threads
    )
    random = np.random.default_rng(0)
    with closing(EngineCore(settings, serving=True)) as core:
        core.add_model(NAME, settings)
        print(f"{args.model}, {core.plan.num_threads} threads of {results.cpu_name()}")
        measure(core, Workload(1, 16, 4), 1, False, random)
        for burst in args.bursts:
            measured = measure(core, burst, args.repeats, args.cold, random)
            print(describe(burst, *measured), flush=True)


if __name__ == "__main__":
    main()
