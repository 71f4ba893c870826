"""Reduces a reply to its answer, and says whether what a server holds at rest has grown."""

import json
import re
from collections.abc import Sequence
from typing import Any

# What may grow between the first rounds and the last: heaps fragment, and pools add workers.
ALLOWED_GROWTH = {"bytes": 16 * 2**20, "threads": 2, "handles": 2, "processes": 0}
_NOT_OF_THE_ANSWER = ("id", "index", "role", "prompt_token_ids")


def answer_of(body: bytes, streamed: bool) -> dict[Any, Any]:
    """The same for a stream as for a whole reply. Raises ValueError for a stream that failed."""
    if streamed:
        events = [event[6:] for event in body.split(b"\n\n") if event.startswith(b"data: ")]
        if events[-1:] != [b"[DONE]"]:
            raise ValueError("the stream has no [DONE]")
        chunks = [json.loads(event) for event in events[:-1]]
    else:
        chunks = [json.loads(body)]
    answer: dict[Any, Any] = {}
    for chunk in chunks:
        if "error" in chunk:
            raise ValueError(f"the stream ends in {chunk['error']}")
        for choice in chunk["choices"]:
            words = choice.pop("message", None) or choice.pop("delta", None) or {}
            if "tool_calls" in words:
                calls = enumerate(words["tool_calls"])
                words["tool_calls"] = {
                    call.get("index", at): call["function"] for at, call in calls
                }
            _join(answer.setdefault(choice["index"], {}), choice | words)
        if usage := chunk.get("usage"):
            answer["usage"] = (usage["prompt_tokens"], usage["completion_tokens"])
    return answer


def answer_on(route: str, body: bytes, streamed: bool) -> Any:
    """`answer_of` for any route."""
    if route.endswith("completions"):
        return answer_of(body, streamed)
    if streamed:
        return _from_events(re.findall(rb"^data: (.*)$", body, re.MULTILINE))
    reply = json.loads(body)
    if "output" in reply:
        parts = [part for item in reply["output"] for part in item["content"]]
    elif (parts := reply.get("content")) is None:
        return reply.get("data") or reply["results"]
    return "".join(part["text"] for part in parts), reply["usage"]["output_tokens"]


def _from_events(lines: Sequence[bytes]) -> tuple[str, int]:
    """Of Responses or of Messages."""
    text, num_tokens = "", None
    for event in map(json.loads, lines):
        match event["type"]:
            case "response.output_text.delta":
                text += event["delta"]
            case "content_block_delta":
                text += event["delta"]["text"]
            case "response.completed" | "response.incomplete":
                num_tokens = event["response"]["usage"]["output_tokens"]
            case "message_delta":
                num_tokens = event["usage"]["output_tokens"]
    if num_tokens is None:
        raise ValueError(f"the stream ends in {lines[-1:]}")
    return text, num_tokens


def _join(whole: dict[str, Any], part: dict[str, Any]) -> None:
    for key, value in part.items():
        if key in _NOT_OF_THE_ANSWER or value in (None, "", []):
            continue
        if isinstance(value, dict):
            _join(whole.setdefault(key, {}), value)
        else:
            whole[key] = whole[key] + value if key in whole else value


def growth(rests: Sequence[dict[str, int]]) -> dict[str, int]:
    """The least of the last third of the rounds, less the most of the first third."""
    third = max(1, len(rests) // 3)
    return {
        name: min(rest[name] for rest in rests[-third:]) - max(rest[name] for rest in rests[:third])
        for name in ALLOWED_GROWTH
    }
