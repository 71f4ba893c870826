"""Llama 3.1 to 3.3: bare JSON objects between semicolons, at times after `<|python_tag|>`.

{"name": "add", "parameters": {"a": 1}}; {"name": "add", "parameters": {"a": 2}}
"""

from collections.abc import Sequence

from ebbtide.chat.scanner import Scanner, Waiting
from ebbtide.chat.tool_parsers.base import Call, CallWriter, Term, ToolParser

_TAG = "<|python_tag|>"


class Llama3(ToolParser):
    opening = ""
    triggers = (_TAG, '{"name"', '{"type"')
    markers = (_TAG,)
    arguments_key = "parameters"

    def is_taught_by(self, template: str) -> bool:
        return "<|start_header_id|>" in template and "ipython" in template

    def read(self, scanner: Scanner, calls: CallWriter) -> Waiting[None]:
        if (yield from scanner.accept(_TAG)):
            yield from scanner.skip_space()
            yield from self.read_objects(scanner, calls)
        else:
            yield from self.read_object(scanner, calls, is_bare=True)
        yield from scanner.skip_space()
        yield from scanner.accept(";")

    def write(self, calls: Sequence[Call]) -> str:
        return "; ".join(map(self.write_object, calls))

    def calls_rule(self, term: Term, allows_many: bool) -> str:
        return 'call ("; " call)*' if allows_many else "call"
