"""Writes batches, and runs `ebbtide run-batch` on them as a user does."""

import json
import os
import signal
import subprocess
import time

from tests.cli.program import EBBTIDE
from tests.server.servers import PATIENCE, strict_json

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
PLACE = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "get_weather", "parameters": PLACE}}]
# All prompts start alike, so what the prefix cache holds differs between a resume and a first run.
OPENING = "the red cat and the blue cat of the green world is " * 3


def completion(custom_id, **fields):
    body = {"prompt": f"{OPENING}{custom_id}", "max_tokens": 8} | fields
    return {"custom_id": custom_id, "method": "POST", "url": COMPLETIONS, "body": body}


def chat(custom_id, **fields):
    messages = [{"role": "user", "content": f"{OPENING}{custom_id}, grüß 世界"}]
    body = {"messages": messages, "max_tokens": 8} | fields
    return {"custom_id": custom_id, "method": "POST", "url": CHAT, "body": body}


def response(custom_id, **fields):
    body = {"input": f"{OPENING}{custom_id}", "max_output_tokens": 8} | fields
    return {"custom_id": custom_id, "method": "POST", "url": "/v1/responses", "body": body}


def one_of_each_kind(prefix="", **fields):
    one_call = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
    json_of_place = {"type": "json_schema", "json_schema": {"name": "place", "schema": PLACE}}
    return [
        completion(f"{prefix}plain", **fields),
        completion(f"{prefix}scores", logprobs=2, n=2, **fields),
        completion(f"{prefix}prompts", prompt=[[5, 6], [7]], **fields),
        completion(f"{prefix}beams", use_beam_search=True, n=2, **fields),
        chat(f"{prefix}chat", logprobs=True, top_logprobs=2, **fields),
        chat(f"{prefix}tools", **one_call, n=2, max_tokens=200, **fields),
        chat(f"{prefix}json", response_format=json_of_place, max_tokens=100, **fields),
    ]


def mixed_lines(count, max_tokens=30):
    """Sampled, of many lengths and with no seeds. Every kind of line comes early and late."""
    requests = one_of_each_kind("early ")
    for number in range(count):
        make = chat if number % 2 else completion
        requests.append(make(f"r{number}", max_tokens=1 + number * 7 % max_tokens, ignore_eos=True))
        if number % 50 == 10:
            requests += [completion("r0"), b"{broken", completion(f"bad{number}", n=0)]
    return list(map(encoded, requests + one_of_each_kind("late ")))


def encoded(request):
    return (
        request if isinstance(request, bytes) else json.dumps(request, ensure_ascii=False).encode()
    )


def write_batch(path, requests, start=b"", end=b"\n"):
    path.write_bytes(start + b"".join(encoded(request) + end for request in requests))
    return path


def read_lines(path):
    return [strict_json(line) for line in path.read_bytes().splitlines()]


def command(model, source, output, *flags):
    words = ["-i", source, "-o", output, "--model", model, "--served-model-name", "tiny"]
    return [*EBBTIDE, "run-batch", *map(str, [*words, "--num-threads", 1, *flags])]


def run(*words, status=0, **options):
    result = subprocess.run(command(*words), capture_output=True, timeout=PATIENCE, **options)
    assert result.returncode == status, result.stderr.decode()
    assert b"Traceback" not in result.stderr, result.stderr.decode()
    return result


def count_lines(path):
    return path.read_bytes().count(b"\n") if path.exists() else 0


def wait_for_lines(process, output, count, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while count_lines(output) < count:
        assert process.poll() is None, "the job ended too early"
        assert time.monotonic() < deadline, f"gave up waiting for {count} lines"
        time.sleep(0.01)


def kill_at(process, output, count, seconds=PATIENCE):
    """Returns how many whole lines it left. The process must lead a group."""
    try:
        wait_for_lines(process, output, count, seconds)
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    return count_lines(output)
