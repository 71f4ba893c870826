"""Tells a change in a figure from noise."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

# The chance that two results of one build are called different, however many figures they have.
FALSE_ALARM_RATE = 0.05
# Standard deviations, as shares of the figure. Repeats within one process do not see what differs
# from process to process: where the pages lie, and what else the machine is doing that minute.
_BETWEEN_PROCESSES = 0.015
_WITHOUT_REPEATS = 0.03
_TRIMMED_SHARE = 0.2  # at each end, so that one disturbed repeat in five hides nothing
_MOST_DEGREES = 200  # past this, Student's distribution is the normal one


@dataclass(frozen=True)
class Estimate:
    value: float  # the trimmed mean
    spread: float | None  # the standard deviation of all the repeats; None with only one
    count: int
    measured_variance: float  # of `value`, by the repeats
    degrees: int  # of freedom in that
    assumed_variance: float


def estimate(samples: Sequence[float]) -> Estimate:
    """Yuen's: the mean of the middle samples, with its variance from the winsorised ones."""
    values = np.sort(np.array(samples, np.float64))
    count = len(values)
    if count == 1:
        return Estimate(samples[0], None, 1, 0.0, 1, (_WITHOUT_REPEATS * samples[0]) ** 2)
    cut = int(count * _TRIMMED_SHARE)
    kept = values[cut : count - cut]
    value = float(kept.mean())
    squares = count * float(values.clip(kept[0], kept[-1]).var())
    return Estimate(
        value=value,
        spread=float(values.std(ddof=1)),
        count=count,
        measured_variance=squares / (len(kept) * (len(kept) - 1)),
        degrees=len(kept) - 1,
        assumed_variance=(_BETWEEN_PROCESSES * value) ** 2,
    )


def chance_of_rise(before: Estimate, after: Estimate) -> float:
    """How often noise alone would raise the figure this much: Welch's test, one-sided."""
    sides = (before, after)
    variance = sum(side.measured_variance + side.assumed_variance for side in sides)
    if variance == 0:
        return 0.5
    doubt = sum((side.measured_variance / variance) ** 2 / side.degrees for side in sides)
    degrees = 1 / max(doubt, 1 / _MOST_DEGREES)
    return student_tail((after.value - before.value) / math.sqrt(variance), degrees)


def student_tail(t: float, degrees: float) -> float:
    """P(T > t). With t = sqrt(degrees) tan(angle), the density is cos(angle) ** (degrees - 1)."""

    def area_from(angle: float) -> float:
        angles = np.linspace(angle, math.pi / 2, 2001)
        return float(np.trapezoid(np.cos(angles) ** (degrees - 1), angles))

    return area_from(math.atan(t / math.sqrt(degrees))) / area_from(-math.pi / 2)


def beyond_noise(chances: Sequence[float]) -> list[bool]:
    """Benjamini and Hochberg's rule: among many figures, some move by luck alone."""
    passing = (
        chance
        for rank, chance in enumerate(sorted(chances), 1)
        if chance <= FALSE_ALARM_RATE * rank / len(chances)
    )
    bar = max(passing, default=-1.0)
    return [chance <= bar for chance in chances]
