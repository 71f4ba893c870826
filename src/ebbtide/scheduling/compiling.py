"""Compiles grammars beside the step loop, and keeps those that were used last.

Each has passed a trial, so its time, memory and stack are known to be bounded.
"""

import threading
import time
import weakref
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING

import numpy as np

from ebbtide.scheduling.cursors import GrammarError
from ebbtide.types.requests import Grammar, Vocabulary

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_KEPT_GRAMMARS = 16
_KEPT_COMPILED_BYTES = 4 * 2**20  # a larger one is kept only while a request uses it
# It is parsed character by character, like the slowest of the grammars that are not ambiguous.
_YARDSTICK = "start: CHARACTER+\nCHARACTER: /(?s:.)/"


class Compiled:
    """A matcher at the start of its text. Its copies share an automaton, which grows as they go."""

    def __init__(self, start: "Future[LLMatcher]") -> None:
        self.start = start

    def replace(self, matcher: "LLMatcher") -> None:
        self.start = Future()
        self.start.set_result(matcher)


class Compiler:
    def __init__(self, vocabulary: Vocabulary, vocab_size: int, end_token: int) -> None:
        self.plain_mask_seconds = 0.0  # of this CPU, for this vocabulary, once it has compiled
        self._vocabulary = vocabulary
        self._vocab_size = vocab_size
        self._end_token = end_token
        self._tokenizer: LLTokenizer | None = None
        self._making_tokenizer = threading.Lock()
        self._in_use: weakref.WeakValueDictionary[str, Compiled] = weakref.WeakValueDictionary()
        self._kept: OrderedDict[str, Compiled] = OrderedDict()  # the last used is last
        # Small grammars do not wait for large ones.
        self._lanes = [ThreadPoolExecutor(1, "ebbtide-grammar") for _ in range(2)]

    def get(self, grammar: Grammar) -> Compiled:
        compiled = self._in_use.get(grammar.lark)
        if compiled is None:
            lane = self._lanes[grammar.compiled_bytes > _KEPT_COMPILED_BYTES]
            compiled = self._in_use[grammar.lark] = Compiled(lane.submit(self.compile, grammar))
        if grammar.compiled_bytes <= _KEPT_COMPILED_BYTES:
            self._kept[grammar.lark] = compiled
            self._kept.move_to_end(grammar.lark)
            if len(self._kept) > _KEPT_GRAMMARS:
                self._kept.popitem(last=False)
        return compiled

    def forget_unused(self) -> None:
        self._kept.clear()

    def compile(self, grammar: Grammar) -> "LLMatcher":
        """A matcher that shares nothing with any other."""
        from ebbtide.types.matchers import new_matcher

        matcher = new_matcher(self._get_tokenizer(), grammar.lark, grammar.most_lexer_states)
        if matcher.is_error():
            raise GrammarError(matcher.get_error())
        return matcher

    def _get_tokenizer(self) -> "LLTokenizer":
        from ebbtide.types.matchers import matcher_tokenizer

        with self._making_tokenizer:
            if self._tokenizer is None:
                vocabulary, size = self._vocabulary, self._vocab_size
                tokens = vocabulary.pieces(size)[:size]
                special = np.flatnonzero(vocabulary.special[:size]).tolist()
                self._tokenizer = matcher_tokenizer(tokens, special, self._end_token)
                self.plain_mask_seconds = _time_a_plain_mask(self._tokenizer)
            return self._tokenizer


def _time_a_plain_mask(tokenizer: "LLTokenizer") -> float:
    from ebbtide.types.matchers import new_matcher

    matcher = new_matcher(tokenizer, _YARDSTICK, Grammar().most_lexer_states)
    start = time.thread_time()
    matcher.compute_bitmask()
    return time.thread_time() - start
