"""`ebbtide bench limits`: how fast this machine can read memory and multiply."""

import argparse
import time
from collections.abc import Callable, Iterable
from dataclasses import asdict, astuple, dataclass
from functools import partial
from typing import Self

from ebbtide.backends.cpu.arena import Arena
from ebbtide.backends.cpu.isa import allowed_kernels, choose_kernels
from ebbtide.backends.cpu.node_pages import Extent
from ebbtide.backends.cpu.threads import ThreadPool, Threads, engine_num_threads
from ebbtide.bench import options
from ebbtide.bench.report.results import check_outputs, cpu_name, write_result
from ebbtide.config.cpu import CpuSettings
from ebbtide.platform.system import HostLimits

_BUFFER_BYTES = 2 << 30  # far beyond any cache
_MAX_STREAMS = 8
_READ_REPEATS = 2
_ROUNDS = 1_000_000  # of each arithmetic loop: a few milliseconds
_ARITHMETIC_REPEATS = 20


@dataclass(frozen=True)
class Limits:
    bandwidth: float  # bytes read a second
    flops: float  # with 16-bit weights: the best of FMA, bf16 dot products and the matrix unit
    int8_ops: float
    int4_ops: float  # with codes of under 8 bits

    @classmethod
    def best_of(cls, repeats: Iterable[Self]) -> Self:
        return cls(*map(max, zip(*map(astuple, repeats), strict=True)))


def _best_rate(work: Callable[[], float], repeats: int) -> float:
    """Noise only ever slows a loop down, so the best run is the nearest to the limit."""
    best = 0.0
    for _ in range(repeats):
        start = time.perf_counter()
        amount = work()
        best = max(best, amount / (time.perf_counter() - start))
    return best


class MemoryProbe:
    """Threads, and a buffer for them to read."""

    def __init__(self, num_threads: int) -> None:
        threads = Threads(CpuSettings(num_threads))
        self.pool, self._buffer = threads.pool, Arena()
        self._buffer.reserve(min(_BUFFER_BYTES, HostLimits().memory().available // 2))
        if threads.node_pages is not None:  # each thread reads an equal part
            whole = Extent(0, 1, num_threads, len(self._buffer.memory))
            threads.node_pages.place(self._buffer, [whole])
        self._buffer.memory.fill(1)
        self._kernels = choose_kernels()

    def bandwidth(self, streams: int, repeats: int = 1) -> float:
        """Bytes a second, while each thread reads at so many places at once."""

        def read() -> float:
            self._kernels.read_memory(self.pool, self._buffer.memory, streams)
            return len(self._buffer.memory)

        return _best_rate(read, repeats)


def measure_limits(num_threads: int) -> Limits:
    probe = MemoryProbe(num_threads)

    def arithmetic(loop: Callable[[ThreadPool, int], float]) -> float:
        return _best_rate(partial(loop, probe.pool, _ROUNDS), _ARITHMETIC_REPEATS)

    # An engine's kernels need not have the CPU's best instruction for both kinds of number.
    contenders = allowed_kernels()[-2:]
    stream_counts = range(1, _MAX_STREAMS + 1)
    return Limits(
        bandwidth=max(probe.bandwidth(count, _READ_REPEATS) for count in stream_counts),
        flops=max(arithmetic(each.float_operations) for each in contenders),
        int8_ops=max(arithmetic(each.int8_operations) for each in contenders),
        int4_ops=max(arithmetic(each.int4_operations) for each in contenders),
    )


def describe(limits: Limits) -> str:
    return (
        f"{limits.bandwidth / 1e9:.1f} GB/s read, {limits.flops / 1e9:.0f} GFLOP/s with 16-bit "
        f"weights, {limits.int8_ops / 1e9:.0f} Gop/s with 8-bit weights, "
        f"{limits.int4_ops / 1e9:.0f} with narrower ones"
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = options.section(parser)
    add("--num-threads", options.whole(1, 1024), "default: as many as an engine would use")
    options.add_repeats(add)
    add("--output-json", options.path, "save the result")


def run(args: argparse.Namespace) -> int:
    check_outputs([args.output_json])
    num_threads = args.num_threads or engine_num_threads()
    instruction_set = choose_kernels().name
    repeats = [measure_limits(num_threads) for _ in range(args.repeats)]
    limits = Limits.best_of(repeats)
    print(f"{cpu_name()}, {num_threads} threads, {instruction_set} kernels")
    print(describe(limits))
    result = {"num_threads": num_threads, "instruction_set": instruction_set, **asdict(limits)}
    write_result(args.output_json, "limits", result | {"repeats": list(map(asdict, repeats))})
    return 0
