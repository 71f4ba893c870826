"""The state of running sequences, as flat arrays by slot, so that a step is a few array operations.

A sequence has `num_tokens`, of which `num_computed_tokens` are computed or in a submitted step. A
step spends its budget on the difference, and samples a token for each sequence that catches up.
"""

import heapq

import numpy as np

from ebbtide.scheduler.sequence import NO_SLOT, Sequence
from ebbtide.types.arrays import Int32Array
from ebbtide.types.step import NO_LOGPROBS, SamplerSpec, SequenceTables

_NO_TOKENS = np.empty(0, np.int32)


class SlotTable:
    def __init__(self, tables: SequenceTables) -> None:
        self.tables = tables
        self.size = size = len(tables.tokens)
        self.sequences: list[Sequence | None] = [None] * size
        self.num_tokens = np.zeros(size, np.int32)  # a token that is still being drawn included
        self.num_computed_tokens = np.zeros(size, np.int32)
        # Nothing is planned from this position on. It is the sequence's last, or else holds back a
        # sequence whose next token is not simply the one drawn.
        self.horizon = np.zeros(size, np.int32)
        # A token drawn at this position or later needs a look of its own.
        self.watch_from = np.zeros(size, np.int32)
        self.num_top = np.zeros(size, np.int32)
        self.request_ids = np.zeros(size, np.int64)
        self.choices = np.zeros(size, np.int32)
        self.is_beam = np.zeros(size, np.bool_)
        # With M-RoPE: by how much the positions after a sequence's last image lag behind.
        self.rope_lags = np.zeros(size, np.int32)
        self.last_step = np.zeros(size, np.int64)  # the number of the last step that used the slot
        self.new_samplers: dict[int, SamplerSpec] = {}
        # The lowest goes first, so that a light load keeps to the first rows of the tables.
        self.free = list(range(size))
        self.has_stale_rows = True  # free slots may have rows that are still resident

    def take(self) -> int:
        return heapq.heappop(self.free)

    def give_back(self, slot: int) -> None:
        self.new_samplers.pop(slot, None)
        heapq.heappush(self.free, slot)
        self.has_stale_rows = True

    def seat(self, sequence: Sequence, slot: int, num_tokens: int, computed: int) -> None:
        """Describes a sequence whose tokens are already in the slot's row."""
        self.sequences[slot] = sequence
        sequence.slot = slot
        sequence.output = None
        self.num_tokens[slot] = num_tokens
        self.num_computed_tokens[slot] = computed
        self.set_draws(slot, sequence, sequence.choice)
        self.set_bounds(sequence)

    def set_draws(self, slot: int, sequence: Sequence, choice: int) -> None:
        """Makes the slot's draws those of one choice of the sequence's request."""
        request = sequence.request
        num_top = request.search.num_top if request.search else request.source.params.logprobs
        self.num_top[slot] = NO_LOGPROBS if num_top is None else num_top
        self.request_ids[slot] = request.source.request_id
        self.choices[slot] = choice
        self.is_beam[slot] = request.search is not None
        self.new_samplers[slot] = request.sampler(choice)

    def set_bounds(self, sequence: Sequence) -> None:
        """Call this when the request has branched, and when a beam has got its next token."""
        request, slot = sequence.request, sequence.slot
        last = request.max_len - 1
        is_held = request.search is not None or request.num_branches > 1
        self.horizon[slot] = min(last, int(self.num_tokens[slot])) if is_held else last
        is_plain = (
            request.started
            and request.search is None
            and not request.stop_strings
            and request.source.params.logprobs is None
        )
        self.watch_from[slot] = last if is_plain else 0

    def num_behind(self, sequence: Sequence) -> int:
        """The tokens that steps may compute for it now. Without a slot it has none."""
        if (slot := sequence.slot) == NO_SLOT:
            return 0
        return int(min(self.num_tokens[slot], self.horizon[slot]) - self.num_computed_tokens[slot])

    def rope_positions(
        self, slots: Int32Array, starts: Int32Array, counts: Int32Array
    ) -> Int32Array:
        """[tokens, 3], for chunks that lie after their sequences' images."""
        first_rows = counts.cumsum(dtype=np.int32) - counts
        offsets = (starts - self.rope_lags[slots] - first_rows).repeat(counts)
        positions: Int32Array = offsets + np.arange(len(offsets), dtype=np.int32)
        return positions[:, None].repeat(3, axis=1)

    def output_of(self, sequence: Sequence) -> Int32Array:
        """A view of the known tokens after the prompt, wherever they are."""
        if sequence.slot == NO_SLOT:
            return _NO_TOKENS if sequence.output is None else sequence.output
        row: Int32Array = self.tables.tokens[sequence.slot]
        return row[sequence.request.prompt_len : self.num_tokens[sequence.slot]]

    def fill_row(self, slot: int, prompt: Int32Array, output: Int32Array) -> int:
        """Returns the number of tokens."""
        num_tokens = len(prompt) + len(output)
        self.tables.tokens[slot, : len(prompt)] = prompt
        if len(output):
            self.tables.tokens[slot, len(prompt) : num_tokens] = output
        return num_tokens
