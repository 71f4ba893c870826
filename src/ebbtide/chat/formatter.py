"""Turns a conversation into the text of a prompt. The template alone adds special tokens."""

import functools
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

from ebbtide.chat.images import Render, Spelling, has_images, with_images
from ebbtide.chat.messages import (
    CACHE_MARKS,
    Message,
    normalize_messages,
    plain_data,
    plain_objects,
)
from ebbtide.io.user_text import read_user_text
from ebbtide.types.checks import checked_flag, checked_text, refusal, shown
from ebbtide.types.errors import InvalidRequestError, SettingsError

MAX_TEMPLATE_BYTES = 2**20

logger = logging.getLogger(__name__)

# Put at the end of a message to find where it ends in the rendered text. The space shows whether
# the template trims messages.
_MARK = "EBBTIDE_END_OF_MESSAGE "


@dataclass(frozen=True)
class ChatOptions:
    chat_template: str | None = None  # Jinja text, or the name of one of the model's templates
    tools: Sequence[Mapping[str, Any]] | None = None
    documents: Sequence[Mapping[str, Any]] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: Mapping[str, Any] | None = None
    # Whether the template sees content as a string or, for "openai", as a list of typed parts.
    chat_template_content_format: Literal["auto", "string", "openai"] = "auto"
    # These are for `ChatPlanner`. Rendering alone does not look at them.
    tool_choice: str | Mapping[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    mm_processor_kwargs: Mapping[str, Any] | None = None
    media_io_kwargs: Mapping[str, Any] | None = None
    image_spelling: Spelling | None = None  # set by the planner, if messages have images' marks


class ChatFormatter:
    """A model's templates by name, and the variables that every conversation starts from."""

    def __init__(self, templates: dict[str, str], variables: Mapping[str, Any]) -> None:
        self.templates = templates
        self._variables = variables

    def stop_clock(self, moment: datetime) -> None:
        """Some templates write today's date into the prompt. From now on they get this one."""
        self._variables = {**self._variables, "strftime_now": moment.strftime}

    def render(self, messages: object, options: ChatOptions) -> str:
        return self.render_normalized(self.normalize(messages, options), options)

    def normalize(self, messages: object, options: ChatOptions) -> list[Message]:
        name = options.chat_template if isinstance(options.chat_template, str) else "default"
        return normalize_messages(messages, self.templates.get(name, name))

    def render_normalized(self, messages: list[Message], options: ChatOptions) -> str:
        conversation = [dict(message) for message in messages]
        for message in conversation:
            message.pop(CACHE_MARKS, None)
        variables = self._variables_for(options)
        source = self.template_for(options.chat_template, variables["tools"] is not None)
        if "developer" not in source:  # OpenAI's newer name for the system role
            for message in conversation:
                if message["role"] == "developer":
                    message["role"] = "system"
        form = options.chat_template_content_format
        if form not in ("auto", "string", "openai"):
            raise refusal("chat_template_content_format", "auto, string or openai", form)
        as_parts = form == "openai" or (form == "auto" and _reads_only_parts(source))
        render: Render = functools.partial(_render, variables=variables, as_parts=as_parts)
        if options.image_spelling is not None and has_images(conversation):
            render = with_images(render, options.image_spelling, tries_parts=form != "string")
        if not checked_flag("continue_final_message", options.continue_final_message):
            return render(source, conversation)
        if variables["add_generation_prompt"]:
            raise InvalidRequestError(
                "continue_final_message and add_generation_prompt are both true. Set "
                "add_generation_prompt to false to continue the last message.",
                "continue_final_message",
            )
        conversation[-1]["content"] += _MARK
        return _cut_at_mark(render(source, conversation))

    def _variables_for(self, options: ChatOptions) -> dict[str, Any]:
        variables = {
            "tools": None,
            "documents": None,
            **self._variables,
            "add_generation_prompt": checked_flag(
                "add_generation_prompt", options.add_generation_prompt
            ),
        }
        for name, objects in (("tools", options.tools), ("documents", options.documents)):
            if objects is not None:
                variables[name] = plain_objects(name, objects) or None
        if options.chat_template_kwargs is not None:
            extra = plain_data("chat_template_kwargs", options.chat_template_kwargs)
            if not isinstance(extra, dict) or "messages" in extra:
                raise refusal("chat_template_kwargs", 'an object without "messages"', extra)
            variables.update(extra)
        return variables

    def template_for(self, asked: str | None, has_tools: bool) -> str:
        if asked is not None:
            source = self.templates.get(checked_text("chat_template", asked), asked)
            if not _is_jinja(source):
                raise refusal("chat_template", "Jinja text, or one of the model's by name", asked)
            return source
        name = "tool_use" if has_tools and "tool_use" in self.templates else "default"
        if name not in self.templates:
            raise InvalidRequestError(
                "This model has no default chat template. Give one with --chat-template, or send "
                "a plain prompt.",
                "messages",
            )
        return self.templates[name]


def read_template_setting(value: str, named: Mapping[str, str]) -> str:
    """The template that `--chat-template` means: a file, one of the model's by name, or text."""
    from ebbtide.chat.sandbox import compile_template

    path = os.path.expanduser(value)
    if os.path.exists(path):
        source = read_user_text(path, MAX_TEMPLATE_BYTES, "chat template")
        if source.removesuffix("\n")[-1:].isspace():  # Jinja drops only one last line break
            logger.warning("%s ends in blank lines or spaces, which may end every prompt.", value)
    elif value in named or _is_jinja(value):
        source = named.get(value, value)
    else:
        raise SettingsError(f"chat_template {value!r} is neither a file nor a Jinja template.")
    if not _is_jinja(source):
        raise SettingsError(f"chat_template {shown(value)} holds no Jinja template.")
    try:
        compile_template(source)
    except InvalidRequestError as error:
        raise SettingsError(str(error)) from None
    return source


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text


def _render(
    source: str, conversation: list[Message], variables: Mapping[str, Any], as_parts: bool
) -> str:
    from ebbtide.chat.sandbox import render_template  # only chat pays for importing Jinja

    if as_parts:
        conversation = [
            message | {"content": [{"type": "text", "text": message["content"]}]}
            if isinstance(message["content"], str)
            else message
            for message in conversation
        ]
    return render_template(source, {**variables, "messages": conversation})


@functools.lru_cache(maxsize=16)
def _reads_only_parts(source: str) -> bool:
    """Whether a trial message shows up in the text only when it is given as a list of parts."""
    trial = [{"role": "user", "content": _MARK}]
    variables = {"bos_token": "", "eos_token": "", "tools": None}

    def shows_message(as_parts: bool) -> bool:
        try:
            text = _render(source, trial, variables, as_parts)
        except InvalidRequestError:
            return False
        return _MARK.strip() in text and "'type'" not in text  # not the list's own repr

    return "text" in source and not shows_message(False) and shows_message(True)


def _cut_at_mark(text: str) -> str:
    before, mark, after = text.rpartition(_MARK.strip())
    if not mark:
        raise InvalidRequestError(
            "continue_final_message is true, but the chat template leaves out the last message.",
            "continue_final_message",
        )
    return before if after.startswith(" ") else before.rstrip()
