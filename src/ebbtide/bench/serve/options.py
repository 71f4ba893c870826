"""The flags of `ebbtide bench serve`, and the checks between them."""

import argparse
import os
from typing import Any

from ebbtide.bench import options
from ebbtide.bench.options import LIST, SWITCH, TOGGLE, Between
from ebbtide.bench.serve import workload_options
from ebbtide.bench.serve.http_client import Address, url_of
from ebbtide.bench.serve.load import DEFAULT_TIMEOUT
from ebbtide.bench.serve.summary import LATENCIES
from ebbtide.config.parsing.checking import flag_of
from ebbtide.types.errors import SettingsError

_SAMPLING_FIELDS = """
    temperature top_p top_k min_p frequency_penalty presence_penalty repetition_penalty logprobs
""".split()  # noqa: SIM905


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = options.section(parser, "server")
    add("--base-url", str, "the server, with or without /v1", metavar="URL")
    add("--host", str, "in place of --base-url (default: 127.0.0.1)")
    add("--port", options.whole(1, 65535), "(default: 8000)")
    add("--uds", str, "connect to a Unix socket", metavar="PATH")
    backends = ("vllm", "openai", "openai-chat")
    add("--backend", backends, "openai-chat is for chat (default: chat for mt-bench only)")
    add("--endpoint", _route, "in place of the backend's standard route", metavar="PATH")
    add("--api-key", str, "(default: OPENAI_API_KEY)")
    add("--header", options.pair, "more headers for every request", default=[], **LIST)
    add("--insecure", SWITCH, "do not verify the server's certificate")
    add("--model", str, "a hub id or a folder (default: the server's first model)")
    add("--served-model-name", str, "its name in the API, if that differs", metavar="NAME")
    add("--tokenizer", str, "a hub id or a folder (default: the model's)", metavar="NAME")
    add("--skip-tokenizer-init", SWITCH, "load none, and estimate lengths")
    add("--trust-remote-code", SWITCH, argparse.SUPPRESS, default=None)
    add("--tokenizer-mode", str, argparse.SUPPRESS)
    seconds = options.Duration(0, options.MAX_FACTOR)
    add("--ready-check-timeout-sec", seconds, "how long to wait for it to start", default=0.0)

    workload_options.add_dataset_flags(options.section(parser, "data set"))

    add = options.section(parser, "load")
    workload_options.add_arrival_flags(add)
    add("--sweep-rates", options.positive_or_infinite, "several values of --request-rate", **LIST)
    options.add_repeats(add)
    add("--seed", options.whole(0, 2**63 - 1), "of prompts and arrivals", default=0)
    add("--num-warmups", options.count_or_zero, "not timed", default=0)
    patience = options.Duration(1 / options.MAX_FACTOR, options.MAX_FACTOR)
    add("--request-timeout", patience, "after which a request fails", default=DEFAULT_TIMEOUT)
    add("--profile", SWITCH, "have the server profile the run")

    add = options.section(parser, "requests")
    add("--stream", TOGGLE, "without it only e2el is measured", default=True)
    add("--ignore-eos", TOGGLE, "(default: on for random and traces)")
    for name in _SAMPLING_FIELDS:
        kind = options.whole(-1) if name in ("top_k", "logprobs") else Between(-1e6, 1e6)
        add(flag_of(name), kind, "(default: the server's)")
    add("--chat-template-kwargs", options.json_object)
    add("--extra-body", options.json_object, "more fields", default={})

    add = options.section(parser, "result")
    workload_options.add_goodput_flag(add)
    add("--metric-percentiles", _percents, "(default: 90,99)", default=[90.0, 99.0], metavar="P,P")
    which = f"which to print (default: {','.join(LATENCIES)})"
    add("--percentile-metrics", _latency_names, which, default=list(LATENCIES), metavar="NAMES")
    add("--disable-tqdm", SWITCH, "no progress bar")
    add("--plot", options.plot, "draw a sweep: PNG, SVG or PDF")
    add("--save-result", SWITCH, "write JSON; each flag below implies it")
    add("--save-detailed", SWITCH, "with every request's timings and text")
    add("--append-result", SWITCH, "add a line to the file")
    add("--result-dir", options.path, metavar="DIR")
    add("--result-filename", options.path)
    add("--label", str, "starts the file's name")
    add("--metadata", options.pair, "more keys for the result", default=[], **LIST)


def complete(args: argparse.Namespace) -> None:
    """Fills in the defaults that depend on other flags, and refuses flags that conflict."""
    if args.sweep_rates:
        options.refuse_unused(args, "request_rate", "with --sweep-rates")
        args.sweep_rates = sorted(set(args.sweep_rates))
    else:
        options.refuse_unused(args, "plot", "without --sweep-rates")
    workload_options.complete(args, args.sweep_rates or ())
    options.drop_unused(args, "trust_remote_code", "code in a checkpoint is never run")
    options.drop_unused(args, "tokenizer_mode", "tokenizers are read from tokenizer.json")
    if args.skip_tokenizer_init:
        options.refuse_unused(args, "tokenizer", "with --skip-tokenizer-init")
    if args.backend is None:
        chat = args.endpoint.endswith("chat/completions") if args.endpoint else None
        has_turns = args.dataset_name == "mt-bench"
        args.backend = "openai-chat" if chat or (chat is None and has_turns) else "openai"
    if args.backend != "openai-chat":
        options.refuse_unused(args, "chat_template_kwargs", "without --backend openai-chat")


def read_address(args: argparse.Namespace) -> Address:
    key = args.api_key or os.environ.get("OPENAI_API_KEY", "").strip()
    headers = (("Authorization", f"Bearer {key}"),) if key else ()
    access = {"verify": not args.insecure, "uds": args.uds, "headers": (*headers, *args.header)}
    if args.base_url:
        options.drop_unused(args, "host port", "--base-url names the server")
    url = args.base_url or url_of(args.host or "127.0.0.1", args.port or 8000)
    return Address.from_url(url, **access)


def read_route(args: argparse.Namespace) -> str | None:
    """`--endpoint` from the server's root, which is the base URL without any /v1."""
    route: str | None = args.endpoint
    follows_v1 = (args.base_url or "").rstrip("/").endswith("/v1")
    return f"/v1{route}" if route and follows_v1 and not route.startswith("/v1/") else route


def read_extra_body(args: argparse.Namespace) -> dict[str, Any]:
    """Only what was asked for: some servers refuse a field that they do not know."""
    names = (*_SAMPLING_FIELDS, "chat_template_kwargs")
    body = {name: getattr(args, name) for name in names if getattr(args, name) is not None}
    if "logprobs" in body and args.backend == "openai-chat":
        body |= {"logprobs": True, "top_logprobs": args.logprobs}
    if args.ignore_eos:
        body["ignore_eos"] = True
    if "stream" in args.extra_body:
        raise SettingsError('--extra-body cannot set "stream"; use --stream or --no-stream')
    return body | dict(args.extra_body)


def _percents(text: str) -> list[float]:
    return list(map(Between(0, 100), text.split(",")))


def _route(text: str) -> str:
    return "/" + text.lstrip("/")


def _latency_names(text: str) -> list[str]:
    names = [name.strip() for name in text.lower().split(",")]
    if not set(names) <= set(LATENCIES):
        raise options.refusal(f"some of {','.join(LATENCIES)}", text)
    return names
