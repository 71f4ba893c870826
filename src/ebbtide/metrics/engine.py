"""What an engine says about itself, in a form that can cross to another process."""

from bisect import bisect_left
from typing import Self

import msgspec

from ebbtide.types.cache import DiskStats
from ebbtide.types.drafts import DraftCounts

# Upper bounds in seconds. A step is from a tiny model's decode to a large one's prefill.
STEP_BOUNDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0)
PAUSE_BOUNDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0)


class Histogram(msgspec.Struct, gc=False):
    """`counts[i]` values were in (bounds[i - 1], bounds[i]]; the last count is of those above."""

    bounds: tuple[float, ...]
    counts: list[int]
    total: float = 0.0  # the sum of the values

    @classmethod
    def empty(cls, bounds: tuple[float, ...]) -> Self:
        return cls(bounds, [0] * (len(bounds) + 1))

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value

    def copy(self) -> Self:
        return type(self)(self.bounds, self.counts.copy(), self.total)


class StateStats(msgspec.Struct, frozen=True, gc=False):
    """Of a model with recurrent layers."""

    block_bytes: int  # one state, or one checkpoint
    num_live: int  # states that running sequences hold
    num_checkpoints: int
    missed_tokens: int  # of prefixes that were seen before, and computed for lack of a checkpoint


class LoraRequests(msgspec.Struct, frozen=True):
    """The names of the adapters that open requests have."""

    running: list[str]
    waiting: list[str]


class PromptProgress(msgspec.Struct, frozen=True, gc=False):
    request_id: int
    num_computed_tokens: int  # cached ones included
    num_tokens: int


class ImageStats(msgspec.Struct, frozen=True, gc=False):
    num_queries: int  # images that sequences have come to, outside their cached prefixes
    num_hits: int  # those that had been encoded before
    num_encoded: int
    tower_bytes: int  # 0 while it is not loaded


class EngineStats(msgspec.Struct, frozen=True, gc=False):
    """One model at one moment. Counts run from the engine's start, and never fall."""

    num_running: int  # requests with a sequence in a slot
    num_waiting: int  # all other open requests, preempted ones included
    kv_cache_usage: float  # 0 to 1; blocks that are only cached do not count
    prompt_tokens: int  # as far as they are computed, cached tokens included
    generation_tokens: int
    prefix_cache_queries: int  # prompt tokens looked up, once for each request
    prefix_cache_hits: int
    num_preemptions: int
    num_steps: int  # forward passes collected: it rises as long as the engine makes progress
    step_seconds: Histogram  # of each `step` that ran the model
    drafts: DraftCounts = msgspec.field(default_factory=DraftCounts.empty)
    states: StateStats | None = None
    disk_hits: int = 0  # those of `prefix_cache_hits` that were read from disk
    disk: DiskStats | None = None
    lora: LoraRequests | None = None
    images: ImageStats | None = None  # for a model that takes them
    prompts: list[PromptProgress] = []  # of running requests that have no token yet, by rank
