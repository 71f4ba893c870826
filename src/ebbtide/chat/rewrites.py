"""Other ways to write a conversation, for a template that refuses it or leaves a part of it out.

Each keeps every text, and changes a message only for its neighbours' sake. So a conversation that
grows by a turn keeps its prefix in the cache. None changes the messages that it is given.
"""

import functools
import itertools
import json
from collections import deque
from collections.abc import Callable
from typing import Any, TypeAlias

from ebbtide.chat.messages import Message
from ebbtide.chat.tool_parsers.base import ToolParser
from ebbtide.chat.tool_parsers.prompt import with_calls_as_text

Rewrite: TypeAlias = Callable[[list[Message]], list[Message]]

_ROLES = ("system", "user", "assistant", "tool")
_SYNONYMS = {
    "developer": "system",
    "human": "user",
    "ai": "assistant",
    "model": "assistant",
    "function": "tool",
    "ipython": "tool",
}
_FILLER = "..."  # for a turn that nobody took; some templates refuse an empty one


def rewrites(tool_parser: ToolParser, continues: bool) -> list[Rewrite]:
    """In the order in which they apply, which is roughly from the mildest.

    `continues` says that the reply goes on from the last message.
    """
    return [
        _with_common_roles,
        _with_call_labels,
        _with_one_system_message,
        with_later_system_as_user,
        functools.partial(_with_stray_results_as_user, tool_parser=tool_parser),
        functools.partial(_without_empty_turns, continues=continues),
        _with_neighbours_joined,
        _with_system_in_first_turn,
        tool_parser.repair,
        _with_one_call_a_turn,
        _with_text_before_calls,
        _with_fillers,
        _with_arguments_as_json,
        functools.partial(_with_plain_turns, tool_parser=tool_parser),
    ]


def with_documents(conversation: list[Message], documents: list[dict[str, Any]]) -> list[Message]:
    """Puts them at the start of the user's last turn, so that the turns before it stay cached."""
    texts = ["\n".join(f"{key}: {value}" for key, value in each.items()) for each in documents]
    turn = {"role": "user", "content": "\n\n".join(texts)}
    for place, message in reversed(list(enumerate(conversation))):
        if message["role"] == "user":
            return [*conversation[:place], _joined([turn, message]), *conversation[place + 1 :]]
    count = _count_opening_system(conversation)
    return [*conversation[:count], turn, *conversation[count:]]


def with_results_in_order(conversation: list[Message]) -> list[Message]:
    """In that of their calls. Agents send them as they finish, and most templates show no ids."""
    result: list[Message] = []
    for is_result, messages in itertools.groupby(conversation, lambda each: each["role"] == "tool"):
        run = list(messages)
        if is_result and result:
            calls = result[-1].get("tool_calls", ())
            places = {call["id"]: place for place, call in enumerate(calls)}
            run.sort(key=lambda each: places.get(each["tool_call_id"], len(places)))
        result += run
    return result


def _with_common_roles(conversation: list[Message]) -> list[Message]:
    """A role that has no synonym speaks as the user, under its own name."""
    result = []
    for message in conversation:
        role = _SYNONYMS.get(message["role"].lower(), message["role"].lower())
        if role in _ROLES:
            result.append(message | {"role": role})
        else:
            content = f"{message['role']}: {message['content']}"
            result.append(message | {"role": "user", "content": content})
    return result


def _with_call_labels(conversation: list[Message]) -> list[Message]:
    """Gives calls a type and an id, and results their call's id and name. They pair in order."""
    result = []
    numbers = itertools.count()
    waiting: deque[str] = deque()
    names: dict[str, str] = {}  # of the calls that have no result yet, by id
    for message in conversation:
        labels: Message = {}
        if "tool_calls" in message:
            labels["tool_calls"] = calls = [
                call | {"type": "function", "id": call.get("id") or f"{next(numbers):09}"}
                for call in message["tool_calls"]
            ]
            names = {call["id"]: call["function"]["name"] for call in calls}
            waiting = deque(names)
        elif message["role"] == "tool":
            while waiting and waiting[0] not in names:
                waiting.popleft()
            call_id = message.get("tool_call_id") or (waiting[0] if waiting else "")
            name = names.pop(call_id, "")
            labels = {"tool_call_id": call_id, "name": message.get("name", name)}
        result.append(message | labels)
    return result


def _with_one_system_message(conversation: list[Message]) -> list[Message]:
    count = _count_opening_system(conversation)
    return [_joined(conversation[:count]), *conversation[count:]] if count else conversation


def with_later_system_as_user(conversation: list[Message]) -> list[Message]:
    """In place, unless that is between a call and its result: then after the results."""
    count = _count_opening_system(conversation)
    result = conversation[:count]
    held = []
    for message in conversation[count:]:
        if _is_system(message):
            held.append(message | {"role": "user"})
            continue
        if message["role"] != "tool":
            result += held
            held = []
        result.append(message)
    return result + held


def _with_stray_results_as_user(
    conversation: list[Message], tool_parser: ToolParser
) -> list[Message]:
    """A client that shortens its history may cut off a call and keep its result."""
    result: list[Message] = []
    for message in conversation:
        if message["role"] == "tool" and not (result and _is_in_tool_round(result[-1])):
            text = tool_parser.write_results([message["content"]])
            result.append(message | {"role": "user", "content": text})
        else:
            result.append(message)
    return result


def _without_empty_turns(conversation: list[Message], continues: bool) -> list[Message]:
    def is_needed(message: Message) -> bool:
        is_empty = not (message["content"].strip() or _is_in_tool_round(message))
        is_continued = continues and message is conversation[-1]
        return not is_empty or is_continued or message["role"] == "user"

    return list(filter(is_needed, conversation)) or conversation


def _with_neighbours_joined(conversation: list[Message]) -> list[Message]:
    result: list[Message] = []
    for role, messages in itertools.groupby(conversation, lambda message: message["role"]):
        run = list(messages)
        result += run if role == "tool" else [_joined(run)]
    return result


def _with_system_in_first_turn(conversation: list[Message]) -> list[Message]:
    count = _count_opening_system(conversation)
    if not count:
        return conversation
    if count < len(conversation) and conversation[count]["role"] == "user":
        count += 1
    return [_joined(conversation[:count]) | {"role": "user"}, *conversation[count:]]


def _with_one_call_a_turn(conversation: list[Message]) -> list[Message]:
    """Each call gets a turn, with its result next."""
    result: list[Message] = []
    unanswered: dict[str | None, Message] = {}  # turns of one call each, by the call's id
    for message in conversation:
        if message["role"] == "tool" and message.get("tool_call_id") in unanswered:
            result += (unanswered.pop(message.get("tool_call_id")), message)
            continue
        result += unanswered.values()
        calls = message.get("tool_calls", [])
        blank = {"role": message["role"], "content": ""}
        turns = [
            (blank if index else message) | {"tool_calls": [call]}
            for index, call in enumerate(calls)
        ]
        unanswered = {call.get("id"): turn for call, turn in zip(calls, turns, strict=True)}
        if not turns or len(unanswered) < len(turns):  # no result can be matched to its call
            result += turns or [message]
            unanswered = {}
    return [*result, *unanswered.values()]


def _with_text_before_calls(conversation: list[Message]) -> list[Message]:
    """Some templates write a turn's calls or its text, but not both. Thinking stays first."""
    result: list[Message] = []
    for message in conversation:
        if "tool_calls" in message and message["content"].strip():
            text = message | {"end_turn": False}  # Muse's template would end the turn here
            calls = text.pop("tool_calls")
            result += (text, {"role": message["role"], "content": "", "tool_calls": calls})
        else:
            result.append(message)
    return result


def _with_fillers(conversation: list[Message]) -> list[Message]:
    """For templates that want the user and the assistant to alternate, not counting calls."""
    if not any(message["role"] == "user" for message in conversation):
        return conversation
    result: list[Message] = []
    for message in conversation:
        is_in_round = bool(result) and _is_in_tool_round(result[-1])
        follows_user = bool(result) and result[-1]["role"] == "user"
        if message["role"] == "user" and is_in_round:
            result.append({"role": "assistant", "content": _FILLER})
        elif message["role"] == "assistant" and not (is_in_round or follows_user):
            result.append({"role": "user", "content": _FILLER})
        result.append(message)
    return result


def _with_arguments_as_json(conversation: list[Message]) -> list[Message]:
    """For templates that take arguments as the protocol has them."""

    def as_json(call: Message) -> Message:
        text = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": text}}

    return [
        message | {"tool_calls": list(map(as_json, message["tool_calls"]))}
        if "tool_calls" in message
        else message
        for message in conversation
    ]


def _with_plain_turns(conversation: list[Message], tool_parser: ToolParser) -> list[Message]:
    return _with_neighbours_joined(with_calls_as_text(conversation, tool_parser))


def _joined(messages: list[Message]) -> Message:
    joined = {key: value for message in messages for key, value in message.items()}
    joined["role"] = messages[0]["role"]
    joined["content"] = "\n\n".join(each["content"] for each in messages if each["content"])
    if "tool_calls" in joined:
        joined["tool_calls"] = [call for each in messages for call in each.get("tool_calls", ())]
    return joined


def _count_opening_system(conversation: list[Message]) -> int:
    return len(list(itertools.takewhile(_is_system, conversation)))


def _is_system(message: Message) -> bool:
    return message["role"] in ("system", "developer")


def _is_in_tool_round(message: Message) -> bool:
    return "tool_calls" in message or message["role"] == "tool"
