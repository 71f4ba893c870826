"""Clients that leave, lag or come in crowds cost the others nothing, and leave nothing behind."""

import asyncio
import contextlib
import http.client
import json
import random
import re
import select
import socket

import pytest

from ebbtide.platform.system import proportional_bytes
from ebbtide.server.http.sockets import raise_open_file_limit
from tests.server.servers import LONG, Reply, text_of, wait_until

GENERATED = "vllm:generation_tokens_total"


def wait_for_open_requests(server, count):
    def num_open():
        return sum(s.value for s in server.samples("vllm:num_requests_"))

    wait_until(lambda: num_open() == count, f"{count} open requests")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("padding", [0, 70_000, 1_000_000])
def test_a_request_whose_client_leaves_the_queue_never_runs(server, stream, padding):
    before = server.metric(GENERATED)
    with server.paused():
        with contextlib.closing(server.start(**LONG, n=2, stream=stream, user="a" * padding)):
            wait_for_open_requests(server, 1)
        server.wait_until_idle()
    assert server.metric(GENERATED) == before


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_all_choices_end_when_the_client_leaves(server, stream, phase):
    before = server.metric(GENERATED)
    aborted = server.metric("vllm:request_success_total", finished_reason="abort")
    prompt = random.Random(stream).choices(range(3, 300), k=30_000 if phase == "prefill" else 3)
    max_tokens = 32_000 - len(prompt)
    fields = {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True, "n": 2}
    with contextlib.closing(server.start(**fields, stream=stream)):
        wait_until(lambda: server.metric("vllm:kv_cache_usage_perc") > 0)
    server.wait_until_idle()
    assert server.metric(GENERATED) - before < max_tokens
    assert server.metric("vllm:request_success_total", finished_reason="abort") == aborted + 2


def test_pipelined_requests_are_answered_in_order_and_end_with_their_connection(server):
    def request(**fields):
        body = json.dumps({"model": "tiny", "prompt": "Hello", **fields}).encode()
        return b"POST /v1/completions HTTP/1.1\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)

    with server.socket() as sock, sock.makefile("rb") as replies:
        sock.sendall(request(request_id="a") + request(**LONG, request_id="b", stream=True) * 2)
        ids = (line.split()[1] for line in replies if line.startswith(b"x-request-id"))
        assert [next(ids), next(ids)] == [b"a", b"b"]


def test_a_silent_stream_gets_comments_and_then_its_tokens(server):
    with server.paused():
        connection = server.start(prompt="Hello", stream=True)
        response = connection.getresponse()
        assert [response.readline() for _ in range(4)] == [b": keep-alive\n", b"\n"] * 2
    assert text_of(Reply.read(response).chunks) == server.complete().json["choices"][0]["text"]
    connection.close()


def test_a_slow_reader_gets_everything_in_merged_chunks_and_holds_nobody_up(server):
    fields = {"prompt": [5], "max_tokens": 2500, "ignore_eos": True, "logprobs": 20}
    fields["return_tokens_as_token_ids"] = True
    with contextlib.closing(server.start(**fields, stream=True)) as connection:
        response = connection.getresponse()
        [whole] = server.complete(**fields).json["choices"]
        server.wait_until_idle()
        chunks = Reply.read(response).chunks
    assert text_of(chunks) == whole["text"]
    assert len(chunks[-1]["choices"][0]["logprobs"]["tokens"]) > 1000


def test_a_slow_reader_of_plain_text_gets_all_of_it_in_order(server):
    fields = {"prompt": [[5], [6], [7], [8]], "max_tokens": 2500, "ignore_eos": True}
    options = {"include_usage": True, "continuous_usage_stats": True}
    with contextlib.closing(server.start(**fields, stream=True, stream_options=options)) as late:
        response = late.getresponse()
        choices = server.complete(**fields).json["choices"]
        server.wait_until_idle()
        chunks = Reply.read(response).chunks
    assert [text_of(chunks, index) for index in range(4)] == [choice["text"] for choice in choices]
    totals = [chunk["usage"]["completion_tokens"] for chunk in chunks]
    assert totals == sorted(totals)
    assert totals[-1] == 10_000
    assert len(chunks) < 5_000


def test_usage_and_stops_count_committed_tokens_while_drafts_are_accepted(server):
    def accepted():
        server.wait_until_idle()
        return server.metric("vllm:spec_decode_num_accepted_tokens_total", model_name="smol")

    before = accepted()
    fields = {"model": "smol", "prompt": "red green blue " * 8 + "red", "stream": True}
    fields["stream_options"] = {"include_usage": True}
    chunks = server.complete(**fields, n=2, max_tokens=9, ignore_eos=True).chunks
    assert (chunks[-1]["choices"], chunks[-1]["usage"]["completion_tokens"]) == ([], 18)
    assert text_of(chunks, 0) == text_of(chunks, 1) == " green blue red" * 3
    chunks = server.complete(**fields, max_tokens=20, stop="red green bl").chunks
    assert (text_of(chunks), chunks[-1]["usage"]["completion_tokens"]) == (" green blue ", 5)
    assert accepted() > before


@pytest.mark.parametrize("kind", ["complete", "chat"])
def test_a_chunk_of_text_alone_is_a_full_chunk_without_the_extras(server, kind):
    def shapes(**extras):
        chunks = getattr(server, kind)(
            stream=True, max_tokens=400, ignore_eos=True, **extras
        ).chunks
        for chunk in chunks:
            for part in (chunk, *chunk["choices"]):
                for key in ("id", "created", "token_ids", "prompt_token_ids"):
                    part.pop(key, None)
        # Chunks merge by chance, so their text is compared only as a whole.
        forms = {re.sub(r'"(text|content)": "(\\.|[^"])*"', "", json.dumps(c)) for c in chunks}
        return text_of(chunks), forms

    assert shapes() == shapes(return_token_ids=True)


def test_a_client_that_never_reads_is_dropped_and_its_request_aborted(guarded):
    with contextlib.closing(guarded.start(**LONG, logprobs=20, stream=True)) as connection:
        response = connection.getresponse()
        guarded.wait_until_idle()
        with pytest.raises((http.client.IncompleteRead, OSError)):
            response.read()


@pytest.mark.parametrize(("fields", "interval"), [({}, 4), ({"stream_interval": 9}, 9)])
def test_stream_interval_gathers_tokens_after_the_first(guarded, fields, interval):
    fields = {"max_tokens": 60, "ignore_eos": True, "return_token_ids": True, **fields}
    chunks = guarded.complete(stream=True, **fields).chunks
    sizes = [len(chunk["choices"][0]["token_ids"]) for chunk in chunks]
    assert sum(sizes) == 60
    assert all(size >= interval for size in sizes[1:-1])
    del fields["return_token_ids"]
    assert len(guarded.complete(stream=True, **fields).chunks) <= 60 // interval + 2


def test_a_full_queue_answers_429_until_there_is_room(guarded):
    with guarded.paused():
        waiting = [guarded.start(prompt="Hello", n=2), guarded.start(prompt="Hello")]
        wait_for_open_requests(guarded, 2)
        for stream in (False, True):
            refused = guarded.complete(stream=stream)
            assert (refused.status, refused.headers["retry-after"]) == (429, "1")
            assert "--max-num-queued-reqs" in refused.error["message"]
    for connection in waiting:
        assert Reply.read(connection.getresponse()).status == 200
        connection.close()
    assert guarded.complete(n=5).status == 200


def test_a_lower_priority_number_goes_first(server):
    fields = {"model": "picky", "prompt": list(range(200, 240))}
    with server.paused():
        # Their prompts are alike, so the one that runs second finds the other's in the cache.
        late = server.start(**fields, priority=5)
        wait_for_open_requests(server, 1)
        urgent = server.start(**fields, priority=-5)
        wait_for_open_requests(server, 2)
    usages = [Reply.read(connection.getresponse()).json["usage"] for connection in (urgent, late)]
    assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [0, 32]
    late.close()
    urgent.close()


def test_short_requests_are_answered_while_a_huge_text_is_tokenised(server):
    body = {"model": "smol", "prompt": "tide and ebb, " * 100_000}
    with contextlib.closing(server.send("POST", "/tokenize", body)) as huge:
        answered = 0
        while not select.select([huge.sock], [], [], 0)[0]:
            assert server.complete(max_tokens=2, stream=True).status == 200
            answered += 1
        assert Reply.read(huge.getresponse()).json["count"] > 400_000
    assert answered > 10


async def send_request(server, **fields):
    reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
    body = json.dumps({"model": "tiny", "temperature": 0, "ignore_eos": True, **fields}).encode()
    head = b"POST /v1/completions HTTP/1.1\r\nConnection: close\r\nContent-Length: %d\r\n\r\n"
    return reader, writer, head % len(body) + body


async def completes_or_is_refused(server, **fields):
    """Returns the status, having checked that a reply with 200 is whole."""
    reader, writer, request = await send_request(server, **fields)
    writer.write(request)
    reply = await reader.read()
    writer.close()
    status = int(reply[9:12])
    assert status == 429 or b'"finish_reason":"length"' in reply, reply[-300:]
    return status


def test_the_default_queue_takes_2000_requests_at_once(server):
    raise_open_file_limit()

    async def crowd():
        with server.paused():
            fields = {"prompt": list(range(3, 259)), "max_tokens": 2}
            tasks = [
                asyncio.create_task(completes_or_is_refused(server, **fields)) for _ in range(2000)
            ]
            await asyncio.to_thread(wait_for_open_requests, server, 2000)
        return await asyncio.gather(*tasks)

    assert set(asyncio.run(crowd())) == {200}


def test_a_thousand_connections_of_all_manners_leave_nothing_behind(launch):
    raise_open_file_limit()
    flags = ("--no-enable-prefix-caching", "--max-num-queued-reqs", "700", "--enable-sleep-mode")
    server = launch(*flags, "--disable-uvicorn-access-log").ready()
    server.complete(stream=True, logprobs=5)
    server.wait_until_idle()
    memory_before = proportional_bytes(server.process.pid)
    rng = random.Random(0)

    async def leaves(fields, when, share):
        reader, writer, request = await send_request(server, **fields | {"max_tokens": 200})
        writer.write(request[: int(share * len(request))] if when == "uploading" else request)
        if when == "reading" and fields["stream"]:
            with contextlib.suppress(asyncio.IncompleteReadError):
                await reader.readexactly(int(share * 3000))
        else:
            await asyncio.sleep(share)
        writer.transport.abort()

    def never_reads(fields):
        connection = server.start(
            **fields | {"max_tokens": 300, "logprobs": 20, "ignore_eos": True}
        )
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        return connection

    def some_fields():
        prompt = rng.choices(range(3, 300), k=rng.randint(1, 60))
        return {"prompt": prompt, "max_tokens": 12, "stream": rng.random() < 0.7}

    async def crowd():
        moments = ("uploading", "waiting", "reading")
        with server.paused():  # so that all are open at once, however fast the machine is
            deaf = [never_reads(some_fields()) for _ in range(30)]
            staying = [completes_or_is_refused(server, **some_fields()) for _ in range(637)]
            leaving = [leaves(some_fields(), rng.choice(moments), rng.random()) for _ in range(333)]
            everyone = asyncio.gather(*staying, *leaving)
            await asyncio.sleep(0.3)
        statuses = (await everyone)[: len(staying)]
        await asyncio.to_thread(server.wait_until_idle)
        for connection in deaf:
            connection.close()
        return statuses

    statuses = asyncio.run(crowd())
    assert set(statuses) <= {200, 429}
    assert statuses.count(200) > 300
    allowance = 32 * 2**20  # Python keeps some partly used arenas
    wait_until(lambda: proportional_bytes(server.process.pid) < memory_before + allowance, "memory")
    assert "Traceback" not in server.log
