"""Simulates the thread pool on a traced step: how long it would take if each thread had a core."""

import heapq
import math
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from ebbtide.types.step import TracedJob

# For a cache line to pass from one core to another. Server CPUs take 30 to 130 ns within a socket.
_HANDOVER_SECONDS = 100e-9
# To look at another thread's share, and then to write it.
_STEAL_SECONDS = 2 * _HANDOVER_SECONDS


def default_barrier_seconds(num_threads: int) -> float:
    """Three handovers post a job and report its end. Each doubling of the threads adds one."""
    return (3 + math.log2(num_threads)) * _HANDOVER_SECONDS


@dataclass(frozen=True)
class Machine:
    num_threads: int
    barrier_seconds: float
    bandwidth: float = math.inf  # bytes read a second, by all threads together


@dataclass(frozen=True)
class Replay:
    """Seconds, by kind of op."""

    elapsed: dict[str, float]
    work: dict[str, float]  # of all the threads together


def typical_trace(traces: Sequence[Sequence[TracedJob]]) -> list[TracedJob]:
    """Each task's median time, among the traces that have the commonest cut.

    Cuts differ where rows have gone to different experts.
    """
    cuts = [tuple(len(job.task_seconds) for job in trace) for trace in traces]
    [(commonest, _)] = Counter(cuts).most_common(1)
    alike = [trace for trace, cut in zip(traces, cuts, strict=True) if cut == commonest]
    jobs = []
    for repeats in zip(*alike, strict=True):
        medians = np.median([job.task_seconds for job in repeats], axis=0)
        jobs.append(repeats[0]._replace(task_seconds=medians.tolist()))
    return jobs


def replay(trace: Sequence[TracedJob], machine: Machine) -> Replay:
    elapsed: dict[str, float] = defaultdict(float)
    work: dict[str, float] = defaultdict(float)
    for job in trace:
        num_takers = min(len(job.task_seconds), machine.num_threads)
        seconds = max(makespan(job.task_seconds, num_takers), job.bytes_read / machine.bandwidth)
        elapsed[job.kind] += seconds + (machine.barrier_seconds if num_takers > 1 else 0)
        work[job.kind] += sum(job.task_seconds)
    return Replay(dict(elapsed), dict(work))


def makespan(task_seconds: Sequence[float], num_threads: int) -> float:
    """Each thread does its share in order, and then takes from the end of the next that has any."""
    if num_threads <= 1:
        return sum(task_seconds)
    bounds = [len(task_seconds) * thread // num_threads for thread in range(num_threads + 1)]
    shares = [deque(task_seconds[first:end]) for first, end in pairwise(bounds)]
    free_at = [(0.0, thread) for thread in range(num_threads)]
    for _ in task_seconds:
        now, thread = free_at[0]
        if shares[thread]:
            seconds = shares[thread].popleft()
        else:
            victim = next(filter(None, shares[thread:] + shares[:thread]))
            seconds = _STEAL_SECONDS + victim.pop()
        heapq.heapreplace(free_at, (now + seconds, thread))
    return max(free_at)[0]
