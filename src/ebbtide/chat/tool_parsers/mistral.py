"""Mistral: a JSON array up to version 7 of its tokenizer, and a name before each object since.

[TOOL_CALLS][{"name": "add", "arguments": {"a": 1}}]
[TOOL_CALLS]add[ARGS]{"a": 1}[TOOL_CALLS]add[CALL_ID]a1b2c3d4e[ARGS]{"a": 2}
"""

import hashlib
import re
import secrets
import string
from collections.abc import Sequence

from ebbtide.chat.messages import Message
from ebbtide.chat.readers.json_values import copy_json
from ebbtide.chat.scanner import MalformedError, Scanner, Waiting
from ebbtide.chat.tool_parsers.base import Call, CallWriter, Term, ToolParser

_CALLS, _ID, _ARGUMENTS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
_ID_LENGTH = 9  # the templates refuse any other
_ID_CHARACTERS = string.ascii_letters + string.digits
_NAME = re.compile(r"[^\s\[{]*")


class MistralArray(ToolParser):
    """Reads both forms, and writes the older."""

    opening = _CALLS
    triggers = (_CALLS,)
    markers = (_CALLS, _ID, _ARGUMENTS)
    call_in_thinking = _CALLS

    def is_taught_by(self, template: str) -> bool:
        return _CALLS in template

    def read(self, scanner: Scanner, calls: CallWriter) -> Waiting[None]:
        yield from scanner.accept(_CALLS)
        yield from scanner.skip_space()
        name = yield from scanner.run(_NAME)
        if (yield from scanner.is_at(_CALLS)):  # its bracket must not be taken for an array's
            raise MalformedError
        if not name:
            return (yield from self.read_objects(scanner, calls))
        if (yield from scanner.accept(_ID)):
            yield from scanner.run(_NAME)  # a model repeats its ids, so the call gets a new one
        yield from scanner.skip_space()
        if (yield from scanner.accept(_ARGUMENTS)) or (yield from scanner.is_at("{")):
            calls.start(name)
        yield from scanner.skip_space()
        if not (yield from scanner.is_at("{")):
            raise MalformedError
        yield from copy_json(scanner, calls.write)

    def write(self, calls: Sequence[Call]) -> str:
        return f"{_CALLS}[{', '.join(map(self.write_object, calls))}]"

    def calls_rule(self, term: Term, allows_many: bool) -> str:
        more = '(", " call)*' if allows_many else ""
        return f'("[" | " [") call {more} "]"'

    def new_id(self) -> str:
        return "".join(secrets.choice(_ID_CHARACTERS) for _ in range(_ID_LENGTH))

    def repair(self, conversation: list[Message]) -> list[Message]:
        """Shortens the ids that another model or the client made."""
        repaired = []
        for given in conversation:
            message = dict(given)
            if message["role"] == "tool":
                message["tool_call_id"] = _short_id(message.get("tool_call_id"))
            if calls := message.get("tool_calls"):
                message["tool_calls"] = [call | {"id": _short_id(call.get("id"))} for call in calls]
            repaired.append(message)
        return repaired


class MistralNamed(MistralArray):
    """Reads both forms, and writes the newer."""

    def is_taught_by(self, template: str) -> bool:
        return _CALLS in template and _ARGUMENTS in template

    def can_name(self, name: str) -> bool:
        return bool(_NAME.fullmatch(name))

    def write(self, calls: Sequence[Call]) -> str:
        return "".join(f"{_CALLS}{call.name}{_ARGUMENTS}{call.arguments}" for call in calls)

    def calls_rule(self, term: Term, allows_many: bool) -> str:
        return f"call ({term(_CALLS)} call)*" if allows_many else "call"

    def call_rule(self, term: Term, name: str, arguments: str) -> str:
        call_id = f"({term(_ID)} /[a-zA-Z0-9]{{{_ID_LENGTH}}}/)?"
        return f"{term(name)} {call_id} {term(_ARGUMENTS)} {arguments}"


def _short_id(given: object) -> str:
    text = str(given)
    if len(text) == _ID_LENGTH and text.isalnum():
        return text
    digest = hashlib.sha256(text.encode()).digest()[:_ID_LENGTH]
    return "".join(_ID_CHARACTERS[byte % len(_ID_CHARACTERS)] for byte in digest)
