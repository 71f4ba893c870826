"""The forms that a prompt takes in the Python API."""

from collections.abc import Sequence
from typing import NotRequired, TypeAlias, TypedDict

__all__ = ["PromptType", "TextPrompt", "TokensPrompt"]


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]  # only requests with the same salt share cached prefixes


class TokensPrompt(TypedDict):
    prompt_token_ids: Sequence[int]
    prompt: NotRequired[str]  # shown in the output, and not tokenized
    cache_salt: NotRequired[str]


PromptType: TypeAlias = str | TextPrompt | TokensPrompt | Sequence[int]
