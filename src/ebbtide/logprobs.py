"""Logprobs as the Python API returns them, in vLLM's shapes."""

from dataclasses import dataclass, field
from typing import TypeAlias

__all__ = ["Logprob"]


@dataclass(slots=True)
class Logprob:
    """One token's score at one position, from the logits before any penalty or filter."""

    logprob: float
    rank: int | None = None  # 1 for the best token
    decoded_token: str | None = None  # U+FFFD stands for part of a character
    token_bytes: bytes | None = field(default=None, repr=False)


# By token id: first the token that stands at the position, then the best ones, best first.
PositionLogprobs: TypeAlias = dict[int, Logprob]
