"""What models write, and the constraints that users put on it."""

import contextlib
import itertools
import json
from unittest import mock

import msgspec

from ebbtide.chat.channels.base import Channels
from ebbtide.chat.events import ToolCallArguments, joined
from ebbtide.chat.messages import plain_data
from ebbtide.chat.reasoning import layout_of, thinking_markers
from ebbtide.chat.reply_parser import ReplyForm, ReplyParser
from ebbtide.chat.response_templates.declared import Declared
from ebbtide.chat.response_templates.layout import Regions
from ebbtide.chat.tool_parsers.base import Call
from ebbtide.chat.tool_parsers.offer import Tool, ToolOffer
from ebbtide.chat.tool_parsers.registry import choose_format
from ebbtide.sampling_params import Thinking
from ebbtide.structured.lark import to_lark
from ebbtide.structured.schema.rewrite import JsonStyle
from ebbtide.structured.schema.value_types import parameter_types
from ebbtide.structured.tool_calls import tool_grammar
from ebbtide.types.errors import InvalidRequestError
from fuzz.target import Target, as_object, as_seeds

_CALL = '{"name": "add", "arguments": {"a": [1.5, "\\"é", null]}}'
_REPLIES = (
    f"<think>Hm.</think> So <tool_call>\n{_CALL}\n</tool_call><tool_call>[{_CALL}]",
    f'{_CALL}; <|python_tag|>{{"name": "add", "parameters": "{{}}"}}',
    f'[TOOL_CALLS][{_CALL}] [TOOL_CALLS]add[CALL_ID]a1b2c3d4e[ARGS]{{"a": 2}}',
    "<think>Hm.\n<tool_call>\n<function=add>\n<parameter=a>\n[1.5, 'é', None]\n</parameter>\n"
    "<parameter=b>\n<i></parameter>\n</parameter>\n<parameter=c>\nnull\n</function>\n</tool_call>",
    '<function=add><parameter=c>{"a": 07}</parameter><parameter=b>\n<tool_call>\n<function=f>'
    "</function></parameter></function>",
    r"<|tool_call_start|>[add(a=(1, {2: r'\d'}), b=5, c='\x41\ud83d\ude00'),]<|tool_call_end|>",
    '[add(a="[True]", b="""so\n"""), add()]',
    '<|channel>thought\nHm.<channel|><|tool_call>call:add{a:[{"k":so}],x:y:<|"|>é<|"|>}<tool_call|>',
    "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>So<|end|>",
    " to=self<|message|>Hm.<|eom|><|start|>assistant to=user<|message|>So<|eot|>",
)
_WRITTEN = [Call("add", '{"a": [1.5, "é"], "b": "so", "c": null}')] * 2
_MORE_FORMATS = ("gemma4", "glm45", "deepseek_v3", "deepseek_v31", "granite")
_CHANNELS = ("openai", "muse_glimmer")
_CALL_OF = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
_TAG = {"tag_pattern": r"<(?P<key>\w+)>\s*(?P<value>.*?)</>", "value_parser": {"name": "text"}}
_REGIONS = (
    ("json", {"string_delims": [["«", "»"]]}, "{a:[1],b:«so»}"),
    ("xml-inline", _TAG, "<a>[1]</><b>so</>"),
    ("kv-lines", {"value_parser": {"name": "json", "args": {"allow_non_json": True}}}, "a: [1]"),
)
_PARAMETERS = {"a": {"type": "array"}, "b": {"type": "string"}, "c": {"type": ["string", "null"]}}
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
    names = ("hermes", "llama3_json", "mistral", "qwen3_xml", "lfm2", "pythonic")
    formats = [choose_format(name, "") for name in names]
    types = {"add": parameter_types({"properties": _PARAMETERS})}
    thinkings = [Thinking("<think>", "</think>", is_open) for is_open in (False, True)]
    forms = [
        ReplyForm(*pair, frozenset(types), True, types)
        for pair in itertools.product(thinkings, formats)
    ]
    gemma = thinking_markers("gemma4", "")
    for name in (*_MORE_FORMATS, *_CHANNELS):
        tool_parser = choose_format(name, "")
        layout = Channels(tool_parser) if name in _CHANNELS else layout_of(gemma, "")
        forms.append(
            ReplyForm(Thinking(*gemma), tool_parser, frozenset(types), True, types, layout)
        )

    def parse(data):
        text = data.decode(errors="replace")  # as the detokeniser does
        for form in forms:
            tool_parser = form.tool_parser
            is_bare = not tool_parser.opening and tool_parser.bare_start
            if is_bare or any(marker in text for marker in tool_parser.markers):
                _compare(form, text)

    written = [choose_format(name, "").write(_WRITTEN) for name in (*_MORE_FORMATS, *_CHANNELS)]
    sources = [f"chat/{folder}/*.py" for folder in ("tool_parsers", "readers", "channels")]
    seeds = [reply.encode() for reply in (*_REPLIES, *written)]
    yield Target(parse, seeds, [*sources, "chat/reasoning.py"])


@contextlib.contextmanager
def response_template(folder):
    """An input has a template, and a text that is tried as a prompt and as a reply."""
    types = {"add": parameter_types({"properties": _PARAMETERS})}

    def parse(data):
        given = as_object(data)
        try:
            declared = Declared(given.get("template"))
        except ValueError as problem:
            raise InvalidRequestError(f"passed over: {problem!r}") from None
        text = str(given.get("text")).encode(errors="replace").decode()
        for prompt in ("", text):
            layout = Regions.after(prompt, declared.template)
            _compare(
                ReplyForm(layout.thinking, declared.format, {"add"}, True, types, layout), text
            )

    def seed(content, arguments, body):
        calls = {"open_pattern": r"\s*<run (?P<name>\w+)>", "close": "</run>", "content": content}
        calls |= {"content_args": arguments, "transform": _CALL_OF}
        fields = {"thinking": {"open": ["<t>", "<t> "], "close_pattern": "</t>|$"}}
        template = {"start_anchor": "A:", "fields": fields | {"tool_calls": calls}}
        return {"template": template, "text": f"A:<t>Hm.</t>So <run add>{body}</run>"}

    seeds = as_seeds(*itertools.starmap(seed, _REGIONS))
    yield Target(parse, seeds, ["chat/response_templates/*.py"])


def _compare(form, text):
    size = max(1 + len(text) % 3, len(text) // 200)
    pieces = [text[start : start + size] for start in range(0, len(text), size)]
    assert _read(form, pieces) == _read(form, [text])


def _read(form, pieces):
    """With what a stream sends of the calls that are not whole."""
    reader = ReplyParser(form)
    events = [event for piece in pieces for event in reader.read(piece, is_last=False)]
    events += reader.read("", True)
    reasoning, content, calls = joined(events)
    calls = [(call.name, json.loads(call.arguments)) for call in calls]
    sent = "".join(event.text for event in events if isinstance(event, ToolCallArguments))
    return msgspec.json.encode([reasoning, content, calls, sent])


@contextlib.contextmanager
def json_schema(folder):
    """Each input is tried as a tool's parameters, in a format that is not JSON, and by itself."""

    def parse(data):
        with contextlib.suppress(InvalidRequestError):
            _rewrite_as_tool(
                data, choose_format(("qwen3_xml", "lfm2", "gemma4")[len(data) % 3], "")
            )
        _rewrite("json", data, JsonStyle(disable_additional_properties=len(data) % 2 == 0))

    # llguidance may overflow its stack, which costs a server only the fork of that one trial.
    # It is no Mock, which would keep every call.
    with mock.patch("ebbtide.structured.argument_rules._problem_of", lambda _: ""):  # noqa: PT008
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


def _rewrite_as_tool(data, tool_parser):
    try:
        parameters = plain_data("tools", json.loads(data))
    except (ValueError, RecursionError):
        return
    if isinstance(parameters, dict):
        offer = ToolOffer("required", (Tool("f", parameters, is_strict=len(data) % 4 < 2),))
        _rewrite("grammar", tool_grammar(tool_parser, offer, {}, None, False).encode(), JsonStyle())


def _rewrite(kind, data, style):
    """The trial process turns these two errors into refusals, and cuts their messages."""
    try:
        to_lark(kind, data.decode(errors="replace"), style)
    except (ValueError, RecursionError) as problem:
        raise InvalidRequestError(f"cannot be used: {problem!s:.300}") from None
