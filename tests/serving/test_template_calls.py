"""Every published template renders as in transformers, and the calls that it writes are read."""

import itertools
import json
import re
from typing import NamedTuple

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from ebbtide.chat.formatter import ChatOptions
from ebbtide.config.text import TextSettings
from ebbtide.sampling_params import StructuredOutputsParams
from ebbtide.serving.inputs.chat_plan import ChatPlanner
from tests.chat.formats import MARKERS, tools_of, write_marked_checkpoint
from tests.chat.test_formats import Model
from tests.chat.test_reply_parser import cut, read_as
from tests.serving.test_real_templates import CALLS, SYSTEM, TOOLS, turn
from tests.structured.schemas import record


class Family(NamedTuple):
    parser: str
    thinking: str | None  # the marker that ends it
    end: str  # what the template writes after a turn of calls
    # In a string that is an argument, or for Gemma in any: what could also be the string's end.
    ambiguous: str = "(?!)"


_QWEN_ENDS = r"</parameter>\s*(<parameter=|</function>|</tool_call>)|(^|\n)</?(parameter|function)"
QWEN = Family("QwenXml", "</think>", "<|im_end|>\n", rf"{_QWEN_ENDS}|<tool_call>\n<function=")
GEMMA = Family("Gemma4", "<channel|>", "<|tool_response>", r'<\|"\|>\s*[,}\]]')
FAMILIES = {
    "GLM-4.7-Flash": Family("Glm", "</think>", "", r"</arg_value>\s*(<arg_key>|</tool_call>)"),
    "LFM2.5-1.2B-Instruct": Family("Lfm2", "</think>", "<|im_end|>\n"),
    "LFM3": QWEN,
    "Muse-Glimmer-30B": Family(
        "MuseGlimmer",
        "<|eom|>",
        "<|eot|>",
        r"</atem:parameter>\s*(<atem:parameter |</atem:invoke>)",
    ),
    "Nemotron-3.5-Lightning": QWEN,
    "Qwen3-Coder-Next": QWEN._replace(thinking=None),
    "Qwen3.5-4B": QWEN,
    "Qwen3.6": QWEN,
    "Qwen3.8-27B": QWEN,
    "gemma-4-31B-it": GEMMA,
    "gemma-4-E2B-it": GEMMA,
    "gpt-oss": Family("Harmony", "<|end|>", "<|call|>"),
    "mistralai-Ministral-3-14B-Reasoning-2512": Family("MistralNamed", "[/THINK]", "<|im_end|>"),
}
THINKS = {"enable_thinking": True}
QUESTION = {"role": "user", "content": "Hello"}


class Template:
    def __init__(self, name, source, model, reference):
        self.name, self.family, self.source = name, FAMILIES[name], source
        self._planner = ChatPlanner(model.tokenizer, TextSettings())
        self._reference = reference

    def plan(self, messages, tools=TOOLS, asked=None, **options):
        return self._planner.plan(
            messages, ChatOptions(self.source, tools, **options), False, asked
        )

    def expected(self, messages, tools=TOOLS, **variables):
        variables = {"add_generation_prompt": True, "tokenize": False} | variables
        return self._reference.apply_chat_template(
            messages, tools=tools, chat_template=self.source, **variables
        )

    def reply_with(self, calls, tools, prompt):
        """What transformers renders after the prompt for a turn of these calls."""
        listed = [
            {"id": f"{n:09}", "type": "function", "function": {"name": name, "arguments": values}}
            for n, (name, values) in enumerate(calls)
        ]
        message = {"role": "assistant", "content": "", "tool_calls": listed}
        message |= dict.fromkeys(("thinking", "reasoning_content"), "Hm.")
        if self.family.thinking == "[/THINK]":
            message["content"] = [{"type": "thinking", "thinking": "Hm."}]
        text = self.expected([QUESTION, message], tools, add_generation_prompt=False, **THINKS)
        assert text.startswith(prompt)
        assert text.endswith(self.family.end)
        return text.removeprefix(prompt).removesuffix(self.family.end)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_marked_checkpoint(tmp_path_factory.mktemp("templates"))


@pytest.fixture(scope="module")
def model(folder):
    return Model(folder)


@pytest.fixture(scope="module")
def load(shared_data, folder, model):
    from transformers import AutoTokenizer

    reference = AutoTokenizer.from_pretrained(folder)

    def load(name):
        path = shared_data / "models" / "templates" / f"{name}.jinja"
        return Template(name, path.read_text(encoding="utf-8"), model, reference)

    return load


@pytest.fixture(scope="module", params=FAMILIES)
def template(request, load):
    return load(request.param)


def as_given(messages):
    """For transformers: arguments as objects, and reasoning under gpt-oss's name too."""
    result = []
    for message in json.loads(json.dumps(messages)):
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        thought = message.get("reasoning_content")
        result.append(message | ({"thinking": thought} if thought else {}))
    return result


@pytest.mark.parametrize("variables", [{}, THINKS, {"enable_thinking": False}])
def test_it_renders_as_in_transformers(template, variables):
    tools = [TOOLS[0], {"type": "function", "function": TOOLS[0]["function"] | {"name": "now"}}]
    messages = turn(1) + turn(2)
    if template.name == "gpt-oss":  # it writes only the first call of a turn
        messages = [*messages[:1], *messages[4:8], *messages[11:]]
    for length in (n for n, each in enumerate(messages) if each["role"] == "assistant"):
        for history in (messages[:length], [SYSTEM, *messages[:length]]):
            prompt = template.plan(history, tools, chat_template_kwargs=variables).prompt
            assert prompt == template.expected(as_given(history), tools, **variables)
    assert template.plan([QUESTION], None).prompt == template.expected([QUESTION], None)


def test_its_parsers_are_picked_and_allow_what_it_writes(template, model):
    tools = [TOOLS[0], *tools_of(now={"type": "object", "properties": {}})]
    tools[1]["function"]["description"] = "The time."  # some templates fail without one
    chat = template.plan([QUESTION], tools, tool_choice="required", chat_template_kwargs=THINKS)
    assert type(chat.form.tool_parser).__name__ == template.family.parser
    assert (chat.form.thinking and chat.form.thinking.end) == template.family.thinking
    calls = CALLS[:1] if template.name == "gpt-oss" else CALLS
    reply = template.reply_with(calls, tools, chat.prompt)
    assert read_as(chat.form, [reply]) == ("Hm." if template.family.thinking else "", "", calls)
    assert model.takes(chat)(reply)


FRAGMENTS = [
    *(marker for marker in MARKERS if marker.isascii()),
    *("<think>", "</think>", "<function=", "</function>", "<parameter=s>", "</parameter>"),
    *("</atem:parameter>", '<atem:parameter name="s">', "</atem:invoke>", "<|tool_call_end|>"),
    *("null", "True", "5", "a b", "é😀", "\\n", *"{}[]()\"'\\,:= \n\t<"),
]
TEXTS = st.lists(st.sampled_from(FRAGMENTS), max_size=5).map("".join)
KEYS = st.sampled_from(["k", "K2", "a b", "x-y", "$ref", "xml:lang", "é", "it's"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=5,
)
BY_TYPE = {
    "string": TEXTS,
    "integer": st.integers(),
    "number": st.floats(-1e30, 1e30),
    "boolean": st.booleans(),
    "array": st.lists(VALUES, max_size=3),
    "object": st.dictionaries(KEYS, VALUES, max_size=3),
}
TYPED = tools_of(add=record(**{name: {"type": name} for name in BY_TYPE}))
TYPED[0]["function"]["description"] = "Adds."
ARGUMENTS = st.fixed_dictionaries(
    {"string": TEXTS}, optional={name: BY_TYPE[name] for name in list(BY_TYPE)[1:]}
)


def strings_in(value):
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [value] if isinstance(value, str) else [s for each in inner for s in strings_in(each)]


def test_any_call_that_it_writes_is_read_back_in_any_pieces(template):
    chat = template.plan([QUESTION], TYPED, chat_template_kwargs=THINKS)

    @settings(max_examples=25)
    @given(st.lists(ARGUMENTS, min_size=1, max_size=2), st.lists(st.integers(0, 999), max_size=30))
    def check(arguments, places):
        calls = [("add", each) for each in arguments[: 1 if template.name == "gpt-oss" else None]]
        bare = strings_in(
            arguments if template.family is GEMMA else [a["string"] for a in arguments]
        )
        assume(not any(re.search(template.family.ambiguous, text) for text in bare))
        reply = template.reply_with(calls, TYPED, chat.prompt)
        for pieces in ([reply], cut(reply, places)):
            _, content, found = read_as(chat.form, pieces)
            assert (content, json.dumps(found, sort_keys=True)) == (
                "",
                json.dumps(calls, sort_keys=True),
            )

    check()


def test_gpt_oss_gets_all_of_a_history_that_its_template_would_refuse(load):
    messages = turn(1)[:4]
    messages[1]["content"] = "One moment."
    level = {"enum": [1, 2], "default": 1}
    prompt = load("gpt-oss").plan(messages, tools_of(write=record(level=level))).prompt
    parts = ["default: 1", "analysis<|message|>Think a1.", "commentary<|message|>One moment."]
    parts += ["to=functions.write"]
    parts += ["functions.write to=assistant", "Did a10", "to=functions.now", "Did a11"]
    places = [prompt.index(part) for part in parts]
    assert places == sorted(places)


def agent_loop(text):
    """Two rounds, each as the server returned it."""
    messages = [QUESTION]
    for number in range(2):
        call = {"id": f"call_{number}", "function": {"name": "now", "arguments": "{}"}}
        thought = {"role": "assistant", "content": text, "reasoning": f"Think {number}."}
        messages.append(thought | {"tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": f"Did {number}."})
    return messages


@pytest.mark.parametrize("name", ["gpt-oss", "Muse-Glimmer-30B"])
def test_text_beside_a_call_goes_back_as_the_model_wrote_it(load, name):
    template, messages = load(name), agent_loop("Wait.")
    prompts = [template.plan(messages[:length]).prompt for length in (1, 3, 5)]
    form = template.plan([QUESTION]).form
    for number, (before, after) in enumerate(itertools.pairwise(prompts)):
        assert after.startswith(before)
        reply = after.removeprefix(before).partition(template.family.end)[0]
        assert read_as(form, [reply]) == (f"Think {number}.", "Wait.", [("now", {})])
        assert reply.index("Think") < reply.index("Wait.")
    assert template.plan(agent_loop("\n")).prompt == template.plan(agent_loop(None)).prompt


def test_gpt_oss_keeps_the_text_of_earlier_turns_and_the_thinking_of_this_one(load):
    earlier = [*agent_loop("Earlier."), {"role": "assistant", "content": "Done."}]
    prompt = load("gpt-oss").plan(earlier + agent_loop("Wait.")).prompt
    assert [prompt.count(text) for text in ("Earlier.", "Wait.", "Think")] == [2, 2, 2]


@pytest.mark.parametrize("name", ["gemma-4-31B-it", "gemma-4-E2B-it"])
@pytest.mark.parametrize("thinks", [False, True])
def test_gemma_has_the_turn_after_a_result(load, name, thinks):
    thought = "<|channel>thought\n" if thinks else ""
    for text, end in ((None, "<tool_response|>"), ("Wait.", "Wait.<turn|>\n<|turn>model\n")):
        chat = load(name).plan(agent_loop(text), chat_template_kwargs={"enable_thinking": thinks})
        assert chat.prompt.endswith(end + thought)
        reply = "Hm.<channel|>Yes." if thinks else "Yes."
        assert read_as(chat.form, [reply]) == ("Hm." if thinks else "", "Yes.", [])


@pytest.mark.parametrize("name", ["gpt-oss", "gemma-4-31B-it"])
def test_tools_that_a_template_fails_on_leave_it_the_history(load, name):
    tools = tools_of(now=record(at={"type": "object", "properties": {"a": {}}, "required": True}))
    prompt, usual = (load(name).plan(agent_loop(None), each).prompt for each in (tools, TOOLS))
    assert '"required": true' in prompt
    assert prompt.partition("Hello")[2] == usual.partition("Hello")[2]


@pytest.mark.parametrize(
    ("name", "effort", "expected"),
    [
        ("gpt-oss", None, "Reasoning: medium"),
        ("gpt-oss", "none", "Reasoning: low"),
        ("gpt-oss", "max", "Reasoning: high"),
        ("Muse-Glimmer-30B", "minimal", "Reasoning strength: low"),
        ("gemma-4-31B-it", "low", "<|think|>"),
    ],
)
def test_an_effort_becomes_one_that_the_model_knows(load, name, effort, expected):
    assert expected in load(name).plan([QUESTION], reasoning_effort=effort).prompt


@pytest.mark.parametrize(
    ("name", "model_type"),
    [("Qwen3.5-4B", "qwen3_5"), ("Qwen3-Coder-Next", "qwen3_5"), ("gemma-4-31B-it", "gemma4")],
)
def test_a_published_response_template_changes_no_call(load, model, monkeypatch, name, model_type):
    from transformers.cli.serving.utils import _RESPONSE_TEMPLATE_FALLBACKS as PUBLISHED

    [declared] = [each for types, each in PUBLISHED.items() if model_type in types]
    monkeypatch.setattr(model.tokenizer, "response_template", declared)
    template = load(name)
    chat = template.plan([QUESTION], chat_template_kwargs=THINKS)
    reply = template.reply_with(CALLS, TOOLS, chat.prompt)
    assert read_as(chat.form, [*reply, ""])[1:] == ("", CALLS)


def test_muse_is_told_the_schema_of_its_answer(load):
    muse, schema = load("Muse-Glimmer-30B"), {"type": "integer"}
    described = {"type": "json_schema", "json_schema": {"schema": schema}}
    prompt = muse.plan([QUESTION], None, StructuredOutputsParams(json=schema)).prompt
    assert prompt == muse.expected([QUESTION], None, response_format=described)
    assert '{"type": "integer"}' in prompt


def test_ministrals_thinking_parts_render_as_in_transformers(load):
    ministral = load("mistralai-Ministral-3-14B-Reasoning-2512")
    parts = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "So."}]
    system, answer = ({"role": role, "content": parts} for role in ("system", "assistant"))
    messages = [system, QUESTION, answer, QUESTION]
    assert ministral.plan(messages).prompt == ministral.expected(messages)
