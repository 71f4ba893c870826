"""Whatever the template, all of a conversation reaches the prompt, or the chat is refused."""

import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from ebbtide.chat import fit as chat_fit
from ebbtide.chat.formatter import ChatOptions
from ebbtide.config.text import TextSettings
from ebbtide.serving.inputs.chat_plan import ChatPlanner
from ebbtide.tokenizer.tokenizer import Tokenizer
from ebbtide.types.errors import InvalidRequestError
from tests.checkpoints import CHAT_TEMPLATE
from tests.serving.test_chat_plan import GEMMA, LLAMA, MISTRAL, PHI, QWEN

TURNS = "{% for m in messages if m.role != 'system' %}<{{ m.role }}>{{ m.content }}{% endfor %}"
KEEPS_LAST_SYSTEM = (
    "{% for m in messages if m.role == 'system' %}{{ m.content if loop.last }}{% endfor %}" + TURNS
)
ONE_SYSTEM = (
    "{% for m in messages[1:] if m.role == 'system' %}{{ raise_exception('late') }}{% endfor %}"
    + CHAT_TEMPLATE
)
# As Mistral's: it counts no calls or results, and writes a turn's calls or else its text.
ALTERNATES = """
{%- for m in messages if m.role not in ('system', 'tool') and not m.tool_calls %}
  {%- if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('swap') }}{% endif %}
  {%- if m.role == 'assistant' and not m.content %}{{ raise_exception('empty') }}{% endif %}
{%- endfor %}"""
ALTERNATES += MISTRAL
ARGUMENTS_AS_TEXT = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% for call in m.tool_calls %}"
    "{{ call.type + ':' + call.function.arguments }}{% endfor %}{% endfor %}"
)
IMITATIONS = [KEEPS_LAST_SYSTEM, ONE_SYSTEM, TURNS, ALTERNATES, ARGUMENTS_AS_TEXT]
IMITATIONS += [CHAT_TEMPLATE, GEMMA, LLAMA, MISTRAL, PHI, QWEN]

CITY = {"city": {"type": "string", "description": "Its name."}}
PLACE = {"type": "object", "properties": CITY, "required": ["city"]}
TOOL = {"name": "weather", "description": "The sky.", "parameters": PLACE}
TOOLS = [{"type": "function", "function": TOOL}]
SPARE_TOOLS = [
    {"type": "function", "function": {"name": "weather"}},
    {"function": {"name": "weather", "description": None, "parameters": None, "strict": "false"}},
    {"name": "weather", "parameters": {"properties": {"city": {}}}},
]


def says(role, content, **fields):
    return {"role": role, "content": content, **fields}


def calls(arguments, content=""):
    function = {"name": "weather", "arguments": arguments}
    call = {"id": "abcdefghi", "type": "function", "function": function}
    return says("assistant", content, tool_calls=[call])


ASK = says("user", "Cold?")
RESULT = says("tool", "Rain.", tool_call_id="abcdefghi")


@pytest.fixture(scope="module")
def prompt(tiny_llama):
    planner = ChatPlanner(Tokenizer(tiny_llama), TextSettings())
    return lambda template, messages, **options: (
        planner.plan(messages, ChatOptions(template, **options)).prompt
    )


@pytest.fixture(scope="module")
def real_templates(shared_data):
    return {path.stem: path.read_text() for path in (shared_data / "models/templates").iterdir()}


@st.composite
def untidy_chats(draw):
    """The messages, and the words in them, no two of which are the same."""
    words = []

    def word():
        words.append(f"word{len(words)}x")
        return words[-1]

    def call(number):
        arguments = draw(
            st.sampled_from(['{"city": "%s"}', '{"city": "%s', '["%s"]', "null", None])
        )
        if arguments and "%s" in arguments:
            arguments %= word()
        name = draw(st.sampled_from(["weather", "no such.tool", None]))
        labels = draw(st.sampled_from([{}, {"id": f"call_{number}", "type": "function"}]))
        return {"function": {"name": name, "arguments": arguments}, **labels}

    roles = ["user", "assistant", "system", "developer", "tool", "function", "critic"]
    messages = []
    for kind in draw(st.lists(st.sampled_from([*roles, "calls", "empty"]), max_size=5)):
        if kind == "calls":
            made = [call(number) for number in range(draw(st.integers(1, 2)))]
            text = word() if draw(st.booleans()) else None
            messages.append(says("assistant", text, tool_calls=made))
            answered = made[: draw(st.integers(0, 2))]
            messages += [says("tool", word(), tool_call_id=each.get("id")) for each in answered]
        elif kind == "empty":
            messages.append(says(draw(st.sampled_from(roles)), draw(st.sampled_from(["", None]))))
        else:
            messages.append(says(kind, word()))
    messages.insert(draw(st.integers(0, len(messages))), says("user", word()))
    return messages, words


def check_whole(prompt, templates, chat, tools):
    messages, words = chat
    before = json.dumps(messages)
    for template in templates:
        text = prompt(template, messages, tools=tools)
        assert [word for word in words if word not in text] == [], text
        assert "None" not in text or "None" in template
    assert json.dumps(messages) == before


@given(untidy_chats(), st.sampled_from([None, TOOLS]))
@settings(max_examples=50)
def test_no_word_of_an_untidy_chat_is_lost(prompt, chat, tools):
    check_whole(prompt, IMITATIONS, chat, tools)


@given(untidy_chats(), st.sampled_from([None, TOOLS]))
@settings(max_examples=25)
def test_no_word_of_an_untidy_chat_is_lost_on_real_templates(prompt, real_templates, chat, tools):
    check_whole(prompt, real_templates.values(), chat, tools)


def test_a_tidy_chat_renders_as_in_transformers_on_real_templates(
    prompt, real_templates, tiny_llama
):
    theirs = AutoTokenizer.from_pretrained(tiny_llama)
    talk = [says("system", "Be brief."), ASK, says("assistant", "Where?"), says("user", "Oslo.")]
    chats = [(talk, None), ([*talk, calls({"city": "Oslo"}), RESULT], TOOLS)]
    for template, (messages, tools) in itertools.product(real_templates.values(), chats):
        expected = theirs.apply_chat_template(
            messages, tools, chat_template=template, add_generation_prompt=True, tokenize=False
        )
        assert prompt(template, messages, tools=tools) == expected


@pytest.mark.parametrize("template", [KEEPS_LAST_SYSTEM, ONE_SYSTEM, TURNS, GEMMA])
def test_a_system_and_a_developer_message_both_reach_the_model(prompt, template):
    both = prompt(template, [says("system", "One."), says("developer", "Two."), ASK])
    assert both == prompt(template, [says("system", "One.\n\nTwo."), ASK])
    assert both.index("One.\n\nTwo.") < both.index("Cold?")


@pytest.mark.parametrize("template", [KEEPS_LAST_SYSTEM, ONE_SYSTEM, TURNS, GEMMA, ALTERNATES])
def test_a_late_system_message_keeps_the_cached_prefix(prompt, template):
    earlier = [says("system", "One."), ASK, says("assistant", "Yes.")]
    prefix = prompt(template, earlier, add_generation_prompt=False)
    text = prompt(template, [*earlier, says("system", "Two."), says("user", "Wet?")])
    assert text.startswith(prefix)
    assert len(prefix) <= text.index("Two.") < text.index("Wet?")


def test_calls_keep_the_templates_own_form_beside_other_rewrites(prompt):
    messages = [ASK, calls("{}", "Let me see."), says("system", "Two."), RESULT, ASK]
    text = prompt(ALTERNATES, messages, tools=TOOLS)
    assert text.index("Let me see.") < text.index(" #abcdefghi") < text.index("Rain. #abcdefghi")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ('{"v": "unfini', {"arguments": '{"v": "unfini'}),
        (r'{"v": "\ud83d"}', {"arguments": r'{"v": "\ud83d"}'}),
        ("[" * 70 + "]" * 70, {"arguments": "[" * 70 + "]" * 70}),
        ("[1]", {"arguments": [1]}),
        (0, {"arguments": 0}),
        *((nothing, {}) for nothing in ("null", None, "", " ", [])),
    ],
)
def test_an_earlier_call_renders_whatever_its_arguments(prompt, arguments, expected):
    template = CHAT_TEMPLATE + "|||{{ messages[1].tool_calls[0].function.arguments | tojson }}"
    text = prompt(template, [ASK, calls(arguments), RESULT])
    assert json.loads(text.partition("|||")[2]) == expected


@pytest.mark.parametrize(
    "message",
    [
        says("assistant", None, refusal="Kept."),
        says("assistant", [{"type": "refusal", "refusal": "Kept."}]),
        says("assistant", [{"type": "thinking", "thinking": [{"type": "text", "text": "Kept."}]}]),
        says("assistant", None, function_call={"name": "f", "arguments": '{"a": "Kept."}'}),
        says("assistant", "", tool_calls=[{"custom": {"name": "f", "input": "Kept."}}]),
        says("assistant", "", tool_calls=[{"id": 7, "name": "f", "args": {"a": "Kept."}}]),
        says("assistant", "Kept.", tool_calls="", reasoning={"id": "a"}),
        says("tool", {"type": "note", "body": "Kept."}),
        says("tool", [{"type": "tool_reference", "name": "Kept."}]),
        says("user", [{"text": "Kept."}, {"type": "text", "text": None}]),
        says("user", "Kept.", parts=[{"type": "text", "text": "Kept."}]),
        says("user", "See:", text="Kept."),
    ],
)
def test_text_is_kept_once_wherever_a_message_holds_it(prompt, message):
    assert prompt(QWEN, [ASK, message]).count("Kept.") == 1


def test_a_key_that_only_some_templates_read_is_used_or_refused(prompt):
    messages = [says("user", "Cold?", documents=["Forecast"])]
    assert "Forecast" in prompt(TURNS + "{{ messages[0].documents }}", messages)
    with pytest.raises(InvalidRequestError, match="has documents"):
        prompt(TURNS, messages)


def test_a_requests_documents_reach_the_prompt_once_on_any_template(prompt):
    documents = [{"title": "Forecast", "text": "Frost."}, {"text": "Thaw."}]
    messages = [says("user", "Hi."), says("assistant", "Hello."), says("user", "Cold?")]
    assert prompt(TURNS, messages, documents=documents).endswith(
        "Hello.<user>title: Forecast\ntext: Frost.\n\ntext: Thaw.\n\nCold?"
    )
    assert "Frost." in prompt(TURNS, [says("assistant", "Hello.")], documents=documents)
    own = prompt(TURNS + "{{ documents[0].text }}", messages, documents=documents)
    assert own.endswith("Hello.<user>Cold?Frost.")


def test_a_message_that_no_rewrite_gets_into_the_prompt_is_refused(prompt):
    with pytest.raises(InvalidRequestError, match=r"leaves out the text .* 'user'"):
        prompt("{{ messages[-1].content }}", [ASK, says("assistant", "Yes."), ASK])


def test_an_empty_last_message_is_still_the_one_that_is_continued(prompt):
    messages = [ASK, says("assistant", ""), ASK, says("assistant", "")]
    options = {"continue_final_message": True, "add_generation_prompt": False}
    assert prompt(ALTERNATES, messages, **options).endswith("Cold? #")


def test_the_search_for_rewrites_has_a_time_limit(prompt, monkeypatch):
    monkeypatch.setattr(chat_fit, "MAX_REWRITE_SECONDS", -1)
    with pytest.raises(InvalidRequestError, match="ran for more than"):
        prompt(GEMMA, [ASK, ASK])


@pytest.mark.parametrize("tool", SPARE_TOOLS)
def test_a_tool_needs_only_a_name_on_real_templates(prompt, real_templates, tool):
    for template in real_templates.values():
        text = prompt(template, [ASK], tools=[tool, tool])
        assert "weather" in text
        assert "You can call functions to do" not in text


@pytest.mark.parametrize("tool", SPARE_TOOLS)
def test_a_template_that_needs_a_tools_optional_keys_gets_them(prompt, tool):
    template = (
        "{% for t in tools if t.type == 'function' %}{% set f = t.function %}"
        "{{ f.name + f.description }}({% for p in f.parameters.properties.values() %}"
        "{{ p.description + '' }}{% endfor %}){% endfor %}"
    )
    assert prompt(template + TURNS, [ASK], tools=[tool]) == "weather()<user>Cold?"


@pytest.mark.parametrize(
    ("levels", "expected"),
    [
        (["low", "medium", "xhigh"], {"minimal": "low", "high": "xhigh", "medium": "medium"}),
        (["none", "high"], {"none": "none", "minimal": "high", "max": "high"}),
        (["deep"], {"none": "", "high": ""}),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_has(prompt, levels, expected):
    template = TURNS + (
        f"{{% if reasoning_effort and reasoning_effort not in {levels} %}}"
        "{{ raise_exception('no such effort') }}{% endif %}|{{ reasoning_effort }}"
    )
    for asked, level in expected.items():
        effort = {"reasoning_effort": asked}
        assert prompt(template, [ASK], **effort).endswith(f"|{level}")
        assert prompt(template, [ASK], chat_template_kwargs=effort).endswith(f"|{level}")
