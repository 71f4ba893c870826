"""Floods two models under a tight limit, and watches all the server's processes from outside.

Reports the peak proportional set size against the limit, the plan's total without the KV cache
against the most that was measured, and what is still resident five seconds after the flood.

    python benchmarks/memory_limit.py [MODEL] [--kv-mib 120] [--requests 40] [--input-len 1000]
        [--speculative-config JSON]
"""

import argparse
import asyncio
import contextlib
import random
import socket
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import psutil
import uvloop

from ebbtide.bench.data.words import Words
from ebbtide.bench.serve.http_client import HttpClient
from ebbtide.bench.serve.local_server import LocalServer, local_server, sampled
from ebbtide.memory.lease import LEAST_REQUEST_BYTES
from ebbtide.types.sizes import MIB, format_bytes

EVERY_SAMPLER_FEATURE = {
    "temperature": 0.9,
    "top_p": 0.9,
    "top_k": 200,
    "min_p": 0.001,
    "presence_penalty": 0.5,
    "frequency_penalty": 0.5,
    "repetition_penalty": 1.1,
    "logit_bias": {"7": 1.5},
    "min_tokens": 2,
    "ignore_eos": True,
}


@dataclass(frozen=True)
class Flood:
    limit: int
    statuses: Counter[int]  # of the last answer to each request
    num_retries: int  # after status 429
    peak: int
    planned_non_kv: int
    measured_non_kv: int  # at the plan's worst: the largest steps, and the queue that it sets aside
    before: int
    after: int
    preemptions: int
    loads: int
    draft_tokens: int


def flood(model, kv_bytes, num_requests, input_len, *, settle_seconds=5.0, **settings) -> Flood:
    """The limit is what the plan needs for two copies of the model, and `kv_bytes` more."""
    models = [{"model": model, "served_model_name": name} for name in "ab"]
    settings = {
        "max_model_len": 2 * input_len,
        "prefix_cache_ttl": 2,
        "target_step_seconds": 0,  # or only a fast machine would reach the plan's largest steps
        **settings,
    }
    with local_server(models, **settings) as roomy:
        planned_non_kv = roomy.planned_non_kv_bytes()
    limit = planned_non_kv + kv_bytes
    bodies = _bodies(model, num_requests, input_len)
    with local_server(models, memory_limit=limit, enable_sleep_mode=True, **settings) as server:
        before = server.resident_bytes()
        with sampled(server.resident_bytes) as samples:
            measured_non_kv = _worst_non_kv_bytes(server)
            statuses, num_retries = uvloop.run(_send_all(server, bodies))
        time.sleep(settle_seconds)
        return Flood(
            limit=limit,
            statuses=statuses,
            num_retries=num_retries,
            peak=max(size for _, size in samples),
            planned_non_kv=planned_non_kv,
            measured_non_kv=measured_non_kv,
            before=before,
            after=server.resident_bytes(),
            preemptions=int(server.metrics().total("vllm:num_preemptions_total")),
            loads=int(server.metrics().total("ebbtide:model_loads_total")),
            draft_tokens=int(server.metrics().total("vllm:spec_decode_num_draft_tokens_total")),
        )


@contextlib.contextmanager
def _upload_held(server: LocalServer):
    """An unfinished body in half of the plan's line for requests. The rest of it is margins."""
    sent = LEAST_REQUEST_BYTES // 2
    head = f"POST /v1/completions HTTP/1.1\r\nhost: {server.address.authority}\r\n"
    head += f"content-type: application/json\r\ncontent-length: {sent + 1}\r\n\r\n"
    with socket.create_connection((server.address.host, server.address.port)) as connection:
        connection.sendall(head.encode() + b" " * sent)
        yield


def _run_largest_steps(server: LocalServer):
    """For each model, every slot in use and a whole step of rows that are scored."""
    prompts = [[100 + index] * 17 for index in range(128)]
    # Output enough that neither model goes idle, and frees its scratch, before the other runs.
    body = {"prompt": prompts, "max_tokens": 15, "echo": True, "logprobs": 5}
    bodies = [{"model": name, **body, **EVERY_SAMPLER_FEATURE} for name in "ab"]
    # A running engine would start on the first prompts before the last had reached it.
    server.request("POST", "/sleep?level=0")
    with ThreadPoolExecutor(1) as client:
        sending = client.submit(uvloop.run, _send_all(server, bodies))
        while server.metrics().total("vllm:num_requests_waiting") < 2 * len(prompts):
            if sending.done():
                raise RuntimeError(f"the largest steps were refused: {sending.result()}")
            time.sleep(0.05)
        time.sleep(0.5)
        server.request("POST", "/wake_up")


def _bodies(model, count, input_len):
    words, draw, numbers = Words.load(model), random.Random(0), np.random.default_rng(0)
    kinds = [{"echo": True, "logprobs": 5}, {"logprobs": 20, "n": 4}, {"prompt_logprobs": 10}]
    return [
        {
            "model": "ab"[index % 2],
            "prompt": " ".join(
                words.draw(numbers, draw.randint(input_len // 2, input_len * 3 // 2))
            ),
            "max_tokens": 24,
            "stream": index % 3 == 1,
            **EVERY_SAMPLER_FEATURE,
            **kinds[index % 3],
        }
        for index in range(count)
    ]


async def _send_all(server: LocalServer, bodies):
    client, num_retries = HttpClient(server.address), 0

    async def send(body):
        nonlocal num_retries
        while (reply := await client.request("POST", "/v1/completions", body, 3600)).status == 429:
            num_retries += 1
            await asyncio.sleep(1)
        return 500 if reply.status == 200 and b'"error"' in reply.body[-400:] else reply.status

    with contextlib.closing(client):
        return Counter(await asyncio.gather(*map(send, bodies))), num_retries


def _resident_if_alone(pid) -> int:
    """The proportional set size that the server would have if nothing else shared its libraries."""
    anonymous, files = 0, Counter()
    parent = psutil.Process(pid)
    for process in (parent, *parent.children()):
        for mapping in process.memory_maps():
            anonymous += mapping.anonymous
            files[mapping.path] = max(files[mapping.path], mapping.rss - mapping.anonymous)
    return anonymous + files.total()


def _worst_non_kv_bytes(server: LocalServer) -> int:
    """Both peaks come together and last. Within one sample, growing KV would pass for the rest."""
    with (
        _upload_held(server),
        sampled(server.backed_kv_bytes) as kv,
        sampled(lambda: _resident_if_alone(server.pid)) as resident,
    ):
        for _ in range(2):  # on a busy machine, a round may not be sampled at its peak
            _run_largest_steps(server)
    return max(size for _, size in resident) - max(size for _, size in kv)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--kv-mib", type=int, default=120, help="room beyond the plan's other lines"
    )
    parser.add_argument("--requests", type=int, default=40)
    parser.add_argument("--input-len", type=int, default=1000)
    parser.add_argument(
        "--speculative-config", help='`"adaptive": false` in it keeps drafting however busy it is'
    )
    args = parser.parse_args()
    result = flood(
        args.model,
        args.kv_mib * MIB,
        args.requests,
        args.input_len,
        speculative_config=args.speculative_config,
    )
    print(f"Statuses: {dict(result.statuses)}, after {result.num_retries} retries")
    print(f"Preemptions: {result.preemptions}; loads of weights: {result.loads}")
    print(f"Draft tokens: {result.draft_tokens}")
    print(f"Peak: {format_bytes(result.peak)} under a limit of {format_bytes(result.limit)}")
    print(
        f"Without the KV cache: {format_bytes(result.planned_non_kv)} planned, "
        f"{format_bytes(result.measured_non_kv)} measured "
        f"({result.planned_non_kv / result.measured_non_kv - 1:+.1%})"
    )
    print(
        f"Before: {format_bytes(result.before)}; five seconds after: {format_bytes(result.after)} "
        f"({(result.after - result.before) / MIB:+.1f} MiB)"
    )
    return int(result.peak > result.limit or set(result.statuses) != {200})


if __name__ == "__main__":
    raise SystemExit(main())
