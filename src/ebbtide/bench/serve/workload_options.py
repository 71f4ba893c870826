"""The flags that describe a load on a server, and the requests that they come to."""

import argparse
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

from ebbtide.bench import options
from ebbtide.bench.data import datasets, traces
from ebbtide.bench.data.datasets import SampleRequest
from ebbtide.bench.data.words import Words
from ebbtide.bench.offline import workloads
from ebbtide.bench.offline.workloads import DEFAULT
from ebbtide.types.errors import SettingsError

logger = logging.getLogger(__name__)

TRACES = tuple(traces.READERS)
OF_RANDOM_WORDS = ("random", *TRACES)
_FROM_FILES = ("sharegpt", "mt-bench", *TRACES)

# The flags that only some data sets use.
_DATASET_FLAGS = {
    "dataset_path": _FROM_FILES,
    "output_len": ("random", "sharegpt", "mt-bench"),
    "system_prompt_len": ("mt-bench",),
    "time_scale length_scale output_length_scale": TRACES,
}
# The same, of vLLM's. It passes over them, so scripts give them whatever the data set.
_VLLM_DATASET_FLAGS = {
    "input_len random_output_len random_prefix_len random_range_ratio": "random",
    "sharegpt_output_len": "sharegpt",
}


def add_dataset_flags(add: Callable[..., None]) -> None:
    count, factor = options.count, options.positive
    add("--workload", (*workloads.WORKLOADS, "chat"), "a standard one, which other flags override")
    add("--dataset-name", ("random", *_FROM_FILES), "(default: random)", type=_dataset_name)
    add("--dataset-path", options.path)
    add("--num-prompts", count, f"or conversations (default: {DEFAULT.requests}; all of mt-bench)")
    add("--input-len --random-input-len", count, f"(default: {DEFAULT.input_len})")
    add("--output-len", count, workloads.OUTPUT_LEN_HELP)
    add("--random-output-len", count, "the same, for random alone")
    add("--sharegpt-output-len", count, "the same, for sharegpt alone")
    add("--random-prefix-len", options.count_or_zero, "shared tokens before each prompt")
    add("--random-range-ratio", options.Between(0, 0.999), "lengths vary by this share either way")
    add("--system-prompt-len", options.count_or_zero, "mt-bench: tokens of one system prompt")
    add("--time-scale", factor, "traces: multiplies times, so 2 halves the rate")
    add("--length-scale", factor, "traces: multiplies prompt and output lengths")
    add("--output-length-scale", factor, "traces: a factor of their own for outputs")


def add_arrival_flags(add: Callable[..., None]) -> None:
    rate = options.positive_or_infinite
    add("--request-rate", rate, "a second (default: inf, all at once; or a trace's times)")
    add("--burstiness", rate, "1 is Poisson (default), less is burstier, inf is even")
    add("--max-concurrency", options.count, "the most open at once")


def add_goodput_flag(add: Callable[..., None]) -> None:
    meaning = "count requests that meet every target for ttft, tpot or e2el"
    add("--goodput", _goodput_target, meaning, default=[], metavar="NAME:MS", **options.LIST)


def complete(args: argparse.Namespace, sweep_rates: Sequence[float] = ()) -> None:
    """Fills in what follows from the workload, `temperature` and `ignore_eos` included."""
    if not args.stream and (streamed := [name for name, _ in args.goodput if name != "e2el"]):
        raise SettingsError(f"--goodput {streamed[0]} needs a stream; with --no-stream use e2el")
    standard = _workload_defaults(args.workload)
    if standard and args.dataset_name not in (None, standard["dataset_name"]):
        raise SettingsError(
            f"--workload {args.workload} uses the {standard['dataset_name']} data set, "
            f"not {args.dataset_name}. Leave one of the two out."
        )
    dataset = args.dataset_name or standard.get("dataset_name", "random")
    for names, users in _DATASET_FLAGS.items():
        if dataset not in users:
            options.refuse_unused(args, names, f"with --dataset-name {dataset}")
    for names, user in _VLLM_DATASET_FLAGS.items():
        if dataset != user:
            options.drop_unused(args, names, f"the data set is {dataset}")
    args.output_len = args.output_len or args.random_output_len or args.sharegpt_output_len
    options.fill_in(args, standard)
    options.fill_in(args, {"dataset_name": dataset, "ignore_eos": dataset in OF_RANDOM_WORDS})
    if dataset != "random" and args.dataset_path is None:
        raise SettingsError(f"the {dataset} data set needs --dataset-path FILE")
    rates = sweep_rates if args.request_rate is None else [args.request_rate]
    if all(map(math.isinf, rates)):
        if args.burstiness == 1:
            args.burstiness = None  # scripts pass the default along with any rate
        options.drop_unused(args, "burstiness", "there is no finite --request-rate")
    if rates:
        options.refuse_unused(args, "time_scale", "when --request-rate replaces the trace's times")


def make_requests(
    args: argparse.Namespace, words: Words, *, may_repeat: bool = True
) -> list[SampleRequest]:
    """Without `may_repeat`, a ShareGPT file with too few conversations gives what it has."""
    path, seed = args.dataset_path, args.seed
    count, output_len = args.num_prompts or DEFAULT.requests, args.output_len or DEFAULT.output_len
    if args.dataset_name == "random":
        lengths = args.input_len or DEFAULT.input_len, output_len, args.random_prefix_len or 0
        ratio = args.random_range_ratio or 0.0
        requests = datasets.random_requests(words, count, *lengths, ratio, seed)
    elif args.dataset_name == "sharegpt":
        requests = datasets.sharegpt_requests(words, path, count, args.output_len, seed, may_repeat)
    elif args.dataset_name == "mt-bench":
        system_len = args.system_prompt_len or 0
        requests = datasets.mt_bench_requests(words, path, args.num_prompts, output_len, system_len)
    else:
        entries = traces.READERS[args.dataset_name](path)
        total = len(entries)
        logger.info("replaying %d of the trace's %d requests", min(count, total), total)
        input_scale = args.length_scale or 1.0
        scales = args.time_scale or 1.0, input_scale, args.output_length_scale or input_scale
        requests = datasets.trace_requests(words, entries[:count], *scales, seed)
    return at_rate(args, requests, args.request_rate)


def at_rate(
    args: argparse.Namespace, requests: Sequence[SampleRequest], rate: float | None
) -> list[SampleRequest]:
    """With no rate, the requests keep their times."""
    if rate is None:
        return list(requests)
    return datasets.with_arrivals(requests, rate, args.burstiness or 1.0, args.seed)


def _workload_defaults(name: str | None) -> dict[str, Any]:
    if name is None:
        return {}
    greedy = {"temperature": 0.0, "ignore_eos": True}
    if name == "chat":
        return greedy | {
            "dataset_name": "mt-bench",
            "system_prompt_len": workloads.CHAT_SYSTEM_PROMPT_LEN,
            "output_len": workloads.CHAT_OUTPUT_LEN,
            "max_concurrency": workloads.CHAT_CONCURRENCY,
        }
    workload = workloads.WORKLOADS[name]
    lengths = {"input_len": workload.input_len, "output_len": workload.output_len}
    return greedy | lengths | {"dataset_name": "random", "num_prompts": workload.requests}


def _dataset_name(text: str) -> str:
    return text.lower().replace("_", "-").replace("mtbench", "mt-bench")


def _goodput_target(text: str) -> tuple[str, float]:
    name, colon, milliseconds = text.lower().partition(":")
    if not colon or name not in ("ttft", "tpot", "e2el"):
        raise options.refusal("ttft:MS, tpot:MS or e2el:MS", text)
    return name, options.Between(0, options.MAX_FACTOR)(milliseconds)
