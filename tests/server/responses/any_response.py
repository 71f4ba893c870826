"""Makes the fields of a request for a response, each from empty to its documented maximum."""

import json

from ebbtide.chat.messages import MAX_ITEMS, MAX_MESSAGES
from tests.pictures import data_url

MADE_IDS = ["resp_0"]  # clients add those of the responses that they get


def recent_id(random):
    return random.choice(MADE_IDS[-4:])


def response_makers(maker, most_bytes):
    random = maker.random

    def item(room):
        text = maker.text(room)
        parts = [{"type": "input_text", "text": text}]
        if maker.has_images:
            image = {"type": "input_image", "image_url": data_url(maker.image(room))}
            return {"role": "user", "content": [image]}
        return random.choice(
            [
                {"role": random.choice(["user", "assistant", "developer"]), "content": text},
                {"role": "user", "content": parts},
                {"type": "reasoning", "content": parts},
                {"type": "agent_message", "author": "a", "content": parts},
                {"type": "function_call", "name": "f", "arguments": json.dumps([text])},
                {"type": "custom_tool_call", "name": "f", "input": text},
                {"type": "function_call_output", "call_id": "1", "output": text},
                {"type": "item_reference", "id": f"msg_{recent_id(random)[5:]}000000"},
            ]
        )

    def tools():
        functions = [{"type": "function", **tool["function"]} for tool in maker.tools()]
        if maker.flag():
            return functions
        form = {"type": "grammar", "syntax": "regex", "definition": maker.regex()}
        custom = {"type": "custom", "name": "c", "format": form}
        about = {"name": maker.text(200), "description": maker.text(most_bytes // 2)}
        return [{"type": "namespace", **about, "tools": [custom, *functions[: MAX_ITEMS - 1]]}]

    return {
        "input": lambda: maker.many(item, MAX_MESSAGES) if maker.flag() else maker.text(most_bytes),
        "instructions": lambda: maker.text(most_bytes),
        "previous_response_id": lambda: recent_id(random),
        "store": maker.flag,
        "include": lambda: ["message.output_text.logprobs", "reasoning.encrypted_content"],
        "max_output_tokens": lambda: maker.size(32_768),
        "text": lambda: {"format": {"type": "json_schema", "schema": maker.schema()}},
        "reasoning": lambda: {"effort": random.choice(["none", "low", "high"])},
        "truncation": lambda: random.choice(["auto", "disabled"]),
        "metadata": lambda: {"notes": maker.text(most_bytes)},
        "tools": tools,
        # A response has one output, and no place for its prompt's scores.
        "n": lambda: 1,
        "prompt_logprobs": lambda: None,
    }
