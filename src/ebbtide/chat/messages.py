"""Checks a conversation in OpenAI's format and puts it in the one form that templates expect.

A history is taken as it comes: a call that a model wrote badly must not fail every later turn.
What a message holds is either kept or refused by name.
"""

import json
import re
from collections.abc import Mapping
from typing import Any, TypeAlias

from ebbtide.types.checks import checked_list, checked_text, is_list, refusal, shown
from ebbtide.types.errors import InvalidRequestError

Message: TypeAlias = dict[str, Any]

MAX_MESSAGES = 2**15
MAX_ITEMS = 2**12  # parts or tool calls of one message; tools or documents of one request
MAX_NESTING = 64

# For each type of part that is text, the key that holds it.
_TEXT_KEYS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
    "thinking": "thinking",
    "reasoning": "text",
    "reasoning_text": "text",
    "tool_reference": "name",
}
# Other protocols put a message's text under these keys.
_MORE_TEXT_KEYS = ("refusal", "text", "parts")
# Only some templates read these keys of a message.
TEMPLATE_KEYS = ("documents", "tools", "functions", "tool_responses", "tool_results")
_LABEL_KEYS = ("role", "name", "tool_call_id")
MEDIA_KEY = re.compile(
    r"(^|_)(image|img|audio|video|media|file|attachment)s?(_?(url|data|base64|id|path|embed)s?)?$",
    re.IGNORECASE,
)
# What Mistral's templates write around a part whose type is "thinking".
_AROUND_THOUGHTS = ("[THINK]", "[/THINK]")
# Templates disagree on the name of an assistant's reasoning.
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# The lengths of a message's content at which `cache_control` stands. No template sees this key.
CACHE_MARKS = "cache_control"
# Some agents begin their system prompt with a line that differs in each request.
_HEADER_LINE = re.compile(r"x-anthropic-billing-header:[^\n]*\n*")


def without_header(text: str) -> str:
    header = _HEADER_LINE.match(text)
    return text[header.end() :] if header else text


def normalize_messages(messages: object, template: str = "") -> list[Message]:
    """New messages whose `content` is a string and whose tool calls have parsed arguments."""
    items = checked_list("messages", messages, MAX_MESSAGES)
    if not items:
        raise InvalidRequestError("messages is empty. Send at least one.", "messages")
    marks_thoughts = _AROUND_THOUGHTS[0] in template and "thinking" in template
    normalized = (
        _normalize(f"messages[{index}]", item, marks_thoughts) for index, item in enumerate(items)
    )
    return [message for message in normalized if message] or [{"role": "system", "content": ""}]


def is_batch_of_conversations(messages: object) -> bool:
    return is_list(messages) and is_list(next(iter(messages), None))


def plain_data(name: str, value: object, depth: int = 0) -> Any:
    """A copy made of JSON's types alone, so that a template can call no method of the caller's."""
    if value is None or type(value) in (bool, int, float):
        return value
    if isinstance(value, str):
        return checked_text(name, str.__str__(value))
    if depth == MAX_NESTING:
        raise InvalidRequestError(f"{name} is nested more than {MAX_NESTING} deep.", name)
    if isinstance(value, Mapping):
        keys = [plain_data(name, key) if isinstance(key, str) else str(key) for key in value]
        items = [plain_data(name, item, depth + 1) for item in value.values()]
        return dict(zip(keys, items, strict=True))
    if isinstance(value, list | tuple):
        return [plain_data(name, item, depth + 1) for item in value]
    if hasattr(value, "tolist"):  # NumPy's arrays and numbers, as pandas reads them from Parquet
        return plain_data(name, value.tolist(), depth + 1)
    if hasattr(value, "model_dump"):  # a message that the openai package returned
        return plain_data(name, value.model_dump(), depth + 1)
    raise refusal(name, "made of strings, numbers, lists and dicts", value)


def plain_objects(name: str, value: object) -> list[dict[str, Any]]:
    items: list[Any] = plain_data(name, checked_list(name, value, MAX_ITEMS))
    for item in items:
        if not isinstance(item, dict):
            raise refusal(name, "a list of objects", item)
    return items


def _normalize(name: str, given: object, marks_thoughts: bool) -> Message | None:
    """None for a system message that is only a header."""
    fields = plain_data(name, given)
    if not isinstance(fields, dict):
        raise refusal(name, "an object with a role and content", given)
    # Templates ask whether a key is present, and would print a null as "None".
    message = {key: value for key, value in fields.items() if value is not None}
    role = message.get("role")
    if not isinstance(role, str) or not role:
        raise refusal(f"{name}.role", 'a string such as "user"', role)
    _refuse_media(name, message)
    if "content" not in fields and role != "assistant":
        _refuse_misplaced_content(name, message)
    is_marked = message.pop(CACHE_MARKS, None)
    if role in ("system", "developer") and (given_content := message.get("content")):
        message["content"] = _without_headers(given_content)
        if not message["content"]:
            return None
    if marks_thoughts and role in ("system", "assistant"):
        message["content"] = _with_thoughts_marked(f"{name}.content", message.get("content", ""))
    parts = message.get("content")
    message["content"] = _take_text(name, message)
    if marks := [len(message["content"])] if is_marked else _cache_marks(parts):
        message[CACHE_MARKS] = marks
    if "tool_call_id" in message:
        message["tool_call_id"] = str(message["tool_call_id"])
    if calls := _take_calls(name, message):
        message["tool_calls"] = calls

    for key in REASONING_KEYS:
        if not isinstance(message.get(key, ""), str):
            message[key] = _reasoning_text(message[key])
    thoughts = [message[key] for key in REASONING_KEYS if key in message]
    if thoughts:
        message = dict.fromkeys(REASONING_KEYS, thoughts[0]) | message
    return message


def _without_headers(content: object) -> object:
    if isinstance(content, str):
        return without_header(content)
    if not isinstance(content, list):
        return content
    kept = []
    for part in content:
        text = part.get("text") if isinstance(part, dict) else None
        if not (isinstance(text, str) and _HEADER_LINE.match(text)):
            kept.append(part)
        elif rest := without_header(text):
            kept.append(part | {"text": rest})
    return kept


def _cache_marks(parts: object) -> list[int]:
    if not isinstance(parts, list) or not all(isinstance(part, dict) for part in parts):
        return []
    marks, end = [], -1
    for part in parts:
        text = part.get("text")
        end += 1 + (len(text) if isinstance(text, str) else 0)  # a line break joins them
        if part.get(CACHE_MARKS):
            marks.append(end)
    return marks


def _refuse_media(name: str, fields: dict[str, Any]) -> None:
    for key, value in fields.items():
        if value and isinstance(value, str | list | dict) and MEDIA_KEY.search(key):
            place = f"{name}.{key[-64:]}"
            raise InvalidRequestError(
                f"{name} has {shown(key)}, but this model takes only text. Leave it out.", place
            )


def _refuse_misplaced_content(name: str, message: Message) -> None:
    """No content is an empty message, unless a key such as "contnet" or "output" may hold it."""
    for key, value in message.items():
        if value and key not in (*_LABEL_KEYS, *_MORE_TEXT_KEYS, *TEMPLATE_KEYS):
            raise InvalidRequestError(
                f"{name} has {shown(key)} and no content. Put its text in content.",
                f"{name}.content",
            )


def _take_text(name: str, message: Message) -> str:
    content = message.get("content", "")
    if message["role"] in ("tool", "function") and not _is_text_or_parts(content):
        content = json.dumps(content, ensure_ascii=False)  # what the function returned, as it is
    text = _content_text(f"{name}.content", content)
    for key in _MORE_TEXT_KEYS:
        more = _content_text(f"{name}.{key}", message.pop(key, "") or "")
        if more not in text:
            text = f"{text}\n{more}" if text else more
    return text


def _with_thoughts_marked(name: str, content: object) -> object:
    def is_thought(part: object) -> bool:
        return isinstance(part, dict) and part.get("type") == "thinking"

    if not isinstance(content, list) or not any(map(is_thought, content)):
        return content
    texts = []
    for index, part in enumerate(checked_list(name, content, MAX_ITEMS)):
        text = _part_text(f"{name}[{index}]", part)
        texts.append(text.join(_AROUND_THOUGHTS) if is_thought(part) else text)
    return "".join(texts)


def _is_text_or_parts(content: object) -> bool:
    """A result's own data may have a key "type" too, so the type must be one that parts have."""

    def is_part(item: object) -> bool:
        kind = item.get("type") if isinstance(item, dict) else None
        return isinstance(kind, str) and (kind in _TEXT_KEYS or bool(MEDIA_KEY.search(kind)))

    items = content if isinstance(content, list) else [content]
    return all(isinstance(item, str) for item in items) or any(map(is_part, items))


def _content_text(name: str, content: object) -> str:
    if isinstance(content, str | dict):
        return _part_text(name, content)
    if not isinstance(content, list):
        raise refusal(name, "a string or a list of parts", content)
    parts = enumerate(checked_list(name, content, MAX_ITEMS))
    texts = (_part_text(f"{name}[{index}]", part) for index, part in parts)
    return "\n".join(texts)


def _part_text(name: str, part: object) -> str:
    if isinstance(part, str):
        return part
    kind = (part.get("type") or "text") if isinstance(part, dict) else None
    if not (isinstance(part, dict) and isinstance(kind, str)):
        raise refusal(name, 'a part such as {"type": "text", "text": "..."}', part)
    key = _TEXT_KEYS.get(kind)
    if key is None:
        raise InvalidRequestError(
            f"{name} has type {shown(kind)}, but this model takes only text.", name
        )
    _refuse_media(name, part)
    if key not in part and part.keys() - {"type"}:  # its text may be under another key
        raise InvalidRequestError(f"{name} is a {kind} part with no {key}.", name)
    text = part.get(key)
    # Mistral's clients send thinking as a list of parts within the part.
    return "" if text is None else _content_text(f"{name}.{key}", text)


def _reasoning_text(reasoning: object) -> str:
    try:
        return _content_text("reasoning", reasoning or "")
    except InvalidRequestError:
        return json.dumps(reasoning, ensure_ascii=False)


def _take_calls(name: str, message: Message) -> list[dict[str, Any]]:
    given = message.pop("tool_calls", None) or []
    listed = checked_list(
        f"{name}.tool_calls", [given] if isinstance(given, dict) else given, MAX_ITEMS
    )
    if older := message.pop("function_call", None):
        listed.append({"type": "function", "function": older})
    return [
        _normalize_call(f"{name}.tool_calls[{index}]", call)
        for index, call in enumerate(listed)
        if call is not None
    ]


def _normalize_call(name: str, given: object) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise refusal(name, "an object with a function", given)
    call = {key: value for key, value in given.items() if value is not None}
    if "id" in call:
        call["id"] = str(call["id"])
    if "function" not in call and isinstance(call.get("custom"), dict):
        custom = call.pop("custom")
        arguments = {"input": custom.get("input", "")}
        call |= {
            "type": "function",
            "function": {"name": custom.get("name"), "arguments": arguments},
        }
    elif "function" not in call:  # no wrapper, as transformers allows; LangChain says "args"
        arguments = call.pop("arguments", call.pop("args", None))
        call["function"] = {"name": call.pop("name", None), "arguments": arguments}
    function = call["function"]
    if not isinstance(function, dict):
        raise refusal(f"{name}.function", "an object with a name and arguments", function)
    # OpenAI's client adds this copy, and Mistral's templates print all of a function's keys.
    function.pop("parsed_arguments", None)
    function["name"] = str(function.get("name") or "")
    function["arguments"] = _arguments_object(function.get("arguments"))
    return call


def _arguments_object(given: object) -> dict[str, Any]:
    """The protocol sends JSON text, and templates take an object. Anything else is put in one."""
    arguments = given
    if isinstance(given, str):
        try:
            arguments = plain_data("arguments", json.loads(given.strip() or "{}"))
        except (ValueError, RecursionError):
            return {"arguments": given}
    if arguments is None or arguments == []:  # PHP writes an empty object as a list
        return {}
    return arguments if isinstance(arguments, dict) else {"arguments": arguments}
