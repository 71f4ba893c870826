"""What the server costs: streaming, idling, tokenising beside streams, and the launch.

The load generator runs on the same cores as the server.

    python benchmarks/streaming.py [--model MODEL] [--only ratios idle stall launch]
"""

import argparse
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
from pairs import DEFAULT_PAIRS, Comparison

from ebbtide import LLM, SamplingParams
from ebbtide.bench.data.datasets import random_requests
from ebbtide.bench.data.words import Words
from ebbtide.bench.report.results import cpu_name
from ebbtide.bench.serve.load import Target, run_load
from ebbtide.bench.serve.local_server import local_server

PARTS = ("ratios", "idle", "stall", "launch")
GREEDY = {"ignore_eos": True, "temperature": 0}
IDLE_SECONDS = 10
HUGE_PROMPT_TOKENS = 100_000
LAUNCHES = 5

PLAIN = {"enable_prefix_caching": False, "speculative_config": "off"}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    # The smaller the model, the larger the server's share of the work.
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--input-len", type=int, default=8)
    parser.add_argument("--output-len", type=int, default=48)
    parser.add_argument("--pairs", type=int, default=DEFAULT_PAIRS)
    args = parser.parse_args()
    print(f"{args.model} on {cpu_name()}")

    if "launch" in args.only:
        times = [seconds_to_first_token(args.model) for _ in range(LAUNCHES)]
        print(
            f"launch to first token: {statistics.median(times):.2f} s "
            f"(range {min(times):.2f} to {max(times):.2f})"
        )
    if set(args.only) == {"launch"}:
        return
    words = Words.load(args.model)
    with local_server([{"model": args.model}], **PLAIN) as server:
        if "ratios" in args.only:
            measure_ratios(server, words, args)
        if "stall" in args.only:
            measure_stall(server, words, args)
        if "idle" in args.only:
            measure_idle(server)


def seconds_to_first_token(model):
    start = time.perf_counter()
    with local_server([{"model": model}], speculative_config="off") as server:
        body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
        assert server.request("POST", "/v1/chat/completions", body).status == 200
        return time.perf_counter() - start


def load(server, args, requests, stream):
    result = run_load(
        Target(server.address, args.model, stream=stream, extra_body=GREEDY), requests
    )
    errors = [outcome.error for outcome in result.outcomes if outcome.error]
    assert not errors, errors[0]
    return result


def measure_ratios(server, words, args):
    requests = random_requests(words, args.clients, args.input_len, args.output_len)
    tokens = args.clients * args.output_len
    process = psutil.Process(server.pid)
    chunks, server_seconds = [], {True: [], False: []}

    def over_http(stream):
        before = cpu_seconds(process)
        result = load(server, args, requests, stream)
        server_seconds[stream].append(cpu_seconds(process) - before)
        if stream:
            chunks.append(sum(len(outcome.itls) + 1 for outcome in result.outcomes))
        return tokens / result.duration

    with LLM(args.model, **PLAIN) as llm:

        def in_process():
            params = SamplingParams(max_tokens=args.output_len, **GREEDY)
            start = time.perf_counter()
            llm.generate([request.prompt for request in requests], params, use_tqdm=False)
            return tokens / (time.perf_counter() - start)

        # Streaming runs between the two that it is compared with. The order turns each round.
        runs = [
            ("control", lambda: over_http(False)),
            ("unstreamed", lambda: over_http(False)),
            ("streamed", lambda: over_http(True)),
            ("in process", in_process),
        ]
        over_http(True)  # to warm up
        in_process()
        rates = {name: [] for name, _ in runs}
        for _ in range(args.pairs):
            for name, run in runs:
                rates[name].append(run())
            runs.reverse()

    streamed, unstreamed, control = rates["streamed"], rates["unstreamed"], rates["control"]
    print(Comparison(unstreamed, streamed, control).describe("streamed / unstreamed, tokens/s"))
    ratios = [ours / theirs for ours, theirs in zip(streamed, rates["in process"], strict=True)]
    print(
        f"streamed / LLM.generate: {statistics.median(ratios):.3f} "
        f"(range {min(ratios):.3f} to {max(ratios):.3f})"
    )
    cost = {mode: statistics.mean(values) / tokens * 1e6 for mode, values in server_seconds.items()}
    print(
        f"{statistics.mean(chunks) / tokens:.3f} chunks a token; CPU of the HTTP process: "
        f"{cost[True]:.0f} us a token streamed, {cost[False]:.0f} unstreamed"
    )


def measure_stall(server, words, args):
    """The gaps between the tokens of a few streams, alone and while huge texts are tokenised."""
    requests = random_requests(words, 4, args.input_len, 2 * args.output_len)
    [huge] = random_requests(words, 1, HUGE_PROMPT_TOKENS, 1)

    def describe(result):
        gaps = [gap * 1e3 for outcome in result.outcomes for gap in outcome.itls]
        return f"median {statistics.median(gaps):.0f} ms, longest {max(gaps):.0f} ms"

    print(f"gaps between tokens, alone: {describe(load(server, args, requests, True))}")
    durations = []
    with ThreadPoolExecutor(1) as beside:
        streams = beside.submit(load, server, args, requests, True)
        while not streams.done():
            start = time.perf_counter()
            assert server.request("POST", "/tokenize", {"prompt": huge.prompt}).status == 200
            durations.append(time.perf_counter() - start)
    print(
        f"beside {len(durations)} texts of {HUGE_PROMPT_TOKENS:,} tokens that took "
        f"{statistics.median(durations) * 1e3:.0f} ms each: {describe(streams.result())}"
    )


def measure_idle(server):
    parent = psutil.Process(server.pid)
    processes = [parent, *parent.children()]
    time.sleep(3)  # for memory to go back
    before = sum(map(cpu_seconds, processes))
    time.sleep(IDLE_SECONDS)
    share = (sum(map(cpu_seconds, processes)) - before) / IDLE_SECONDS
    print(f"idle: {share:.1%} of a core, over {IDLE_SECONDS} s")


def cpu_seconds(process):
    times = process.cpu_times()
    return times.user + times.system


if __name__ == "__main__":
    main()
