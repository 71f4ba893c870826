"""Tells a change in a figure from noise."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from statistics import stdev

import numpy as np

# The chance that two results of one build are called different, however many figures they have.
FALSE_ALARM_RATE = 0.05
# Standard deviations, as shares of the figure. Repeats within one process do not see what differs
# from process to process: where the pages lie, and what else the machine is doing that minute.
_BETWEEN_PROCESSES = 0.015
_WITHOUT_REPEATS = 0.03
_TRIMMED_SHARE = 0.2  # at each end, so that one disturbed repeat in five hides nothing
_MOST_DEGREES = 200  # past this, Student's distribution is the normal one


class Estimate:
    """Yuen's: the mean of the middle samples, with its variance from the winsorised ones."""

    def __init__(self, samples: Sequence[float]) -> None:
        values = np.sort(np.array(samples, np.float64))
        self.count = count = len(values)
        cut = int(count * _TRIMMED_SHARE)
        kept = values[cut : count - cut]
        self.value = float(kept.mean())
        self.spread = float(values.std(ddof=1)) if count > 1 else None  # of all the repeats
        self.degrees = max(len(kept) - 1, 1)  # of freedom in the measured variance
        squares = count * float(values.clip(kept[0], kept[-1]).var())
        self.measured_variance = squares / (len(kept) * self.degrees)  # of `value`
        assumed = _BETWEEN_PROCESSES if count > 1 else _WITHOUT_REPEATS
        self.variance = self.measured_variance + (assumed * self.value) ** 2


def chance_of_rise(before: Estimate, after: Estimate) -> float:
    """How often noise alone would raise the figure this much: Welch's test, one-sided."""
    variance = before.variance + after.variance
    if variance == 0:
        return 0.5
    doubt = sum((side.measured_variance / variance) ** 2 / side.degrees for side in (before, after))
    degrees = 1 / max(doubt, 1 / _MOST_DEGREES)
    return _student_tail((after.value - before.value) / math.sqrt(variance), degrees)


def beyond_noise(chances: Sequence[float]) -> list[bool]:
    """Benjamini and Hochberg's rule: among many figures, some move by luck alone."""
    ordered = np.sort(chances)
    bars = FALSE_ALARM_RATE * np.arange(1, len(chances) + 1) / len(chances)
    highest = float(ordered[ordered <= bars].max(initial=-1.0))
    return [chance <= highest for chance in chances]


def margin_of_mean(samples: Sequence[float]) -> float:
    """Half the width of Student's 95% interval."""
    if (count := len(samples)) < 2:
        return math.inf

    def is_beyond(thousandths: int) -> bool:
        return _student_tail(thousandths / 1000, count - 1) <= FALSE_ALARM_RATE / 2

    t = bisect_left(range(20_000), True, key=is_beyond) / 1000
    return t * stdev(samples) / math.sqrt(count)


def _student_tail(t: float, degrees: float) -> float:
    """P(T > t). With t = sqrt(degrees) tan(angle), the density is cos(angle) ** (degrees - 1)."""

    def area_from(angle: float) -> float:
        angles = np.linspace(angle, math.pi / 2, 2001)
        return float(np.trapezoid(np.cos(angles) ** (degrees - 1), angles))

    return area_from(math.atan(t / math.sqrt(degrees))) / area_from(-math.pi / 2)
