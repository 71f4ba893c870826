"""Makes the masks of one request's choices, a slice of time at a go, on whichever thread asks.

A matcher catches up with its choice's committed tokens when the next mask is wanted, and drafts are
tried on a copy. So nothing else in the scheduler needs to tell it anything.
"""

import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ebbtide.request import Grammar
from ebbtide.scheduler.sequence import Request
from ebbtide.structured.compiler import Compiled, Compiler
from ebbtide.structured.errors import GrammarError
from ebbtide.structured.matcher import Consume, GrammarMatcher, TokenRules, allows, consume
from ebbtide.types.arrays import Int32Array

# An ambiguous grammar's masks take the cube of the text's length. So a request earns CPU time with
# each mask, and may owe some. The wage follows the machine and the vocabulary, so that it covers an
# ordinary grammar several times over, however slow they are.
_PLAIN_MASKS_PER_WAGE = 16
_LEAST_WAGE_SECONDS = 0.02
_MOST_WAGES_OWED = 10
_LEAST_CREDIT_SECONDS = 0.5
_COST_DECAY = 0.8  # for each mask: one of 100 ms is remembered for 20 more, and one of 3 ms for 5
# llguidance bounds its lexer's work from one mask to the next, and past that refuses any token.
_REPLAYED_TOKENS_PER_MASK = 256


class ChoiceOutput(NamedTuple):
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
        self.has_met_error = False  # which only the other thread can tell from a full automaton
        self._grammar = grammar
        self._compiler = compiler
        self._rules = rules
        self._seconds_owed = 0.0

    def make(
        self, texts: list[ChoiceOutput], seconds: float, is_apart: bool
    ) -> dict[int, Int32Array]:
        """Masks by choice, for `seconds` of this thread's CPU time.

        Only apart from the step's thread may it compile again, or raise GrammarError.
        """
        masks, until = {}, time.thread_time() + seconds
        take = self._compiler.consume_without_gil if is_apart else consume
        self.has_met_error = False
        for text in texts:
            try:
                mask = self._next_mask(text, until, take)
            except GrammarError:
                self.has_met_error = not is_apart
                mask = self._begin_anew(text) if is_apart else None
            if mask is not None:
                masks[text.choice] = mask
            if mask is None or time.thread_time() >= until:
                break
        return masks

    def after_drafts(
        self, choice: int, mask: Int32Array, drafts: list[int], until: float
    ) -> Iterator[Int32Array]:
        """The mask after each draft that may be accepted, while there is time. `mask` is before."""
        matcher = self.compiled.matchers.get(self, {}).get(choice)
        if matcher is None or time.thread_time() >= until:
            return
        matcher = matcher.fork()
        for token in drafts:
            if not allows(mask, token) or token in self._rules.end_tokens:
                return
            try:
                matcher.advance(token, consume)
                mask = self._timed_mask(matcher)
            except GrammarError:
                return  # it will come again if the model does go this way
            yield mask
            if time.thread_time() >= until:
                return

    def _next_mask(self, text: ChoiceOutput, until: float, consume: Consume) -> Int32Array | None:
        """None if the time is up. The matcher then keeps the tokens that it has caught up with."""
        self._check_debt()
        matchers = self.compiled.matchers.setdefault(self, {})
        if text.choice not in matchers:
            start_matcher, guards = self.compiled.start.result(), self.compiled.guards
            matchers[text.choice] = GrammarMatcher(start_matcher, guards, self._rules)
        matcher = matchers[text.choice]
        for token in text.output[matcher.num_tokens :].tolist():
            matcher.advance(token, consume)
            if matcher.num_tokens < len(text.output) and time.thread_time() >= until:
                return None
        start = time.thread_time()
        mask = self._timed_mask(matcher)
        self._seconds_owed = max(0.0, self._seconds_owed + time.thread_time() - start - self._wage)
        return mask

    def _begin_anew(self, text: ChoiceOutput) -> Int32Array:
        """A full automaton fails all who share it. An error in a new one is this text's own."""
        self._check_debt()
        fresh = self._compiler.compile(self._grammar)
        matcher = GrammarMatcher(fresh, self.compiled.guards, self._rules)
        for token in text.output.tolist():
            matcher.advance(token, self._compiler.consume_without_gil)
            if matcher.num_tokens % _REPLAYED_TOKENS_PER_MASK == 0:
                self._timed_mask(matcher)
        mask = self._timed_mask(matcher)
        self.compiled.replace(fresh)
        self.compiled.matchers[self] = {text.choice: matcher}
        return mask

    def _timed_mask(self, matcher: GrammarMatcher) -> Int32Array:
        mask = np.empty(self._rules.mask_words, np.int32)
        start = time.thread_time()
        matcher.fill(mask)
        remembered = _COST_DECAY * self.compiled.mask_seconds
        self.compiled.mask_seconds = max(remembered, time.thread_time() - start)
        return mask

    @property
    def _wage(self) -> float:
        return max(_LEAST_WAGE_SECONDS, _PLAIN_MASKS_PER_WAGE * self._compiler.plain_mask_seconds)

    def _check_debt(self) -> None:
        if self._seconds_owed > max(_LEAST_CREDIT_SECONDS, _MOST_WAGES_OWED * self._wage):
            raise GrammarError("each token takes too long, so it is probably ambiguous")
