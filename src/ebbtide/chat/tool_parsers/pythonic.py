"""A list of calls in Python's syntax: bare at the start of a reply, or between LFM2's markers.

<|tool_call_start|>[add(a=1, note='so'), now()]<|tool_call_end|>
"""

import json
import re
from collections.abc import Collection, Sequence

from ebbtide.chat.messages import Message
from ebbtide.chat.readers.json_values import read_items, spell_json
from ebbtide.chat.readers.literals import (
    WORD,
    copy_literal,
    copy_string,
    copy_to_quote,
    escaped,
    is_at_string,
    typed_word,
    unquoted,
)
from ebbtide.chat.scanner import MalformedError, Scanner, Waiting, Write
from ebbtide.chat.tool_parsers.arguments import ArgumentSyntax, ValueType
from ebbtide.chat.tool_parsers.base import Call, CallWriter, Term, ToolParser
from ebbtide.chat.tool_parsers.prompt import with_own_calls

_START, _END = "<|tool_call_start|>", "<|tool_call_end|>"
_ENDS = {_START: _END, "<|python_start|>": "<|python_end|>"}  # the second is Llama 4's
# Names are not held to Python's rules: tools have such as `get-time`, `from` and `page[size]`.
_NOT_IN_NAMES = "(){}<=,'\"\n"
_NAME = re.compile(f"[^{_NOT_IN_NAMES}]*")
_AFTER_STRING = re.compile(r"[\s,)+%*.\[]?")  # in Python, be it in an expression


class Pythonic(ToolParser):
    """Reads calls with markers and without, and writes them without."""

    opening = ""
    bare_start = "["
    triggers = tuple(_ENDS)
    markers = (*_ENDS, *_ENDS.values())
    syntax = ArgumentSyntax(
        before_key="",
        after_key="=",
        after_value="",
        separator=", ",
        not_in_names=_NOT_IN_NAMES,
        not_in_text="",
        has_python_words=True,
    )

    def is_taught_by(self, template: str) -> bool:
        return "[func_name1(" in template  # the example in Llama's instructions

    def read(self, scanner: Scanner, calls: CallWriter) -> Waiting[None]:
        end = None
        for start in _ENDS:
            if end is None and (yield from scanner.accept(start)):
                end = _ENDS[start]
        yield from scanner.skip_space()
        has_calls = False

        def read_item(_: int) -> Waiting[None]:
            nonlocal has_calls
            if end is not None and (yield from scanner.is_at("{")):  # LFM2 can be told to
                return (yield from self.read_object(scanner, calls))
            yield from read_call(scanner, calls, is_bare=not (end or has_calls))
            has_calls = True

        if end is not None and not (yield from scanner.is_at("[")):
            yield from read_item(0)
        else:
            yield from read_items(scanner, "[]", read_item, True)
        if end is not None:
            yield from scanner.skip_space()
            yield from scanner.accept_closing(end)
        elif not has_calls:
            raise MalformedError

    def write(self, calls: Sequence[Call]) -> str:
        return f"[{', '.join(map(_written, calls))}]"

    def calls_rule(self, term: Term, allows_many: bool) -> str:
        return '"[" call (", " call)* "]"' if allows_many else '"[" call "]"'

    def call_rule(self, term: Term, name: str, arguments: str) -> str:
        return f'{term(f"{name}(")} {arguments} ")"'

    def call_starts(self, name: str) -> tuple[str, ...]:
        return f"[{name}(", f"), {name}("


class Lfm2(Pythonic):
    opening = _START

    def is_taught_by(self, template: str) -> bool:
        # The first templates write no calls, and show only how they list the tools.
        signs = (_START, "<|tool_list_start|>", '"List of tools: ["')
        return any(sign in template for sign in signs) and "<function=" not in template

    def write(self, calls: Sequence[Call]) -> str:
        return f"{_START}{super().write(calls)}{_END}"

    def calls_rule(self, term: Term, allows_many: bool) -> str:
        return f"{super().calls_rule(term, allows_many)} {term(_END)}"

    def repair(self, conversation: list[Message]) -> list[Message]:
        """Those templates take calls as the assistant's text, and results in their own role."""
        return [with_own_calls(message, self) for message in conversation]


def read_call(scanner: Scanner, calls: CallWriter, is_bare: bool = False) -> Waiting[None]:
    """Only a known name tells a bare call from any other text in brackets."""
    calls.close()
    name = (yield from scanner.run(_NAME)).strip()
    if not (yield from scanner.is_at("(")) or (is_bare and name not in calls.names):
        raise MalformedError
    types = calls.types_of(name)

    def read_argument(index: int) -> Waiting[None]:
        key = (yield from scanner.run(_NAME)).strip()
        yield from scanner.expect("=")
        yield from scanner.skip_space()
        calls.write(f"{', ' if index else ''}{spell_json(key)}: ")
        if "string" in types.of(key).kinds and (yield from scanner.is_at_any(("'", '"'))):
            yield from _copy_text(scanner, calls, types.listed)
        else:
            yield from _copy_value(scanner, calls.write, types.of(key))

    calls.start(name)
    calls.write("{")
    yield from read_items(scanner, "()", read_argument, True)
    calls.write("}")


def _copy_text(scanner: Scanner, calls: CallWriter, keys: Collection[str]) -> Waiting[None]:
    """Models forget to escape quotes, as in `code='print('hi')'`.

    Past a quote that cannot have closed the string, it ends only where the call is seen to go on.
    """
    quote = yield from scanner.peek()
    calls.write('"')
    yield from copy_string(scanner, lambda text: calls.write(escaped(text)))
    if not _AFTER_STRING.fullmatch((yield from scanner.peek())):
        ends = [f", {key}=" for key in keys] + [f"), {name}(" for name in calls.names]
        ends += [f")]{end}" for end in _ENDS.values()]
        parts: list[str] = []
        while not parts or not (yield from scanner.is_at_any(ends)):
            parts.append(quote)
            yield from copy_to_quote(scanner, parts.append, quote)
        rest = "".join(parts)
        if any(end in rest for end in _ENDS.values()):
            raise MalformedError
        calls.write(escaped(rest))
    calls.write('"')


def _copy_value(scanner: Scanner, write: Write, value_type: ValueType) -> Waiting[None]:
    """Quotes are added or taken off where only that gives the value its type."""
    kinds = value_type.kinds
    is_string = yield from is_at_string(scanner)
    if is_string and "string" not in kinds:
        parts: list[str] = []
        yield from copy_string(scanner, parts.append)
        write(unquoted("".join(parts), kinds))
    elif is_string or (yield from scanner.is_at_any(("[", "{", "("))):
        yield from copy_literal(scanner, write)
    else:
        write(typed_word((yield from scanner.run(WORD)), kinds))


def _written(call: Call) -> str:
    arguments = []
    for key, value in json.loads(call.arguments).items():
        is_word = isinstance(value, bool | None)
        arguments.append(f"{key}={value if is_word else json.dumps(value, ensure_ascii=False)}")
    return f"{call.name}({', '.join(arguments)})"
