"""Works out all that a chat needs: its prompt, its grammar, and how its reply is to be read."""

import copy
import dataclasses
import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ebbtide.chat.checkpoints import shared_lengths
from ebbtide.chat.fit import fit_tools, render_whole, with_effort
from ebbtide.chat.formatter import ChatOptions
from ebbtide.chat.messages import normalize_messages, plain_objects
from ebbtide.chat.reasoning import thinking_after, thinking_markers
from ebbtide.chat.reply_parser import ReplyForm
from ebbtide.chat.tool_parsers.offer import ToolOffer, check_offer
from ebbtide.chat.tool_parsers.prompt import with_calls_as_text, with_instructions
from ebbtide.chat.tool_parsers.registry import COMMON_FORMAT, choose_format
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
    form: ReplyForm
    offer: ToolOffer
    special_ids: Mapping[str, int]  # of those of the form's markers that are special tokens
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
        if tool_parser is not None and (offer.needs_grammar or asked is not None):
            # A required call leaves no room for an answer, so there is none to give a form to.
            answer = None if asked is None or offer.choice == "required" else _schema_of(asked)
            lark = tool_grammar(tool_parser, offer, self.special_ids, answer, thinking is not None)
            style = {} if asked is None else {name: getattr(asked, name) for name in _JSON_STYLE}
            return StructuredOutputsParams(
                grammar=lark, thinking=thinking, asked_in="tools", **style
            )
        if asked is None or thinking is None:
            return asked
        structure = asked.clone()
        structure.thinking = thinking
        return structure


class ChatPlanner:
    """One model's. Any thread may use it."""

    def __init__(self, tokenizer: Tokenizer, settings: TextSettings) -> None:
        self._formatter = tokenizer.chat
        self._settings = settings
        self._special_ids = dict(
            zip(tokenizer.all_special_tokens, tokenizer.all_special_ids, strict=True)
        )
        self._has_given_notice = False

    def plan(
        self, messages: object, options: ChatOptions, finds_checkpoints: bool = False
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
        conversation = normalize_messages(messages)
        tools = [] if options.tools is None else plain_objects("tools", options.tools)
        template = self._formatter.template_for(options.chat_template, has_tools=bool(tools))
        markers = thinking_markers(settings.reasoning_parser, template)
        options = dataclasses.replace(options, chat_template=template)
        options = with_effort(self._formatter, options)

        shown_tools = fit_tools(self._formatter, tools, conversation, options)
        options = dataclasses.replace(options, tools=shown_tools)
        tool_parser = choose_format(settings.tool_call_parser, template)
        are_described = bool(tools) and shown_tools is None
        if are_described or offer.choice == "required":
            tool_parser = tool_parser or COMMON_FORMAT
        written_format = tool_parser or COMMON_FORMAT
        if are_described:
            conversation = with_calls_as_text(conversation, written_format)
            if offer.choice != "none":
                conversation = with_instructions(conversation, tools, written_format)
        prompt, render = render_whole(self._formatter, conversation, options, written_format)
        checkpoints = shared_lengths(prompt, conversation, render) if finds_checkpoints else ()
        if are_described and offer.choice != "none":
            self._give_notice()

        continued = conversation[-1]["content"] if options.continue_final_message else ""
        thinking = None if markers is None else thinking_after(prompt, continued, markers)
        names = frozenset(tool.name for tool in offer.callable_tools)
        types = {}
        if tool_parser is not None and tool_parser.syntax is not None:
            types = {tool.name: parameter_types(tool.parameters) for tool in offer.callable_tools}
        form = ReplyForm(
            thinking, tool_parser if names else None, names, offer.allows_many_calls, types
        )
        special_ids = {
            marker: self._special_ids[marker]
            for marker in form.markers
            if marker in self._special_ids
        }
        return ChatPlan(prompt, form, offer, special_ids, checkpoints)

    def _give_notice(self) -> None:
        if not self._has_given_notice:
            self._has_given_notice = True
            logger.warning(
                "The chat template has no place for tools, so they are described in the first "
                "message. Give --chat-template to word that yourself."
            )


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
