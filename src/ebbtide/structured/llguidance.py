"""Makes llguidance's objects in the same way for a grammar's trial and for the engine.

Importing this loads llguidance, so it is imported only when a grammar is first needed.
"""

from collections.abc import Sequence
from typing import cast

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

# llguidance puts this byte, which UTF-8 never uses, in front of a special token.
_SPECIAL_MARK = b"\xff"
_ITEMS_PER_ID = 16
_STEP_LEXER_FUEL = 5_000_000  # about a third of a second, so that the bound on time comes first


class _TokenizerStandIn:
    """What llguidance reads of a tokenizer."""

    is_tokenizer_wrapper = True
    bos_token_id = None

    def __init__(self, tokens: list[bytes], special: Sequence[int], end: int) -> None:
        self.tokens = [b"" if _SPECIAL_MARK in token else token for token in tokens]
        self.special_token_ids = [*special, end]
        self.eos_token_id = end

    def __call__(self, text: str) -> list[int]:
        """No spelling is preferred: any tokens that have the right bytes are allowed."""
        return []


def matcher_tokenizer(
    tokens: list[bytes], special: Sequence[int], end: int, slices: list[str] | None = None
) -> LLTokenizer:
    """A token with no bytes is never allowed, and `end` is wherever the text may end."""
    return LLTokenizer(
        cast(TokenizerWrapper, _TokenizerStandIn(tokens, special, end)), slices=slices
    )


def new_matcher(tokenizer: LLTokenizer, lark: str, most_lexer_states: int) -> LLMatcher:
    """Compiles without the GIL. A fault is reported by the matcher's `get_error`."""
    limits = LLParserLimits(
        max_lexer_states=most_lexer_states,
        # A grammar may offer all its alternatives at one place. Only ambiguity takes more.
        max_items_in_row=2000 + len(lark) // 2,
        # A grammar with a rule for each character parses most of the vocabulary for a mask.
        step_max_items=50_000 + _ITEMS_PER_ID * (tokenizer.vocab_size + len(lark)),
        step_lexer_fuel=_STEP_LEXER_FUEL,
        verbose_errors=False,
    )
    return LLMatcher(tokenizer, LLMatcher.grammar_from_lark(lark), log_level=0, limits=limits)
