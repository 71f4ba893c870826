"""The flags that describe a load on a server, and the requests that they come to."""

import argparse
import logging
import math
from collections.abc import Sequence
from typing import Any

from ebbtide.bench import options
from ebbtide.bench.data import datasets, traces
from ebbtide.bench.data.datasets import SampleRequest
from ebbtide.bench.data.words import Words
from ebbtide.bench.offline import workloads
from ebbtide.types.errors import SettingsError

logger = logging.getLogger(__name__)

TRACES = ("azure", "mooncake")
OF_RANDOM_WORDS = ("random", *TRACES)
DEFAULT_NUM_PROMPTS = 1000
DEFAULT_INPUT_LEN = 1024
DEFAULT_OUTPUT_LEN = 128

# The flags that only some data sets use.
_DATASET_FLAGS = {
    "dataset_path": ("sharegpt", "mt-bench", *TRACES),
    "output_len": ("random", "sharegpt", "mt-bench"),
    "system_prompt_len": ("mt-bench",),
    "time_scale length_scale output_length_scale": TRACES,
}
# The same, of vLLM's. It passes over them, so scripts give them whatever the data set.
_VLLM_DATASET_FLAGS = {
    "input_len random_output_len random_prefix_len random_range_ratio": "random",
    "sharegpt_output_len": "sharegpt",
}


def add_dataset_flags(add: Any) -> None:
    length = {"type": options.count, "metavar": "N"}
    optional_length = {"type": options.count_or_zero, "metavar": "N"}
    factor = {"type": options.positive, "metavar": "X"}
    add(
        "--workload",
        choices=(*workloads.WORKLOADS, "chat"),
        help="a standard workload, whose settings other flags override",
    )
    add(
        "--dataset-name",
        type=lambda text: text.lower().replace("_", "-").replace("mtbench", "mt-bench"),
        choices=("random", "sharegpt", "mt-bench", *TRACES),
        help="(default: random)",
    )
    add("--dataset-path", type=options.path, metavar="FILE")
    add(
        "--num-prompts",
        **length,
        help=f"requests or conversations (default: {DEFAULT_NUM_PROMPTS}; all of mt-bench)",
    )
    add("--input-len", "--random-input-len", **length, help=f"(default: {DEFAULT_INPUT_LEN})")
    add(
        "--output-len",
        **length,
        help=f"(default: {DEFAULT_OUTPUT_LEN}; for sharegpt, each recorded answer's)",
    )
    add("--random-output-len", **length, help="the same, for random alone")
    add("--sharegpt-output-len", **length, help="the same, for sharegpt alone")
    add("--random-prefix-len", **optional_length, help="shared tokens before each prompt")
    add(
        "--random-range-ratio",
        type=options.number(0, 0.999),
        metavar="X",
        help="lengths vary by this share either way",
    )
    add("--system-prompt-len", **optional_length, help="mt-bench: tokens of one system prompt")
    add("--time-scale", **factor, help="traces: multiplies times, so 2 halves the rate")
    add("--length-scale", **factor, help="traces: multiplies prompt and output lengths")
    add("--output-length-scale", **factor, help="traces: a factor of their own for outputs")


def add_arrival_flags(add: Any) -> None:
    rate = {"type": options.positive_or_infinite, "metavar": "X"}
    add("--request-rate", **rate, help="a second (default: inf, all at once; or a trace's times)")
    add("--burstiness", **rate, help="1 is Poisson (default), less is burstier, inf is even")
    add("--max-concurrency", type=options.count, metavar="N", help="the most open at once")


def add_goodput_flag(add: Any) -> None:
    add(
        "--goodput",
        type=_goodput_target,
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME:MS",
        help="count requests that meet every target for ttft, tpot or e2el",
    )


def complete(args: argparse.Namespace, sweep_rates: Sequence[float] = ()) -> None:
    """Fills in what follows from the workload, `temperature` and `ignore_eos` included."""
    if not args.stream and (streamed := [name for name, _ in args.goodput if name != "e2el"]):
        raise SettingsError(f"--goodput {streamed[0]} needs a stream; with --no-stream use e2el")
    own_output_len = args.output_len
    defaults = _workload_defaults(args.workload)
    if defaults and args.dataset_name not in (None, defaults["dataset_name"]):
        raise SettingsError(
            f"--workload {args.workload} uses the {defaults['dataset_name']} data set, "
            f"not {args.dataset_name}. Leave one of the two out."
        )
    for name, value in defaults.items():
        if getattr(args, name) is None:
            setattr(args, name, value)
    dataset = args.dataset_name = args.dataset_name or "random"
    for names, users in _DATASET_FLAGS.items():
        if dataset not in users:
            options.refuse_unused(args, names, f"with --dataset-name {dataset}")
    for names, user in _VLLM_DATASET_FLAGS.items():
        if dataset != user:
            options.drop_unused(args, names, f"the data set is {dataset}")
    args.output_len = (
        own_output_len or args.random_output_len or args.sharegpt_output_len or args.output_len
    )
    if dataset != "random" and args.dataset_path is None:
        raise SettingsError(f"the {dataset} data set needs --dataset-path FILE")
    rates = sweep_rates if args.request_rate is None else [args.request_rate]
    if all(map(math.isinf, rates)):
        if args.burstiness == 1:
            args.burstiness = None  # scripts pass the default along with any rate
        options.drop_unused(args, "burstiness", "there is no finite --request-rate")
    if rates:
        options.refuse_unused(args, "time_scale", "when --request-rate replaces the trace's times")
    if args.ignore_eos is None:
        args.ignore_eos = dataset in OF_RANDOM_WORDS


def make_requests(
    args: argparse.Namespace, words: Words, *, may_repeat: bool = True
) -> list[SampleRequest]:
    """Without `may_repeat`, a ShareGPT file with too few conversations gives what it has."""
    count = args.num_prompts or DEFAULT_NUM_PROMPTS
    output_len = args.output_len or DEFAULT_OUTPUT_LEN
    if args.dataset_name == "random":
        requests = datasets.random_requests(
            words,
            count,
            args.input_len or DEFAULT_INPUT_LEN,
            output_len,
            prefix_len=args.random_prefix_len or 0,
            range_ratio=args.random_range_ratio or 0.0,
            seed=args.seed,
        )
    elif args.dataset_name == "sharegpt":
        requests = datasets.sharegpt_requests(
            words,
            args.dataset_path,
            count,
            output_len=args.output_len,
            seed=args.seed,
            may_repeat=may_repeat,
        )
    elif args.dataset_name == "mt-bench":
        requests = datasets.mt_bench_requests(
            words,
            args.dataset_path,
            args.num_prompts,
            output_len,
            system_prompt_len=args.system_prompt_len or 0,
        )
    else:
        requests = _replay(args, words, count)
    return at_rate(args, requests, args.request_rate)


def at_rate(
    args: argparse.Namespace, requests: list[SampleRequest], rate: float | None
) -> list[SampleRequest]:
    """With no rate, the requests keep their times."""
    if rate is None:
        return requests
    return datasets.with_arrivals(requests, rate, args.burstiness or 1.0, args.seed)


def _replay(args: argparse.Namespace, words: Words, count: int) -> list[SampleRequest]:
    read = traces.read_azure_trace if args.dataset_name == "azure" else traces.read_mooncake_trace
    entries = read(args.dataset_path)
    logger.info("replaying %d of the trace's %d requests", min(count, len(entries)), len(entries))
    return datasets.trace_requests(
        words,
        entries[:count],
        time_scale=args.time_scale or 1.0,
        input_scale=args.length_scale or 1.0,
        output_scale=args.output_length_scale or args.length_scale or 1.0,
        seed=args.seed,
    )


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


def _goodput_target(text: str) -> tuple[str, float]:
    name, colon, milliseconds = text.lower().partition(":")
    if not colon or name not in ("ttft", "tpot", "e2el"):
        raise argparse.ArgumentTypeError(f"must be ttft:MS, tpot:MS or e2el:MS, not {text!r}")
    return name, options.number(0, options.MAX_FACTOR)(milliseconds)
