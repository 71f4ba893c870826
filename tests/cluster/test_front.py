"""The front and the relay, in the failures that a real cluster cannot be made to show on cue."""

import asyncio
import json
import types

from ebbtide.cluster.replicas import front, relay
from ebbtide.cluster.replicas.front import Front, ReplicaLostError
from ebbtide.cluster.replicas.relay import Piece, Relayed
from ebbtide.config.server import ServerSettings
from ebbtide.server.http.asgi import Peer
from ebbtide.serving.memory.budget import RequestBudget
from tests.config.command_line import serve_settings

STREAM = Piece(200, {"content-type": "text/event-stream", "x-request-id": "r"}, b"", False)
WHOLE = {"content-type": "application/json", "x-request-id": "r"}
DIES, HANGS = "dies", "hangs"


async def acted(step):
    if step is DIES:
        raise ReplicaLostError
    if step is HANGS:
        await asyncio.Event().wait()
    return step


class Scripted:
    """Each call of one replica follows the next script. A call of all takes each first step."""

    def __init__(self, *scripts):
        self.scripts = list(scripts)
        self.chosen = []
        self.requests = []

    async def ask_one(self, request, route):
        self.requests.append(request)
        self.chosen.append(route.choose("xyz"))
        for step in self.scripts.pop(0):
            yield await acted(step)

    async def ask_all(self, request):
        return [acted(script[0]) for script in self.scripts]


async def call(service, path="/v1/completions", body=b"{}", headers=()):
    sent = []

    async def receive():
        return {"type": "http.request", "body": body, "more_body": False}

    async def send(message):
        sent.append(message)

    scope = {"method": "POST" if body else "GET", "path": path, "query_string": b""}
    scope |= {"type": "http", "headers": list(headers)}
    scope["state"] = {"connection": Peer(service.budget)}
    await service.app(scope, receive, send)
    assert not sent[-1]["more_body"]
    return sent[0]["status"], b"".join(message["body"] for message in sent[1:])


def replica_context():
    async_llm = types.SimpleNamespace(budget=RequestBudget.fixed())
    return types.SimpleNamespace(settings=ServerSettings(), async_llm=async_llm)


def answer(replicas, *arguments):
    return asyncio.run(call(Front(serve_settings("m -dp 3"), replicas), *arguments))


def error_event(body):
    *_, event, done, _ = body.split(b"\n\n")
    assert done == b"data: [DONE]"
    return json.loads(event.removeprefix(b"data: "))["error"]


def test_a_request_that_kills_replicas_gets_only_two():
    replicas = Scripted([DIES], [DIES], [DIES])
    assert answer(replicas)[0] == 503
    assert replicas.chosen == ["x", "y"]


def test_a_key_decides_the_tenant_on_the_replica_and_the_route_to_it(monkeypatch):
    replicas = Scripted(*[[Piece(200, WHOLE, b"{}", True)]] * 3)
    service = Front(serve_settings("m -dp 3 --api-key one two"), replicas)
    body = json.dumps({"prompt": "tide " * 200}).encode()

    async def tell_tenant(context, exchange):
        await exchange.reply(exchange.tenant)

    async def tenant_on_replica(key):
        await call(service, body=body, headers=[(b"authorization", b"Bearer " + key)])
        [piece] = [
            piece async for piece in relay.pieces_of_reply(replica_context(), replicas.requests[-1])
        ]
        return json.loads(piece.body)

    monkeypatch.setitem(relay._HANDLERS, ("POST", "/v1/completions"), tell_tenant)
    first, second, again = (asyncio.run(tenant_on_replica(key)) for key in (b"one", b"two", b"one"))
    assert first == again != second
    assert replicas.chosen == ["x", "y", "x"]


def test_a_moved_stream_that_is_refused_ends_with_that_error():
    error = {"message": "full", "type": "rate_limit_error", "param": None, "code": "queue_full"}
    refusal = Piece(429, WHOLE, json.dumps({"error": error}).encode(), True)
    waiting = Piece(200, {}, b": keep-alive\n\n", False)
    status, body = answer(Scripted([STREAM, waiting, DIES], [refusal]))
    assert (status, error_event(body)) == (200, error)


def test_a_stream_of_messages_moves_after_pings_and_fails_in_its_own_form():
    ping = b'event: ping\ndata: {"type":"ping"}\n\n'
    start = Piece(200, {}, b"event: message_start\ndata: {}\n\n", False)
    replicas = Scripted([STREAM, Piece(200, {}, ping, False), DIES], [STREAM, start, DIES])
    *events, last, _ = answer(replicas, "/v1/messages")[1].split(b"\n\n")
    assert len(events) == len(replicas.chosen) == 2
    error = json.loads(last.removeprefix(b"event: error\ndata: "))
    assert (error["type"], error["error"]["type"]) == ("error", "overloaded_error")


def test_health_and_metrics_go_on_beside_a_hung_replica(monkeypatch):
    monkeypatch.setattr(front, "_ANSWER_SECONDS", 0.05)
    well, ill = Piece(200, WHOLE, b"", True), Piece(503, WHOLE, b"", True)
    assert answer(Scripted([HANGS], [DIES], [ill], [well]), "/health", b"")[0] == 200
    assert answer(Scripted([HANGS], [DIES], [ill]), "/health", b"")[0] == 503
    assert answer(Scripted(), "/health", b"")[0] == 503
    assert b"ebbtide:replicas 1.0" in answer(Scripted([HANGS], [DIES], [well]), "/metrics", b"")[1]
    assert b"ebbtide:replicas 0.0" in answer(Scripted(), "/metrics", b"")[1]


def test_a_hung_replica_holds_up_only_the_responses_that_it_may_store(monkeypatch):
    monkeypatch.setattr(front, "_SEARCH_SECONDS", 0.05)
    found, absent = Piece(200, WHOLE, b"{}", True), Piece(404, WHOLE, b"{}", True)
    path = "/v1/responses/resp_1"
    assert answer(Scripted([HANGS], [absent], [found]), path, b"")[0] == 200
    assert answer(Scripted([DIES], [absent]), path, b"")[0] == 404
    assert answer(Scripted([HANGS], [absent]), path, b"")[0] == 503


def test_a_response_whose_replica_dies_ends_with_its_own_protocols_error():
    created = Piece(200, {}, b"event: response.created\ndata: {}\n\n", False)
    _, body = answer(Scripted([STREAM, created, DIES]), "/v1/responses")
    name, data = body.removeprefix(created.body).split(b"\ndata: ")
    assert (name, json.loads(data)["code"]) == (b"event: error", "engine_unavailable")


def test_held_requests_are_bounded_and_a_shutdown_ends_them_with_an_error(monkeypatch):
    monkeypatch.setattr(front, "MAX_HELD_BYTES", 32 << 20)
    replicas = Scripted([STREAM, HANGS], [HANGS], [Piece(200, WHOLE, b"{}", True)])
    service = Front(serve_settings("m -dp 3 --max-body-bytes 8MiB"), replicas)
    large = b" " * (7 << 20)

    async def scenario():
        held = [asyncio.create_task(call(service, body=large)) for _ in range(2)]
        while len(replicas.chosen) < 2:
            await asyncio.sleep(0)
        assert (await call(service, body=large))[0] == 429
        service.fail_all("shut down.")
        (_, stream), (status, _) = await asyncio.gather(*held)
        assert (error_event(stream)["message"], status) == ("shut down.", 503)
        assert (await call(service, body=large))[0] == 200

    asyncio.run(scenario())


def test_a_replica_writes_no_further_than_what_has_been_taken(monkeypatch):
    event, written = b"data: %b\n\n" % (b"x" * 300_000), []

    def parts():
        for start in range(0, len(event), 1000):
            written.append(start)
            yield event[start : start + 1000]

    async def handler(context, exchange):
        async with exchange.event_stream():
            await exchange.write_events(parts())

    async def scenario():
        request = Relayed("POST", "/v1/completions", {}, b"", "id", False, b"")
        body = b""
        async for piece in relay.pieces_of_reply(replica_context(), request):
            await asyncio.sleep(0.01)
            body += piece.body
            assert 1000 * len(written) - len(body) < 100_000
        return body

    monkeypatch.setitem(relay._HANDLERS, ("POST", "/v1/completions"), handler)
    assert asyncio.run(scenario()) == event + b"data: [DONE]\n\n"
