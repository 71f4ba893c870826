"""Measures what temperature, top-p and penalties add to the steps of the `decode` workload.

Runs are short, and their prompts come from the prefix cache. That leaves out prefill and the
longer contexts, which cost the same either way, so the whole workload slows by less than this.
"""

import argparse
import time

import numpy as np
from pairs import DEFAULT_PAIRS, compare

from ebbtide import LLM, SamplingParams
from ebbtide.bench import options
from ebbtide.bench.offline.common import random_prompts
from ebbtide.bench.offline.workloads import STANDARD_MODEL, WORKLOADS
from ebbtide.bench.report.results import cpu_name

GREEDY = {"temperature": 0.0}
SAMPLED = {
    "temperature": 0.8,
    "top_p": 0.95,
    "repetition_penalty": 1.1,
    "presence_penalty": 0.3,
    "frequency_penalty": 0.3,
}


def main() -> None:
    decode = WORKLOADS["decode"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=STANDARD_MODEL)
    parser.add_argument("--requests", type=options.count, default=decode.requests)
    parser.add_argument("--output-len", type=options.count, default=8, help="steps in a run")
    parser.add_argument("--pairs", type=options.count, default=3 * DEFAULT_PAIRS)
    args = parser.parse_args()

    with LLM(args.model, speculative_config="off") as llm:
        # One token past whole blocks, so that a cached prompt leaves one row to compute.
        lengths = [decode.input_len + 1] * args.requests
        prompts = random_prompts(np.random.default_rng(0), len(llm.get_tokenizer()), lengths)

        def seconds(settings: dict[str, float]) -> float:
            params = SamplingParams(max_tokens=args.output_len, ignore_eos=True, **settings)
            start = time.perf_counter()
            llm.generate(prompts, params, use_tqdm=False)
            return time.perf_counter() - start

        seconds(SAMPLED)
        result = compare(lambda: seconds(GREEDY), lambda: seconds(SAMPLED), args.pairs)
    print(f"{args.model} on {cpu_name()}, {args.requests} requests, {SAMPLED}")
    print(result.describe("sampled time over greedy"))


if __name__ == "__main__":
    main()
