"""/v1/responses, through the `openai` package and against OpenAI's schema."""

import asyncio
import contextlib
import json
import re
from typing import Literal

import openai
import pydantic
import pytest

from ebbtide.server.openai.responses.items import messages_of
from ebbtide.server.openai.responses.tools import Toolbox
from tests.server.responses.streams import events_in, final_response, text_in, without_ids
from tests.server.servers import wait_until

URL = "/v1/responses"
QUESTION = "What is the capital of France?"
SMOL = {"model": "smol", "temperature": 0, "max_output_tokens": 24}
TINY = {"model": "tiny", "input": "Hello", "temperature": 0, "max_output_tokens": 4}
CITY = {"type": "object", "properties": {"city": {"const": "Oslo"}}, "required": ["city"]}
WEATHER = {"type": "function", "name": "get_weather", "parameters": CITY}
TOOLS = [
    WEATHER,
    {"type": "web_search"},
    {"type": "namespace", "name": "maps", "description": "Maps.", "tools": [WEATHER]},
    {
        "type": "custom",
        "name": "count",
        "format": {"type": "grammar", "syntax": "regex", "definition": r'"\d{3}"'},
    },
]


class Place(pydantic.BaseModel):
    city: Literal["Paris", "Rome"]


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def both_ways(server, validate, **fields):
    whole = server.post(URL, TINY | fields).json
    validate(whole, "Response")
    events = events_in(server.post(URL, TINY | fields | {"stream": True}).body)
    for event in {event["type"]: event for event in events}.values():
        validate(event, "ResponseStreamEvent")
    assert without_ids(final_response(events)) == without_ids(whole)
    return whole


def test_the_openai_package_gets_a_chats_answer_sync_and_async_whole_and_streamed(server, client):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": QUESTION}]
    chat = client.chat.completions.create(
        model="smol", messages=messages, temperature=0, logprobs=True, top_logprobs=2
    )
    [choice] = chat.choices
    assert "Paris" in choice.message.content
    fields = SMOL | {"instructions": "Be brief.", "input": QUESTION, "top_logprobs": 2}
    responses = [client.responses.create(**fields)]
    with client.responses.stream(**fields) as stream:
        snapshots = [each.snapshot for each in stream if each.type == "response.output_text.delta"]
        responses.append(stream.get_final_response())
    assert snapshots[-1] == choice.message.content

    async def ask():
        async with openai.AsyncOpenAI(base_url=client.base_url, api_key="none") as other:
            responses.append(await other.responses.create(**fields))
            async with other.responses.stream(**fields) as stream:
                responses.append(await stream.get_final_response())

    asyncio.run(ask())
    for response in responses:
        assert (response.status, response.output_text) == ("completed", choice.message.content)
        usage = response.usage
        assert usage.input_tokens == chat.usage.prompt_tokens
        assert usage.output_tokens == chat.usage.completion_tokens
        assert usage.input_tokens_details.cached_tokens > usage.input_tokens - 32
        scores = [each.model_dump() for each in response.output[0].content[0].logprobs]
        assert scores == [each.model_dump() for each in choice.logprobs.content[:-1]]  # the end


def test_the_openai_package_parses_a_format_and_makes_a_tool_round_trip(client):
    parsed = client.responses.parse(**SMOL, input=QUESTION, text_format=Place)
    assert parsed.output_parsed == Place(city="Paris")

    fields = SMOL | {"tools": [WEATHER], "max_output_tokens": 60}
    named = {"type": "function", "name": "get_weather"}
    with client.responses.stream(**fields, input="Is it warm?", tool_choice=named) as stream:
        first = stream.get_final_response()
    [call] = first.output
    assert json.loads(call.arguments) == {"city": "Oslo"}
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "21 degrees"}
    asked = {"role": "user", "content": [{"type": "input_text", "text": "Is it warm?"}]}
    fields |= {"tool_choice": named, "max_output_tokens": 4, "top_logprobs": 1}
    ways = [
        client.responses.create(**fields, input=[asked, call, result]),
        client.responses.create(**fields, input=[result], previous_response_id=first.id),
        client.responses.create(
            **fields, input=[asked, {"type": "item_reference", "id": call.id}, result]
        ),
    ]
    assert len({response.usage.input_tokens for response in ways}) == 1
    assert ways[0].usage.input_tokens_details.cached_tokens > first.usage.input_tokens - 32
    for response in ways[1:]:  # so their prompts are the first's
        assert response.usage.input_tokens_details.cached_tokens >= response.usage.input_tokens - 16


@pytest.mark.parametrize(
    ("choice", "item", "text"),
    [
        ({"type": "function", "name": "get_weather"}, {"name": "get_weather"}, '{"city": "Oslo"}'),
        ({"type": "custom", "name": "count"}, {"type": "custom_tool_call"}, r'"\d{3}"'),
        (
            {"type": "allowed_tools", "mode": "required", "tools": [TOOLS[1], TOOLS[2]]},
            {"name": "get_weather", "namespace": "maps"},
            '{"city": "Oslo"}',
        ),
    ],
)
def test_each_kind_of_tool_is_called_by_its_own_name(server, validate, choice, item, text):
    fields = {"tools": TOOLS, "tool_choice": choice, "parallel_tool_calls": False}
    [call] = both_ways(server, validate, **fields, max_output_tokens=200)["output"]
    assert item.items() <= call.items()
    assert ("namespace" in call) == ("namespace" in item)
    assert re.fullmatch(text, text_in(call))
    assert server.log.count("'web_search'") == 1


def test_a_response_that_is_cut_off_is_incomplete_and_repeats_its_request(server, validate):
    asked = {"instructions": "潮" * 1500, "metadata": {"a": "b"}, "top_p": 0.5, "store": False}
    response = both_ways(server, validate, **asked, include=["message.output_text.logprobs"])
    assert asked.items() <= response.items()
    assert (response["status"], response["output"][0]["status"]) == ("incomplete", "incomplete")
    assert server.get(f"{URL}/{response['id']}").status == 404


def test_newer_items_reach_the_prompt(server):
    def count(*items, **fields):
        body = TINY | {"input": list(items), "tool_choice": "required"} | fields
        return server.post(URL, body).json["usage"]["input_tokens"]

    said = {"role": "user", "content": "From /root:\nHello"}
    text = {"type": "input_text", "text": "Hello"}
    sent = {"type": "agent_message", "author": "/root", "recipient": "/a", "content": [text]}
    added = {"type": "additional_tools", "role": "developer", "tools": [WEATHER]}
    assert count(added, sent) == count(said, tools=[WEATHER])


def test_a_history_goes_on_after_an_image_from_a_tool(server):
    def answer(output):
        call = {"type": "function_call", "call_id": "1", "name": "view", "arguments": "{}"}
        result = {"type": "function_call_output", "call_id": "1", "output": output}
        turns = [{"role": "user", "content": "Look."}, {"role": "assistant", "content": None}]
        return without_ids(server.post(URL, TINY | {"input": [*turns, call, result]}).json)

    note = "[The tool returned 'input_image', which is left out: you can read only text.]"
    assert answer([IMAGE]) == answer(note)


def test_an_answer_that_was_cut_off_is_continued(client):
    fields = SMOL | {"max_output_tokens": 2}
    whole = client.responses.create(**SMOL | {"max_output_tokens": 6}, input=QUESTION)
    start = client.responses.create(**fields, input=QUESTION)
    asked = {"role": "user", "content": QUESTION}
    rest = client.responses.create(**fields, input=[asked, *start.output])
    end = client.responses.create(**fields, previous_response_id=rest.id)
    assert start.output_text + rest.output_text + end.output_text == whole.output_text
    assert end.usage.total_tokens == whole.usage.total_tokens


def test_results_reach_the_prompt_in_the_order_of_their_calls():
    calls = [{"type": "function_call", "call_id": each, "name": "f"} for each in "abc"]
    results = [{"type": "function_call_output", "call_id": each, "output": each} for each in "cxab"]
    _, *messages = messages_of([*calls, *results], Toolbox())
    assert [message["content"] for message in messages] == list("abcx")


def test_a_stored_response_is_its_keys_alone_even_if_the_prefix_cache_is_shared(launch):
    server = launch("--api-key", "one", "two", "--share-prefix-cache").ready()
    own, other = ({"Authorization": f"Bearer {key}"} for key in ("one", "two"))
    first = server.post(URL, TINY | {"instructions": "Be brief. " * 20}, **own).json
    path, follow = f"{URL}/{first['id']}", TINY | {"previous_response_id": first["id"]}
    refer = TINY | {"input": [{"id": first["output"][0]["id"]}]}
    assert server.get(path, **other).status == 404
    assert server.request("DELETE", path, None, other).status == 404
    assert server.post(URL, follow, **other).error["code"] == "previous_response_not_found"
    assert server.post(URL, refer, **other).error["param"] == "input[0].id"

    assert server.get(path, **own).json == first
    second = final_response(events_in(server.post(URL, follow | {"stream": True}, **own).body))
    assert second["usage"]["input_tokens"] < first["usage"]["input_tokens"]  # no instructions
    deleted = server.request("DELETE", path, None, own).json
    assert deleted == {"object": "response", "id": first["id"], "deleted": True}
    assert server.get(path, **own).status == server.post(URL, follow, **own).status == 404
    assert server.get(f"{URL}/{second['id']}", **own).json == second
    third = server.post(URL, TINY | {"previous_response_id": second["id"]}, **own).json
    assert third["usage"]["input_tokens"] > second["usage"]["total_tokens"]


def test_an_overlong_prompt_gets_the_error_that_makes_clients_compact(server, client):
    fields = SMOL | {"input": "tide " * 2000}
    with pytest.raises(openai.BadRequestError) as whole:
        client.responses.create(**fields)
    with pytest.raises(openai.APIError) as streamed:
        list(client.responses.create(**fields, stream=True))
    assert (whole.value.code, whole.value.param) == ("context_length_exceeded", "input")
    assert streamed.value.code == "context_length_exceeded"
    last = events_in(server.post(URL, fields | {"stream": True}).body)[-1]
    assert last["type"] == "response.failed"
    assert last["response"]["error"]["code"] == "context_length_exceeded"


def test_truncation_drops_the_fewest_turns_and_keeps_the_instructions(server):
    def ask(turns, **fields):
        items = [
            {"role": role, "content": text} for text in turns for role in ("user", "assistant")
        ]
        body = TINY | {"model": "picky", "instructions": "Be brief.", "input": items[:-1]}
        return server.post(URL, body | fields)

    turns = ["one", "the " * 3000, "three", "four"]
    assert ask(turns).error["code"] == "context_length_exceeded"
    assert ask(turns[:2], truncation="auto").error["code"] == "context_length_exceeded"
    truncated = ask(turns, truncation="auto").json["usage"]["input_tokens"]
    assert truncated == ask(turns[2:]).json["usage"]["input_tokens"]


def test_truncation_leaves_room_for_the_answer(server):
    context = server.get("/v1/models/picky").json["max_model_len"]
    items = [{"role": role, "content": "a"} for role in ("user", "assistant")] * context
    fields = {"model": "picky", "input": items[:-1], "truncation": "auto", "ignore_eos": True}
    usage = server.post(URL, TINY | fields | {"max_output_tokens": 40}).json["usage"]
    assert usage["output_tokens"] == 40
    assert usage["total_tokens"] > context - 40


def test_a_waiting_stream_gets_events_and_a_disconnect_aborts(server):
    def aborted():
        return server.metric("vllm:request_success_total", finished_reason="abort")

    before = aborted()
    endless = TINY | {"max_output_tokens": 30_000, "ignore_eos": True}
    with server.paused():
        with contextlib.closing(server.send("POST", URL, endless | {"stream": True})) as stream:
            reply = stream.getresponse()
            events = events_in(b"".join(reply.readline() for _ in range(3 * 4)))
            assert [event["type"] for event in events[1:]] == ["response.in_progress"] * 3
            reply.close()
        wait_until(lambda: aborted() == before + 1, "the stream to be aborted")
    with contextlib.closing(server.send("POST", URL, endless)):
        wait_until(lambda: server.metric("vllm:num_requests_running"), "the request to run")
    wait_until(lambda: aborted() == before + 2, "the request to be aborted")
    assert server.get(f"{URL}/{events[0]['response']['id']}").status == 404


IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}
BAD_FIELDS = [
    ({"input": None}, "input"),
    ({"input": 5}, "input"),
    ({"input": [5]}, "input"),
    ({"input": [{"role": "robot", "content": "a"}]}, "input[0].role"),
    ({"input": [{"role": "user"}]}, "input[0].content"),
    ({"input": [{"role": "user", "content": [IMAGE]}]}, "input[0].content[0]"),
    ({"input": [{"type": "compaction", "encrypted_content": "a"}]}, "input[0].type"),
    ({"input": [{"type": ["message"]}]}, "input[0].type"),
    ({"input": [{"type": "function_call", "call_id": "1"}]}, "input[0].name"),
    (
        {"input": [{"type": "reasoning", "encrypted_content": "ebbtide.1.é"}]},
        "input[0].encrypted_content",
    ),
    ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools[0]"),
    ({"tools": [{"type": "custom", "name": "f", "format": 1}]}, "tools[0].format"),
    ({"tools": [TOOLS[2], WEATHER | {"name": "maps__get_weather"}]}, "tools[1]"),
    ({"tools": TOOLS, "tool_choice": {"type": "web_search"}}, "tool_choice"),
    ({"tools": [TOOLS[1]], "tool_choice": "required"}, "tool_choice"),
    ({"text": {"format": {"type": "json_schema", "name": "a"}}}, "text"),
    ({"text": {"format": {"type": "json_schema", "schema": {"type": 1}}}}, "text.format"),
    ({"reasoning": {"effort": "huge"}}, "reasoning.effort"),
    ({"max_output_tokens": 0}, "max_output_tokens"),
    ({"top_logprobs": 21}, "top_logprobs"),
    ({"previous_response_id": 5}, "previous_response_id"),
    ({"background": True}, "background"),
    ({"conversation": "conv_1"}, "conversation"),
    ({"chat_template_kwargs": {"chat_template": "a"}}, "chat_template_kwargs"),
    ({"n": 2}, "n"),
]


def test_bad_input_gets_a_400_that_names_the_field(server, validate):
    replies = [server.post(URL, TINY | fields | {"stream": True}) for fields, _ in BAD_FIELDS]
    named = [(reply.status, reply.error["param"]) for reply in replies]
    assert named == [(400, param) for _, param in BAD_FIELDS]
    validate(replies[0].json, "ErrorResponse")
