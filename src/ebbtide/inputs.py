"""The forms that a prompt takes in the Python API."""

from collections.abc import Mapping, Sequence
from typing import Any, NotRequired, TypeAlias, TypedDict

__all__ = ["PromptType", "TextPrompt", "TokensPrompt"]


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]  # only requests with the same salt share cached prefixes
    multi_modal_data: NotRequired[Mapping[str, Any]]  # {"image": one image, or a list}
    mm_processor_kwargs: NotRequired[Mapping[str, Any]]


class TokensPrompt(TypedDict):
    prompt_token_ids: Sequence[int]
    prompt: NotRequired[str]  # shown in the output, and not tokenized
    cache_salt: NotRequired[str]
    multi_modal_data: NotRequired[Mapping[str, Any]]
    mm_processor_kwargs: NotRequired[Mapping[str, Any]]


PromptType: TypeAlias = str | TextPrompt | TokensPrompt | Sequence[int]
