"""Works out all that a chat needs: its prompt, its grammar, and how its reply is to be read."""

import contextlib
import copy
import dataclasses
import functools
import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ebbtide.chat.checkpoints import shared_lengths
from ebbtide.chat.fit import fit_tools, render_whole, with_effort
from ebbtide.chat.formatter import ChatOptions
from ebbtide.chat.images import GivenImage, Spelling, refuse_images, take_images
from ebbtide.chat.messages import plain_data, plain_objects
from ebbtide.chat.reply_format import choose_reply_format
from ebbtide.chat.reply_parser import ReplyForm
from ebbtide.chat.response_templates.declared import declared_by
from ebbtide.chat.tool_parsers.offer import ToolOffer, check_offer
from ebbtide.chat.tool_parsers.prompt import with_calls_as_text, with_instructions
from ebbtide.chat.tool_parsers.registry import COMMON_FORMAT, format_with_ends
from ebbtide.config.text import TextSettings
from ebbtide.sampling_params import SamplingParams, StructuredOutputsParams
from ebbtide.structured.schema.value_types import parameter_types
from ebbtide.structured.tool_calls import tool_grammar
from ebbtide.tokenizer.tokenizer import Tokenizer
from ebbtide.types.checks import refusal
from ebbtide.types.errors import InvalidRequestError

logger = logging.getLogger(__name__)

_JSON_STYLE = ("disable_any_whitespace", "disable_additional_properties", "whitespace_pattern")


class Chat(NamedTuple):
    """A conversation, as a caller gave it."""

    messages: object
    options: ChatOptions


@dataclass(frozen=True, slots=True)
class ChatPlan:
    prompt: str  # to encode without special tokens: the template has written them
    images: Sequence[GivenImage]  # each has a mark in the prompt
    form: ReplyForm
    offer: ToolOffer
    special_ids: Mapping[str, int]  # of the special tokens in the form's markers
    checkpoints: tuple[int, ...]  # lengths of the prompt's prefixes, in characters, if asked for

    def sampling_params(self, given: SamplingParams) -> SamplingParams:
        """`given` itself if the chat asks for no change, so that a batch can share one check."""
        if not self.form.markers:
            return given
        structure = self._structure(given.structured_outputs)
        if structure is None and not self.special_ids:
            return given
        params = copy.copy(given)
        params.structured_outputs = structure
        if self.special_ids:
            params.skip_special_tokens = False
        return params

    def _structure(self, asked: StructuredOutputsParams | None) -> StructuredOutputsParams | None:
        tool_parser, thinking, offer = self.form.tool_parser, self.form.thinking, self.offer
        header = self.form.layout.answer_header
        if tool_parser is not None and (offer.needs_grammar or asked is not None):
            # A required call leaves no room for an answer, so there is none to give a form to.
            answer = None if asked is None or offer.choice == "required" else _schema_of(asked)
            lark = tool_grammar(tool_parser, offer, self.special_ids, answer, thinking is not None)
            style = {} if asked is None else {name: getattr(asked, name) for name in _JSON_STYLE}
            return StructuredOutputsParams(
                grammar=lark,
                thinking=thinking,
                asked_in="tools",
                header="" if tool_parser.answer_header else header,  # or its grammar has them
                **style,
            )
        if asked is None or (thinking is None and not header):
            return asked
        structure = asked.clone()
        structure.thinking, structure.header = thinking, header
        return structure


class ChatPlanner:
    """One model's. Any thread may use it."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        settings: TextSettings,
        image_spelling: Spelling | None = None,
        why_no_images: str = "",
    ) -> None:
        self._image_spelling, self._why_no_images = image_spelling, why_no_images
        self._formatter = tokenizer.chat
        self._settings = settings
        special = dict(zip(tokenizer.all_special_tokens, tokenizer.all_special_ids, strict=True))
        self._special_ids_in = functools.lru_cache(16)(functools.partial(_special_ids_in, special))
        self._added_tokens = frozenset(tokenizer.get_added_vocab())
        given = tokenizer.response_template
        self._declared = None if given is None else declared_by(tokenizer.name_or_path, given)
        self._has_given_notice = False

    def plan(
        self,
        messages: object,
        options: ChatOptions,
        finds_checkpoints: bool = False,
        asked: StructuredOutputsParams | None = None,
    ) -> ChatPlan:
        settings = self._settings
        offer = check_offer(options.tools, options.tool_choice, options.parallel_tool_calls)
        if offer.choice == "auto" and not settings.enable_auto_tool_choice:
            raise InvalidRequestError(
                "tool_choice is auto, which --no-enable-auto-tool-choice forbids. Set it to none, "
                "required or a function.",
                "tool_choice",
            )
        if offer.choice == "none" and settings.exclude_tools_when_tool_choice_none:
            options = dataclasses.replace(options, tools=None)
        images: list[GivenImage] = []
        if self._image_spelling is None:
            refuse_images(messages, self._why_no_images)
        else:
            messages, images = take_images(messages)
        options = dataclasses.replace(options, image_spelling=self._image_spelling)
        conversation = self._formatter.normalize(messages, options)
        tools = [] if options.tools is None else plain_objects("tools", options.tools)
        template = self._formatter.template_for(options.chat_template, has_tools=bool(tools))
        reply = choose_reply_format(settings, template, self._added_tokens, self._declared, offer)
        options = dataclasses.replace(options, chat_template=template)
        options = with_effort(self._formatter, options, reply.channels)
        if asked is not None and "response_format" in template and offer.choice != "required":
            options = _with_response_format(options, asked)

        shown_tools = fit_tools(self._formatter, tools, conversation, options)
        options = dataclasses.replace(options, tools=shown_tools)
        are_described = bool(tools) and shown_tools is None
        tool_parser = reply.tool_parser
        if are_described or offer.choice == "required":
            tool_parser = tool_parser or COMMON_FORMAT
        written_format = tool_parser if tool_parser and tool_parser.can_write else COMMON_FORMAT
        if are_described:
            if not (written_format.leaves_history_to_template and "tool_calls" in template):
                conversation = with_calls_as_text(conversation, written_format)
            if offer.choice != "none":
                conversation = with_instructions(conversation, tools, tool_parser or COMMON_FORMAT)
        prompt, render = render_whole(self._formatter, conversation, options, written_format)
        if options.add_generation_prompt and conversation[-1]["role"] == "tool":
            prompt = written_format.with_open_turn(prompt)
        checkpoints = shared_lengths(prompt, conversation, render) if finds_checkpoints else ()
        if are_described and offer.choice != "none":
            self._give_notice()

        continued = conversation[-1]["content"] if options.continue_final_message else ""
        layout, thinking = reply.after(prompt, continued, offer.needs_grammar or asked is not None)
        names = frozenset(tool.name for tool in offer.callable_tools)
        types = {}
        if tool_parser is not None and (tool_parser.syntax or reply.declared):
            types = {tool.name: parameter_types(tool.parameters) for tool in offer.callable_tools}
        form = ReplyForm(
            thinking, tool_parser if names else None, names, offer.allows_many_calls, types, layout
        )
        special_ids = self._special_ids_in(form.markers)
        return ChatPlan(prompt, images, form, offer, special_ids, checkpoints)

    def _give_notice(self) -> None:
        if not self._has_given_notice:
            self._has_given_notice = True
            logger.warning(
                "The chat template has no place for tools, so they are described in the first "
                "message. Give --chat-template to word that yourself."
            )


def with_turn_ends(end_token_ids: set[int], tokenizer: Tokenizer, vocab_size: int) -> set[int]:
    """Checkpoints, and GGUF files above all, leave out such as the token that ends a call."""
    tool_parser = format_with_ends(tokenizer.chat_template or "")
    if tool_parser is None:
        return end_token_ids
    added = tokenizer.get_added_vocab()

    def ids_of(tokens: tuple[str, ...]) -> set[int]:
        return {added[token] for token in tokens if added.get(token, vocab_size) < vocab_size}

    ends = end_token_ids | ids_of(tool_parser.turn_ends)
    return ends - ids_of(tool_parser.message_ends) or ends


def _special_ids_in(special_ids: Mapping[str, int], markers: tuple[str, ...]) -> dict[str, int]:
    text = "\0".join(markers)
    return {token: token_id for token, token_id in special_ids.items() if token in text}


def _with_response_format(options: ChatOptions, asked: StructuredOutputsParams) -> ChatOptions:
    """For a template that tells the model which schema its answer is held to."""
    variables = dict(options.chat_template_kwargs or {})
    if asked.json is not None:
        with contextlib.suppress(InvalidRequestError):  # its grammar is refused in better words
            described = {"type": "json_schema", "json_schema": {"schema": _schema_of(asked)}}
            variables.setdefault("response_format", plain_data("response_format", described))
    return dataclasses.replace(options, chat_template_kwargs=variables)


def _schema_of(asked: StructuredOutputsParams) -> Mapping[str, Any]:
    if asked.json_object:
        return {"type": "object"}
    if asked.json is None:
        raise InvalidRequestError(
            f"{asked.asked_in} has a {asked.kind}, which cannot be combined with tools. Use a "
            "JSON schema, or set tool_choice to none.",
            asked.asked_in,
        )
    try:
        schema = json.loads(asked.json) if isinstance(asked.json, str) else asked.json
    except (ValueError, RecursionError):
        schema = None
    if schema is not True and not isinstance(schema, Mapping):
        raise refusal("json", "a JSON schema", asked.json)
    return {} if schema is True else schema
