"""A model with random weights writes valid calls in every format when a grammar holds it."""

import json

import jsonschema
import pytest
import tokenizers

from ebbtide import LLM, SamplingParams
from ebbtide.sampling_params import StructuredOutputsParams
from ebbtide.structured import checker as grammars
from ebbtide.types.errors import InvalidRequestError
from tests.checkpoints import CHAT_TEMPLATE, END_TOKEN, TOKENIZER_SIZE, write_checkpoint
from tests.structured.schemas import array, record
from tests.structured.test_constraints import doubling

SPECIAL = ["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"]
PLAIN = ["<tool_call>", "</think>"]
IDS = {token: index for index, token in enumerate(SPECIAL + PLAIN, TOKENIZER_SIZE)}
# What marks a template as each family's.
HINTS = {
    "hermes": "<tool_call>",
    "smollm2": "named SmolLM",
    "llama": "<|start_header_id|>ipython",
    "old mistral": "[TOOL_CALLS]",
    "new mistral": "[TOOL_CALLS][ARGS]",
}
SCHEMAS = {
    "go": {
        "$defs": {"City": {"enum": ["Köln", 'O"slo']}},
        "properties": {"to": {"type": "array", "items": {"$ref": "#/$defs/City"}, "maxItems": 2}},
        "required": ["to"],
        "additionalProperties": False,
    },
    "go_home": {"properties": {}, "additionalProperties": False},
}
QUESTION = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    folder = write_checkpoint(
        tmp_path_factory.mktemp("tools"), vocab_size=TOKENIZER_SIZE + len(IDS)
    )
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens(PLAIN)
    tokenizer.save(str(folder / "tokenizer.json"))
    with LLM(folder) as llm:
        yield llm


def ask(llm, family, *, strict=False, ending="", sampling=None, schemas=SCHEMAS, **options):
    tools = [
        {"type": "function", "function": {"name": name, "parameters": schema, "strict": strict}}
        for name, schema in schemas.items()
    ]
    template = f"{{# {HINTS[family]} #}}{{{{ tools | map(attribute='function.name') | join }}}}"
    params = SamplingParams(**{"n": 6, "seed": 0, "max_tokens": 300, **(sampling or {})})
    template += CHAT_TEMPLATE + ending
    [output] = llm.chat(QUESTION, params, False, chat_template=template, tools=tools, **options)
    for choice in output.outputs:
        for call in choice.tool_calls:
            jsonschema.validate(json.loads(call.arguments), schemas[call.name])
    return output.outputs


@pytest.mark.parametrize("family", HINTS)
def test_required_calls_are_valid(llm, family):
    choices = ask(llm, family, tool_choice="required", sampling={"temperature": 2, "n": 8})
    choices = [choice for choice in choices if choice.finish_reason == "stop"]
    assert all(choice.tool_calls and not choice.content for choice in choices)
    calls = [call for choice in choices for call in choice.tool_calls]
    assert len(calls) > len(choices)
    assert all((len(call.id) == 9) == ("mistral" in family) for call in calls)


@pytest.mark.parametrize("family", ["hermes", "new mistral"])
def test_a_name_that_begins_with_another_can_be_called(llm, family):
    [underscore] = llm.get_tokenizer().encode("_", add_special_tokens=False)
    for bias, name in ((30, "go_home"), (-30, "go")):
        sampling = {"logit_bias": {underscore: bias}, "n": 1}
        options = {"tool_choice": "required", "parallel_tool_calls": False}
        [choice] = ask(llm, family, sampling=sampling, **options)
        assert [call.name for call in choice.tool_calls] == [name]


@pytest.mark.parametrize("family", HINTS)
def test_a_named_function_is_called_once_after_the_thinking(llm, family):
    named = {"type": "function", "function": {"name": "go"}}
    sampling = {"logit_bias": {IDS["</think>"]: 4, END_TOKEN: -20}}
    choices = ask(llm, family, tool_choice=named, ending="<think>", sampling=sampling)
    assert all([call.name for call in choice.tool_calls] == ["go"] for choice in choices)
    assert any(choice.reasoning for choice in choices)


@pytest.mark.parametrize(
    ("family", "opening"),
    [("hermes", "<tool_call>"), ("new mistral", "[TOOL_CALLS]"), ("llama", "{")],
)
def test_strict_tools_leave_the_choice_to_the_model(llm, family, opening):
    [token] = llm.get_tokenizer().encode(opening, add_special_tokens=False)
    eager = {"logit_bias": {token: 30}}
    choices = ask(llm, family, strict=True, parallel_tool_calls=False, sampling=eager)
    assert all(len(choice.tool_calls) == 1 for choice in choices)
    reluctant = {"logit_bias": {token: -30, END_TOKEN: 30}, "min_tokens": 5}
    choices = ask(llm, family, strict=True, sampling=reluctant)
    assert all(choice.content and choice.finish_reason == "stop" for choice in choices)
    assert not any(choice.tool_calls for choice in choices)


def test_only_allowed_tools_are_called(llm):
    listed = {"mode": "auto", "tools": [{"type": "function", "function": {"name": "go_home"}}]}
    choice = {"type": "allowed_tools", "allowed_tools": listed}
    eager = {"logit_bias": {IDS["<tool_call>"]: 30, END_TOKEN: 40}, "min_tokens": 1}
    eager["logit_bias"] |= dict.fromkeys(llm.get_tokenizer().encode("}", False), 30)
    choices = ask(llm, "hermes", tool_choice=choice, sampling=eager)
    assert {call.name for choice in choices for call in choice.tool_calls} == {"go_home"}


def test_a_reply_is_either_calls_or_json_of_the_schema(llm):
    answer = {"structured_outputs": StructuredOutputsParams(json={"const": [1]}), "n": 16}
    choices = ask(llm, "hermes", strict=True, parallel_tool_calls=False, sampling=answer)
    kinds = {"call" if c.tool_calls else str(json.loads(c.content)) for c in choices}
    assert kinds == {"call", "[1]"}
    with pytest.raises(InvalidRequestError, match="cannot be combined with tools"):
        ask(llm, "hermes", sampling={"structured_outputs": StructuredOutputsParams(regex="a")})


def test_a_grammar_starts_after_the_thinking(llm):
    sampling = {"structured_outputs": StructuredOutputsParams(choice=["yes", "no"])}
    sampling["logit_bias"] = {IDS["</think>"]: 4, END_TOKEN: -20}
    choices = ask(llm, "hermes", tool_choice="none", ending="<think>", sampling=sampling)
    assert {choice.content for choice in choices} <= {"yes", "no"}
    assert any(choice.reasoning for choice in choices)


def test_a_javascript_pattern_holds_in_a_tool_that_is_not_strict(llm):
    schemas = {"go": record(to={"type": "string", "pattern": r"^[a-c[\]]{2}$"})}
    choices = ask(llm, "hermes", schemas=schemas, tool_choice="required", parallel_tool_calls=False)
    assert all(choice.tool_calls for choice in choices)


@pytest.mark.parametrize("family", HINTS)
def test_a_tools_set_has_distinct_items(llm, family):
    letters = array({"enum": ["a", "b", "c"]}, 3, 3)
    schemas = {"go": record(to=letters | {"uniqueItems": True}), "go_home": record(to=letters)}
    options = {"tool_choice": "required", "strict": True, "parallel_tool_calls": False}
    assert all(choice.tool_calls for choice in ask(llm, family, schemas=schemas, **options))


def test_a_hint_that_takes_too_long_to_compile_still_gives_a_call(llm, monkeypatch):
    monkeypatch.setattr(grammars, "ALLOWANCES", grammars.ALLOWANCES[:1])
    schemas = {"go": record(to={"type": "boolean"}) | {"anyOf": [{"$ref": "#/$defs/d0"}, {}]}}
    schemas["go"]["$defs"] = doubling(25)["$defs"]
    choices = ask(llm, "hermes", schemas=schemas, tool_choice="required", parallel_tool_calls=False)
    assert all(choice.tool_calls for choice in choices)


def test_only_a_strict_tool_is_refused_for_a_keyword_that_cannot_be_enforced(llm):
    schemas = {
        "go": {"properties": {"to": {"const": "aa", "pattern": r"(a)\1"}}, "required": ["to"]}
    }
    options = {"schemas": schemas, "tool_choice": "required", "parallel_tool_calls": False}
    assert all(choice.tool_calls for choice in ask(llm, "hermes", **options))
    with pytest.raises(InvalidRequestError, match="back-reference"):
        ask(llm, "hermes", strict=True, **options)
