"""gpt-oss's Harmony: thoughts are in the channel `analysis`, and a call is a message to its tool.

<|channel|>analysis<|message|>Hm.<|end|>
<|start|>assistant<|channel|>commentary to=functions.add <|constrain|>json<|message|>{"a": 1}

The recipient may also stand before the channel. A call ends with `<|call|>`, and so does the turn.
"""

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
from ebbtide.chat.messages import Message
from ebbtide.chat.tool_parsers.base import Call, Term

_END, _CALL = "<|end|>", "<|call|>"
_COMMENTARY = f"{CHANNEL}commentary"
_NAMESPACE = "functions."
_ROLES = ("assistant", "user", "all")  # recipients that are no tools


class Harmony(ChannelFormat):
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
        """So is the use of a tool that the model was trained with, such as `python`."""
        is_own_tool = any(not each.startswith(_NAMESPACE) for each in _tools_in(header))
        return is_own_tool or _channel_of(header).startswith("analysis")

    def called_in(self, header: str, names: Collection[str]) -> str | None:
        tools = [each.removeprefix(_NAMESPACE) for each in _tools_in(header)]
        # The model may leave out the space before the type of the body.
        spellings = (name for each in tools for name in (each, each.removesuffix("json")))
        return next((name for name in spellings if name in names), tools[0] if tools else None)

    def repair(self, conversation: list[Message]) -> list[Message]:
        """The template takes thinking or text before a call, and writes either as `analysis`.

        So in the turn that is under way, the text joins the thinking as a message of its own. As an
        answer, it would make the template drop all the thinking before it. In earlier turns, where
        the template drops both, it does become an answer.
        """
        repaired = []
        is_answered = False
        for given in reversed(conversation):
            message, text, thinking = dict(given), given["content"], given.get("thinking")
            if "tool_calls" not in message:
                is_answered |= message["role"] == "assistant"
            elif not text.strip():
                message["content"] = ""
            elif not is_answered:
                start = f"{thinking}{_END}{ASSISTANT}{_COMMENTARY}{MESSAGE}" if thinking else ""
                message |= {"content": "", "thinking": start + text}
            else:
                repaired.append(message | {"content": ""})
                message = {"role": "assistant", "content": text}
            repaired.append(message)
        return repaired[::-1]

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


def _channel_of(header: str) -> str:
    """With what follows it. Of several, the last counts: the model has corrected itself."""
    _, marker, rest = header.rpartition(CHANNEL)
    return rest.lstrip() if marker else ""


def _tools_in(header: str) -> list[str]:
    is_answer = _channel_of(header).startswith("final")
    recipients = (each for each in RECIPIENT.findall(header) if each not in _ROLES)
    return [each for each in recipients if each.startswith(_NAMESPACE) or not is_answer]
