"""Spends a time budget on runs: tries changes one by one, combines them, and checks the best.

The best of many noisy runs looks better than it is. So the runs that choose it do not count
towards the verdict, which comes from new pairs of runs: the starting settings, and the best.
"""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from statistics import mean
from typing import TypeAlias

from ebbtide.bench.report.significance import margin_of_mean
from ebbtide.bench.tune.space import Space
from ebbtide.bench.tune.trials import FEWEST_PAIRS, Changes, Trial

# Takes the changes, a time limit, and a word for why this run is made.
Run: TypeAlias = Callable[[Changes, float, str], Trial]
Pairs: TypeAlias = list[tuple[float, float]]  # the start's score and the best's

MOST_PAIRS = 7
LEAST_GAIN = 0.02  # a smaller one is not worth a setting that stops following new defaults
_SHARE_FOR_PAIRS = 0.4
_SLOWEST = 3.0  # times the first run; a slower one is stopped
_HEADROOM = 1.15  # a run is begun only if there is time for it to be this much slower than usual
_FINALISTS = 3


class Verdict:
    """Whether the best settings that were found beat the starting ones by more than noise."""

    def __init__(
        self, best: Changes, pairs: Pairs, earlier_scores: Sequence[float], num_untried: int
    ) -> None:
        """`earlier_scores` are the start's, before the pairs."""
        self.best = best  # empty if nothing did better than the start, even once
        self.pairs = pairs
        self.num_untried = num_untried  # changes that there was no time for
        self.is_checked = len(pairs) >= FEWEST_PAIRS
        self.start_score = self.best_score = mean(earlier_scores)
        self.margin = math.inf  # half the width of the interval for the scores' difference
        if self.is_checked:
            self.start_score, self.best_score = map(mean, zip(*pairs, strict=True))
            self.margin = margin_of_mean([changed - start for start, changed in pairs])
        gain = self.best_score - self.start_score
        self.is_gain = gain > self.margin and gain >= LEAST_GAIN * self.start_score
        self.advised = best if self.is_gain else {}
        # What the start reaches, as measured. None if the best could not be checked.
        share = self.start_score / self.best_score if gain > 0 else 1.0
        self.share_of_best = share if self.is_checked or not best else None


@dataclass
class Search:
    run: Run
    space: Space
    first: Trial  # of the starting settings
    deadline: float
    clock: Callable[[], float] = time.monotonic
    trials: list[Trial] = field(default_factory=list)  # those that choose the best

    def verdict(self) -> Verdict:
        self.trials.append(self.first)
        for_pairs = _SHARE_FOR_PAIRS * (self.deadline - self.clock())
        pair = 2 * self._run_seconds
        until = self.deadline - min(max(for_pairs, FEWEST_PAIRS * pair), MOST_PAIRS * pair)

        singles = self.space.first_changes()
        tried = sum(self._try(changes, until, "trying") for changes in singles)
        self._try({}, until, "repeating")
        self._combine(singles, until)
        self._refine(until)
        finalists = self._ranked()[:_FINALISTS]
        if len(finalists) > 1:
            for changes in finalists:
                self._try(changes, until, "repeating")

        best: Changes = next(iter(self._ranked()), {})
        pairs = self._pairs(best) if best else []
        return Verdict(best, pairs, self._scores({}), len(singles) - tried)

    @property
    def _run_seconds(self) -> float:
        return _HEADROOM * mean(each.seconds for each in self.trials if not each.changes)

    def _try(self, changes: Changes, until: float, why: str) -> bool:
        """Returns whether there was time."""
        left = until - self.clock()
        if left < self._run_seconds:
            return False
        self.trials.append(self.run(changes, min(left, _SLOWEST * self.first.seconds), why))
        return True

    def _combine(self, singles: Iterable[Changes], until: float) -> None:
        helpful = [each for each in self._ranked(LEAST_GAIN) if each in singles]
        # Later ones overwrite earlier ones, so the best value of each setting stays.
        combined = {name: value for each in reversed(helpful) for name, value in each.items()}
        if combined and not self._was_tried(combined):
            self._try(combined, until, "combining")

    def _refine(self, until: float) -> None:
        """Climbs from the best until none of its neighbours is new."""
        while helpful := self._ranked(LEAST_GAIN):
            new = [each for each in self.space.neighbours(helpful[0]) if not self._was_tried(each)]
            if not (new and self._try(new[0], until, "refining")):
                return

    def _pairs(self, best: Changes) -> Pairs:
        """The two change places in each pair, so that a drift in speed favours neither."""
        pairs: Pairs = []
        for index in range(MOST_PAIRS):
            if self.deadline - self.clock() < 2 * self._run_seconds / _HEADROOM:
                break
            scores = {}
            for changes in ({}, best) if index % 2 else (best, {}):
                trial = self.run(changes, self.deadline - self.clock(), "checking")
                if trial.ran_out_of_time:
                    return pairs
                if trial.score is None:
                    return []  # settings that fail now and then are not to be advised
                scores[bool(changes)] = trial.score
            pairs.append((scores[False], scores[True]))
        return pairs

    def _ranked(self, least_gain: float = 0.0) -> list[Changes]:
        """The changes that never failed and have beaten the start by so much, best first."""
        bar = mean(self._scores({})) * (1 + least_gain)
        failed = [each.changes for each in self.trials if each.score is None]
        ahead: list[Changes] = []
        for changes in (each.changes for each in self.trials):
            is_open = changes and changes not in failed and changes not in ahead
            if is_open and mean(self._scores(changes)) > bar:
                ahead.append(changes)
        return sorted(ahead, key=lambda changes: -mean(self._scores(changes)))

    def _scores(self, changes: Changes) -> list[float]:
        alike = (each.score for each in self.trials if each.changes == changes)
        return [score for score in alike if score is not None]

    def _was_tried(self, changes: Changes) -> bool:
        return any(each.changes == changes for each in self.trials)
