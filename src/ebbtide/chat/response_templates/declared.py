"""What a checkpoint's `response_template` can do, found by trial: replies are written and read."""

import functools
import logging

from ebbtide.chat.events import joined
from ebbtide.chat.reply_parser import ReplyForm, ReplyParser
from ebbtide.chat.response_templates.format import DeclaredFormat
from ebbtide.chat.response_templates.layout import Regions
from ebbtide.chat.response_templates.template import read_response_template
from ebbtide.chat.tool_parsers.arguments import ANY_VALUE, ParameterTypes, ValueType
from ebbtide.chat.tool_parsers.base import Call, ToolParser

logger = logging.getLogger(__name__)

_CALL = Call("probe", '{"count": 2, "text": "so"}')
_KINDS = {"count": ValueType(frozenset(["integer"])), "text": ValueType(frozenset(["string"]))}
_TYPES = {_CALL.name: ParameterTypes(_KINDS, ANY_VALUE)}


class Declared:
    """Raises ValueError."""

    def __init__(self, given: object) -> None:
        self.template = template = read_response_template(given)
        calls, content = template.field("calls"), template.field("content")
        assert content is not None
        self._has_plain_content = content.open is None
        self.format = None if calls is None else DeclaredFormat(calls, content)
        if self.format is not None:
            self.format.can_write = bool(self.format.opening) and self._reads_calls_of(self.format)
        self.says_no_more_than = functools.lru_cache(16)(self._says_no_more_than)

    @property
    def thinking_markers(self) -> tuple[str, str] | None:
        thinking = Regions(self.template).thinking
        return (thinking.start, thinking.end) if thinking and thinking.start else None

    def _says_no_more_than(
        self, tool_parser: ToolParser | None, markers: tuple[str, str] | None
    ) -> bool:
        """Whether it describes just these formats of ours, which also mend a model's slips."""
        if self.format is not None and not (tool_parser and self._reads_calls_of(tool_parser)):
            return False
        if self.template.field("reasoning") is not None:
            text = "" if markers is None else "\nHm.\n".join(markers)
            if self._read(f"{text}Hi")[:2] != ("Hm.", "Hi"):
                return False
        return self._has_plain_content

    def _reads_calls_of(self, tool_parser: ToolParser) -> bool:
        thinking = Regions.after("", self.template).thinking
        lead = thinking.end if thinking and thinking.is_open else ""
        return self._read(lead + tool_parser.write([_CALL])) == ("", "", [_CALL])

    def _read(self, text: str) -> tuple[str, str, list[Call]]:
        form = ReplyForm(None, self.format, frozenset(_TYPES), True, _TYPES, Regions(self.template))
        reasoning, content, calls = joined(ReplyParser(form).read(text, True, ends_turn=True))
        return reasoning, content, [Call(call.name, call.arguments) for call in calls]


def declared_by(name: str, given: object) -> Declared | None:
    """None, with a notice, if the model's template cannot be used."""
    try:
        declared = Declared(given)
    except ValueError as error:
        logger.warning(
            "The response_template of %s is passed over, since %s. Replies are read as its chat "
            "template suggests, or as --tool-call-parser and --reasoning-parser say.",
            name,
            error,
        )
        return None
    if others := [field.name for field in declared.template.fields if field.role == "other"]:
        logger.warning("A reply has no place for %.200r of %s's response_template.", others, name)
    return declared
