"""Puts tools, calls and results into plain messages, for a template that has no place for them."""

import itertools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ebbtide.chat.messages import Message
from ebbtide.chat.tool_parsers.base import Call, ToolParser

_WORD = re.compile(r"\w+")
_EXAMPLE = Call("function_name", '{"parameter": "value"}')
_INSTRUCTIONS = """\
You can call functions to do what the user asks. You have these tools:
<tools>{tools}</tools>

If none is needed, answer in plain words."""
_FORMAT = " To call functions, your output MUST have this format, with no other text:\n"


def with_calls_as_text(conversation: list[Message], tool_parser: ToolParser) -> list[Message]:
    """Results, and what the user says next, make one turn, as templates want turns to swap."""
    plain: list[Message] = []
    for are_results, messages in itertools.groupby(conversation, lambda m: m["role"] == "tool"):
        if are_results:
            results = [message["content"] for message in messages]
            plain.append({"role": "user", "content": tool_parser.write_results(results)})
        else:
            turns = [with_own_calls(message, tool_parser) for message in messages]
            if plain and turns[0]["role"] == "user":
                turns[0] = turns[0] | {
                    "content": f"{plain.pop()['content']}\n\n{turns[0]['content']}"
                }
            plain += turns
    return plain


def with_instructions(
    conversation: list[Message], tools: Sequence[Mapping[str, Any]], tool_parser: ToolParser
) -> list[Message]:
    first, *rest = conversation
    is_system = first["role"] in ("system", "developer")
    if is_system and _teaches(first["content"], tools, tool_parser):
        return conversation  # the caller has written its own, as such a model's card advises
    text = _INSTRUCTIONS.format(tools=json.dumps(tools, ensure_ascii=False))
    if tool_parser.can_write:
        text += _FORMAT + tool_parser.write([_EXAMPLE])
    if is_system:
        return [first | {"content": f"{first['content']}\n\n{text}"}, *rest]
    return [{"role": "system", "content": text}, *conversation]


def _teaches(text: str, tools: Sequence[Mapping[str, Any]], tool_parser: ToolParser) -> bool:
    bare_sign = f'"{tool_parser.arguments_key}"' if tool_parser.syntax is None else ")]"
    if (tool_parser.opening or bare_sign) not in text:
        return False
    names = " ".join(tool.get("function", tool)["name"] for tool in tools)
    return set(_WORD.findall(names)) <= set(_WORD.findall(text))


def with_own_calls(message: Message, tool_parser: ToolParser) -> Message:
    if "tool_calls" not in message:
        return message
    plain = dict(message)
    calls = [
        Call(function["name"], json.dumps(function["arguments"], ensure_ascii=False))
        for function in (call["function"] for call in plain.pop("tool_calls"))
    ]
    return plain | {"content": f"{plain['content']}\n{tool_parser.write(calls)}".lstrip()}
