"""What real clients send is served: ceilings, hints, loose types and untidy histories."""

import json

import pydantic
import pytest

from ebbtide import LLM, SamplingParams
from ebbtide.server.openai.decoding import decode_request
from ebbtide.server.openai.requests import CompletionRequest
from ebbtide.types.errors import InvalidRequestError
from tests.batch import jobs


@pytest.mark.parametrize("name", ["max_tokens", "max_completion_tokens"])
@pytest.mark.parametrize("count", [1024, 10**30])
def test_max_tokens_is_a_ceiling_cut_to_the_room_that_is_left(server, name, count):
    fields = {"model": "picky", "ignore_eos": True, name: count}
    for reply in (server.chat("é" * 490, **fields), server.complete(prompt=[70] * 1000, **fields)):
        assert reply.json["usage"]["total_tokens"] == 1024
        assert reply.json["choices"][0]["finish_reason"] == "length"


def test_a_batch_line_gets_the_same_ceiling(tiny_llama, tmp_path):
    fields = {"max_tokens": "1024", "ignore_eos": True}
    lines = [jobs.chat("a", **fields), jobs.completion("b", **fields)]
    jobs.run(tiny_llama, jobs.write_batch(tmp_path / "in", lines), tmp_path / "out")
    bodies = [line["response"]["body"] for line in jobs.read_lines(tmp_path / "out")]
    assert [body["usage"]["total_tokens"] for body in bodies] == [1024, 1024]


def test_min_tokens_is_a_demand(server):
    fields = {"model": "picky", "prompt": [70] * 1020, "max_tokens": 100}
    assert server.complete(**fields, min_tokens=4).json["usage"]["completion_tokens"] == 4
    assert server.complete(**fields, min_tokens=5).error["param"] == "min_tokens"


@pytest.mark.parametrize(
    "hint",
    [
        {"reasoning_effort": "high"},
        {"verbosity": "low"},
        {"thinking_token_budget": 2},
        {"vllm_xargs": {"depth": 1}},
        {"return_prompt_text": "false"},
    ],
    ids=str,
)
def test_a_hint_that_the_model_cannot_follow_changes_nothing(server, hint):
    for ask in (server.chat, server.complete):
        assert ask(**hint).json["choices"] == ask().json["choices"]


def test_a_thinking_budget_that_could_be_passed_is_refused_by_name(guarded):
    fields = {"chat_template": "{{ messages[0].content }}<think>", "max_tokens": 4}
    assert guarded.chat(**fields, thinking_token_budget=3).error["param"] == "thinking_token_budget"
    for budget in (4, -1):
        assert guarded.chat(**fields, thinking_token_budget=budget).status == 200


def test_numbers_as_text_and_flags_as_numbers_give_the_same_reply(server):
    loose = server.chat(temperature="0", max_tokens="2", logprobs=0, stream="false").json
    assert loose["choices"] == server.chat(max_tokens=2).json["choices"]
    assert server.complete(logprobs=False).json["choices"] == server.complete().json["choices"]
    chunks = server.chat(stream=1, stream_options={"include_usage": "true"}, max_tokens=0).chunks
    assert chunks[-1]["usage"]["completion_tokens"] == 0


VALUES = [True, False, 0, 1, 2, 1.0, 2.5, "1", "0", "-3", "+3", " 4 ", "2.0", "2.5", "1_000", "1e2"]
VALUES += ["_1", "", "true", "False", "YES", "off", "t", "null", "hot", [], {}]


@pytest.mark.parametrize(
    ("name", "kind", "place"),
    [
        ("seed", int, lambda value: value),
        ("temperature", float, lambda value: value),
        ("echo", bool, lambda value: value),
        ("stop", str | list[str], lambda value: [value]),
        ("stop_token_ids", list[int], lambda value: [value]),
        ("logit_bias", dict[str, float], lambda value: {"5": value}),
        ("prompt", list[list[int]], lambda value: [[value]]),
    ],
)
def test_values_are_read_as_pydantic_reads_them(name, kind, place):
    for value in map(place, VALUES):
        body = json.dumps({"prompt": "a", name: value}).encode()
        try:
            expected = pydantic.TypeAdapter(kind).validate_python(value)
        except pydantic.ValidationError:
            with pytest.raises(InvalidRequestError, match=name):
                decode_request(body, CompletionRequest)
        else:
            assert repr(getattr(decode_request(body, CompletionRequest), name)) == repr(expected)


def test_a_prompt_of_digits_stays_text_beside_a_loose_field():
    assert decode_request(b'{"prompt": ["12"], "n": "1"}', CompletionRequest).prompt == ["12"]


def test_a_json_schema_format_without_its_schema_is_any_object(server):
    bare = {"type": "json_schema", "json_schema": {"name": "answer"}}
    expected = server.chat(response_format={"type": "json_object"}).json["choices"]
    assert server.chat(response_format=bare).json["choices"] == expected


def test_an_image_within_a_message_is_refused_by_name(server):
    messages = [{"role": "user", "content": "What is this?", "images": ["AAAA"]}]
    for path in ("/v1/chat/completions", "/tokenize"):
        reply = server.post(path, {"model": "tiny", "messages": messages})
        assert (reply.status, reply.error["param"]) == (400, "messages[0].images")
    assert server.chat(messages=[messages[0] | {"images": []}]).status == 200


def test_an_untidy_history_gives_one_whole_prompt_by_every_way_in(server, picky_llama):
    call = {"function": {"name": "f", "arguments": '{"v": "unfini'}}
    messages = [
        {"role": "assistant", "content": "Welcome"},
        {"role": "user", "content": "Go"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "Bad JSON"},
        {"role": "developer", "content": "Retry"},
    ]
    fields = {"model": "picky", "messages": messages}
    token_ids = server.chat(**fields, return_token_ids=True).json["prompt_token_ids"]
    assert server.post("/tokenize", fields).json["tokens"] == token_ids
    with LLM(picky_llama) as llm:
        [output] = llm.chat(messages, SamplingParams(max_tokens=1), use_tqdm=False)
    assert output.prompt_token_ids == token_ids
    assert all(text in output.prompt for text in ("Welcome", "Go", "unfini", "Bad JSON", "Retry"))
