"""Turns a request's blocks of content into the messages that chat templates take."""

from typing import Any

from ebbtide.chat.messages import MAX_ITEMS, MAX_MESSAGES, Message
from ebbtide.server.anthropic.requests import Content, CountTokensRequest
from ebbtide.types.checks import check_count, checked_list, checked_text, refusal, shown
from ebbtide.types.errors import InvalidRequestError

Part = dict[str, Any]


def messages_of(request: CountTokensRequest) -> list[Message]:
    messages: list[Message] = []
    if request.system:
        messages += _turn("system", "system", request.system)
    check_count("messages", len(request.messages), MAX_MESSAGES)
    for index, given in enumerate(request.messages):
        messages += _turn(f"messages[{index}].content", given.role, given.content)
    if not request.messages:
        raise InvalidRequestError("messages is empty. Send at least one.", "messages")
    return messages


def _turn(name: str, role: str, content: Content) -> list[Message]:
    """Each result is a message of its own, and they come before the user's text."""
    parts, thoughts, calls, results = [], [], [], []
    for place, block in _blocks(name, content):
        match role, block.get("type"):
            case "assistant", "thinking":
                thoughts.append(_text(place, block, "thinking"))
            case "assistant", "redacted_thinking":
                pass  # only Anthropic can read it
            case "assistant", "tool_use":
                function = {"name": _text(place, block, "name"), "arguments": block.get("input")}
                call_id = _text(place, block, "id")
                calls.append({"id": call_id, "type": "function", "function": function})
            case "user", "tool_result":
                results.append(_result(place, block))
            case _:
                parts.append(_part(place, block))
    message: Message = {"role": role, "content": parts}
    if any(thoughts):
        message["reasoning"] = "\n".join(thoughts)
    if calls:
        message["tool_calls"] = calls
    return [*results, message] if parts or not results else results


def _result(name: str, block: Part) -> Message:
    blocks = _blocks(f"{name}.content", block.get("content") or "")
    parts = [_part(place, each) for place, each in blocks]
    if block.get("is_error") and "error" not in parts[0]["text"][:32].lower():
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


def _part(name: str, block: Part) -> Part:
    is_marked = bool(block.get("cache_control"))
    return {"type": "text", "text": _block_text(name, block), "cache_control": is_marked}


def _block_text(name: str, block: Part) -> str:
    match block:
        case {"type": "text"}:
            return _text(name, block, "text")
        case {"type": "tool_reference"}:
            return _text(name, block, "tool_name")
        case {"type": "search_result"}:
            return _titled(name, block, ("title", "source"), block.get("content"))
        case {"type": "document", "source": {"type": "text" | "content"} as source}:
            content = source.get("data", source.get("content"))
            return _titled(name, block, ("title", "context"), content)
    raise InvalidRequestError(
        f"{name} has type {shown(block.get('type'))}, which cannot be read here. This model takes "
        "only text, the assistant's thinking and tool_use, and the user's tool_result.",
        name,
    )


def _titled(name: str, block: Part, keys: tuple[str, ...], content: object) -> str:
    heads = [_text(name, block, key) for key in keys if block.get(key)]
    blocks = _blocks(f"{name}.content", content)
    return "\n".join([*heads, *(_block_text(place, each) for place, each in blocks)])


def _text(name: str, block: Part, key: str) -> str:
    return checked_text(f"{name}.{key}", block.get(key))
