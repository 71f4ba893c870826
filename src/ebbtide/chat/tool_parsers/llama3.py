"""Llama 3.1 to 3.3: bare JSON objects between semicolons, at times after `<|python_tag|>`.

{"name": "add", "parameters": {"a": 1}}; {"name": "add", "parameters": {"a": 2}}
"""

from collections.abc import Collection, Sequence

from ebbtide.chat.scanner import MalformedError, Scanner, Waiting
from ebbtide.chat.tool_parsers.base import Call, Term, ToolParser, calls_in

_TAG = "<|python_tag|>"


class Llama3(ToolParser):
    opening = ""
    triggers = (_TAG, '{"name"', '{"type"')
    markers = (_TAG,)
    arguments_key = "parameters"

    def is_taught_by(self, template: str) -> bool:
        return "<|start_header_id|>" in template and "ipython" in template

    def read(self, scanner: Scanner, names: Collection[str]) -> Waiting[list[Call]]:
        is_tagged = yield from scanner.accept(_TAG)
        yield from scanner.skip_space()
        value = yield from scanner.json_value()
        calls = calls_in(value)
        if not is_tagged:
            # Only these tell a call from an answer that is written in JSON.
            has_arguments = "parameters" in value or "arguments" in value
            if not (calls[0].name in names and has_arguments):
                raise MalformedError
        yield from scanner.skip_space()
        yield from scanner.accept(";")
        return calls

    def write(self, calls: Sequence[Call]) -> str:
        return "; ".join(map(self.write_object, calls))

    def calls_rule(self, term: Term, allows_many: bool) -> str:
        return 'call ("; " call)*' if allows_many else "call"
