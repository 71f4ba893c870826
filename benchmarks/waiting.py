"""How long others wait beside a long prompt, and beside a model that is being loaded.

`stream`: the gaps of a stream while the prompt is computed. `short`: the time of short requests
that arrive meanwhile, with no stream. `alone`: the prompt by itself, against steps of 2,048 tokens.
`load`: the gaps of a stream while `--load-model` is added, woken by a request and removed.

    python benchmarks/waiting.py [MODEL] [-q int8] [--only stream short alone load]
"""

import argparse
import contextlib
import http.client
import itertools
import json
import random
import statistics
import threading
import time

from ebbtide.bench.report.results import cpu_name
from ebbtide.bench.serve.local_server import local_server, sampled
from ebbtide.types.sizes import format_bytes

PARTS = ("stream", "short", "alone", "load")
SHORT_PROMPT, SHORT_REPLY = 32, 10  # tokens: "Hi" in a chat template, and a greeting
SETTLED_TOKENS = 40  # of a stream, before the measurement begins
STREAM_TOKENS = 8000
_ids = random.Random(0)


def completion(prompt_len, max_tokens, model="served", **fields):
    """No two share a prefix."""
    prompt = [_ids.randrange(100, 20_000) for _ in range(prompt_len)]
    body = {"model": model, "prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True}
    return body | {"temperature": 1, "seed": 0} | fields


def timed(server, body, method="POST", route="/v1/completions"):
    start = time.perf_counter()
    reply = server.request(method, route, body)
    assert reply.status == 200, reply.body
    return time.perf_counter() - start


@contextlib.contextmanager
def sent(server, body):
    """Leaving the block aborts the request."""
    connection = http.client.HTTPConnection(server.address.host, server.address.port)
    with contextlib.closing(connection):
        headers = {"Content-Type": "application/json"}
        connection.request("POST", "/v1/completions", json.dumps(body), headers)
        yield connection


@contextlib.contextmanager
def stream_gaps(server):
    """Yields a list that afterwards holds the seconds between the chunks of a stream."""
    times, gaps, settled, stop = [], [], threading.Event(), threading.Event()

    def read(response):
        for line in response:
            if line.startswith(b"data:"):
                times.append(time.perf_counter())
                if len(times) == SETTLED_TOKENS:
                    settled.set()
                if stop.is_set():
                    return
        settled.set()

    with sent(server, completion(8, STREAM_TOKENS, stream=True, return_token_ids=True)) as asking:
        reader = threading.Thread(target=read, args=(asking.getresponse(),))
        reader.start()
        settled.wait()
        yield gaps
        assert reader.is_alive(), "the stream ended too soon"
        stop.set()
        reader.join()
    gaps += [end - start for start, end in itertools.pairwise(times[SETTLED_TOKENS - 1 :])]


def describe(gaps):
    return f"longest gap {max(gaps):.3f} s, median {statistics.median(gaps):.3f} s"


def measure_stream(server, args):
    with stream_gaps(server) as gaps:
        seconds = timed(server, completion(args.prompt_len, 1))
    print(f"a stream beside the prompt: {describe(gaps)}; the prompt took {seconds:.2f} s")


def measure_short(server, args):
    """Each arrives at another point of a step, in a prompt that is then aborted."""
    seconds = []
    for index in range(args.short_requests):
        with sent(server, completion(args.prompt_len, 1)):
            time.sleep(0.1 + index / args.short_requests)
            seconds.append(timed(server, completion(SHORT_PROMPT, SHORT_REPLY)))
            is_meanwhile = server.metrics().total("ebbtide:prefill_tokens", state="remaining")
        timed(server, completion(1, 1))  # the aborted prompt's last step has ended
        if not is_meanwhile:
            print("the prompt had ended before a short request did")
    idle = timed(server, completion(SHORT_PROMPT, SHORT_REPLY))
    print(
        f"a whole reply of {SHORT_REPLY} tokens beside the prompt: at most {max(seconds):.2f} s, "
        f"median {statistics.median(seconds):.2f} s; on an idle server {idle:.2f} s"
    )


def measure_alone(server, args):
    with serve(args, target_step_seconds=0) as large:
        timed(large, completion(SHORT_PROMPT, 1))
        seconds = {server: [], large: []}
        order = list(seconds)
        for _ in range(args.pairs):
            for each in order:
                seconds[each].append(timed(each, completion(args.prompt_len, 1)))
            order.reverse()
    ratios = [ours / theirs for ours, theirs in zip(seconds[server], seconds[large], strict=True)]
    print(
        f"the prompt alone: {statistics.median(seconds[server]):.2f} s, which is "
        f"{statistics.median(ratios):.3f} times that in large steps "
        f"({min(ratios):.3f} to {max(ratios):.3f})"
    )


def measure_load(server, args):
    added = {"model": args.load_model, "served_model_name": "added", "max_model_len": 2048}
    added["unload_after_idle"] = 0.5

    def wait_until_unloaded():
        start = time.perf_counter()
        while server.metrics().total("ebbtide:model_loaded", model_name="added"):
            time.sleep(0.2)
        return time.perf_counter() - start

    changes = {
        "added": lambda: timed(server, added, route="/v1/models"),
        "unloaded when idle": wait_until_unloaded,
        "loaded for a request": lambda: timed(server, completion(1, 1, "added")),
        "removed": lambda: timed(server, None, "DELETE", "/v1/models/added"),
    }
    with sampled(server.resident_bytes) as samples, stream_gaps(server) as gaps:
        seconds = {name: change() for name, change in changes.items()}
    listed = ", ".join(f"{name} in {each:.2f} s" for name, each in seconds.items())
    print(f"a stream while {args.load_model} is {listed}: {describe(gaps)}")
    limit = server.metrics().total("ebbtide:memory_limit_bytes")
    peak = max(size for _, size in samples)
    print(f"peak: {format_bytes(peak)} under a limit of {format_bytes(limit)}")


def serve(args, **settings):
    names = ("quantization", "quantization_cache_dir", "memory_limit", "target_step_seconds")
    given = {name: getattr(args, name) for name in names if getattr(args, name) is not None}
    models = [{"model": args.model, "served_model_name": "served"}]
    return local_server(models, enable_admin_routes=True, **given | settings)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS[:3])
    parser.add_argument("--prompt-len", type=int, default=4000)
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--short-requests", type=int, default=5)
    parser.add_argument("--load-model", default="HuggingFaceTB/SmolLM3-3B")
    parser.add_argument("--quantization", "-q")
    parser.add_argument("--quantization-cache-dir")
    parser.add_argument("--memory-limit")
    parser.add_argument("--target-step-seconds", type=float)
    args = parser.parse_args()
    print(f"{args.model} on {cpu_name()}, with a prompt of {args.prompt_len:,} tokens")
    measures = (measure_stream, measure_short, measure_alone, measure_load)
    with serve(args) as server:
        timed(server, completion(SHORT_PROMPT, 1))
        for part, measure in zip(PARTS, measures, strict=True):
            if part in args.only:
                measure(server, args)


if __name__ == "__main__":
    main()
