"""Runs of consecutive numbers, laid end to end without a loop."""

import numpy as np

from ebbtide.types.arrays import Int32Array


def spread(counts: Int32Array) -> tuple[Int32Array, Int32Array]:
    """For runs of these lengths: which run each element is in, and its index within that run."""
    runs = np.arange(len(counts), dtype=np.int32).repeat(counts)
    firsts = counts.cumsum(dtype=np.int32) - counts
    return runs, np.arange(len(runs), dtype=np.int32) - firsts[runs]
