"""`ebbtide bench throughput`: submits many prompts at once, and reports the share of the limit."""

import argparse
import time
from typing import Any

from ebbtide.backends.cuda.discovery import find_gpu
from ebbtide.bench import options
from ebbtide.bench.data import datasets
from ebbtide.bench.data.words import Words
from ebbtide.bench.offline.common import OfflineBench
from ebbtide.bench.offline.limits import measure_limits
from ebbtide.bench.offline.roofline import model_cost, roofline_seconds
from ebbtide.bench.offline.workloads import DEFAULT, OUTPUT_LEN_HELP, STANDARD_MODEL, WORKLOADS
from ebbtide.bench.report import results
from ebbtide.config.parsing.arguments import add_engine_arguments, read_engine_settings
from ebbtide.inputs import PromptType
from ebbtide.platform.system import default_num_threads
from ebbtide.sampling_params import SamplingParams
from ebbtide.types.errors import SettingsError

_WARM_UP_REQUESTS = 16
_WARM_UP_TOKENS = 4
_REPORT = (
    "Throughput: {requests_per_second:.2f} requests/s, {tokens_per_second:.2f} total tokens/s, "
    "{output_tokens_per_second:.2f} output tokens/s\n"
    "Total num prompt tokens:  {total_prompt_tokens}\n"
    "Total num cached tokens:  {total_cached_tokens}\n"
    "Total num output tokens:  {total_output_tokens}\n"
    "Elapsed time: {elapsed_time:.2f} s"
)

Lengths = list[tuple[int, int]]  # of each prompt and its output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = options.section(parser, "benchmark")
    add("--workload", tuple(WORKLOADS), "a standard one, which other flags override")
    add("--dataset-name", ("random", "sharegpt"), "(default: sharegpt with a path)")
    add("--dataset-path --dataset", options.path)
    add("--num-prompts", options.count, f"(default: {DEFAULT.requests})")
    add("--input-len --random-input-len", options.count, f"(default: {DEFAULT.input_len})")
    add("--output-len --random-output-len", options.count, OUTPUT_LEN_HELP)
    add("--prefix-len --random-prefix-len", options.count_or_zero, "shared tokens before a prompt")
    add("--random-range-ratio", options.Between(0, 0.999), "lengths vary by this share either way")
    add("--n", options.count, "outputs for each prompt", default=1)
    add("--temperature", float, "(default: 0, or 1 with --n above 1)", metavar="X")
    add("--backend", ("vllm", "ebbtide"), argparse.SUPPRESS)  # both mean this engine
    add("--disable-detokenize", options.SWITCH, "leave out making text")
    add("--disable-tqdm", options.SWITCH, "no progress bar")
    add("--measure-limit", options.TOGGLE, "the machine's, afterwards (default: on)", default=True)
    options.add_repeats(add)
    add("--output-json", options.path)
    add_engine_arguments(parser, default_model=STANDARD_MODEL)


def run(args: argparse.Namespace) -> int:
    settings = read_engine_settings(args)
    settings.notice_no_profile()
    if args.dataset_name == "random":
        options.refuse_unused(args, "dataset_path", "with --dataset-name random")
    elif args.dataset_path is not None:
        names = "workload input_len prefix_len random_range_ratio"
        options.refuse_unused(args, names, "with the sharegpt data set")
    elif args.dataset_name == "sharegpt":
        raise SettingsError("the sharegpt data set needs --dataset-path FILE")
    temperature = float(args.n > 1) if args.temperature is None else args.temperature

    bench = OfflineBench(args, settings, args.dataset_path)
    with bench.llm as llm:
        prompts, lengths = _workload(args, bench)
        bench.check_context(lengths)
        params = [bench.params(output_len, temperature) for _, output_len in lengths]
        # A few short requests, so that the threads have started and the scratch memory is mapped.
        short = [min(prompt_len, _WARM_UP_TOKENS) for prompt_len, _ in lengths[:_WARM_UP_REQUESTS]]
        brief = bench.params(_WARM_UP_TOKENS, temperature)
        llm.generate(bench.prompts(short), brief, use_tqdm=False)
        runs = [_time_batch(bench, prompts, params, not args.disable_tqdm)]
        while len(runs) < args.repeats:
            llm.reset_prefix_cache()  # the prompts are the same
            runs.append(_time_batch(bench, prompts, params, not args.disable_tqdm))

    result = results.with_repeats(runs, "elapsed_time")
    print(_REPORT.format_map(result))
    if times := [run["elapsed_time"] for run in result.get("repeats", ())]:
        print(f"That is the median of {len(times)} runs, of {min(times):.2f} to {max(times):.2f} s")
    if args.measure_limit and find_gpu(settings.device.device):
        print("Share of the limit: not known for a GPU")
    elif args.measure_limit:
        result |= _compare_with_limit(bench, lengths, args.n, result["elapsed_time"])
    bench.finish("throughput", result)
    return 0


def _workload(args: argparse.Namespace, bench: OfflineBench) -> tuple[list[PromptType], Lengths]:
    random, standard = bench.random, WORKLOADS.get(args.workload, DEFAULT)
    count = args.num_prompts or standard.requests
    if args.dataset_path is not None:
        words, seed = Words(bench.llm.get_tokenizer()), int(random.integers(2**63))
        asked = datasets.sharegpt_requests(words, args.dataset_path, count, args.output_len, seed)
        lengths = [(request.prompt_len, request.output_len) for request in asked]
        return [request.prompt for request in asked], lengths
    ratio, prefix_len = args.random_range_ratio or 0.0, args.prefix_len or 0
    inputs = datasets.draw_lengths(random, count, args.input_len or standard.input_len, ratio)
    outputs = datasets.draw_lengths(random, count, args.output_len or standard.output_len, ratio)
    lengths = [(prefix_len + own, output) for own, output in zip(inputs, outputs, strict=True)]
    return bench.prompts(inputs, prefix_len), lengths


def _time_batch(
    bench: OfflineBench, prompts: list[PromptType], params: list[SamplingParams], use_tqdm: bool
) -> dict[str, Any]:
    with bench.counting_drafts() as drafts:
        start = time.perf_counter()
        outputs = bench.llm.generate(prompts, params, use_tqdm=use_tqdm)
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
        **drafts,
    }


def _compare_with_limit(
    bench: OfflineBench, lengths: Lengths, choices: int, seconds: float
) -> dict[str, float]:
    threads = bench.llm.settings["num_threads"] or default_num_threads()
    limits = measure_limits(threads)
    cost = model_cost(bench.model, bench.settings.model.rounding)
    int8_ops, int4_ops = limits.int8_ops, limits.int4_ops
    rates = limits.bandwidth, limits.flops
    roofline = roofline_seconds(cost, lengths, *rates, choices, int8_ops, int4_ops)
    integer_rates, in_8_bits = {}, ""
    if cost.has_integer_weights:
        integer_rates = {"int8_ops_per_second": int8_ops, "int4_ops_per_second": int4_ops}
        in_8_bits = f"{int8_ops / 1e9:.0f} Gop/s in 8 bits, {int4_ops / 1e9:.0f} in fewer, "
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
        **integer_rates,
    }
