"""Replies are split into reasoning, content and calls in the same way however they arrive."""

import itertools
import json
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ebbtide.chat.events import (
    Content,
    Reasoning,
    ToolCallAbandoned,
    ToolCallArguments,
    ToolCallStart,
    joined,
)
from ebbtide.chat.reply_parser import ReplyForm, ReplyParser
from ebbtide.chat.tool_parsers.base import Call
from ebbtide.chat.tool_parsers.deepseek import DeepSeekV3, DeepSeekV31
from ebbtide.chat.tool_parsers.granite import Granite
from ebbtide.chat.tool_parsers.hermes import Hermes
from ebbtide.chat.tool_parsers.llama3 import Llama3
from ebbtide.chat.tool_parsers.mistral import MistralArray, MistralNamed
from ebbtide.chat.tool_parsers.smollm2 import SmolLM2
from ebbtide.outputs import ToolCall
from ebbtide.sampling_params import Thinking

HERMES, LLAMA, MISTRAL = Hermes(), Llama3(), MistralArray()
FORMATS = [HERMES, SmolLM2(), LLAMA, MISTRAL, MistralNamed()]
FORMATS += [Granite(), DeepSeekV3(), DeepSeekV31()]
NAMES = frozenset({"add", "now"})
CLOSED, OPEN = Thinking("<think>", "</think>"), Thinking("<think>", "</think>", is_open=True)
ADD = '{"name": "add", "arguments": {"a": 1}}'
ADDED, NOW = ("add", {"a": 1}), ("now", {})


def read(chunks, tool_parser=None, thinking=None, many=True, types=None):
    return read_as(ReplyForm(thinking, tool_parser, NAMES, many, types or {}), chunks)


def read_as(form, chunks):
    reader = ReplyParser(form)
    events = [event for chunk in chunks[:-1] for event in reader.read(chunk, False)]
    events += reader.read(chunks[-1], True)
    reasoning, content, calls = joined(events)
    assert len({call.id for call in calls}) == len(calls)
    assert calls == streamed_calls(events)
    assert all(call.arguments == respelt(call.arguments) for call in calls)
    return reasoning, content, [(call.name, json.loads(call.arguments)) for call in calls]


def respelt(text):
    return json.dumps(json.loads(text), ensure_ascii=False)


def streamed_calls(events):
    """What a client makes of them that takes no notice of the whole calls."""
    calls = {}
    for event in events:
        if isinstance(event, ToolCallStart):
            calls[event.id] = ToolCall(event.id, event.name, "")
        elif isinstance(event, ToolCallArguments):
            calls[event.id].arguments += event.text
        elif isinstance(event, ToolCallAbandoned):
            unfinished = calls.pop(event.id).arguments
            assert unfinished.startswith("{")
            with pytest.raises(json.JSONDecodeError):
                json.loads(unfinished)
    return list(calls.values())


def read_both_ways(text, *form):
    whole = read([text], *form)
    assert read([*text, ""], *form) == whole
    return whole


@pytest.mark.parametrize(
    ("tool_parser", "text", "content", "calls"),
    [
        (HERMES, f"Wait.\n<tool_call>\n{ADD}\n</tool_call>\n", "Wait.", [ADDED]),
        (HERMES, f"<tool_call>{ADD}</tool_call>\nDone.", "Done.", [ADDED]),
        (HERMES, f"<tool_call>{ADD}<tool_call>{ADD}\n{ADD}</tool_c", "", [ADDED] * 3),
        (HERMES, '<tool_call>{"arguments": "{\\"a\\": 1}", "name": "add"}', "", [ADDED]),
        (HERMES, '<tool_call>{"name": "other"}</tool_call>', "", [("other", {})]),
        (HERMES, f"<tool_call>{{</tool_call><tool_call>{ADD}", "<tool_call>{</tool_call>", [ADDED]),
        (
            HERMES,
            '<tool_call>{"name": "add", "arguments": {"a": "}</tool_call>\n\\""}}</tool_call>',
            "",
            [("add", {"a": '}</tool_call>\n"'})],
        ),
        (SmolLM2(), f'<tool_call>[\n{ADD},\n{{"name": "now"}}\n]</tool_call>', "", [ADDED, NOW]),
        (SmolLM2(), "None fits. <tool_call>[]</tool_call>", "None fits. ", []),
        (LLAMA, '\n{\n  "name": "add", "parameters": {"a": 1}}', "", [ADDED]),
        (LLAMA, f'<|python_tag|>{ADD}; {{"name": "now", "parameters": {{}}}}', "", [ADDED, NOW]),
        (LLAMA, 'So: {"type": "function", "name": "now", "parameters": {}}', "So:", [NOW]),
        (MISTRAL, f'[TOOL_CALLS] [{ADD}, {{"name": "now", "id": "x"}}]', "", [ADDED, NOW]),
        (MISTRAL, 'Hm[TOOL_CALLS]add[ARGS]{"a": 1}[TOOL_CALLS]now{}', "Hm", [ADDED, NOW]),
        (MISTRAL, '[TOOL_CALLS]add[CALL_ID]a1b2c3d4e[ARGS]{"a": 1}', "", [ADDED]),
    ],
)
def test_calls_are_found(tool_parser, text, content, calls):
    assert read_both_ways(text, tool_parser) == ("", content, calls)


@pytest.mark.parametrize(
    ("tool_parser", "text"),
    [
        (HERMES, " a < b <tool_ca"),
        (HERMES, "Write <tool_call> and then JSON.\n"),
        (HERMES, f"<tool_call>{ADD[:-1]}\n</tool_call>"),
        (HERMES, f"<tool_call>{ADD}}}</tool_call>"),
        (HERMES, "<tool_call>{'name': 'add'}</tool_call>"),
        (HERMES, '<tool_call>{"name": 3}</tool_call><tool_call>[1]</tool_call>'),
        (HERMES, '<tool_call>{"name": "add", "arguments": [1]}</tool_call>'),
        (HERMES, '<tool_call>{"name": "add", "arguments": {"a": 1e999}}</tool_call>'),
        (HERMES, '<tool_call>{"name": "add", "arguments": {"a": "\\ud800"}}</tool_call>'),
        (HERMES, '<tool_call>{"name": "add", "arguments": {"a": ' + "[" * 99 + "]" * 99 + "}}"),
        (LLAMA, '{"name": "Ada", "parameters": {}} and {"name": "add"}'),
        (LLAMA, "<|python_tag|>print(1)"),
        (MISTRAL, "[TOOL_CALLS][TOOL_CALLS]add[ARGS][1]"),
    ],
)
def test_broken_calls_are_text(tool_parser, text):
    assert read_both_ways(text, tool_parser) == ("", text, [])


@pytest.mark.parametrize("tool_parser", FORMATS)
def test_a_call_that_is_cut_off_anywhere_is_text_or_complete(tool_parser):
    text = tool_parser.write([Call("add", '{"a": 1}')])
    for end in range(len(text) + 1):
        assert read([text[:end]], tool_parser) in [("", text[:end], []), ("", "", [ADDED])]


def test_only_the_first_call_is_kept_without_parallel_calls():
    text = HERMES.write([Call("add", '{"a": 1}'), Call("now", "{}")])
    assert read_both_ways(text, HERMES, None, False) == ("", "", [ADDED])


@pytest.mark.parametrize(
    ("thinking", "text", "expected"),
    [
        (CLOSED, "\n<think>\nOne.\n\nTwo.\n</think>\n\nYes.\n", ("One.\n\nTwo.", "Yes.\n", [])),
        (CLOSED, " Say <think>so</think>", ("", " Say <think>so</think>", [])),
        (CLOSED, "<think>Cut </thi", ("Cut </thi", "", [])),
        (CLOSED, "<thi", ("", "<thi", [])),
        (OPEN, "Hm.</think>A</think>", ("Hm.", "A</think>", [])),
        (OPEN, "<think>Hm.</think>A", ("Hm.", "A", [])),
        (OPEN, f"<tool_call>{ADD}</think><tool_call>{ADD}", (f"<tool_call>{ADD}", "", [ADDED])),
    ],
)
def test_thinking_is_reasoning(thinking, text, expected):
    assert read_both_ways(text, HERMES, thinking) == expected


def test_text_is_handed_out_as_soon_as_it_cannot_be_a_marker():
    reader = ReplyParser(ReplyForm(CLOSED, HERMES, NAMES))
    assert reader.read("<think>a <", False) == [Reasoning("a")]
    assert reader.read("/think>b <tool", False) == [Content("b")]
    assert reader.read("s", False) == [Content(" <tools")]


@pytest.mark.parametrize("tool_parser", FORMATS)
def test_arguments_are_handed_out_as_they_are_written(tool_parser):
    reader = ReplyParser(ReplyForm(None, tool_parser, NAMES))
    head, tail = tool_parser.write([Call("add", '{"file":"oneCUT"}')]).split("CUT")
    start, first = reader.read(head, False)
    assert (start.name, first) == ("add", ToolCallArguments(start.id, '{"file": "one'))
    assert reader.read("\n\\ud83d", False) == [ToolCallArguments(start.id, "\\n")]
    assert reader.read("\\ude00", False) == [ToolCallArguments(start.id, "😀")]
    assert reader.read(tail, True)[-1] == ToolCall(start.id, "add", '{"file": "one\\n😀"}')


def test_a_call_that_is_cut_off_is_abandoned_with_its_text():
    reader = ReplyParser(ReplyForm(None, HERMES, NAMES))
    text = f"<tool_call>{ADD[:-1]}"
    start, arguments = reader.read(text, False)
    assert arguments.text == '{"a": 1'
    assert reader.read("", True) == [ToolCallAbandoned(start.id, text)]


def test_a_call_that_is_broken_is_abandoned_and_its_text_is_content():
    reader = ReplyParser(ReplyForm(None, HERMES, NAMES))
    text = '<tool_call>{"name": "add"'
    [start] = reader.read(text, False)
    abandoned = [ToolCallArguments(start.id, "{"), ToolCallAbandoned(start.id)]
    assert reader.read("]", False) == [*abandoned, Content(text), Content("]")]


def test_a_call_is_whole_although_the_next_in_its_list_is_cut_off():
    text = f"[TOOL_CALLS][{ADD}, {ADD[:-3]}"
    assert read_both_ways(text, MISTRAL) == ("", ADD[:-3], [ADDED])


FRAGMENTS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<tool", "<|python_tag|>", "add"),
    *("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", ADD, ADD, f"[{ADD}]", '{"name"', "{}"),
    *'{}[]"\\;,< \né',
]


def cut(text, places):
    edges = [0, *sorted(place % (len(text) + 1) for place in places), len(text)]
    return [text[start:end] for start, end in itertools.pairwise(edges)]


@settings(max_examples=150)
@given(
    st.lists(st.sampled_from(FRAGMENTS), min_size=3, max_size=14).map("".join),
    st.lists(st.integers(0, 999), max_size=8),
    st.sampled_from([None, CLOSED, OPEN]),
)
def test_any_text_reads_the_same_however_it_is_cut(text, places, thinking):
    for tool_parser in (None, HERMES, LLAMA, MISTRAL):
        whole = read_both_ways(text, tool_parser, thinking)
        assert read(cut(text, places), tool_parser, thinking) == whole


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | st.sampled_from(FRAGMENTS),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(FRAGMENTS), inner),
    max_leaves=4,
)
CALLS = st.tuples(st.sampled_from(sorted(NAMES)), st.dictionaries(st.sampled_from("aé"), VALUES))


@settings(max_examples=60)
@given(st.lists(CALLS, min_size=1, max_size=3), st.lists(st.integers(0, 999), max_size=8))
def test_any_calls_are_read_back_as_they_were_written(calls, places):
    for tool_parser in FORMATS:
        written = tool_parser.write([Call(name, json.dumps(value)) for name, value in calls])
        chunks = cut(f"<think>Hm.</think>Wait.\n{written}", places)
        assert read(chunks, tool_parser, CLOSED) == ("Hm.", "Wait.", calls)


@pytest.mark.parametrize("tool_parser", [HERMES, LLAMA, MISTRAL])
@pytest.mark.parametrize("unit", [" ", '"a\\', "1, ", '<tool_call>{"name"[TOOL_CALLS]'])
def test_work_grows_no_faster_than_the_text(tool_parser, unit):
    def calls_made(repeats):
        counter = itertools.count()
        chunks = [tool_parser.opening, '{"name": [', *[unit] * repeats]
        sys.setprofile(lambda *_: next(counter))
        try:
            read(chunks, tool_parser)
        finally:
            sys.setprofile(None)
        return next(counter)

    calls_made(1)  # compiles the patterns
    assert calls_made(200) < 4.2 * calls_made(50)
