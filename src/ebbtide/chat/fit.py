"""Fits a chat to what its template can take, so that nothing is left out of the prompt in silence.

A template is a program, so this is found by trial: the chat is rendered with a short mark in place
of each text and call, and every mark must come out. A chat that passes as it is gets exactly the
prompt that transformers would give it, unless the template moves a later system message forward.
"""

import contextlib
import dataclasses
import json
import re
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

from ebbtide.chat.channels.base import ChannelFormat
from ebbtide.chat.formatter import ChatFormatter, ChatOptions
from ebbtide.chat.messages import TEMPLATE_KEYS, Message, plain_objects
from ebbtide.chat.rewrites import Rewrite, rewrites, with_documents, with_later_system_as_user
from ebbtide.chat.tool_parsers.base import ToolParser
from ebbtide.types.checks import refusal, shown
from ebbtide.types.errors import InvalidRequestError

MAX_REWRITE_SECONDS = 4.0  # of CPU time, for all the trials of one conversation's rewrites

Tool: TypeAlias = dict[str, Any]

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_MARK = "ebbtide{}mark"
_MARKS = re.compile(_MARK.format(r"(\d{1,9})"), re.IGNORECASE)
_THINKING_SWITCH = re.compile(r"if (not )?thinking\b")  # DeepSeek-V3.1's and Granite 3's
_QUESTION: list[Message] = [{"role": "user", "content": "Hello"}]


class Rendered(NamedTuple):
    prompt: str
    # Renders another conversation with the rewrites that this one needed, and a generation prompt.
    render_alike: Callable[[list[Message]], str]


def render_whole(
    formatter: ChatFormatter,
    conversation: list[Message],
    options: ChatOptions,
    tool_parser: ToolParser,
) -> Rendered:
    """The prompt, with every message in it. Raises `InvalidRequestError` if there is none."""
    needed: list[Rewrite] = []
    keeps_order: list[Rewrite] = []

    def render_alike(other: list[Message]) -> str:
        for rewrite in (*keeps_order, *needed):
            other = rewrite(other)
        return formatter.render_normalized(other, _asking(options))

    template = formatter.template_for(options.chat_template, has_tools=False)
    if "messages" not in template:
        # Its author makes the prompt of other variables, and means to show no message.
        return Rendered(formatter.render_normalized(conversation, options), render_alike)
    if options.documents and "documents" not in template:
        conversation = with_documents(conversation, plain_objects("documents", options.documents))
    in_place = with_later_system_as_user(conversation)
    if in_place != conversation and _moves_system_forward(formatter, options):
        conversation = in_place
        keeps_order.append(with_later_system_as_user)
    fitter = _Fitter(formatter, conversation, options)
    try:
        prompt = fitter.render_as_given()
    except InvalidRequestError:
        found = fitter.search(rewrites(tool_parser, options.continue_final_message))
        if found is None:
            raise
        needed, prompt = found
    fitter.check_template_keys(needed, prompt)
    return Rendered(prompt, render_alike)


def fit_tools(
    formatter: ChatFormatter, tools: list[Tool], conversation: list[Message], options: ChatOptions
) -> list[Tool] | None:
    """The tools in a form in which the template shows them all. None if it has no such form."""
    if not tools:
        return None
    # A system message can replace the list of tools, as SmolLM3's /system_override does.
    system = [message for message in conversation[:1] if message["role"] == "system"]
    for form in (_without_nulls, _with_optional_keys, _with_defaults_as_text):
        candidates = list(map(form, tools))
        marked = [_renamed(tool, _MARK.format(number)) for number, tool in enumerate(candidates)]
        trial = dataclasses.replace(options, tools=marked)
        text = _try_question(formatter, trial, system) if system else None
        text = text or _try_question(formatter, trial)
        if text is not None and _first_missing(text, len(tools)) is None:
            return candidates
    return None


def with_effort(
    formatter: ChatFormatter, options: ChatOptions, channels: ChannelFormat | None = None
) -> ChatOptions:
    """An effort is a hint: the template gets the nearest that it takes, which it may pass over."""
    effort = options.reasoning_effort
    if effort not in (None, *_EFFORTS):
        raise refusal("reasoning_effort", f"one of {', '.join(_EFFORTS)}", effort)
    variables = options.chat_template_kwargs or {}
    if not isinstance(variables, Mapping):
        raise refusal("chat_template_kwargs", "an object", variables)
    template = formatter.template_for(options.chat_template, has_tools=False)
    if effort is not None:
        hints = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        if "enable_thinking" not in template and _THINKING_SWITCH.search(template):
            hints["thinking"] = variables.get("enable_thinking", effort != "none")
        if channels is not None:
            known = (level for level in _by_nearness(effort) if level in channels.efforts)
            hints[channels.effort_variable] = next(known)
        variables = {**hints, **variables}
    is_read = "reasoning_effort" in template
    if not is_read or variables.get("reasoning_effort") not in _EFFORTS:
        return dataclasses.replace(options, chat_template_kwargs=variables)
    for level in _by_nearness(variables["reasoning_effort"]):
        kwargs = {**variables, "reasoning_effort": level}
        candidate = dataclasses.replace(options, chat_template_kwargs=kwargs)
        if _try_question(formatter, dataclasses.replace(candidate, tools=None)) is not None:
            return candidate
    others = {name: value for name, value in variables.items() if name != "reasoning_effort"}
    return dataclasses.replace(options, chat_template_kwargs=others)


class _Fitter:
    """Tries one conversation on one template."""

    def __init__(
        self, formatter: ChatFormatter, conversation: list[Message], options: ChatOptions
    ) -> None:
        self._formatter = formatter
        self._conversation = conversation
        self._options = options
        self._marked_parts: list[str] = []  # what each mark stands for, for an error's message
        self._marked = [self._with_marks(message) for message in conversation]

    def render_as_given(self) -> str:
        prompt = self._render(self._conversation, ())
        try:
            missing = self._first_missing(())
        except InvalidRequestError:  # it parses its messages' text, so marks can show nothing
            return prompt
        if missing is not None:
            raise InvalidRequestError(
                f"The chat template leaves out {self._marked_parts[missing]}. Leave that out, or "
                "give another template with --chat-template.",
                "messages",
            )
        return prompt

    def search(self, candidates: Iterable[Rewrite]) -> tuple[list[Rewrite], str] | None:
        """Adds rewrites until the template takes all, then takes back each that is not needed."""
        deadline = time.thread_time() + MAX_REWRITE_SECONDS
        chosen: list[Rewrite] = []
        current = self._conversation
        for rewrite in candidates:
            previous, current = current, rewrite(current)
            if current == previous:
                continue
            chosen.append(rewrite)
            if (prompt := self._try(chosen, deadline)) is not None:
                break
        else:
            return None
        for rewrite in reversed(chosen[:-1]):
            fewer = [other for other in chosen if other is not rewrite]
            if (simpler := self._try(fewer, deadline)) is not None:
                chosen, prompt = fewer, simpler
        return chosen, prompt

    def check_template_keys(self, needed: list[Rewrite], prompt: str) -> None:
        """Refuses a key such as `documents` if the prompt would be the same without it."""
        for key in TEMPLATE_KEYS:
            if not any(message.get(key) for message in self._conversation):
                continue
            without = [
                {name: value for name, value in message.items() if name != key}
                for message in self._conversation
            ]
            try:
                is_read = self._render(without, needed) != prompt
            except InvalidRequestError:
                is_read = True
            if not is_read:
                raise InvalidRequestError(
                    f"One of the messages has {key}, which the chat template does not read. Put "
                    "its text in content.",
                    "messages",
                )

    def _try(self, chosen: list[Rewrite], deadline: float) -> str | None:
        if time.thread_time() > deadline:
            raise InvalidRequestError(
                f"Fitting messages to the chat template ran for more than {MAX_REWRITE_SECONDS:g} "
                "seconds. Send fewer, with the user and the assistant taking turns.",
                "messages",
            )
        with contextlib.suppress(InvalidRequestError):
            if self._first_missing(chosen) is None:
                return self._render(self._conversation, chosen)
        return None

    def _first_missing(self, chosen: Iterable[Rewrite]) -> int | None:
        return _first_missing(self._render(self._marked, chosen), len(self._marked_parts))

    def _render(self, conversation: list[Message], chosen: Iterable[Rewrite]) -> str:
        for rewrite in chosen:
            conversation = rewrite(conversation)
        return self._formatter.render_normalized(conversation, self._options)

    def _with_marks(self, message: Message) -> Message:
        def new_mark(part: str) -> str:
            self._marked_parts.append(f"{part} of a message whose role is {role}")
            return _MARK.format(len(self._marked_parts) - 1)

        def marked_call(call: Message) -> Message:
            names = call["function"]["arguments"] or ["value"]
            arguments = dict.fromkeys(names, new_mark("a tool call"))
            return call | {"function": call["function"] | {"arguments": arguments}}

        role = shown(message["role"])
        marked = dict(message)
        if message["content"].strip():
            marked["content"] = new_mark("the text")
        if "tool_calls" in message:
            marked["tool_calls"] = list(map(marked_call, message["tool_calls"]))
        return marked


def _first_missing(text: str, num_marks: int) -> int | None:
    found = {int(match[1]) for match in _MARKS.finditer(text)}
    return next((number for number in range(num_marks) if number not in found), None)


def _moves_system_forward(formatter: ChatFormatter, options: ChatOptions) -> bool:
    """DeepSeek's templates gather them all at the start, so each new one would miss the cache."""
    marks = [_MARK.format(number) for number in range(3)]
    roles = ("user", "assistant", "system")
    before = [{"role": role, "content": mark} for role, mark in zip(roles, marks, strict=True)]
    text = _try_question(formatter, options, before) or ""
    return 0 <= text.find(marks[2]) < text.find(marks[0])


def _try_question(
    formatter: ChatFormatter, options: ChatOptions, before: Iterable[Message] = ()
) -> str | None:
    try:
        return formatter.render_normalized([*before, *_QUESTION], _asking(options))
    except InvalidRequestError:
        return None


def _asking(options: ChatOptions) -> ChatOptions:
    return dataclasses.replace(options, add_generation_prompt=True, continue_final_message=False)


def _by_nearness(effort: str) -> list[str]:
    """A tie goes to the higher level. For whoever asks for some thinking, "none" comes last."""
    place = _EFFORTS.index(effort)

    def distance(level: str) -> tuple[bool, int, int]:
        other = _EFFORTS.index(level)
        return level == "none" != effort, abs(other - place), -other

    return sorted(_EFFORTS, key=distance)


def _without_nulls(tool: Tool) -> Tool:
    """Null is "not given", and a template would print it as "None"."""
    given = _given(tool)
    return given | {"function": _given(given["function"])} if "function" in given else given


def _with_optional_keys(tool: Tool) -> Tool:
    """Many templates fail on a tool that lacks a key which the protocol lets it leave out."""
    function = _given(tool.get("function", tool))
    function.pop("type", None)
    parameters = {"type": "object", "properties": {}, "required": []}
    parameters |= _given(function.get("parameters", {}))
    if isinstance(properties := parameters["properties"], dict):
        parameters["properties"] = {
            name: {"description": "", **schema} if isinstance(schema, dict) else schema
            for name, schema in properties.items()
        }
    function = {"name": "", "description": "", **function, "parameters": parameters}
    return {"type": "function", "function": function}


def _with_defaults_as_text(tool: Tool) -> Tool:
    """gpt-oss's template joins the default of an `enum` or a `oneOf` to a string."""
    tool = _with_optional_keys(tool)
    properties = tool["function"]["parameters"]["properties"]
    for schema in properties.values() if isinstance(properties, dict) else ():
        is_choice = isinstance(schema, dict) and ("enum" in schema or "oneOf" in schema)
        if is_choice and not isinstance(schema.get("default", ""), str):
            schema["default"] = json.dumps(schema["default"], ensure_ascii=False)
    return tool


def _given(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def _renamed(tool: Tool, name: str) -> Tool:
    if "function" in tool:
        return tool | {"function": tool["function"] | {"name": name}}
    return tool | {"name": name}
