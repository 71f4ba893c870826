"""Drafts what followed the last time that the sequence ended as it does now."""

import numpy as np

from ebbtide import _blocks
from ebbtide.scheduler.spec_decode.acceptance import Acceptance
from ebbtide.scheduler.spec_decode.drafter import Drafts, Opening, Outcome, Wish
from ebbtide.types.arrays import Float32Array, Int32Array
from ebbtide.types.step import SamplerSpec

# A guess's kind is the length of the match behind it, with the guesses before it counted in.
# For each kind: the least such length, and the chance that is assumed until more is known.
_KINDS = {1: 0.15, 2: 0.3, 3: 0.45, 4: 0.55, 6: 0.7, 10: 0.8, 20: 0.9, 32: 0.95}
_KIND_OF_LENGTH = np.searchsorted(list(_KINDS), np.arange(max(_KINDS) + 1), "right").astype(
    np.int32
)
_KIND_OF_LENGTH[1:] -= 1
_STEPS_PER_FADE = 64
_FADE = 0.9


def index_bytes(max_num_seqs: int, max_model_len: int) -> int:
    """The most that the indexes of all the slots can take."""
    return max_num_seqs * (max_model_len + 1) * _blocks.NGRAM_BYTES_PER_TOKEN


class NgramDrafter:
    """A `Drafter`. A sequence is indexed when it is first looked up, and then as it grows."""

    runs_model = False

    def __init__(self, tokens: Int32Array, max_draft: int, shortest: int, longest: int) -> None:
        """`tokens` is the table by slot. `shortest` and `longest` bound the n-grams compared."""
        self._tokens = tokens
        self._max_draft = max_draft
        # For each sequence of the last lookup: where its draft comes from, and the match's length.
        self._matches = np.zeros((2, len(tokens)), np.int32)
        self._indexes = _blocks.NgramIndexes(tokens, self._matches, shortest, longest)
        self._acceptance = Acceptance(list(_KINDS.values()), len(tokens))
        self._depths = np.arange(max_draft + 1, dtype=np.int32)
        self._num_lookups = 0  # since the last fade
        # Of the sequences in the last wish.
        self._sources = self._kinds = np.empty(0, np.int32)

    def seat(self, slot: int, sampler: SamplerSpec) -> None:
        self._indexes.forget(slot)
        self._acceptance.clear(slot)

    def may_guess(self, slots: Int32Array, lengths: Int32Array) -> bool:
        self._num_lookups += 1
        return self._indexes.match(slots, lengths) > 0

    def wish(self, opening: Opening) -> Wish | None:
        num_fades, self._num_lookups = divmod(self._num_lookups, _STEPS_PER_FADE)
        if num_fades:
            self._acceptance.fade(_FADE**num_fades)
        sources, match_lengths = self._matches[:, : len(opening.slots)]
        (rows,) = match_lengths.nonzero()
        kinds = _KIND_OF_LENGTH.take(match_lengths[rows, None] + self._depths, mode="clip")
        chances = self._acceptance.rates(opening.slots[rows, None], kinds).cumprod(axis=1)
        chances *= self._depths < opening.room(self._max_draft)[rows, None]
        if opening.least_accepted:
            chances *= chances.sum(axis=1, keepdims=True) >= opening.least_accepted
        counts = _best_counts(chances, opening)
        (chosen,) = counts.nonzero()
        if not len(chosen):
            return None
        rows = rows[chosen]
        self._sources, self._kinds = sources[rows], kinds[chosen]
        return Wish(opening.slots[rows], opening.lengths[rows], counts[chosen])

    def draft(self, wish: Wish) -> Drafts | None:
        slots, lengths, counts = wish
        sources = self._sources[: len(slots), None]
        # A source near the end runs into the draft itself, so the stretch between them repeats.
        positions = sources + self._depths % (lengths[:, None] - sources)
        tokens = self._tokens[slots[:, None], positions]
        return Drafts(slots, lengths, tokens, self._kinds[: len(slots)], counts + 1, counts.copy())

    def learn(self, drafts: Drafts, outcome: Outcome) -> None:
        self._acceptance.learn(drafts.slots, drafts.kinds, outcome.right, outcome.tried)

    def forget(self, slots: list[int]) -> None:
        for slot in slots:
            self._indexes.forget(slot)


def _best_counts(chances: Float32Array, opening: Opening) -> Int32Array:
    """Gives rows to the likeliest guesses, as many as make the most tokens a second.

    `chances` is [sequences, guesses]: that a guess and all before it are accepted.
    """
    flat = chances.ravel()
    num_rows = min(int(np.count_nonzero(flat)), opening.spare_rows)
    order = np.argsort(-flat, kind="stable")[:num_rows]
    if opening.price is not None and num_rows:
        base, per_row = opening.price
        more_tokens = 1 + flat[order].cumsum() / len(opening.slots)
        gains = more_tokens / (1 + np.arange(1, num_rows + 1) * (per_row / base))
        best = int(gains.argmax())
        order = order[: best + 1 if gains[best] >= opening.least_gain else 0]
    return np.bincount(order // chances.shape[1], minlength=len(chances)).astype(np.int32)
