"""Where one choice's text stands in its grammar, and which tokens may come next."""

import copy
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from ebbtide.request import EngineRequest, ThinkingMarkers, Vocabulary
from ebbtide.structured.errors import GrammarError
from ebbtide.structured.guards.json_position import Position
from ebbtide.structured.guards.masks import GuardMasks
from ebbtide.types.arrays import Int32Array

if TYPE_CHECKING:
    from llguidance import LLMatcher


Consume = Callable[["LLMatcher", int], bool]  # gives a matcher a token; false if that fails


def consume(matcher: "LLMatcher", token: int) -> bool:
    return matcher.consume_token(token)


def allows(mask: Int32Array, token: int) -> bool:
    return bool(mask.item(token >> 5) >> (token & 31) & 1)


def _put(mask: Int32Array, token: int, allowed: bool) -> None:
    if allows(mask, token) != allowed:
        mask.view(np.uint32)[token >> 5] ^= np.uint32(1 << (token & 31))


class TokenRules:
    """What one request adds to its grammar's masks: its end tokens, thinking and header."""

    def __init__(self, request: EngineRequest, vocabulary: Vocabulary, vocab_size: int) -> None:
        assert request.grammar is not None
        self.thinking: ThinkingMarkers | None = request.grammar.thinking
        self.header = request.grammar.header_token_ids
        self.end_tokens = request.end_token_ids
        self._own_end = request.eos_token_ids[0]  # the one that matchers know
        self._puts_off_ending = request.params.ignore_eos
        self.vocabulary = vocabulary
        self.mask_words = -(-vocab_size // 32)
        self._vocab_size = vocab_size
        self._thinking_masks: dict[int, Int32Array] = {}

    def adjust_ends(self, mask: Int32Array) -> None:
        """End tokens are for where the text is complete, or where nothing else can follow."""
        if len(self.end_tokens) == 1 and not self._puts_off_ending:
            return
        is_complete = allows(mask, self._own_end)
        original = mask.copy()
        mask &= ~self._end_mask
        is_stuck = not mask.any()
        if is_complete and (is_stuck or not self._puts_off_ending):
            mask |= self._end_mask
        elif is_stuck:
            mask[:] = original

    def thinking_mask(self, tail: bytes) -> Int32Array:
        """No token may end the text, or run on past the marker, where the grammar begins."""
        assert self.thinking is not None
        marker = self.thinking.end
        begun = max(size for size in range(len(marker)) if tail.endswith(marker[:size]))
        if begun not in self._thinking_masks:
            mask = ~self._end_mask
            for token in self._tokens_that_pass(marker, begun):
                _put(mask, token, False)
            self._thinking_masks[begun] = mask
        return self._thinking_masks[begun]

    def _tokens_that_pass(self, marker: bytes, begun: int) -> list[int]:
        """Those with bytes after the marker's end, once its first `begun` bytes are written."""
        data, offsets = self.vocabulary.data, self.vocabulary.offsets
        found = []
        for rest in {marker, marker[begun:]}:
            place = -1
            while (place := data.find(rest, place + 1)) >= 0:
                found.append(place)
        tokens = np.unique(np.searchsorted(offsets, found, side="right") - 1).tolist()

        def runs_past(token: int) -> bool:
            text = marker[:begun] + self.vocabulary.bytes_of(token)
            return marker in text[:-1]

        return [token for token in tokens if token < self._vocab_size and runs_past(token)]

    @cached_property
    def _end_mask(self) -> Int32Array:
        mask = np.zeros(self.mask_words, np.int32)
        for token in self.end_tokens:
            _put(mask, token, True)
        return mask


class GrammarMatcher:
    """It depends on the output's tokens alone, so preemption and forks have nothing to repair."""

    __slots__ = (
        "_due",
        "_guards",
        "_matcher",
        "_num_opened",
        "_position",
        "_start",
        "_tail",
        "num_tokens",
        "rules",
    )

    def __init__(self, start: "LLMatcher", guards: GuardMasks | None, rules: TokenRules) -> None:
        self.num_tokens = 0  # of the output, that it has taken
        self._start = start
        self._guards = guards
        self._position = Position()  # in the text that the matcher has taken
        self.rules = rules
        self._due = rules.header  # tokens that must come before the matcher's text
        thinking = rules.thinking
        is_thinking = thinking is not None and not thinking.start_token_ids
        # None while the output is thinking, or can be nothing but the start of it.
        self._matcher = None if is_thinking else start.deep_copy()
        self._tail = b"" if is_thinking else None  # the last bytes of the thinking, during it
        # While the whole output is a part of the marker that starts the thinking, its tokens.
        self._num_opened = 0 if thinking is not None and not is_thinking else None

    def fork(self) -> "GrammarMatcher":
        twin = copy.copy(self)
        if self._matcher is not None:
            twin._matcher = self._matcher.deep_copy()
        return twin

    def advance(self, token: int, consume: Consume) -> None:
        """Takes a token that the mask allowed, and that did not end the text."""
        self.num_tokens += 1
        if self._tail is not None:
            self._think(self._tail + self.rules.vocabulary.bytes_of(token))
        elif self._num_opened is not None and token == self._next_opening_token():
            self._open(token, self._num_opened + 1)
        elif self._due:
            self._num_opened, self._due = None, self._due[1:]
        else:
            self._num_opened = None
            assert self._matcher is not None
            if not consume(self._matcher, token):
                raise GrammarError(self._matcher.get_error())
            self._move(token)

    def fill(self, mask: Int32Array) -> None:
        """Writes the tokens that may come next into a contiguous row."""
        if self._tail is not None:
            mask[:] = self.rules.thinking_mask(self._tail)
            return
        if self._matcher is None:
            mask.fill(0)
        elif self._due:
            mask.fill(0)
            _put(mask, self._due[0], True)
        else:
            self._matcher.unsafe_compute_mask_ptr(mask.ctypes.data, mask.nbytes)
            if self._matcher.is_error():
                raise GrammarError(self._matcher.get_error())
            if self._guards is not None:
                self._guards.narrow(mask, self._position, self._matcher)
            self.rules.adjust_ends(mask)
        if self._num_opened is not None:
            _put(mask, self._next_opening_token(), True)

    def _move(self, token: int) -> None:
        if self._guards is not None:
            self._position = self._guards.after(self._position, token)

    def _next_opening_token(self) -> int:
        assert self.rules.thinking is not None
        return self.rules.thinking.start_token_ids[self._num_opened or 0]

    def _open(self, token: int, num_opened: int) -> None:
        assert self.rules.thinking is not None
        if num_opened == len(self.rules.thinking.start_token_ids):
            self._matcher, self._num_opened, self._tail = None, None, b""
            return
        self._num_opened = num_opened
        # The header, or the grammar's own text, may begin as the marker does.
        if self._due:
            self._matcher = self._matcher if token == self._due[0] else None
            self._due = self._due[1:]
            return
        if self._matcher is not None and not self._matcher.try_consume_tokens([token]):
            self._matcher = None
        self._move(token)

    def _think(self, text: bytes) -> None:
        assert self.rules.thinking is not None
        marker = self.rules.thinking.end
        if marker in text:
            self._matcher, self._tail = self._start.deep_copy(), None
            self._position = Position()
            self._due = self.rules.thinking.resume_token_ids + self.rules.header
        else:
            self._tail = text[-len(marker) :]
