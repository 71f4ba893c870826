"""What a source of drafts provides. S is sequences, and K the most tokens in a draft."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from ebbtide.scheduler.slots import SlotTable
from ebbtide.scheduler.spec_decode.costs import Price
from ebbtide.types.arrays import BoolArray, Int32Array
from ebbtide.types.step import SamplerSpec


@dataclass(slots=True)
class Opening:
    """A step in which every sequence decodes, and which has rows to spare."""

    table: SlotTable
    slots: Int32Array  # [S]
    lengths: Int32Array  # [S] final tokens; a draft's first token goes at this position
    spare_rows: int
    price: Price | None  # None asks for the longest drafts, whatever they cost
    least_gain: float  # the speed-up, as a factor, below which drafting is not worth the risk
    least_accepted: float = 0.0  # tokens that a sequence's draft must be expected to gain

    def room(self, most: int) -> Int32Array:
        """[S] The longest drafts that stay within `max_tokens`, and so within the context."""
        room: Int32Array = np.minimum(self.table.horizon[self.slots] - self.lengths, most)
        return room


class Wish(NamedTuple):
    """The sequences that are worth drafting for, and the most tokens for each."""

    slots: Int32Array
    lengths: Int32Array
    counts: Int32Array


@dataclass(slots=True)
class Drafts:
    slots: Int32Array  # [S]
    lengths: Int32Array  # [S]
    tokens: Int32Array  # [S, any width]
    kinds: Int32Array  # same shape: what the drafter keeps its acceptance rates by
    num_guessed: Int32Array  # [S] how many of `tokens` mean something
    counts: Int32Array  # [S] how many of those are worth a row in the step


class Outcome(NamedTuple):
    """A guess is tried if all before it were accepted, so the first without a row is tried too."""

    tried: BoolArray  # the shape of `Drafts.tokens`
    right: BoolArray
    num_accepted: Int32Array  # [S] of those that had a row


class Drafter(Protocol):
    @property
    def runs_model(self) -> bool:
        """If so, it drafts only while no step is under way."""

    def seat(self, slot: int, sampler: SamplerSpec) -> None:
        """The slot has a new sequence."""

    def may_guess(self, slots: Int32Array, lengths: Int32Array) -> bool:
        """Comes before each `wish`, with the opening's arrays. False spares the step the rest."""

    def wish(self, opening: Opening) -> Wish | None:
        """Runs no model. The counts are at least 1, and fit the opening's rows and room."""

    def draft(self, wish: Wish) -> Drafts | None:
        """Takes the last wish or its first rows. May write to the table past the final tokens."""

    def learn(self, drafts: Drafts, outcome: Outcome) -> None:
        """Comes before the step's tokens are committed."""

    def forget(self, slots: list[int]) -> None:
        """Gives back what it holds for these free slots."""
