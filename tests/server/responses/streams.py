"""Reads a response's events, and checks that they tell one story."""

from tests.server.servers import strict_json

_TEXT_KEYS = {"function_call": "arguments", "custom_tool_call": "input"}


def events_in(body):
    *blocks, rest = body.split(b"\n\n")
    assert rest == b""
    events = []
    for number, block in enumerate(blocks):
        name, data = block.split(b"\n")
        event = strict_json(data.removeprefix(b"data: "))
        assert (name.decode(), event["sequence_number"]) == (f"event: {event['type']}", number)
        events.append(event)
    return events


def text_in(item):
    key = _TEXT_KEYS.get(item["type"])
    return item[key] if key else item["content"][0]["text"]


def final_response(events):
    """Each item is added, written and done before the next, and its deltas join to it."""
    assert events[0]["type"] == "response.created"
    response = events[-1]["response"]
    assert events[-1]["type"] == f"response.{response['status']}"
    places = [event["output_index"] for event in events if "output_index" in event]
    assert places == sorted(places)
    assert len(set(places)) == len(response["output"])
    for index, item in enumerate(response["output"]):
        added, *own, done = (event for event in events if event.get("output_index") == index)
        assert (added["type"], added["item"]["id"]) == ("response.output_item.added", item["id"])
        assert (done["type"], done["item"]) == ("response.output_item.done", item)
        assert {event["item_id"] for event in own} == {item["id"]}
        deltas = [event for event in own if event["type"].endswith(".delta")]
        assert "".join(event["delta"] for event in deltas) == text_in(item)
        if item["type"] == "message":
            scores = [score for event in deltas for score in event["logprobs"]]
            assert scores == item["content"][0]["logprobs"]
    return response


def without_ids(response):
    """All that two runs of one request must have in common."""
    output = [item | {"id": None, "call_id": None} for item in response["output"]]
    usage = response["usage"] | {"input_tokens_details": None}
    return (
        response
        | dict.fromkeys(("id", "created_at", "completed_at"))
        | {
            "output": output,
            "usage": usage,
        }
    )
