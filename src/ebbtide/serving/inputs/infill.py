"""Fill in the middle: a prompt that asks for the text between a prefix and a suffix."""

from collections.abc import Mapping
from typing import NamedTuple

from ebbtide.types.errors import InvalidRequestError

# The tokens before the prefix, the suffix and the middle.
_SPELLINGS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite
    ("<\uff5cfim▁begin\uff5c>", "<\uff5cfim▁hole\uff5c>", "<\uff5cfim▁end\uff5c>"),  # DeepSeek
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
)
_SUFFIX_FIRST = ("[SUFFIX]", "[PREFIX]")  # Mistral
# A middle ends as a file does, which a chat model's end tokens need not cover.
_ENDS = ("<|endoftext|>", "<|fim_pad|>", "<|file_sep|>", "<file_sep>", "<|file_separator|>")


class Infill(NamedTuple):
    prompt: str
    end_token_ids: tuple[int, ...]


def infill(prefix: object, suffix: str, added_tokens: Mapping[str, int]) -> Infill:
    if not isinstance(prefix, str):
        raise InvalidRequestError("suffix needs a prompt that is text, not token ids.", "suffix")
    for marks in (*_SPELLINGS, _SUFFIX_FIRST):
        if all(mark in added_tokens for mark in marks):
            texts = (suffix, prefix) if marks is _SUFFIX_FIRST else (prefix, suffix, "")
            prompt = "".join(mark + text for mark, text in zip(marks, texts, strict=True))
            ends = (added_tokens[token] for token in (*marks, *_ENDS) if token in added_tokens)
            return Infill(prompt, tuple(ends))
    raise InvalidRequestError(
        "suffix is given, but this model's vocabulary has no tokens for filling in the middle, "
        "such as <|fim_prefix|>. Leave it out.",
        "suffix",
    )
