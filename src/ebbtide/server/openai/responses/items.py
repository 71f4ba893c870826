"""Turns input items into a chat's messages."""

import base64
from typing import Any

from ebbtide.chat.images import image_part
from ebbtide.chat.messages import MAX_ITEMS, Message
from ebbtide.chat.rewrites import with_results_in_order
from ebbtide.server.notices import give_notice, note_for_unread_result
from ebbtide.server.openai.responses.tools import CUSTOM_INPUT, Toolbox, name_in
from ebbtide.types.checks import checked_list, checked_text, refusal, shown
from ebbtide.types.errors import InvalidRequestError

Item = dict[str, Any]

_ROLES = ("user", "assistant", "system", "developer")
# For each type of part that is text, the key that holds it.
_TEXT_KEYS = {
    **dict.fromkeys(("input_text", "output_text", "text"), "text"),
    **dict.fromkeys(("reasoning_text", "summary_text"), "text"),
    "refusal": "refusal",
    # Codex hands on what one agent wrote to another under this name. Ours write it as plain text.
    "encrypted_content": "encrypted_content",
}
# What another server's own tools did. Its model's answer follows in the history.
_HOSTED = (
    *("web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call"),
    *("mcp_list_tools", "mcp_call", "tool_search_call"),
)
_MEDIA = ("input_image", "input_file", "input_audio")
_PACKED_REASONING = "ebbtide.1."  # with the format's version


def packed_reasoning(text: bytes | bytearray) -> str:
    """For clients that send back only `encrypted_content`. It hides nothing: they have the text."""
    return _PACKED_REASONING + base64.b64encode(text).decode()


def messages_of(items: list[Item], toolbox: Toolbox, takes_images: bool = False) -> list[Message]:
    """Tools that the items bring are added to the toolbox."""
    messages: list[Message] = []
    for index, item in enumerate(items):
        place = f"input[{index}]"
        match kind := item.get("type") or "message":
            case "message":
                _add_message(messages, place, item, index > 0 and is_open_answer(items[index - 1]))
            case "reasoning":
                if text := _reasoning(place, item):
                    _open_turn(messages, is_for_text=True).setdefault("reasoning", []).append(text)
            case "function_call" | "custom_tool_call":
                _add_call(messages, place, item)
            case "function_call_output" | "custom_tool_call_output":
                result = {"role": "tool", "tool_call_id": _call_id(place, item)}
                read = _content if takes_images else _text
                content = read(f"{place}.output", item.get("output"), is_result=True)
                messages.append(result | {"content": content})
            case "agent_message":
                author = checked_text(f"{place}.author", item.get("author"))
                text = _text(f"{place}.content", item.get("content"))
                messages.append({"role": "user", "content": f"From {author}:\n{text}"})
            case "additional_tools" | "tool_search_output":
                toolbox.add(f"{place}.tools", item.get("tools"))
            case _ if kind in _HOSTED:
                give_notice(f"Passing over input items of the type {kind!r}.")
            case _:
                raise InvalidRequestError(
                    f"{place} has the type {shown(kind)}, which this server cannot read. Send "
                    "messages, reasoning, and the calls and outputs of functions and custom tools.",
                    f"{place}.type",
                )
    for message in messages:
        if message["role"] == "assistant":
            texts = (key for key in ("content", "reasoning") if key in message)
            message |= {key: "\n".join(message[key]) for key in texts}
    return with_results_in_order(messages)


def is_open_answer(item: Item) -> bool:
    """One that was cut off. The response, or an answer right after it, continues its text."""
    is_answer = (item.get("type") or "message", item.get("role")) == ("message", "assistant")
    return is_answer and item.get("status") in ("incomplete", "in_progress")


def _add_message(messages: list[Message], place: str, item: Item, continues: bool) -> None:
    role = item.get("role")
    if role not in _ROLES:
        raise refusal(f"{place}.role", "user, assistant, system or developer", role)
    if item.get("tool_calls"):
        message = f"{place} has a chat's tool_calls. Send each as an item of type function_call."
        raise InvalidRequestError(message, f"{place}.tool_calls")
    if role != "assistant":
        content = _content(f"{place}.content", item.get("content"))
        messages.append({"role": role, "content": content})
        return
    text = _text(f"{place}.content", item.get("content") or "")  # null, in a turn of calls
    if continues and messages[-1]["content"]:
        messages[-1]["content"][-1] += text
    else:
        _open_turn(messages, is_for_text=True)["content"] += [text] if text else []


def _add_call(messages: list[Message], place: str, item: Item) -> None:
    arguments = item.get("arguments")
    if item["type"] == "custom_tool_call":
        arguments = {CUSTOM_INPUT: checked_text(f"{place}.input", item.get("input"))}
    function = {"name": name_in(place, item).flat, "arguments": arguments}
    call = {"id": _call_id(place, item), "type": "function", "function": function}
    _open_turn(messages, is_for_text=False).setdefault("tool_calls", []).append(call)


def _open_turn(messages: list[Message], is_for_text: bool) -> Message:
    """A turn's reasoning, text and calls are several items, and one message. Its texts are lists.

    Text after an answer begins another turn, unless it would stand between calls and results.
    """
    last = messages[-1] if messages else {"role": None}
    if last["role"] != "assistant" or (
        is_for_text and last["content"] and "tool_calls" not in last
    ):
        messages.append({"role": "assistant", "content": []})
    return messages[-1]


def _call_id(place: str, item: Item) -> str:
    return checked_text(f"{place}.call_id", item.get("call_id") or "")


def _reasoning(place: str, item: Item) -> str:
    """Of what another server has encrypted, only the summary can be read."""
    if text := _text(f"{place}.content", item.get("content") or ""):
        return text
    packed = checked_text(f"{place}.encrypted_content", item.get("encrypted_content") or "")
    if not packed.startswith(_PACKED_REASONING):
        return _text(f"{place}.summary", item.get("summary") or "")
    try:
        return base64.b64decode(packed.removeprefix(_PACKED_REASONING), validate=True).decode()
    except ValueError:
        raise refusal(f"{place}.encrypted_content", "as a response had it", packed) from None


def _content(place: str, content: object, is_result: bool = False) -> str | list[Item]:
    """Text, or a chat's parts if it has an image, which the serving layer may refuse."""
    if not (isinstance(content, list) and any(map(_is_image, content))):
        return _text(place, content, is_result)
    parts: list[Any] = checked_list(place, content, MAX_ITEMS)
    return [
        image_part(f"{place}[{index}]", part)
        if _is_image(part)
        else {"type": "text", "text": _part_text(f"{place}[{index}]", part, is_result)}
        for index, part in enumerate(parts)
    ]


def _is_image(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") in ("input_image", "image_url")


def _text(place: str, content: object, is_result: bool = False) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise refusal(place, "a string or a list of parts", content)
    parts = enumerate(checked_list(place, content, MAX_ITEMS))
    return "\n".join(_part_text(f"{place}[{index}]", part, is_result) for index, part in parts)


def _part_text(place: str, part: object, is_result: bool) -> str:
    if isinstance(part, str):
        return part
    if not isinstance(part, dict):
        raise refusal(place, 'a part such as {"type": "input_text", "text": "..."}', part)
    kind = checked_text(f"{place}.type", part.get("type") or "text")
    if is_result and kind in _MEDIA:
        return note_for_unread_result(kind)
    if kind not in _TEXT_KEYS:
        message = (
            f"{place} has type {shown(kind)}, but only text and a user's images are supported."
        )
        raise InvalidRequestError(message, place)
    return checked_text(f"{place}.{_TEXT_KEYS[kind]}", part.get(_TEXT_KEYS[kind]))
