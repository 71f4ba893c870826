"""`ebbtide bench serve`: puts a load on any OpenAI-compatible server and reports its latencies."""

import argparse
import contextlib
import logging
import math
import re
import secrets
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ebbtide.bench.data.datasets import SampleRequest, random_requests
from ebbtide.bench.data.words import Words
from ebbtide.bench.report import acceptance, results
from ebbtide.bench.report.figures import figures_of
from ebbtide.bench.serve import options, server_facts, summary, workload_options
from ebbtide.bench.serve.http_client import RequestFailedError
from ebbtide.bench.serve.load import LoadResult, Target, run_load
from ebbtide.bench.serve.replies import RequestResult
from ebbtide.bench.serve.server_facts import ListedModel
from ebbtide.io.output_files import Sources
from ebbtide.io.redaction import redacted_data
from ebbtide.types.errors import ModelLoadError, SettingsError
from ebbtide.weights.read_files import files_of_model

logger = logging.getLogger(__name__)

# Of the prompts' tokens. Runs differ a little by which requests overlap.
_MOST_EXTRA_CACHED_SHARE = 0.25

add_arguments = options.add_arguments


def run(args: argparse.Namespace) -> int:
    """Returns 1 if no request completed."""
    options.complete(args)
    address, extra_body = options.read_address(args), options.read_extra_body(args)
    models = server_facts.list_models(address, args.ready_check_timeout_sec)
    model = _choose_model(args, models)
    chat, route = args.backend == "openai-chat", options.read_route(args)
    target = Target(address, model.id, chat, args.stream, route, extra_body, args.request_timeout)
    path = _result_path(args, model)
    names = filter(None, (args.tokenizer, args.model, model.root, model.id))
    model_files = (file for name in names for file in files_of_model(name))
    sources = results.check_outputs([path, args.plot], [args.dataset_path], model_files)
    tokenizer_name, words = _load_words(args, model)
    requests = workload_options.make_requests(args, words)
    _warn_of_long_requests(requests, model)
    server = server_facts.describe_server(address, models) if path else None

    runs = _TimedRuns(args, target, words, requests)
    if args.num_warmups:
        runs.warm_up()
    with contextlib.ExitStack() as stack:
        if args.profile:
            server_facts.call_profiler(address, "/start_profile")
            stack.callback(server_facts.call_profiler, address, "/stop_profile")
        points = runs.at_each_rate()
        if args.sweep_rates:
            print("", *summary.sweep_report(points), sep="\n")
        record = _describe_run(args, target, tokenizer_name, len(requests))
        record |= {"sweep": points} if args.sweep_rates else points[0]
        if path:
            _save(args, path, record | {"server": redacted_data(server)}, sources)
        has_completed = any(point["completed"] for point in points)
        if args.plot and has_completed:
            from ebbtide.bench.report.plots import draw_sweeps

            draw_sweeps({record["model_id"]: figures_of("serve", record)}, args.plot, sources)
    return 0 if has_completed else 1


@dataclass(frozen=True)
class _TimedRuns:
    args: argparse.Namespace
    target: Target
    words: Words
    requests: list[SampleRequest]

    def warm_up(self) -> None:
        """Its prompts are new each time, so that they leave nothing of use in a prefix cache."""
        lengths = self.requests[0].prompt_len, self.requests[0].output_len
        new = random_requests(
            self.words, self.args.num_warmups, *lengths, seed=secrets.randbits(63)
        )
        outcomes = run_load(self.target, new, self.args.max_concurrency).outcomes
        errors = [outcome.error for outcome in outcomes if outcome.error]
        if len(errors) == len(outcomes):
            raise RequestFailedError(f"every warm-up request failed: {errors[0]}")
        if errors:
            logger.warning("%d warm-up requests failed: %s", len(errors), errors[0])

    def at_each_rate(self) -> list[dict[str, Any]]:
        """The rates are interleaved, so that each one's spread shows how the machine drifts."""
        rates, repeats = self.args.sweep_rates or [self.args.request_rate], self.args.repeats
        runs = []
        for repeat in range(repeats):
            for rate in rates:
                target = self.target
                if repeats * len(rates) > 1:
                    load = "" if rate is None else f" at {rate:g} requests a second"
                    print(f"\nRun {repeat + 1} of {repeats}{load}", flush=True)
                    target = _salted(target)
                runs.append(self._measure(target, rate))
        _warn_of_inflated_figures(self.args, runs)
        by_rate = (runs[at :: len(rates)] for at in range(len(rates)))
        return [results.with_repeats(measured, "output_throughput") for measured in by_rate]

    def _measure(self, target: Target, rate: float | None) -> dict[str, Any]:
        args = self.args
        drafts_before = server_facts.read_draft_counts(target.address)
        load = self._send(target, workload_options.at_rate(args, self.requests, rate))
        _count_unreported_tokens(load, self.words)
        figures = summary.summarize(load, args.metric_percentiles, dict(args.goodput))
        print(summary.report(figures, args.percentile_metrics))
        figures |= acceptance.figures(drafts_before, server_facts.read_draft_counts(target.address))
        acceptance.print_report(figures)
        details = summary.details(load) if args.save_detailed else {}
        return {"request_rate": results.plain(rate or math.inf), **figures, **details}

    def _send(self, target: Target, requests: list[SampleRequest]) -> LoadResult:
        turns = sum(1 + len(request.follow_ups) for request in requests)
        failed = 0
        # Drawing takes time from the cores that the server may be using.
        with tqdm(total=turns, mininterval=1, disable=self.args.disable_tqdm or None) as bar:

            def advance(outcome: RequestResult) -> None:
                nonlocal failed
                if outcome.error is not None:
                    failed += 1
                    bar.set_postfix_str(f"{failed} failed", refresh=False)
                bar.update()

            return run_load(target, requests, self.args.max_concurrency, advance)


def _choose_model(args: argparse.Namespace, models: list[ListedModel]) -> ListedModel:
    name = args.served_model_name or args.model
    if name is None and not models:
        raise SettingsError("the server lists no models. Name one with --model.")
    if name is None:
        return models[0]
    by_root = [] if args.served_model_name else [model for model in models if model.root == name]
    # A server may take names that it does not list. If it does not, the failures say so.
    return next(iter([model for model in models if model.id == name] + by_root), ListedModel(name))


def _load_words(args: argparse.Namespace, model: ListedModel) -> tuple[str | None, Words]:
    if args.skip_tokenizer_init:
        return None, Words()
    if args.tokenizer:
        return args.tokenizer, Words.load(args.tokenizer)
    problem = f"{model.id!r} is neither a hub id nor a folder here"
    for name in dict.fromkeys([args.model, model.root, model.id]):
        if name and (re.fullmatch(r"[\w.-]+/[\w.-]+", name) or Path(name).is_dir()):
            try:
                return name, Words.load(name)
            except ModelLoadError as error:
                problem = str(error)
    logger.warning("prompt lengths are estimates without --tokenizer: %s", problem)
    return None, Words()


def _salted(target: Target) -> Target:
    """Keeps a run from finding an earlier run's prompts in the server's prefix cache."""
    body = {"cache_salt": secrets.token_hex(16), **target.extra_body}
    if body["cache_salt"] is None:  # for a server that refuses the field
        del body["cache_salt"]
    return replace(target, extra_body=body)


def _count_unreported_tokens(load: LoadResult, words: Words) -> None:
    silent = [outcome for outcome in load.outcomes if not (outcome.error or outcome.has_usage)]
    if silent:
        logger.warning("%d replies had no usage, so their tokens are estimates", len(silent))
    for outcome in silent:
        # The number of chunks is already there, and is a better guess than one from characters.
        if words.has_tokenizer or not outcome.output_tokens:
            outcome.output_tokens = max(outcome.output_tokens, words.count(outcome.text))


def _warn_of_long_requests(requests: list[SampleRequest], model: ListedModel) -> None:
    lengths = (request.prompt_len + request.output_len for request in requests)
    if too_long := [length for length in lengths if length > (model.max_model_len or math.inf)]:
        logger.warning(
            f"{len(too_long)} requests are longer than the model's context of "
            f"{model.max_model_len} tokens, the longest {max(too_long)}. They are sent, and will "
            "likely fail: shorten them, for a trace with --length-scale."
        )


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


def _result_path(args: argparse.Namespace, model: ListedModel) -> Path | None:
    switches = args.save_result or args.save_detailed or args.append_result
    if not (switches or args.result_dir or args.result_filename or args.label or args.metadata):
        return None
    parts = [
        args.label or args.backend,
        "sweep" if args.sweep_rates else f"{args.request_rate or math.inf}qps",
        f"concurrency{args.max_concurrency}" if args.max_concurrency else "",
        model.id.rstrip("/").rpartition("/")[2][:100],
        time.strftime(results.DATE_FORMAT),
    ]
    name = re.sub(r"[^\w.-]", "_", "-".join(filter(None, parts)))
    return Path(args.result_dir or ".", args.result_filename or f"{name}.json")


def _describe_run(
    args: argparse.Namespace, target: Target, tokenizer_name: str | None, num_prompts: int
) -> dict[str, Any]:
    given = {name: results.plain(value) for name, value in vars(args).items() if value is not None}
    arguments = redacted_data(given)
    for private in ("api_key", "header"):
        arguments.pop(private, None)
    arguments["metadata"] = list(redacted_data(dict(args.metadata)).items())
    if args.endpoint:
        arguments["endpoint"] = args.endpoint.partition("?")[0]  # some servers take a key there
    return {
        "backend": args.backend,
        "endpoint_type": args.backend,
        "label": args.label,
        "model_id": args.model or target.model,
        "tokenizer_id": tokenizer_name,
        "num_prompts": num_prompts,
        "burstiness": arguments.get("burstiness", 1.0),
        "max_concurrency": args.max_concurrency,
        "arguments": arguments,
    }


def _save(args: argparse.Namespace, path: Path, record: dict[str, Any], sources: Sources) -> None:
    metadata = redacted_data(dict(args.metadata))
    for key in sorted(metadata.keys() & {*record, *results.STANDARD_KEYS}):
        logger.warning("--metadata %s is a key of the result, so it is only in `arguments`", key)
        del metadata[key]
    results.write_result(path, "serve", metadata | record, sources, args.append_result)
    print(f"\nSaved to {path}")
