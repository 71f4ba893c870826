"""Gemma 4: an object with bare keys, whose strings stand between markers.

<|tool_call>call:add{a:1,note:<|"|>so<|"|>}<tool_call|>
"""

import json
import re
from collections.abc import Sequence
from typing import Any

from ebbtide.chat.readers.delimited import DelimitedReader
from ebbtide.chat.scanner import MalformedError, Scanner, Waiting
from ebbtide.chat.tool_parsers.arguments import ArgumentSyntax
from ebbtide.chat.tool_parsers.base import Call, CallWriter, Term, ToolParser

_OPEN, _CLOSE, _QUOTE = "<|tool_call>", "<tool_call|>", '<|"|>'
_CALL = "call:"
_TURN_END, _MODELS_TURN, _THOUGHT = "<turn|>\n", "<|turn>model\n", "<|channel>thought\n"
_NAME = re.compile(r"[^{<\n]*")


class Gemma4(ToolParser):
    opening = _OPEN
    triggers = (_OPEN,)
    markers = (_OPEN, _CLOSE, _QUOTE)
    call_in_thinking = _OPEN
    turn_ends = ("<turn|>", "<|tool_response>")
    leaves_history_to_template = True
    syntax = ArgumentSyntax(
        before_key="",
        after_key=":",
        after_value="",
        separator=",",
        not_in_names='{}<":\n',
        not_in_text=f"(?s:.*){re.escape(_QUOTE)}",
        has_python_words=False,
        quote=_QUOTE,
    )

    def is_taught_by(self, template: str) -> bool:
        return _OPEN in template

    def can_name(self, name: str) -> bool:
        return name == name.strip() and bool(_NAME.fullmatch(name))

    def read(self, scanner: Scanner, calls: CallWriter) -> Waiting[None]:
        yield from scanner.accept(_OPEN)
        yield from scanner.skip_space()
        yield from scanner.expect(_CALL)
        name = (yield from scanner.run(_NAME)).strip()
        if not (yield from scanner.is_at_any(("{", _CLOSE))):
            raise MalformedError
        calls.start(name)
        if (yield from scanner.accept(_CLOSE)):
            return calls.write("{}")
        reader = DelimitedReader(scanner, ((_QUOTE, _QUOTE),), (_CLOSE,), is_lax=True)
        yield from reader.copy_object(calls.write, calls.types_of(name))
        yield from scanner.skip_space()
        if not ((yield from scanner.is_at(_OPEN)) or (yield from scanner.accept_closing(_CLOSE))):
            raise MalformedError

    def write(self, calls: Sequence[Call]) -> str:
        return "".join(
            f"{_OPEN}{_CALL}{call.name}{_written(json.loads(call.arguments))}{_CLOSE}"
            for call in calls
        )

    def calls_rule(self, term: Term, allows_many: bool) -> str:
        return f"call ({term(_OPEN)} call)*" if allows_many else "call"

    def call_rule(self, term: Term, name: str, arguments: str) -> str:
        return f'{term(f"{_CALL}{name}{{")} {arguments} "}}" {term(_CLOSE)}'

    def call_starts(self, name: str) -> tuple[str, ...]:
        return (f"{_OPEN}{_CALL}{name}{{",)

    def with_open_turn(self, prompt: str) -> str:
        """After the results of calls that had text beside them, its templates end the turn."""
        closed = prompt.removesuffix(_THOUGHT)
        if not closed.endswith(_TURN_END):
            return prompt
        return closed + _MODELS_TURN + prompt[len(closed) :]


def _written(value: Any) -> str:
    if isinstance(value, dict):
        members = (f"{key}:{_written(value[key])}" for key in sorted(value, key=str.lower))
        return f"{{{','.join(members)}}}"
    if isinstance(value, list):
        return f"[{','.join(map(_written, value))}]"
    return f"{_QUOTE}{value}{_QUOTE}" if isinstance(value, str) else json.dumps(value)
