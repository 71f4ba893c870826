"""`ebbtide bench throughput`: submits many prompts at once, and reports the share of the limit."""

import argparse
import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from ebbtide.backends.cuda.discovery import find_gpu
from ebbtide.bench import options
from ebbtide.bench.data import datasets
from ebbtide.bench.data.words import Words
from ebbtide.bench.offline import common as offline
from ebbtide.bench.offline.roofline import model_cost, roofline_seconds
from ebbtide.bench.offline.workloads import STANDARD_MODEL, WORKLOADS, Workload
from ebbtide.bench.report import acceptance, results
from ebbtide.config.engine import EngineSettings
from ebbtide.config.parsing.arguments import add_engine_arguments, read_engine_settings
from ebbtide.inputs import PromptType
from ebbtide.llm.offline import LLM
from ebbtide.ops import Model
from ebbtide.platform.system import default_num_threads
from ebbtide.sampling_params import SamplingParams
from ebbtide.types.errors import SettingsError
from ebbtide.weights.read_files import files_read_for

_DEFAULTS = Workload(requests=1000, input_len=1024, output_len=128)
_WARM_UP_TOKENS = 4


@dataclass(frozen=True)
class _Batch:
    prompts: list[PromptType]
    lengths: list[tuple[int, int]]  # of each prompt and its output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("benchmark").add_argument
    length: dict[str, Any] = {"type": options.count, "metavar": "N"}
    add("--workload", choices=WORKLOADS, help="a standard workload, which other flags override")
    add("--dataset-name", choices=("random", "sharegpt"), help="(default: sharegpt with a path)")
    add("--dataset-path", "--dataset", type=options.path, metavar="FILE")
    add("--num-prompts", **length, help=f"(default: {_DEFAULTS.requests})")
    add("--input-len", "--random-input-len", **length, help=f"(default: {_DEFAULTS.input_len})")
    add(
        "--output-len",
        "--random-output-len",
        **length,
        help=f"(default: {_DEFAULTS.output_len}; for sharegpt, each recorded answer's)",
    )
    add(
        "--prefix-len",
        "--random-prefix-len",
        type=options.count_or_zero,
        metavar="N",
        help="shared tokens before each prompt",
    )
    add(
        "--random-range-ratio",
        type=options.number(0, 0.999),
        metavar="X",
        help="lengths vary by this share either way",
    )
    add("--n", **length, default=1, help="outputs for each prompt")
    add("--temperature", type=float, metavar="X", help="(default: 0, or 1 with --n above 1)")
    add("--backend", choices=("vllm", "ebbtide"), help=argparse.SUPPRESS)  # both mean this engine
    add("--disable-detokenize", action="store_true", help="leave out making text")
    add("--disable-tqdm", action="store_true", help="no progress bar")
    add(
        "--measure-limit",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="measure this machine's limit afterwards, which takes seconds (default: on)",
    )
    options.add_repeats(add)
    add("--output-json", type=options.path, metavar="FILE")
    add_engine_arguments(parser, default_model=STANDARD_MODEL)


def run(args: argparse.Namespace) -> int:
    settings = read_engine_settings(args)
    settings.notice_no_profile()
    _check_dataset_flags(args)
    if args.dataset_path is None:
        settings = acceptance.for_random_tokens(settings)
    inputs = [args.config, args.dataset_path]
    sources = results.check_outputs([args.output_json], inputs, files_read_for(settings))
    model = offline.describe_model(settings)
    random = np.random.default_rng(settings.model.seed % 2**64)
    with LLM.from_settings(settings) as llm:
        if args.dataset_path is None:
            batch = _random_batch(args, random, model.vocab_size)
        else:
            batch = _sharegpt_batch(args, llm, int(random.integers(2**63)))
        offline.check_context(llm.max_model_len, batch.lengths)
        params = [_sampling_params(args, output_len) for _, output_len in batch.lengths]
        _warm_up(args, llm, batch, random, model.vocab_size)
        runs = [_time_batch(args, llm, batch, params)]
        while len(runs) < args.repeats:
            llm.reset_prefix_cache()  # the prompts are the same
            runs.append(_time_batch(args, llm, batch, params))

    result = {"model_id": settings.model.model, **results.with_repeats(runs, "elapsed_time")}
    seconds = result["elapsed_time"]
    _print_rates(result)
    if args.measure_limit and find_gpu(settings.device.device):
        print("Share of the limit: not known for a GPU")
    elif args.measure_limit:
        result |= _compare_with_limit(settings, model, batch, args.n, seconds)
    acceptance.print_report(result)
    if args.output_json:
        result["settings"] = llm.settings
        result[results.OWN_SETTINGS_KEY] = acceptance.own_settings(settings)
        results.write_result(args.output_json, "throughput", result, sources)
    return 0


def _time_batch(
    args: argparse.Namespace, llm: LLM, batch: _Batch, params: list[SamplingParams]
) -> dict[str, Any]:
    before = acceptance.from_metrics(llm.get_metrics())
    start = time.perf_counter()
    outputs = llm.generate(batch.prompts, params, use_tqdm=not args.disable_tqdm)
    seconds = time.perf_counter() - start
    prompt_tokens = sum(len(output.prompt_token_ids) for output in outputs)
    output_tokens = sum(len(choice.token_ids) for output in outputs for choice in output.outputs)
    return {
        "elapsed_time": seconds,
        "num_requests": len(outputs),
        "total_num_tokens": prompt_tokens + output_tokens,
        "total_prompt_tokens": prompt_tokens,
        "total_cached_tokens": sum(output.num_cached_tokens or 0 for output in outputs),
        "total_output_tokens": output_tokens,
        "requests_per_second": len(outputs) / seconds,
        "tokens_per_second": (prompt_tokens + output_tokens) / seconds,
        "output_tokens_per_second": output_tokens / seconds,
        **acceptance.figures(before, acceptance.from_metrics(llm.get_metrics())),
    }


def _check_dataset_flags(args: argparse.Namespace) -> None:
    if args.dataset_name == "random":
        options.refuse_unused(args, "dataset_path", "with --dataset-name random")
    elif args.dataset_path is not None:
        names = "workload input_len prefix_len random_range_ratio"
        options.refuse_unused(args, names, "with the sharegpt data set")
    elif args.dataset_name == "sharegpt":
        raise SettingsError("the sharegpt data set needs --dataset-path FILE")


def _random_batch(args: argparse.Namespace, random: np.random.Generator, vocab_size: int) -> _Batch:
    defaults = WORKLOADS.get(args.workload, _DEFAULTS)
    count = args.num_prompts or defaults.requests
    ratio, prefix_len = args.random_range_ratio or 0.0, args.prefix_len or 0
    inputs = datasets.draw_lengths(random, count, args.input_len or defaults.input_len, ratio)
    outputs = datasets.draw_lengths(random, count, args.output_len or defaults.output_len, ratio)
    lengths = [(prefix_len + own, output) for own, output in zip(inputs, outputs, strict=True)]
    return _Batch(offline.random_prompts(random, vocab_size, inputs, prefix_len), lengths)


def _sharegpt_batch(args: argparse.Namespace, llm: LLM, seed: int) -> _Batch:
    requests = datasets.sharegpt_requests(
        Words(llm.get_tokenizer()),
        args.dataset_path,
        args.num_prompts or _DEFAULTS.requests,
        output_len=args.output_len,
        seed=seed,
    )
    lengths = [(request.prompt_len, request.output_len) for request in requests]
    return _Batch([request.prompt for request in requests], lengths)


def _sampling_params(args: argparse.Namespace, output_len: int) -> SamplingParams:
    return SamplingParams(
        n=args.n,
        temperature=float(args.n > 1) if args.temperature is None else args.temperature,
        max_tokens=output_len,
        ignore_eos=True,
        detokenize=not args.disable_detokenize,
    )


def _warm_up(
    args: argparse.Namespace, llm: LLM, batch: _Batch, random: np.random.Generator, vocab_size: int
) -> None:
    """A few short requests, so that the threads have started and the scratch memory is mapped."""
    lengths = [min(prompt_len, _WARM_UP_TOKENS) for prompt_len, _ in batch.lengths[:16]]
    prompts = offline.random_prompts(random, vocab_size, lengths)
    llm.generate(prompts, _sampling_params(args, _WARM_UP_TOKENS), use_tqdm=False)


def _print_rates(result: dict[str, Any]) -> None:
    print(
        f"Throughput: {result['requests_per_second']:.2f} requests/s, "
        f"{result['tokens_per_second']:.2f} total tokens/s, "
        f"{result['output_tokens_per_second']:.2f} output tokens/s\n"
        f"Total num prompt tokens:  {result['total_prompt_tokens']}\n"
        f"Total num cached tokens:  {result['total_cached_tokens']}\n"
        f"Total num output tokens:  {result['total_output_tokens']}\n"
        f"Elapsed time: {result['elapsed_time']:.2f} s"
    )
    if times := [run["elapsed_time"] for run in result.get("repeats", ())]:
        print(f"That is the median of {len(times)} runs, of {min(times):.2f} to {max(times):.2f} s")


def _compare_with_limit(
    settings: EngineSettings, model: Model, batch: _Batch, choices: int, seconds: float
) -> dict[str, float]:
    from ebbtide.bench.offline.limits import measure_limits

    threads = settings.cpu.num_threads or default_num_threads()
    limits = measure_limits(threads)
    cost = model_cost(model, settings.model.quantization)
    int8_ops = limits.int8_ops if cost.has_integer_weights else None
    rates = limits.bandwidth, limits.flops
    roofline = roofline_seconds(cost, batch.lengths, *rates, choices, int8_ops)
    in_8_bits = f"{int8_ops / 1e9:.0f} Gop/s in 8 bits, " if int8_ops else ""
    print(
        f"Share of the limit: {roofline / seconds:.0%} (roofline {roofline:.2f} s at "
        f"{limits.bandwidth / 1e9:.1f} GB/s and {limits.flops / 1e9:.0f} GFLOP/s, "
        f"{in_8_bits}{threads} threads of {results.cpu_name()})"
    )
    return {
        "least_time": roofline,
        "share_of_limit": roofline / seconds,
        "bandwidth_bytes_per_second": limits.bandwidth,
        "flops_per_second": limits.flops,
        **({"int8_ops_per_second": int8_ops} if int8_ops else {}),
    }
