"""`ebbtide bench memory`: resident memory against a bursty load, elastic beside static."""

import argparse
import statistics
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ebbtide.bench import options
from ebbtide.bench.data import traces
from ebbtide.bench.data.datasets import SampleRequest, random_requests, trace_requests
from ebbtide.bench.data.words import Words
from ebbtide.bench.report.results import check_outputs, with_repeats, write_result
from ebbtide.bench.report.text import table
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
_SIZE_SETTINGS = "memory_limit gpu_memory_utilization kv_cache_memory_bytes num_gpu_blocks_override"
_BURST_FLAGS = {"bursts": [12, 32, 6], "input_len": 300, "output_len": 48}
_TRACE_FLAGS = {"num_prompts": 100, "time_scale": 1.0, "length_scale": 1.0}
_SERVED_NAME = "bench"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = options.section(parser)
    add("--bursts", options.count, "requests in each burst (default: 12 32 6)", nargs="+")
    add("--input-len", options.count, "mean tokens in a prompt (default: 300)")
    add("--output-len", options.count, "mean tokens in a reply (default: 48)")
    add("--trace", options.path, "replay this in place of bursts: Azure's CSV or Mooncake's JSONL")
    add("--num-prompts", options.count, "requests of the trace to replay (default: 100)")
    add("--time-scale", options.positive, "multiplies the trace's times")
    add("--length-scale", options.positive, "multiplies the trace's lengths")
    add("--pause", options.Duration(0, 3600), "rest after each burst, or the trace", default=8.0)
    options.add_repeats(add)
    add("--plot", options.plot, "draw the runs: PNG, SVG or PDF; needs the `plot` extra")
    add("--output-json", options.path, "save the figures and every sample")
    add_engine_arguments(parser, default_model=DEFAULT_MODEL)


def run(args: argparse.Namespace) -> int:
    settings = read_engine_settings(args)
    settings.notice_no_profile()
    used, unused = (_TRACE_FLAGS, _BURST_FLAGS) if args.trace else (_BURST_FLAGS, _TRACE_FLAGS)
    options.refuse_unused(args, " ".join(unused), f"{'with' if args.trace else 'without'} --trace")
    options.fill_in(args, used)
    served = _server_settings(settings)
    outputs, inputs = [args.output_json, args.plot], [args.config, args.trace]
    sources = check_outputs(outputs, inputs, files_read_for(settings))
    bursts = _read_bursts(args, settings)
    repeats: dict[str, list[dict[str, Any]]] = {"elastic": [], "static": []}
    for _ in range(args.repeats):
        for name, measured in repeats.items():
            print(f"Running the {name} cache...", flush=True)
            flags = served | {"elastic_kv": name == "elastic"}
            measured.append(_measure(settings, flags, bursts, args.pause))
    runs = {name: with_repeats(measured, "mean_bytes") for name, measured in repeats.items()}
    _report(runs, args.pause)
    workload = {name: getattr(args, name) for name in (*used, "pause")}
    workload["trace"] = args.trace and args.trace.name
    result = {"model": settings.model.model, "settings": served, "workload": workload, "runs": runs}
    write_result(args.output_json, "memory", result, sources)
    if args.plot:
        from ebbtide.bench.report.plots import draw_memory

        ttl = served["prefix_cache_ttl"]
        expiry = f"cached prefixes expire after {ttl:g} s" if ttl else "cached prefixes stay"
        draw_memory(runs, f"{Path(settings.model.model).name}; {expiry}", args.plot, sources)
    return int(any(run["failed"] for measured in repeats.values() for run in measured))


def _server_settings(settings: EngineSettings) -> dict[str, Any]:
    options.refuse_gpu(settings.device.device, "this benchmark samples the host's memory")
    for name in ("elastic_kv", "served_model_name"):
        if settings.was_set(name):
            raise SettingsError(f"this benchmark sets {name} itself. Leave it out.")
    given = {name: value for name, value in settings.public().items() if settings.was_set(name)}
    del given["model"]
    if settings.speculation.is_default:
        given["speculative_config"] = "off"  # on random tokens a model soon loops
    if not any(name in given for name in _SIZE_SETTINGS.split()):
        given["kv_cache_memory_bytes"] = _DEFAULT_KV_BYTES
    return {"prefix_cache_ttl": _DEFAULT_TTL_SECONDS} | given | {"device": "cpu"}


def _read_bursts(args: argparse.Namespace, settings: EngineSettings) -> list[list[SampleRequest]]:
    words = Words.load(settings.text.tokenizer or settings.model.model)
    seed = abs(settings.model.seed)
    if args.trace:
        read = traces.READERS["mooncake" if "json" in args.trace.suffix.lower() else "azure"]
        scales = args.time_scale, args.length_scale, args.length_scale
        return [trace_requests(words, read(args.trace)[: args.num_prompts], *scales, seed)]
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


def _report(runs: dict[str, dict[str, Any]], pause: float) -> None:
    def cell(key: str, value: Any) -> Any:
        if key.endswith("_ms") and value is not None:
            return f"{value:,.1f} ms"
        return format_bytes(value) if key.endswith("_bytes") else value

    labels = {
        "before_bytes": "Resident before the load",
        "peak_bytes": "Resident at the peak",
        "mean_bytes": "Resident on average",
        "after_bytes": f"Resident {pause:g} s after it",
        "mean_ttft_ms": "Mean time to first token",
        "mean_tpot_ms": "Mean time per output token",
        "completed": "Requests completed",
        "failed": "Requests failed",
    }
    rows = ([labels[key], *(cell(key, run[key]) for run in runs.values())] for key in labels)
    print(*table([("", *runs), *rows]), sep="\n")
    for name, run in runs.items():
        for cause, count in run["failures"].items():
            print(f"{name}: {count} x {cause}")
