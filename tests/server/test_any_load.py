"""Whatever clients send and however they behave, the limit holds and a small request is answered.

EBBTIDE_STRESS_SECONDS makes the run longer, and EBBTIDE_STRESS_SEED another.
"""

import asyncio
import contextlib
import json
import os
import random
import re
import sys
import time
from collections import Counter

import pytest

from ebbtide.server.http.sockets import raise_open_file_limit
from ebbtide.server.openai.requests import AddModelRequest
from ebbtide.server.routes import ADMINISTRATIVE, OPERATIONS, POOLING
from ebbtide.types.sizes import MIB
from tests.adapters import EVERYTHING, write_adapter
from tests.pictures import picture, saved, user
from tests.server.any_request import Maker
from tests.server.responses.any_response import MADE_IDS, recent_id
from tests.server.servers import PATIENCE, wait_until
from tests.server.watching import resident, within, write_tiny
from tests.vision_checkpoints import save_vision_family

SECONDS = float(os.environ.get("EBBTIDE_STRESS_SECONDS", 10))
SEED = int(os.environ.get("EBBTIDE_STRESS_SEED", 0))
LIMIT = 320 * MIB
KEPT = 48 * MIB  # partly used arenas, and the libraries that were first needed on the way
NUM_CLIENTS = 16
MOST_STAY_SECONDS = 4  # no client waits for a reply of gigabytes
MANNERS = ("fast", "fast", "fast", "slow upload", "slow reader", "deaf", "vanishing")
PHOTO = saved(picture().resize((4000, 3000), 0), "JPEG", orientation=6)
SMALL = {"prompt": "Hello", "max_tokens": 4, "ignore_eos": True, "temperature": 0}


def head_of(method, path, length, padding=0):
    lines = [f"{method} {path} HTTP/1.1", "Host: localhost", "Connection: close"]
    lines += [f"Content-Length: {length}", "X-Padding: " + "a" * padding]
    return "\r\n".join([*lines, "", ""]).encode()


class Client:
    def __init__(self, server, number, other_model, adapters, statuses):
        self._server, self._other_model, self._statuses = server, other_model, statuses
        self._maker = Maker(random.Random(f"{SEED} {number}"), "tiny", LIMIT, adapters)
        self._random = self._maker.random

    async def run(self, goes_on):
        while goes_on():
            manner, (path, data) = self._random.choice(MANNERS), self._request()
            stay = self._random.uniform(0, 1) if manner == "vanishing" else MOST_STAY_SECONDS
            copies = (
                self._maker.size(200) if len(data) < 100_000 and self._random.random() < 0.1 else 1
            )
            await asyncio.gather(*(self._call(path, data, manner, stay) for _ in range(copies)))

    def _request(self):
        weights = [
            40 if each.streams else 0.2 if each in ADMINISTRATIVE else 8 if each.body else 1
            for each in OPERATIONS
        ]
        [operation] = self._random.choices(OPERATIONS, weights)
        body = b""
        if operation.body is AddModelRequest:
            added = {"model": str(self._other_model), "served_model_name": "other"}
            body = json.dumps(added | {"max_num_seqs": 4, "max_num_batched_tokens": 64}).encode()
        elif operation.body is not None:
            body = self._maker.body(operation.body)
        path = operation.path.format(model="other", response_id=recent_id(self._random))
        if path == "/sleep":
            path += f"?level={self._random.randrange(3)}&mode=keep"
        head = head_of(operation.method, path, len(body), self._maker.size(60_000))
        return operation.path, head + body

    async def _call(self, path, data, manner, stay):
        with contextlib.suppress(TimeoutError, ConnectionError):
            async with asyncio.timeout(stay), connected(self._server) as (reader, writer):
                step = max(len(data) // 8, 1) if manner == "slow upload" else len(data)
                for start in range(0, len(data), step):
                    writer.write(data[start : start + step])
                    await writer.drain()
                    await asyncio.sleep(0.4 * (manner == "slow upload"))
                if manner == "deaf":
                    await asyncio.Event().wait()
                if status_line := await reader.readline():
                    self._statuses[path, int(status_line.split()[1])] += 1
                start = b""
                while piece := await reader.read(16_000 if manner == "slow reader" else MIB):
                    start += piece[: 1024 - len(start)]
                    await asyncio.sleep(manner == "slow reader")
                MADE_IDS.extend(re.findall(r'"id":"(resp_\w+)', start.decode("latin-1"))[:1])


@contextlib.asynccontextmanager
async def connected(server):
    reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
    try:
        yield reader, writer
    finally:
        writer.transport.abort()


def keep_asking(server, goes_on, expected):
    """Returns the seconds that each answer took."""
    waits = []
    while goes_on():
        start = time.monotonic()
        reply = server.complete(**SMALL)
        assert reply.status == 200, reply.body
        assert reply.json["choices"][0]["text"] == expected
        waits.append(time.monotonic() - start)
        time.sleep(0.1)
    return waits


def show_photo(server, number):
    """Each number makes it another file with the same pixels, of which there are 48 MB."""
    return server.chat(user(PHOTO + bytes(number))["content"], model="vision")


def keep_showing(server, goes_on, expected, statuses):
    while goes_on():
        reply = show_photo(server, 1 + statuses["photo", 200])
        statuses["photo", reply.status] += 1
        assert reply.status == 429 or reply.json["choices"] == expected, reply.body
        time.sleep(1)


def keep_awake(server, is_over):
    while not is_over():
        server.post("/wake_up")
        time.sleep(0.5)


@pytest.mark.skipif(sys.platform != "linux", reason="needs proportional set sizes")
@pytest.mark.timeout(SECONDS + 7 * PATIENCE)
def test_any_requests_from_any_clients_stay_within_the_limit(
    launch, tmp_path, smol_135m, tiny_llama, tiny_embedder, tiny_reranker
):
    raise_open_file_limit()
    flags = ("--memory-limit", LIMIT, "--enable-admin-routes", "--trust-request-chat-template")
    flags += (
        "--prefix-cache-ttl",
        2,
        "--profile-result-dir",
        tmp_path,
        "--tool-call-parser",
        "hermes",
    )
    model = write_tiny(tmp_path / "tiny", smol_135m)
    adapters = [write_adapter(tmp_path / f"a{n}", model, 8, n, EVERYTHING) for n in range(12)]
    flags += ("--enable-lora", "--lora-modules", *(f"{each.name}={each}" for each in adapters))
    server = launch(*flags, "--disable-uvicorn-access-log", model=model).ready()
    text = {"max_position_embeddings": 4096}
    vision = save_vision_family(tmp_path / "vision", "qwen3_vl", text=text)
    others = {"embedder": tiny_embedder, "reranker": tiny_reranker, "vision": vision}
    for name, folder in others.items():
        added = {"model": str(folder), "served_model_name": name}
        assert server.post("/v1/models", added).status == 200
    expected = server.complete(**SMALL).json["choices"][0]["text"]
    server.chat()
    of_photo = show_photo(server, 0).json["choices"]
    server.wait_until_idle()
    before, statuses = resident(server), Counter()

    def unanswered():
        answered = {each.handler for each in OPERATIONS if statuses[each.path, 200]}
        wanted = [each for each in OPERATIONS if each.streams or each in POOLING]
        paths = [each.path for each in wanted if each.handler not in answered]
        return paths if statuses["photo", 200] else [*paths, "photo"]

    async def crowd():
        end = time.monotonic() + SECONDS

        def goes_on():
            """Most bodies are refused, so a busy machine needs longer to answer on each route."""
            return time.monotonic() < end + (2 * PATIENCE if unanswered() else 0)

        clients = [
            Client(server, number, tiny_llama, adapters, statuses) for number in range(NUM_CLIENTS)
        ]
        asking = asyncio.to_thread(keep_asking, server, goes_on, expected)
        showing = asyncio.to_thread(keep_showing, server, goes_on, of_photo, statuses)
        everyone = asyncio.gather(asking, showing, *(client.run(goes_on) for client in clients))
        await asyncio.to_thread(keep_awake, server, everyone.done)
        return (await everyone)[0]

    with within(server, LIMIT):
        waits = sorted(asyncio.run(crowd()))
        for method, path in (
            ("POST", "/wake_up"),
            ("POST", "/stop_profile"),
            ("DELETE", "/v1/models/other"),
        ):
            server.request(method, path)
        server.wait_until_idle()
    print(sorted(statuses.items()))
    print(f"{len(waits)} small ones: median {waits[len(waits) // 2]:.2f} s, most {waits[-1]:.1f} s")
    assert {status for _, status in statuses} <= {200, 400, 404, 408, 413, 429}
    assert not unanswered()
    assert "Traceback" not in server.log, server.log[-5000:]
    wait_until(lambda: resident(server) < before + KEPT, "the memory to go back")
    print(f"{before / MIB:.0f} MiB before, and {resident(server) / MIB:.0f} MiB after.")
