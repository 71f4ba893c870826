"""The load generator against a scripted server."""

import shutil
import socket
import ssl
import subprocess
import threading

import pytest

from ebbtide import SettingsError
from ebbtide.bench.data.datasets import SampleRequest
from ebbtide.bench.serve import http_client
from ebbtide.bench.serve.http_client import Address
from ebbtide.bench.serve.load import Target, run_load
from tests.bench.serve.mock_server import MODEL, MockServer, event

TOKEN = event({"choices": [{"text": "a"}]})
ONE = [SampleRequest("one two three", 3, 4)]


def target(server, **options):
    return Target(Address.from_url(server.url), MODEL, **options)


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize("stream", [False, True])
def test_tokens_and_text_are_those_that_the_server_sent(mock, chat, stream):
    (outcome,) = run_load(target(mock, chat=chat, stream=stream), ONE).outcomes
    assert outcome.error is None
    assert (outcome.prompt_tokens, outcome.output_tokens) == (3, 4)
    assert outcome.text == " r0t0 r0t1 r0t2 r0t3"
    assert len(outcome.itls) == (3 if stream else 0)
    assert (outcome.ttft is not None) == stream
    assert mock.paths == ["/v1/chat/completions" if chat else "/v1/completions"]


def test_second_turn_carries_the_first_turns_answer(mock):
    request = SampleRequest("first", 1, 2, system="rules", follow_ups=("second",))
    assert len(run_load(target(mock, chat=True), [request]).outcomes) == 2
    assert mock.bodies[1]["messages"] == [
        {"role": "system", "content": "rules"},
        {"role": "user", "content": "first"},
        {"role": "assistant", "content": " r0t0 r0t1"},
        {"role": "user", "content": "second"},
    ]


def test_turn_after_a_failed_one_counts_as_failed(mock):
    mock.script = lambda handler, body, number: handler.send_whole(500, b"")
    request = SampleRequest("first", 1, 2, follow_ups=("second",))
    outcomes = run_load(target(mock, chat=True), [request]).outcomes
    assert [outcome.error[:8] for outcome in outcomes] == ["HTTP 500", "not sent"]
    assert len(mock.bodies) == 1


@pytest.mark.parametrize(("limit", "together"), [(3, 3), (None, 12)])
def test_as_many_requests_are_open_as_the_limit_allows(mock, limit, together):
    barrier = threading.Barrier(together, timeout=60)
    answered, open_counts = [], []

    def script(handler, body, number):
        open_counts.append(number + 1 - len(answered))
        barrier.wait()
        answered.append(number)
        handler.answer(body)

    mock.script = script
    outcomes = run_load(target(mock), ONE * 12, limit).outcomes
    assert [outcome.error for outcome in outcomes] == [None] * 12
    assert max(open_counts) == together


def test_requests_are_sent_in_order_of_arrival_and_reported_in_the_given_order(mock):
    requests = [SampleRequest("late one", 2, 1, arrival=0.05), SampleRequest("early", 1, 1)]
    outcomes = run_load(target(mock), requests, max_concurrency=1).outcomes
    assert [body["prompt"] for body in mock.bodies] == ["early", "late one"]
    assert [outcome.prompt_tokens for outcome in outcomes] == [2, 1]


def hang_up(handler):
    handler.close_connection = True


@pytest.mark.parametrize(
    ("misbehave", "cause"),
    [
        (lambda h: h.send_whole(429, {"error": {"message": "Full."}}), "HTTP 429: Full."),
        (lambda h: h.send_whole(502, b"<b>Bad\x1b[2J\r\ngateway"), "HTTP 502: <b>Bad [2J gateway"),
        (lambda h: h.send_stream([TOKEN], complete=False), "closed the connection"),
        (hang_up, "closed the connection"),
        (lambda h: h.send_stream([TOKEN]), "neither a finish reason nor [DONE]"),
        (lambda h: h.send_stream([TOKEN, event({"error": {"message": "Died."}})]), "Died."),
        (lambda h: h.send_stream([event({"choices": [{"finish_reason": "abort"}]})]), "abort"),
        (lambda h: h.send_stream([b"data: {oops\n\n"]), "not OpenAI's JSON"),
        (lambda h: h.send_whole(200, {"choices": [{"text": "a"}]}), "not a stream"),
        (lambda h: h.wfile.write(b"SSH-2.0\r\n"), "not HTTP"),
        (lambda h: h.send_stream([TOKEN * 10_000]), "over the limit"),
    ],
)
def test_failed_request_is_kept_with_its_cause_and_spoils_no_other(
    mock, monkeypatch, misbehave, cause
):
    monkeypatch.setattr(http_client, "MAX_REPLY_BYTES", 100_000)
    mock.script = lambda h, body, number: misbehave(h) if number == 1 else h.answer(body)
    first, second, third = run_load(target(mock), ONE * 3, max_concurrency=1).outcomes
    assert cause in second.error
    assert (first.error, third.error, third.output_tokens) == (None, None, 4)


def test_silent_server_times_out(mock):
    mock.script = lambda handler, body, number: None
    (outcome,) = run_load(target(mock, timeout=0.05), ONE).outcomes
    assert outcome.error == "no complete reply within 0.05 s"


def test_refused_connection_is_a_failure():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = Address("127.0.0.1", closed.getsockname()[1])
        (outcome,) = run_load(Target(address, MODEL), ONE).outcomes
    assert outcome.error.startswith(f"cannot connect to {address}")


def test_reply_may_end_with_its_connection(mock):
    def script(handler, body, number):
        handler.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + TOKEN * 2 + b"data: [DONE]\n\n")
        handler.close_connection = True

    mock.script = script
    outcomes = run_load(target(mock), ONE * 2, max_concurrency=1).outcomes
    assert [(outcome.error, outcome.text) for outcome in outcomes] == [(None, "aa")] * 2


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_unknown_certificate_is_refused_unless_verification_is_off(tmp_path):
    pem = tmp_path / "server.pem"
    command = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -keyout"
    subprocess.run([*command.split(), pem, "-out", pem], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem)
    server = MockServer()
    server.socket = context.wrap_socket(server.socket, server_side=True)
    with server:
        url = server.url.replace("http", "https")
        (strict,) = run_load(Target(Address.from_url(url), MODEL), ONE).outcomes
        (lax,) = run_load(Target(Address.from_url(url, verify=False), MODEL), ONE).outcomes
    assert "certificate" in strict.error
    assert lax.output_tokens == 4


@pytest.mark.parametrize(
    ("url", "meant"),
    [
        ("localhost:9000", "http://localhost:9000"),
        ("http://localhost:9000/v1/", "http://localhost:9000"),
        ("https://localhost/proxy/v1", "https://localhost/proxy"),
        ("http://[::1]:8000", "http://[::1]:8000"),
    ],
)
def test_address_is_read_as_people_write_it(url, meant):
    assert str(Address.from_url(url)) == meant


@pytest.mark.parametrize("url", ["ftp://localhost", "http://", "localhost:port", "a:b@localhost"])
def test_bad_address_is_refused(url):
    with pytest.raises(SettingsError, match="address"):
        Address.from_url(url)


def test_header_cannot_add_a_line():
    with pytest.raises(SettingsError, match="line break"):
        Address("127.0.0.1", 1, headers=(("X-Note", "a\r\nX-Other: b"),))
