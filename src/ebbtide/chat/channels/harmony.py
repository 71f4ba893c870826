"""gpt-oss's Harmony: thoughts are in the channel `analysis`, and a call is a message to its tool.

<|channel|>analysis<|message|>Hm.<|end|>
<|start|>assistant<|channel|>commentary to=functions.add <|constrain|>json<|message|>{"a": 1}

The recipient may also stand before the channel. A call ends with `<|call|>`, and so does the turn.
"""

import re
from collections.abc import Collection, Sequence

from ebbtide.chat.channels.base import (
    ASSISTANT,
    CHANNEL,
    CONSTRAIN,
    MESSAGE,
    RECIPIENT,
    START,
    ChannelFormat,
)
from ebbtide.chat.tool_parsers.base import Call, Term

_END, _CALL = "<|end|>", "<|call|>"
_COMMENTARY = f"{CHANNEL}commentary"
_NAMESPACE = "functions."
_ANALYSIS = re.compile(rf"{re.escape(CHANNEL)}\s*analysis")


class Harmony(ChannelFormat):
    opening = ""
    bare_start = ""
    triggers = ()
    markers = (START, CHANNEL, CONSTRAIN, MESSAGE, _END)
    turn_ends = ("<|return|>", _CALL)
    message_ends = (_END,)
    thought_header = f"{CHANNEL}analysis{MESSAGE}"
    answer_header = f"{CHANNEL}final{MESSAGE}"
    around_preamble = (_COMMENTARY + MESSAGE, _END + ASSISTANT)
    not_in_answers = (START, _END, *turn_ends)
    effort_variable = "reasoning_effort"
    efforts = ("low", "medium", "high")

    def is_taught_by(self, template: str) -> bool:
        return all(marker in template for marker in (START, CHANNEL, MESSAGE, _END))

    def can_name(self, name: str) -> bool:
        return bool(RECIPIENT.fullmatch(f"to={name}"))

    def written_name(self, name: str) -> str:
        return _NAMESPACE + name

    def is_thought(self, header: str) -> bool:
        return _ANALYSIS.search(header) is not None

    def called_in(self, header: str, names: Collection[str]) -> str | None:
        """Other recipients are tools that the model was trained with, such as `python`."""
        found = RECIPIENT.search(header)
        if found is None or not (found[1].startswith(_NAMESPACE) or found[1] in names):
            return None
        return found[1].removeprefix(_NAMESPACE)

    def write(self, calls: Sequence[Call]) -> str:
        return (_CALL + ASSISTANT).join(
            f"{_COMMENTARY} to={_NAMESPACE}{call.name} {CONSTRAIN}json{MESSAGE}{call.arguments}"
            for call in calls
        )

    def calls_rule(self, term: Term, allows_many: bool) -> str:
        return "call"

    def call_rule(self, term: Term, name: str, arguments: str) -> str:
        recipient = f" to={_NAMESPACE}{name}"
        # Each header is whole, so that the lexer never has to step back within one.
        headers = [
            term(f"{start}{kind}{MESSAGE}")
            for start in (_COMMENTARY + recipient, recipient + _COMMENTARY)
            for kind in ("", " json", f" {CONSTRAIN}json", f"{CONSTRAIN}json")
        ]
        return f"({' | '.join(headers)}) {arguments}"
