"""Two replicas on a local Ray cluster of two nodes: hit rates, the router's cost, and a death.

    python -m benchmarks.replicas mooncake_conversation_trace.jsonl [--only hits cost kill]

The cluster runs in the tests' sandbox, where Ray can reach nothing outside. The model is tiny and
random, so that what is timed is the way to it. Clients, Ray and replicas share the machine's cores.
It fails unless routing by prefix beats round robin by a tenth, and the death costs no more than the
streams that the replica held.
"""

import argparse
import contextlib
import http.client
import json
import random
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import psutil

from benchmarks.mooncake_hit_rate import lru_hits
from ebbtide.bench.data.traces import read_mooncake_trace
from ebbtide.bench.report.results import cpu_name
from ebbtide.types.errors import EbbtideError
from tests.checkpoints import write_checkpoint
from tests.cluster.sandbox import PATIENCE, Sandbox
from tests.cluster.servers import SandboxedServer, engines_below
from tests.server.servers import wait_until

PARTS = ("hits", "cost", "kill")
TOKENS_PER_HASH = 32  # in place of the trace's 512
CLIENTS = 8
STREAM_TOKENS = 250


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("trace", type=Path)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--requests", type=int, default=1500, help="from the start of the trace")
    parser.add_argument("--rounds", type=int, default=300, help="of timed requests")
    args = parser.parse_args()
    try:
        prompts = [entry.hash_ids for entry in read_mooncake_trace(args.trace)[: args.requests]]
    except EbbtideError as error:
        sys.exit(str(error))
    if not (prompts and all(prompts)):
        sys.exit("every request of the trace needs hash_ids")
    print(cpu_name())

    with tempfile.TemporaryDirectory() as folder, Sandbox.start(nodes=2) as cluster:
        model = write_checkpoint(Path(folder), max_position_embeddings=32_768)

        @contextlib.contextmanager
        def serving(*flags):
            flags += ("--served-model-name", "tiny", "--num-threads", 1, "--memory-limit", "2GiB")
            flags += ("--disable-uvicorn-access-log", "--enable-sleep-mode")
            logs = Path(tempfile.mkdtemp(dir=folder))
            with SandboxedServer(cluster, logs, model, *flags) as server:
                yield server.ready()
                server.process.terminate()
                assert server.process.wait(PATIENCE) == 0, server.log

        with serving("-dp", 2) as server:
            if "hits" in args.only:
                total = sum(map(len, prompts))
                print(f"{len(prompts):,} requests, {total * TOKENS_PER_HASH:,} prompt tokens")
                print(f"one cache with no bound: hit rate {lru_hits(prompts, total) / total:.1%}")
                by_prefix = replay(server, prompts, "prefix")
            if "cost" in args.only:
                with serving() as single:
                    measure_cost({"one server": single, "-dp 2": server}, args.rounds)
            if "kill" in args.only:
                kill_a_replica(server, cluster)
        if "hits" in args.only:
            with serving("-dp", 2, "--routing-policy", "round-robin") as server:
                in_turns = replay(server, prompts, "round robin")
            if by_prefix <= 1.1 * in_turns:
                sys.exit("routing by prefix does not clearly beat round robin")


def replay(server, prompts, policy):
    """In the trace's order, with a fixed number of requests open."""

    def usage_of(hashes):
        blocks = (random.Random(each).choices(range(5, 255), k=TOKENS_PER_HASH) for each in hashes)
        # The last token is always computed, so one more lets every block be a hit.
        prompt = [*(token for block in blocks for token in block), 5]
        return server.complete(prompt=prompt, max_tokens=1).json["usage"]

    with ThreadPoolExecutor(CLIENTS) as clients:
        usages = list(clients.map(usage_of, prompts))
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    total = sum(usage["prompt_tokens"] - 1 for usage in usages)
    served = sorted(server.by_replica("vllm:request_success_total").values())
    print(f"{policy}: hit rate {cached / total:.1%}, requests {served[0]:.0f} and {served[1]:.0f}")
    return cached / total


def measure_cost(servers, rounds):
    """The servers take turns, each on a connection that stays open."""
    body = json.dumps({"prompt": list(range(5, 205)), "max_tokens": 1, "stream": True})
    times = {name: [] for name in servers}
    connections = {name: http.client.HTTPConnection("127.0.0.1") for name in servers}
    for name, connection in connections.items():
        connection.sock = servers[name].socket()
    for _ in range(rounds):
        for name, connection in connections.items():
            start = time.perf_counter()
            connection.request("POST", "/v1/completions", body)
            reply = connection.getresponse()
            assert reply.readline().startswith(b'data: {"'), reply.read()
            times[name].append(1000 * (time.perf_counter() - start))
            reply.read()
    for name, server in servers.items():
        median, worst = statistics.median(times[name]), statistics.quantiles(times[name], n=100)[-1]
        print(f"{name}: first token in {median:.2f} ms (median), {worst:.2f} ms (99th percentile)")
        measure_streams(name, server)


def measure_streams(name, server):
    def chunks_of_a_stream(_):
        return len(server.complete(max_tokens=STREAM_TOKENS, ignore_eos=True, stream=True).chunks)

    listener = psutil.Process(server.process.pid)
    start, cpu_before = time.perf_counter(), sum(listener.cpu_times()[:2])
    with ThreadPoolExecutor(CLIENTS) as clients:
        chunks = sum(clients.map(chunks_of_a_stream, range(4 * CLIENTS)))
    seconds, cpu = time.perf_counter() - start, sum(listener.cpu_times()[:2]) - cpu_before
    print(
        f"{name}: {CLIENTS} streams at a time get {chunks / seconds:,.0f} chunks/s, and each "
        f"chunk takes {1e6 * cpu / chunks:.0f} us of the listening process"
    )


def kill_a_replica(server, cluster):
    client = server.openai()
    request = {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}], "stream": True}
    request["extra_body"] = {"ignore_eos": True, "max_tokens": 4000, "stream_interval": 20}

    def failure_time(stream):
        try:
            assert list(stream)[-1].choices[0].finish_reason == "length"
        except openai.APIError:
            return time.perf_counter()

    streams = [client.chat.completions.create(**request) for _ in range(CLIENTS)]
    for stream in streams:
        next(stream)
    with ThreadPoolExecutor(CLIENTS) as readers:
        with server.paused():  # or the streams might end first
            endings = readers.map(failure_time, streams)
            held = server.by_replica("vllm:num_requests_running")
            killed = time.perf_counter()
            engines_below(cluster.keeper)[0].parent().kill()
            wait_until(lambda: server.metric("ebbtide:replicas") == 1)
            [survivor] = server.by_replica("vllm:num_requests_running")
        later = [server.complete(prompt=f"{index}").status for index in range(50)]
        failures = [ending - killed for ending in endings if ending]
    wait_until(lambda: server.metric("ebbtide:replicas") == 2, "another replica", PATIENCE)
    print(
        f"killed a replica with {CLIENTS - held[survivor]:.0f} of {CLIENTS} streams: "
        f"{len(failures)} ended with an error, within {max(failures, default=0):.2f} s, and "
        f"the others whole. {later.count(200)} of {len(later)} later requests succeeded. "
        f"Two replicas again after {time.perf_counter() - killed:.1f} s."
    )
    if len(failures) != CLIENTS - held[survivor] or set(later) != {200}:
        sys.exit("the death did not cost exactly the streams that the replica held")


if __name__ == "__main__":
    main()
