"""What one budget for many models gains, and what it costs to take turns.

`bursts`: two models with alternating bursts under one limit, against the same limit split in half
(a static cache for each). `turns`: three busy models with room for the weights of two.

    python benchmarks/many_models.py {bursts,turns} [MODEL] [--kv-mib N] [--requests N] ...
"""

import argparse
import re
import statistics
from concurrent.futures import ThreadPoolExecutor

from ebbtide.bench.data.datasets import random_requests
from ebbtide.bench.data.words import Words
from ebbtide.bench.serve.load import LoadResult, Target, run_load
from ebbtide.bench.serve.local_server import local_server, sampled
from ebbtide.bench.serve.summary import summarize
from ebbtide.types.sizes import MIB, format_bytes

BODY = {"ignore_eos": True, "temperature": 0}


def entries(args, names):
    return [{"model": args.model, "served_model_name": name} for name in names]


def settings(args):
    context = 2 * (args.input_len + args.output_len)
    return {"max_model_len": context, "max_num_batched_tokens": 512, "speculative_config": "off"}


def limit_for_two(args):
    """What the plan needs for two of the model, and the KV room on top."""
    with local_server(entries(args, "ab"), **settings(args)) as roomy:
        return roomy.planned_non_kv_bytes() + int(args.kv_mib * MIB)


def burst(args, server, words, name, seed):
    lengths = (args.input_len, args.output_len)
    requests = random_requests(words, args.requests, *lengths, range_ratio=0.25, seed=seed)
    return run_load(Target(server.address, name, extra_body=BODY), requests)


def alternating_bursts(args, words):
    limit = limit_for_two(args)
    shared = settings(args) | {"memory_limit": limit}
    loads = {"one budget": [], "split in half": []}
    with (
        local_server(entries(args, "ab"), **shared) as elastic,
        local_server(entries(args, "ab"), elastic_kv=False, **shared) as halves,
    ):
        servers = dict(zip(loads, (elastic, halves), strict=True))
        for seed in range(args.rounds):
            for label, server in servers.items():
                loads[label].append(burst(args, server, words, "ab"[seed % 2], seed))
        print(f"Limit {format_bytes(limit)}; goodput counts a TTFT under {args.ttft_ms:,} ms")
        for label, server in servers.items():
            outcomes = [outcome for load in loads[label] for outcome in load.outcomes]
            whole = LoadResult(sum(load.duration for load in loads[label]), outcomes)
            summary, metrics = summarize(whole, goodput_ms={"ttft": args.ttft_ms}), server.metrics()
            print(
                f"{label}: goodput {summary['request_goodput']:.2f} requests/s, "
                f"p99 TTFT {summary['p99_ttft_ms']:,.0f} ms, "
                f"{metrics.total('vllm:num_preemptions_total'):.0f} preemptions, "
                f"{metrics.total('ebbtide:model_loads_total') - 2:.0f} reloads, "
                f"{summary['completed']} completed and {summary['failed']} failed "
                f"in {whole.duration:.1f} s"
            )


def taking_turns(args, words):
    limit = limit_for_two(args)
    with (
        local_server(entries(args, "abc"), memory_limit=limit, **settings(args)) as server,
        sampled(server.resident_bytes) as samples,
        ThreadPoolExecutor(3) as clients,
    ):
        loads = list(clients.map(lambda name: burst(args, server, words, name, ord(name)), "abc"))
        log = server.log.read_text()
        preemptions = server.metrics().total("vllm:num_preemptions_total")
    reloads = [float(seconds) for seconds in re.findall(r"Loaded .* in ([\d.]+) s", log)[2:]]
    duration = max(load.duration for load in loads)
    for name, load in zip("abc", loads, strict=True):
        summary = summarize(load)
        print(f"{name}: {summary['completed']} completed and {summary['failed']} failed, ", end="")
        print(f"median TTFT {summary['median_ttft_ms']:,.0f} ms, done at {load.duration:.1f} s")
    print(
        f"{len(reloads)} loads while serving, {statistics.median(reloads):.2f} s each (median), "
        f"{sum(reloads) / duration:.1%} of {duration:.1f} s; {preemptions:.0f} preemptions"
    )
    peak = max(size for _, size in samples)
    print(f"Peak: {format_bytes(peak)} under a limit of {format_bytes(limit)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("scenario", choices=("bursts", "turns"))
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--kv-mib", type=int, default=100, help="room beyond two models' needs")
    parser.add_argument("--requests", type=int, default=24, help="in a burst")
    parser.add_argument("--input-len", type=int, default=128)
    parser.add_argument("--output-len", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=4, help="bursts, to each model in turn")
    parser.add_argument("--ttft-ms", type=int, default=5000, help="the target for goodput")
    args = parser.parse_args()
    scenario = alternating_bursts if args.scenario == "bursts" else taking_turns
    scenario(args, Words.load(args.model))


if __name__ == "__main__":
    main()
