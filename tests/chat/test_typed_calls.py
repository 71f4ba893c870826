"""Qwen's XML and Pythonic calls get their values' types from the schema, however they arrive."""

import ast
import itertools
import json
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ebbtide.chat.events import Reasoning, ToolCallArguments
from ebbtide.chat.reply_parser import ReplyForm, ReplyParser
from ebbtide.chat.tool_parsers.base import Call
from ebbtide.chat.tool_parsers.pythonic import Lfm2, Pythonic
from ebbtide.chat.tool_parsers.qwen_xml import QwenXml
from ebbtide.structured.schema.value_types import parameter_types
from tests.chat import test_reply_parser as replies
from tests.chat.test_reply_parser import ADD, ADDED, CLOSED, NAMES, NOW, OPEN, cut

XML, PYTHON_XML, BARE, LFM = QwenXml(), QwenXml(has_python_words=True), Pythonic(), Lfm2()
FORMATS = [XML, BARE, LFM]
STRING, INTEGER, ARRAY = {"type": "string"}, {"type": "integer"}, {"type": "array"}
OPTIONAL_STRING = {"anyOf": [STRING, {"type": "null"}]}
PROPERTIES = {"a": INTEGER, "s": STRING, "o": OPTIONAL_STRING, "l": ARRAY, "x": {}}
TYPES = {"add": parameter_types({"properties": PROPERTIES})}
START, END = "<|tool_call_start|>", "<|tool_call_end|>"
FUNCTION = "<function=add>\n<parameter=a>\n1\n</parameter>\n</function>"
CALL = f"<tool_call>\n{FUNCTION}\n</tool_call>"


def read(text, tool_parser, thinking=None, types=TYPES):
    return replies.read_both_ways(text, tool_parser, thinking, True, types)


def value_of(text, tool_parser, schema):
    """As JSON, in which 1 is not true."""
    written = f"{START}[add(v={text})]{END}"
    if isinstance(tool_parser, QwenXml):
        written = CALL.replace("=a>\n1", f"=v>\n{text}")
    definitions = {"text": STRING, "loop": {"anyOf": [INTEGER, {"$ref": "#/$defs/loop"}]}}
    types = parameter_types({"properties": {"v": schema}, "$defs": definitions})
    _, content, [(_, arguments)] = read(written, tool_parser, None, {"add": types})
    assert (content, list(arguments)) == ("", ["v"])
    return json.dumps(arguments["v"])


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        (INTEGER, " 07 ", 7),
        (INTEGER, "seven \n", "seven \n"),
        (INTEGER, "7 days", "7 days"),
        (INTEGER, "__import__('os').getpid()", "__import__('os').getpid()"),
        ({"type": "float"}, "-1e3", -1000.0),
        ({"type": "number"}, "nan", "nan"),
        ({"type": "boolean"}, "True", True),
        ({"type": ["integer", "null"]}, "None", None),
        (ARRAY, '[\n  "</parameter></function>",\n  null\n]', ["</parameter></function>", None]),
        ({"type": "object"}, "{'a': (True, None,), 2: 'it\\'s'}", {"a": [True, None], "2": "it's"}),
        ({"$ref": "#/$defs/text"}, "5", "5"),
        ({"allOf": [{"$ref": "#/$defs/text"}], "title": "V"}, "true", "true"),
        ({"$ref": "#/$defs/loop"}, "5", 5),
        (OPTIONAL_STRING, "null", None),
        (OPTIONAL_STRING, "None", "None"),
        (OPTIONAL_STRING, "null\n", "null\n"),
        (OPTIONAL_STRING, "5", "5"),
        (STRING | {"nullable": True}, "null", None),
        ({"type": ["string", "integer"]}, "5", 5),
        ({"type": ["string", "integer"]}, "007", "007"),
        ({"type": ["string", "integer"]}, "1.5", "1.5"),
        ({"type": ["string", "integer"]}, "5<parameter=v>", "5<parameter=v>"),
        ({"oneOf": [STRING, ARRAY]}, '["a"]', ["a"]),
        ({"oneOf": [STRING, ARRAY]}, '["a"] or', '["a"] or'),
        ({"oneOf": [STRING, ARRAY]}, '["a', '["a'),
        ({"oneOf": [STRING, ARRAY]}, "{}", "{}"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"const": False}, "false", False),
        ({}, '{"a": 1.5}', {"a": 1.5}),
        ({}, '"a"', '"a"'),
    ],
)
def test_a_bare_value_is_typed_by_its_schema(schema, text, expected):
    assert value_of(text, XML, schema) == json.dumps(expected)


def test_pythons_words_are_values_where_the_template_teaches_them():
    assert value_of("None", PYTHON_XML, OPTIONAL_STRING) == "null"
    assert value_of("True", PYTHON_XML, {}) == "true"
    assert value_of("None", PYTHON_XML, STRING) == '"None"'
    assert value_of("None", PYTHON_XML, {"enum": ["None", None]}) == '"None"'


def test_parameters_are_found_behind_references_and_alternatives():
    schema = {"$ref": "#/$defs/all", "anyOf": [{"properties": {"s": STRING}}, {"required": ["a"]}]}
    schema["$defs"] = {"all": {"properties": {"a": INTEGER}, "additionalProperties": STRING}}
    text = XML.write([Call("add", '{"a": 1, "s": 2, "other": 3}')])
    _, _, calls = read(text, XML, None, {"add": parameter_types(schema)})
    assert calls == [("add", {"a": 1, "s": "2", "other": "3"})]


@pytest.mark.parametrize(
    "text",
    [
        *("", "\n", "\n\n  a \r\n\n", "007", "null", '"a"', '{"a": [1]}', "a\\n\0😀"),
        "<b>&amp;</b> </think> <tool_call> </tool_call> <parameter=a>",
        *("a</parameter>", "<parameters>\n</parameters>", "a\n</parameter\nb</parameter"),
        "<parameter=other>\n1\n</parameter>\nand so on\n</function>\n",
        "<function>\n<parameter>\n<name>a</name>\n</parameter>\n</function>\n</tools>",
        f"Write this:\n\n{CALL}\n{CALL}\n",
    ],
)
def test_a_string_keeps_its_text_exactly(text):
    assert value_of(text, XML, STRING) == json.dumps(text)
    assert value_of(repr(text), LFM, STRING) == json.dumps(text)


def test_a_whole_file_is_one_string():
    with open(replies.__file__, encoding="utf-8") as file:
        text = file.read()
    call = Call("add", json.dumps({"s": text, "a": 1}, ensure_ascii=False))
    for tool_parser in FORMATS:
        chunks = cut(tool_parser.write([call]), range(0, len(text), 37))
        _, _, calls = replies.read(chunks, tool_parser, None, True, TYPES)
        assert calls == [("add", {"s": text, "a": 1})]


@pytest.mark.filterwarnings("ignore:invalid escape")
@pytest.mark.parametrize(
    "text",
    [
        *("-1_000", "+.5", "5.", "None", "[ ]", "(1, 'a',)", "{'a': {\"b\": [False]}}"),
        *(r"'\x41\101\0\u00e9\U0001F600\a\v\'\"\\ \d \/'", "'a\\\nb'", r"r'\n\''", "''"),
        *('"""a "b" ""\n c"""', "'''it's'''", "'a, b) ]'", f"'{END}'"),
    ],
)
def test_a_literal_means_what_it_means_to_python(text):
    assert value_of(text, LFM, {}) == json.dumps(ast.literal_eval(text))


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        (STRING, "02134", "02134"),
        (STRING, "None", None),
        (STRING, "'two\nlines'", "two\nlines"),
        (STRING, r'"\ud83d\ude00\/"', "😀/"),
        (STRING, r"'C:\Users'", r"C:\Users"),
        (INTEGER, "'5'", 5),
        (INTEGER, "'five'", "five"),
        (ARRAY, "'[true, 1]'", [True, 1]),
        (ARRAY, "'[1] or'", "[1] or"),
        ({"type": ["string", "integer"]}, "'5'", "5"),
        ({"type": ["string", "integer"]}, "5", 5),
    ],
)
def test_a_pythonic_value_is_typed_by_its_schema(schema, text, expected):
    assert value_of(text, LFM, schema) == json.dumps(expected)


@pytest.mark.parametrize(
    ("tool_parser", "text", "content", "calls"),
    [
        (XML, f"Wait.\n\n{CALL}\n\n{CALL}\n", "Wait.", [ADDED] * 2),
        (XML, f"{FUNCTION}\n</tool_call>\n{FUNCTION}\nDone.", "Done.", [ADDED] * 2),
        (XML, f"<tool_call>{FUNCTION}<function=now></function></tool_c", "", [ADDED, NOW]),
        (XML, "<tool_call><function=add><parameter=a>1</parameter></tool_call>", "", [ADDED]),
        (XML, f"<tool_call>\n{ADD}\n</tool_call>", "", [ADDED]),
        (XML, CALL.replace("add", "other"), "", [("other", {"a": 1})]),
        (
            XML,
            XML.write([Call("add", '{"s": "b", "l": [], "a": 1, "o": "c"}')]).replace(
                "</parameter>\n", ""
            ),
            "",
            [("add", {"s": "b", "l": [], "a": 1, "o": "c"})],
        ),
        (LFM, f"Hm.{START}[add(a=1), now()]{END}Done.", "Hm.Done.", [ADDED, NOW]),
        (LFM, f"{START} [\n add( a = 1, ),\n]", "", [ADDED]),
        (LFM, f"{START}now(){END}{START}[{ADD}]{END}", "", [NOW, ADDED]),
        (LFM, f"{START}[a.b-c(from=1, p[n]=2)]{END}", "", [("a.b-c", {"from": 1, "p[n]": 2})]),
        (BARE, "\n[add(a=1), other()]", "", [ADDED, ("other", {})]),
        (BARE, "So<|python_start|>[now()]<|python_end|>", "So", [NOW]),
    ],
)
def test_calls_are_found(tool_parser, text, content, calls):
    assert read(text, tool_parser) == ("", content, calls)


@pytest.mark.parametrize(
    "text", ["print('hi')", "it's", "plot('r', label='')", "[f('a')]", "sed 's/a/b/' 'x'"]
)
def test_quotes_that_a_model_did_not_escape_stay_in_its_string(text):
    written = f"{START}[add(s='{text}', a=1), add(s='{text}'), add(s='{text}')]{END}"
    calls = [("add", {"s": text, "a": 1}), *[("add", {"s": text})] * 2]
    assert read(written, LFM) == ("", "", calls)


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        *(("</parameter>", f"</parameter{rest}") for rest in ("", "1>", "/>", "_function>")),
        *(("=s>", "=s"), ("=add>", "=add")),
    ],
)
def test_a_slip_in_a_tag_stays_out_of_the_values(right, wrong):
    arguments = {"a": 1, "l": [], "o": None, "s": "b"}
    text = XML.write([Call("add", json.dumps(arguments))]).replace(right, wrong)
    assert read(text, XML) == ("", "", [("add", arguments)])


@pytest.mark.parametrize(
    ("tool_parser", "text"),
    [
        (XML, FUNCTION.replace("add", "other")),
        (XML, "Write <tool_call> and <function=...\n"),
        (XML, CALL.replace("=a>\n1", "=l>\n[1, oops]")),
        (XML, CALL.replace("=a>\n1", "=l>\n[1] or [2]")),
        (XML, CALL.replace("=a>\n1", "=l>\n" + "[" * 99 + "]" * 99)),
        (XML, CALL.replace("add", "")),
        (LFM, f"{START}[add(1)]{END}"),
        (LFM, f"{START}[add(a=1 + 1)]{END}"),
        (LFM, f"{START}[add(a=__import__('os').getpid())]{END}"),
        (LFM, f"{START}[add(a=inf)]{END}"),
        (LFM, f"{START}[add(s='a' + 'b')]{END}"),
        (LFM, f"{START}[add(s='a'b)]{END}{START}[add(s='c')]{END}"),
        (LFM, rf"{START}[add(s='\ud800'), add(s='\UFFFFFFFF')]{END}"),
        (LFM, "[add(a=1)]"),
        (BARE, "[see(a=1)]"),
        (BARE, "[] or [add(a=1)]"),
        (BARE, "[add](a link)"),
    ],
)
def test_broken_calls_are_text(tool_parser, text):
    assert read(text, tool_parser) == ("", text, [])


@pytest.mark.parametrize("tool_parser", FORMATS)
def test_a_call_that_is_cut_off_anywhere_is_text_or_complete(tool_parser):
    arguments = {"s": "b", "o": None, "l": ["c"], "a": 10}
    text = tool_parser.write([Call("add", json.dumps(arguments))])
    for end in range(len(text) + 1):
        found = replies.read([text[:end]], tool_parser, None, True, TYPES)
        assert found in [("", text[:end], []), ("", "", [("add", arguments)])]


def test_a_call_ends_the_thinking_only_if_nothing_else_does():
    assert read(f"Hm.\n{CALL}\n", XML, OPEN) == ("Hm.", "", [ADDED])
    assert read(f"Hm.\n{CALL}</think>No.", XML, OPEN) == (f"Hm.\n{CALL}", "No.", [])
    assert read(f"{CALL} or", XML, OPEN) == (f"{CALL} or", "", [])
    reader = ReplyParser(ReplyForm(OPEN, XML, NAMES))
    assert reader.read("Use <tool_call> now", False) == [Reasoning("Use <tool_call> now")]


@pytest.mark.parametrize("tool_parser", FORMATS)
@pytest.mark.parametrize(("key", "value"), [("s", "a bCUT"), ("o", "a bCUT"), ("l", ["a bCUT"])])
def test_values_are_handed_out_as_they_are_written(tool_parser, key, value):
    arguments = json.dumps({"a": 1, key: value})
    reader = ReplyParser(ReplyForm(None, tool_parser, NAMES, True, TYPES))
    head, tail = tool_parser.write([Call("add", arguments)]).split("CUT")
    start, first = reader.read(head, False)
    assert (start.name, first.text) == ("add", arguments.partition("CUT")[0])
    assert reader.read("CUT", False) == [ToolCallArguments(start.id, "CUT")]
    assert reader.read(tail, True)[-1].arguments == arguments


FRAGMENTS = [
    *("</think>", "<tool_call>\n", "</tool_call>", "<function=add>\n", "</function>", "<param"),
    *(f"<parameter={key}>\n" for key in PROPERTIES),
    *("\n</parameter>\n", "</parameter>", CALL, START, END, "[add(", "s=", "a=", "l=", ")]"),
    *("\n</parameter", "null", "True", "5", "'''", "\\u00", *"[]{}'\"\\,< \né"),
]
BEGUN = ["", "<tool_call>\n<function=add>\n<parameter=x>\n", f"{START}[add(x=", "[add(s='"]
ENDED = ["", "\n</parameter>\n</function>\n</tool_call>", f")]{END}", "')]"]


@settings(max_examples=200)
@given(
    st.sampled_from(list(zip(BEGUN, ENDED, strict=True))),
    st.lists(st.sampled_from(FRAGMENTS), max_size=10).map("".join),
    st.lists(st.integers(0, 999), max_size=8),
    st.sampled_from([None, CLOSED, OPEN]),
)
def test_any_text_reads_the_same_however_it_is_cut(around, middle, places, thinking):
    text = middle.join(around)
    for tool_parser in FORMATS:
        whole = read(text, tool_parser, thinking)
        assert replies.read(cut(text, places), tool_parser, thinking, True, TYPES) == whole


ARGUMENTS = st.fixed_dictionaries(
    {},
    optional={
        "s": st.text() | st.sampled_from(replies.FRAGMENTS),
        "a": st.integers(),
        "o": st.none() | st.sampled_from(replies.FRAGMENTS),
        "l": st.lists(replies.VALUES | st.sampled_from(FRAGMENTS), max_size=3),
    },
)


@settings(max_examples=60)
@given(st.lists(ARGUMENTS, min_size=1, max_size=3), st.lists(st.integers(0, 999), max_size=8))
def test_any_calls_are_read_back_as_they_were_written(calls, places):
    for tool_parser in FORMATS:
        written = tool_parser.write([Call("add", json.dumps(each)) for each in calls])
        chunks = cut(f"<think>Hm.</think>\n{written}", places)
        found = replies.read(chunks, tool_parser, CLOSED, True, TYPES)
        assert found == ("Hm.", "", [("add", each) for each in calls])


@pytest.mark.parametrize("begun", BEGUN[1:])
@pytest.mark.parametrize("unit", [" ", "[1, ", "</parameter> ", "\n<parameter=", "\\'"])
def test_work_grows_no_faster_than_the_text(begun, unit):
    def calls_made(repeats):
        counter = itertools.count()
        sys.setprofile(lambda *_: next(counter))
        try:
            replies.read([begun, *[unit] * repeats], XML if "<f" in begun else BARE, types=TYPES)
        finally:
            sys.setprofile(None)
        return next(counter)

    assert calls_made(400) < 4.2 * calls_made(100)
