"""Muse Glimmer: a message goes to the model itself, to the user or to a tool. Calls are XML.

 to=self<|message|>Hm.<|eom|><|start|>assistant to=add<|message|><atem:function_calls>
<atem:invoke name="add">
<atem:parameter name="a">1</atem:parameter>
</atem:invoke>
</atem:function_calls>
"""

import re
from collections.abc import Sequence

from ebbtide.chat.channels.base import ASSISTANT, MESSAGE, RECIPIENT, START, ChannelFormat
from ebbtide.chat.readers.tagged import Tags, copy_arguments, written_arguments
from ebbtide.chat.scanner import Scanner, Waiting
from ebbtide.chat.tool_parsers.arguments import ArgumentSyntax
from ebbtide.chat.tool_parsers.base import Call, CallWriter, Term

_END = "<|eom|>"
_OPEN, _CLOSE = "<atem:function_calls>", "</atem:function_calls>"
_INVOKE = '<atem:invoke name="'
_TAGS = Tags('<atem:parameter name="', '">', "", "</atem:parameter>", "</atem:invoke>")
_AFTER_ARGUMENTS = f"{_TAGS.end}\n{_CLOSE}"
_NAME = re.compile(r'[^"<\n]*')


class MuseGlimmer(ChannelFormat):
    triggers = (_OPEN, _INVOKE)
    markers = (START, MESSAGE, _END, _OPEN, _CLOSE, _INVOKE, *_TAGS)
    turn_ends = ("<|eot|>",)
    message_ends = (_END,)
    thought_header = f" to=self{MESSAGE}"
    answer_header = f" to=user{MESSAGE}"
    around_preamble = (answer_header, _END + ASSISTANT)
    not_in_answers = (START, _END, *turn_ends)
    effort_variable = "reasoning_strength"
    efforts = ("low", "medium", "high", "xhigh")
    syntax: ArgumentSyntax = _TAGS.syntax("\n")

    def is_taught_by(self, template: str) -> bool:
        return "<atem:invoke" in template and MESSAGE in template

    def can_name(self, name: str) -> bool:
        return self.syntax.can_write(name) and not self.is_thought(f"to={name}")

    def is_thought(self, header: str) -> bool:
        recipient = RECIPIENT.search(header)
        return recipient is not None and recipient[1] == "self"

    def read(self, scanner: Scanner, calls: CallWriter) -> Waiting[None]:
        yield from scanner.accept(_OPEN)
        yield from scanner.skip_space()
        while True:
            yield from scanner.expect(_INVOKE)
            name = yield from scanner.run(_NAME)
            yield from scanner.expect(_TAGS.after_key)
            # The prompt lists a tool `add` as the namespace `add.*`, so models write `add.add`.
            namespace, _, rest = name.partition(".")
            if name not in calls.names and namespace == rest:
                name = rest
            calls.start(name)
            yield from copy_arguments(scanner, calls.write, _TAGS, calls.types_of(name))
            calls.close()
            yield from scanner.skip_space()
            if not (yield from scanner.is_at(_INVOKE)):
                yield from scanner.accept_closing(_CLOSE)
                return

    def write(self, calls: Sequence[Call]) -> str:
        return (_END + ASSISTANT).join(
            _before_arguments(name) + written_arguments(arguments, self.syntax) + _AFTER_ARGUMENTS
            for name, arguments in calls
        )

    def calls_rule(self, term: Term, allows_many: bool) -> str:
        return f"call ({term(_END + ASSISTANT)} call)*" if allows_many else "call"

    def call_rule(self, term: Term, name: str, arguments: str) -> str:
        return f"{term(_before_arguments(name))} {arguments} {term(_AFTER_ARGUMENTS)}"

    def call_starts(self, name: str) -> tuple[str, ...]:
        return (f'{_INVOKE}{name}">',)


def _before_arguments(name: str) -> str:
    return f' to={name}{MESSAGE}{_OPEN}\n{_INVOKE}{name}">\n'
