"""Decides whether the best settings that were found beat the starting ones by more than noise."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import mean, stdev

from ebbtide.bench.report.significance import FALSE_ALARM_RATE, student_tail
from ebbtide.bench.tune.trials import Changes

FEWEST_PAIRS = 3
MOST_PAIRS = 7
LEAST_GAIN = 0.02  # a smaller one is not worth a setting that stops following new defaults


def margin_of_mean(samples: Sequence[float]) -> float:
    """Half the width of Student's 95% interval."""
    if (count := len(samples)) < 2:
        return math.inf

    def is_beyond(thousandths: int) -> bool:
        return student_tail(thousandths / 1000, count - 1) <= FALSE_ALARM_RATE / 2

    t = bisect_left(range(20_000), True, key=is_beyond) / 1000
    return t * stdev(samples) / math.sqrt(count)


@dataclass(frozen=True)
class Verdict:
    best: Changes  # empty if nothing did better than the start, even once
    pairs: Sequence[tuple[float, float]]  # the start's score and the best's
    earlier_scores: Sequence[float]  # of the start, before the pairs
    num_untried: int  # changes that there was no time for

    @property
    def is_checked(self) -> bool:
        return len(self.pairs) >= FEWEST_PAIRS

    @property
    def start_score(self) -> float:
        return mean([start for start, _ in self.pairs] if self.is_checked else self.earlier_scores)

    @property
    def best_score(self) -> float:
        return mean(best for _, best in self.pairs) if self.is_checked else self.start_score

    @property
    def margin(self) -> float:
        """Half the width of the interval for the difference of the two scores."""
        if not self.is_checked:
            return math.inf
        return margin_of_mean([best - start for start, best in self.pairs])

    @property
    def is_gain(self) -> bool:
        gain = self.best_score - self.start_score
        return gain > self.margin and gain >= LEAST_GAIN * self.start_score

    @property
    def advised(self) -> Changes:
        return self.best if self.is_gain else {}

    @property
    def share_of_best(self) -> float | None:
        """What the start reaches, as measured. None if the best could not be checked."""
        if self.best and not self.is_checked:
            return None
        return self.start_score / self.best_score if self.best_score > self.start_score else 1.0
