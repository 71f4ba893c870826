"""The flags of `ebbtide bench serve`, and the checks between them."""

import argparse
import os
from typing import Any

from ebbtide.bench import options
from ebbtide.bench.serve import workload_options
from ebbtide.bench.serve.http_client import Address
from ebbtide.bench.serve.load import DEFAULT_TIMEOUT
from ebbtide.bench.serve.summary import LATENCIES
from ebbtide.types.errors import SettingsError

_SAMPLING_FIELDS = {
    "temperature": float,
    "top_p": float,
    "top_k": int,
    "min_p": float,
    "frequency_penalty": float,
    "presence_penalty": float,
    "repetition_penalty": float,
    "logprobs": int,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _add_server_flags(parser.add_argument_group("server").add_argument)
    workload_options.add_dataset_flags(parser.add_argument_group("data set").add_argument)
    _add_load_flags(parser.add_argument_group("load").add_argument)
    _add_request_flags(parser.add_argument_group("requests").add_argument)
    _add_result_flags(parser.add_argument_group("result").add_argument)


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
    shared = {"verify": not args.insecure, "uds": args.uds, "headers": (*headers, *args.header)}
    if args.base_url:
        options.drop_unused(args, "host port", "--base-url names the server")
        return Address.from_url(args.base_url, **shared)
    host = (args.host or "127.0.0.1").strip("[]")
    if "/" in host or host.count(":") == 1:
        raise SettingsError("--host takes a name alone; give the rest to --base-url instead")
    bracketed = f"[{host}]" if ":" in host else host
    return Address.from_url(f"http://{bracketed}:{args.port or 8000}", **shared)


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


def _add_server_flags(add: Any) -> None:
    add("--base-url", metavar="URL", help="the server, with or without /v1")
    add("--host", help="in place of --base-url (default: 127.0.0.1)")
    add("--port", type=options.whole(1, 65535), help="(default: 8000)")
    add("--uds", metavar="PATH", help="connect to a Unix socket")
    add(
        "--backend",
        choices=("vllm", "openai", "openai-chat"),
        help="completions, or with openai-chat, chat (default: chat for mt-bench only)",
    )
    add("--endpoint", type=_route, metavar="PATH", help="in place of the backend's standard route")
    add("--api-key", help="(default: OPENAI_API_KEY)")
    add("--header", **_pairs(), help="more headers for every request")
    add("--insecure", action="store_true", help="do not verify the server's certificate")
    add("--model", help="a hub id or a folder (default: the server's first model)")
    add("--served-model-name", metavar="NAME", help="its name in the API, if that differs")
    add("--tokenizer", metavar="NAME", help="a hub id or a folder (default: the model's)")
    add("--skip-tokenizer-init", action="store_true", help="load none, and estimate lengths")
    add("--trust-remote-code", action="store_true", default=None, help=argparse.SUPPRESS)
    add("--tokenizer-mode", help=argparse.SUPPRESS)
    add(
        "--ready-check-timeout-sec",
        type=options.number(0, options.MAX_FACTOR),
        default=0.0,
        metavar="SECONDS",
        help="how long to wait for the server to start (default: 0)",
    )


def _add_load_flags(add: Any) -> None:
    workload_options.add_arrival_flags(add)
    add(
        "--sweep-rates",
        type=options.positive_or_infinite,
        nargs="+",
        action="extend",
        metavar="X",
        help="run at each of these rates, in place of --request-rate",
    )
    options.add_repeats(add)
    add("--seed", type=options.whole(0, 2**63 - 1), default=0, help="of prompts and arrivals")
    add("--num-warmups", type=options.count_or_zero, default=0, metavar="N", help="not timed")
    add(
        "--request-timeout",
        type=options.positive,
        default=DEFAULT_TIMEOUT,
        metavar="SECONDS",
        help=f"a slower request fails (default: {DEFAULT_TIMEOUT:g})",
    )
    add("--profile", action="store_true", help="have the server profile the run")


def _add_request_flags(add: Any) -> None:
    switch = argparse.BooleanOptionalAction
    add("--stream", action=switch, default=True, help="without it only e2el is measured")
    add("--ignore-eos", action=switch, help="(default: on for random and traces)")
    for name, kind in _SAMPLING_FIELDS.items():
        parse = options.whole(-1) if kind is int else options.number(-1e6, 1e6)
        add(f"--{name.replace('_', '-')}", type=parse, metavar="X", help="(default: the server's)")
    add("--chat-template-kwargs", type=options.json_object, metavar="JSON")
    add("--extra-body", type=options.json_object, default={}, metavar="JSON", help="more fields")


def _add_result_flags(add: Any) -> None:
    workload_options.add_goodput_flag(add)
    add(
        "--metric-percentiles",
        type=lambda text: [options.number(0, 100)(part) for part in text.split(",")],
        default=[90.0, 99.0],
        metavar="P,P",
        help="(default: 90,99)",
    )
    add(
        "--percentile-metrics",
        type=_latency_names,
        default=list(LATENCIES),
        metavar="NAMES",
        help=f"which to print (default: {','.join(LATENCIES)})",
    )
    add("--disable-tqdm", action="store_true", help="no progress bar")
    add("--plot", type=options.path, metavar="FILE", help="draw a sweep: PNG, SVG or PDF")
    add("--save-result", action="store_true", help="write JSON; each flag below implies it")
    add("--save-detailed", action="store_true", help="with every request's timings and text")
    add("--append-result", action="store_true", help="add a line to the file")
    add("--result-dir", type=options.path, metavar="DIR")
    add("--result-filename", type=options.path, metavar="FILE")
    add("--label", help="starts the file's name")
    add("--metadata", **_pairs(), help="more keys for the result")


def _pairs() -> dict[str, Any]:
    form = {"nargs": "+", "action": "extend", "metavar": "KEY=VALUE"}
    return {"type": options.pair, "default": [], **form}


def _route(text: str) -> str:
    return "/" + text.lstrip("/")


def _latency_names(text: str) -> list[str]:
    names = [name.strip() for name in text.lower().split(",")]
    if not set(names) <= set(LATENCIES):
        raise argparse.ArgumentTypeError(f"must be some of {','.join(LATENCIES)}, not {text!r}")
    return names
