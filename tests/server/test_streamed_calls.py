"""In every format, a call streams as it is written and joins to the reply that comes whole."""

import json
import re

import jsonschema
import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.chat.declared import SHAPES
from tests.chat.formats import HASTE, IDS, SIGNS, template_of, tools_of, write_marked_checkpoint
from tests.checkpoints import CHAT_TEMPLATE
from tests.server.servers import Server
from tests.structured.schemas import DIGIT, FLAG, array, record

FILE = 'def f():\n    return {"é": "\\\\"} < 1\n' * 3
WRITE = record(mode=DIGIT, text={"const": FILE}, with_={"type": "object", **record(a=array(FLAG))})
DECLARED = ["tags", "list"]


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    folder = tmp_path_factory.mktemp("streamed-calls")
    configs = {"own": {}} | {name: {"response_template": SHAPES[name][0]} for name in DECLARED}
    models = [
        {"model": str(write_marked_checkpoint(folder / name, **config)), "served_model_name": name}
        for name, config in configs.items()
    ]
    (folder / "serve.yaml").write_text(json.dumps({"models": models}))
    with Server(
        folder, "--config", folder / "serve.yaml", "--trust-request-chat-template"
    ) as server:
        with openai.OpenAI(base_url=f"{server.ready().url}/v1", api_key="none") as client:
            yield client
        assert "Traceback" not in server.log


def both_ways(client, family, **fields):
    """The whole reply's choices, which the stream is checked against."""
    is_declared = family in DECLARED
    template = (
        "{{ tools }}" + CHAT_TEMPLATE + "<plan></plan>" if is_declared else template_of(family)
    )
    fields = {
        "model": family if is_declared else "own",
        "messages": [{"role": "user", "content": "Hello"}],
        "extra_body": {"chat_template": template},
        "logit_bias": HASTE,
        "seed": 0,
        "max_tokens": 500,
    } | fields
    whole = client.chat.completions.create(**fields).choices
    state = ChatCompletionStreamState()
    for chunk in client.chat.completions.create(**fields, stream=True):
        state.handle_chunk(chunk)
    streamed = sorted(state.current_completion_snapshot.choices, key=lambda choice: choice.index)
    assert list(map(summary, streamed)) == list(map(summary, whole))
    return whole


def summary(choice):
    message = choice.message
    calls = [(each.function.name, each.function.arguments) for each in message.tool_calls or ()]
    tokens = choice.logprobs and [each.token for each in choice.logprobs.content]
    return choice.finish_reason, message.content, getattr(message, "reasoning", ""), calls, tokens


@pytest.mark.parametrize("family", [*SIGNS, *DECLARED])
def test_streamed_arguments_join_to_the_whole_also_when_they_are_cut_off(client, family):
    fields = {"tools": tools_of(write=WRITE), "tool_choice": "required"}
    fields |= {"parallel_tool_calls": False, "logprobs": True}
    choices = both_ways(client, family, **fields)
    for choice in choices:
        [call] = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
        jsonschema.validate(json.loads(call.function.arguments), WRITE)

    tokens = [each.token for each in choices[0].logprobs.content]
    in_the_file = len(tokens) - tokens[::-1].index("\\") - 20
    [cut] = both_ways(client, family, **fields | {"logprobs": False, "max_tokens": in_the_file})
    [begun] = cut.message.tool_calls
    assert (cut.finish_reason, cut.message.content, begun.function.name) == (
        "length",
        None,
        "write",
    )
    assert "def f()" in begun.function.arguments
    assert call.function.arguments.startswith(begun.function.arguments)
    with pytest.raises(json.JSONDecodeError):
        json.loads(begun.function.arguments)


@pytest.mark.parametrize(
    "name",
    [
        *("gpt-oss", "gemma-4-31B-it", "Muse-Glimmer-30B", "GLM-4.7-Flash"),
        "mistralai-Ministral-3-14B-Reasoning-2512",
    ],
)
def test_an_agent_sends_back_what_it_got_even_if_that_was_cut_off(client, shared_data, name):
    template = (shared_data / "models" / "templates" / f"{name}.jinja").read_text(encoding="utf-8")
    messages = [{"role": "user", "content": "Hello"}]
    fields = {"messages": messages, "tools": tools_of(write=WRITE, now=None)}
    fields["extra_body"] = {"chat_template": template, "reasoning_effort": "none"}
    fields["logit_bias"] = HASTE | {IDS["[THINK]"]: -100}
    steps = [
        ("write", "return", "stop"),
        ("now", None, "tool_calls"),
        ("write", None, "tool_calls"),
    ]
    for number, (tool, stop, reason) in enumerate(steps):
        named = {"type": "function", "function": {"name": tool}}
        [choice] = both_ways(client, "hermes", **fields, tool_choice=named, stop=stop)
        [call] = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content) == (reason, None)
        result = {"role": "tool", "tool_call_id": call.id, "content": f"Result {number}"}
        messages += (choice.message, result)
    fields["extra_body"]["return_token_ids"] = True
    reply = client.chat.completions.create(model="own", max_tokens=1, tool_choice="none", **fields)
    body = {"model": "own", "tokens": reply.prompt_token_ids}
    url = str(client.base_url.join("/detokenize"))
    prompt = client.post(url, body=body, cast_to=object)["prompt"]
    assert re.search("Hello.*def f.*Result 0.*now.*Result 1.*def f.*Result 2", prompt, re.DOTALL)


def test_tokenize_counts_the_schema_that_a_template_is_given(client):
    asked = {"type": "json_schema", "json_schema": {"name": "answer", "schema": record(a=DIGIT)}}
    body = {"model": "own", "messages": [{"role": "user", "content": "Hello"}]}
    body["chat_template"] = "{{ response_format }}" + CHAT_TEMPLATE
    url = str(client.base_url.join("/tokenize"))
    plain = client.post(url, body=body, cast_to=object)
    body["response_format"] = asked
    told = client.post(url, body=body, cast_to=object)
    body |= {"max_tokens": 1, "return_token_ids": True}
    reply = client.post("/chat/completions", body=body, cast_to=object)
    assert reply["prompt_token_ids"] == told["tokens"] != plain["tokens"]


def test_each_choice_counts_its_own_calls(client):
    tools = tools_of(go=record(a=DIGIT))
    eager = {"logit_bias": {IDS["<|tool_call>"]: 50}, "max_tokens": 60}
    choices = both_ways(client, "gemma4", tools=tools, tool_choice="required", n=3, **eager)
    assert all(len(choice.message.tool_calls) > 2 for choice in choices)


def test_a_reply_that_stops_within_a_call_does_not_ask_for_it_to_be_run(client):
    fields = {"tools": tools_of(write=WRITE), "tool_choice": "required", "stop": "return"}
    [choice] = both_ways(client, "hermes", **fields)
    assert choice.finish_reason == "stop"
    assert choice.message.tool_calls[0].function.arguments.endswith("def f():\\n    ")


@pytest.mark.parametrize("family", ["harmony", "muse", "gemma4"])
def test_a_response_format_holds_the_answer_and_no_marker_is_left_in_it(client, family):
    schema = record(a=DIGIT)
    asked = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    choices = both_ways(client, family, response_format=asked, n=4)
    for choice in choices:
        assert choice.finish_reason == "stop"
        jsonschema.validate(json.loads(choice.message.content), schema)
