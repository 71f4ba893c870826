"""Decode throughput at every batch size, and whether any is 5% below a smaller batch's.

    python benchmarks/batch_sweep.py [MODEL] [--quantization int4]

The weights are random. A shared machine drifts by far more than 5%, so each round times all the
sizes in turn, and a size's time is its neighbour's times the median ratio of the two. The errors
of those ratios add up along the sizes: with 15 rounds they alone can make a dip of 9%.
"""

import argparse
import time

import numpy as np

from ebbtide.backends.cpu.runner import StepShape
from ebbtide.backends.cpu.standalone import Chunk, Standalone
from ebbtide.bench import options
from ebbtide.bench.offline.timed_steps import back_contexts
from ebbtide.bench.offline.workloads import STANDARD_MODEL
from ebbtide.bench.report.results import cpu_name
from ebbtide.config.model import ModelSettings
from ebbtide.models.build import build_model
from ebbtide.platform.system import default_num_threads
from ebbtide.types.step import SamplerSpec
from ebbtide.weights.files import locate_model

MOST_DIP = 0.05


def make_rig(args):
    settings = ModelSettings(args.model, hf_overrides=args.hf_overrides, load_format="dummy")
    model = build_model(locate_model(settings, with_weights=False), settings)
    shape = StepShape(args.max_batch, args.max_batch, block_size=16, max_top_logprobs=0)
    rig = Standalone(model, default_num_threads(), shape, args.context + 1, args.quantization)
    tokens = rig.tables.tokens
    tokens[:] = np.random.default_rng(0).integers(model.vocab_size, size=tokens.shape)
    back_contexts(rig, args.context)
    return rig


def time_rounds(rig, args):
    """Seconds, as [round, batch size - 1]. Every other round goes from the largest size down."""
    chunks = [Chunk(slot, args.context, 1) for slot in range(args.max_batch)]
    sizes = range(1, args.max_batch + 1)
    batches = {size: rig.batch(chunks[:size], SamplerSpec(prompt_len=0)) for size in sizes}
    seconds = np.zeros((args.rounds, args.max_batch))
    for number in range(args.rounds):
        for size in reversed(sizes) if number % 2 else sizes:
            start = time.perf_counter()
            rig.runner.submit(batches[size])
            rig.runner.collect()
            seconds[number, size - 1] = time.perf_counter() - start
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("model", nargs="?", default=STANDARD_MODEL)
    add("--quantization", choices=("int8", "int4"))
    add("--hf-overrides", type=options.json_object, metavar="JSON")
    add("--max-batch", type=options.count, default=64)
    add("--context", type=options.count, default=176, help="the mean of the decode workload")
    add("--rounds", type=options.count, default=60)
    args = parser.parse_args()

    rig = make_rig(args)
    seconds = time_rounds(rig, args)
    rig.pool.close()
    growth = np.median(seconds[:, 1:] / seconds[:, :-1], axis=0)
    step_seconds = np.median(seconds[:, 0]) * np.cumprod([1, *growth])
    speeds = np.arange(1, args.max_batch + 1) / step_seconds
    dips = 1 - speeds / np.maximum.accumulate(speeds)

    print(f"{args.model} ({args.quantization or 'bf16'}) on {cpu_name()}, tokens a second:")
    print(", ".join(f"{size}: {speed:.0f}" for size, speed in enumerate(speeds, 1)))
    print(f"The largest dip below a smaller batch is {dips.max():.1%}, at {dips.argmax() + 1}.")
    return int(dips.max() >= MOST_DIP)


if __name__ == "__main__":
    raise SystemExit(main())
