"""No request passes the memory limit or holds up another. Memory is sampled from outside."""

import contextlib
import json
import os
import random
import select
import signal
import socket
import ssl
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import trustme

from ebbtide.server.http.sockets import raise_open_file_limit
from ebbtide.types.sizes import MIB
from tests.engine.hosting import KV_BYTES_PER_TOKEN, write_kv_heavy_model
from tests.pooling_models import write_encoder, write_modules
from tests.server.servers import Reply, Server, wait_until
from tests.server.watching import resident, within, write_tiny

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs proportional set sizes")

LIMIT = 300 * MIB
KEPT = 32 * MIB  # Python keeps some partly used arenas
POST = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n"
OPEN_ENDED = {"messages": [{"role": "user", "content": "Hi"}], "ignore_eos": True}
FLAGS = ("--disable-uvicorn-access-log", "--no-enable-prefix-caching", "--enable-admin-routes")


@pytest.fixture(scope="module")
def tiny(tmp_path_factory, smol_135m):
    return write_tiny(tmp_path_factory.mktemp("tiny"), smol_135m)


@pytest.fixture(scope="module")
def limited(tmp_path_factory, tiny):
    raise_open_file_limit()
    flags = ("--served-model-name", "tiny", "--memory-limit", LIMIT, *FLAGS)
    with Server(tmp_path_factory.mktemp("limited"), tiny, *flags) as server:
        server.ready().chat(logprobs=True, stream=True)
        server.wait_until_idle()
        server.at_rest = resident(server)
        yield server


@pytest.fixture
def server(limited, closing):
    """Through each test it stays within its limit, and afterwards it gives the memory back."""
    with within(limited, LIMIT):
        yield limited
        closing.all()
        limited.wait_until_idle()
    assert limited.complete(max_tokens=4).status == 200
    wait_until(lambda: resident(limited) < limited.at_rest + KEPT, "the memory to go back")
    assert "Traceback" not in limited.log


@pytest.fixture
def closing():
    with contextlib.ExitStack() as stack:

        def at_the_end(thing):
            return stack.enter_context(contextlib.closing(thing))

        at_the_end.all = stack.close
        yield at_the_end


@contextlib.contextmanager
def long_step(server):
    server.engine.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        server.engine.send_signal(signal.SIGCONT)


def send_what_fits(sock, data):
    sock.setblocking(False)
    with contextlib.suppress(OSError):
        sock.sendall(data)


def chat_in_background(server, closing, **fields):
    body = {"model": "tiny", **OPEN_ENDED, **fields}
    return closing(server.send("POST", "/v1/chat/completions", body))


def gauge(server, name, **labels):
    return server.metric(f"vllm:num_requests_{name}", **labels)


def test_many_choices_share_their_stop_strings(server):
    stop = [f"{number:0400}" for number in range(256)]
    choices = server.complete(n=16_384, stop=stop, max_tokens=1).json["choices"]
    assert [choice["index"] for choice in choices] == list(range(16_384))


def test_many_choices_share_their_long_sampling_fields(server):
    fields = {"logit_bias": dict.fromkeys(range(49_152), 1), "allowed_token_ids": [*range(49_152)]}
    assert len(server.complete(n=128, max_tokens=2, **fields).json["choices"]) == 128


@pytest.mark.parametrize("stream", [False, True])
def test_a_long_echo_in_many_choices_is_written_piece_by_piece(server, closing, stream):
    body = {"messages": [{"role": "assistant", "content": "tide " * 100_000}], "max_tokens": 1}
    body |= {"continue_final_message": True, "echo": True, "truncate_prompt_tokens": 8}
    response = chat_in_background(server, closing, **body, n=1000, stream=stream).getresponse()
    size = sum(map(len, iter(lambda: response.read(MIB), b"")))
    assert (response.status, size // 500_000) == (200, 1000)


@pytest.mark.parametrize(
    "prompt",
    ["1" * 15_000_000, "😀." * 400_000, " " * 15_000_000, [[]] * 3_000_000, [300] * 3_000_000],
    ids=["digits", "emoji", "spaces", "lists", "ids"],
)
def test_the_largest_bodies_are_parsed_and_tokenised_within_the_limit(server, prompt):
    def send(path):
        body = {"prompt": prompt, "truncate_prompt_tokens": 64, "max_tokens": 1}
        return server.post(path, body if "completions" in path else {"prompt": prompt[:900_000]})

    with ThreadPoolExecutor() as pool:
        replies = list(pool.map(send, ["/v1/completions"] * 3 + ["/tokenize"]))
    assert {reply.status for reply in replies} <= {200, 400, 429}
    if isinstance(prompt, str) and not prompt.isspace():
        assert send("/v1/completions").status == send("/tokenize").status == 200


# After the largest bodies: adding a model leaves its code in the HTTP process, which has less room.
def test_vectors_that_would_not_fit_in_the_limit_wait_on_disk(server, closing, tmp_path):
    def embed(count, encoding):
        body = {"input": ["cat"] * count, "encoding_format": encoding}
        response = closing(server.send("POST", "/v1/embeddings", body)).getresponse()
        return response.status, sum(map(len, iter(lambda: response.read(MIB), b"")))

    wide = write_modules(write_encoder(tmp_path, num_hidden_layers=1), dense=[5120])
    with server.also_serving(wide, "embedder", max_num_batched_tokens=128, max_num_seqs=32):
        assert embed(10_000, "bytes_only") == (200, 10_000 * 5120 * 4)
        assert embed(52_429, "float")[0] == 400


def test_long_new_words_leave_nothing_in_the_tokenizer(server):
    letters = random.Random(0).choices
    for _ in range(8):
        words = ("".join(letters("abcdefghijklmnopqrstuvwxyz", k=200)) for _ in range(1500))
        assert server.post("/tokenize", {"prompt": " ".join(words)}).status == 200


def test_thousands_of_unfinished_heads_keep_nobody_out(server, closing):
    head = POST + b"".join(b"x-%d: %b\r\n" % (line, b"a" * 990) for line in range(60))
    for _ in range(4000):
        send_what_fits(closing(server.socket()), head)
    assert server.complete(max_tokens=4).status == 200


def test_thousands_of_idle_connections_keep_nobody_out(server, closing):
    for _ in range(8000):
        closing(server.socket())
    assert server.complete(max_tokens=4).status == 200


@pytest.mark.parametrize(
    "data",
    [POST + b"a:\r\n" * 15_000, b"GET /version HTTP/1.1\r\nHost: localhost\r\n\r\n" * 5000],
    ids=["headers", "pipelined"],
)
def test_tiny_headers_and_requests_are_charged_as_the_objects_they_become(server, closing, data):
    for _ in range(300):
        send_what_fits(closing(server.socket()), data)
    assert server.complete(max_tokens=4).status == 200


@pytest.mark.parametrize("were_open", [False, True])
def test_thousands_of_uploads_during_one_long_step_wait_for_it(server, closing, were_open):
    request = POST + b"Content-Length: 300000\r\n\r\n" + b" " * 200_000
    sockets = [closing(server.socket()) for _ in range(2500 * were_open)]
    time.sleep(1.5 * were_open)
    with long_step(server):
        for sock in sockets or (closing(server.socket()) for _ in range(2500)):
            send_what_fits(sock, request)
        time.sleep(1)
    assert server.complete(max_tokens=4).status == 200


def test_a_burst_on_open_tls_connections_stays_within_the_limit(launch, tiny, tmp_path, closing):
    raise_open_file_limit()
    authority = trustme.CA()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "pem")
    flags = ("--ssl-certfile", tmp_path / "pem", "--memory-limit", LIMIT, *FLAGS)
    server = launch(*flags, model=tiny).ready()
    server.tls = ssl.create_default_context()
    authority.configure_trust(server.tls)
    with within(server, LIMIT):
        sockets = [closing(server.socket()) for _ in range(700)]
        with long_step(server):
            for sock in sockets:
                send_what_fits(sock, POST + b"Content-Length: 900000\r\n\r\n" + b" " * 800_000)
            time.sleep(1)
        assert server.complete(max_tokens=4).status == 200


def test_a_long_reply_that_is_read_slowly_holds_nobody_up(server, closing):
    fields = {"prompt": random.Random(0).choices(range(49_152), k=3500), "prompt_logprobs": 20}
    responses = [closing(server.start(**fields, max_tokens=1)).getresponse() for _ in range(3)]
    starts = [response.read(16_000) for response in responses]
    assert server.complete(max_tokens=4).status == 200
    [choice] = json.loads(starts[0] + responses[0].read())["choices"]
    assert [int(next(iter(each))) for each in choice["prompt_logprobs"][1:]] == fields["prompt"][1:]


def test_unread_output_goes_to_a_private_file_and_comes_back_the_same(server, closing):
    def spools():
        folder = f"/proc/{server.process.pid}/fd"
        links = (f"{folder}/{name}" for name in os.listdir(folder))
        return [
            os.stat(link) for link in links if os.path.isfile(link) and not os.stat(link).st_nlink
        ]

    fields = {"prompt": "Hi", "max_tokens": 1500, "ignore_eos": True, "logprobs": 20}
    unread = closing(server.start(**fields, stream=True))
    wait_until(lambda: server.metric("vllm:kv_cache_usage_perc") > 0 or spools())
    server.wait_until_idle()
    assert [status.st_mode & 0o777 for status in spools()] == [0o600]
    late = Reply.read(unread.getresponse()).chunks
    prompt = server.complete(**fields, stream=True).chunks

    def scores(chunks):
        return [top for chunk in chunks for top in chunk["choices"][0]["logprobs"]["top_logprobs"]]

    assert scores(late) == scores(prompt)
    wait_until(lambda: not spools())


def test_one_caller_with_every_slot_lets_a_small_request_in(server, closing):
    closing(server.start(prompt="Hi", n=16_384, max_tokens=30_000, ignore_eos=True))
    wait_until(lambda: gauge(server, "running"))
    assert server.complete(max_tokens=4).json["usage"]["completion_tokens"] == 4


def test_callers_that_fill_the_queue_with_choices_let_a_small_request_in(server, closing):
    many = {"prompt": "Hi", "n": 2048, "max_tokens": 30_000, "ignore_eos": True}
    for number in (1, 2):
        closing(server.start(**many))
        wait_until(lambda n=number: gauge(server, "running") + gauge(server, "waiting") >= n)
    assert "queue is full" in server.complete(**many).error["message"]
    assert server.complete(max_tokens=4).status == 200


def test_a_beam_search_that_outgrows_the_limit_is_ended_alone(server, long_llama):
    fields = {"use_beam_search": True, "n": 128, "logprobs": 20, "ignore_eos": True}
    with server.also_serving(long_llama, "few-words"):  # whose steps are quicker
        reply = server.complete(model="few-words", **fields, max_tokens=30_000)
    assert (reply.status, "--memory-limit" in reply.error["message"]) == (400, True)


def test_chats_without_max_tokens_run_as_far_as_there_are_slots_and_kv(launch, tiny, closing):
    server = launch("--memory-limit", "400MiB", *FLAGS, model=tiny).ready()
    with within(server, 400 * MIB):
        for index in range(128):
            chat_in_background(server, closing, logprobs=index % 2 == 0, stream=index % 3 == 0)
        wait_until(lambda: gauge(server, "running") == 128, "all the chats to run")


def test_an_open_ended_chat_with_logprobs_affects_no_other(tmp_path, tiny, long_llama, closing):
    models = [
        {"model": str(tiny), "served_model_name": "tiny"},
        {"model": str(long_llama), "served_model_name": "other"},
    ]
    (tmp_path / "serve.yaml").write_text(json.dumps({"models": models}))
    with Server(
        tmp_path, "--config", tmp_path / "serve.yaml", "--memory-limit", "400MiB"
    ) as server:
        chat_in_background(server.ready(), closing, logprobs=True, top_logprobs=20)
        wait_until(lambda: gauge(server, "running", model_name="tiny") == 1)
        for _ in range(8):
            chat_in_background(server, closing, model="other")
        wait_until(lambda: gauge(server, "running", model_name="other") == 8)
        assert server.chat().json["usage"]["completion_tokens"] > 0
        assert gauge(server, "running", model_name="tiny") >= 1


@pytest.mark.parametrize(
    ("method", "path"), [("POST", "/sleep?mode=abort"), ("DELETE", "/v1/models/tiny")]
)
def test_priority_abort_and_the_gauges_hold_for_every_open_request(
    launch, tiny, closing, method, path
):
    flags = ("--memory-limit", "400MiB", "--scheduling-policy", "priority", "--max-num-seqs", 8)
    server = launch(*flags, *FLAGS, model=tiny).ready()
    chats = [chat_in_background(server, closing, priority=9, logprobs=True) for _ in range(200)]
    wait_until(lambda: (gauge(server, "running"), gauge(server, "waiting")) == (8, 192))
    assert server.chat(priority=-1).status == 200
    assert server.request(method, path).status == 200
    reasons = {Reply.read(chat.getresponse()).json["choices"][0]["finish_reason"] for chat in chats}
    assert reasons == {"abort"}


def test_uploads_that_trickle_get_408_whatever_they_have_sent(launch, tiny, closing):
    server = launch("--memory-limit", "400MiB", "--client-timeout", 2, model=tiny).ready()
    uploads = [closing(server.socket()) for _ in range(4)]
    for sock in uploads:
        sock.sendall(POST + b"Content-Length: 8000000\r\n\r\n" + b" " * 4_000_000)

    def all_are_answered():
        answered = select.select(uploads, [], [], 0)[0]
        for sock in set(uploads) - set(answered):
            sock.send(b" ")
        assert server.complete(max_tokens=1, user="a" * 1_000_000).status == 200
        time.sleep(0.2)
        return len(answered) == len(uploads)

    wait_until(all_are_answered)
    assert {sock.recv(12) for sock in uploads} == {b"HTTP/1.1 408"}


def test_stalled_uploads_that_fill_the_room_make_way(server, closing):
    def upload(_):
        sock = closing(server.socket())
        sock.sendall(POST + b"Content-Length: 8000000\r\n\r\n" + b" " * 4_000_000)
        return sock

    uploads = list(map(upload, range(40)))
    wait_until(lambda: server.complete(max_tokens=1, user="a" * 8_000_000).status == 200)
    answers = {sock.recv(12, socket.MSG_DONTWAIT) for sock in select.select(uploads, [], [], 0)[0]}
    assert b"HTTP/1.1 408" in answers


def test_a_key_learns_nothing_of_another_keys_prompts(launch):
    def cached(server, key, **fields):
        server.headers = {"Authorization": f"Bearer {key}"}
        usage = server.complete(prompt=list(range(100, 200)), max_tokens=1, **fields).json["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    apart = launch("--api-key", "one", "two")
    joined = launch("--api-key", "one", "two", "--share-prefix-cache")
    apart.ready()
    assert [cached(apart, key) for key in ("one", "two", "one", "two")] == [0, 0, 96, 96]
    assert [cached(apart, key, cache_salt="s") for key in ("one", "two", "one")] == [0, 0, 96]
    assert [cached(joined.ready(), key) for key in ("one", "two")] == [0, 96]


def test_prefixes_go_to_disk_and_come_back_within_the_limit(tmp_path):
    """They take more than the whole limit. A stop finishes the folder, and a restart reads it."""
    model = write_kv_heavy_model(tmp_path / "model")
    flags = ("--served-model-name", "tiny", "--memory-limit", LIMIT, "--prefix-cache-ttl", 1)
    flags += ("--prefix-cache-dir", tmp_path / "cache", "--api-key", "one", "two")
    prompts = [[3 + name, *range(5, 245)] for name in range(1 + LIMIT // KV_BYTES_PER_TOKEN // 240)]

    def ask(server, prompt, key="one"):
        server.headers = {"Authorization": f"Bearer {key}"}
        reply = server.complete(prompt=prompt, max_tokens=1, logprobs=3).json
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"], reply["choices"]

    with Server(tmp_path, model, *flags) as server, within(server.ready(), LIMIT):
        ask(server, [5, 6])
        at_rest = resident(server)
        answers = [ask(server, prompt)[1] for prompt in prompts]
        wait_until(lambda: resident(server) < at_rest + 2 * KEPT, "the memory to go back")
        answers.append(ask(server, last := [200, *range(5, 245)])[1])
        server.process.terminate()
        assert server.wait_for_exit() == 0
    with Server(tmp_path, model, *flags) as server, within(server.ready(), LIMIT):
        # A prompt may be computed while the folder is being opened.
        wait_until(lambda: ask(server, [5, 6]) and server.metric("ebbtide:disk_cache_bytes"))
        assert ask(server, last, "two") == (0, answers[-1])
        again = [ask(server, prompt) for prompt in (last, *prompts)]
        assert [answer for _, answer in again] == [answers[-1], *answers[:-1]]
        from_disk = server.metric("ebbtide:prefix_cache_hits_total", tier="disk")
        assert from_disk == sum(cached for cached, _ in again) >= again[0][0] == 240
        assert server.metric("ebbtide:prefix_cache_hits_total", tier="memory") == 0
