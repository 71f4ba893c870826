"""`ebbtide bench serve`: puts a load on any OpenAI-compatible server and reports its latencies."""

import argparse
import logging
import math
import re
import secrets
import time
from pathlib import Path
from typing import Any

from ebbtide.bench.data import datasets
from ebbtide.bench.data.datasets import SampleRequest
from ebbtide.bench.data.words import Words
from ebbtide.bench.report import results
from ebbtide.bench.report.figures import figures_of
from ebbtide.bench.report.saved import SavedResult
from ebbtide.bench.serve import options as serve_options
from ebbtide.bench.serve import runs as serve_runs
from ebbtide.bench.serve import server_facts, summary, workload_options
from ebbtide.bench.serve.http_client import RequestFailedError
from ebbtide.bench.serve.load import Target, run_load
from ebbtide.bench.serve.server_facts import ListedModel
from ebbtide.io.output_files import Sources
from ebbtide.io.redaction import redacted_data
from ebbtide.types.errors import ModelLoadError, SettingsError
from ebbtide.weights.read_files import files_of_model

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    serve_options.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    """Returns 1 if no request completed."""
    serve_options.complete(args)
    address = serve_options.read_address(args)
    extra_body = serve_options.read_extra_body(args)
    models = server_facts.list_models(address, args.ready_check_timeout_sec)
    model = _choose_model(args, models)
    chat = args.backend == "openai-chat"
    route = serve_options.read_route(args)
    target = Target(address, model.id, chat, args.stream, route, extra_body, args.request_timeout)
    path = _result_path(args, model)
    results.check_plot(args.plot)
    names = filter(None, (args.tokenizer, args.model, model.root, model.id))
    model_files = (file for name in names for file in files_of_model(name))
    sources = results.check_outputs([path, args.plot], [args.dataset_path], model_files)
    tokenizer_name, words = _load_words(args, model)
    requests = workload_options.make_requests(args, words)
    _warn_of_long_requests(requests, model)
    server = server_facts.describe_server(address, models) if path else None

    _warm_up(args, target, words, requests[0])
    if args.profile:
        server_facts.set_profiling(address, on=True)
    try:
        points = serve_runs.measure_each_rate(args, target, words, requests)
        if args.sweep_rates:
            print(f"\n{summary.sweep_report(points)}")
        record = _describe_run(args, target, tokenizer_name, len(requests))
        record |= {"sweep": points} if args.sweep_rates else points[0]
        if path:
            _save(args, path, record | {"server": redacted_data(server)}, sources)
        has_completed = any(point["completed"] for point in points)
        if args.plot and has_completed:
            _plot(record, args.plot, sources)
    finally:
        if args.profile:
            server_facts.set_profiling(address, on=False)
    return 0 if has_completed else 1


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


def _warn_of_long_requests(requests: list[SampleRequest], model: ListedModel) -> None:
    lengths = [request.prompt_len + request.output_len for request in requests]
    if model.max_model_len and max(lengths) > model.max_model_len:
        logger.warning(
            "%d requests are longer than the model's context of %d tokens, the longest %d. They "
            "are sent, and will likely fail: shorten them, for a trace with --length-scale.",
            sum(length > model.max_model_len for length in lengths),
            model.max_model_len,
            max(lengths),
        )


def _warm_up(args: argparse.Namespace, target: Target, words: Words, like: SampleRequest) -> None:
    """Its prompts are new each time, so that they leave nothing of use in a prefix cache."""
    if not args.num_warmups:
        return
    requests = datasets.random_requests(
        words, args.num_warmups, like.prompt_len, like.output_len, seed=secrets.randbits(63)
    )
    outcomes = run_load(target, requests, args.max_concurrency).outcomes
    errors = [outcome.error for outcome in outcomes if outcome.error]
    if len(errors) == len(outcomes):
        raise RequestFailedError(f"every warm-up request failed: {errors[0]}")
    if errors:
        logger.warning("%d warm-up requests failed: %s", len(errors), errors[0])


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
    private = ("api_key", "header")
    arguments = {
        name: results.plain(value)
        for name, value in vars(args).items()
        if name not in private and value is not None and not callable(value)
    }
    arguments = redacted_data(arguments)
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


def _plot(record: dict[str, Any], path: Path, sources: Sources) -> None:
    from ebbtide.bench.report.sweep_plot import draw

    draw({record["model_id"]: figures_of(SavedResult("serve", record, path, 0))}, path, sources)


def _save(args: argparse.Namespace, path: Path, record: dict[str, Any], sources: Sources) -> None:
    metadata = redacted_data(dict(args.metadata))
    for key in sorted(metadata.keys() & {*record, *results.STANDARD_KEYS}):
        logger.warning("--metadata %s is a key of the result, so it is only in `arguments`", key)
        del metadata[key]
    results.write_result(path, "serve", metadata | record, sources, args.append_result)
    print(f"\nSaved to {path}")
