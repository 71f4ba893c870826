"""The one place where inputs are checked against a pooling model, whatever their protocol."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import msgspec

from ebbtide.chat.formatter import ChatOptions
from ebbtide.config.text import TextSettings
from ebbtide.pooling_params import PoolingParams
from ebbtide.request import ModelLimits
from ebbtide.serving.inputs.chat_plan import Chat
from ebbtide.serving.inputs.prompts import PromptEncoder
from ebbtide.serving.pooling.options import PairOptions, PoolingOptions
from ebbtide.serving.pooling.packing import NO_FRAME, Packer
from ebbtide.serving.pooling.pairs import PairPacker
from ebbtide.serving.pooling.results import PoolingState
from ebbtide.tokenizer.batches import TextFrame
from ebbtide.tokenizer.tokenizer import Tokenizer
from ebbtide.types.checks import (
    checked_flag,
    checked_integer,
    checked_text,
    is_list,
    refusal,
    shown,
)
from ebbtide.types.errors import InvalidRequestError
from ebbtide.types.pooling import PoolingTask

# What checkpoints and clients call the two sides of a search. Any model takes these names.
_QUERY_NAMES = ("query", "search_query")
_DOCUMENT_NAMES = ("document", "passage", "corpus", "search_document")


class PoolingProcessor:
    """One model's. Any thread may use it, and every refusal is an `InvalidRequestError`."""

    def __init__(
        self, tokenizer: Tokenizer | None, limits: ModelLimits, settings: TextSettings
    ) -> None:
        assert limits.pooling is not None
        self.info = limits.pooling
        self._tokenizer = tokenizer
        self._limits = limits
        self._prompts = PromptEncoder(tokenizer, limits)
        self._has_own_template = settings.chat_template is not None

    def process(
        self,
        inputs: Sequence[object],
        options: PoolingOptions,
        request_id: int,
        field: str,
        first_index: int = 0,
    ) -> PoolingState:
        """Each input is a text, token ids, a dict that holds either, or a `Chat`.

        Errors call them `field`, and count them from `first_index`.
        """
        params = options.params.resolved(self.info)
        _check_some(field, inputs)
        packer = Packer(self._tokenizer, self._limits, options, field, first_index)
        plain = [_unpacked(each, field, index) for index, each in enumerate(inputs, first_index)]
        prompt = self._prompt_named(options.prompt_name)
        if prompt and not all(isinstance(each, str) for each in plain):
            if options.prompt_name is not None:
                message = "a prompt goes only before text, not before token ids or messages."
                raise InvalidRequestError(message, "prompt_name")
            if not self.info.pools_prompt and any(isinstance(each, str) for each in plain):
                raise InvalidRequestError(f"{field} mixes text with other inputs.", field)
        for kind, run in itertools.groupby(plain, type):
            if kind is str:
                self._add_texts(packer, run, prompt, options)
            elif kind is Chat:
                for chat in run:
                    self._add_chat(packer, chat, options)
            else:
                for token_ids in run:
                    self._add_token_ids(packer, token_ids, options)
        return PoolingState(packer.request(request_id, params))

    def process_pairs(
        self,
        queries: Sequence[object],
        documents: Sequence[object],
        options: PoolingOptions,
        pairing: PairOptions,
        new_id: Callable[[], int],
        fields: tuple[str, str],
    ) -> list[PoolingState]:
        """One query for all the documents, or one each. `scores_of` reads the results."""
        query_texts = _checked_texts(fields[0], queries)
        texts = _checked_texts(fields[1], documents)
        if len(queries) not in (1, len(documents)):
            raise InvalidRequestError(
                f"{fields[0]} has {len(queries):,} entries and {fields[1]} has "
                f"{len(documents):,}. Give one for all, or one each.",
                fields[0],
            )
        limits = [
            checked_integer(name, getattr(pairing, name) or 0, 0)
            for name in ("max_tokens_per_query", "max_tokens_per_doc")
        ]
        is_cross_encoder = self.info.is_cross_encoder
        params = self._params_for("classify" if is_cross_encoder else "embed", options.params)
        has_template = self._has_own_template or pairing.chat_template is not None
        uses_template = is_cross_encoder and (has_template or self.info.pair_format == "template")
        if not uses_template:
            _refuse_template_fields(pairing)
        if not is_cross_encoder:
            sides = zip((query_texts, texts), fields, ("query", "document"), limits, strict=True)
            return [
                PoolingState(self._packed_side(*side, options).request(new_id(), params))
                for side in sides
            ]
        packer = Packer(self._tokenizer, self._limits, options, fields[1])
        pairs = PairPacker(packer, query_texts, texts, *limits)
        prompt = self._prompt_named(options.prompt_name)
        adds_special_tokens = _adds_special_tokens(options, not uses_template)
        if uses_template:
            pairs.add_as_text(self._template(packer, prompt, pairing), adds_special_tokens)
        elif self.info.pair_format == "joined":
            pairs.add_as_text(lambda query, text: prompt + query + text, adds_special_tokens)
        else:
            pairs.add_as_tokens(prompt, adds_special_tokens, self.info.num_token_types > 1)
        return [PoolingState(packer.request(new_id(), params))]

    def _params_for(self, task: PoolingTask, given: PoolingParams) -> PoolingParams:
        if given.task not in (None, task):
            raise refusal("task", f"{task} for this model's scores", given.task)
        return msgspec.structs.replace(given, task=task).resolved(self.info)

    def _prompt_named(self, name: str | None) -> str:
        """As in sentence-transformers, a side that has no prompt gets the default one."""
        prompts = self.info.prompts
        default = prompts.get(self.info.default_prompt_name or "", "")
        if name is None:
            return default
        for names in (_QUERY_NAMES, _DOCUMENT_NAMES):
            if name in names:
                found = [prompts[each] for each in (name, *names) if each in prompts]
                return next(filter(None, found), "") if found else default
        if checked_text("prompt_name", name) not in prompts:
            known = ", ".join(dict.fromkeys(("query", "document", *prompts)))
            raise InvalidRequestError(
                f"this model has no prompt named {shown(name)}. It takes {known}.", "prompt_name"
            )
        return prompts[name]

    def _text_form(
        self, packer: Packer, prompt: str, options: PoolingOptions
    ) -> tuple[Callable[[str], str], TextFrame]:
        """How a text is written with its prompt, and the tokens that then go round it."""
        is_message = self.info.texts_are_messages
        adds_special_tokens = _adds_special_tokens(options, not is_message)
        frame = packer.tokenizer.batches.frame if adds_special_tokens else NO_FRAME
        if not is_message:
            return prompt.__add__, frame
        render = _renderer(packer.tokenizer, None, self.info.template_kwargs, prompt)
        return lambda text: render({"role": "user", "content": text}), frame

    def _add_texts(
        self, packer: Packer, texts: Iterable[str], prompt: str, options: PoolingOptions
    ) -> None:
        write, frame = self._text_form(packer, prompt, options)
        ends = NO_FRAME
        if self.info.texts_are_messages:
            ends = packer.ends_of(write)
        elif prompt:
            ends = TextFrame(packer.encode_one(prompt), [])
            if not self.info.pools_prompt:
                packer.prompt_length = len(frame.before) + len(ends.before)
        for encoded in packer.encode(map(write, texts)):
            packer.add(encoded, frame, ends)

    def _add_chat(self, packer: Packer, chat: Chat, options: PoolingOptions) -> None:
        formatter = packer.tokenizer.chat
        frame = packer.tokenizer.batches.frame if _adds_special_tokens(options, False) else NO_FRAME
        variables = self.info.template_kwargs | dict(chat.options.chat_template_kwargs or {})
        packer.counted(repr(chat.options.chat_template_kwargs or ""))  # copied for each chat
        render = functools.partial(
            formatter.render_normalized,
            options=dataclasses.replace(chat.options, chat_template_kwargs=variables),
        )
        try:
            *earlier, last = formatter.normalize(chat.messages, chat.options)
            encoded = next(packer.encode([render([*earlier, last])]))
            ends = packer.ends_of(lambda text: render([*earlier, last | {"content": text}]))
        except InvalidRequestError as error:
            raise InvalidRequestError(f"At {packer.place}: {error}", error.param) from None
        packer.add(encoded, frame, TextFrame([], ends.after))

    def _add_token_ids(self, packer: Packer, given: object, options: PoolingOptions) -> None:
        before, after = frame = self._tokenizer.batches.frame if self._tokenizer else NO_FRAME
        listed: Any = given.tolist() if hasattr(given, "tolist") else given
        is_framed = (
            bool(before or after)
            and isinstance(listed, list)
            and len(listed) >= len(before) + len(after)
            and listed[: len(before)] == before
            and listed[len(listed) - len(after) :] == after
        )
        is_vouched_for = options.add_special_tokens is not None or self._tokenizer is None
        if options.distrusts_token_ids and listed and not (is_framed or is_vouched_for):
            raise _foreign_token_ids(packer)
        try:
            token_ids = self._prompts.check_token_ids(packer.place, listed).tolist()
        except InvalidRequestError as error:
            raise InvalidRequestError(str(error), packer.field) from None
        if is_framed:  # so that a cut spares them
            token_ids = token_ids[len(before) : len(token_ids) - len(after)]
        elif not _adds_special_tokens(options, False):
            frame = NO_FRAME
        packer.add((token_ids, len(token_ids)), frame)

    def _packed_side(
        self, texts: Sequence[str], field: str, side: str, most: int, options: PoolingOptions
    ) -> Packer:
        """The queries or the documents of an embedder, each with that side's prompt."""
        packer = Packer(self._tokenizer, self._limits, options, field)
        prompt = self._prompt_named(side if side == "document" else options.prompt_name or side)
        if most:
            write, (before, after) = self._text_form(packer, prompt, options)
            num_fixed = len(before) + len(packer.encode_one(write(""))) + len(after)
            packer.most, packer.may_cut = min(packer.most, num_fixed + most), True
        self._add_texts(packer, texts, prompt, options)
        return packer

    def _template(
        self, packer: Packer, prompt: str, pairing: PairOptions
    ) -> Callable[[str, str], str]:
        """Templates look for an instruction in the system message, or in a variable."""
        variables = dict(self.info.template_kwargs)
        if pairing.instruction is not None:
            prompt = variables["instruction"] = checked_text("instruction", pairing.instruction)
        variables |= pairing.chat_template_kwargs or {}
        own = None if self._has_own_template else self.info.score_template
        render = _renderer(packer.tokenizer, pairing.chat_template or own, variables, prompt)
        # Variables are copied for each pair, whether or not the template writes them.
        given = repr(pairing.chat_template_kwargs or "")

        def join(query: str, document: str) -> str:
            packer.counted(given)
            return render(
                {"role": "query", "content": query}, {"role": "document", "content": document}
            )

        return join


def _renderer(
    tokenizer: Tokenizer, template: str | None, variables: Mapping[str, Any], prompt: str
) -> Callable[..., str]:
    """Its arguments are the messages that follow the prompt, which is the system's."""
    options = ChatOptions(template, add_generation_prompt=False, chat_template_kwargs=variables)
    system = [{"role": "system", "content": prompt}] if prompt else []
    return lambda *messages: tokenizer.chat.render_normalized([*system, *messages], options)


def _adds_special_tokens(options: PoolingOptions, default: bool) -> bool:
    given = options.add_special_tokens
    return default if given is None else checked_flag("add_special_tokens", given)


def _check_some(field: str, inputs: Sequence[object]) -> None:
    if not inputs:
        raise InvalidRequestError(f"{field} is empty. Send at least one.", field)


def _unpacked(given: object, field: str, index: int) -> Any:
    """A `str` and no subclass, a `Chat`, or what should be token ids."""
    if type(given) is str and given.isascii():
        return given
    place = f"{field}[{index}]"
    if isinstance(given, Mapping):
        # No prefix of a pooled input is cached, so a salt has nothing to keep apart.
        keys = {key for key, value in given.items() if value is not None} - {"cache_salt"}
        if not keys or not keys <= {"prompt", "prompt_token_ids"}:
            wanted = "a dict with prompt or prompt_token_ids, and nothing else"
            raise InvalidRequestError(str(refusal(place, wanted, given)), field)
        given = given["prompt_token_ids" if "prompt_token_ids" in keys else "prompt"]
    if isinstance(given, str):
        return checked_text(place, str.__str__(given))
    if not (isinstance(given, Chat) or is_list(given)):
        raise InvalidRequestError(str(refusal(place, "a string or token ids", given)), field)
    return given


def _checked_texts(field: str, given: Sequence[object]) -> list[str]:
    _check_some(field, given)
    texts = [_unpacked(each, field, index) for index, each in enumerate(given)]
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise InvalidRequestError(str(refusal(f"{field}[{index}]", "text", text)), field)
    return texts


def _refuse_template_fields(pairing: PairOptions) -> None:
    for name in ("instruction", "chat_template", "chat_template_kwargs"):
        if getattr(pairing, name):
            message = f"{name} is for a reranker with a template, which this model is not."
            raise InvalidRequestError(f"{message} Leave it out.", name)


def _foreign_token_ids(packer: Packer) -> InvalidRequestError:
    """Another vocabulary's ids may all be in range, and would give a vector that means nothing."""
    return InvalidRequestError(
        f"{packer.place} is token ids with no sign of this model's tokenizer, so they may be "
        "tiktoken's. Send text: in LangChain, pass check_embedding_ctx_length=False to "
        "OpenAIEmbeddings. If they are this model's ids, set add_special_tokens to true or false.",
        packer.field,
    )
