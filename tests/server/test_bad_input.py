"""Whatever is wrong with a request, it gets a 4xx that names the cause, and nobody else suffers."""

import codecs
import contextlib
import gzip
import http.client
import json

import pytest
import schemathesis
from hypothesis import given, settings
from hypothesis import strategies as st

from ebbtide.server.decoding import MAX_NESTING, decode_object
from ebbtide.types.errors import InvalidRequestError
from tests.server.servers import Reply

IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


def completion_with(member: bytes) -> bytes:
    return b'{"model": "tiny", "prompt": "Hello", ' + member + b"}"


BAD_BODIES = {
    "empty": (b"", "empty"),
    "cut short": (b'{"model": "tiny", "prompt": "Hel', "not valid JSON"),
    "a form": (b"prompt=Hello", "not valid JSON"),
    "a list": (b"[1]", "JSON object"),
    "Latin-1": (completion_with(b'"stop": "caf\xe9"'), "UTF-8"),
    "UTF-16": ('{"prompt": "a"}'.encode("utf-16"), "UTF-8"),
    "high surrogate": (completion_with(rb'"stop": "a\ud83d"'), "surrogate"),
    "low surrogate": (completion_with(rb'"stop": "\\ud83d\uDE00b"'), "surrogate"),
    "surrogate in a key": (completion_with(rb'"\ud800 and more": 1'), "surrogate"),
    "NaN": (completion_with(b'"temperature": NaN'), "NaN"),
    "minus infinity": (completion_with(b'"logit_bias": {"5": -Infinity}'), "-Infinity"),
    "too large a float": (completion_with(b'"top_p": 1e999'), "out of range"),
    "too long an integer": (completion_with(b'"seed": ' + b"9" * 5000), "out of range"),
    "nested": (completion_with(b'"user": ' + b"[" * 100 + b"]" * 100), "nested"),
    "nested without end": (b'{"a":' * 200_000, "nested"),
}


@pytest.mark.parametrize(("body", "cause"), BAD_BODIES.values(), ids=BAD_BODIES)
def test_a_body_that_is_not_good_json_is_refused_with_the_cause(server, body, cause):
    for path in ("/v1/completions", "/v1/chat/completions", "/tokenize", "/detokenize"):
        reply = server.post(path, body)
        assert reply.status == 400
        assert cause in reply.error["message"]


BAD_COMPLETIONS = [
    *({"prompt": prompt} for prompt in (None, "", [], [[]], ["hi", ""], [5, "a"], 5, [1.5])),
    *({"prompt": prompt} for prompt in ([300], [-1], [2**70], {"prompt": "a"}, ["a"] * 4097)),
    *({"logit_bias": {key: 1}} for key in ("300", "-1", "dog")),
    *({"max_tokens": value} for value in ("eight", -1, 1.5)),
    *({"temperature": value} for value in ("hot", -1, 10**400, [1])),
    {"stop_token_ids": [300]},
    {"stop": [1]},
    {"n": 0},
    {"n": 16_384, "prompt": ["a", "b"]},
    {"prompt": ["a"] * 2000, "stop": [str(number) * 200 for number in range(100)]},
    {"logprobs": 21},
    {"echo": "perhaps"},
    {"best_of": 3},
    {"stream_interval": 0},
    {"cache_salt": ""},
    {"priority": 2**64},
    {"request_id": "a" * 257},
    {"suffix": "the end"},
    {"guided_json": 5},
    {"guided_regex": ["a+"]},
    {"structured_outputs": {"choice": ["a"], "regex": "a"}},
    {"structured_outputs": {"choices": ["a"]}},
]
BAD_CHATS = [
    *({"messages": value} for value in (None, [], "Hello", [{"content": "a"}], [{"role": 5}])),
    {"messages": [{"role": "user", "content": [IMAGE]}]},
    {"top_logprobs": 2},
    {"max_completion_tokens": -1},
    {"functions": [{"name": "pick"}]},
    {"tool_choice": "required"},
    {"response_format": {"type": "json_schema"}},
    {"response_format": {"type": "yaml"}},
    {"reasoning_effort": "lots"},
    {"chat_template": "{{ messages }}"},
]


def test_a_wrong_field_is_refused_by_name_before_any_stream_starts(server):
    for ask, cases in ((server.complete, BAD_COMPLETIONS), (server.chat, BAD_CHATS)):
        for fields in cases:
            name = next(iter(fields))
            for stream in (False, True):
                reply = ask(**fields, stream=stream)
                assert reply.status == 400, (name, reply.body[:300])
                assert name in reply.error["message"]
                assert reply.error["param"].startswith(name)
                assert len(reply.error["message"].splitlines()) == 1
                assert len(reply.body) < 500


def test_fields_that_contradict_the_mode_are_refused(server):
    assert (
        server.complete(stream_options={"include_usage": True}).error["param"] == "stream_options"
    )
    assert server.complete(stream=True, prompt_logprobs=1).error["param"] == "prompt_logprobs"


def test_fields_that_ask_for_nothing_are_accepted(server):
    idle = {"tools": [], "tool_choice": "none", "response_format": {"type": "text"}, "user": "me"}
    assert server.chat(**idle).json["choices"] == server.chat().json["choices"]


def test_an_unknown_field_is_ignored_with_one_warning(server):
    for _ in range(2):
        assert server.complete(temprature=2).json["choices"] == server.complete().json["choices"]
    assert server.log.count("'temprature' in requests. Is it 'temperature'?") == 1


def test_a_template_that_raises_gives_its_message(server):
    reply = server.chat(model="picky", messages=[{"role": "assistant", "content": "Hello"}])
    assert reply.status == 400
    assert "the user must speak first" in reply.error["message"]


def test_a_model_must_be_one_of_the_servers(server):
    assert server.complete(model="absent").status == server.get("/v1/models/absent").status == 404
    unnamed = server.complete(model=None)
    assert unnamed.status == 400
    assert "'smol'" in unnamed.error["message"]


def test_wrong_routes_get_error_objects(server):
    assert "/v1/audio/speech" in server.post("/v1/audio/speech", {}).error["message"]
    reply = server.get("/v1/completions")
    assert (reply.status, reply.headers["allow"]) == (405, "POST")
    encoded = server.post("/tokenize", gzip.compress(b"{}"), **{"Content-Encoding": "gzip"})
    assert encoded.status == 415


def test_an_oversized_body_gets_413_whether_or_not_it_says_its_length(server):
    piece = b" " * 2**20
    for body in (piece * 17, iter([piece] * 17)):
        reply = server.post("/v1/completions", body)
        assert reply.status == 413
        assert "16,777,216" in reply.error["message"]


def test_a_body_may_start_with_a_byte_order_mark(server):
    body = codecs.BOM_UTF8 + completion_with(b'\r\n"temperature": 0') + b"\r\n"
    assert server.post("/v1/completions", body).json["choices"] == server.complete().json["choices"]


def test_endless_headers_are_cut_off(server):
    with server.socket() as sock:
        sock.sendall(b"GET /health HTTP/1.1\r\nX-Long: ")
        with pytest.raises(ConnectionError):
            sock.sendall(b"a" * 2**25)


def test_a_stalled_upload_gets_408_and_a_stalled_head_is_dropped(guarded):
    with guarded.socket() as head, guarded.socket() as silent, guarded.socket() as upload:
        head.sendall(b"POST /v1/completions HTTP/1.1\r\nContent-")
        upload.sendall(
            b"POST /v1/completions HTTP/1.1\r\nAuthorization: Bearer first-secret\r\n"
            b"Content-Length: 100\r\n\r\n{"
        )
        response = http.client.HTTPResponse(upload)
        response.begin()
        assert Reply.read(response).status == 408
        for sock in (head, silent):
            with contextlib.suppress(ConnectionError):
                assert sock.recv(1) == b""


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.text(),
    lambda values: st.lists(values) | st.dictionaries(st.text(), values),
    max_leaves=10,
)


@given(st.dictionaries(st.text(), JSON_VALUES, max_size=3), st.booleans())
@settings(max_examples=50)
def test_good_json_reads_as_the_standard_library_reads_it(value, ensure_ascii):
    assert decode_object(json.dumps(value, ensure_ascii=ensure_ascii).encode()) == value


def test_the_nesting_limit_is_exact_and_ignores_brackets_in_text():
    def nested(levels):
        return b'{"text": "[[[[", "a":' + b"[" * (levels - 1) + b"]" * (levels - 1) + b"}"

    assert decode_object(nested(MAX_NESTING))["text"] == "[[[["
    with pytest.raises(InvalidRequestError, match="nested"):
        decode_object(nested(MAX_NESTING + 1))


def test_schemathesis_finds_no_500_and_no_reply_outside_the_document(launch, tiny_llama):
    server = launch("--max-model-len", "64", model=tiny_llama).ready()
    schema = schemathesis.openapi.from_url(f"{server.url}/openapi.json")
    statuses = []
    for found in schema.get_all_operations():
        operation = found.ok()

        @given(st.one_of(*map(operation.as_strategy, schemathesis.GenerationMode)), st.booleans())
        @settings(max_examples=25 if operation.body else 5)
        def ask(case, keeps_model):
            if isinstance(case.body, dict) and not keeps_model:
                case.body.pop("model", None)
            response = case.call()
            statuses.append(response.status_code)
            assert response.status_code < 500, response.text
            if "json" in response.headers["content-type"][0]:
                case.operation.validate_response(response)

        ask()
    assert {200, 400} <= set(statuses)
    assert "Traceback" not in server.log
