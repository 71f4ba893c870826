"""Parsing a body asks for its memory first, however its JSON is spelt."""

import json
import tracemalloc

import pytest

from ebbtide.chat.messages import normalize_messages
from ebbtide.server.decoding import decode_object
from ebbtide.types.allowance import AllowanceExceeded, allowed

NESTED = json.dumps([{"a": [[]]}] * 2000, separators=(",", ":"))
SPACED_KEYS = json.dumps({f"{key:x}": "ab" for key in range(6000)}, separators=(",", "\n:"))


@pytest.mark.parametrize(
    ("arguments", "spelling"),
    [(NESTED, None), (NESTED, "\\u{:04x}"), (NESTED, "\\u{:04X}"), (SPACED_KEYS, None)],
    ids=["plain", "escapes", "escapes in capitals", "space before colons"],
)
def test_a_body_asks_for_at_least_what_it_and_the_json_in_its_strings_take(arguments, spelling):
    text = json.dumps(arguments)[1:-1]
    if spelling is not None:
        text = "".join(each if each == "a" else spelling.format(ord(each)) for each in arguments)
    message = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": "@"}]}
    body = json.dumps({"messages": [message]}).replace("@", text).encode()
    tracemalloc.start()
    normalize_messages(decode_object(body)["messages"])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    with allowed(peak), pytest.raises(AllowanceExceeded):
        decode_object(body)
