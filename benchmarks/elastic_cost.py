"""What elastic KV costs: TTFT and TPOT of a bursty ShareGPT-format run, over --no-elastic-kv's.

Both servers stay up, and take the same requests in interleaved runs. Before each run the elastic
cache has given its pages back, so every run pays for backing them again.

    python benchmarks/elastic_cost.py SHAREGPT.json [MODEL] [--pairs 7] [--num-prompts 12]
"""

import argparse
import time
from dataclasses import replace
from pathlib import Path

from pairs import DEFAULT_PAIRS, Comparison, compare

from ebbtide.bench.data.datasets import sharegpt_requests, with_arrivals
from ebbtide.bench.data.words import Words
from ebbtide.bench.serve.load import Target, run_load
from ebbtide.bench.serve.local_server import local_server
from ebbtide.bench.serve.summary import summarize
from ebbtide.types.sizes import format_bytes

FIGURES = ("mean_ttft_ms", "p99_ttft_ms", "mean_tpot_ms", "p99_tpot_ms")
SYSTEM_PROMPT_TOKENS = 100  # of each request's own, so that a run needs more than the ready pages


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("dataset", type=Path)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--pairs", type=int, default=DEFAULT_PAIRS)
    parser.add_argument("--num-prompts", type=int, default=12)
    parser.add_argument("--most-output-len", type=int, default=48)
    parser.add_argument("--request-rate", type=float, default=16.0)
    parser.add_argument("--burstiness", type=float, default=0.2)
    args = parser.parse_args()

    words = Words.load(args.model)
    system = words.system_prompt(SYSTEM_PROMPT_TOKENS)
    requests = [
        replace(each, system=system, output_len=min(each.output_len, args.most_output_len))
        for each in sharegpt_requests(words, args.dataset, args.num_prompts)
    ]
    requests = with_arrivals(requests, args.request_rate, args.burstiness)
    models = [{"model": args.model, "served_model_name": "model"}]
    settings = {"kv_cache_memory_bytes": "512MiB", "enable_prefix_caching": False}
    settings["speculative_config"] = "off"
    with (
        local_server(models, elastic_kv=False, **settings) as static,
        local_server(models, **settings) as elastic,
    ):

        def run(server):
            time.sleep(3)  # both servers go idle, and give back what they will
            before = elastic.backed_kv_bytes()
            load = run_load(Target(server.address, "model", extra_body=body), requests)
            summary = summarize(load)
            if summary["failed"]:
                raise SystemExit(f"requests failed: {summary['failures']}")
            return summary | {"pages_taken": elastic.backed_kv_bytes() - before}

        body = {"ignore_eos": True, "temperature": 0}
        run(static)
        print(f"An elastic run backs {format_bytes(run(elastic)['pages_taken'])} of new pages")
        runs = compare(lambda: run(static), lambda: run(elastic), args.pairs)
    for figure in FIGURES:
        sides = (runs.baseline, runs.candidate, runs.control)
        comparison = Comparison(*([summary[figure] for summary in side] for side in sides))
        print(comparison.describe(f"{figure}, elastic over static"))


if __name__ == "__main__":
    main()
