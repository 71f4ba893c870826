"""`ebbtide bench memory`: resident memory against a bursty load, elastic beside static."""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ebbtide.bench import options
from ebbtide.bench.data.datasets import SampleRequest, random_requests, trace_requests
from ebbtide.bench.data.traces import read_azure_trace, read_mooncake_trace
from ebbtide.bench.data.words import Words
from ebbtide.bench.report.results import check_outputs, check_plot, with_repeats, write_result
from ebbtide.bench.serve.load import LoadResult, Target, run_load
from ebbtide.bench.serve.local_server import local_server, sampled
from ebbtide.bench.serve.summary import summarize
from ebbtide.config.engine import EngineSettings
from ebbtide.config.parsing.arguments import add_engine_arguments, read_engine_settings
from ebbtide.types.errors import SettingsError
from ebbtide.types.sizes import MIB, format_bytes
from ebbtide.weights.read_files import files_read_for

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Without these a static cache would take the whole machine, and a short run would see no expiry.
_DEFAULT_KV_BYTES = 512 * MIB
_DEFAULT_TTL_SECONDS = 2.0
_SIZE_SETTINGS = (
    "memory_limit",
    "gpu_memory_utilization",
    "kv_cache_memory_bytes",
    "num_gpu_blocks_override",
)
_BURST_FLAGS = {"bursts": [12, 32, 6], "input_len": 300, "output_len": 48}
_TRACE_FLAGS = {"num_prompts": 100, "time_scale": 1.0, "length_scale": 1.0}
_SERVED_NAME = "bench"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    count: dict[str, Any] = {"type": options.count, "metavar": "N"}
    factor: dict[str, Any] = {"type": options.positive, "metavar": "X"}
    file: dict[str, Any] = {"type": options.path, "metavar": "FILE"}
    add("--bursts", nargs="+", **count, help="requests in each burst (default: 12 32 6)")
    add("--input-len", **count, help="mean tokens in a prompt (default: 300)")
    add("--output-len", **count, help="mean tokens in a reply (default: 48)")
    add("--trace", **file, help="replay this in place of bursts: Azure's CSV or Mooncake's JSONL")
    add("--num-prompts", **count, help="requests of the trace to replay (default: 100)")
    add("--time-scale", **factor, help="multiplies the trace's times")
    add("--length-scale", **factor, help="multiplies the trace's lengths")
    pause: dict[str, Any] = {"type": options.number(0, 3600), "default": 8.0, "metavar": "SECONDS"}
    add("--pause", **pause, help="of quiet after each burst, or after the trace (default: 8)")
    options.add_repeats(add)
    add("--plot", **file, help="draw the runs: PNG, SVG or PDF; needs the `plot` extra")
    add("--output-json", **file, help="save the figures and every sample")
    add_engine_arguments(parser, default_model=DEFAULT_MODEL)


def run(args: argparse.Namespace) -> int:
    settings = read_engine_settings(args)
    settings.notice_no_profile()
    _check_flags(args, settings)
    outputs, inputs = [args.output_json, args.plot], [args.config, args.trace]
    sources = check_outputs(outputs, inputs, files_read_for(settings))
    options.refuse_gpu(settings.device.device, "this benchmark samples the host's memory")
    served = _server_settings(settings) | {"device": "cpu"}
    bursts = _read_bursts(args, settings)
    repeats: dict[str, list[dict[str, Any]]] = {"elastic": [], "static": []}
    for _ in range(args.repeats):
        for name, measured in repeats.items():
            print(f"Running the {name} cache...", flush=True)
            flags = served | {"elastic_kv": name == "elastic"}
            measured.append(_measure(settings, flags, bursts, args.pause))
    runs = {name: with_repeats(measured, "mean_bytes") for name, measured in repeats.items()}
    print(_report(runs, args.pause))
    if args.output_json:
        names = (*(_TRACE_FLAGS if args.trace else _BURST_FLAGS), "pause")
        workload = {name: getattr(args, name) for name in names}
        result = {
            "model": settings.model.model,
            "settings": served,
            "workload": workload | {"trace": args.trace and args.trace.name},
            "runs": runs,
        }
        write_result(args.output_json, "memory", result, sources)
    if args.plot:
        from ebbtide.bench.serve.memory_plot import draw

        ttl = served["prefix_cache_ttl"]
        expiry = f"cached prefixes expire after {ttl:g} s" if ttl else "cached prefixes stay"
        draw(runs, f"{Path(settings.model.model).name}; {expiry}", args.plot, sources)
    return int(any(run["failed"] for measured in repeats.values() for run in measured))


def _check_flags(args: argparse.Namespace, settings: EngineSettings) -> None:
    used, unused = (_TRACE_FLAGS, _BURST_FLAGS) if args.trace else (_BURST_FLAGS, _TRACE_FLAGS)
    reason = "with --trace" if args.trace else "without --trace"
    options.refuse_unused(args, " ".join(unused), reason)
    for name, default in used.items():
        setattr(args, name, getattr(args, name) or default)
    for name in ("elastic_kv", "served_model_name"):
        if settings.was_set(name):
            raise SettingsError(f"this benchmark sets {name} itself. Leave it out.")
    check_plot(args.plot)


def _server_settings(settings: EngineSettings) -> dict[str, Any]:
    given = {name: value for name, value in settings.public().items() if settings.was_set(name)}
    del given["model"]
    if settings.speculation.is_default:
        given["speculative_config"] = "off"  # on random tokens a model soon loops
    if not any(name in given for name in _SIZE_SETTINGS):
        given["kv_cache_memory_bytes"] = _DEFAULT_KV_BYTES
    return {"prefix_cache_ttl": _DEFAULT_TTL_SECONDS} | given


def _read_bursts(args: argparse.Namespace, settings: EngineSettings) -> list[list[SampleRequest]]:
    words = Words.load(settings.text.tokenizer or settings.model.model)
    seed = abs(settings.model.seed)
    if args.trace:
        read = read_mooncake_trace if "json" in args.trace.suffix.lower() else read_azure_trace
        scales = {"input_scale": args.length_scale, "output_scale": args.length_scale}
        entries = read(args.trace)[: args.num_prompts]
        return [trace_requests(words, entries, time_scale=args.time_scale, seed=seed, **scales)]
    lengths = (args.input_len, args.output_len)
    return [
        random_requests(words, count, *lengths, range_ratio=0.5, seed=seed + index)
        for index, count in enumerate(args.bursts)
    ]


def _measure(
    settings: EngineSettings,
    served: dict[str, Any],
    bursts: Sequence[list[SampleRequest]],
    pause: float,
) -> dict[str, Any]:
    model = {"model": settings.model.model, "served_model_name": _SERVED_NAME}
    if settings.model.hf_token:
        model["hf_token"] = settings.model.hf_token
    outcomes, busy_seconds = [], 0.0
    with local_server([model], **served) as server, sampled(server.resident_bytes) as samples:
        start = time.perf_counter()
        target = Target(server.address, _SERVED_NAME, extra_body={"ignore_eos": True})
        time.sleep(pause / 4)
        before = server.resident_bytes()
        for requests in bursts:
            offset = time.perf_counter() - start
            load = run_load(target, requests)
            outcomes += [replace(each, start=offset + each.start) for each in load.outcomes]
            busy_seconds += load.duration
            time.sleep(pause)
        after = server.resident_bytes()
    return summarize(LoadResult(busy_seconds, outcomes)) | {
        "before_bytes": before,
        "peak_bytes": max(size for _, size in samples),
        "mean_bytes": round(statistics.fmean(size for _, size in samples)),
        "after_bytes": after,
        "resident": samples,
        "requests": [(each.start, each.start + each.latency) for each in outcomes],
    }


def _report(runs: dict[str, dict[str, Any]], pause: float) -> str:
    def milliseconds(value: float | None) -> str:
        return "-" if value is None else f"{value:,.1f} ms"

    rows: list[tuple[str, str, Callable[[Any], str]]] = [
        ("Resident before the load", "before_bytes", format_bytes),
        ("Resident at the peak", "peak_bytes", format_bytes),
        ("Resident on average", "mean_bytes", format_bytes),
        (f"Resident {pause:g} s after it", "after_bytes", format_bytes),
        ("Mean time to first token", "mean_ttft_ms", milliseconds),
        ("Mean time per output token", "mean_tpot_ms", milliseconds),
        ("Requests completed", "completed", str),
        ("Requests failed", "failed", str),
    ]
    lines = [" " * 28 + "".join(f"{name:>14}" for name in runs)]
    for label, key, show in rows:
        lines.append(f"{label:28}" + "".join(f"{show(run[key]):>14}" for run in runs.values()))
    for name, run in runs.items():
        lines += [f"{name}: {count} x {cause}" for cause, count in run["failures"].items()]
    return "\n".join(lines)
