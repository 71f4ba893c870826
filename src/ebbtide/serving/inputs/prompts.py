"""Turns a prompt, in any form that a caller may give it, into token ids that a model can take."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ebbtide.request import ModelLimits
from ebbtide.sampling_params import checked_truncation
from ebbtide.tokenizer.tokenizer import EncodedEnd, Tokenizer, required_tokenizer
from ebbtide.types.arrays import Int32Array
from ebbtide.types.checks import checked_integers, checked_text, refusal, shown
from ebbtide.types.errors import InvalidRequestError, PromptTooLongError

MAX_PROMPT_LENGTH = 2**25  # characters or token ids, before truncation

# Text is first tokenized in a window of this many characters for each token that could be used.
_WINDOW_CHARACTERS_PER_TOKEN = 8
# Cutting a text changes the tokens beside the cut, so this many there are not relied on.
_WINDOW_MARGIN_TOKENS = 1_024
_SMALLEST_WINDOW = 2**16


@dataclass(frozen=True, slots=True)
class Prompt:
    """A prompt whose ids and length are checked."""

    token_ids: Int32Array
    text: str | None = None
    cache_salt: str | None = None
    checkpoints: tuple[int, ...] = ()  # in tokens


class PromptEncoder:
    """One model's. Any thread may use it, and every refusal is an `InvalidRequestError`."""

    def __init__(self, tokenizer: Tokenizer | None, limits: ModelLimits) -> None:
        self._tokenizer = tokenizer
        self._context = limits.max_model_len
        self._vocab_size = limits.vocab_size

    def encode(
        self,
        prompt: object,
        add_special_tokens: bool = True,
        truncate_prompt_tokens: int | None = None,
        max_tokens: int | None = 0,
        checkpoints: Sequence[int] = (),
    ) -> Prompt:
        """Takes text, token ids, or a dict with `prompt` or `prompt_token_ids`.

        A truncation of -1 leaves room for `max_tokens`, or for one token if that could never fit.
        `checkpoints` are lengths of the text's prefixes, in characters.
        """
        text, given_ids, cache_salt = _unpack_prompt(prompt)
        context = self._context
        keep = None
        lengths: tuple[int, ...] = ()
        if truncate_prompt_tokens is not None:
            keep = checked_truncation(truncate_prompt_tokens)
            if keep > context:
                raise refusal("truncate_prompt_tokens", f"at most the context, {context:,}", keep)
            if keep == -1:
                keep = context - (1 if max_tokens is None or max_tokens >= context else max_tokens)
        if given_ids is None:
            token_ids, _, lengths = self._encode_text(
                text or "", add_special_tokens, keep, checkpoints
            )
            self.check_range("prompt", token_ids.data)
        elif keep is None and isinstance(given_ids, list) and len(given_ids) > context:
            raise self._too_long(len(given_ids))
        else:
            token_ids = self.check_token_ids("prompt", given_ids)
        if keep is not None and len(token_ids) > keep:
            token_ids = token_ids[len(token_ids) - keep :].copy()
        if len(token_ids) > context:
            raise self._too_long(len(token_ids))
        if not len(token_ids):
            raise InvalidRequestError("prompt is empty. Send at least one token.", "prompt")
        return Prompt(token_ids, text, cache_salt, lengths)

    def check_token_ids(self, name: str, token_ids: object) -> Int32Array:
        """A new array of the ids, all of which the model has."""
        if hasattr(token_ids, "tolist"):  # a NumPy array or a tensor
            token_ids = token_ids.tolist()
        items = checked_integers(name, token_ids, MAX_PROMPT_LENGTH)
        self.check_range(name, items)
        return np.array(items, np.int32)

    def check_range(self, name: str, token_ids: Collection[int]) -> None:
        for token_id in (min(token_ids, default=0), max(token_ids, default=0)):
            if not 0 <= token_id < self._vocab_size:
                raise InvalidRequestError(
                    f"{name} has token id {shown(token_id)}, which is out of range: this model's "
                    f"vocabulary has ids 0 to {self._vocab_size - 1}.",
                    name,
                )

    def _encode_text(
        self, text: str, add_special_tokens: bool, keep: int | None, prefixes: Sequence[int]
    ) -> EncodedEnd:
        """Does work in proportion to the context, however long the text is."""
        encode = required_tokenizer(self._tokenizer, "prompt").encode_end
        usable = keep or self._context
        window = max(_WINDOW_CHARACTERS_PER_TOKEN * usable, _SMALLEST_WINDOW)
        while window < len(text):
            in_window = [prefix - (len(text) - window) for prefix in prefixes]
            encoded = encode(text[-window:], add_special_tokens, keep, in_window)
            if encoded.length > usable + _WINDOW_MARGIN_TOKENS:
                if keep is None:
                    estimate = encoded.length * len(text) // window
                    raise self._too_long(estimate, f"{len(text):,} characters, about ")
                return encoded
            window *= 2
        return encode(text, add_special_tokens, keep, prefixes)

    def _too_long(self, num_tokens: int, prefix: str = "") -> PromptTooLongError:
        return PromptTooLongError(
            f"prompt has {prefix}{num_tokens:,} tokens; this model's maximum context length is "
            f"{self._context:,} tokens. Shorten it or pass truncate_prompt_tokens.",
            num_tokens,
            self._context,
        )


def _unpack_prompt(prompt: object) -> tuple[str | None, object, str | None]:
    """Returns the text, the token ids and the cache salt, each if it was given."""
    fields: Mapping[Any, Any]
    if isinstance(prompt, Mapping):
        fields = {key: value for key, value in prompt.items() if value is not None}
    elif isinstance(prompt, str):
        fields = {"prompt": prompt}
    elif isinstance(prompt, list | tuple | range) or hasattr(prompt, "tolist"):
        fields = {"prompt_token_ids": prompt}
    else:
        raise refusal("prompt", "a string, token ids, or a dict that holds either", prompt)
    for key, value in fields.items():
        is_empty = isinstance(value, dict) and not value  # as in multi_modal_data={}
        if key not in ("prompt", "prompt_token_ids", "cache_salt") and not is_empty:
            raise InvalidRequestError(
                f"prompt has the key {shown(key)}, which is not supported. Its keys are prompt, "
                "prompt_token_ids and cache_salt.",
                "prompt",
            )
    text, token_ids = fields.get("prompt"), fields.get("prompt_token_ids")
    if text is None and token_ids is None:
        raise refusal("prompt", "a dict with prompt or prompt_token_ids", prompt)
    if text is not None and len(checked_text("prompt", text)) > MAX_PROMPT_LENGTH:
        raise InvalidRequestError(
            f"prompt has {len(text):,} characters; the limit is {MAX_PROMPT_LENGTH:,}.", "prompt"
        )
    return text, token_ids, fields.get("cache_salt")
