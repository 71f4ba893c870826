"""`ebbtide bench latency`: times one batch from start to end, again and again, or profiles it."""

import argparse
import time

import numpy as np
from tqdm import trange

from ebbtide.bench import options
from ebbtide.bench.offline.common import OfflineBench
from ebbtide.bench.offline.workloads import STANDARD_MODEL
from ebbtide.bench.report.results import check_outputs
from ebbtide.config.parsing.arguments import add_engine_arguments, read_engine_settings
from ebbtide.sampling_params import BeamSearchParams
from ebbtide.types.errors import SettingsError

PERCENTILES = (10, 25, 50, 75, 90, 99)
_DEFAULT_ITERATIONS = 30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = options.section(parser, "benchmark")
    add("--input-len", options.count, default=32)
    add("--output-len", options.count, default=128)
    add("--batch-size", options.count, default=8)
    add("--n", options.count, "outputs for each prompt, or the beam's width", default=1)
    add("--use-beam-search", options.SWITCH)
    add("--num-iters-warmup", options.count_or_zero, default=10)
    add("--num-iters", options.count, f"(default: {_DEFAULT_ITERATIONS})")
    add("--disable-detokenize", options.SWITCH, "leave out making text", default=None)
    add("--profile", options.SWITCH, "trace a batch; time others if --num-iters or --output-json")
    add("--output-json", options.path)
    add_engine_arguments(parser, default_model=STANDARD_MODEL)


def run(args: argparse.Namespace) -> int:
    settings = read_engine_settings(args)
    if args.use_beam_search:
        options.refuse_unused(args, "disable_detokenize", "with --use-beam-search")
    if args.profile:
        check_outputs([options.path(settings.profile.folder or ".") / "trace.json"])
    elif settings.profile.folder:
        is_ours = settings.profile.profile_result_dir
        flag = "--profile-result-dir" if is_ours else "--profiler-config"
        raise SettingsError(f"{flag} does nothing without --profile. Leave it out.")

    bench = OfflineBench(args, settings)
    with bench.llm as llm:
        bench.check_context([(args.input_len, args.output_len)])
        for _ in trange(args.num_iters_warmup, desc="Warming up", leave=False, disable=None):
            _time_batch(args, bench)
        if args.profile:
            llm.start_profile()
            _time_batch(args, bench)
            llm.stop_profile()
            if not (args.num_iters or args.output_json):
                return 0
        with bench.counting_drafts() as drafts:
            iterations = trange(args.num_iters or _DEFAULT_ITERATIONS, desc="Timing", disable=None)
            latencies = [_time_batch(args, bench) for _ in iterations]

    mean = float(np.mean(latencies))
    percentiles = {rank: float(np.percentile(latencies, rank)) for rank in PERCENTILES}
    print(f"Avg latency: {mean:.4f} seconds")
    for percentile, seconds in percentiles.items():
        print(f"{percentile}% percentile latency: {seconds:.4f} seconds")
    figures = {"avg_latency": mean, "latencies": latencies, "percentiles": percentiles, **drafts}
    shape = ("input_len", "output_len", "batch_size", "n", "use_beam_search")
    bench.finish("latency", figures | {name: getattr(args, name) for name in shape})
    return 0


def _time_batch(args: argparse.Namespace, bench: OfflineBench) -> float:
    prompts = bench.prompts([args.input_len] * args.batch_size)
    start = time.perf_counter()
    if args.use_beam_search:
        bench.llm.beam_search(prompts, BeamSearchParams(args.n, args.output_len, ignore_eos=True))
    else:
        bench.llm.generate(prompts, bench.params(args.output_len), use_tqdm=False)
    return time.perf_counter() - start
