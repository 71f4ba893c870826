"""Makers for the fields that a request in Anthropic's protocol has in its own form."""

from ebbtide.chat.messages import MAX_ITEMS, MAX_MESSAGES
from ebbtide.sampling_params import MAX_STOP_STRINGS
from tests.pictures import in_base64


def message_makers(maker):
    choose = maker.random.choice

    def text(room):
        mark = {"type": "ephemeral"} if maker.flag() else None
        return {"type": "text", "text": maker.text(room), "cache_control": mark}

    def texts(room):
        return maker.many(text, min(MAX_ITEMS, room // 64 + 1), room)

    def message(room):
        if maker.has_images:
            source = {"type": "base64", "data": in_base64(maker.image(room))}
            image = {"type": "image", "source": source}
            result = {"type": "tool_result", "tool_use_id": "1", "content": [image]}
            return {"role": "user", "content": [choose([image, result])]}
        call = {"type": "tool_use", "id": "1", "name": "f", "input": {"v": maker.text(room)}}
        thought = {"type": "thinking", "thinking": maker.text(room), "signature": ""}
        result = {"type": "tool_result", "tool_use_id": "1", "content": texts(room)}
        turns = [("user", maker.text(room)), ("user", [result]), ("system", texts(room))]
        role, content = choose([*turns, ("assistant", [choose([call, thought])])])
        return {"role": role, "content": content}

    def tools():
        functions = (tool["function"] for tool in maker.tools())
        return [{"name": each["name"], "input_schema": each["parameters"]} for each in functions]

    def output_format():
        return {"type": "json_schema", "schema": maker.schema()}

    return {
        "system": lambda: texts(2**22),
        "messages": lambda: maker.many(message, MAX_MESSAGES),
        "tools": tools,
        "tool_choice": lambda: {"type": choose(["auto", "any", "tool", "none"]), "name": "f0"},
        "thinking": lambda: {"type": choose(["enabled", "adaptive", "disabled"])},
        "output_config": lambda: {"effort": "high", "format": output_format()},
        "output_format": output_format,
        "stop_sequences": lambda: maker.phrases(MAX_STOP_STRINGS),
    }
