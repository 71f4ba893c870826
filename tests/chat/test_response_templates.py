"""A checkpoint's `response_template` reads replies as transformers does, while they stream."""

import itertools
import json
import random
import sys

import pytest
from transformers.utils.chat_parsing import parse_response

from ebbtide.chat.events import ToolCallArguments, joined
from ebbtide.chat.reply_parser import ReplyParser
from ebbtide.chat.tool_parsers.base import Call
from ebbtide.sampling_params import StructuredOutputsParams
from ebbtide.types.errors import InvalidRequestError
from tests.chat.declared import ARGUMENTS, JSON, SHAPES, UNUSUAL, USUAL, named, template
from tests.chat.formats import template_of, tools_of, write_marked_checkpoint
from tests.chat.test_formats import ADD, Model, read
from tests.chat.test_reply_parser import read_as
from tests.checkpoints import CHAT_TEMPLATE
from tests.structured.schemas import DIGIT, WORD, record

UNKNOWN = "{{ tools }}" + CHAT_TEMPLATE
ADDED = ("add", ARGUMENTS)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Model(write_marked_checkpoint(tmp_path_factory.mktemp("declared")))


@pytest.fixture
def plan(model):
    def plan(declared, chat_template=UNKNOWN, *arguments, **options):
        model.tokenizer.response_template = declared
        return model.plan(chat_template, *arguments, **options)

    return plan


def by_transformers(declared, text, prompt):
    message = parse_response(text, declared, prefix=prompt, tools=tools_of(add=ADD))
    calls = [call["function"] for call in message.get("tool_calls", [])]
    calls = [(call["name"], call["arguments"]) for call in calls]
    return message.get("thinking", ""), message.get("content", ""), calls


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("ending", ["", "<plan>\n", "<plan></plan>\n", "<pl"])
def test_a_reply_is_read_as_transformers_reads_it(plan, shape, ending):
    declared, text = SHAPES[shape]
    text = text.replace("</run>\n<run", "</run><run")  # there the space would replace the content
    text = text.replace("</run add>\n", "</run add>")
    if "</plan>" in ending:
        text = text.partition("</plan>")[2]
    elif ending:
        text = "<plan>".removeprefix(ending.strip()) + text.removeprefix("<plan>")
    chat = plan(declared, ending=ending)
    expected = by_transformers(declared, text, chat.prompt)
    assert expected[1:] == ("Wait.", [ADDED] * 2)
    if (shape, ending) != ("thinking from the start", "<pl"):  # the prompt's text is not repeated
        assert read(chat.form, text)[1:] == expected[1:]
        assert read(chat.form, text)[0] == expected[0].removeprefix("<plan>").strip()


@pytest.mark.parametrize("shape", USUAL)
def test_arguments_are_handed_out_as_they_are_written(plan, shape):
    declared, text = USUAL[shape]
    reader = ReplyParser(plan(declared).form)
    *_, start, arguments = reader.read(text.partition("say ")[0] + "say", False)
    assert (start.name, arguments.text) == ("add", '{"a": 1, "s": "say')
    assert reader.read(" more", False) == [ToolCallArguments(start.id, " more")]


@pytest.mark.parametrize("shape", SHAPES)
def test_a_call_that_is_cut_off_anywhere_is_whole_or_no_call(plan, shape):
    declared, text = SHAPES[shape]
    form = plan(declared).form
    for end in range(text.index("<run"), len(text), 3):
        assert all(call == ADDED for call in read_as(form, [text[:end]])[2])


def test_an_end_token_closes_a_region_as_its_marker_would(plan):
    declared, text = SHAPES["tags"]
    form, text = plan(declared).form, text.partition("</run>")[0]
    assert len(joined(ReplyParser(form).read(text, True, ends_turn=True))[2]) == 1
    assert not joined(ReplyParser(form).read(text[:-4], True, ends_turn=True))[2]


@pytest.mark.parametrize("shape", SHAPES)
def test_any_text_reads_the_same_however_it_is_cut(plan, shape):
    declared, reply = SHAPES[shape]
    reply = reply.partition("</run>\n")[0].removesuffix("</run>") + "</run>"  # one region
    form, rng = plan(declared).form, random.Random(0)
    fragments = ["<run", "</run>", "<plan>", "</plan>", "</arg>", "<say>", "«", *'{}[]", \n']
    for _ in range(6):
        place = rng.randrange(len(reply))
        read(form, reply[:place] + rng.choice(fragments) + reply[place + rng.choice((0, 7)) :])


@pytest.mark.parametrize("shape", USUAL)
def test_a_grammar_holds_calls_in_the_declared_format(model, plan, shape):
    tools = tools_of(strict=True, add=record(a=DIGIT, s=WORD))
    lead = "</plan>" if shape == "thinking from the start" else "<plan>Hm.</plan>"
    for choice in ("required", "auto"):
        chat = plan(USUAL[shape][0], UNKNOWN, tools, tool_choice=choice)
        takes = model.takes(chat)
        good, bad = ([Call("add", json.dumps({"a": a, "s": " 5"}))] * 2 for a in (1, 10))
        text = lead + chat.form.tool_parser.write(good)
        assert "<run" in text
        assert takes(text)
        assert not takes(lead + chat.form.tool_parser.write(bad))
        assert read(chat.form, text)[2] == [("add", {"a": 1, "s": " 5"})] * 2


def test_an_answer_is_held_within_its_markers(model, plan):
    asked = StructuredOutputsParams(choice=["yes"])
    takes = model.takes(plan(USUAL["answer in markers"][0], UNKNOWN, []), asked)
    assert [takes(each) for each in ("<say>yes", "<plan>No</plan><say>yes", "yes")] == [1, 1, 0]


@pytest.mark.parametrize("shape", UNUSUAL)
def test_calls_that_no_grammar_can_write_are_required_as_json(model, plan, shape):
    declared, _ = UNUSUAL[shape]
    form = plan(declared, tool_choice="required").form
    text = f'<plan>Hm.</plan><tool_call>{{"name": "add", "arguments": {JSON}}}</tool_call>'
    assert read(form, text) == ("Hm.", "", [ADDED])
    with pytest.raises(InvalidRequestError, match="No grammar can be made"):
        model.takes(plan(declared, UNKNOWN, tools_of(strict=True, add=ADD)))


def test_a_format_of_our_own_is_kept_only_if_the_template_describes_it(plan):
    from transformers.cli.serving.utils import _RESPONSE_TEMPLATE_FALLBACKS as published

    families = {"qwen2": "hermes", "qwen3_5": "qwen xml", "gemma4": "gemma4"}
    for model_types, declared in published.items():
        signs = template_of(families[model_types[0]]) + "{# </think> #}" * (
            "qwen" in model_types[0]
        )
        own = plan(None, signs).form
        assert plan(declared, signs).form.tool_parser is own.tool_parser
        assert plan(template(), signs).form.tool_parser is not own.tool_parser
        text = own.tool_parser.write([Call("add", JSON)])
        assert read(plan(declared).form, text) == ("", "", [ADDED])


def test_a_named_parser_takes_over_its_own_part(plan):
    call = f'<tool_call>{{"name": "add", "arguments": {JSON}}}</tool_call>'
    form = plan(template(), settings={"tool_call_parser": "hermes"}).form
    assert read(form, f"<plan>Hm.</plan>{call}") == ("Hm.", "", [ADDED])
    form = plan(template(), settings={"reasoning_parser": "qwen3"}).form
    assert read(form, named(JSON).replace("plan", "think")) == ("Hm.", "Wait.", [ADDED] * 2)


@pytest.mark.parametrize(
    ("declared", "cause"),
    [
        ("text", "not an object"),
        (template() | {"version": 2}, "version is 2"),
        (template("yaml"), "'yaml' is not known"),
        (template(retries=1), "'retries', which is not known"),
        (template(open_pattern="(?P<name>"), "is not taken"),
        (template(open_pattern="(?R)"), "is not taken"),
        (template(open_pattern="((a{999}){999}){999}"), "repeats too much"),
        (template(open_pattern="(" * 40 + "a" + ")+" * 40), "repeats too much"),
    ],
)
def test_a_template_that_cannot_be_used_gets_a_notice(plan, caplog, declared, cause):
    form = plan(declared, template_of("hermes")).form
    assert type(form.tool_parser).__name__ == "Hermes"
    assert cause in caplog.text


def test_a_pattern_that_runs_away_costs_a_reply_only_its_parsing(plan, caplog):
    form = plan(template(open_pattern=r"(?P<name>(a|a\w?|\w)+)+\2(?=b)!")).form
    text = "a" * 400 + "! " + "a" * 400
    assert read_as(form, [text[:401], text[401:]]) == ("", text, [])
    assert "took too long" in caplog.text


@pytest.mark.parametrize("start", ["<run name=add><arg s>", "<run ", "<plan>"])
def test_work_grows_no_faster_than_the_text(plan, start):
    form = plan(SHAPES["tags"][0]).form

    def characters_searched(repeats):
        counts = []

        def count(frame, event, _):
            if event == "call" and frame.f_code.co_name == "run":
                _, at, end = frame.f_locals.get("arguments", ("", 0, 0))
                counts.append(end - at)

        sys.setprofile(count)
        try:
            read_as(form, [start, *itertools.repeat("some more words " * 4, repeats)])
        finally:
            sys.setprofile(None)
        return sum(counts)

    assert 0 < characters_searched(200) < 4.5 * characters_searched(50)
