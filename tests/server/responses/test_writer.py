"""What a model writes, token by token, becomes the same items however it is cut."""

import json
import types

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ebbtide.chat.reply_parser import ReplyForm
from ebbtide.chat.tool_parsers.registry import COMMON_FORMAT
from ebbtide.config.engine import EngineSettings
from ebbtide.config.model import ModelSettings
from ebbtide.request import EngineRequest, Finished
from ebbtide.sampling_params import SamplingParams, Thinking
from ebbtide.server.errors import HttpError
from ebbtide.server.json_pieces import json_parts
from ebbtide.server.openai.responses.items import messages_of
from ebbtide.server.openai.responses.replies import Response
from ebbtide.server.openai.responses.tools import Toolbox
from ebbtide.server.openai.responses.writer import ResponseWriter
from ebbtide.serving.generation import Generation
from ebbtide.serving.memory.budget import RequestBudget
from ebbtide.serving.models import load_text
from ebbtide.serving.output_processor import RequestState
from ebbtide.tokenizer.detokenizer import TokenPieces
from tests.server.responses.streams import events_in, final_response, text_in, without_ids

TOOLS = [
    {"type": "custom", "name": "patch"},
    {"type": "namespace", "name": "files", "tools": [{"type": "function", "name": "read"}]},
]
TEXTS = st.text('ab "\\\n\t{}é潮😀\x01', max_size=12)


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


@pytest.fixture(scope="module")
def smol_tokenizer(smol_135m):
    return load_text(EngineSettings(ModelSettings(model=str(smol_135m)))).tokenizer


@pytest.fixture(scope="module")
def write(smol_tokenizer):
    """Gives a stream's events, with `step` tokens to an update, or else the whole response."""
    vocabulary = smol_tokenizer.vocabulary
    pieces = TokenPieces(vocabulary, len(vocabulary.known))
    toolbox = Toolbox()
    toolbox.add("tools", TOOLS)
    form = ReplyForm(Thinking("<think>", "</think>"), COMMON_FORMAT, frozenset(toolbox.names))

    def write(token_ids, step=None, reason="stop", error=None):
        params = SamplingParams(max_tokens=10_000, logprobs=0)
        request = EngineRequest(0, np.array([1], np.int32), params, ())
        state = RequestState(request, None, pieces, 0, form)
        generation = Generation(None, [state], 1, 0)
        generation.account = RequestBudget.fixed().open()
        brief = Response(f"resp_{'0' * 32}", 0, "model")
        writer = ResponseWriter(generation, bool(step), brief, {}, toolbox.names, True, None)
        body = b"".join(writer.first_events())
        for count, token_id in enumerate(token_ids, start=1):
            state.add_token(0, token_id, 0)
            record = np.array([(token_id, -count, 1)], "i4,f4,i4").tobytes()
            state.add_scores(types.SimpleNamespace(choice=0, records=record))
            if step and count % step == 0:
                body += b"".join(writer.chunks(state)) + writer.framing.keep_alive()
        state.end_choice(Finished(0, 0, reason, error))
        if not step:
            return json.loads(b"".join(json_parts(writer.reply())))
        try:
            body += b"".join(writer.chunks(state)) + b"".join(writer.last_events())
        except HttpError as failure:
            body += writer.framing.failure(failure)
        return events_in(body)

    return write


@pytest.fixture(scope="module")
def encode(smol_tokenizer):
    return lambda text: smol_tokenizer.encode(text, add_special_tokens=False)


@given(thought=TEXTS, answer=TEXTS, patch=TEXTS, step=st.integers(1, 9))
@settings(max_examples=60)
def test_items_are_what_was_written_and_can_be_sent_back(
    write, encode, thought, answer, patch, step
):
    thought, answer = f"So {thought}.", f"Now {answer}."
    calls = call("patch", input=patch) + call("files__read", path=patch)
    parts = list(map(encode, ("<think>", thought, "</think>", answer, calls)))
    token_ids = [token_id for part in parts for token_id in part]
    response = final_response(write(token_ids, step))
    assert without_ids(response) == without_ids(write(token_ids))

    reasoning, message, custom, function = response["output"]
    assert list(map(text_in, (reasoning, message, custom))) == [thought, answer, patch]
    assert (function["namespace"], function["name"]) == ("files", "read")
    assert json.loads(function["arguments"]) == {"path": patch}
    assert response["usage"]["output_tokens_details"]["reasoning_tokens"] == len(parts[1])
    first = sum(map(len, parts[:3])) + 1
    scores = message["content"][0]["logprobs"]
    assert [-score["logprob"] for score in scores] == list(range(first, first + len(parts[3])))

    only_packed = reasoning | {"content": None}
    for items in (response["output"], [only_packed, *response["output"][1:]]):
        [turn] = messages_of(items, Toolbox())
        assert (turn["reasoning"], turn["content"]) == (thought, answer)
        assert [each["function"] for each in turn["tool_calls"]] == [
            {"name": "patch", "arguments": {"input": patch}},
            {"name": "files__read", "arguments": function["arguments"]},
        ]


@pytest.mark.parametrize(
    ("arguments", "text"),
    [({"diff": "a"}, "a"), ({"n": 1, "input": "a"}, "a"), ({"n": 1}, '{"n": 1}'), ({}, "")],
)
def test_a_custom_tool_gets_its_text_whatever_the_model_calls_it(write, encode, arguments, text):
    [item] = final_response(write(encode(call("patch", **arguments)), 1))["output"]
    assert item["input"] == text


def test_every_kind_of_event_and_ending_fits_openais_schema(write, encode, validate):
    token_ids = encode(f"<think>Hm</think>Yes{call('patch', input='a')}{call('files__read', a=1)}")
    whole, cut = write(token_ids, 20), write(token_ids[:-10], 20, "length")
    failed = write(token_ids[:8], 4, "error", "out of disk")
    for event in {event["type"]: event for event in (*whole, *cut, *failed)}.values():
        validate(event, "ResponseStreamEvent")
    response = final_response(cut)
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    assert [item["status"] for item in response["output"]] == ["completed"] * 3 + ["incomplete"]
    assert [event["type"] for event in failed[-2:]] == ["error", "response.failed"]
    assert "out of disk" in failed[-1]["response"]["error"]["message"]
    assert write(token_ids, 20, "abort")[-1]["response"]["status"] == "failed"


def test_a_reply_with_no_answer_has_an_empty_message(write, encode):
    output = final_response(write(encode("<think>Hm</think>"), 1))["output"]
    assert [(item["type"], text_in(item)) for item in output] == [
        ("reasoning", "Hm"),
        ("message", ""),
    ]
