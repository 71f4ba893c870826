"""In Qwen's XML and in Pythonic calls, whatever a grammar allows is read as valid arguments."""

import json
import random

import jsonschema
import pydantic
import pytest

from ebbtide.chat.events import joined
from ebbtide.chat.reply_parser import ReplyForm, ReplyParser
from ebbtide.chat.tool_parsers.base import Call
from ebbtide.chat.tool_parsers.gemma4 import Gemma4
from ebbtide.chat.tool_parsers.glm import Glm
from ebbtide.chat.tool_parsers.offer import Tool, ToolOffer
from ebbtide.chat.tool_parsers.pythonic import Lfm2, Pythonic
from ebbtide.chat.tool_parsers.qwen_xml import QwenXml
from ebbtide.structured.lark import to_lark
from ebbtide.structured.schema.rewrite import Hints, JsonStyle
from ebbtide.structured.schema.value_types import parameter_types
from ebbtide.structured.tool_calls import tool_grammar, tool_refusal
from ebbtide.types.errors import InvalidRequestError
from tests.structured.schemas import DIGIT, FLAG, SCHEMAS, WORD, Owner, array, record
from tests.structured.test_generated_schemas import AB, ABC, OPTIONAL, A, Crate
from tests.structured.walks import Walker

XML, PYTHON_XML, BARE, LFM = QwenXml(), QwenXml(has_python_words=True), Pythonic(), Lfm2()
GEMMA, GLM = Gemma4(), Glm()
CRATE = {"kind": "crate", "holds": {"kind": "cat"}}
STRING = {"type": "string"}
both_formats = pytest.mark.parametrize("tool_parser", [XML, LFM], ids=["xml", "pythonic"])


class Held:
    """A reply that a grammar holds to calls of these tools."""

    def __init__(self, tool_parser, choice="required", is_strict=True, many=False, **schemas):
        tools = tuple(Tool(name, schema, is_strict) for name, schema in schemas.items())
        self.lark = tool_grammar(tool_parser, ToolOffer(choice, tools, many), {}, None, False)
        self.walker = Walker(self.lark, "grammar")
        types = {name: parameter_types(schema) for name, schema in schemas.items()}
        self._form = ReplyForm(None, tool_parser, frozenset(schemas), many, types)

    def read(self, text):
        _, content, calls = joined(ReplyParser(self._form).read(text, True))
        assert not content, text
        return [json.loads(call.arguments) for call in calls]

    def written(self, arguments, name="f"):
        return self._form.tool_parser.write([Call(name, json.dumps(arguments))])

    def takes(self, arguments, name="f"):
        return self.walker.takes(self.written(arguments, name))


def check_walks(tool_parser, schema, count=6):
    held = Held(tool_parser, f=schema)
    validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
    texts = held.walker.texts(count, liked="\"']})\n</parmetfunc>,", most_tokens=400)
    for text in texts:
        [arguments] = held.read(text)
        validator.validate(arguments)
    return len(texts)


def as_parameter(schema):
    schema = dict(schema)
    definitions = schema.pop("$defs", {})
    return record(v=schema) | {"$defs": definitions}


@pytest.mark.parametrize("tool_parser", [PYTHON_XML, LFM, GEMMA], ids=["xml", "pythonic", "gemma"])
@pytest.mark.parametrize("schema", SCHEMAS, ids=range(len(SCHEMAS)))
def test_random_walks_give_valid_arguments(tool_parser, schema):
    assert check_walks(tool_parser, as_parameter(schema))
    is_object = schema.get("type") == "object" or schema.keys() & {"oneOf", "allOf", "$ref"}
    if is_object:
        assert check_walks(tool_parser, schema)


class Order(pydantic.BaseModel):
    tags: set[str]
    crate: Crate | None = None
    note: str | None = None
    size: int | str = 0


@pytest.mark.parametrize("tool_parser", [XML, LFM, GEMMA], ids=["xml", "pythonic", "gemma"])
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (
            Order.model_json_schema(),
            [
                {"tags": ["a", "b"], "crate": CRATE, "note": None, "size": 5},
                {"tags": [], "note": "null and\n<b>void</b> </parameter>", "size": "5 m"},
            ],
            [{}, {"tags": ["a", "a"]}, {"tags": [], "crate": 1}],
        ),
        (Owner.model_json_schema(), [{"name": "1", "pet": {"kind": "cat", "lives": 9}}], []),
        (record(s=STRING), [{"s": ""}, {"s": "\n[1]\n"}, {"s": "5"}], [{}]),
        (record(s=WORD | {"minLength": 2}), [{"s": "é" * 6}], [{"s": "a"}, {"s": "a" * 7}]),
        (record(s=STRING | {"pattern": "a/b|^c$"}), [{"s": "\na/bc"}, {"s": "c"}], [{"s": "cc"}]),
        (record(s=STRING | {"pattern": "^(?!a)"}), [{"s": "ba"}], [{"s": "ab"}]),
        (record(s=STRING | {"format": "uri"}), [{"s": "file:///a%20b"}, {"s": "urn:a:b"}], []),
        (record(s=STRING | {"format": "duration"}), [{"s": "P1DT2H"}], []),
        (record(s=STRING | {"format": "date"}), [{"s": "2024-02-29"}], [{"s": "2023-02-29"}]),
        (record(e={"enum": ["1", 2, None]}), [{"e": "1"}, {"e": 2}, {"e": None}], [{"e": 3}]),
        (record(v={"anyOf": [WORD, array(DIGIT)]}), [{"v": "a"}, {"v": [1]}], [{"v": [1234567]}]),
        (record(v={}), [{"v": "[a"}, {"v": {"a": [1]}}, {"v": 1.5}], []),
        (record(a=FLAG, b={"$ref": "#/properties/a"}), [AB], [{"a": True, "b": 1}]),
        ({"properties": {"a": FLAG, "b": {"$ref": "#"}}}, [{"b": {"b": A}}], [{"b": {"a": 1}}]),
        (None, [{}], []),
        (OPTIONAL, [{}, A, ABC, {"b": True}, {"a": True, "c": False}], []),
        (OPTIONAL | {"required": ["b"]}, [{"b": True}, ABC], [{}, A]),
        (OPTIONAL | {"minProperties": 1}, [A, {"c": True}, ABC], [{}]),
        (OPTIONAL | {"maxProperties": 1}, [{}, A, {"c": True}], [AB]),
        (OPTIONAL | {"dependentRequired": {"a": ["b"]}}, [{}, AB], [A]),
        (OPTIONAL | {"if": record(a={"const": True}), "then": record(b=FLAG)}, [AB, {}], [A]),
        (
            {"additionalProperties": DIGIT, "minProperties": 1, "maxProperties": 2},
            [{"x": 1}, {"x": 1, "y": 2}],
            [{}, {"x": 10}, {"x": 1, "y": 2, "z": 3}],
        ),
        (record(a=FLAG) | {"additionalProperties": STRING}, [A | {"ab": "5"}], []),
        (
            {"oneOf": [record(k={"const": "a"}, v=DIGIT), record(k={"const": "b"}, v=WORD)]},
            [{"k": "a", "v": 1}, {"k": "b", "v": "one"}],
            [{"k": "a", "v": "one"}, {"k": "b", "v": 1}],
        ),
        ({"properties": {"a": DIGIT | {"minimum": 10}, "b": FLAG}}, [{"b": True}], [{"a": 10}]),
        ({"properties": {f"k{n}": FLAG for n in range(300)}}, [{"k0": True, "k299": True}], []),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_natural_calls_are_allowed_and_invalid_ones_are_not(tool_parser, schema, good, bad):
    checker = jsonschema.FormatChecker()
    is_valid = jsonschema.Draft202012Validator(schema or {}, format_checker=checker).is_valid
    assert list(filter(is_valid, good + bad)) == good
    held = Held(tool_parser, f=schema)
    if tool_parser is GEMMA and "uniqueItems" in json.dumps(schema):  # which it must write as JSON
        assert held.walker.takes('<|tool_call>call:f{tags:["a", "b"]}<tool_call|>')
        good = [each for each in good if not each["tags"]]
    assert list(filter(held.takes, good + bad)) == good
    assert [held.read(held.written(each))[0] for each in good] == good


@pytest.mark.parametrize(
    "tool_parser", [XML, PYTHON_XML, LFM, GLM], ids=["xml", "words", "pythonic", "glm"]
)
def test_no_text_is_allowed_that_would_be_read_as_an_invalid_value(tool_parser):
    rng = random.Random(0)
    leaves = [FLAG, DIGIT, WORD, STRING, array(WORD), {"type": "null"}, {"type": "number"}, {}]
    leaves += [{"enum": ["77", "None", 5]}, {"const": True}, {"pattern": "^7"}, {"minLength": 2}]
    leaves += [{"required": ["a"]}, {"const": "a\n</parameter>"}]
    texts = [
        "",
        "5",
        "77",
        "7.5",
        "07",
        "1e999",
        "null",
        "None",
        "true",
        "False",
        "[]",
        "[7]",
        "{}",
    ]
    texts += ["a", "5\n", "5\n7", " 5", "'77'", '"5"', "'None'", "['a',]", '["</parameter>"]']
    texts += ["a</parameter>", "a\n</parameter>", "a</parameter><parameter=w>\n", "\n<parameter=w>"]
    texts += ["a\n</function><function=", "<tool_call>\n<function=", "[\n</parameter>", "[1e999]"]
    texts += ["5<", "a</arg_value>", '["</arg_value></tool_call>"]']
    num_taken = 0
    for _ in range(60):
        one, two = rng.sample(leaves, 2)
        value = rng.choice([one, {"anyOf": [one, two]}, {"allOf": [one, two]}, one | {"not": two}])
        schema = record(v=value, w=DIGIT)
        try:
            held = Held(tool_parser, f=schema)
        except ValueError:
            continue
        for text in (held.written({"v": 123, "w": 1}).replace("123", each) for each in texts):
            if held.walker.takes(text):
                num_taken += 1
                [arguments] = held.read(text)
                assert jsonschema.Draft202012Validator(schema).is_valid(arguments), (value, text)
    assert num_taken > 150


@both_formats
def test_a_long_string_is_counted_to_its_last_character(tool_parser):
    held = Held(tool_parser, f=record(s=STRING | {"maxLength": 5000}, a=FLAG), g=record(s=STRING))
    text = "é\n<" * 1666 + "ab"
    assert held.takes({"s": text} | A)
    assert not held.takes({"s": text + "\n"} | A)
    assert held.takes({"s": text + "\n"}, "g")
    assert check_walks(XML, record(s=STRING | {"maxLength": 300}), count=2) == 2


def test_a_bare_string_can_be_made_only_so_long():
    held = Held(XML, f=record(s=STRING | {"minLength": 1000}))
    assert [held.takes({"s": "a" * length}) for length in (999, 1000)] == [False, True]
    with pytest.raises(ValueError, match="minLength is 1,001, and the limit here is 1,000"):
        Held(XML, f=record(s=STRING | {"minLength": 1001}))


@both_formats
def test_items_must_differ_only_in_the_tool_that_says_so(tool_parser):
    unique = record(s=STRING, l={"type": "array", "uniqueItems": True})
    held = Held(tool_parser, many=True, f=unique, of=record(s=STRING, l={"type": "array"}))
    repeated, differing = (json.dumps({"s": "of(", "l": [1, last]}) for last in (1, 2))
    assert held.walker.takes(tool_parser.write([Call("f", differing), Call("of", repeated)]))
    assert not held.walker.takes(tool_parser.write([Call("of", differing), Call("f", repeated)]))


def test_pythons_spellings_are_allowed_where_the_model_knows_them():
    schema = record(a={"const": True}, o={"type": ["string", "null"]}, e={"enum": ["x"]})
    text = XML.write([Call("f", '{"a": "True", "o": "None", "e": "x"}')])
    held = Held(PYTHON_XML, f=schema)
    assert held.walker.takes(text)
    assert held.read(text) == [{"a": True, "o": None, "e": "x"}]
    assert not held.walker.takes(text.replace("True", "False"))
    assert not Held(XML, f=schema).walker.takes(text)
    assert Held(BARE, f=schema).walker.takes(r"[f(a=True, o='it\'s', e='x')]")


@pytest.mark.parametrize("tool_parser", [XML, BARE, LFM])
def test_under_auto_text_is_free_and_every_call_of_a_strict_tool_is_held(tool_parser):
    held = Held(tool_parser, "auto", f=record(a=DIGIT))
    assert held.walker.takes("No [call] <here>.")
    assert held.takes({"a": 1})
    assert not held.takes({"a": 10})
    if tool_parser is XML:
        unheld = "<function=f><parameter=a>10</parameter></function>"
        assert not held.walker.takes(unheld + held.written({"a": 1}))
    assert Held(tool_parser, "auto", is_strict=False, f=record(a=DIGIT)).takes({"b": "[", "a": 10})


@both_formats
@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (record(a={"type": "banana"}), "banana"),
        (record(a={"$ref": "https://example.invalid/a"}), "is remote"),
        (record(**{"a<b": FLAG}), "no arguments that this format can write"),
        ({"enum": [A]}, "enum and const cannot be enforced"),
    ],
)
def test_what_cannot_be_enforced_is_refused_if_strict_and_else_left_out(tool_parser, schema, cause):
    def grammar(is_strict):
        offer = ToolOffer("required", (Tool("g", None, True), Tool("f", schema, is_strict)))
        return tool_grammar(tool_parser, offer, {}, None, False)

    with pytest.raises(ValueError, match=cause) as refused:
        to_lark("grammar", grammar(True), JsonStyle())
    assert "the parameters of 'f'" in str(tool_refusal(grammar(True), str(refused.value)))
    assert "f" in to_lark("grammar", grammar(False), JsonStyle(), Hints.NONE)


@both_formats
def test_a_name_that_the_format_cannot_write_is_refused(tool_parser):
    with pytest.raises(InvalidRequestError, match="'a<b', which this model's format"):
        Held(tool_parser, **{"a<b": None})
