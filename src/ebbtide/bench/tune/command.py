"""The flags of `ebbtide tune`, the checks between them, and its files."""

import argparse
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from ebbtide.bench import options
from ebbtide.bench.data.words import Words
from ebbtide.bench.report import results
from ebbtide.bench.serve import workload_options
from ebbtide.bench.serve.local_server import OWN_SETTINGS
from ebbtide.bench.tune import report
from ebbtide.bench.tune.search import Search, Verdict
from ebbtide.bench.tune.space import Space
from ebbtide.bench.tune.trials import Bench, Runs, Trial
from ebbtide.config.choices import groups_of
from ebbtide.config.engine import EngineSettings
from ebbtide.config.layers import ServeSettings
from ebbtide.config.parsing.arguments import add_serve_arguments, read_serve_settings
from ebbtide.config.parsing.checking import notice, settings_of
from ebbtide.io.output_files import writing
from ebbtide.models.build import fetch_model
from ebbtide.tokenizer.tokenizer import load_tokenizer
from ebbtide.types.errors import SettingsError
from ebbtide.weights.read_files import files_read_for

_MOST_SECONDS = 7 * 24 * 3600
# The runs are on loopback, with no key. These are the server's settings that bear on speed.
_SERVER_SETTINGS_IN_RUNS = ("stream_interval", "max_num_queued_reqs", "max_body_bytes")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = options.section(parser, "tuning")
    goal = "output tokens, or requests that meet --goodput (default: goodput if that is given)"
    add("--goal", ("throughput", "goodput"), goal)
    workload_options.add_goodput_flag(add)
    budget = "seconds, or 20m or 2h; without --num-prompts it also sets a run's number of requests"
    add("--time-budget", options.Duration(0.001, _MOST_SECONDS), budget, default=600.0)
    add("--output -o", options.path, "the config file to write", default="tuned.yaml")
    add("--output-json", options.path, "save every run's figures")

    add = options.section(parser, "workload")
    workload_options.add_dataset_flags(add)
    workload_options.add_arrival_flags(add)
    add("--stream", options.TOGGLE, "whether replies are streamed (default: on)", default=True)
    add("--ignore-eos", options.TOGGLE, "(default: on for random and traces)")
    add("--temperature", options.Between(0, 1e6), "(default: the model's)")
    add_serve_arguments(parser)


def run(args: argparse.Namespace) -> int:
    settings = read_serve_settings(args)
    model = _check(args, settings)
    server = settings.server
    tls_files = [server.ssl_keyfile, server.ssl_certfile, server.ssl_ca_certs]
    sources = results.check_outputs(
        [args.output, args.output_json],
        [args.config, args.dataset_path],
        [*files_read_for(model), *(Path(name) for name in tls_files if name)],
    )
    bench = _bench(args, settings, _fetch(model))
    is_sized = args.num_prompts is not None
    requests = workload_options.make_requests(args, bench.words, may_repeat=is_sized)
    unit = "good requests/s" if args.goodput else "output tokens/s"
    start = "given settings" if model.sources.keys() - {"model"} else "defaults"
    runs = Runs(bench, requests, args.time_budget, unit, start)
    # Each part of the workload gets exactly the rate that was asked for.
    space_out = partial(workload_options.at_rate, args, rate=args.request_rate)
    first = runs.first() if is_sized else runs.first_of_a_size_that_fits(space_out)

    most_open = first.figures["max_concurrent_requests"]
    # A later turn may have to compute the whole conversation.
    lengths = (each.prompt_len + len(each.follow_ups) * each.output_len for each in runs.requests)
    most = most_open, sum(sorted(lengths)[-most_open:])
    may_draft = model.speculation.is_default and "speculative_config" not in bench.settings
    preempts = first.preemptions > 0
    space = Space(first.settings, model.sources, *most, args.stream, may_draft, preempts)
    if not space.first_changes():
        raise SettingsError(
            "there is nothing to tune: every setting that could matter to this workload is given, "
            "and so held. A file that `ebbtide config` wrote gives them all. Leave some out, such "
            "as --max-num-seqs, --max-num-batched-tokens, --stream-interval or "
            "--num-scheduler-steps."
        )
    verdict = Search(runs.run, space, first, runs.began + runs.budget).verdict()

    lines = [
        f"Tuned for {args.goal} with {len(runs.requests):,} {args.dataset_name} requests a run, "
        f"in {len(runs.trials)} runs on {results.cpu_name()}.",
        *report.conclusion(verdict, start, unit),
        *report.remarks(runs, first, verdict, is_sized),
    ]
    with writing(args.output, sources) as file:
        file.write(report.config_text(settings, verdict, lines).encode())
    own = [*OWN_SETTINGS, *(bench.settings.keys() - model.sources.keys())]
    result = _result(args, first, verdict, runs) | {results.OWN_SETTINGS_KEY: own}
    results.write_result(args.output_json, "tune", result, sources)
    print(*lines, f"Wrote {args.output}, for `ebbtide serve --config`.", sep="\n")
    return 0


def _check(args: argparse.Namespace, settings: ServeSettings) -> EngineSettings:
    """Completes the flags, and returns the one model."""
    if len(settings.models) > 1:
        raise SettingsError(f"{len(settings.models)} models are given; tune one at a time.")
    (model,) = settings.models
    if settings.cluster.most_replicas > 1:
        raise SettingsError("replicas are not tuned together. Tune one, and give its file to all.")
    if settings.cluster.ray_address is not None and not model.parallel.has_ranks_on_ray:
        notice("--ray-address", "the runs are on this machine, unless their ranks are on Ray")
    if model.text.skip_tokenizer_init:
        raise SettingsError("--skip-tokenizer-init cannot be tuned: the prompts are sent as text.")
    args.seed = model.model.seed % 2**63
    workload_options.complete(args)
    args.goal = args.goal or ("goodput" if args.goodput else "throughput")
    if args.goal == "goodput" and not args.goodput:
        raise SettingsError("--goal goodput needs bounds, such as --goodput ttft:500 tpot:80")
    if args.goal == "throughput" and args.goodput:
        raise SettingsError("--goodput does nothing with --goal throughput. Leave one out.")
    return model


def _fetch(model: EngineSettings) -> Words:
    """Downloads what the runs need, which is not counted against the time budget."""
    files = fetch_model(model.model)
    speculation = model.speculation.chosen()
    if speculation is not None and speculation.method == "draft_model":
        fetch_model(speculation.draft_settings(model.model))
    return Words(load_tokenizer(files, model))


def _bench(args: argparse.Namespace, settings: ServeSettings, words: Words) -> Bench:
    (model,) = settings.models
    values = {name: getattr(settings.server, name) for name in _SERVER_SETTINGS_IN_RUNS}
    if model.parallel.has_ranks_on_ray:
        values["ray_address"] = settings.cluster.ray_address
    for _, group in groups_of(model):
        values |= {name: getattr(group, name) for name in settings_of(type(group))}
    given = {name: value for name, value in values.items() if name in model.sources}
    if args.dataset_name in workload_options.OF_RANDOM_WORDS and model.speculation.is_default:
        given["speculative_config"] = "off"  # on random words a model soon loops
    # With a seed every run samples the same tokens, and so does the same work.
    body = {"seed": args.seed, "ignore_eos": args.ignore_eos, "temperature": args.temperature}
    chat = args.dataset_name == "mt-bench"
    return Bench(given, words, chat, args.stream, body, args.max_concurrency, dict(args.goodput))


def _result(args: argparse.Namespace, first: Trial, verdict: Verdict, runs: Runs) -> dict[str, Any]:
    trials = [{"why": why, **asdict(trial)} for why, trial in runs.trials]
    for trial in trials:
        del trial["settings"]
    return {
        "model_id": first.settings["model"],
        "goal": args.goal,
        "goodput_ms": dict(args.goodput),
        "dataset_name": args.dataset_name,
        "num_prompts": len(runs.requests),
        "start_score": verdict.start_score,
        "best_score": verdict.best_score,
        "margin": verdict.margin if verdict.is_checked else None,
        "share_of_best": verdict.share_of_best,
        "best": verdict.best,
        "advised": verdict.advised,
        "pairs": verdict.pairs,
        "runs": trials,
        "settings": first.settings,
    }
