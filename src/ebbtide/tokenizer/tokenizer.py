"""A model's tokenizer, with the methods of transformers' that vLLM's users call."""

import logging
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, SupportsIndex

import numpy as np

from ebbtide.chat.formatter import ChatFormatter, ChatOptions, read_template_setting
from ebbtide.chat.images import IMAGE_MARK, Spelling, take_images
from ebbtide.chat.messages import is_batch_of_conversations, plain_data
from ebbtide.config.engine import EngineSettings
from ebbtide.config.text import TextSettings
from ebbtide.tokenizer.batches import BatchEncoder, untokenizable
from ebbtide.tokenizer.files import read_tokenizer_files
from ebbtide.tokenizer.gguf import read_gguf_tokenizer
from ebbtide.tokenizer.pieces import encode_in_pieces
from ebbtide.tokenizer.vocabulary import read_vocabulary
from ebbtide.types import allowance
from ebbtide.types.arrays import Int32Array
from ebbtide.types.checks import checked_flag, checked_integer, checked_text
from ebbtide.types.errors import InvalidRequestError, ModelLoadError
from ebbtide.weights.files import ModelFiles, locate_tokenizer
from ebbtide.weights.gguf.model import GgufModel
from ebbtide.weights.gguf.tokens import TOKENS
from ebbtide.weights.layout import TOKENIZER, has_tokenizer, names_in

logger = logging.getLogger(__name__)

_LARGEST_ID = 2**32 - 1  # that the backend takes
_BYTES_PER_ID = 9  # in a growing array, and in its copy
_DECODING_PER_ID = 160
_DECODING_PER_BYTE = 12


class Encoded(dict[str, Any]):
    """`input_ids` and `attention_mask`, as keys or as attributes."""

    @property
    def input_ids(self) -> Any:
        return self["input_ids"]

    @property
    def attention_mask(self) -> Any:
        return self["attention_mask"]


class EncodedEnd(NamedTuple):
    token_ids: Int32Array
    length: int  # before any were dropped
    # For each prefix that was asked for and that ends among these ids, how many lie within it.
    prefix_lengths: tuple[int, ...]


class Tokenizer:
    """Any thread may use it. Other threads run while it encodes."""

    def __init__(self, source: Path | GgufModel, settings: TextSettings | None = None) -> None:
        settings = settings or TextSettings()
        if isinstance(source, GgufModel):
            files, self.name_or_path = read_gguf_tokenizer(source), source.name
        else:
            files, self.name_or_path = read_tokenizer_files(source), str(source)
        self._backend = files.backend
        self.batches = BatchEncoder(files.backend)
        # Its cache of words saves a sixth of the time, and keeps up to 60 MiB in every thread for
        # good. No public call turns it off in a model that was read from a file.
        if resize_cache := getattr(files.backend.model, "_resize_cache", None):
            resize_cache(0)
        self.vocabulary = read_vocabulary(files.backend)
        self.model_max_length = files.model_max_length
        self.image_spelling: Spelling | None = None  # set for a model that takes images
        self.response_template = files.response_template
        self.special_tokens_map = files.named_tokens
        self.bos_token, self.bos_token_id = self._named("bos_token")
        self.eos_token, self.eos_token_id = self._named("eos_token")
        self.pad_token, self.pad_token_id = self._named("pad_token")
        self.unk_token, self.unk_token_id = self._named("unk_token")
        self._templates = files.templates
        self.set_chat_settings(settings)

    def set_chat_settings(self, settings: TextSettings) -> None:
        """In place of any earlier ones."""
        templates, named = dict(self._templates), self.special_tokens_map
        if settings.chat_template is not None:
            chosen = read_template_setting(settings.chat_template, templates)
            templates = templates | dict.fromkeys(("default", "tool_use"), chosen)
        defaults = settings.default_chat_template_kwargs or {}
        self.chat = ChatFormatter(
            templates, named | plain_data("default_chat_template_kwargs", defaults)
        )

    def __len__(self) -> int:
        return len(self.vocabulary.known)

    def __call__(
        self,
        text: str | Sequence[str],
        add_special_tokens: bool = True,
        *,
        padding: bool = False,
        return_tensors: None = None,
        **truncation: Any,
    ) -> Encoded:
        _refuse_if_set(padding=padding, return_tensors=return_tensors)
        if isinstance(text, str):
            token_ids = self.encode(text, add_special_tokens, **truncation)
            return Encoded(input_ids=token_ids, attention_mask=[1] * len(token_ids))
        rows = [self.encode(one, add_special_tokens, **truncation) for one in text]
        return Encoded(input_ids=rows, attention_mask=[[1] * len(row) for row in rows])

    @property
    def vocab_size(self) -> int:
        """Without the added tokens; `len` counts them too."""
        return int(self._backend.get_vocab_size(with_added_tokens=False))

    @property
    def all_special_ids(self) -> list[int]:
        """The ids that `skip_special_tokens` leaves out."""
        return [int(token_id) for token_id in self.vocabulary.special.nonzero()[0]]

    @property
    def all_special_tokens(self) -> list[str]:
        return [str(self._backend.id_to_token(token_id)) for token_id in self.all_special_ids]

    @property
    def chat_template(self) -> str | None:
        return self.chat.templates.get("default")

    @chat_template.setter
    def chat_template(self, source: str) -> None:
        self.chat.templates["default"] = checked_text("chat_template", source)

    def get_vocab(self) -> dict[str, int]:
        return dict(self._backend.get_vocab())

    vocab = property(get_vocab)

    def get_added_vocab(self) -> dict[str, int]:
        added = self._backend.get_added_tokens_decoder()
        return {token.content: token_id for token_id, token in added.items()}

    def encode(
        self,
        text: str,
        add_special_tokens: bool = True,
        *,
        truncation: bool | None = None,
        max_length: int | None = None,
    ) -> list[int]:
        """Truncation drops the start of the text, as it does in vLLM's tokenizer."""
        if truncation is None:
            truncation = max_length is not None
        keep = None
        if checked_flag("truncation", truncation):
            keep = self.model_max_length
            if max_length is not None:
                keep = checked_integer("max_length", max_length, 1)
        token_ids: list[int] = self.encode_end(text, add_special_tokens, keep)[0].tolist()
        return token_ids

    def encode_end(
        self, text: str, add_special_tokens: bool, keep: int | None, prefixes: Sequence[int] = ()
    ) -> EncodedEnd:
        """The last `keep` ids, still led by any BOS that is added. `prefixes` are in characters."""
        checked_text("prompt", text)
        checked_flag("add_special_tokens", add_special_tokens)
        before, after = self.batches.frame if add_special_tokens else ([], [])
        gathered = array("i", before)
        # The last token that starts by a prefix's end is not within it. The one before that is
        # left out too, since other text after the prefix may merge with it.
        lengths = [len(before) - 2] * len(prefixes)
        try:
            for run, starts in encode_in_pieces(self._backend, text):
                gathered.extend(run)
                for index, prefix in enumerate(prefixes):
                    lengths[index] += bisect_right(starts, prefix)
                allowance.keep(_BYTES_PER_ID * len(run))
        except Exception as error:  # the library raises nothing narrower
            raise untokenizable(error) from None
        gathered.extend(after)
        length = len(gathered)
        num_dropped = 0 if keep is None else max(length - keep, 0)
        if keep is not None and num_dropped:
            num_leading = min(len(before), keep - 1)
            del gathered[num_leading : num_leading + num_dropped]
        kept = tuple(each - num_dropped for each in lengths if each - num_dropped > len(before))
        return EncodedEnd(np.array(gathered, np.int32), length, kept)

    def tokenize(self, text: str, add_special_tokens: bool = False) -> list[str]:
        token_ids = self.encode(text, add_special_tokens)
        return [str(self._backend.id_to_token(token_id)) for token_id in token_ids]

    def decode(
        self,
        token_ids: SupportsIndex | Iterable[int],
        skip_special_tokens: bool = False,
        clean_up_tokenization_spaces: bool | None = None,
    ) -> str:
        _refuse_if_set(clean_up_tokenization_spaces=clean_up_tokenization_spaces)
        given = _plain_ids(token_ids)
        listed = [given] if isinstance(given, int) else given
        known = np.array(listed, np.int64).clip(max=len(self) - 1)
        offsets = self.vocabulary.offsets
        text_bytes = int((offsets[known + 1] - offsets[known]).sum())
        allowance.borrow(_DECODING_PER_ID * len(listed) + _DECODING_PER_BYTE * text_bytes)
        return str(self._backend.decode(listed, skip_special_tokens=skip_special_tokens))

    def batch_decode(
        self,
        sequences: Iterable[Iterable[int]],
        skip_special_tokens: bool = False,
        clean_up_tokenization_spaces: bool | None = None,
    ) -> list[str]:
        return [
            self.decode(token_ids, skip_special_tokens, clean_up_tokenization_spaces)
            for token_ids in sequences
        ]

    def convert_ids_to_tokens(
        self, ids: SupportsIndex | Iterable[int], skip_special_tokens: bool = False
    ) -> Any:
        """The tokens in the vocabulary's own spelling; None for an id that it lacks."""
        given = _plain_ids(ids)
        if isinstance(given, int):
            return self._backend.id_to_token(given)
        skipped = set(self.all_special_ids) if skip_special_tokens else set()
        return [self._backend.id_to_token(one) for one in given if one not in skipped]

    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> Any:
        if not isinstance(tokens, str):
            return [self.convert_tokens_to_ids(token) for token in tokens]
        token_id = self._backend.token_to_id(tokens)
        return self.unk_token_id if token_id is None else token_id

    def convert_tokens_to_string(self, tokens: Iterable[str]) -> str:
        return self.decode(self.convert_tokens_to_ids(tokens))

    def apply_chat_template(
        self,
        conversation: Sequence[Any],
        tools: Sequence[Mapping[str, Any]] | None = None,
        documents: Sequence[Mapping[str, Any]] | None = None,
        chat_template: str | None = None,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        tokenize: bool = True,
        return_dict: bool = False,
        **variables: Any,
    ) -> Any:
        """Token ids, or text without `tokenize`; for a list of conversations, a list of either."""
        for name in ("return_tensors", "padding", "truncation", "return_assistant_tokens_mask"):
            _refuse_if_set(**{name: variables.pop(name, None)})
        options = ChatOptions(
            chat_template,
            tools,
            documents,
            add_generation_prompt,
            continue_final_message,
            variables,
            image_spelling=self.image_spelling,
        )
        text: str | list[str]
        if is_batch_of_conversations(conversation):
            text = [self._render(messages, options) for messages in conversation]
        else:
            text = self._render(conversation, options)
        if not tokenize:
            return text
        encoded = self(text, add_special_tokens=False)
        return encoded if return_dict else encoded.input_ids

    def _render(self, messages: object, options: ChatOptions) -> str:
        """With a placeholder for each image part, which need hold no image."""
        if (spelling := options.image_spelling) is None:
            return self.chat.render(messages, options)
        text = self.chat.render(take_images(messages)[0], options)
        return IMAGE_MARK.sub(lambda _: spelling.placeholder, text)

    def _named(self, name: str) -> tuple[str | None, int | None]:
        token = self.special_tokens_map.get(name)
        return token, None if token is None else self._backend.token_to_id(token)


def _plain_ids(given: Any) -> int | list[int]:
    """Takes one id or several, as Python's numbers or in an array or tensor."""
    if hasattr(given, "tolist"):
        given = given.tolist()
    if not isinstance(given, Iterable):
        return checked_integer("token id", given, 0, _LARGEST_ID)
    return [checked_integer("token id", one, 0, _LARGEST_ID) for one in given]


def _refuse_if_set(**options: object) -> None:
    for name, value in options.items():
        if value:
            raise InvalidRequestError(f"This tokenizer does not support {name}.", name)


def required_tokenizer(tokenizer: Tokenizer | None, field: str) -> Tokenizer:
    """Refuses a request's `field`, which is text, if the model has no tokenizer."""
    if tokenizer is None:
        raise InvalidRequestError(
            f"{field} is text, but this model was loaded without a tokenizer. Use token ids, "
            "or name one with --tokenizer.",
            field,
        )
    return tokenizer


def tokenizer_source(files: ModelFiles, settings: EngineSettings) -> Path | GgufModel:
    text = settings.text
    if text.tokenizer is None and text.tokenizer_revision is None:
        return files.gguf or files.folder
    name = text.tokenizer or settings.model.model
    return locate_tokenizer(name, text.tokenizer_revision, settings.model)


def load_tokenizer(files: ModelFiles, settings: EngineSettings) -> Tokenizer | None:
    """None under `skip_tokenizer_init`, and for dummy weights that come with no tokenizer."""
    text = settings.text
    if text.skip_tokenizer_init:
        return None
    source = tokenizer_source(files, settings)
    if isinstance(source, GgufModel):
        lacking = None if TOKENS in source.metadata else "vocabulary"
    else:
        lacking = None if has_tokenizer(names_in(source)) else TOKENIZER
    if lacking is None:
        return Tokenizer(source, text)
    if settings.model.load_format == "dummy" and text.tokenizer is None:
        logger.info("%s has no %s, so prompts must be token ids.", files.name, lacking)
        return None
    raise ModelLoadError(
        f"{text.tokenizer or files.name} has no {lacking}. Name a tokenizer that has one "
        "with --tokenizer, or use token ids with --skip-tokenizer-init."
    )
