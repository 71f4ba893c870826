"""`ebbtide bench kernels`: each kernel's time inside real steps, beside what the machine allows.

Timing kernels in a step, and not alone, keeps their weights as cold as they are in use.
"""

import argparse
from collections.abc import Iterator
from dataclasses import asdict
from statistics import median

import numpy as np

from ebbtide.backends.cpu.standalone import Chunk, Standalone
from ebbtide.backends.cpu.threads import engine_num_threads
from ebbtide.bench import options
from ebbtide.bench.offline import timed_steps
from ebbtide.bench.offline.limits import Limits, describe, measure_limits
from ebbtide.bench.offline.roofline import ModelCost, model_cost
from ebbtide.bench.report.results import check_outputs, write_result
from ebbtide.bench.report.text import table
from ebbtide.config.model import ModelSettings
from ebbtide.types.errors import SettingsError
from ebbtide.types.step import SamplerSpec
from ebbtide.weights.read_files import files_of_model

_DECODES = [1, 2, 4, 8, 16, 32, 64]
_PREFILLS = [128, 2048]
_COLUMNS = {
    "products": ("linear", "gated linear", "experts", "latent projections"),
    "attention": ("attention",),
    "recurrence": ("convolution", "recurrence", "gated norm"),
    "output head": ("output head",),
    "norm": ("norm", "to activations"),
    "RoPE, cache": ("rope angles", "rope and cache write"),
    "embed": ("embed", "output rows"),
    "sampling": ("sampling",),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    timed_steps.add_arguments(parser)
    add, rows = options.section(parser), options.whole(1, timed_steps.MAX_ROWS)
    add("--decode", rows, "sequences in a step (default: %(default)s)", nargs="*", default=_DECODES)
    meaning = f"tokens in a step (default: {_PREFILLS}, within the context)"
    add("--prefill", rows, meaning, nargs="*")
    add("--repeats", options.count, "of each step", default=5)
    add("--num-threads", options.whole(1, 1024))
    add("--output-json", options.path, "save the result")


def run(args: argparse.Namespace) -> int:
    check_outputs([args.output_json], kept_files=files_of_model(args.model))
    model = timed_steps.build(args)
    prefills = args.prefill
    if prefills is None:
        prefills = [min(size, model.max_position_embeddings) for size in _PREFILLS]
    context = max([args.context + 1, *prefills])
    if context > model.max_position_embeddings:
        raise SettingsError(
            f"a step would reach token {context:,}, and the context of {args.model} is "
            f"{model.max_position_embeddings:,}. Lower --prefill or --context."
        )
    steps = {
        f"decode {size}": [Chunk(slot, args.context, 1) for slot in range(size)]
        for size in args.decode
    }
    steps |= {f"prefill {size}": [Chunk(0, 0, size)] for size in prefills}
    num_threads = args.num_threads or engine_num_threads()
    limits = measure_limits(num_threads)

    max_tokens, max_slots = max([1, *args.decode, *prefills]), max([1, *args.decode])
    rig = timed_steps.make_rig(model, args, num_threads, max_tokens, max_slots, context)
    sampler = timed_steps.sampler_of(args)
    cost = model_cost(model, ModelSettings(quantization=args.quantization).rounding)
    repeats = {name: _time_step(rig, step, sampler, args.repeats) for name, step in steps.items()}
    seconds = {
        name: {kind: median(run[kind] for run in runs) for kind in runs[0]}
        for name, runs in repeats.items()
    }
    roofline = {name: step_roofline(cost, step, limits) for name, step in steps.items()}
    print(f"{rig.runner.instruction_set} kernels on {num_threads} threads: {describe(limits)}")
    titles = [title for title in _COLUMNS if title != "recurrence" or cost.state_operations]
    rows = ([name, *_cells(titles, seconds[name], roofline[name])] for name in steps)
    print(*table([("step", *titles), *rows]), sep="\n")
    print("Milliseconds a step, and the share of the limit.")
    result = {
        "model_id": args.model,
        "quantization": args.quantization,
        **timed_steps.number_types(model),
        "limits": asdict(limits),
        "seconds": seconds,
        "least_seconds": roofline,
        "repeats": repeats,
        "num_threads": num_threads,
        "instruction_set": rig.runner.instruction_set,
        "context": args.context,
        "sample": args.sample,
        "hf_overrides": args.hf_overrides,
    }
    write_result(args.output_json, "kernels", result)
    return 0


def _time_step(
    rig: Standalone, chunks: list[Chunk], sampler: SamplerSpec, repeats: int
) -> list[dict[str, float]]:
    """The seconds of each kind of op, in each repeat."""
    batch = rig.batch(chunks, sampler)
    runs = []
    for _ in range(repeats):
        rig.runner.start_profile()
        rig.runner.submit(batch)
        rig.runner.collect()
        runs.append(timed_steps.seconds_by_kind(rig.runner.stop_profile()))
    return runs


def step_roofline(cost: ModelCost, chunks: list[Chunk], limits: Limits) -> dict[str, float]:
    """For the kinds of op that arithmetic or bandwidth bounds."""

    def bound(arithmetic_seconds: float, num_bytes: float) -> float:
        return max(arithmetic_seconds, num_bytes / limits.bandwidth)

    in_body, in_head = cost.seconds_per_weight(limits.flops, limits.int8_ops, limits.int4_ops)
    num_tokens = sum(chunk.length for chunk in chunks)
    head_bytes = cost.head * cost.head_bytes_per_weight
    roofline = {"output head": bound(len(chunks) * cost.head * in_head, head_bytes)}
    roofline["attention"] = 0.0
    for layer in cost.layers:
        for chunk in chunks:
            end = chunk.start + chunk.length
            first = end - 1 if layer.outputs_only else chunk.start
            seen = np.minimum(np.arange(first, end) + 1, layer.window or end)
            operations = layer.operations * int(seen.sum())
            roofline["attention"] += bound(
                operations / limits.flops, layer.kv_bytes * int(seen[-1])
            )
    if cost.state_operations:
        rates = limits.bandwidth, limits.flops
        roofline["recurrence"] = sum(
            cost.recurrence_seconds(each.length, *rates) for each in chunks
        )
    step_bytes = cost.step_bytes(np.array([num_tokens], np.float64)).item()
    weights_met = num_tokens * (cost.body - cost.tail) + len(chunks) * cost.tail
    roofline["products"] = bound(weights_met * in_body, step_bytes - head_bytes)
    return roofline


def _cells(
    titles: list[str], seconds: dict[str, float], roofline: dict[str, float]
) -> Iterator[str]:
    for title in titles:
        spent = sum(seconds.get(kind, 0) for kind in _COLUMNS[title])
        share = f" {roofline[title] / spent:4.0%}" if title in roofline else ""
        yield f"{1000 * spent:.2f}{share}"
