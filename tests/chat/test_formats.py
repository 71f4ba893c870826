"""The replies of Gemma 4, gpt-oss, Muse, GLM, DeepSeek and Granite, and their grammars."""

import itertools
import json
import random
import sys

import jsonschema
import numpy as np
import pytest

from ebbtide.chat.events import ToolCallArguments, ToolCallStart, joined
from ebbtide.chat.formatter import ChatOptions
from ebbtide.chat.reply_parser import ReplyParser
from ebbtide.chat.tool_parsers.base import Call
from ebbtide.chat.tool_parsers.registry import choose_format
from ebbtide.config.structured import StructuredOutputsConfig
from ebbtide.config.text import TextSettings
from ebbtide.request import EngineRequest
from ebbtide.sampling_params import SamplingParams, StructuredOutputsParams
from ebbtide.serving.inputs.chat_plan import ChatPlanner, with_turn_ends
from ebbtide.structured.checker import GrammarChecker
from ebbtide.structured.compiler import Compiler
from ebbtide.structured.lark import to_lark
from ebbtide.structured.matcher import GrammarMatcher, TokenRules, allows, consume
from ebbtide.tokenizer.tokenizer import Tokenizer
from tests.chat.formats import DEEPSEEK, IDS, SIGNS, template_of, tools_of, write_marked_checkpoint
from tests.chat.test_reply_parser import read_as
from tests.checkpoints import END_TOKEN
from tests.structured.schemas import DIGIT, FLAG, WORD, array, record

FAMILIES = [
    "gemma4",
    "harmony",
    "muse",
    "glm45",
    "glm47",
    "deepseek v3",
    "deepseek v3.1",
    "granite",
]
STRING = {"type": "string"}
ADD = {"properties": {"a": {"type": "integer"}, "s": STRING, "l": {"type": "array"}, "x": {}}}
ADDED, NOW = ("add", {"a": 1}), ("now", {})
NEXT, Q = "<|start|>assistant", '<|"|>'
THOUGHT, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
TO_ADD = "<|channel|>commentary to=functions.add <|constrain|>json<|message|>"
ATEM = '<atem:invoke name="add"><atem:parameter name="a">1</atem:parameter></atem:invoke>'
GLM = "<tool_call>add<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>"
GEMMA = "<|tool_call>call:add{a:1}<tool_call|>"


class Model:
    """A tokenizer, and all that the engine does with a chat's grammar."""

    def __init__(self, folder):
        self.tokenizer = tokenizer = Tokenizer(folder)
        self._compiler = Compiler(tokenizer.vocabulary, len(tokenizer), END_TOKEN)
        config = StructuredOutputsConfig()
        self._checker = GrammarChecker(tokenizer, len(tokenizer), (END_TOKEN,), config)

    def plan(self, template, tools=None, ending="", settings=None, asked=None, **options):
        planner = ChatPlanner(self.tokenizer, TextSettings(**settings or {}))
        tools = tools_of(add=ADD, now=None) if tools is None else tools
        options = ChatOptions(template + ending, tools, **options)
        return planner.plan([{"role": "user", "content": "Hello"}], options, asked=asked)

    def takes(self, plan, asked=None):
        """A function that says whether the plan's grammar allows a whole reply."""
        params = plan.sampling_params(SamplingParams(structured_outputs=asked))
        constraint = self._checker.read(params.structured_outputs)
        grammar = constraint.grammar
        grammar.lark = to_lark(constraint.kind, constraint.text, constraint.style)
        request = EngineRequest(0, np.array([1]), params, (END_TOKEN,), grammar=grammar)
        rules = TokenRules(request, self.tokenizer.vocabulary, len(self.tokenizer))
        compiled = self._compiler.get(grammar)

        def takes(text):
            matcher = GrammarMatcher(compiled.start.result(), compiled.guards, rules)
            mask = np.empty(rules.mask_words, np.int32)
            for token in self.tokenizer.encode(text, add_special_tokens=False):
                matcher.fill(mask)
                if not allows(mask, token):
                    return False
                matcher.advance(token, consume)
            matcher.fill(mask)
            return allows(mask, END_TOKEN)

        return takes


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Model(write_marked_checkpoint(tmp_path_factory.mktemp("special")))


@pytest.fixture(scope="module", params=["special", "plain"])
def either_model(request, model, tmp_path_factory):
    """Gemma 4's markers are special in tokenizer.json, and not in GGUF files."""
    if request.param == "special":
        return model
    return Model(write_marked_checkpoint(tmp_path_factory.mktemp("plain"), are_special=False))


def read(form, text):
    whole = read_as(form, [text])
    assert read_as(form, [*text, ""]) == whole
    return whole


@pytest.mark.parametrize(
    ("family", "text", "expected"),
    [
        ("harmony", f"{THOUGHT}Hm.<|end|>{NEXT}{FINAL}Yes.\n", ("Hm.", "Yes.\n", [])),
        ("harmony", f"{THOUGHT}A<|end|>{NEXT}{THOUGHT}B<|end|><|sta", ("A\nB", "", [])),
        ("harmony", f"{THOUGHT}A<|end|>{NEXT}<|channel|>fin", ("A", "", [])),
        ("harmony", f"{FINAL}Write <|end|> last.<|return|>", ("", "Write <|end|> last.", [])),
        ("harmony", "<|channel|>final <|constrain|>json<|message|>{}", ("", "{}", [])),
        ("harmony", "<|channel|>final So it is.", ("", "So it is.", [])),
        ("harmony", "No header.", ("", "No header.", [])),
        (
            "harmony",
            f'<|channel|>commentary<|message|>Wait.<|end|>{NEXT}{TO_ADD}{{"a":1}}<|call|>',
            ("", "Wait.", [ADDED]),
        ),
        ("harmony", ' to=functions.add<|channel|>analysis<|message|>{"a":1}', ("", "", [ADDED])),
        ("harmony", "<|channel|>analysis to=python code<|message|>1 + 1", ("1 + 1", "", [])),
        ("harmony", "<|channel|>commentary to=python<|message|>1 + 1", ("1 + 1", "", [])),
        ("harmony", "<|channel|>analysis to=repo.ls<|message|> {}", ("", "", [("repo.ls", {})])),
        ("harmony", "<|channel|>final to=you<|message|>{}", ("", "{}", [])),
        ("harmony", "<|channel|>commentary to=functions.now<|message|><|call|>", ("", "", [NOW])),
        ("harmony", "<|channel|>commentary to=functions.nowjson<|message|>{}", ("", "", [NOW])),
        ("harmony", f'<|channel|>commentary to=assistant{TO_ADD}{{"a":1}}', ("", "", [ADDED])),
        ("harmony", f"<|channel|>commentary to=assistant{THOUGHT}Hm.", ("Hm.", "", [])),
        ("harmony", f"<|channel|>analysis{FINAL}Yes.", ("", "Yes.", [])),
        ("harmony", f"{THOUGHT}Hm.{FINAL}Yes.", ("Hm.", "Yes.", [])),
        ("harmony", f'{THOUGHT}Hm.{NEXT}{TO_ADD}{{"a":1}}', ("Hm.", "", [ADDED])),
        ("muse", f" to=self<|message|>Hm.{NEXT} to=add<|message|>{ATEM}", ("Hm.", "", [ADDED])),
        ("gemma4", "<|channel><|channel>thought\n<channel|>A<|channel>tho", ("", "A", [])),
        ("gemma4", "<|tool_call>call:now<tool_call|>", ("", "", [NOW])),
        ("gemma4", "<|tool_call>call:add{'s':'a, b'}", ("", "", [("add", {"s": "a, b"})])),
        ("harmony", f"{TO_ADD}{{'a': 1}}", ("", "{'a': 1}", [])),
        ("harmony", f'{TO_ADD}{{"a": 1}}, "s": 2}}', ("", '{"a": 1}, "s": 2}', [])),
        ("muse", f" to=self<|message|>Hm.<|eom|>{NEXT} to=user<|message|>Yes", ("Hm.", "Yes", [])),
        ("muse", "<|message|>Yes<|eot|>", ("", "Yes", [])),
        (
            "muse",
            f" to=user<|message|>So<|eom|>{NEXT} to=add<|message|>{ATEM}",
            ("", "So", [ADDED]),
        ),
        ("muse", f" to=add<|message|>{ATEM.replace('add', 'add.add') * 2}", ("", "", [ADDED] * 2)),
        ("muse", f" to=self<|message|>{ATEM}<|eom|>", (ATEM, "", [])),
        ("gemma4", f"<|channel>thought\nHm.\n<channel|>So{GEMMA * 2}", ("Hm.", "So", [ADDED] * 2)),
        ("gemma4", f"<|channel>thought\nHm.{GEMMA}", ("Hm.", "", [ADDED])),
        ("gemma4", "A<|channel>thought\nHm.<channel|>B<channel|>", ("Hm.", "AB", [])),
        (
            "gemma4",
            f"<|tool_call>call:add{{ a: {Q}1{Q}, s:007, x:12:30, xml:lang:{Q}no{Q},}}",
            ("", "", [("add", {"a": 1, "s": "007", "x": "12:30", "xml:lang": "no"})]),
        ),
        (
            "gemma4",
            f'<|tool_call>call:add{{x:{{"a:":"\\n",{Q}b{Q}:[None,{Q}{Q}{Q}]}}}}<tool_call|>',
            ("", "", [("add", {"x": {"a:": "\n", "b": [None, Q]}})]),
        ),
        ("glm47", f"So\n{GLM}<tool_call>now</tool_call>", ("", "So", [ADDED, NOW])),
        ("glm47", GLM.replace("><", ">\n<").replace("add", "add\n"), ("", "", [ADDED])),
        ("glm47", GLM.replace(">a<", ">s<"), ("", "", [("add", {"s": "1"})])),
        ("glm47", GLM.replace(">a<", ">x<").replace("1", "[1"), ("", "", [("add", {"x": "[1"})])),
        ("glm47", GLM.replace(">a<", ">x<").replace("1", '["'), ("", "", [("add", {"x": '["'})])),
        ("glm47", "Write <tool_call> first.", ("", "Write <tool_call> first.", [])),
        ("deepseek v3", f'{DEEPSEEK[2]}add{DEEPSEEK[4]}{{"a": 1}}{DEEPSEEK[3]}', ("", "", [ADDED])),
        ("granite", '<tool_call>[{"name": "add", "arguments": {"a": 1}}]', ("", "", [ADDED])),
    ],
)
def test_a_reply_is_divided(model, family, text, expected):
    assert read(model.plan(template_of(family)).form, text) == expected


@pytest.mark.parametrize(
    ("signs", "ending", "settings", "text", "expected"),
    [
        ("harmony", f"{NEXT}{FINAL}It", {}, " is.", ("", " is.")),
        ("harmony", f"{NEXT}{THOUGHT}", {}, f"Hm.<|end|>{NEXT}{FINAL}A", ("Hm.", "A")),
        ("harmony", "", {"reasoning_parser": "none"}, f"{THOUGHT}A<|end|>{FINAL}B", ("", "A\nB")),
        ("hermes", "", {"reasoning_parser": "openai_gptoss"}, f"{THOUGHT}A<|end|>", ("A", "")),
        ("gemma4", "<|channel>thought\n", {}, "Hm.<channel|>A", ("Hm.", "A")),
        ("gemma4", "<|channel>thought\n<channel|>", {}, "<|channel>thought<channel|>A", ("", "A")),
        (
            "granite",
            "{# <think></think> <response></response> #}",
            {"reasoning_parser": "granite"},
            "<think>Hm.</think>\n<response>A </response> B</response>",
            ("Hm.", "A </response> B"),
        ),
        (
            "granite",
            "{# Here is my thought process: #}",
            {},
            "Here is my thought process: Hm. Here is my response: A",
            ("Hm.", "A"),
        ),
    ],
)
def test_the_prompt_and_settings_say_where_a_reply_begins(
    model, signs, ending, settings, text, expected
):
    form = model.plan(template_of(signs), [], ending, settings).form
    assert read(form, text) == (*expected, [])


@pytest.mark.parametrize(
    ("name", "family"),
    [
        *(("gemma4", "gemma4"), ("openai", "harmony"), ("muse_glimmer", "muse")),
        *(("glm45", "glm45"), ("glm47", "glm47"), ("granite", "granite")),
        *(("deepseek_v3", "deepseek v3"), ("deepseek_v31", "deepseek v3.1")),
    ],
)
def test_vllms_name_gives_what_the_template_would(model, name, family):
    named = model.plan(template_of("llama"), settings={"tool_call_parser": name})
    assert named.form.tool_parser is model.plan(template_of(family)).form.tool_parser


@pytest.mark.parametrize("ends_turn", [False, True])
def test_a_call_with_no_body_is_whole_only_if_the_model_ended_it(model, ends_turn):
    reader = ReplyParser(model.plan(template_of("harmony")).form)
    _, _, calls = joined(reader.read(TO_ADD, True, ends_turn))
    assert [call.arguments for call in calls] == ["{}"] * ends_turn


def test_what_a_grammar_took_for_thinking_is_no_part_of_the_answer(model):
    form = model.plan(template_of("harmony"), asked=StructuredOutputsParams(json_object=True)).form
    assert read(form, f"{THOUGHT}A{FINAL}B<|end|>{NEXT}{FINAL}{{}}")[1] == "{}"


def test_ministral_may_call_without_ending_its_thinking(model):
    form = model.plan(template_of("new mistral"), ending="{# [THINK] #}").form
    assert read(form, "[THINK]Hm.[TOOL_CALLS]now[ARGS]{}") == ("Hm.", "", [NOW])


@pytest.mark.parametrize("family", FAMILIES)
def test_a_call_that_is_cut_off_anywhere_is_whole_or_no_call(model, family):
    form = model.plan(template_of(family)).form
    arguments = {"a": 10, "l": [{"k": "c"}], "s": "b}"}
    text = form.tool_parser.write([Call("add", json.dumps(arguments))])
    found = [read_as(form, [text[:end]])[2] for end in range(len(text) + 1)]
    assert [calls for calls, _ in itertools.groupby(found)] == [[], [("add", arguments)]]
    assert found.index(found[-1]) > text.index("b}") + 2


@pytest.mark.parametrize("family", SIGNS)
def test_the_name_and_a_long_string_are_handed_out_as_they_are_written(model, family):
    form = model.plan(template_of(family)).form
    text = form.tool_parser.write([Call("add", '{"a": 1, "s": "oneCUT"}')])
    reader = ReplyParser(form)
    start, first = reader.read(text.partition("CUT")[0], False)
    assert start == ToolCallStart(start.id, "add")
    assert first.text == '{"a": 1, "s": "one'
    assert reader.read(" two", False) == [ToolCallArguments(start.id, " two")]


@pytest.mark.parametrize("family", ["gemma4", "harmony", "muse", "glm47"])
def test_any_text_reads_the_same_however_it_is_cut(model, family):
    form = model.plan(template_of(family)).form
    call = form.tool_parser.write([Call("add", '{"a": 1, "l": ["b"], "s": "c", "x": {"d": 2}}')])
    fragments = [*form.markers, NEXT, THOUGHT, "to=self", *'{}[]":, \n<']
    rng = random.Random(0)
    for _ in range(40):
        text = call
        for _ in range(rng.randint(1, 3)):
            place = rng.randint(0, len(text))
            text = text[:place] + rng.choice(fragments) + text[place + rng.choice((0, 0, 9)) :]
        read(form, text)


@pytest.mark.parametrize("family", ["gemma4", "harmony", "muse", "glm47"])
@pytest.mark.parametrize("key", ["s", "x"])
def test_work_grows_no_faster_than_an_argument(model, family, key):
    form = model.plan(template_of(family)).form
    head, tail = form.tool_parser.write([Call("add", json.dumps({key: "[CUT"}))]).split("CUT")

    def calls_made(repeats):
        counter = itertools.count()
        sys.setprofile(lambda *_: next(counter))
        try:
            assert read_as(form, [head, *["} ", "</arg_value>", " <"] * repeats, tail])[2]
        finally:
            sys.setprofile(None)
        return next(counter)

    assert calls_made(200) < 4.2 * calls_made(50)


TREE = {"properties": {"n": DIGIT, "to": array({"$ref": "#/$defs/tree"}, 0, 2)}, "required": ["n"]}
RICH = {
    "properties": {
        "text": STRING | {"maxLength": 300},
        "Either": {"anyOf": [DIGIT, WORD, {"type": "null"}]},
        "context": STRING,
        "pair": {"type": "array", "prefixItems": [FLAG, {"enum": ["x", "y"]}], "minItems": 2},
        "set": {"type": "array", "items": DIGIT, "uniqueItems": True},
        "tree": {"$ref": "#/$defs/tree"},
        "free": {"type": "object"},
    },
    "required": ["text"],
    "$defs": {"tree": TREE | {"type": "object"}},
}
GOOD = [
    {"text": ""},
    {"text": '"é\n<' * 75, "Either": 5, "context": "c" * 301},
    {"text": "[1]", "Either": "5 m", "pair": [True, "y", {"k": ["v"]}], "free": {"text": None}},
    {"text": "a", "Either": None, "tree": {"n": 1, "to": [{"n": 2, "to": []}, {"n": 3}]}},
]
BAD = [
    {},
    {"text": "a" * 301},
    {"text": "a", "Either": "too long"},
    {"text": "a", "pair": [True]},
    {"text": "a", "pair": [True, "z"]},
    {"text": "a", "set": [1, 1]},
    {"text": "a", "tree": {"n": 1, "to": [{"n": 10}]}},
    {"text": "a", "tree": {"n": 1, "to": [{"n": 1}] * 3}},
]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_grammar_takes_the_calls_that_fit_their_schema(either_model, family):
    assert list(filter(jsonschema.Draft202012Validator(RICH).is_valid, GOOD + BAD)) == GOOD
    tools = tools_of(strict=True, add=RICH, add_more=record(a=DIGIT))
    plan = either_model.plan(template_of(family), tools, tool_choice="required")
    takes = either_model.takes(plan)
    for arguments in GOOD + BAD:
        text = plan.form.tool_parser.write([Call("add", json.dumps(arguments, ensure_ascii=False))])
        assert takes(text) == (arguments in GOOD), repr(text)
        assert arguments in BAD or read_as(plan.form, [text]) == ("", "", [("add", arguments)])
    two = [Call("add_more", '{"a": 1}'), Call("add", '{"text": "a"}')]
    assert takes(plan.form.tool_parser.write(two)) == (family != "harmony")


@pytest.mark.parametrize(
    ("family", "thought", "answer", "preamble"),
    [
        (
            "harmony",
            f"{THOUGHT}{{<|end|>{NEXT}",
            FINAL,
            "<|channel|>commentary<|message|>So<|end|>",
        ),
        ("muse", f" to=self<|message|>{{<|eom|>{NEXT}", " to=user<|message|>", None),
        ("gemma4", "<|channel>thought\n{<channel|>", "", "So"),
    ],
)
def test_a_grammar_holds_only_the_answer_and_the_calls(
    either_model, family, thought, answer, preamble
):
    model, template = either_model, template_of(family)
    preamble = (preamble or f"{answer}So<|eom|>") + (NEXT if answer else "")
    tools = tools_of(strict=True, add=record(a=DIGIT))
    plan = model.plan(template, tools)
    good, bad = (plan.form.tool_parser.write([Call("add", f'{{"a": {a}}}')]) for a in (1, 10))
    schema = StructuredOutputsParams(json={"type": "array", "uniqueItems": True})
    regex = StructuredOutputsParams(regex="a+")
    cases = [
        (plan, None, [good, f"{answer}Hi", preamble + good], [bad, preamble + bad]),
        (plan, schema, [good, f"{answer}[1, 2]"], [bad, f"{answer}Hi", f"{answer}[1, 1]"]),
        (model.plan(template, []), schema, [f"{answer}[1, 2]"], [good, f"{answer}[1, 1]"]),
        (model.plan(template, []), regex, [f"{answer}aa"], [f"{answer}b", answer]),
    ]
    for chat, asked, taken, refused in cases:
        takes = model.takes(chat, asked)
        for lead in ("", thought):
            assert [text for text in taken + refused if takes(lead + text)] == taken
    assert read(plan.form, thought + preamble + good) == ("{", "So", [ADDED])


@pytest.mark.parametrize(
    ("family", "given", "expected"),
    [
        ("harmony", ["<|return|>", "<|end|>"], ["<|return|>", "<|call|>"]),
        ("muse", ["<|eom|>"], ["<|eot|>"]),
        ("gemma4", [], ["<turn|>", "<|tool_response>"]),
        ("hermes", ["<|end|>"], ["<|end|>"]),
    ],
)
def test_a_format_knows_which_tokens_end_its_turn(tmp_path, family, given, expected):
    tokenizer = Tokenizer(write_marked_checkpoint(tmp_path, chat_template=template_of(family)))
    ends = with_turn_ends(set(map(IDS.get, given)), tokenizer, len(tokenizer))
    assert ends == set(map(IDS.get, expected))


def test_a_model_that_only_has_deepseeks_template_is_not_taught_its_calls():
    turns = ["<\uff5cUser\uff5c>"]
    assert choose_format("auto", template_of("deepseek v3"), turns) is None
    assert choose_format("auto", template_of("deepseek v3"), turns + DEEPSEEK) is not None


def test_deepseeks_template_keeps_its_own_history_and_its_switch_for_thinking(model):
    template = (
        "{% for m in messages %}{{ m.role }}:{{ m.content }}{% for call in m.tool_calls %}"
        f"{DEEPSEEK[2]}{{{{ call.function.name + call.function.arguments }}}}"
        "{% endfor %}{% endfor %}{% if thinking %}<think>{% else %}</think>{% endif %}"
    )
    call = {"id": "a", "function": {"name": "add", "arguments": '{"a": 1}'}}
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "tool_calls": [call]}]
    messages.append({"role": "tool", "tool_call_id": "a", "content": "2"})
    options = ChatOptions(template, tools_of(add=ADD), reasoning_effort="low")
    prompt = ChatPlanner(model.tokenizer, TextSettings()).plan(messages, options).prompt
    assert f"{DEEPSEEK[2]}function_name{DEEPSEEK[4]}" in prompt
    assert prompt.endswith(f'assistant:{DEEPSEEK[2]}add{{"a": 1}}tool:2<think>')
