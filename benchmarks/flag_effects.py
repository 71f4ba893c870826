"""What each performance flag does, on a small workload that is made to show it.

--max-seq-len-to-capture is not here: it concerns CUDA graphs, and does nothing on a CPU.

    python benchmarks/flag_effects.py [MODEL] [-q int8] [--rounds 7] [--only prefix-caching]
"""

import argparse
import functools
from dataclasses import replace

import variants

from ebbtide.bench.data.datasets import random_requests
from ebbtide.bench.data.words import Words
from ebbtide.bench.report.results import cpu_name
from ebbtide.bench.serve.summary import summarize
from ebbtide.bench.tune.trials import as_flags

PROMPT_ARRIVAL = 0.1  # seconds after the stream's


def shared_prefix(words, send, seed):
    """3 requests in turn, of 256 shared tokens and 16 of their own"""
    first, *later = send(random_requests(words, 3, 16, 1, prefix_len=256, seed=seed), 1).outcomes
    return {
        "first TTFT, ms": 1000 * first.ttft,
        "later TTFT, ms": 1000 * sum(each.ttft for each in later) / len(later),
    }


def prompt_beside_stream(words, send, seed):
    """A prompt of 1,000 tokens arrives while a stream runs"""
    (stream,) = random_requests(words, 1, 8, 40, seed=2 * seed)
    (prompt,) = random_requests(words, 1, 1000, 1, seed=2 * seed + 1)
    stream, prompt = send([stream, replace(prompt, arrival=PROMPT_ARRIVAL)]).outcomes
    return {
        "the prompt's TTFT, ms": 1000 * prompt.ttft,
        "the stream's longest gap, ms": 1000 * max(stream.itls),
    }


def many_at_once(words, send, seed):
    """32 requests at once, of 8 tokens in and 16 out"""
    summary = summarize(send(random_requests(words, 32, 8, 16, seed=seed)))
    return {
        "output tokens/s": summary["output_throughput"],
        "mean TTFT, ms": summary["mean_ttft_ms"],
        "mean TPOT, ms": summary["mean_tpot_ms"],
    }


def few_streams(words, send, seed):
    """4 streams of 49 tokens"""
    summary = summarize(send(random_requests(words, 4, 4, 49, seed=seed)))
    return {
        "output tokens/s": summary["output_throughput"],
        "mean gap between chunks, ms": summary["mean_itl_ms"],
    }


EXPERIMENTS = {
    "prefix-caching": (shared_prefix, [{"enable_prefix_caching": False}]),
    "batched-tokens": (
        prompt_beside_stream,
        [
            {"max_num_batched_tokens": 256},
            {"max_num_batched_tokens": 64},
            {"enable_chunked_prefill": False},
        ],
    ),
    "num-seqs": (many_at_once, [{"max_num_seqs": 8}, {"max_num_seqs": 2}]),
    "scheduler-steps": (
        few_streams,
        [
            {"num_scheduler_steps": 8},
            {"num_scheduler_steps": 8, "multi_step_stream_outputs": False},
        ],
    ),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    variants.add_arguments(parser, EXPERIMENTS)
    args = parser.parse_args()
    print(f"{args.model} on {cpu_name()}")
    words = Words.load(args.model)
    warm_up = random_requests(words, 8, 16, 4, seed=2 * args.rounds)
    for name in args.only:
        workload, changes = EXPERIMENTS[name]
        figures = variants.take_turns(
            functools.partial(variants.serving, args),
            {"defaults": {}} | {as_flags(each): each for each in changes},
            warm_up=lambda send: send(warm_up),
            measure=functools.partial(workload, words),
            rounds=args.rounds,
        )
        variants.print_table(workload.__doc__, figures)


if __name__ == "__main__":
    main()
