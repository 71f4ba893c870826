"""What each `--preset` sets, from a model's shapes and the machine. Nothing here is timed.

A step has a fixed cost, mostly one read of the weights, and a cost for each row. Everything follows
from those two, rounded to powers of two, so the nominal rates need be right only to a factor of 2.
A preset sets only what moves tokens in time: never a number format, a context or a limit.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from ebbtide.config.choices import Choice
from ebbtide.config.engine import EngineSettings

_CHUNK_SECONDS = 75e-6  # what streaming a token in a chunk of its own costs the HTTP process

_USUAL_SEQUENCE_TOKENS = 512
_MOST_GATHERED = 8  # tokens in a chunk, or steps to a decision: more saves next to nothing
_MOST_GROWTH = 4  # of a step, over the default's


@dataclass(frozen=True)
class Machine:
    """Nominal rates, a second."""

    flops: float
    integer_ops: float
    bandwidth: float
    host_seconds: float  # of Python's work in each step


@dataclass(frozen=True)
class Costs:
    """Of one model on one machine."""

    read_seconds: float  # of all the weights, once
    row_seconds: float
    host_seconds: float

    @classmethod
    def of(cls, machine: Machine, weight_bytes: int, weights: int, weights_a_token: int) -> Self:
        """A mixture of experts has more `weights` than one token meets."""
        has_integers = weight_bytes < 1.5 * weights
        rate = machine.integer_ops if has_integers else machine.flops
        row_seconds = 2 * weights_a_token / rate
        return cls(weight_bytes / machine.bandwidth, row_seconds, machine.host_seconds)

    @property
    def fixed_seconds(self) -> float:
        return self.read_seconds + self.host_seconds

    @property
    def fixed_rows(self) -> int:
        """The rows that take as long as a step's fixed cost."""
        return math.ceil(self.fixed_seconds / self.row_seconds)


@dataclass(frozen=True)
class Room:
    """What the memory limit leaves when the model has its default steps."""

    kv_tokens: int
    growth: float  # by which a step's sequences and tokens may be multiplied; at least 1
    least_tokens: int = 1  # that a step must hold: those of an image, if they see one another


def preset_choices(
    settings: EngineSettings, context: int, costs: Costs, room: Room
) -> dict[str, Choice]:
    """`settings` has its backend's defaults. What the user has set is left out."""
    recipe = _Recipe(settings, context, costs, room)
    match settings.scheduler.preset:
        case "latency":
            recipe.shorten_steps()
            recipe.keep_prefixes()
        case "throughput":
            recipe.fill_steps(rows_over_fixed=16)
            recipe.gather_chunks()
        case "offline":
            recipe.fill_steps(rows_over_fixed=32)
            recipe.decide_ahead()
    return {name: each for name, each in recipe.choices.items() if name not in settings.sources}


class _Recipe:
    def __init__(self, settings: EngineSettings, context: int, costs: Costs, room: Room) -> None:
        self.choices: dict[str, Choice] = {}
        self._settings = settings
        self._scheduler = settings.scheduler
        self._budget = settings.scheduler.token_budget(context)
        self._costs = costs
        self._room = room
        self._fixed_cost = f"a step's fixed cost is that of about {costs.fixed_rows:,} tokens"

    def shorten_steps(self) -> None:
        """A first token comes when its step ends, however many other prompts that step holds."""
        num_seqs = self._scheduler.max_num_seqs
        least = max(_power_of_two(4 * self._costs.fixed_rows), 2 * num_seqs, 64)
        self._choose_budget(
            min(least, self._budget),
            "short steps, so that a prompt's first token does not wait for later prompts: "
            f"{self._fixed_cost}, and {num_seqs:,} running sequences should leave half to prompts",
        )

    def keep_prefixes(self) -> None:
        if self._settings.cache.enable_prefix_caching:
            reason = "a prompt that begins like an earlier one starts at once, after any pause"
            self._choose("prefix_cache_ttl", 0.0, reason)

    def fill_steps(self, rows_over_fixed: int) -> None:
        """Steps grow until their fixed cost is a few percent, and never shrink."""
        growth = min(_MOST_GROWTH, _power_of_two(self._room.growth, math.floor))
        num_seqs = self._scheduler.max_num_seqs
        wanted = _power_of_two(rows_over_fixed * self._costs.fixed_rows)
        held = _power_of_two(self._room.kv_tokens / _USUAL_SEQUENCE_TOKENS, math.floor)
        most = min(held, num_seqs * growth)
        if self._is_set("max_num_batched_tokens") or not self._scheduler.enable_chunked_prefill:
            most = min(most, self._budget)
        reason = f"{self._fixed_cost}, which {wanted:,} sequences make small"
        if num_seqs >= wanted:
            reason = f"{self._fixed_cost}, so more sequences than the default would gain nothing"
        elif most < wanted:
            reason += "; this is as far as the memory and a step's tokens go"
        chosen = max(num_seqs, min(wanted, most))
        self._choose("max_num_seqs", chosen, reason)

        if not self._is_set("max_num_seqs"):
            num_seqs = chosen
        wanted = max(2 * wanted, 8 * num_seqs)
        self._choose_budget(
            max(self._budget, min(wanted, self._budget * growth)),
            f"long steps, so that prompts fill the {num_seqs:,} places quickly: {self._fixed_cost}",
        )

    def gather_chunks(self) -> None:
        share = _CHUNK_SECONDS / self._costs.row_seconds
        self._choose(
            "stream_interval",
            min(_power_of_two(share / 0.01), _MOST_GATHERED),
            f"a chunk for each token would add about {share:.1%} to the work of making it",
        )

    def decide_ahead(self) -> None:
        """Steps that are decided ahead have no drafts, which matter more where steps are slow."""
        speculation = self._settings.speculation.chosen()
        has_draft_model = speculation is not None and speculation.method == "draft_model"
        if has_draft_model or self._room.growth == 1:  # they also hold blocks ahead
            return
        share = self._costs.host_seconds / self._costs.fixed_seconds
        steps = min(_power_of_two(share / 0.01), _MOST_GATHERED)
        reason = f"Python's work between steps is up to about {share:.1%} of a step"
        self._choose("num_scheduler_steps", steps, reason)
        if self._is_set("num_scheduler_steps"):
            steps = self._scheduler.num_scheduler_steps
        if steps > 1:
            self._choose("multi_step_stream_outputs", False, "nobody waits for single tokens")

    def _choose_budget(self, value: int, reason: str) -> None:
        if self._scheduler.enable_chunked_prefill:  # otherwise it must hold the whole context
            self._choose("max_num_batched_tokens", max(value, self._room.least_tokens), reason)

    def _choose(self, name: str, value: object, reason: str) -> None:
        self.choices[name] = Choice(value, "preset", reason)

    def _is_set(self, name: str) -> bool:
        return self._settings.was_set(name)


def _power_of_two(number: float, rounding: Callable[[float], int] = round) -> int:
    """The nearest, and at least 1."""
    return 1 << rounding(math.log2(max(number, 1)))
