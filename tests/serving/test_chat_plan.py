"""Tools and thinking reach the prompt, and the reply is held to the model's own format."""

import json
import pickle
import tracemalloc

import pytest

from ebbtide.chat.formatter import ChatOptions
from ebbtide.config.text import TextSettings
from ebbtide.serving.inputs.chat_plan import ChatPlanner
from ebbtide.tokenizer.tokenizer import Tokenizer
from ebbtide.types.errors import InvalidRequestError
from tests.checkpoints import CHAT_TEMPLATE

# These templates do with Jinja what their families' do, in other words.
QWEN = """
{%- set state = namespace(last_question=0) %}
{%- for message in messages[::-1] if message.role == 'user' and not state.last_question %}
  {%- set state.last_question = messages.index(message) %}
{%- endfor %}
{%- for tool in tools or [] %}{{ tool | tojson }}
{% endfor %}
{%- for message in messages %}
  {{- '<|im_start|>' ~ message.role ~ '\\n' }}
  {%- if loop.index0 > state.last_question and message.reasoning_content is string %}
    {{- '<think>' + message.reasoning_content.strip('\\n') + '</think>' }}
  {%- endif %}
  {{- message.content.split('</think>')[-1].lstrip() }}
  {%- for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>
  {%- endfor %}
{%- endfor %}
{{- '<|im_start|>assistant\\n' }}
{%- if enable_thinking is false %}{{ '<think>\\n\\n</think>\\n\\n' }}{% endif %}"""
LLAMA = """
{{- bos_token }}{% if tools is not none %}{{ tools | tojson(indent=4) }}{% endif %}
{%- for message in messages %}
  {{- '<|start_header_id|>' + {'tool': 'ipython'}.get(message.role, message.role) }}
  {%- if 'tool_calls' not in message %}{{ message.content | trim | tojson }}
  {%- elif message.tool_calls | length > 1 %}{{ raise_exception('one call at a time') }}
  {%- else %}{% for key, value in message.tool_calls[0].function.arguments | items %}
    {{- key }}={{ value }}{% endfor %}
  {%- endif %}
{%- endfor %}"""
MISTRAL = """
{%- set questions = messages | selectattr('role', 'equalto', 'user') | list %}
{%- for message in messages %}
  {%- if tools and message == questions[-1] %}
    {{- tools | map(attribute='function') | list | tojson }}
  {%- endif %}
  {%- for call in message.tool_calls | default([]) %}
    {%- if call.id | length != 9 %}{{ raise_exception('an id has nine characters') }}{% endif %}
    {{- '[TOOL_CALLS]' + (call.function | tojson)[:-1] + ' #' + call.id }}
  {%- else %}{{ message.content | string }} #{{ message.tool_call_id }}{% endfor %}
{%- endfor %}"""
GEMMA = """
{%- for message in messages %}
  {%- if (message.role == 'user') is not sameas (loop.index is odd) %}
    {{- raise_exception('turns must swap') }}
  {%- endif %}<turn>{{ message.content | trim }}
{%- endfor %}"""
SMOL3 = """
{%- set system = messages[0].content if messages[0].role == 'system' else 'I am named SmolLM' %}
{{- system | replace('/no_think', '') | replace('/system_override', '') }}
{%- if tools and '/system_override' not in system %}{{ tools | string }} <tool_call>{% endif %}
{%- for message in messages if message.role != 'system' %}<turn>{{ message.content }}{% endfor %}
{%- if '/no_think' in system or enable_thinking is false %}{{ '<think>\\n\\n</think>\\n' }}
{%- endif %}"""
PHI = "{% for m in messages if m.role != 'tool' %}<{{ m.role }}>{{ m.content }}{% endfor %}"
OLD_LFM = '{{ "List of tools: [" }}{{ tools | tojson }}' + CHAT_TEMPLATE
SMOL = "{# named SmolLM #}" + CHAT_TEMPLATE
THINKER = CHAT_TEMPLATE + "{{ '<think>\\n' }}"

PLACE = {"$defs": {"City": {"enum": ["Köln", "Oslo"]}}, "required": ["city"]}
PLACE["properties"] = {"city": {"$ref": "#/$defs/City"}}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": PLACE}}
CLOCK = {"type": "function", "function": {"name": "clock", "description": "<b>'Now'</b>"}}
TOOLS = [WEATHER, CLOCK]
QUESTION = [{"role": "user", "content": "Is it cold? <think>"}]


def history(*ids, as_text=True):
    def call(call_id):
        arguments = {"city": f"Köln {call_id}"}
        arguments = json.dumps(arguments) if as_text else arguments
        return {"id": call_id, "function": {"name": "weather", "arguments": arguments}}

    turn = {"role": "assistant", "content": "", "reasoning_content": "\nHm.\n"}
    results = [{"role": "tool", "tool_call_id": each, "content": f"rain {each}"} for each in ids]
    return [*QUESTION, turn | {"tool_calls": list(map(call, ids))}, *results]


@pytest.fixture(scope="module")
def plan(tiny_llama):
    tokenizer = Tokenizer(tiny_llama)

    def plan(template, messages=QUESTION, settings=None, **options):
        planner = ChatPlanner(tokenizer, TextSettings(**settings or {}))
        return planner.plan(messages, ChatOptions(template, **options))

    return plan


@pytest.mark.parametrize("template", [QWEN, LLAMA, MISTRAL])
def test_tools_and_results_render_as_in_transformers(plan, tiny_llama, template):
    from transformers import AutoTokenizer

    expected = AutoTokenizer.from_pretrained(tiny_llama).apply_chat_template(
        history("abcdefghi", as_text=False),
        tools=TOOLS,
        chat_template=template,
        add_generation_prompt=True,
        tokenize=False,
    )
    assert "'Now'" in expected
    assert "rain" in expected
    assert plan(template, history("abcdefghi"), tools=TOOLS).prompt == expected


@pytest.mark.parametrize(
    ("template", "parser", "expected"),
    [
        (QWEN, "auto", "Hermes"),
        (LLAMA, "auto", "Llama3"),
        (MISTRAL, "auto", "MistralArray"),
        (MISTRAL + "[ARGS]", "mistral", "MistralNamed"),
        (SMOL, "auto", "SmolLM2"),
        (GEMMA, "auto", "Hermes"),
        (QWEN, "llama3_json", "Llama3"),
        (QWEN + "<function=", "auto", "NoneType"),
        (QWEN + "<function= <parameter=", "auto", "QwenXml"),
        (QWEN, "qwen3_coder", "QwenXml"),
        (QWEN, "granite4", "Hermes"),
        (LLAMA + "[func_name1(params_name1=params_value1)]", "auto", "Pythonic"),
        (QWEN, "pythonic", "Pythonic"),
        (OLD_LFM, "pythonic", "Lfm2"),
        (OLD_LFM, "auto", "Lfm2"),
    ],
)
def test_the_format_follows_the_template_unless_it_is_named(plan, template, parser, expected):
    chat = plan(template, settings={"tool_call_parser": parser}, tools=TOOLS)
    assert type(chat.form.tool_parser).__name__ == expected
    assert chat.form.tool_names


@pytest.mark.parametrize("system", ["Be brief.", "/no_think", "Be brief. /system_override"])
def test_smollm3s_switches_keep_its_tools_and_decide_its_thinking(plan, system):
    chat = plan(SMOL3, [{"role": "system", "content": system}, *history("a")], tools=TOOLS)
    assert type(chat.form.tool_parser).__name__ == "Hermes"
    assert chat.prompt.count("clock") == 1
    assert '{"name": "weather", "arguments": {"city": "Köln a"}}' in chat.prompt
    assert "rain a" in chat.prompt
    assert (chat.form.thinking is None) == (system == "/no_think")


@pytest.mark.parametrize("template", [SMOL, GEMMA])
def test_a_template_without_tools_still_shows_tools_calls_and_results(plan, template, caplog):
    prompt = plan(template, history("a", "b"), tools=TOOLS).prompt
    assert json.dumps(TOOLS, ensure_ascii=False) in prompt
    assert all(f'"Köln {each}"' in prompt and f"rain {each}" in prompt for each in "ab")
    assert "no place for tools" in caplog.text


@pytest.mark.parametrize("template", [GEMMA, PHI])
@pytest.mark.parametrize("tools", [TOOLS, None])
def test_results_reach_the_model_without_tools_and_before_a_question(plan, template, tools):
    messages = [*history("a"), {"role": "user", "content": "And now?"}]
    prompt = plan(template, messages, tools=tools).prompt
    assert prompt.index("Köln a") < prompt.index("rain a") < prompt.index("And now?")


def test_a_system_message_that_teaches_the_tools_is_left_alone(plan):
    messages = [{"role": "system", "content": "Put weather or clock in <tool_call>."}, *QUESTION]
    assert plan(SMOL, messages, tools=TOOLS).prompt == plan(SMOL, messages).prompt


def test_histories_that_a_familys_template_refuses_are_restated(plan):
    prompt = plan(LLAMA, history("a", "b")).prompt
    places = [prompt.index(text) for text in ("Köln a", "rain a", "Köln b", "rain b")]
    assert places == sorted(places)
    _, _, call_id, result_id = plan(MISTRAL, history("call_0123456789")).prompt.split(" #")
    assert len(result_id) == 9
    assert call_id.startswith(result_id)


def test_an_lfm2_template_that_writes_no_calls_gets_them_as_the_model_wrote_them(plan):
    prompt = plan(OLD_LFM, history("a"), tools=TOOLS).prompt
    assert 'assistant\n<|tool_call_start|>[weather(city="Köln a")]<|tool_call_end|><' in prompt
    assert "<|im_start|>tool\nrain a<" in prompt


def test_a_reply_form_counts_its_bytes_and_keeps_nothing_else_of_the_schemas(plan):
    def form(description):
        texts = [str(number) for number in range(1000)]
        listed = {f"key {n}": {"enum": [None, *texts], "title": description} for n in range(20)}
        tools = function(parameters={"properties": listed})
        return plan(QWEN, settings={"tool_call_parser": "qwen3_xml"}, tools=tools).form

    small, large = form(""), form("long" * 1000)
    pickled = pickle.dumps(large.parameter_types)
    tracemalloc.start()
    try:
        copy = pickle.loads(pickled)
        measured, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert copy == small.parameter_types
    assert measured <= large.num_bytes == small.num_bytes < 20 * 8000


def test_what_openais_client_adds_to_a_call_stays_out_of_the_prompt(plan):
    messages = history("abcdefghi")
    expected = plan(MISTRAL, messages).prompt
    messages[1]["tool_calls"][0]["function"]["parsed_arguments"] = {"city": "Köln"}
    assert plan(MISTRAL, messages).prompt == expected


def test_tool_choice_none_reads_no_calls(plan):
    chat = plan(MISTRAL, tools=TOOLS, tool_choice="none")
    assert "weather" in chat.prompt
    assert not chat.form.markers
    settings = {"exclude_tools_when_tool_choice_none": True}
    assert (
        "weather" not in plan(MISTRAL, QUESTION, settings, tools=TOOLS, tool_choice="none").prompt
    )


def test_the_prompt_decides_whether_thinking_is_open(plan):
    def is_open(template, *arguments, **options):
        thinking = plan(template, *arguments, **options).form.thinking
        return thinking and thinking.is_open

    assert is_open(QWEN) is False
    assert is_open(THINKER) is True
    assert is_open(SMOL) is None
    assert is_open(SMOL, settings={"reasoning_parser": "qwen3"}) is False
    assert is_open(THINKER, settings={"reasoning_parser": "none"}) is None
    assert is_open(QWEN, chat_template_kwargs={"enable_thinking": False}) is None
    assert is_open(QWEN, reasoning_effort="none") is None
    continues = {"continue_final_message": True, "add_generation_prompt": False}
    for begun, expected in (("<think>So", True), ("<think>So</think>It", None), ("It", None)):
        messages = [*QUESTION, {"role": "assistant", "content": begun}]
        assert is_open(THINKER, messages, **continues) is expected


def function(**fields):
    return [{"type": "function", "function": {"name": "f", **fields}}]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tools": [{"type": "custom"}]}, r"tools\[0\].type"),
        ({"tools": [{"type": "function"}]}, r"tools\[0\].function.name"),
        ({"tools": function(name=" ")}, "printable"),
        ({"tools": function(parameters="{}")}, "parameters must be a JSON schema"),
        ({"tools": function(strict="very")}, "strict must be true or false"),
        ({"tool_choice": "required"}, "there are no tools"),
        ({"tools": TOOLS, "tool_choice": "any"}, "none, auto, required"),
        ({"tools": TOOLS, "tool_choice": function()[0]}, "'f', which is not in tools"),
        ({"tools": TOOLS, "settings": {"enable_auto_tool_choice": False}}, "--no-enable-auto"),
        ({"reasoning_effort": "some"}, "one of none"),
    ],
)
def test_a_wrong_offer_is_refused_with_its_cause(plan, options, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        plan(THINKER, **options)
