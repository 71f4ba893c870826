"""Decides whether a draft model's passes are worth their time, and when to stop a draft."""

import math
from dataclasses import dataclass

import numpy as np

from ebbtide.scheduler.spec_decode.costs import StepCosts
from ebbtide.scheduler.spec_decode.drafter import Opening
from ebbtide.types.arrays import BoolArray, Float32Array, Int32Array

_TRIAL_STEPS = 4
_TRIAL_DRAFT = 3  # tokens
_FIRST_PAUSE = 256  # steps between trials; it doubles while they lead to nothing
_LONGEST_PAUSE = 16384


@dataclass(slots=True)
class Forecast:
    """Prices are in tokens: what the engine, while it drafts, would make in that time."""

    drafts: BoolArray  # [sequences] for which a draft pays
    least_chance: float  # the price of a row in the step
    pass_price: float  # of one pass of the draft model
    # How much of a prompt the draft model can compute in the time that it saves on one token.
    prompt_tokens_per_token: float

    def go_on(self, chances: Float32Array) -> BoolArray:
        """Which sequences to take into another pass, given their next guesses' chances."""
        gains = chances - self.least_chance
        pays: BoolArray = gains > 0
        pays &= gains[pays].sum() > self.pass_price
        return pays


def forecast(
    opening: Opening,
    rates: Float32Array,
    room: Int32Array,
    draft_costs: StepCosts,
    relative_size: float,
) -> Forecast | None:
    """Finds the depth that makes the most tokens a second, or None if none beats a plain step.

    `rates` is each sequence's chance that a guess is right. Until the draft model has been timed,
    its costs are taken to be the target's, times `relative_size`.
    """
    assert opening.price is not None
    base, per_row = opening.price
    plain_speed = len(rates) / base
    pays = (rates > per_row * plain_speed) & (room > 0)
    num_drafts = int(np.count_nonzero(pays))
    if not num_drafts:
        return None
    timed = draft_costs.price(num_drafts)
    pass_seconds = relative_size * base if timed is None else timed.base

    depths = np.arange(1, room.max() + 1)
    chances = rates[pays, None] ** depths
    has_row = (chances > per_row * plain_speed) & (depths <= room[pays, None])
    tokens = len(rates) + (chances * has_row).sum(axis=0).cumsum()
    seconds = base + depths * pass_seconds + has_row.sum(axis=0).cumsum() * per_row
    speed = float((tokens / seconds).max())
    if speed < opening.least_gain * plain_speed:
        return None
    prompt_row = draft_costs.bulk_row_seconds
    if prompt_row == math.inf:
        prompt_row = relative_size * per_row
    saved = 1 / plain_speed - 1 / speed
    return Forecast(pays, per_row * speed, pass_seconds * speed, saved / prompt_row)


class Trials:
    """While drafting is thought not to pay, tries it now and then on one short sequence.

    Otherwise one bad stretch of text, or one slow pass, would end it for good.
    """

    def __init__(self) -> None:
        self._pause = _FIRST_PAUSE
        self._steps_to_wait = 0  # counts on below zero during a trial
        self._slot = -1  # of the trial's sequence

    def note_drafting(self) -> None:
        self._steps_to_wait = self._pause = _FIRST_PAUSE

    def counts(self, slots: Int32Array, lengths: Int32Array, room: Int32Array) -> Int32Array | None:
        """For a step without drafts: each sequence's draft length, if a trial is due."""
        self._steps_to_wait -= 1
        if self._steps_to_wait >= 0 or not room.any():
            return None
        if self._steps_to_wait <= -_TRIAL_STEPS:
            self._steps_to_wait = self._pause
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        (rows,) = room.nonzero()
        # It keeps to one sequence, since each other would need its prompt computed.
        row = rows[np.where(slots[rows] == self._slot, 0, lengths[rows]).argmin()]
        self._slot = int(slots[row])
        counts = np.zeros_like(room)
        counts[row] = min(room[row], _TRIAL_DRAFT)
        return counts
