"""Whether each preset is the best of the three on its own goal.

latency is the mean TTFT of a burst of requests; throughput is the output tokens a second of
streaming clients; offline is those of one `LLM.generate`. A preset is ahead of another, or behind
it, only if a paired t-test says so. The exit status is 1 if one is behind on its own goal.

    python benchmarks/presets.py [MODEL] [-q int8] [--scale 4] [--rounds 7] [--only latency]
"""

import argparse
import contextlib
import functools
import math
import sys
import time

import variants

from ebbtide import LLM, SamplingParams
from ebbtide.bench.data.datasets import random_requests, with_arrivals
from ebbtide.bench.data.words import Words
from ebbtide.bench.report.results import cpu_name
from ebbtide.bench.report.significance import margin_of_mean
from ebbtide.bench.serve.summary import summarize

PRESETS = ("latency", "throughput", "offline")
TTFT, RATE = "mean TTFT, ms", "output tokens/s"
BURSTINESS = 0.25


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    variants.add_arguments(parser, PRESETS)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies requests and clients")
    parser.add_argument("--request-rate", type=float, default=16.0, help="for latency")
    args = parser.parse_args()
    print(f"{args.model} on {cpu_name()}")
    words = Words.load(args.model)
    verdicts = [compare(goal, args, words) for goal in args.only]
    return int(not all(verdicts))


def compare(goal, args, words):
    """Returns whether no other preset is better."""
    others = [name for name in PRESETS if name != goal]
    open_variant = functools.partial(generating if goal == "offline" else variants.serving, args)
    measure = {"latency": burst, "throughput": clients, "offline": batch_job}[goal]
    figures = variants.take_turns(
        open_variant,
        {name: {"preset": name} for name in (goal, *others)},
        warm_up=lambda send: send(random_requests(words, 8, 16, 4, seed=args.rounds)),
        measure=functools.partial(measure, args, words),
        rounds=args.rounds,
    )
    variants.print_table(f"Goal: {goal}", figures)
    standings = {
        name: standing(figures, name, TTFT if goal == "latency" else RATE) for name in others
    }
    print(f"\n{goal} is " + " and ".join(f"{word} {name}" for name, word in standings.items()))
    return "behind" not in standings.values()


def standing(figures, other, figure):
    sign = 1 if figure == TTFT else -1
    leads = [sign * math.log(ratio) for ratio in variants.ratios(figures, other, figure)]
    lead = sum(leads) / len(leads)
    if abs(lead) <= margin_of_mean(leads):
        return "within noise of"
    return "ahead of" if lead > 0 else "behind"


def burst(args, words, send, seed):
    requests = random_requests(words, scaled(8, args), 256, 8, range_ratio=0.75, seed=seed)
    summary = summarize(send(with_arrivals(requests, args.request_rate, BURSTINESS, seed)))
    return {
        TTFT: summary["mean_ttft_ms"],
        "p99 TTFT, ms": summary["p99_ttft_ms"],
        RATE: summary["output_throughput"],
    }


def clients(args, words, send, seed):
    summary = summarize(send(short_requests(args, words, seed), scaled(32, args)))
    return {RATE: summary["output_throughput"], "median gap, ms": summary["median_itl_ms"]}


def batch_job(args, words, generate, seed):
    requests = short_requests(args, words, seed)
    start = time.perf_counter()
    num_tokens = generate(requests)
    return {RATE: num_tokens / (time.perf_counter() - start)}


def short_requests(args, words, seed):
    return random_requests(words, scaled(64, args), 8, 24, range_ratio=0.5, seed=seed)


def scaled(count, args):
    return math.ceil(count * args.scale)


@contextlib.contextmanager
def generating(args, settings):
    with LLM(args.model, **variants.common_settings(args), **settings) as llm:

        def generate(requests):
            params = [
                SamplingParams(max_tokens=each.output_len, **variants.GREEDY) for each in requests
            ]
            outputs = llm.generate([each.prompt for each in requests], params, use_tqdm=False)
            return sum(len(output.outputs[0].token_ids) for output in outputs)

        yield generate


if __name__ == "__main__":
    sys.exit(main())
