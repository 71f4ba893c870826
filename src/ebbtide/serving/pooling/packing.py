"""Gathers inputs' token ids into one request, and cuts or refuses those that are too long."""

import itertools
from array import array
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from ebbtide.pooling_params import PoolingParams
from ebbtide.request import ModelLimits, PoolingRequest
from ebbtide.sampling_params import checked_truncation
from ebbtide.serving.pooling.options import PoolingOptions
from ebbtide.tokenizer.batches import COUNTED_TOKENS, EncodedText, TextFrame
from ebbtide.tokenizer.tokenizer import Tokenizer, required_tokenizer
from ebbtide.types import allowance
from ebbtide.types.checks import INT64_MAX, checked_integer, refusal
from ebbtide.types.errors import InvalidRequestError, PromptTooLongError

NO_FRAME = TextFrame([], [])

_BYTES_PER_VALUE = 9  # in a growing array, and in its copy


class Packer:
    """For one request. `field` is what errors call its inputs, which count from `first_index`."""

    def __init__(
        self,
        tokenizer: Tokenizer | None,
        limits: ModelLimits,
        options: PoolingOptions,
        field: str,
        first_index: int = 0,
    ) -> None:
        self._tokenizer = tokenizer
        self._limits = limits
        self._options = options
        self._first_index = first_index
        self.field = field
        self.most = limits.max_model_len  # tokens of an input
        self.may_cut = options.truncate_prompt_tokens is not None
        if options.truncate_prompt_tokens is not None:
            keep = checked_truncation(options.truncate_prompt_tokens)
            if keep > self.most:
                wanted = f"-1, or at most the model's longest input, {self.most:,}"
                raise refusal("truncate_prompt_tokens", wanted, keep)
            self.most = self.most if keep == -1 else keep
        if options.truncation_side not in (None, "left", "right"):
            raise refusal("truncation_side", "left or right", options.truncation_side)
        self.keeps_end = options.truncation_side == "left"
        self.prompt_length = 0
        self._num_characters = 0
        self._token_ids, self._token_types, self._lengths = array("i"), array("i"), array("i")

    @property
    def tokenizer(self) -> Tokenizer:
        return required_tokenizer(self._tokenizer, self.field)

    @property
    def place(self) -> str:
        """Of the next input."""
        return f"{self.field}[{self._first_index + len(self._lengths)}]"

    def encode(self, texts: Iterable[str]) -> Iterator[EncodedText]:
        return self.tokenizer.batches.encode(map(self.counted, texts), self.most, self.keeps_end)

    def encode_one(self, text: str) -> list[int]:
        return next(self.encode([text]))[0]

    def counted(self, text: str) -> str:
        """A prompt or a query is repeated for each input, so the body's size is no bound."""
        self._num_characters += len(text)
        if self._num_characters > self._options.max_characters:
            raise InvalidRequestError(
                f"the inputs, each with its prompt or query, come to more than "
                f"{self._options.max_characters:,} characters. Split the request.",
                self.field,
            )
        return text

    def ends_of(self, write: Callable[[str], str]) -> TextFrame:
        """The tokens that a template puts round any text. Only a cut needs them."""
        if not self.may_cut:
            return NO_FRAME
        one, other = (self.tokenizer.encode(self.counted(write(text)), False) for text in "a0")
        return TextFrame(_common_start(one, other), _common_start(one[::-1], other[::-1])[::-1])

    def cut(self, token_ids: list[int], count: int) -> list[int]:
        return token_ids[max(len(token_ids) - count, 0) :] if self.keeps_end else token_ids[:count]

    def add(self, encoded: EncodedText, frame: TextFrame, ends: TextFrame = NO_FRAME) -> None:
        """`ends` are the tokens that the text itself begins and ends with, which a cut spares."""
        token_ids, length = encoded
        before, after = frame
        if (whole := len(before) + length + len(after)) > self.most:
            if not self.may_cut:
                raise self.too_long(whole)
            if self.keeps_end:
                before = before + ends.before
            else:
                after = ends.after + after
            token_ids = self.cut(token_ids, self.room_beside(len(before) + len(after)))
        self.append(before + token_ids + after)

    def room_beside(self, num_fixed: int) -> int:
        if num_fixed >= self.most:
            raise InvalidRequestError(
                f"{self.place} cannot be cut to {self.most:,} tokens: its special tokens and "
                f"prompt alone are {num_fixed:,}.",
                "truncate_prompt_tokens",
            )
        return self.most - num_fixed

    def append(self, token_ids: list[int], token_types: list[int] | None = None) -> None:
        """For an input that fits. Either all have types, or none."""
        if not token_ids:
            raise InvalidRequestError(
                f"{self.place} is empty. Send at least one token.", self.field
            )
        allowance.keep(_BYTES_PER_VALUE * (1 + len(token_ids) + len(token_types or ())))
        self._token_ids.fromlist(token_ids)
        self._lengths.append(len(token_ids))
        if token_types:
            self._token_types.fromlist(token_types)

    def too_long(self, length: int, beside: str = "") -> PromptTooLongError:
        about = "about " if length > self.most + COUNTED_TOKENS else ""
        error = PromptTooLongError(
            f"{self.place} has {about}{length:,} tokens{beside}; this model's maximum context "
            f"length is {self.most:,} tokens. Shorten it, or set truncate_prompt_tokens to -1.",
            length,
            self.most,
        )
        error.param = self.field
        return error

    def request(self, request_id: int, params: PoolingParams) -> PoolingRequest:
        token_ids = np.array(self._token_ids, np.int32)
        lengths = np.array(self._lengths, np.int32)
        if token_ids.max() >= self._limits.vocab_size:  # a token that only the tokenizer has
            at = int(token_ids.argmax())
            index = self._first_index + int(np.searchsorted(lengths.cumsum(), at, "right"))
            raise InvalidRequestError(
                f"{self.field}[{index}] has token id {token_ids[at]}, which is out of range: this "
                f"model's vocabulary has ids 0 to {self._limits.vocab_size - 1}.",
                self.field,
            )
        return PoolingRequest(
            request_id,
            token_ids,
            lengths,
            params,
            np.array(self._token_types, np.int32) if self._token_types else None,
            self.prompt_length,
            checked_integer("priority", self._options.priority, -INT64_MAX),
        )


def _common_start(one: list[int], other: list[int]) -> list[int]:
    pairs = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))
    return [token_id for token_id, _ in pairs]
