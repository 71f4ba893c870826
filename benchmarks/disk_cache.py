"""A long prefix that comes back from disk: after it has expired, after an unload, after a restart.

    python benchmarks/disk_cache.py --save DIR
    python benchmarks/disk_cache.py DIR/full [--tokens N] [--private]

--save leaves three models of four layers at Qwen3-4B's widths, with random weights: `full`,
`sliding` (three layers with a window of 1,024) and `hybrid` (three of Gated DeltaNet).

A server computes the prompt once, and is then asked it again whenever its memory has gone back.
The exit status is 1 if a logprob differs, if a first token comes less than 20 times sooner than the
first did, or if the server holds over 64 MiB more than when it was idle.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ebbtide.bench.serve.local_server import LocalServer, local_server
from ebbtide.types.sizes import MIB

LEAST_SPEEDUP, MOST_KEPT_BYTES = 20, 64 * MIB
TTL_SECONDS, UNLOAD_SECONDS = 1, 6
_HIGHEST_TOKEN_ID = 250  # within every vocabulary


class Answer(NamedTuple):
    seconds: float
    num_cached: int
    logprobs: dict


def save_models(folder: Path) -> None:
    import torch
    from published_widths import FULL, QWEN3_4B, SLIDING, count, layers
    from random_checkpoints import random_model, save

    window = {"use_sliding_window": True, "sliding_window": 1024}
    heads = {"num_attention_heads": 32, "head_dim": 128}
    kinds = {
        "full": count(4),
        "sliding": layers(*[SLIDING] * 3, FULL) | window,
        "hybrid": layers(*["linear_attention"] * 3, FULL) | heads | {"model_type": "qwen3_5_text"},
    }
    for name, changes in kinds.items():
        values = QWEN3_4B | {"vocab_size": 151_936, "eos_token_id": 0} | changes
        save(random_model(values, torch.bfloat16), values, folder / name)


def ask(server: LocalServer, prompt: list[int]) -> Answer:
    body = {"prompt": prompt, "max_tokens": 1, "temperature": 0, "logprobs": 20}
    start = time.perf_counter()
    reply = json.loads(server.request("POST", "/v1/completions", body).body)
    seconds = time.perf_counter() - start
    num_cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    return Answer(seconds, num_cached, reply["choices"][0]["logprobs"])


def wait_for_zero(server: LocalServer, metric: str, **labels: str) -> None:
    while server.metrics().total(metric, **labels):
        time.sleep(0.1)


def measure(args: argparse.Namespace, folder: str) -> bool:
    prompt = np.random.default_rng(0).integers(3, _HIGHEST_TOKEN_ID, args.tokens + 1).tolist()
    model = {"model": args.model, "max_model_len": args.tokens + 1024}
    model |= {"prefix_cache_ttl": TTL_SECONDS, "unload_after_idle": UNLOAD_SECONDS}
    model |= {} if args.private else {"prefix_cache_dir": folder}
    again = {}
    with local_server([model]) as server:
        idle = server.resident_bytes()
        cold = ask(server, prompt)
        peak = server.resident_bytes()
        wait_for_zero(server, "ebbtide:kv_memory_bytes", state="cached")
        time.sleep(2.6)  # an empty page goes back after two seconds
        kept = server.resident_bytes() - idle
        again["after expiry"] = ask(server, prompt)
        wait_for_zero(server, "ebbtide:model_loaded")
        again["after an unload"] = ask(server, prompt)
        metrics = server.metrics()
    if not args.private:
        with local_server([model]) as server:
            again["after a restart"] = ask(server, prompt)

    print(f"cold: {cold.seconds:.2f} s for {len(prompt):,} tokens")
    for case, answer in again.items():
        bits = "the same" if answer.logprobs == cold.logprobs else "OTHER"
        print(
            f"{case}: {answer.seconds:.3f} s, {cold.seconds / answer.seconds:.0f} times sooner, "
            f"{answer.num_cached:,} tokens cached, {bits} logprobs"
        )
    print(f"the load took {metrics.total('ebbtide:model_load_seconds'):.2f} s of that unload's")
    print(f"on disk: {metrics.total('ebbtide:disk_cache_bytes') / MIB:,.0f} MiB")
    print(f"resident over idle: {(peak - idle) / MIB:,.0f} MiB, then {kept / MIB:,.0f} MiB")
    return kept <= MOST_KEPT_BYTES and all(
        answer.logprobs == cold.logprobs and cold.seconds >= LEAST_SPEEDUP * answer.seconds
        for answer in again.values()
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("model", nargs="?")
    source.add_argument("--save", type=Path, metavar="DIR")
    parser.add_argument("--tokens", type=int, default=16_000)
    parser.add_argument("--private", action="store_true", help="no folder, and so no restart")
    args = parser.parse_args()
    if args.save:
        save_models(args.save)
        return
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        sys.exit(not measure(args, folder))


if __name__ == "__main__":
    main()
