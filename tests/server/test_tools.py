"""Tool calls and reasoning over HTTP, as OpenAI's client and schemas expect them."""

import json
from types import SimpleNamespace

import jsonschema
import numpy as np
import openai
import pytest

from ebbtide.chat.reply_parser import ReplyForm
from ebbtide.chat.tool_parsers.hermes import Hermes
from ebbtide.config.server import ServerSettings
from ebbtide.request import EngineRequest, Vocabulary
from ebbtide.sampling_params import SamplingParams, Thinking
from ebbtide.server.openai.requests import ChatRequest, GenerationRequest, TokenizeRequest
from ebbtide.server.openai.writers import ChatWriter
from ebbtide.serving.generation import Generation
from ebbtide.serving.output_processor import RequestState
from ebbtide.tokenizer.detokenizer import TokenPieces
from tests.checkpoints import CHAT_TEMPLATE
from tests.structured.schemas import DIGIT, FLAG, record

PLACE = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "get_weather", "parameters": PLACE}}]
NAMED = {"type": "function", "function": {"name": "get_weather"}}


def test_a_round_trip_with_a_real_model(server):
    messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
    fields = {"model": "smol", "messages": messages, "tools": TOOLS, "temperature": 0}
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
        with client.chat.completions.stream(**fields, tool_choice=NAMED, max_tokens=60) as stream:
            [choice] = stream.get_final_completion().choices
        [call] = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
        assert call.function.name == "get_weather"
        assert json.loads(call.function.arguments) == {"city": "Oslo"}

        result = {"role": "tool", "tool_call_id": call.id, "content": "It is 17 degrees in Oslo."}
        messages += [choice.message, result]
        answer = client.chat.completions.create(**fields, max_tokens=24)
    assert "17" in answer.choices[0].message.content


def test_calls_fit_openais_schemas_and_a_stream_joins_to_the_whole(server, validate):
    fields = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
    fields |= {"n": 2, "temperature": 1, "seed": 1, "max_tokens": 200, "logprobs": True}
    whole = server.chat(**fields).json
    validate(whole, "CreateChatCompletionResponse")
    chunks = server.chat(**fields, stream=True).chunks
    for chunk in chunks:
        validate(chunk, "CreateChatCompletionStreamResponse")
    for choice in whole["choices"]:
        parts = [c["choices"][0] for c in chunks if c["choices"][0]["index"] == choice["index"]]
        pieces = [call for part in parts for call in part["delta"].get("tool_calls", [])]
        [call] = choice["message"]["tool_calls"]
        assert {piece["index"] for piece in pieces} == {0}
        assert [piece["function"].get("name") for piece in pieces][:2] == ["get_weather", None]
        arguments = "".join(piece["function"]["arguments"] for piece in pieces)
        assert arguments == call["function"]["arguments"]
        assert parts[-1]["finish_reason"] == choice["finish_reason"] == "tool_calls"
    counted = server.post(
        "/tokenize",
        {"model": "tiny", "messages": [{"role": "user", "content": "Hello"}], "tools": TOOLS},
    )
    assert counted.json["count"] == whole["usage"]["prompt_tokens"]


@pytest.mark.parametrize("signs", ["<tool_call><function=<parameter=", "<|tool_call_start|>"])
def test_a_named_call_in_the_templates_own_format_has_typed_arguments(guarded, signs):
    parameters = record(zip={"type": "string", "pattern": "^[1-9]{3}$"}, days=DIGIT, metric=FLAG)
    tools = [{"type": "function", "function": NAMED["function"] | {"parameters": parameters}}]
    template = f"{{# {signs} #}}{{{{ tools }}}}{CHAT_TEMPLATE}"
    fields = {"tools": tools, "tool_choice": NAMED, "chat_template": template, "max_tokens": 200}
    [choice] = guarded.chat(**fields).json["choices"]
    [call] = choice["message"]["tool_calls"]
    assert (choice["finish_reason"], choice["message"]["content"]) == ("tool_calls", None)
    jsonschema.validate(json.loads(call["function"]["arguments"]), parameters)


def test_a_schema_that_crashes_the_compiler_costs_only_a_strict_tool_its_request(guarded):
    function = {"name": "f", "parameters": record(a={"enum": [-(2**63) - 1]})}
    template = "{# <tool_call><function=<parameter= #}{{ tools }}" + CHAT_TEMPLATE
    for is_strict, status in ((True, 400), (False, 200)):
        tools = [{"type": "function", "function": function | {"strict": is_strict}}]
        reply = guarded.chat(tools=tools, tool_choice="required", chat_template=template)
        assert reply.status == status


def test_a_call_that_is_cut_off_before_its_name_comes_back_as_text(server):
    [choice] = server.chat(tools=TOOLS, tool_choice=NAMED, max_tokens=20).json["choices"]
    assert choice["finish_reason"] == "length"
    assert "tool_calls" not in choice["message"]
    assert choice["message"]["content"].startswith('<tool_call>\n{"name"')


@pytest.mark.parametrize("schema", [{"type": "banana"}, {"$ref": "https://example.invalid/a"}])
def test_only_a_strict_tool_whose_schema_cannot_be_enforced_is_refused(server, schema):
    tool = {
        "type": "function",
        "function": {"name": "f", "parameters": {"properties": {"a": schema}}},
    }
    assert server.chat(tools=[*TOOLS, tool], tool_choice="required").status == 200
    tool["function"]["strict"] = True
    refused = server.chat(tools=[*TOOLS, tool], tool_choice="required")
    assert (refused.status, refused.error["param"]) == (400, "tools")
    assert refused.error["message"].startswith("in tools, the parameters of 'f' cannot be used")
    answer = {"type": "json_schema", "json_schema": {"schema": schema}}
    for tools in (TOOLS, None):
        assert server.chat(tools=tools, response_format=answer).error["param"] == "response_format"


def test_tokenize_takes_every_field_that_shapes_a_chats_prompt():
    own = set(ChatRequest.__struct_fields__) - set(GenerationRequest.__struct_fields__)
    of_the_reply = {"logprobs", "top_logprobs", "include_reasoning", "thinking_token_budget"}
    assert own - of_the_reply <= set(TokenizeRequest.__struct_fields__)


def scripted_stream(form, text):
    """The chunks' choices for a model that writes this text, a byte at a time."""
    vocabulary = Vocabulary(bytes(range(256)), np.arange(257), np.zeros(256), np.ones(256))
    pieces = TokenPieces(vocabulary, 256)
    state = RequestState(EngineRequest(0, np.array([1]), SamplingParams()), None, pieces, 0, form)
    model = SimpleNamespace(name="scripted", inputs=SimpleNamespace(pieces=pieces))
    request = ChatRequest(messages=[], stream=True)
    writer = ChatWriter("id", request, Generation(model, [state], 1, 0), ServerSettings())
    events = []
    for token_id in text.encode():
        state.add_token(0, token_id, 0)
        events += writer.chunks(state)
    state.end("stop")
    events += writer.chunks(state)
    return [json.loads(event.removeprefix(b"data: "))["choices"][0] for event in events]


def test_scripted_calls_stream_with_their_own_indices_and_ids():
    form = ReplyForm(Thinking("<think>", "</think>"), Hermes())
    call = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
    choices = scripted_stream(form, f"<think>Twice.</think>\n\n{call}\n{call}")
    deltas = [choice["delta"] for choice in choices]
    pieces = [call for delta in deltas for call in delta.get("tool_calls", [])]
    first, second = [piece for piece in pieces if "id" in piece]
    assert (first["index"], second["index"]) == (0, 1)
    assert first["id"] != second["id"]
    assert first["function"] == second["function"] == {"name": "add", "arguments": ""}
    for index in (0, 1):
        texts = [piece["function"]["arguments"] for piece in pieces if piece["index"] == index]
        assert "".join(texts) == '{"a": 1}'
    assert "".join(delta.get("reasoning", "") for delta in deltas) == "Twice."
    assert not any("content" in delta for delta in deltas)
    assert choices[-1]["finish_reason"] == "tool_calls"


def test_thinking_that_the_template_opens_is_reasoning(guarded):
    def message(opening, **fields):
        reply = guarded.chat(chat_template=CHAT_TEMPLATE + opening, **fields)
        if reply.status == 200 and fields.get("stream"):
            return [chunk["choices"][0]["delta"] for chunk in reply.chunks]
        return reply.json["choices"][0]["message"]

    thought = message("<think>")
    assert thought["reasoning"]
    assert thought["content"] == ""
    deltas = message("<think>", stream=True)
    assert "".join(delta.get("reasoning", "") for delta in deltas) == thought["reasoning"]
    assert "reasoning" not in message("<think>", include_reasoning=False)
    answer = message("<think></think>")
    assert answer["content"]
    assert "reasoning" not in answer


def test_calls_in_a_format_that_would_be_missed_are_refused(guarded):
    reply = guarded.chat(tools=TOOLS, chat_template="{{ tools }}" + CHAT_TEMPLATE)
    assert reply.status == 400
    assert "--tool-call-parser" in reply.error["message"]
