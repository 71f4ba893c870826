"""`ebbtide bench latency`: times one batch from start to end, again and again, or profiles it."""

import argparse
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import Progress

from ebbtide.bench import options
from ebbtide.bench.offline import common as offline
from ebbtide.bench.offline.workloads import STANDARD_MODEL
from ebbtide.bench.report import acceptance, results
from ebbtide.config.parsing.arguments import add_engine_arguments, read_engine_settings
from ebbtide.llm.offline import LLM
from ebbtide.sampling_params import BeamSearchParams, SamplingParams
from ebbtide.types.errors import SettingsError
from ebbtide.weights.read_files import files_read_for

PERCENTILES = (10, 25, 50, 75, 90, 99)
_DEFAULT_ITERATIONS = 30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("benchmark").add_argument
    count: dict[str, Any] = {"type": options.count, "metavar": "N"}
    add("--input-len", **count, default=32, help="(default: 32)")
    add("--output-len", **count, default=128, help="(default: 128)")
    add("--batch-size", **count, default=8, help="(default: 8)")
    add("--n", **count, default=1, help="outputs for each prompt, or the beam's width")
    add("--use-beam-search", action="store_true")
    add(
        "--num-iters-warmup",
        type=options.count_or_zero,
        metavar="N",
        default=10,
        help="(default: 10)",
    )
    add("--num-iters", **count, help=f"(default: {_DEFAULT_ITERATIONS})")
    add("--disable-detokenize", action="store_true", default=None, help="leave out making text")
    add(
        "--profile",
        action="store_true",
        help="trace one batch; time others only if --num-iters or --output-json is given",
    )
    add("--output-json", type=options.path, metavar="FILE")
    add_engine_arguments(parser, default_model=STANDARD_MODEL)


def run(args: argparse.Namespace) -> int:
    settings = acceptance.for_random_tokens(read_engine_settings(args))
    if args.use_beam_search:
        options.refuse_unused(args, "disable_detokenize", "with --use-beam-search")
    profile_folder = options.path(settings.profile.folder or ".")
    if args.profile:
        results.check_outputs([profile_folder / "trace.json"])
    elif settings.profile.folder:
        is_ours = settings.profile.profile_result_dir
        flag = "--profile-result-dir" if is_ours else "--profiler-config"
        raise SettingsError(f"{flag} does nothing without --profile. Leave it out.")
    sources = results.check_outputs([args.output_json], [args.config], files_read_for(settings))
    vocab_size = offline.describe_model(settings).vocab_size
    random = np.random.default_rng(settings.model.seed % 2**64)

    with LLM.from_settings(settings) as llm:
        offline.check_context(llm.max_model_len, [(args.input_len, args.output_len)])

        def run_batch() -> float:
            return _time_batch(args, llm, random, vocab_size)

        _repeat("Warming up", args.num_iters_warmup, run_batch)
        if args.profile:
            llm.start_profile()
            run_batch()
            llm.stop_profile()
            if not (args.num_iters or args.output_json):
                return 0
        before = acceptance.from_metrics(llm.get_metrics())
        latencies = _repeat("Timing", args.num_iters or _DEFAULT_ITERATIONS, run_batch)
        drafts = acceptance.figures(before, acceptance.from_metrics(llm.get_metrics()))

    mean = float(np.mean(latencies))
    percentiles = dict(
        zip(PERCENTILES, np.percentile(latencies, PERCENTILES).tolist(), strict=True)
    )
    print(f"Avg latency: {mean:.4f} seconds")
    for percentile, seconds in percentiles.items():
        print(f"{percentile}% percentile latency: {seconds:.4f} seconds")
    acceptance.print_report(drafts)
    if args.output_json:
        shape = ("input_len", "output_len", "batch_size", "n", "use_beam_search")
        result = {
            "model_id": settings.model.model,
            "avg_latency": mean,
            "latencies": latencies,
            "percentiles": percentiles,
            **drafts,
            **{name: getattr(args, name) for name in shape},
            "settings": llm.settings,
            results.OWN_SETTINGS_KEY: acceptance.own_settings(settings),
        }
        results.write_result(args.output_json, "latency", result, sources)
    return 0


def _time_batch(
    args: argparse.Namespace, llm: LLM, random: np.random.Generator, vocab_size: int
) -> float:
    prompts = offline.random_prompts(random, vocab_size, [args.input_len] * args.batch_size)
    start = time.perf_counter()
    if args.use_beam_search:
        llm.beam_search(prompts, BeamSearchParams(args.n, args.output_len, ignore_eos=True))
    else:
        params = SamplingParams(
            n=args.n,
            max_tokens=args.output_len,
            ignore_eos=True,
            detokenize=not args.disable_detokenize,
        )
        llm.generate(prompts, params, use_tqdm=False)
    return time.perf_counter() - start


def _repeat(description: str, times: int, run_batch: Callable[[], float]) -> list[float]:
    """The bar is drawn only between batches, so that it takes nothing from them."""
    latencies = []
    with Progress(console=Console(stderr=True), auto_refresh=False, disable=not times) as progress:
        task = progress.add_task(description, total=times)
        for _ in range(times):
            latencies.append(run_batch())
            progress.update(task, advance=1, refresh=True)
    return latencies
