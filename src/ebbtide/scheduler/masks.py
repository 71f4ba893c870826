"""Makes the masks of one request's choices, a slice of time at a go, on whichever thread asks.

A cursor catches up with its choice's committed tokens when the next mask is wanted, and drafts are
tried on a copy. So nothing else in the scheduler needs to tell it anything.
"""

import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ebbtide.request import Grammar
from ebbtide.scheduler.sequence import Request
from ebbtide.structured.compiler import Compiled, Compiler
from ebbtide.structured.errors import GrammarError
from ebbtide.structured.matcher import Consume, GrammarMatcher, TokenRules, allows, consume
from ebbtide.types.arrays import Int32Array

if TYPE_CHECKING:
    from llguidance import LLMatcher

# An ambiguous grammar's masks take the cube of the text's length. So a request earns CPU time with
# each mask, and may owe some. The wage follows the machine and the vocabulary, so that it covers an
# ordinary grammar several times over, however slow they are.
_PLAIN_MASKS_PER_WAGE = 16
_LEAST_WAGE_SECONDS = 0.02
_MOST_WAGES_OWED = 10
_LEAST_CREDIT_SECONDS = 0.5
_COST_DECAY = 0.8  # for each mask: one of 100 ms is remembered for 20 more, and one of 3 ms for 5


class Text(NamedTuple):
    """A choice that needs its next mask."""

    choice: int
    output: Int32Array  # its committed tokens


class RequestMasks:
    """One thread at a time may work for all the requests that share `compiled`."""

    def __init__(
        self, request: Request, grammar: Grammar, compiler: Compiler, rules: TokenRules
    ) -> None:
        self.request = request
        self.compiled: Compiled = compiler.get(grammar)
        self.ready: dict[int, Int32Array] = {}  # by choice: the mask of its next draw
        self.steps_waited = 0
        self.has_met_error = False  # which only `make_apart` can tell from a full automaton
        self._grammar = grammar
        self._compiler = compiler
        self._rules = rules
        self._seconds_owed = 0.0

    def make(self, texts: list[Text], until: float) -> None:
        """For the step's thread. Fills `ready`, until that thread's CPU time reaches `until`."""
        try:
            for text in texts:
                mask = self._next_mask(text, until, consume)
                if mask is None:
                    return
                self.ready[text.choice] = mask
                if time.thread_time() >= until:
                    return
        except GrammarError:
            self.has_met_error = True

    def make_apart(self, texts: list[Text], seconds: float) -> dict[int, Int32Array]:
        """For another thread. Returns masks by choice, or raises GrammarError."""
        masks, until = {}, time.thread_time() + seconds
        for text in texts:
            try:
                mask = self._next_mask(text, until, self._compiler.consume_without_gil)
            except GrammarError:
                self._check_debt()
                mask = self._begin_anew(text)
            if mask is None:
                break
            masks[text.choice] = mask
            if time.thread_time() >= until:
                break
        self.has_met_error = False
        return masks

    def after_drafts(
        self, choice: int, mask: Int32Array, drafts: list[int], until: float
    ) -> Iterator[Int32Array]:
        """The mask after each draft that may be accepted, while there is time. `mask` is before."""
        cursor = self.compiled.cursors.get(self, {}).get(choice)
        if cursor is None or time.thread_time() >= until:
            return
        cursor = cursor.fork()
        for token in drafts:
            if not allows(mask, token) or token in self._rules.end_tokens:
                return
            try:
                cursor.advance(token, consume)
                mask = self._timed_mask(cursor)
            except GrammarError:
                return  # it will come again if the model does go this way
            yield mask
            if time.thread_time() >= until:
                return

    def _next_mask(self, text: Text, until: float, consume: Consume) -> Int32Array | None:
        """None if the time is up. The cursor then keeps the tokens that it has caught up with."""
        self._check_debt()
        cursors = self.compiled.cursors.setdefault(self, {})
        if text.choice not in cursors:
            cursors[text.choice] = self._new_cursor(self.compiled.start.result())
        cursor = cursors[text.choice]
        for token in text.output[cursor.num_tokens :].tolist():
            cursor.advance(token, consume)
            if cursor.num_tokens < len(text.output) and time.thread_time() >= until:
                return None
        start = time.thread_time()
        mask = self._timed_mask(cursor)
        self._seconds_owed = max(0.0, self._seconds_owed + time.thread_time() - start - self._wage)
        return mask

    def _begin_anew(self, text: Text) -> Int32Array:
        """A full automaton fails all who share it. An error in a new one is this text's own."""
        fresh = self._compiler.compile(self._grammar)
        cursor = self._new_cursor(fresh)
        for token in text.output.tolist():
            cursor.advance(token, self._compiler.consume_without_gil)
        mask = self._timed_mask(cursor)
        self.compiled.replace(fresh)
        self.compiled.cursors[self] = {text.choice: cursor}
        return mask

    def _new_cursor(self, start: "LLMatcher") -> GrammarMatcher:
        return GrammarMatcher(start, self.compiled.guards, self._rules)

    def _timed_mask(self, cursor: GrammarMatcher) -> Int32Array:
        mask = np.empty(self._rules.mask_words, np.int32)
        start = time.thread_time()
        cursor.fill(mask)
        remembered = _COST_DECAY * self.compiled.mask_seconds
        self.compiled.mask_seconds = max(remembered, time.thread_time() - start)
        return mask

    @property
    def _wage(self) -> float:
        return max(_LEAST_WAGE_SECONDS, _PLAIN_MASKS_PER_WAGE * self._compiler.plain_mask_seconds)

    def _check_debt(self) -> None:
        if self._seconds_owed > max(_LEAST_CREDIT_SECONDS, _MOST_WAGES_OWED * self._wage):
            raise GrammarError("each token takes too long, so it is probably ambiguous")
