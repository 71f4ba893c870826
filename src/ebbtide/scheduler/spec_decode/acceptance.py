"""How often guesses have lately been right, for each sequence and each kind of guess."""

from collections.abc import Sequence

import numpy as np

from ebbtide.types.arrays import BoolArray, Float32Array, Int32Array

# How many guesses each belief counts as, beside those of the level that starts from it.
_PRIOR_WEIGHT = 12.0
_SHARED_WEIGHT = 8.0
_MOST_SHARED_TRIES = 400.0
_SLOT_DECAY = 0.97  # for each of the sequence's steps with guesses


class Acceptance:
    """A sequence's rates start from the engine's, and those start from `priors`."""

    def __init__(self, priors: Sequence[float], num_slots: int) -> None:
        self._priors = np.array(priors, np.float32)
        # The last axis is the kind, and the first has the right guesses and then all of them.
        self._shared = np.zeros((2, len(priors)), np.float32)
        self._by_slot = np.zeros((2, num_slots, len(priors)), np.float32)
        self._shared_rates = self._priors

    def clear(self, slot: int) -> None:
        self._by_slot[:, slot] = 0

    def rates(self, slots: Int32Array, kinds: Int32Array) -> Float32Array:
        """The chance that a guess is right if those before it are. The arguments broadcast."""
        right, tried = self._by_slot[:, slots, kinds]
        rates: Float32Array = right + _SHARED_WEIGHT * self._shared_rates[kinds]
        rates /= tried + np.float32(_SHARED_WEIGHT)
        return rates

    def learn(
        self, slots: Int32Array, kinds: Int32Array, right: BoolArray, tried: BoolArray
    ) -> None:
        """`slots` is [sequences], and the others are [sequences, guesses]."""
        num_kinds = len(self._priors)
        cells = kinds + num_kinds * np.arange(len(slots))[:, None]
        size = num_kinds * len(slots)
        counts = np.array([np.bincount(cells[which], minlength=size) for which in (right, tried)])
        counts = counts.reshape(2, len(slots), num_kinds)
        self._by_slot[:, slots] = _SLOT_DECAY * self._by_slot[:, slots] + counts
        self._shared += counts.sum(axis=1)
        self._shared *= _MOST_SHARED_TRIES / np.maximum(self._shared[1], _MOST_SHARED_TRIES)
        self._update_shared_rates()

    def fade(self, factor: float) -> None:
        """Moves every rate towards its prior, so that a kind that was given up is tried again."""
        self._shared *= factor
        self._by_slot *= factor
        self._update_shared_rates()

    def fade_sequences(self) -> None:
        """For a step without guesses: a sequence's bad stretch must not last to its end."""
        self._by_slot *= _SLOT_DECAY

    def _update_shared_rates(self) -> None:
        right, tried = self._shared
        self._shared_rates = (right + _PRIOR_WEIGHT * self._priors) / (tried + _PRIOR_WEIGHT)
