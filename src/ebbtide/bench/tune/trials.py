"""One real run of the workload: a new server with some settings changed, warmed up and timed."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from ebbtide.bench.data import datasets
from ebbtide.bench.data.datasets import SampleRequest
from ebbtide.bench.data.words import Words
from ebbtide.bench.serve import server_facts
from ebbtide.bench.serve.load import Target, run_load
from ebbtide.bench.serve.local_server import local_server
from ebbtide.bench.serve.summary import summarize
from ebbtide.types.errors import EbbtideError

Changes: TypeAlias = Mapping[str, Any]  # settings by name, over the starting ones

_WARM_UP_REQUESTS = 4
_WARM_UP_TOKENS = 4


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
    chat: bool = False
    stream: bool = True
    body: Mapping[str, Any] = field(default_factory=dict)
    max_concurrency: int | None = None
    bounds_ms: Mapping[str, float] = field(default_factory=dict)  # with any, the goal is goodput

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
            short = datasets.random_requests(
                self.words, _WARM_UP_REQUESTS, _WARM_UP_TOKENS, _WARM_UP_TOKENS
            )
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
