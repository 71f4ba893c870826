"""`ebbtide bench scaling`: a decoding step by number of threads.

Up to this machine's cores it is measured. For any number it is also cut as that many threads would
cut it, timed one task at a time, and replayed on a simulated machine.
"""

import argparse
import contextlib
import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from statistics import median

from ebbtide.backends.cpu.standalone import Chunk, Standalone
from ebbtide.backends.cpu.threads import engine_num_threads
from ebbtide.bench import options
from ebbtide.bench.offline import timed_steps
from ebbtide.bench.offline.limits import MemoryProbe
from ebbtide.bench.offline.replay import Machine, default_barrier_seconds, replay, typical_trace
from ebbtide.bench.report.results import check_outputs, cpu_name, write_result
from ebbtide.bench.report.text import table
from ebbtide.ops import Model
from ebbtide.types.errors import SettingsError
from ebbtide.types.step import StepBatch
from ebbtide.weights.read_files import files_of_model

_MAX_THREADS = 1024
_MAX_REQUESTS = 1024
_DEFAULT_THREADS = (1, 2, 4, 8, 16, 32, 64, 128)
# The least room for a step's rows. With less than an engine has, experts would go in more waves.
_STEP_TOKENS = 256
_STREAMS = 4  # that a product reads at once: the strips of a panel
_CALL = "call"  # from Python into the native step and back
_OUTSIDE_LAYERS = {_CALL, "embed", "rope angles", "output rows", "output head", "sampling"}


@dataclass(frozen=True)
class Point:
    """The dictionaries are by kind of op, and every time is in seconds."""

    num_threads: int
    measured: list[float]  # a step in each repeat; none beyond this machine's cores
    simulated: dict[str, float]
    work: dict[str, float]  # the simulated threads' time in tasks, added up
    barrier: float
    bandwidth: float | None

    @property
    def simulated_step(self) -> float:
        return sum(self.simulated.values())

    @property
    def busy_share(self) -> float:
        return sum(self.work.values()) / (self.num_threads * self.simulated_step)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    timed_steps.add_arguments(parser)
    add = options.section(parser)
    meaning = "default: the powers of two up to 128, and as many as an engine would use"
    add("--num-threads", options.whole(1, _MAX_THREADS), meaning, nargs="+")
    add("--batch-size", options.whole(1, _MAX_REQUESTS), "sequences in the step", default=1)
    meaning = "count the layers' time this many times, for a model that was cut to a few"
    add("--layer-factor", options.Between(1, 1000), meaning, default=1.0)
    meaning = "a simulated barrier's microseconds (default: 0.3, and 0.1 for each doubling)"
    add("--barrier-us", options.Between(0, 1e6), meaning)
    meaning = "GB/s of the simulated machine, beyond this one's cores (default: no limit)"
    add("--bandwidth", options.positive, meaning)
    add("--by-op", options.SWITCH, "also print the simulated time of each kind of op")
    add("--repeats", options.repeats, "of each step", default=15)
    add("--output-json", options.path, "save the result")


def run(args: argparse.Namespace) -> int:
    check_outputs([args.output_json], kept_files=files_of_model(args.model))
    model = timed_steps.build(args)
    if args.context >= model.max_position_embeddings:
        raise SettingsError(
            f"a step would reach token {args.context + 1:,}, and the context of {args.model} is "
            f"{model.max_position_embeddings:,}. Lower --context."
        )
    cores = engine_num_threads()
    counts = sorted(set(args.num_threads or (*_DEFAULT_THREADS, cores)))
    if counts[-1] <= cores:
        options.refuse_unused(args, "bandwidth", f"up to the {cores} threads that are measured")
    points = []
    for real in sorted({min(count, cores) for count in counts}):
        with _decoding(model, real, args) as (rig, batch):
            instruction_set = rig.runner.instruction_set
            if real in counts:
                points.append(_point(rig, batch, real, args))
            points += [_point(rig, batch, count, args) for count in counts if count > cores == real]

    print(f"{cpu_name()}, {cores} usable cores, {instruction_set} kernels")
    _print_points(points, args.batch_size)
    if args.by_op:
        _print_ops(points)
    names = ("quantization", "hf_overrides", "batch_size", "context", "sample", "layer_factor")
    result = {
        "model_id": args.model,
        "instruction_set": instruction_set,
        **timed_steps.number_types(model),
        **{name: getattr(args, name) for name in names},
        "points": [asdict(point) | {"busy_share": point.busy_share} for point in points],
    }
    write_result(args.output_json, "scaling", result)
    return 0


@contextlib.contextmanager
def _decoding(
    model: Model, num_threads: int, args: argparse.Namespace
) -> Iterator[tuple[Standalone, StepBatch]]:
    size = args.batch_size
    max_tokens = max(size, _STEP_TOKENS)
    rig = timed_steps.make_rig(model, args, num_threads, max_tokens, size, args.context + 1)
    chunks = [Chunk(slot, args.context, 1) for slot in range(size)]
    try:
        yield rig, rig.batch(chunks, timed_steps.sampler_of(args))
    finally:
        rig.runner.unload_weights()
        rig.pool.close()


def _point(rig: Standalone, batch: StepBatch, num_threads: int, args: argparse.Namespace) -> Point:
    """Steps, traces and reads of memory take turns, so that all meet the same noise."""
    is_measured = num_threads == rig.pool.num_threads
    probe = MemoryProbe(num_threads) if is_measured and num_threads > 1 else None
    steps, traces, rates = [], [], []
    _time_step(rig, batch)  # faults the scratch in
    for _ in range(args.repeats):
        steps.append(_time_step(rig, batch))
        traces.append(rig.runner.trace(batch, num_threads))
        if probe is not None:
            rates.append(probe.bandwidth(_STREAMS))
    bandwidth = median(rates) if rates else None
    if args.bandwidth and not is_measured:
        bandwidth = args.bandwidth * 1e9
    barrier = default_barrier_seconds(num_threads)
    if args.barrier_us is not None:
        barrier = args.barrier_us * 1e-6
    replayed = replay(typical_trace(traces), Machine(num_threads, barrier, bandwidth or math.inf))
    call = {_CALL: median(step[_CALL] for step in steps)}

    def with_all_layers(seconds: Mapping[str, float]) -> dict[str, float]:
        factors = dict.fromkeys(_OUTSIDE_LAYERS, 1.0)
        return {kind: seconds[kind] * factors.get(kind, args.layer_factor) for kind in seconds}

    measured = [sum(with_all_layers(step).values()) for step in steps]
    return Point(
        num_threads,
        measured if is_measured else [],
        simulated=with_all_layers(replayed.elapsed | call),
        work=with_all_layers(replayed.work | call),
        barrier=barrier,
        bandwidth=bandwidth,
    )


def _time_step(rig: Standalone, batch: StepBatch) -> dict[str, float]:
    rig.runner.start_profile()
    start = time.perf_counter()
    rig.runner.submit(batch)
    rig.runner.collect()
    whole = time.perf_counter() - start
    spans = list(rig.runner.stop_profile())
    seconds = timed_steps.seconds_by_kind(spans)
    native = (spans[-1].end_ns - spans[0].start_ns) / 1e9
    return seconds | {"between ops": native - sum(seconds.values()), _CALL: whole - native}


def _print_points(points: list[Point], batch_size: int) -> None:
    def times(seconds: float | None) -> list[float | None]:
        return [1000 * seconds, batch_size / seconds] if seconds else [None, None]

    titles = ["threads", "measured ms", "tokens/s", "simulated ms", "tokens/s"]
    rows: list[list[object]] = [[*titles, "busy", "barrier us", "GB/s"]]
    for point in points:
        measured = median(point.measured) if point.measured else None
        costs = [point.barrier * 1e6, point.bandwidth and point.bandwidth / 1e9]
        speeds = [*times(measured), *times(point.simulated_step)]
        rows.append([point.num_threads, *speeds, f"{point.busy_share:.0%}", *costs])
    print(*table(rows, sides=">"), sep="\n")
    print("The last five columns are a simulation. Where it has no GB/s, memory sets it no limit.")


def _print_ops(points: list[Point]) -> None:
    def cell(point: Point, kind: str) -> str | None:
        if not (seconds := point.simulated.get(kind)):
            return None
        return f"{1000 * seconds:.3f} {point.work[kind] / (point.num_threads * seconds):4.0%}"

    kinds = dict.fromkeys(kind for point in points for kind in point.simulated)
    rows = ([kind, *(cell(point, kind) for point in points)] for kind in kinds)
    print("", *table([["threads", *(point.num_threads for point in points)], *rows]), sep="\n")
    print("Simulated milliseconds a step, and the share of them that threads are busy.")
