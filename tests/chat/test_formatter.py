"""Chat templates, against transformers where it has an answer."""

import pytest
from transformers import AutoTokenizer

from ebbtide.chat import sandbox
from ebbtide.chat.formatter import ChatFormatter, ChatOptions
from ebbtide.config.text import TextSettings
from ebbtide.tokenizer.tokenizer import Tokenizer
from ebbtide.types.errors import InvalidRequestError, SettingsError
from tests.checkpoints import copy_checkpoint, edit_json

HI = [{"role": "user", "content": "Hi"}]
CHAT = [
    {"role": "system", "content": "Be <brief> & naïve."},
    {"role": "user", "content": "List:\n\n1. two  3 {{ 4 }}"},
    {"role": "assistant", "content": " Fine, "},
]
TOOLS = [{"type": "function", "function": {"name": "météo", "description": "<b>'z'</b>", "a": 1}}]
TEMPLATES = {
    "whitespace and loop controls": """{{ bos_token }}
    {% for m in messages %}
        {% if m.role == 'system' %}{% continue %}{% endif %}
      {{ loop.index }}/{{ loop.length }} {{ m.content | trim }}{{ eos_token if loop.last }}
        {% if loop.revindex == 0 %}{% break %}{% endif %}
    {% endfor %}\n""",
    "json": "{{ tools | tojson }}{{ tools[0] | tojson(indent=2) }}{{ messages[-1].content }}",
    "generation": "{% set x = 1 %}{% for m in messages %}{% generation %}{% set x = 2 %}"
    "{{ m.content }}{% endgeneration %}{{ x }}{% endfor %}",
    "macros and state": "{% macro say(m) %}[{{ m.role ~ ':' ~ m.content }}]{% endmacro %}"
    "{% set ns = namespace(text='') %}{% for m in messages[::-1] | reverse if m.content %}"
    "{% set ns.text = ns.text + say(m) %}{% endfor %}{{ ns.text }}{{ '-' * 2 ** 2 }}",
    "blocks and filters": "{% set a | upper %}x{% endset %}{% filter trim | indent(2) %} {{ a }}\n"
    "y {% endfilter %}{{ messages | map(attribute='content') | join('|') }}{{ 'a'.center(5) }}"
    "{% for x in [[1], 2] recursive %}{{ loop(x) if x is iterable else x }}{% endfor %}",
    "variables": "{{ mood }}{{ unset is defined }}{{ documents }}{{ strftime_now('%Y') | length }}"
    "{{ messages[-1]['content'] }}{{ add_generation_prompt }}",
}


@pytest.fixture(scope="module")
def pair(smol_135m):
    return Tokenizer(smol_135m), AutoTokenizer.from_pretrained(smol_135m)


def render(template, messages=HI, **options):
    return ChatFormatter({"default": template}, {}).render(messages, ChatOptions(**options))


@pytest.mark.parametrize("name", [None, *TEMPLATES])
@pytest.mark.parametrize("ending", ["add_generation_prompt", "continue_final_message"])
def test_text_and_ids_equal_transformers(pair, name, ending):
    options = {"chat_template": TEMPLATES.get(name), "tools": TOOLS, "mood": "calm", ending: True}
    for tokenize in (False, True):
        ours, theirs = (
            one.apply_chat_template(CHAT, tokenize=tokenize, return_dict=False, **options)
            for one in pair
        )
        assert ours == theirs


@pytest.mark.parametrize("role", ["system", "user", "assistant", "tool"])
def test_text_parts_give_the_same_prompt_as_a_string(pair, role):
    def prompt(content):
        return pair[0].apply_chat_template([{"role": role, "content": content}])

    assert prompt([{"type": "text", "text": "Name a fruit"}]) == prompt("Name a fruit")
    assert prompt([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]) == prompt("a\nb")


def test_template_that_reads_only_parts_gets_parts():
    template = (
        "{% for m in messages %}{% for p in m.content %}<{{ p.text }}>{% endfor %}{% endfor %}"
    )
    assert render(template) == "<Hi>"


@pytest.mark.parametrize("content", [{}, {"content": None}])
def test_assistant_turn_with_only_tool_calls(pair, content):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}
    messages = [
        *HI,
        {"role": "assistant", "tool_calls": [call], **content},
        {"role": "tool", "tool_call_id": "1", "content": "sunny"},
    ]
    text = pair[0].apply_chat_template(messages, tokenize=False)
    assert "<|im_start|>assistant\n<|im_end|>\n<|im_start|>tool\nsunny" in text
    assert render("{{ messages[1].tool_calls[0].function.arguments.x }}", messages) == "1"
    assert call["function"]["arguments"] == '{"x": 1}'


def test_message_returned_by_the_openai_package_can_be_sent_back():
    from openai.types.chat import ChatCompletionMessage

    reply = ChatCompletionMessage(role="assistant", content="Yes", tool_calls=[])
    assert render("{{ messages[0] | tojson(sort_keys=true) }}", [reply]) == (
        '{"content": "Yes", "role": "assistant"}'
    )


def test_developer_is_system_to_a_template_that_does_not_know_it():
    messages = [{"role": "developer", "content": "x"}]
    assert render("{{ messages[0].role }}", messages) == "system"
    assert render("{{ messages[0].role == 'developer' }}", messages) == "True"


def nested(depth):
    return [nested(depth - 1)] if depth else []


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([], "empty"),
        ("Hi", "must be a list"),
        (["Hi"], r"messages\[0\] must be an object"),
        ([{"content": "Hi"}], "role"),
        ([{"role": "user", "contnet": "Hi"}], "'contnet' and no content"),
        ([{"role": "user", "content": 3}], "content must be"),
        ([{"role": "user", "content": "\udc00"}], "surrogate"),
        ([{"role": "user", "content": [{"type": "text", "value": "Hi"}]}], "part with no text"),
        ([{"role": "user", "content": [{"image_url": "a.png"}]}], "'image_url'"),
        ([{"role": "user", "content": "Hi", "images": ["AAAA"]}], "'images'"),
        ([{"role": "user", "content": "Hi", "experimental_attachments": [{}]}], "attachments"),
        ([{"role": "user", "content": "Hi", "parts": [{"type": "file"}]}], r"parts\[0\] has type"),
        ([{"role": "assistant", "audio": {"id": "a"}}], "'audio'"),
        ([{"role": "tool", "content": [{"type": "input_image"}]}], "input_image"),
        ([{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}], "image_url"),
        ([{"role": "user", "content": "", "extra": nested(100)}], "nested"),
        ([{"role": "user", "content": "", "extra": print}], "made of strings"),
        ([{"role": "assistant", "tool_calls": [3]}], r"tool_calls\[0\] must be an object"),
    ],
)
def test_wrong_messages_are_refused_by_name(messages, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        render("{{ messages }}", messages)


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ raise_exception('Roles must\nalternate') }}", "Roles must alternate"),
        ("{% if %}", "not valid Jinja at line 1"),
        ("{{ 1 | nothing }}", "nothing"),
        ("{{ 1 / 0 }}", "division by zero"),
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{{ messages[0].pop('role') }}", "unsafe"),
        ("{{ messages[0].get.__self__.clear() }}", "unsafe"),
        ("{{ namespace(a=1)._Namespace__attrs.a }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'config.json' %}", "loader"),
        ("{{ " + "(" * 5000 + " }}", "not valid Jinja"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        (
            "{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}",
            "ran",
        ),
        ("{% macro f(n) %}{{ n and f(n - 1) + f(n - 1) or '' }}{% endmacro %}{{ f(50) }}", "ran"),
        ("{{ 'a' * 10 ** 12 }}", "longer"),
        ("{{ 9 ** (9 ** 9) }}", "bits"),
        ("{{ 'a' | center(99999999999) }}", "width"),
        ("{{ 'a'.zfill(99999999999) }}", "width"),
        ("{% set a = 'a' * 999999 %}{% for i in range(99999) %}{{ a }}{% endfor %}", "longer"),
        (
            "{% set n = namespace(s='a') %}{% for i in range(99) %}{% set n.s = n.s ~ n.s %}"
            "{% endfor %}",
            "longer",
        ),
    ],
    ids=lambda value: value[:30],
)
def test_template_that_raises_or_runs_away_is_a_request_error(template, cause, monkeypatch):
    if cause == "ran":
        monkeypatch.setattr(sandbox, "MAX_CPU_SECONDS", 0.05)
    with pytest.raises(InvalidRequestError, match=cause) as caught:
        render(template)
    assert "\n" not in str(caught.value)


def test_continuing_excludes_a_generation_prompt():
    with pytest.raises(InvalidRequestError, match="both true"):
        render("{{ messages[0].content }}", continue_final_message=True)


def test_named_templates_and_files_are_chosen_as_transformers_does(tiny_llama, tmp_path):
    def answers(tokenizer):
        choices = [{}, {"tools": TOOLS}, {"chat_template": "tool_use"}]
        return [tokenizer.apply_chat_template(HI, tokenize=False, **one) for one in choices]

    named = [{"name": name, "template": "{{ '" + name + "' }}"} for name in ("default", "tool_use")]
    edit_json(copy_checkpoint(tiny_llama, tmp_path) / "tokenizer_config.json", chat_template=named)
    assert answers(Tokenizer(tmp_path)) == ["default", "tool_use", "tool_use"]

    (tmp_path / "chat_template.jinja").write_text("{{ 'file' }}\n")
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates" / "tool_use.jinja").write_text("{{ 'tools' }}")
    assert answers(Tokenizer(tmp_path)) == answers(AutoTokenizer.from_pretrained(tmp_path))


@pytest.mark.parametrize("encoding", [None, "utf-8", "utf-8-sig", "utf-16"])
def test_chat_template_setting_is_text_or_a_file_saved_any_way(tiny_llama, tmp_path, encoding):
    setting = "é {{ a }}\n{{ b }}\n"
    if encoding:
        (tmp_path / "t.jinja").write_text(setting, encoding=encoding, newline="\r\n")
        setting = str(tmp_path / "t.jinja")
    settings = TextSettings(chat_template=setting, default_chat_template_kwargs={"a": 1, "b": 2})
    assert Tokenizer(tiny_llama, settings).apply_chat_template(HI, tokenize=False, b=3) == "é 1\n3"


@pytest.mark.parametrize(
    ("setting", "cause"), [("missing.jinja", "neither a file"), ("{% for %}", "not valid Jinja")]
)
def test_wrong_chat_template_setting_is_refused_at_start(tiny_llama, setting, cause):
    with pytest.raises(SettingsError, match=cause):
        Tokenizer(tiny_llama, TextSettings(chat_template=setting))


def test_blank_lines_at_the_end_of_a_template_file_are_pointed_out(tiny_llama, tmp_path, caplog):
    for ending, is_pointed_out in (("\n", False), ("\n\n", True)):
        (tmp_path / "t.jinja").write_text("{{ 1 }}" + ending)
        Tokenizer(tiny_llama, TextSettings(chat_template=str(tmp_path / "t.jinja")))
        assert ("blank lines" in caplog.text) == is_pointed_out


def test_model_without_a_template_says_what_to_do():
    with pytest.raises(InvalidRequestError, match="--chat-template"):
        ChatFormatter({}, {}).render(HI, ChatOptions())
