"""An agent's next turn begins with the prompt of its last, in every published template."""

import pytest

from ebbtide.chat.formatter import ChatOptions
from ebbtide.config.text import TextSettings
from ebbtide.serving.inputs.chat_plan import ChatPlanner
from ebbtide.tokenizer.tokenizer import Tokenizer
from tests.checkpoints import CHAT_TEMPLATE

HEADER = "x-anthropic-billing-header: cch={};"
TURNS = [{"role": "user", "content": "First."}, {"role": "assistant", "content": "Second."}]
QUESTION = {"role": "user", "content": "Third."}


@pytest.fixture(scope="module")
def plan(tiny_llama):
    planner = ChatPlanner(Tokenizer(tiny_llama), TextSettings())
    return lambda messages, template: planner.plan(messages, ChatOptions(template), True)


def system(*texts):
    return {"role": "system", "content": [{"type": "text", "text": text} for text in texts]}


def test_a_header_leaves_no_trace_however_it_is_sent(plan):
    def prompt(*opening):
        return plan([*opening, QUESTION], CHAT_TEMPLATE).prompt

    expected = prompt(system("Be brief."))
    assert prompt(system(HEADER.format(1), "Be brief.")) == expected
    assert prompt(system(HEADER.format(2)), system("Be brief.")) == expected
    assert prompt({"role": "developer", "content": HEADER.format(3) + "\n\nBe brief."}) == expected
    assert HEADER in prompt({"role": "user", "content": HEADER})


def test_a_later_system_message_stays_in_place(plan, shared_data):
    paths = sorted((shared_data / "models" / "templates").glob("*.jinja"))
    assert paths
    for path in paths:
        template, start = path.read_text(encoding="utf-8"), [system("Be brief."), *TURNS]
        before = plan([*start, QUESTION], template).prompt
        after = plan([*start, system("Be kind."), QUESTION], template).prompt
        assert after.startswith(before[: before.index("Second.")]), path.name
        assert after.index("Second.") < after.index("Be kind.") < after.index("Third."), path.name


def test_a_template_that_gathers_system_messages_gets_only_the_first(plan):
    template = (
        "{% for m in messages if m.role == 'system' %}{{ m.content }}{% endfor %}"
        "{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}"
    )
    messages = [system("Be brief."), *TURNS, system("Be kind."), QUESTION]
    assert plan(messages, template).prompt == "Be brief.First.Second.Be kind.Third."


def test_cache_control_marks_a_checkpoint_and_changes_no_prompt(plan):
    template = "{{ messages | tojson }}"
    plain = plan([system("For all.", "For one."), *TURNS, QUESTION], template)
    opening, mark = system("For all.", "For one."), {"cache_control": {"type": "ephemeral"}}
    opening["content"][0] |= mark
    marked = plan([opening, TURNS[0] | mark, TURNS[1], QUESTION], template)
    assert marked.prompt == plain.prompt
    ends = {plain.prompt.index(text) + len(text) for text in ("For all.", "First.")}
    assert set(marked.checkpoints) - set(plain.checkpoints) == ends
