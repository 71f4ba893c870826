"""The time that a vision tower takes for one tile, against the CPU's peak arithmetic.

    python benchmarks/image_speed.py HuggingFaceTB/SmolVLM-256M-Instruct FOLDER [--side 512]

Weights are random, so a folder needs only its config.json.
"""

import argparse
import time
from collections import Counter

import numpy as np

from ebbtide.backends.cpu.encoder.runner import CpuEncoderRunner
from ebbtide.backends.cpu.threads import Threads
from ebbtide.bench.offline.limits import measure_limits
from ebbtide.config.cpu import CpuSettings
from ebbtide.config.model import ModelSettings
from ebbtide.models.build import build_model, fetch_model
from ebbtide.ops.encoder import EncoderAttention, EncoderShape
from ebbtide.platform.system import default_num_threads


def count_operations(tower, num_rows):
    """Those of its matrices and its attention, for a tile of so many patches."""
    total = 0
    for op in tower.ops:
        per_row = sum(matrix.num_weights for matrix in op.products)
        if isinstance(op, EncoderAttention):
            per_row += 2 * op.width * num_rows
        total += 2 * per_row * num_rows // tower.rows_per_result[op]
    return total


def report(name, args, pool, peak):
    settings = ModelSettings(name, load_format="dummy", dtype="bfloat16")
    model = build_model(fetch_model(settings), settings)
    if (vision := model.vision) is None:
        raise SystemExit(f"{name} takes no images: {model.why_no_vision}.")
    unit = vision.config.pixels_per_token
    side = vision.config.tile_size or args.side // unit * unit
    pixels = np.random.default_rng(0).integers(256, size=(side, side, 3), dtype=np.uint8)
    num_rows = (side // unit) ** 2 * vision.rows_per_token
    runner = CpuEncoderRunner(vision.tower, pool, EncoderShape(num_rows, 1))
    runner.load_weights()
    times = []
    runner.start_profile()
    for _ in range(args.repeats):
        start = time.perf_counter()
        runner.start(vision.batch_of(pixels))
        vision.encoded_rows(runner.advance())
        times.append(time.perf_counter() - start)
    by_kind = Counter()
    for span in runner.stop_profile():
        by_kind[span.name] += (span.end_ns - span.start_ns) / 1e9 / sum(times)
    runner.unload_weights()
    operations = count_operations(vision.tower, num_rows)
    shares = ", ".join(f"{kind} {share:.0%}" for kind, share in by_kind.most_common(4))
    print(
        f"{name}: {side} by {side} pixels, {num_rows:,} patches, {operations / 1e9:,.0f} GFLOP in "
        f"{min(times):.2f} s, {operations / min(times) / peak:.0%} of the float peak ({shares})"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("models", nargs="+")
    add("--side", type=int, default=512, help="pixels, where the tower takes any size")
    add("--repeats", type=int, default=3)
    add("--threads", type=int, default=default_num_threads())
    args = parser.parse_args()
    peak = measure_limits(args.threads).flops
    print(f"{args.threads} threads, {peak / 1e9:.0f} GFLOP/s")
    pool = Threads(CpuSettings(args.threads)).pool
    for name in args.models:
        report(name, args, pool, peak)


if __name__ == "__main__":
    main()
