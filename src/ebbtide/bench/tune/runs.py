"""Makes a tuning's runs, shows and keeps each, and fits the workload to the time."""

import sys
import time
from collections.abc import Callable, Sequence

from ebbtide.bench.data.datasets import SampleRequest
from ebbtide.bench.tune.report import as_flags
from ebbtide.bench.tune.search import FEWEST_RUNS
from ebbtide.bench.tune.trials import Bench, Changes, Trial
from ebbtide.io.logs import one_line
from ebbtide.types.errors import EbbtideError, SettingsError

_USUAL_RUNS = 25  # that a whole search makes
_FIRST_COUNT = 2  # of requests
_LEAST_GROWTH, _MOST_GROWTH = 1.5, 8


class Runs:
    def __init__(
        self, bench: Bench, requests: Sequence[SampleRequest], budget: float, unit: str, start: str
    ) -> None:
        """The budget's seconds begin now. `start` names the starting settings."""
        self.requests = requests
        self.deadline = time.monotonic() + budget
        self.trials: list[tuple[str, Trial]] = []  # each with why it was run
        self._bench = bench
        self._budget = budget
        self._unit = unit
        self._start = start

    def run(self, changes: Changes, time_limit: float, why: str) -> Trial:
        """Progress is a line for each run: a bar would take time from the server's cores."""
        used = self._budget - (self.deadline - time.monotonic())
        what = as_flags(changes) or f"the {self._start}"
        clock = f"[{used:.0f} of {self._budget:.0f} s]"
        print(f"{clock} {why} {what}: ", end="", file=sys.stderr, flush=True)
        trial = self._bench.run(self.requests, changes, time_limit)
        print(one_line(trial.problem or f"{trial.score:,.2f} {self._unit}"), file=sys.stderr)
        self.trials.append((why, trial))
        return trial

    def first(self) -> Trial:
        """Runs the starting settings. Raises if they fail, or leave no time for a search."""
        if (trial := self._run_start()) is None:
            raise SettingsError(
                f"a run of {len(self.requests):,} requests takes over "
                f"{self._budget / FEWEST_RUNS:.1f} s with the server's start, and tuning needs at "
                f"least {FEWEST_RUNS} runs. Raise --time-budget from {self._budget:g} s, or use "
                "fewer or shorter requests."
            )
        return trial

    def first_of_a_size_that_fits(
        self, space_out: Callable[[Sequence[SampleRequest]], Sequence[SampleRequest]]
    ) -> Trial:
        """Keeps as many of the requests as leave time for a whole search."""
        supply = self.requests
        self.requests = space_out(supply[:_FIRST_COUNT])
        trial = self.first()
        while True:
            fitting, duration = self.requests, trial.figures["duration"]
            for_requests = self._budget / _USUAL_RUNS - (trial.seconds - duration)
            count = int(len(fitting) * min(for_requests / duration, _MOST_GROWTH))
            count = min(count, len(supply))
            if count < _LEAST_GROWTH * len(fitting):
                return trial
            self.requests = space_out(supply[:count])
            if (larger := self._run_start()) is None:
                self.requests = fitting
                return trial
            trial = larger

    def _run_start(self) -> Trial | None:
        """None if it takes too much of the budget."""
        limit = self._budget / FEWEST_RUNS
        if max(request.arrival for request in self.requests) >= limit:
            return None
        trial = self.run({}, limit, f"{len(self.requests):,} requests with")
        if trial.ran_out_of_time:
            return None
        if trial.problem:
            raise EbbtideError(f"the workload cannot run with the {self._start}: {trial.problem}")
        return trial
