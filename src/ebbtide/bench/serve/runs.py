"""The timed runs of `ebbtide bench serve`: every repeat at every rate."""

import argparse
import contextlib
import dataclasses
import logging
import math
import secrets
from collections.abc import Callable, Iterator
from typing import Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

from ebbtide.bench.data.datasets import SampleRequest
from ebbtide.bench.data.words import Words
from ebbtide.bench.report import acceptance, results
from ebbtide.bench.serve import server_facts, summary, workload_options
from ebbtide.bench.serve.load import LoadResult, Target, run_load
from ebbtide.bench.serve.replies import RequestResult

logger = logging.getLogger(__name__)

# Of the prompts' tokens. Runs differ a little by which requests overlap.
_MOST_EXTRA_CACHED_SHARE = 0.25


def measure_each_rate(
    args: argparse.Namespace, target: Target, words: Words, requests: list[SampleRequest]
) -> list[dict[str, Any]]:
    """The rates are interleaved, so that each one's spread shows how the machine drifts."""
    runs: dict[float | None, list[dict[str, Any]]] = {
        rate: [] for rate in args.sweep_rates or [args.request_rate]
    }
    is_single = args.repeats * len(runs) == 1
    for repeat in range(args.repeats):
        for rate, measured in runs.items():
            if not is_single:
                load = "" if rate is None else f" at {rate:g} requests a second"
                print(f"\nRun {repeat + 1} of {args.repeats}{load}", flush=True)
            timed = workload_options.at_rate(args, requests, rate)
            figures = _measure(args, target if is_single else _salted(target), words, timed)
            measured.append({"request_rate": results.plain(rate or math.inf), **figures})
    _warn_of_inflated_figures(args, [run for measured in runs.values() for run in measured])
    return [results.with_repeats(measured, "output_throughput") for measured in runs.values()]


def _salted(target: Target) -> Target:
    """Keeps a run from finding an earlier run's prompts in the server's prefix cache."""
    body = {"cache_salt": secrets.token_hex(16), **target.extra_body}
    if body["cache_salt"] is None:  # for a server that refuses the field
        del body["cache_salt"]
    return dataclasses.replace(target, extra_body=body)


def _measure(
    args: argparse.Namespace, target: Target, words: Words, requests: list[SampleRequest]
) -> dict[str, Any]:
    drafts_before = server_facts.read_draft_counts(target.address)
    with _progress_bar(requests, args.disable_tqdm) as advance:
        load = run_load(target, requests, args.max_concurrency, advance)
    _count_unreported_tokens(load, words)
    figures = summary.summarize(load, args.metric_percentiles, dict(args.goodput))
    print(summary.report(figures, args.percentile_metrics))
    drafts = acceptance.figures(drafts_before, server_facts.read_draft_counts(target.address))
    acceptance.print_report(drafts)
    return figures | drafts | (summary.details(load) if args.save_detailed else {})


def _warn_of_inflated_figures(args: argparse.Namespace, runs: list[dict[str, Any]]) -> None:
    is_random = args.dataset_name in workload_options.OF_RANDOM_WORDS
    if is_random and any("spec_decode_num_drafts" in run for run in runs):
        logger.warning(
            "the server used drafts, which do unusually well on random prompts. For figures "
            "that hold for real ones, start it with --speculative-config off."
        )
    cached = [run["total_cached_tokens"] or 0 for run in runs]
    if max(cached) - cached[0] > _MOST_EXTRA_CACHED_SHARE * runs[0]["total_input_tokens"]:
        logger.warning(
            "later runs found more of their prompts cached than the first. If the server ignores "
            "`cache_salt`, turn its prefix cache off."
        )


@contextlib.contextmanager
def _progress_bar(
    requests: list[SampleRequest], disabled: bool
) -> Iterator[Callable[[RequestResult], None]]:
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn(), TimeElapsedColumn())
    # Drawing takes milliseconds from the cores that the server may be using.
    with Progress(*columns, console=console, refresh_per_second=1, disable=disabled) as progress:
        turns = sum(1 + len(request.follow_ups) for request in requests)
        task = progress.add_task("Requests", total=turns)
        failed = 0

        def advance(outcome: RequestResult) -> None:
            nonlocal failed
            failed += outcome.error is not None
            description = f"Requests ({failed} failed)" if failed else "Requests"
            progress.update(task, advance=1, description=description)

        yield advance


def _count_unreported_tokens(load: LoadResult, words: Words) -> None:
    silent = [outcome for outcome in load.outcomes if not (outcome.error or outcome.has_usage)]
    if silent:
        logger.warning("%d replies had no usage, so their tokens are estimates", len(silent))
    for outcome in silent:
        # The number of chunks is already there, and is a better guess than one from characters.
        if words.has_tokenizer or not outcome.output_tokens:
            outcome.output_tokens = max(outcome.output_tokens, words.count(outcome.text))
