"""The host's half of the sampler: each slot's settings, and what they mean for a step's rows.

Lists of tokens have no useful bound, so none stays on the device. A step sends each row's numbers,
a bit mask if it may draw only some tokens, and a list of edits to single logits.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ebbtide.backends.cuda.kernels.logits import EDIT, ROW
from ebbtide.types.arrays import BoolArray, Int32Array
from ebbtide.types.step import DRAW, NO_MASK, PENDING_TOKEN, SamplerSpec, StepBatch

_GREEDY_TEMPERATURE = 1e-5  # below this the draw is the best token, as in vLLM
_ALWAYS = -1  # in `EDIT.after`
_FLOAT32 = np.finfo(np.float32)


class RowSettings(NamedTuple):
    """For some of a step's output rows."""

    rows: NDArray[Any]  # ROW records
    masks: Int32Array | None
    edits: NDArray[Any] | None  # EDIT records
    has_penalties: bool


def pack_bits(flags: BoolArray) -> Int32Array:
    """Token t is bit t % 32 of word t // 32."""
    padded = np.pad(flags, (0, -len(flags) % 32))
    return np.packbits(padded, bitorder="little").view(np.int32)


def _scramble(bits: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's output function, as in the CPU's sampler."""
    bits = bits + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


def _row_of(spec: SamplerSpec, vocab_size: int) -> NDArray[Any]:
    """The fields of a ROW that are the same at every step."""
    is_greedy = spec.temperature < _GREEDY_TEMPERATURE
    gap = spec.temperature * math.log(spec.min_p) if spec.min_p > 0 else -math.inf
    fields = {
        "prompt_len": spec.prompt_len,
        "mask": NO_MASK,
        "fallback": spec.allowed_token_ids[0] if spec.allowed_token_ids else 0,
        "top_k": spec.top_k if 0 < spec.top_k < vocab_size else 0,
        "scale": 0 if is_greedy else max(1 / spec.temperature, float(_FLOAT32.tiny)),
        "top_p": spec.top_p,
        "min_p_gap": gap if gap > float(_FLOAT32.min) else -math.inf,
        "presence": spec.presence_penalty,
        "frequency": spec.frequency_penalty,
        "repetition": spec.repetition_penalty,
    }
    return np.array(tuple(fields.get(name, 0) for name in ROW.names or ()), ROW)


def _edits(tokens: Iterable[int], amounts: Any = -np.inf, after: Any = _ALWAYS) -> NDArray[Any]:
    ids = np.fromiter(tokens, np.int32)
    edits = np.zeros(len(ids), EDIT)
    edits["token"], edits["amount"], edits["after"] = ids, amounts, after
    return edits


class _Lists:
    """The settings of one sequence that name tokens."""

    def __init__(self, spec: SamplerSpec, vocab_size: int) -> None:
        self._spec = spec
        self.allowed: Int32Array | None = None
        if spec.allowed_token_ids:
            flags = np.zeros(vocab_size, np.bool_)
            flags[list(spec.allowed_token_ids)] = True
            self.allowed = pack_bits(flags)
        amounts = [amount for _, amount in spec.logit_bias]
        self.biases = _edits((token for token, _ in spec.logit_bias), amounts)
        self._ends = _edits(spec.end_token_ids)
        self._never = _edits(word[0] for word in spec.bad_words if len(word) == 1)
        # The last token so far may still be on the device, so words are found by those before it.
        tails = defaultdict(list)
        for word in spec.bad_words:
            if len(word) > 1:
                tails[word[:-2]].append(word[-2:])
        self._words = {
            lead: _edits((last for _, last in pairs), after=[before for before, _ in pairs])
            for lead, pairs in tails.items()
        }
        self._lead_lengths = {len(lead) for lead in tails}

    def bans(self, history: Int32Array) -> list[NDArray[Any]]:
        output = history[self._spec.prompt_len :]
        bans = [self._never]
        if len(output) < self._spec.min_tokens:
            bans.append(self._ends)
        for length in self._lead_lengths:
            if length < len(output):
                lead = tuple(output[len(output) - 1 - length : -1].tolist())
                if lead in self._words:
                    bans.append(self._words[lead])
        return bans


class SamplerSettings:
    def __init__(self, max_slots: int, vocab_size: int) -> None:
        self.known = pack_bits(np.ones(vocab_size, np.bool_))
        self.has_penalties = np.zeros(max_slots, np.bool_)
        self._vocab_size = vocab_size
        self._rows = np.full(max_slots, _row_of(SamplerSpec(prompt_len=0), vocab_size))
        self._seeds = np.zeros(max_slots, np.uint64)
        self._choices = np.zeros(max_slots, np.uint64)
        self._has_lists = np.zeros(max_slots, np.bool_)
        self._lists: dict[int, _Lists] = {}

    def set_known(self, known: BoolArray) -> None:
        flags = np.zeros(self._vocab_size, np.bool_)
        flags[: len(known)] = known[: self._vocab_size]
        self.known = pack_bits(flags)

    def forget(self, slots: Iterable[int]) -> None:
        slots = list(slots)
        self._rows[slots] = _row_of(SamplerSpec(prompt_len=0), self._vocab_size)
        self.has_penalties[slots] = self._has_lists[slots] = False
        for slot in self._lists.keys() & slots:
            del self._lists[slot]

    def set(self, slot: int, spec: SamplerSpec) -> None:
        self._check(spec)
        self._rows[slot] = _row_of(spec, self._vocab_size)
        self._seeds[slot], self._choices[slot] = spec.seed, spec.choice
        penalties = spec.presence_penalty, spec.frequency_penalty, spec.repetition_penalty - 1
        self.has_penalties[slot] = any(penalties)
        lists = spec.allowed_token_ids, spec.logit_bias, spec.bad_words, spec.min_tokens
        self._has_lists[slot] = any(lists)
        self._lists.pop(slot, None)
        if any(lists):
            self._lists[slot] = _Lists(spec, self._vocab_size)

    def of_rows(self, batch: StepBatch, part: slice, positions: Int32Array) -> RowSettings:
        """For that part of the output rows. `positions` are those of the step's input rows."""
        slots, input_rows = batch.output_slots[part], batch.output_rows[part]
        lengths = positions[input_rows] + 1
        rows = self._rows[slots]
        rows["slot"] = slots
        rows["history_len"] = lengths
        rows["target"] = batch.output_targets[part]
        rows["num_top"] = batch.output_num_top[part]
        counters = self._choices[slots] << np.uint64(32) | lengths.astype(np.uint64)
        keys = _scramble(_scramble(self._seeds[slots]) ^ counters)
        rows["noise_low"] = keys.astype(np.uint32)
        rows["noise_high"] = (keys >> np.uint64(32)).astype(np.uint32)

        is_drawn = batch.output_targets[part] == DRAW
        masks: dict[int, Int32Array] = {}
        if batch.masks is not None:
            for row, index in enumerate(batch.masks.of_output[part].tolist()):
                if index != NO_MASK:
                    masks[row] = batch.masks.bits[index]
        edits: dict[int, list[NDArray[Any]]] = {}
        for row in np.flatnonzero(self._has_lists[slots] & is_drawn).tolist():
            lists = self._lists[int(slots[row])]
            history = batch.tables.tokens[slots[row], : lengths[row]]
            bans = lists.bans(history)
            if row in masks and not self._leaves_a_token(masks[row], lists, bans, history[-1]):
                edits[row] = [lists.biases]
                continue
            edits[row] = [lists.biases, *bans]
            if lists.allowed is not None:
                masks[row] = masks.get(row, lists.allowed) & lists.allowed
        rows["mask"][list(masks)] = np.arange(len(masks))
        return RowSettings(
            rows,
            np.stack(list(masks.values())) if masks else None,
            _join_edits(edits, input_rows),
            bool((self.has_penalties[slots] & is_drawn).any()),
        )

    def _leaves_a_token(
        self, mask: Int32Array, lists: _Lists, bans: list[NDArray[Any]], last_token: int
    ) -> bool:
        assert last_token != PENDING_TOKEN, "a grammar's mask follows from the last token"
        left = mask & self.known
        if lists.allowed is not None:
            left &= lists.allowed
        for edits in bans:
            tokens = edits["token"][(edits["after"] == _ALWAYS) | (edits["after"] == last_token)]
            np.bitwise_and.at(left, tokens >> 5, ~(np.int32(1) << (tokens & 31)))
        return bool(left.any())

    def _check(self, spec: SamplerSpec) -> None:
        """On a GPU, a write outside the logits would fail every later request too."""
        biased = [token for token, _ in spec.logit_bias]
        for tokens in (spec.end_token_ids, spec.allowed_token_ids, biased, *spec.bad_words):
            if tokens and not 0 <= min(tokens) <= max(tokens) < self._vocab_size:
                raise ValueError("a sampler names a token outside the vocabulary")


def _join_edits(
    edits: dict[int, list[NDArray[Any]]], input_rows: Int32Array
) -> NDArray[Any] | None:
    counts = [sum(map(len, parts)) for parts in edits.values()]
    if not any(counts):
        return None
    # Joining the bytes spares NumPy a comparison of the record types for each part.
    joined = np.frombuffer(
        bytearray().join(part.data for row in edits.values() for part in row), EDIT
    )
    joined["row"] = np.repeat(list(edits), counts)
    joined["input_row"] = input_rows[joined["row"]]
    return joined
