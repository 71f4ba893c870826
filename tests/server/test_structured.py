"""Structured output over HTTP."""

import contextlib
import enum
import json
import select
import socket

import openai
import pydantic
import pytest

from tests.server.servers import Reply, text_of, wait_until

FLAG = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
FLAGS = [{"ok": True}, {"ok": False}]


def as_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "it", "schema": schema, "strict": True}}


def test_every_spelling_of_a_constraint_holds(server):
    for fields in (
        {"response_format": as_format(FLAG)},
        {"response_format": {"type": "json_object"}, "guided_json": json.dumps(FLAG)},
        {"structured_outputs": {"json": FLAG}, "response_format": {"type": "text"}},
        {"structured_outputs": {"regex": '\\{"ok":true\\}', "choice": None}},
        {"guided_regex": '\\{"ok":true\\}', "guided_decoding_backend": "outlines"},
        {"guided_choice": ['{"ok": false}']},
        {"guided_grammar": 'root ::= "{\\"ok\\":" ("true" | "false") "}"'},
    ):
        [chat] = server.chat(max_tokens=64, **fields).json["choices"]
        assert (json.loads(chat["message"]["content"]) in FLAGS, chat["finish_reason"]) == (
            1,
            "stop",
        )
        chunks = server.complete(prompt=["a", "b"], max_tokens=64, stream=True, **fields).chunks
        assert json.loads(text_of(chunks, 1)) in FLAGS
    reply = server.complete(response_format={"type": "json_object"}, max_tokens=4)
    assert reply.json["choices"][0]["text"].startswith("{")


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"response_format": as_format({"type": "banana"})}, "banana"),
        ({"response_format": as_format({"$ref": "#/$defs/absent"})}, "absent"),
        ({"response_format": as_format(FLAG), "guided_regex": "a"}, "both constrain"),
        ({"guided_regex": "a", "use_beam_search": True}, "beam search"),
    ],
)
def test_a_bad_constraint_gets_a_400_beside_a_stream(server, fields, complaint):
    stream = server.start(prompt="Hi", max_tokens=30_000, ignore_eos=True, stream=True)
    with contextlib.closing(stream):
        refused = server.chat(stream=True, **fields)
        assert refused.status == 400
        assert complaint in refused.error["message"]
        generated = server.metric("vllm:generation_tokens_total")
        wait_until(lambda: server.metric("vllm:generation_tokens_total") > generated)


def test_a_grammar_that_leads_nowhere_is_the_requests_fault(server):
    fields = {"guided_grammar": 'start: "x" s "y"\ns: s s s | s s | "a"', "max_tokens": 900}
    [token] = server.post("/tokenize", {"model": "tiny", "prompt": "a"}).json["tokens"]
    reply = server.complete(logit_bias={str(token): 100}, **fields)
    assert (reply.status, reply.error["param"]) == (400, "structured_outputs")
    assert "ambiguous" in reply.error["message"]


def test_a_remote_reference_is_never_fetched(server):
    with socket.create_server(("127.0.0.1", 0)) as mock:
        url = f"http://127.0.0.1:{mock.getsockname()[1]}/schema.json"
        for fields in (
            {"guided_json": {"properties": {"a": {"$ref": url}}}},
            {"guided_json": {"$id": url, "$ref": "other.json"}},
            {"guided_json": {"$ref": "#/hidden", "hidden": {"$ref": url}}},
            {"guided_grammar": f"start: %json {json.dumps({'$ref': url})}"},
        ):
            refused = server.chat(**fields)
            assert refused.status == 400
            assert "127.0.0.1" in refused.error["message"]
        server.chat(guided_json={"$schema": url, "type": "boolean"})
        assert not select.select([mock], [], [], 0)[0]


def test_a_grammar_that_is_slow_to_compile_holds_nobody_up(server):
    # Converting a chain of rules from GBNF takes the square of its length.
    rules = ["root ::= r0", *(f"r{n} ::= r{n + 1}" for n in range(9000)), 'r9000 ::= "a"']
    fields = {"prompt": "Hi", "guided_grammar": "\n".join(rules), "stream": True}
    with contextlib.ExitStack() as stack:
        slow = [
            stack.enter_context(contextlib.closing(server.start(**fields)))
            for _ in range(3)  # more than there are threads for text
        ]
        assert server.complete(max_tokens=2).status == 200
        assert server.complete(guided_choice=["quick"]).json["choices"][0]["text"] == "quick"
        assert not select.select([each.sock for each in slow], [], [], 0)[0]
        for each in slow:
            refused = Reply.read(each.getresponse())
            assert refused.status == 400
            assert "2 seconds to compile" in refused.error["message"]


def test_openai_parses_a_nested_model(server):
    class Continent(enum.Enum):
        EUROPE = "Europe"
        ASIA = "Asia"

    class Country(pydantic.BaseModel):
        name: str = pydantic.Field(max_length=12)
        continent: Continent

    class City(pydantic.BaseModel):
        city: str = pydantic.Field(max_length=12)
        country: Country

    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
        reply = client.chat.completions.parse(
            model="smol",
            messages=[{"role": "user", "content": "Describe the city of Paris in JSON."}],
            response_format=City,
            temperature=0,
            max_tokens=80,
        )
    parsed = reply.choices[0].message.parsed
    assert (parsed.city, parsed.country.name) == ("Paris", "France")
