"""Turns a request's blocks of content into the messages that chat templates take."""

import itertools
from typing import Any, NamedTuple

from ebbtide.chat.images import image_part
from ebbtide.chat.messages import MAX_ITEMS, MAX_MESSAGES, Message
from ebbtide.chat.rewrites import with_results_in_order
from ebbtide.server.anthropic.requests import CountTokensRequest, InputTool
from ebbtide.server.decoding import convert_fields
from ebbtide.server.notices import give_notice, note_for_unread_result
from ebbtide.types.checks import check_count, checked_list, checked_text, refusal, shown
from ebbtide.types.errors import InvalidRequestError

Part = dict[str, Any]

# What Anthropic's own tools did. Its model's answer follows in the history.
_HOSTED = ("server_tool_use", "mcp_tool_use", "_tool_result")


class Conversation(NamedTuple):
    """The tools and the effort are those that hold at its end: system messages may change them."""

    messages: list[Message]
    tools: list[InputTool]
    effort: str | None


def conversation_of(request: CountTokensRequest, takes_images: bool = False) -> Conversation:
    if not request.messages:
        raise InvalidRequestError("messages is empty. Send at least one.", "messages")
    check_count("messages", len(request.messages), MAX_MESSAGES)
    tools = _Tools(request.tools or [])
    effort = request.output_config.effort if request.output_config else None
    messages = _turn("system", "system", request.system or [], tools, takes_images)
    users = (index for index, given in enumerate(request.messages) if given.role == "user")
    last_user = max(users, default=-1)
    for index, given in enumerate(request.messages):
        content = given.content
        if given.role == "system" and given.output_config is not None:
            effort, content = given.output_config.effort or effort, content or []
        turn = _turn(f"messages[{index}].content", given.role, content, tools, takes_images)
        is_cleared = given.clear_at == "next_user_message" and index < last_user
        if not (given.role == "system" and is_cleared):
            messages += turn
    return Conversation(
        with_results_in_order(_with_answers_joined(messages)), tools.offered, effort
    )


def _with_answers_joined(messages: list[Message]) -> list[Message]:
    """The protocol reads the assistant's neighbouring messages as one: a prefill and its reply."""
    result: list[Message] = []
    for role, group in itertools.groupby(messages, lambda message: message["role"]):
        run = list(group)
        if role != "assistant" or len(run) == 1:
            result += run
            continue
        text = "".join("\n".join(part["text"] for part in each["content"]) for each in run)
        is_marked = any(part["cache_control"] for each in run for part in each["content"])
        parts = [{"type": "text", "text": text, "cache_control": is_marked}]
        thoughts = [each["reasoning"] for each in run if "reasoning" in each]
        calls = [call for each in run for call in each.get("tool_calls", ())]
        result.append(_message(role, parts, thoughts, calls))
    return result


class _Tools:
    """A request's, as its system messages add and remove them."""

    def __init__(self, listed: list[InputTool]) -> None:
        self._known = {tool.name: tool for tool in listed}
        self._removed: set[str] = set()

    @property
    def offered(self) -> list[InputTool]:
        return [tool for name, tool in self._known.items() if name not in self._removed]

    def change(self, name: str, block: Part) -> None:
        match block["type"], block.get("tool"):
            case "tool_addition", {"type": "tool_definition", "definition": dict(definition)}:
                tool = convert_fields(definition, InputTool)
                self._known[tool.name] = tool
                self._removed.discard(tool.name)
            case "tool_addition", {"type": "tool_reference", "name": str(tool_name)}:
                self._removed.discard(tool_name)
            case "tool_removal", {"type": "tool_reference", "name": str(tool_name)}:
                self._removed.add(tool_name)
            case _, other:
                raise refusal(f"{name}.tool", "a tool_reference or a new tool_definition", other)


def _turn(
    name: str, role: str, content: object, tools: _Tools, takes_images: bool
) -> list[Message]:
    """Each result is a message of its own, and they come before the user's text."""
    parts, thoughts, calls, results = [], [], [], []
    for place, block in _blocks(name, content):
        match role, block.get("type"):
            case "assistant", "thinking":
                thoughts.append(_text(place, block, "thinking"))
            case "assistant", "redacted_thinking" | "fallback":
                pass  # they mean something only to Anthropic
            case "assistant", str(kind) if kind.endswith(_HOSTED):
                give_notice(f"Passing over blocks of the type {shown(kind)}.")
            case "system", "tool_addition" | "tool_removal":
                tools.change(place, block)
            case "assistant", "tool_use":
                function = {"name": _text(place, block, "name"), "arguments": block.get("input")}
                call_id = _text(place, block, "id")
                calls.append({"id": call_id, "type": "function", "function": function})
            case "user", "tool_result":
                results.append(_result(place, block, takes_images))
            case "user", _:
                parts += _user_parts(place, block, takes_images)
            case _:
                parts.append(_part(place, block))
    if role == "system" and not parts:
        return []
    return [*results, _message(role, parts, thoughts, calls)] if parts or not results else results


def _message(role: str, parts: list[Part], thoughts: list[str], calls: list[Part]) -> Message:
    message: Message = {"role": role, "content": parts}
    if any(thoughts):
        message["reasoning"] = "\n".join(thoughts)
    if calls:
        message["tool_calls"] = calls
    return message


def _result(name: str, block: Part, takes_images: bool) -> Message:
    blocks = _blocks(f"{name}.content", block.get("content") or "")
    parts = [part for at, each in blocks for part in _user_parts(at, each, takes_images, True)]
    if block.get("is_error") and "text" not in parts[0]:
        parts.insert(0, {"type": "text", "text": "Error:"})
    elif block.get("is_error") and "error" not in parts[0]["text"][:32].lower():
        parts[0]["text"] = f"Error: {parts[0]['text']}"  # templates have no flag for it
    if block.get("cache_control"):
        parts[-1]["cache_control"] = True
    return {"role": "tool", "tool_call_id": _text(name, block, "tool_use_id"), "content": parts}


def _blocks(name: str, content: object) -> list[tuple[str, Part]]:
    """Each with its place in the request."""
    if isinstance(content, str):
        return [(name, {"type": "text", "text": content})]
    blocks: list[Any] = checked_list(name, content, MAX_ITEMS)
    if not all(isinstance(block, dict) for block in blocks):
        raise refusal(name, "a string or a list of blocks", content)
    return [(f"{name}[{index}]", block) for index, block in enumerate(blocks)]


def _user_parts(name: str, block: Part, takes_images: bool, is_result: bool = False) -> list[Part]:
    """A model that takes no images refuses the user's own, in the serving layer."""
    match block:
        case {"type": "image"} if takes_images or not is_result:
            parts = [image_part(name, block)]
        case {"type": "document", "source": {"type": "content", "content": list(content)}} if (
            takes_images
        ):
            heads = [_text(name, block, key) for key in ("title", "context") if block.get(key)]
            parts = [{"type": "text", "text": head} for head in heads]
            for place, each in _blocks(f"{name}.content", content):
                parts += _user_parts(place, each, takes_images, is_result)
            if all("text" in part for part in parts):
                return [_part(name, block, is_result)]
        case _:
            return [_part(name, block, is_result)]
    parts[-1]["cache_control"] = bool(block.get("cache_control"))
    return parts


def _part(name: str, block: Part, is_result: bool = False) -> Part:
    is_marked = bool(block.get("cache_control"))
    return {"type": "text", "text": _block_text(name, block, is_result), "cache_control": is_marked}


def _block_text(name: str, block: Part, is_result: bool) -> str:
    match block:
        case {"type": "text"}:
            return _text(name, block, "text")
        case {"type": "tool_reference"}:
            return _text(name, block, "tool_name")
        case {"type": "search_result"}:
            return _titled(name, block, ("title", "source"), block.get("content"), is_result)
        case {"type": "document", "source": {"type": "text" | "content"} as source}:
            content = source.get("data", source.get("content"))
            return _titled(name, block, ("title", "context"), content, is_result)
        case {"type": "image" | "document" as kind} if is_result:
            return note_for_unread_result(kind)
    raise InvalidRequestError(
        f"{name} has type {shown(block.get('type'))}, which cannot be read here. This server takes "
        "only text, the assistant's thinking and tool_use, and the user's image and tool_result.",
        name,
    )


def _titled(name: str, block: Part, keys: tuple[str, ...], content: object, is_result: bool) -> str:
    heads = [_text(name, block, key) for key in keys if block.get(key)]
    blocks = _blocks(f"{name}.content", content)
    return "\n".join([*heads, *(_block_text(place, each, is_result) for place, each in blocks)])


def _text(name: str, block: Part, key: str) -> str:
    return checked_text(f"{name}.{key}", block.get(key))
