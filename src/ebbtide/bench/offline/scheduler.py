"""`ebbtide bench scheduler`: what scheduling and block management cost, with no model at all."""

import argparse
import gc
import statistics
import time
from contextlib import closing
from dataclasses import asdict, dataclass

import numpy as np
from tqdm import tqdm

from ebbtide.bench import options
from ebbtide.bench.offline.free_runner import VOCAB_SIZE, free_engine
from ebbtide.bench.report.results import check_outputs, with_repeats, write_result
from ebbtide.bench.report.text import table
from ebbtide.config.scheduler import SchedulerSettings
from ebbtide.engine_core.engine import Engine
from ebbtide.kv_cache.manager import BlockManager
from ebbtide.metrics.gc_monitor import GCMonitor
from ebbtide.request import BeamSpec, EngineRequest
from ebbtide.sampling_params import SamplingParams
from ebbtide.types.cache import attention_spec
from ebbtide.types.errors import SettingsError

MAX_TOTAL_TOKENS = 100_000_000  # of all requests together: about 1 GB of tables and prompts
_COLUMNS = {
    "case": "name",
    "batch": "batch_size",
    "block": "block_size",
    "input": "input_len",
    "output": "output_len",
    "ahead": "num_lookahead_slots",
    "step us": "decode_step_us",
    "admit us": "admit_us_per_request",
    "total ms": "total_ms",
    "GCs": "gc_collections",
    "full": "gc_full_collections",
}


@dataclass(frozen=True)
class Case:
    name: str = "plain"
    batch_size: int = 256
    block_size: int = 16
    input_len: int = 1500
    output_len: int = 50
    num_lookahead_slots: int = 0
    shared_prefix_len: int = 0
    beam_width: int = 0  # the batch is then of beams, not of requests
    swaps: bool = False  # in a pool that holds the prompts and half of the outputs
    sliding_window: int | None = None
    ngrams: bool = False  # random tokens match nothing, so this is what looking for drafts costs


@dataclass(frozen=True)
class Measurement:
    total_ms: float
    decode_step_us: float | None  # the mean, once every prompt is done; None with no such step
    admit_us_per_request: float
    gc_collections: int
    gc_full_collections: int
    decode_steps: int
    preemptions: int
    cached_tokens: int


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "With none of the sizes given, runs the standard matrix."
    add = options.section(parser)
    add("--batch-size", options.whole(1, 8192), "requests at once (256)")
    add("--block-size", (16, 32, 64, 128), "tokens in a block (16)", type=int)
    add("--input-len", options.whole(1, 1 << 22), "prompt tokens (1500)")
    add("--output-len", options.whole(1, 1 << 22), "output tokens (50)")
    add("--num-lookahead-slots", options.whole(0, 1024), "positions reserved ahead (0)")
    add("--num-iters --repeats", options.repeats, "of each case; the median is shown", default=3)
    add("--output-json", options.path, "save the results")


def run(args: argparse.Namespace) -> int:
    names = ("batch_size", "block_size", "input_len", "output_len", "num_lookahead_slots")
    sizes = {name: value for name in names if (value := getattr(args, name)) is not None}
    cases = [Case(**sizes)] if sizes else standard_matrix()
    for case in cases:
        if (total := case.batch_size * (case.input_len + case.output_len)) > MAX_TOTAL_TOKENS:
            raise SettingsError(
                f"the batch has {total:,} tokens, and the most is {MAX_TOTAL_TOKENS:,}. "
                "Lower --batch-size, --input-len or --output-len."
            )
    check_outputs([args.output_json])
    measure(Case(batch_size=8, input_len=64, output_len=8))  # warms up the interpreter
    # The cases are interleaved, so that each one's spread shows how the machine drifts.
    runs = [asdict(measure(case)) for case in tqdm(cases * args.num_iters, disable=None)]
    records = [
        asdict(case) | with_repeats(runs[at :: len(cases)], "total_ms")
        for at, case in enumerate(cases)
    ]
    rows = ([record[key] for key in _COLUMNS.values()] for record in records)
    print(*table([tuple(_COLUMNS), *rows]), sep="\n")
    # The keys at the top are those of the one case, or of the matrix's default case.
    headline = records[0 if sizes else cases.index(Case())]
    write_result(args.output_json, "scheduler", {**headline, "cases": records})
    return 0


def standard_matrix() -> list[Case]:
    return [
        *(
            Case(batch_size=batch_size, block_size=block_size, num_lookahead_slots=lookahead)
            for batch_size in (8, 16, 256)
            for block_size in (16, 32, 128)
            for lookahead in (0, 5)
        ),
        Case("prefix hits", shared_prefix_len=1400),
        Case("beams", beam_width=4),
        Case("swapping", swaps=True),
        Case("sliding window", sliding_window=512),
        Case("long prompts", input_len=2000, output_len=48),
        Case("long outputs", input_len=48, output_len=2000),
        Case("n-gram lookups", ngrams=True),
    ]


def measure(case: Case) -> Measurement:
    """Admission is `add` and the steps up to the last first token; decode steps are the rest."""
    requests = _requests(case)
    engine = _engine(case)
    gc.collect()
    with closing(GCMonitor()) as watch:
        start = time.perf_counter()
        for request in requests:
            engine.add(request)
        num_started = 0
        while num_started < len(requests):
            num_started += len(engine.step().started)
        admitted = time.perf_counter()
        step_seconds = []
        while engine.has_work:
            step_start = time.perf_counter()
            engine.step()
            step_seconds.append(time.perf_counter() - step_start)
        end = time.perf_counter()
    stats = engine.stats()
    return Measurement(
        total_ms=(end - start) * 1e3,
        decode_step_us=statistics.fmean(step_seconds) * 1e6 if step_seconds else None,
        admit_us_per_request=(admitted - start) * 1e6 / len(requests),
        gc_collections=sum(watch.collections),
        gc_full_collections=watch.collections[-1],
        decode_steps=len(step_seconds),
        preemptions=stats.num_preemptions,
        cached_tokens=stats.prefix_cache_hits,
    )


def _requests(case: Case) -> list[EngineRequest]:
    count = case.batch_size // max(case.beam_width, 1)
    prompts = np.random.default_rng(0).integers(1, VOCAB_SIZE, (count, case.input_len), np.int32)
    prompts[:, : case.shared_prefix_len] = prompts[0, : case.shared_prefix_len]
    params = SamplingParams(max_tokens=case.output_len, temperature=0)
    beam = BeamSpec(case.beam_width, length_penalty=1.0) if case.beam_width else None
    return [
        EngineRequest(index, prompt, params, eos_token_ids=(0,), beam=beam)
        for index, prompt in enumerate(prompts)
    ]


def _engine(case: Case) -> Engine:
    max_model_len = case.input_len + case.output_len
    held_tokens = case.input_len + case.output_len // 2 if case.swaps else max_model_len
    num_blocks = case.batch_size * -(-held_tokens // case.block_size)
    blocks = BlockManager.simulated(
        num_blocks,
        block_size=case.block_size,
        max_slots=case.batch_size,
        max_model_len=max_model_len,
        specs=[attention_spec(1, 1, 1, case.sliding_window)],
        swap_blocks=num_blocks if case.swaps else 0,
    )
    # A budget for all the prompts at once makes every decode step one of the whole batch.
    settings = SchedulerSettings(
        max_num_seqs=case.batch_size,
        max_num_batched_tokens=case.batch_size * case.input_len,
        preemption_mode="swap" if case.swaps else "recompute",
        num_lookahead_slots=case.num_lookahead_slots,
    )
    return free_engine(blocks, settings, case.beam_width, ngrams=case.ngrams)
