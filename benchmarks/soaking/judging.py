"""Reduces a reply to its answer, and says whether what a server holds at rest has grown."""

import json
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
                words["tool_calls"] = [call["function"] for call in words["tool_calls"]]
            _join(answer.setdefault(choice["index"], {}), choice | words)
        if usage := chunk.get("usage"):
            answer["usage"] = (usage["prompt_tokens"], usage["completion_tokens"])
    return answer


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
