"""A tuning's runs: each on a new server with some settings changed, warmed up and timed."""

import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from ebbtide.bench.data.datasets import SampleRequest, random_requests
from ebbtide.bench.data.words import Words
from ebbtide.bench.serve import server_facts
from ebbtide.bench.serve.load import Target, run_load
from ebbtide.bench.serve.local_server import local_server
from ebbtide.bench.serve.summary import summarize
from ebbtide.config.parsing.checking import flag_of
from ebbtide.io.logs import one_line
from ebbtide.types.errors import EbbtideError, SettingsError

Changes: TypeAlias = Mapping[str, Any]  # settings by name, over the starting ones

FEWEST_PAIRS = 3
_FEWEST_RUNS = 2 * FEWEST_PAIRS + 4  # the first, and a few changes
_USUAL_RUNS = 25  # that a whole search makes
_FIRST_COUNT = 2  # of requests
_LEAST_GROWTH, _MOST_GROWTH = 1.5, 8


def as_flags(changes: Changes) -> str:
    return " ".join(f"{flag_of(name)}={value}" for name, value in changes.items())


@dataclass(frozen=True)
class Trial:
    changes: Changes
    seconds: float  # the server's start included
    score: float | None = None  # higher is better; None if the run did not end well
    problem: str | None = None
    ran_out_of_time: bool = False
    figures: Mapping[str, Any] = field(default_factory=dict)  # as `bench serve` has them
    settings: Mapping[str, Any] = field(default_factory=dict)  # in effect
    preemptions: int = 0


@dataclass(frozen=True)
class Bench:
    """What is the same in every run."""

    settings: Mapping[str, Any]  # the starting ones, with `model`
    words: Words
    chat: bool
    stream: bool
    body: Mapping[str, Any]
    max_concurrency: int | None
    bounds_ms: Mapping[str, float]  # with any, the goal is goodput

    def run(self, requests: Sequence[SampleRequest], changes: Changes, time_limit: float) -> Trial:
        """Each run has its own server, so none finds another's prompts in the prefix cache."""
        start = time.monotonic()
        try:
            facts = self._measure(requests, changes, deadline=start + time_limit)
        except TimeoutError:
            facts = {"problem": f"stopped after {time_limit:.1f} s", "ran_out_of_time": True}
        except EbbtideError as error:
            facts = {"problem": str(error)}
        return Trial(changes, time.monotonic() - start, **facts)

    def _measure(
        self, requests: Sequence[SampleRequest], changes: Changes, deadline: float
    ) -> dict[str, Any]:
        settings = {**self.settings, **changes}
        with local_server([{"model": settings.pop("model")}], **settings) as server:
            models = server_facts.list_models(server.address)
            target = Target(server.address, models[0].id, self.chat, self.stream, None, self.body)
            short = random_requests(self.words, count=4, input_len=4, output_len=4)  # to warm up
            run_load(target, short, time_limit=deadline - time.monotonic())
            time_limit = deadline - time.monotonic()
            load = run_load(target, requests, self.max_concurrency, time_limit=time_limit)
            figures = summarize(load, goodput_ms=self.bounds_ms)
            if figures["failed"]:
                cause = next(iter(figures["failures"]))
                raise EbbtideError(f"{figures['failed']} requests failed: {cause}")
            info = server_facts.describe_server(server.address, models)["info"]
            return {
                "score": figures["request_goodput" if self.bounds_ms else "output_throughput"],
                "figures": figures,
                "settings": info["server"] | info["models"][models[0].id],
                "preemptions": int(server.metrics().total("vllm:num_preemptions_total")),
            }


@dataclass
class Runs:
    """Shows and keeps each run, and fits the workload to the time. The budget begins now."""

    bench: Bench
    requests: Sequence[SampleRequest]
    budget: float  # seconds
    unit: str  # of a score
    start: str  # names the starting settings, in the plural: "defaults"
    began: float = field(default_factory=time.monotonic)
    trials: list[tuple[str, Trial]] = field(default_factory=list)  # each with why it was run

    def run(self, changes: Changes, time_limit: float, why: str) -> Trial:
        """Progress is a line for each run: a bar would take time from the server's cores."""
        what = as_flags(changes) or f"the {self.start}"
        clock = f"[{time.monotonic() - self.began:.0f} of {self.budget:.0f} s]"
        print(f"{clock} {why} {what}: ", end="", file=sys.stderr, flush=True)
        trial = self.bench.run(self.requests, changes, time_limit)
        print(one_line(trial.problem or f"{trial.score:,.2f} {self.unit}"), file=sys.stderr)
        self.trials.append((why, trial))
        return trial

    def first(self) -> Trial:
        """Runs the starting settings. Raises if they fail, or leave no time for a search."""
        if (trial := self._run_start()) is None:
            raise SettingsError(
                f"a run of {len(self.requests):,} requests takes over "
                f"{self.budget / _FEWEST_RUNS:.1f} s with the server's start, and tuning needs at "
                f"least {_FEWEST_RUNS} runs. Raise --time-budget from {self.budget:g} s, or use "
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
            for_requests = self.budget / _USUAL_RUNS - (trial.seconds - duration)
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
        limit = self.budget / _FEWEST_RUNS
        if max(request.arrival for request in self.requests) >= limit:
            return None
        trial = self.run({}, limit, f"{len(self.requests):,} requests with")
        if trial.ran_out_of_time:
            return None
        if trial.problem:
            raise EbbtideError(f"the workload cannot run with the {self.start}: {trial.problem}")
        return trial
