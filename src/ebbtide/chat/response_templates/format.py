"""Writes calls in the format that a `response_template` reads, for prompts and for grammars.

The markers are the shortest texts that fit its patterns.
"""

import json
from collections.abc import Sequence

from ebbtide.chat.readers.tagged import written_arguments
from ebbtide.chat.response_templates.calls import Shape
from ebbtide.chat.response_templates.patterns import HOLE, MatchingTime
from ebbtide.chat.response_templates.template import Field
from ebbtide.chat.tool_parsers.base import Call, Term, ToolParser
from ebbtide.chat.tool_parsers.pythonic import Pythonic


class DeclaredFormat(ToolParser):
    """It may come out wrong, so it is of use only if what it writes is read back."""

    triggers = ()
    markers = ()
    bare_start = ""

    def __init__(self, field: Field, content: Field) -> None:
        assert field.open is not None
        self._open = field.open
        self._shape = shape = Shape.of(field)
        self._is_python = field.content.kind == "python-call-list"
        self._is_list = self._is_python or field.transforms_each
        marker = field.open.example(**{shape.name_group or "": HOLE})
        self.opening, _, self._after_name = marker.partition(HOLE)
        self._closing = "" if field.close is None else field.close.example()
        self.not_in_answers = (self.opening,)
        self.syntax = Pythonic.syntax if self._is_python else field.content.syntax
        if content.open is not None:
            self.answer_header = content.open.example()
            end = "" if content.close is None else content.close.example()
            self.around_preamble = (self.answer_header, end)
            self.not_in_answers += (end,) if end else ()

    def is_taught_by(self, template: str) -> bool:
        return False

    def can_name(self, name: str) -> bool:
        if self._shape.name_group is None:
            return super().can_name(name)
        marker = self.opening + name + self._after_name
        try:
            found = MatchingTime().run(self._open.compiled.match, marker)
        except TimeoutError:
            return False
        return found is not None and found[self._shape.name_group] == name

    def write(self, calls: Sequence[Call]) -> str:
        if self._is_python:
            return self.opening + Pythonic().write(calls) + self._closing
        written = []
        for name, arguments in calls:
            text = arguments if self.syntax is None else written_arguments(arguments, self.syntax)
            written.append(text.join(self._around_arguments(name)))
        regions = [f"[{', '.join(written)}]"] if self._is_list else written
        return "".join(self.opening + region + self._closing for region in regions)

    def calls_rule(self, term: Term, allows_many: bool) -> str:
        if self._is_list:
            more = '(", " call)*' if allows_many else ""
            return f'"[" call {more} "]" {term(self._closing)}'
        one = f"call {term(self._closing)}"
        return f"{one} ({term(self.opening)} {one})*" if allows_many and self._closing else one

    def call_rule(self, term: Term, name: str, arguments: str) -> str:
        before, after = self._around_arguments(name)
        return f"{term(before)} {arguments} {term(after)}"

    def call_starts(self, name: str) -> tuple[str, ...]:
        if self._is_python:
            return Pythonic().call_starts(name)
        return (self.opening + name + self._after_name,)

    def _around_arguments(self, name: str) -> tuple[str, str]:
        if self._is_python:
            return f"{name}(", ")"
        if self._shape.keys is None:
            return name + self._after_name, ""
        name_key, key = (json.dumps(each, ensure_ascii=False) for each in self._shape.keys)
        return f"{{{name_key}: {json.dumps(name, ensure_ascii=False)}, {key}: ", "}"
