"""Turns a prompt, in any form that a caller may give it, into token ids that a model can take."""

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ebbtide.chat.images import text_only
from ebbtide.multimodal.placeholders import (
    ImageTokens,
    Outline,
    OutlineText,
    ReadImage,
    expand,
    expanded_length,
    outline_of_ids,
    spans_of_placeholders,
)
from ebbtide.request import ModelLimits
from ebbtide.sampling_params import checked_truncation
from ebbtide.serving.inputs.images import ImageOptions, ImagePrompt, ImageReader
from ebbtide.tokenizer.tokenizer import EncodedEnd, Tokenizer, required_tokenizer
from ebbtide.types.arrays import Int32Array
from ebbtide.types.checks import checked_integers, checked_text, refusal, shown
from ebbtide.types.errors import InvalidRequestError, PromptTooLongError
from ebbtide.types.images import PromptImage

MAX_PROMPT_LENGTH = 2**25  # characters or token ids, before truncation

# Text is first tokenized in a window of this many characters for each token that could be used.
_WINDOW_CHARACTERS_PER_TOKEN = 8
# Cutting a text changes the tokens beside the cut, so this many there are not relied on.
_WINDOW_MARGIN_TOKENS = 1_024
_SMALLEST_WINDOW = 2**16
# An image is known by its content, so `multi_modal_uuids` can change nothing.
_KEYS = (
    *("prompt", "prompt_token_ids", "cache_salt"),
    *("multi_modal_data", "mm_processor_kwargs", "multi_modal_uuids"),
)


@dataclass(frozen=True, slots=True)
class Prompt:
    """A prompt whose ids and length are checked."""

    token_ids: Int32Array
    text: str | None = None
    cache_salt: str | None = None
    checkpoints: tuple[int, ...] = ()  # in tokens
    images: tuple[PromptImage, ...] = ()


class PromptEncoder:
    """One model's. Any thread may use it, and every refusal is an `InvalidRequestError`."""

    def __init__(
        self, tokenizer: Tokenizer | None, limits: ModelLimits, images: ImageReader | None = None
    ) -> None:
        self._tokenizer = tokenizer
        self._images = images
        self._why_no_images = limits.why_no_images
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
        """Takes text, token ids, a dict with `prompt` or `prompt_token_ids`, or an `ImagePrompt`.

        A truncation of -1 leaves room for `max_tokens`, or for one token if that could never fit.
        `checkpoints` are lengths of the text's prefixes, in characters.
        """
        context, keep = self._context, self._tokens_to_keep(truncate_prompt_tokens, max_tokens)
        if isinstance(prompt, ImagePrompt):
            return self._with_images(prompt, add_special_tokens, keep, checkpoints)
        fields = _fields_of(prompt)
        text, given_ids = fields.get("prompt"), fields.get("prompt_token_ids")
        cache_salt = fields.get("cache_salt")
        if images := self._attached_images(fields):
            encoded = self._with_attached(text, given_ids, images, add_special_tokens, keep)
            return replace(encoded, cache_salt=cache_salt)
        lengths: tuple[int, ...] = ()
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

    def encode_whole(self, prompt: str | ImagePrompt, add_special_tokens: bool) -> Int32Array:
        """However long it is."""
        encode = required_tokenizer(self._tokenizer, "prompt").encode_end
        if isinstance(prompt, str):
            return encode(prompt, add_special_tokens, None).token_ids
        text = OutlineText(prompt.text, prompt.spans, self._image_tokens)
        outline = text.outline(encode(text.text, add_special_tokens, None).token_ids, is_whole=True)
        if (length := expanded_length(outline)) > MAX_PROMPT_LENGTH:
            raise self._too_long(length)
        return expand(outline).token_ids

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

    @property
    def _image_tokens(self) -> ImageTokens:
        assert self._images is not None
        return self._images.tokens

    def _tokens_to_keep(self, asked: int | None, max_tokens: int | None) -> int | None:
        if asked is None:
            return None
        context, keep = self._context, checked_truncation(asked)
        if keep > context:
            raise refusal("truncate_prompt_tokens", f"at most the context, {context:,}", keep)
        if keep == -1:
            return context - (1 if max_tokens is None or max_tokens >= context else max_tokens)
        return keep

    def _attached_images(self, fields: Mapping[str, Any]) -> list[ReadImage]:
        data = fields.get("multi_modal_data")
        if data is None or (isinstance(data, dict) and not data):
            return []
        if self._images is None:
            raise text_only("prompt", "has multi_modal_data", self._why_no_images)
        return self._images.in_data(data, ImageOptions(fields.get("mm_processor_kwargs")))

    def _with_attached(
        self,
        text: str | None,
        given_ids: object,
        images: list[ReadImage],
        add_special_tokens: bool,
        keep: int | None,
    ) -> Prompt:
        tokens = self._image_tokens
        if text is not None and given_ids is None:
            spans = spans_of_placeholders(text, images, tokens.placeholder)
            return self._with_images(ImagePrompt(text, text, spans), add_special_tokens, keep, ())
        token_ids = self.check_token_ids("prompt", given_ids)
        encode = functools.partial(self.encode_whole, add_special_tokens=False)
        return self._expanded(outline_of_ids(token_ids, images, tokens, encode), text, keep)

    def _with_images(
        self,
        prompt: ImagePrompt,
        add_special_tokens: bool,
        keep: int | None,
        prefixes: Sequence[int],
    ) -> Prompt:
        text = OutlineText(prompt.text, prompt.spans, self._image_tokens)
        prefixes = list(map(text.length_of, prefixes))
        encoded = self._encode_text(text.text, add_special_tokens, keep, prefixes)
        outline = text.outline(encoded.token_ids, is_whole=keep is None)
        bos = required_tokenizer(self._tokenizer, "prompt").bos_token_id
        keeps_bos = add_special_tokens and keep != 1 and encoded.token_ids[0] == bos
        return self._expanded(outline, prompt.shown, keep, encoded.prefix_lengths, int(keeps_bos))

    def _expanded(
        self,
        outline: Outline,
        text: str | None,
        keep: int | None,
        prefix_lengths: Sequence[int] = (),
        num_leading: int = 0,
    ) -> Prompt:
        self.check_range("prompt", outline.token_ids.data)
        if keep is None and (length := expanded_length(outline)) > self._context:
            of_images = sum(image.num_tokens for image in outline.images)
            raise PromptTooLongError(
                f"prompt has {length:,} tokens, {of_images:,} of them for images; this model's "
                f"maximum context length is {self._context:,} tokens. Send fewer or smaller "
                "images, or lower their size in mm_processor_kwargs.",
                length,
                self._context,
            )
        token_ids, images, lengths = expand(outline, prefix_lengths, keep, num_leading)
        if not len(token_ids):
            raise refusal("truncate_prompt_tokens", "enough for the prompt's last image", keep)
        return Prompt(token_ids, text, None, lengths, images)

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


def _fields_of(prompt: object) -> Mapping[str, Any]:
    """Those that were given, with the text, the token ids or both among them."""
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
        if key not in _KEYS and not (isinstance(value, dict) and not value):
            raise InvalidRequestError(
                f"prompt has the key {shown(key)}, which is not supported. Its keys are "
                f"{', '.join(_KEYS)}.",
                "prompt",
            )
    text, token_ids = fields.get("prompt"), fields.get("prompt_token_ids")
    if text is None and token_ids is None:
        raise refusal("prompt", "a dict with prompt or prompt_token_ids", prompt)
    if text is not None and len(checked_text("prompt", text)) > MAX_PROMPT_LENGTH:
        raise InvalidRequestError(
            f"prompt has {len(text):,} characters; the limit is {MAX_PROMPT_LENGTH:,}.", "prompt"
        )
    return fields
