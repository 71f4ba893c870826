"""Anthropic's protocol, through its own package, against chat completions."""

import asyncio
import contextlib
import json

import anthropic
import pytest

from ebbtide.server.anthropic.conversation import conversation_of
from ebbtide.server.anthropic.requests import MessagesRequest, decode_request
from tests.server.servers import wait_until

GREEDY = {"model": "smol", "max_tokens": 12, "extra_body": {"temperature": 0}}
QUESTION = [{"role": "user", "content": "Count from one to ten."}]
SCHEMA = {"type": "object", "properties": {"lit": {"type": "boolean"}}, "required": ["lit"]}
SCHEMA["additionalProperties"] = False
TOOL = {"name": "lamp", "description": "Sets the lamp.", "input_schema": SCHEMA}
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
FORMAT = {"type": "json_schema", "schema": SCHEMA}
PREFILLED = [*QUESTION, {"role": "assistant", "content": "{"}]


@pytest.fixture
def client(server):
    with anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0) as client:
        yield client


def both_ways(client, **fields):
    def summary(message):
        blocks = [(each.type, getattr(each, "text", 0) or each.input) for each in message.content]
        return blocks, message.stop_reason, message.stop_sequence, message.usage.output_tokens

    whole = client.messages.create(**GREEDY | fields)
    with client.messages.stream(**GREEDY | fields) as stream:
        assert summary(stream.get_final_message()) == summary(whole)
    anthropic.types.Message.model_validate(whole.to_dict())
    return whole


def prompt_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


def test_sync_and_async_clients_get_the_chats_answer_and_its_stops(server, client):
    async def streamed():
        async with (
            anthropic.AsyncAnthropic(base_url=server.url, api_key="none") as other,
            other.beta.messages.stream(**GREEDY, messages=QUESTION) as stream,
        ):
            return await stream.get_final_text()

    text = server.chat(model="smol", messages=QUESTION, max_tokens=12).json["choices"][0]
    text = text["message"]["content"]
    whole = both_ways(client, messages=QUESTION)
    assert whole.content[0].text == asyncio.run(streamed()) == text
    assert whole.stop_reason == "max_tokens"
    stopped = both_ways(client, messages=QUESTION, stop_sequences=[text[-6:]])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", text[-6:])
    start, _, rest = text.partition(" ")
    prefilled = both_ways(client, messages=[*QUESTION, {"role": "assistant", "content": start}])
    assert prefilled.content[0].text.startswith(f" {rest}")


def test_a_tool_round_trip_is_cached_and_the_same_in_every_protocol(server, client):
    def system(header):
        texts = (f"x-anthropic-billing-header: cch={header};", "Be brief.")
        return [{"type": "text", "text": text} for text in texts]

    forced = {"tool_choice": {"type": "tool", "name": "lamp"}, "max_tokens": 80}
    first = both_ways(client, system=system(1), messages=QUESTION, tools=[TOOL], **forced)
    [call] = first.content
    assert (first.stop_reason, call.name, list(call.input)) == ("tool_use", "lamp", ["lit"])
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Lit."}
    later = {"role": "system", "content": "Now count."}
    history = [*QUESTION, first.to_param(), {"role": "user", "content": [result]}, later]
    fields = {"system": system(2), "messages": history, "tools": [TOOL]}
    second = client.messages.create(**GREEDY, **fields)
    assert second.usage.cache_read_input_tokens >= prompt_tokens(first) - 32
    count = client.messages.count_tokens(model="smol", **fields).input_tokens
    assert count == prompt_tokens(second)

    function = {"name": "lamp", "description": "Sets the lamp.", "parameters": SCHEMA}
    made = {"name": "lamp", "arguments": json.dumps(call.input)}
    messages = [
        {"role": "system", "content": system(3)},
        *QUESTION,
        {"role": "assistant", "tool_calls": [{"id": call.id, "function": made}]},
        {"role": "tool", "tool_call_id": call.id, "content": "Lit."},
        later,
    ]
    tools = [{"type": "function", "function": function}]
    chat = server.chat(model="smol", messages=messages, tools=tools, max_tokens=12).json
    assert chat["usage"]["prompt_tokens"] == count
    assert chat["usage"]["prompt_tokens_details"]["cached_tokens"] >= count - 16
    texts = [block.text for block in second.content if block.type == "text"]
    assert (chat["choices"][0]["message"]["content"] or "") == "".join(texts)

    items = [
        *messages[:2],
        {"type": "function_call", "call_id": call.id, **made},
        {"type": "function_call_output", "call_id": call.id, "output": "Lit."},
        later,
    ]
    items[0] = {"role": "system", "content": "x-anthropic-billing-header: cch=4;\nBe brief."}
    body = {"model": "smol", "input": items, "tools": [{"type": "function", **function}]}
    response = server.post("/v1/responses", body | {"temperature": 0, "max_output_tokens": 12}).json
    assert response["usage"]["input_tokens"] == count
    assert response["usage"]["input_tokens_details"]["cached_tokens"] >= count - 16
    said = [item["content"][0]["text"] for item in response["output"] if item["type"] == "message"]
    assert said == texts != []


def conversation_in(body):
    return conversation_of(decode_request(json.dumps(body).encode(), MessagesRequest))


def count(server, *messages, **fields):
    body = {"model": "smol", "messages": messages} | fields
    return server.post("/v1/messages/count_tokens", body).json["input_tokens"]


def test_a_history_goes_on_after_an_image_from_a_tool_and_after_hosted_tools(server):
    def history(*hosted, content):
        use = {"type": "tool_use", "id": "1", "name": "read", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "1", "content": content}
        turns = {"assistant": [*hosted, use], "user": [result]}
        return [*QUESTION, *({"role": role, "content": each} for role, each in turns.items())]

    image = {"type": "image", "source": {"type": "base64", "data": "AAAA" * 1000}}
    hosted = [{"type": "server_tool_use"}, {"type": "web_search_tool_result"}]
    note = "[The tool returned 'image', which is left out: you can read only text.]"
    assert count(server, *history(*hosted, content=[image])) == count(
        server, *history(content=note)
    )
    assert "Passing over 'image' in tool results" in server.log


def test_system_messages_change_the_tools_and_can_be_cleared(server):
    def change(kind, **tool):
        return {"role": "system", "content": [{"type": f"tool_{kind}", "tool": tool}]}

    defined = change("addition", type="tool_definition", definition=TOOL)
    removed, added = (
        change(kind, type="tool_reference", name="lamp") for kind in ("removal", "addition")
    )
    plain, with_tool = count(server, *QUESTION), count(server, *QUESTION, tools=[TOOL])
    assert count(server, *QUESTION, defined) == with_tool > plain
    assert count(server, *QUESTION, removed, tools=[TOOL]) == plain
    assert count(server, *QUESTION, removed, added, tools=[TOOL]) == with_tool

    reminder = {"role": "system", "content": "Hurry.", "clear_at": "next_user_message"}
    assert count(server, *QUESTION, reminder) > plain
    assert count(server, *QUESTION, reminder, *QUESTION) == count(server, *QUESTION * 2)


def test_neighbouring_answers_are_one_turn_and_results_follow_their_calls():
    uses = [[{"type": "tool_use", "id": each, "name": "f", "input": {}}] for each in "ab"]
    results = [{"type": "tool_result", "tool_use_id": each} for each in "ba"]
    answers = [{"role": "assistant", "content": each} for each in ("One,", " two.", *uses)]
    body = {"messages": [*answers, {"role": "user", "content": results}]}
    turn, *answered = conversation_in(body).messages
    assert [part["text"] for part in turn["content"]] == ["One, two."]
    called = [call["id"] for call in turn["tool_calls"]]
    assert called == [each["tool_call_id"] for each in answered] == ["a", "b"]


def test_the_last_effort_of_a_system_message_counts():
    efforts = [{"role": "system", "output_config": {"effort": each}} for each in ("max", "low")]
    body = {"messages": [*QUESTION, *efforts], "output_config": {"effort": "high"}}
    conversation = conversation_in(body)
    assert (conversation.effort, len(conversation.messages)) == ("low", 1)


@pytest.mark.parametrize(
    ("fields", "status", "words"),
    [
        ({"system": "tide " * 2000}, 400, "prompt is too long: 20"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, 400, "'image'"),
        ({"messages": []}, 400, "empty"),
        ({"messages": [{"role": "system", "content": []}]}, 400, "empty"),
        ({"messages": [{"role": "user"}]}, 400, "messages[0].content"),
        ({"messages": [{"role": "system", "content": [{"type": "tool_removal"}]}]}, 400, ".tool"),
        ({"tool_choice": {"type": "any"}}, 400, "no tools"),
        ({"tools": [SEARCH], "tool_choice": SEARCH | {"type": "tool"}}, 400, "does not have"),
        ({"messages": PREFILLED, "output_format": FORMAT}, 400, "prefilled"),
        ({"model": "other"}, 404, "does not exist"),
    ],
)
def test_bad_input_gets_the_protocols_own_error(server, fields, status, words):
    reply = server.post("/v1/messages", {"model": "smol", "messages": QUESTION} | fields)
    assert (reply.status, reply.json["type"]) == (status, "error")
    assert reply.error["type"] == {400: "invalid_request_error", 404: "not_found_error"}[status]
    assert words in reply.error["message"]


def test_a_waiting_stream_gets_pings_and_a_disconnect_aborts_it(server):
    def aborted():
        return server.metric("vllm:request_success_total", finished_reason="abort")

    before, body = aborted(), {"model": "tiny", "messages": QUESTION, "stream": True}
    with server.paused():
        connection = server.send("POST", "/v1/messages", body)
        with contextlib.closing(connection), connection.getresponse() as response:
            assert response.readline() == b"event: ping\n"
        wait_until(lambda: aborted() == before + 1, "the abort")


def test_the_key_may_come_in_its_own_header(guarded):
    def ask(key):
        headers = {"Authorization": "Bearer other", "x-api-key": key}
        return guarded.post("/v1/messages/count_tokens", {"messages": QUESTION}, **headers)

    assert ask("second-secret").status == 200
    assert (ask("wrong").status, ask("wrong").json["type"]) == (401, "error")


def test_thinking_is_a_signed_block_that_can_be_sent_back_or_switched_off(launch, tiny_llama):
    template = (
        "{% for m in messages %}{{ m.reasoning }}{{ m.content }}{% endfor %}"
        "<think>{% if enable_thinking is false %}</think>{% endif %}"
    )
    server = launch("--chat-template", template, "--max-model-len", 64, model=tiny_llama).ready()
    fields = {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}]}
    with anthropic.Anthropic(base_url=server.url, api_key="none") as client:
        whole = client.messages.create(**GREEDY | fields, thinking={"type": "adaptive"})
        with client.messages.stream(**GREEDY | fields) as stream:
            [streamed] = stream.get_final_message().content
        [block] = whole.content
        assert (streamed.thinking, streamed.signature) == (block.thinking, block.signature)
        assert (
            block.thinking
            == server.chat("Hi", max_tokens=12).json["choices"][0]["message"]["reasoning"]
        )
        assert block.signature

        history = [*fields["messages"], whole.to_param(), {"role": "user", "content": ""}]
        count = client.messages.count_tokens(model="tiny", messages=history).input_tokens
        assert count > prompt_tokens(whole)
        unthinking = GREEDY | fields | {"max_tokens": 1000, "thinking": {"type": "disabled"}}
        plain = client.messages.create(**unthinking)
        assert [each.type for each in plain.content] == ["text"]
        assert plain.stop_reason == "model_context_window_exceeded"
