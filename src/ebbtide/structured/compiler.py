"""Compiles grammars beside the step loop, and keeps those that were used last.

Each has passed a trial, so its time, memory and stack are known to be bounded.
"""

import threading
import time
import weakref
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from ebbtide.request import Grammar, Vocabulary
from ebbtide.structured.errors import GrammarError
from ebbtide.structured.guards.json_position import JsonReader
from ebbtide.structured.guards.masks import GuardMasks, TokenIndex
from ebbtide.structured.guards.table import guards_of
from ebbtide.structured.matcher import GrammarMatcher

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher, LLTokenizer

_KEPT_GRAMMARS = 16
_KEPT_COMPILED_BYTES = 4 * 2**20  # a larger one is kept only while a request uses it
# It is parsed character by character, like the slowest of the grammars that are not ambiguous.
_YARDSTICK = "start: CHARACTER+\nCHARACTER: /(?s:.)/"


class Compiled:
    """A matcher at the start of its text. Its copies share an automaton, which grows as they go."""

    def __init__(self) -> None:
        self.start: Future[LLMatcher] = Future()
        self.guards: GuardMasks | None = None
        self.mask_seconds = 0.0  # of the CPU, for the costliest of its recent masks
        # By request and choice. They are here so that none keeps a replaced automaton alive.
        self.matchers: weakref.WeakKeyDictionary[object, dict[int, GrammarMatcher]]
        self.matchers = weakref.WeakKeyDictionary()

    def replace(self, matcher: "LLMatcher") -> None:
        start: Future[LLMatcher] = Future()
        start.set_result(matcher)
        self.start = start
        self.matchers.clear()


class Compiler:
    def __init__(self, vocabulary: Vocabulary, vocab_size: int, end_token: int) -> None:
        self.plain_mask_seconds = 0.0  # of this CPU, for this vocabulary, once it has compiled
        self._vocabulary = vocabulary
        self._vocab_size = vocab_size
        self._end_token = end_token
        self._tokenizer: LLTokenizer | None = None
        self._making_tokenizer = threading.Lock()
        self._in_use: weakref.WeakValueDictionary[str, Compiled] = weakref.WeakValueDictionary()
        self._kept: deque[Compiled] = deque(maxlen=_KEPT_GRAMMARS)  # the last used is last
        # Small grammars do not wait for large or slow ones.
        self._lanes = [ThreadPoolExecutor(1, "ebbtide-grammar") for _ in range(2)]

    def get(self, grammar: Grammar) -> Compiled:
        compiled = self._in_use.get(grammar.lark)
        if compiled is None:
            is_large = grammar.compiled_bytes > _KEPT_COMPILED_BYTES
            lane = self._lanes[is_large or grammar.is_slow_to_compile]
            compiled = self._in_use[grammar.lark] = Compiled()
            lane.submit(self._compile_into, weakref.ref(compiled), grammar)
        if grammar.compiled_bytes <= _KEPT_COMPILED_BYTES:
            if compiled in self._kept:
                self._kept.remove(compiled)
            self._kept.append(compiled)
        return compiled

    def forget_unused(self) -> None:
        self._kept.clear()

    def compile(self, grammar: Grammar) -> "LLMatcher":
        """A matcher that shares nothing with any other."""
        from ebbtide.structured.llguidance import new_matcher

        matcher = new_matcher(self._get_tokenizer(), grammar.lark, grammar.most_lexer_states)
        if matcher.is_error():
            raise GrammarError(matcher.get_error())
        return matcher

    def consume_without_gil(self, matcher: "LLMatcher", token: int) -> bool:
        """A token can take as long as a mask, and the matcher's own method holds the GIL."""
        executor, bystander = self._parallel
        # The executor too holds it for a single matcher.
        return executor.consume_token_par([(matcher, token), (bystander, token)])[0]

    @cached_property
    def _parallel(self) -> "tuple[LLExecutor, LLMatcher]":
        """With a matcher that has failed, and so does nothing with a token."""
        from llguidance import LLExecutor, LLMatcher

        return LLExecutor(1), LLMatcher(self._get_tokenizer(), "", log_level=0)

    @cached_property
    def _token_index(self) -> TokenIndex:
        return TokenIndex(self._vocabulary, self._vocab_size)

    def _compile_into(self, wanted: "weakref.ref[Compiled]", grammar: Grammar) -> None:
        if (compiled := wanted()) is None:
            return  # its requests have left while it was queued
        try:
            matcher = self.compile(grammar)
            if guards := guards_of(grammar.lark):
                compiled.guards = GuardMasks(JsonReader(guards), self._token_index)
            compiled.mask_seconds = _time_a_mask(matcher.deep_copy())
        except BaseException as error:  # a panic in Rust is no Exception
            compiled.start.set_exception(error)
        else:
            compiled.start.set_result(matcher)

    def _get_tokenizer(self) -> "LLTokenizer":
        from ebbtide.structured.llguidance import matcher_tokenizer, new_matcher

        with self._making_tokenizer:
            if self._tokenizer is None:
                vocabulary, size = self._vocabulary, self._vocab_size
                tokens = vocabulary.pieces(size)[:size]
                special = np.flatnonzero(vocabulary.special[:size]).tolist()
                self._tokenizer = matcher_tokenizer(tokens, special, self._end_token)
                plain = new_matcher(self._tokenizer, _YARDSTICK, Grammar().most_lexer_states)
                self.plain_mask_seconds = _time_a_mask(plain)
            return self._tokenizer


def _time_a_mask(matcher: "LLMatcher") -> float:
    start = time.thread_time()
    matcher.compute_bitmask()
    return time.thread_time() - start
