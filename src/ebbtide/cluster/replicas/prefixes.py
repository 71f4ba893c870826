"""Names the beginnings of a request's prompt, for routing, with no tokenizer and no template.

Equal JSON gives equal tokens, so the JSON stands for them. A wrong guess costs only a cache miss.
"""

import codecs
from collections.abc import Mapping
from typing import Any

import msgspec

from ebbtide.chat.messages import CACHE_MARKS, without_header

BLOCK_BYTES = 128  # about 30 tokens
MAX_BYTES = 1 << 20  # of a prompt; the rest has no say in where it goes


class _Fields(msgspec.Struct):
    """What decides the prompt's tokens and who may share them. The others are skipped unread."""

    model: str | None = None
    cache_salt: str | None = None
    # In the order in which templates write them.
    tools: msgspec.Raw = msgspec.Raw()
    system: msgspec.Raw = msgspec.Raw()
    instructions: msgspec.Raw = msgspec.Raw()
    messages: msgspec.Raw = msgspec.Raw()
    input: msgspec.Raw = msgspec.Raw()
    prompt: msgspec.Raw = msgspec.Raw()


def prefix_keys(
    body: bytes, first_names: Mapping[str | None, str], tenant: str | None = None
) -> list[int]:
    """A key for each whole block, which covers all before it too. None for a faulty body.

    `first_names` maps each way of naming a model to one. Keys mean nothing to another process.
    """
    try:
        fields = msgspec.json.decode(body.removeprefix(codecs.BOM_UTF8), type=_Fields)
        if bytes(memoryview(fields.input)[:1]) == b'"':  # as its later turns will have it
            fields.input = msgspec.Raw(b'[{"role":"user","content":%b}]' % fields.input)
        values = msgspec.structs.astuple(fields)
        text = b"".join(_plain(value) for value in values if isinstance(value, msgspec.Raw))
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return []  # a replica will say what is wrong with it
    key = hash((first_names.get(fields.model or None), tenant, fields.cache_salt))
    keys = []
    for end in range(BLOCK_BYTES, min(len(text), MAX_BYTES) + 1, BLOCK_BYTES):
        key = hash((key, text[end - BLOCK_BYTES : end]))
        keys.append(key)
    return keys


def _plain(field: msgspec.Raw) -> bytes:
    """Clients differ in spaces, escapes and the order of keys. A huge field is taken as it came."""
    if not field or len(field) > MAX_BYTES:
        return bytes(memoryview(field)[:MAX_BYTES])
    value: Any = msgspec.json.decode(field)
    if isinstance(value, list) and value and isinstance(value[0], str | list):
        value = value[0]  # of several prompts
    value = _stable(value)
    return msgspec.json.encode(value, order="sorted") if value else b""


def _stable(value: Any) -> Any:
    """Without what an agent changes from turn to turn: headers, and the marks of `cache_control`.

    It also sends a text as a block while that has a mark, and as a string afterwards.
    """
    if isinstance(value, str):
        return without_header(value)
    if isinstance(value, list) and value and isinstance(value[0], dict):
        items = [item for item in map(_stable, value) if item]
        return items[0] if len(items) == 1 and isinstance(items[0], str) else items
    if not isinstance(value, dict):
        return value
    if value.get("type") in ("text", "input_text"):
        return _stable(value.get("text"))
    fields = {key: item for key, item in value.items() if key != CACHE_MARKS}
    if "content" in fields:
        fields["content"] = _stable(fields["content"])
    return fields
