"""What models write, and the constraints that users put on it."""

import contextlib
import itertools
import json

import msgspec

from ebbtide.chat.events import joined
from ebbtide.chat.reply_parser import ReplyForm, ReplyParser
from ebbtide.chat.tool_parsers.registry import choose_format
from ebbtide.sampling_params import Thinking
from ebbtide.structured.lark import to_lark
from ebbtide.structured.schema.rewrite import JsonStyle
from ebbtide.types.errors import InvalidRequestError
from fuzz.target import Target, as_seeds

_CALL = '{"name": "add", "arguments": {"a": [1.5, "\\"é", null]}}'
_REPLIES = (
    f"<think>Hm.</think> So <tool_call>\n{_CALL}\n</tool_call><tool_call>[{_CALL}]",
    f'{_CALL}; <|python_tag|>{{"name": "add", "parameters": "{{}}"}}',
    f'[TOOL_CALLS][{_CALL}] [TOOL_CALLS]add[CALL_ID]a1b2c3d4e[ARGS]{{"a": 2}}',
)
_PLACE = {"type": "object", "properties": {"x": {"const": 1}}, "required": ["x"]}
_SCHEMAS = (
    {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "$defs": {"place": _PLACE},
        "properties": {
            "at": {"$ref": "#/$defs/place"},
            "days": {"type": "array", "items": {"format": "date"}, "uniqueItems": False},
            "size": {"type": ["integer", "null"], "minimum": 0, "exclusiveMaximum": 9.5},
        },
        "unevaluatedProperties": False,
    },
    {"oneOf": [_PLACE, _PLACE | {"properties": {"x": {"enum": [2, "a"]}}}]},
    {"oneOf": [{"type": "number", "maximum": 1}, {"anyOf": [{"type": "integer", "minimum": 2}]}]},
    {"allOf": [_PLACE, {"$ref": "#/allOf/0"}], "x-guidance": {"lenient": True}, "pattern": "(?=a)"},
)
_TAGS = {"triggers": ["<f"], "structures": [{"begin": "<f>", "schema": _PLACE, "end": "</f>"}]}
_GRAMMARS = (
    'root ::= item ("," item){0,3} # a list\nitem ::= [a-z]+ | "(" root ")"',
    f'start: "a" /[0-9]+/ rest // more\nrest: %json {json.dumps(_PLACE)}',
    r"\d{2,3}-(a|\w)/",
    json.dumps(_TAGS),
)


@contextlib.contextmanager
def model_reply(folder):
    """In each format, a reply must read the same whole and in pieces, and be fit to send."""
    formats = [choose_format(name, "") for name in ("hermes", "llama3_json", "mistral")]
    thinkings = [Thinking("<think>", "</think>", is_open) for is_open in (False, True)]
    forms = [ReplyForm(*pair, frozenset(["add"])) for pair in itertools.product(thinkings, formats)]

    def parse(data):
        text = data.decode(errors="replace")  # as the detokeniser does
        size = max(1 + len(text) % 3, len(text) // 200)
        pieces = [text[start : start + size] for start in range(0, len(text), size)]
        for form in forms:
            assert _read(form, pieces) == _read(form, [text])

    sources = ["chat/tool_parsers/*.py", "chat/reasoning.py"]
    yield Target(parse, [reply.encode() for reply in _REPLIES], sources)


def _read(form, pieces):
    reader = ReplyParser(form)
    events = [event for piece in pieces for event in reader.read(piece, is_last=False)]
    reasoning, content, calls = joined(events + reader.read("", True))
    calls = [(call.name, json.loads(call.arguments)) for call in calls]
    return msgspec.json.encode([reasoning, content, calls])


@contextlib.contextmanager
def json_schema(folder):
    def parse(data):
        _rewrite("json", data, JsonStyle(disable_additional_properties=len(data) % 2 == 0))

    yield Target(parse, as_seeds(*_SCHEMAS), ["structured/**/*.py"])


@contextlib.contextmanager
def grammar(folder):
    """Each input is tried as a grammar, a regex and a structural tag."""

    def parse(data):
        for kind in ("regex", "structural_tag"):
            with contextlib.suppress(InvalidRequestError):
                _rewrite(kind, data, JsonStyle())
        _rewrite("grammar", data, JsonStyle())

    yield Target(parse, [text.encode() for text in _GRAMMARS], ["structured/lark.py"])


def _rewrite(kind, data, style):
    """The trial process turns these two errors into refusals, and cuts their messages."""
    try:
        to_lark(kind, data.decode(errors="replace"), style)
    except (ValueError, RecursionError) as problem:
        raise InvalidRequestError(f"cannot be used: {problem!s:.300}") from None
