"""`ebbtide top`: a live view of a server's memory, queues and throughput, from its /metrics."""

import argparse
import http.client
import re
import sys
import time
import urllib.request

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from ebbtide.bench.serve.scrape import Scrape
from ebbtide.io.logs import one_line
from ebbtide.types.errors import EbbtideError, SettingsError
from ebbtide.types.sizes import MIB, format_bytes

_MAX_METRICS_BYTES = 16 * MIB
_TIMEOUT_SECONDS = 5
_BAR_COLOURS = {
    "runtime": "white",
    "weights": "blue",
    "requests": "magenta",
    "live KV": "green",
    "cached KV": "cyan",
    "spare KV": "yellow",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="The server's host.")
    parser.add_argument("--port", type=int, default=8000, help="The server's port.")
    parser.add_argument("--base-url", help="The server's URL, in place of --host and --port.")
    parser.add_argument("--interval", type=float, default=1.0, help="Seconds between updates.")
    parser.add_argument(
        "--once", action="store_true", help="Print one view and exit, as when output is piped."
    )


def run(args: argparse.Namespace) -> int:
    if not 0.05 <= args.interval <= 3600:
        raise SettingsError(f"--interval is {args.interval}; it must be 0.05 to 3,600 seconds.")
    if not 0 < args.port < 65536:
        raise SettingsError(f"--port is {args.port}; it must be 1 to 65,535.")
    host = f"[{args.host}]" if ":" in args.host else args.host
    base_url = (args.base_url or f"http://{host}:{args.port}").rstrip("/").removesuffix("/v1")
    if "://" not in base_url:
        base_url = f"http://{base_url}"
    if not base_url.startswith(("http://", "https://")):
        raise SettingsError(f"--base-url is {base_url!r}; it must begin with http:// or https://.")
    if re.search("[@?#]", base_url):
        raise SettingsError("--base-url may hold no password and no query: /metrics needs no key.")
    before = fetch(base_url)
    if args.once or not sys.stdout.isatty():
        time.sleep(args.interval)
        Console(width=None if sys.stdout.isatty() else 120).print(render(before, fetch(base_url)))
        return 0
    with Live(render(before, before), screen=True, auto_refresh=False) as live:
        while True:
            time.sleep(args.interval)
            try:
                now = fetch(base_url)
            except EbbtideError as error:
                live.update(Text(one_line(str(error)), style="red"), refresh=True)
                continue
            live.update(render(before, now), refresh=True)
            before = now


def fetch(base_url: str) -> Scrape:
    url = f"{base_url}/metrics"
    try:
        with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as reply:
            scrape = Scrape(reply.read(_MAX_METRICS_BYTES).decode())
    except (OSError, ValueError, http.client.HTTPException) as error:
        cause = getattr(error, "reason", error)
        raise EbbtideError(
            f"cannot read {url}: {cause}. Start a server, or give its --port or --base-url."
        ) from None
    if not scrape.total("ebbtide:memory_limit_bytes"):
        raise EbbtideError(f"{url} has no ebbtide: metrics. Is that an Ebbtide server?")
    return scrape


def render(before: Scrape, now: Scrape) -> RenderableType:
    headline = (
        f"Memory: {format_bytes(now.total('ebbtide:memory_resident_bytes'))} resident, "
        f"{format_bytes(now.total('ebbtide:memory_charged_bytes'))} charged, "
        f"limit {format_bytes(now.total('ebbtide:memory_limit_bytes'))}"
    )
    return Group(
        Text(headline, style="bold"),
        *_memory_bar(now),
        _memory_table(now),
        _load_table(before, now),
    )


def _kv_bytes(now: Scrape, *states: str, **labels: str) -> float:
    return sum(now.total("ebbtide:kv_memory_bytes", state=state, **labels) for state in states)


def _memory_bar(now: Scrape, width: int = 78) -> tuple[Text, Text]:
    requests = now.total("ebbtide:memory_shared_bytes", use="requests")
    weights = now.total("ebbtide:model_memory_bytes", use="weights")
    others = now.total("ebbtide:memory_shared_bytes") + now.total("ebbtide:model_memory_bytes")
    parts = {
        "runtime": others - requests - weights,
        "weights": weights,
        "requests": requests,
        "live KV": _kv_bytes(now, "live"),
        "cached KV": _kv_bytes(now, "cached"),
        "spare KV": _kv_bytes(now, "spare", "releasing"),
    }
    scale = width / max(now.total("ebbtide:memory_limit_bytes"), sum(parts.values()), 1)
    bar, legend, filled = Text(), Text(), 0.0
    for name, size in parts.items():
        filled += size
        bar.append("█" * (round(filled * scale) - len(bar)), style=_BAR_COLOURS[name])
        legend.append("■ ", style=_BAR_COLOURS[name]).append(f"{name}  ")
    return bar.append("·" * (width - len(bar)), style="dim"), legend


def _table(*headings: str) -> Table:
    table = Table(box=None, pad_edge=False, title=" ")
    table.add_column("model", overflow="fold")
    for heading in headings:
        table.add_column(heading, justify="right")
    return table


def _label(model: str) -> Text:
    """A name from the server is shown as text: no markup, and no control of the terminal."""
    return Text("".join(character if character.isprintable() else "?" for character in model))


def _memory_table(now: Scrape) -> Table:
    table = _table("weights", "live KV", "cached KV", "spare KV", "loads")
    for model in now.models:
        weights = now.total("ebbtide:model_memory_bytes", model_name=model, use="weights")
        loaded = now.total("ebbtide:model_loaded", model_name=model)
        table.add_row(
            _label(model),
            format_bytes(weights) if loaded else "unloaded",
            format_bytes(_kv_bytes(now, "live", model_name=model)),
            format_bytes(_kv_bytes(now, "cached", model_name=model)),
            format_bytes(_kv_bytes(now, "spare", "releasing", model_name=model)),
            f"{now.total('ebbtide:model_loads_total', model_name=model):,.0f}",
        )
    return table


def _load_table(before: Scrape, now: Scrape) -> Table:
    def rate(name: str, model: str) -> str:
        gained = now.total(name, model_name=model) - before.total(name, model_name=model)
        return f"{max(gained, 0) / (now.time - before.time):,.1f}" if now is not before else "-"

    table = _table("running", "waiting", "prompt/s", "output/s", "hits", "preempted")
    for model in now.models:
        queries = now.total("vllm:prefix_cache_queries_total", model_name=model)
        hits = now.total("vllm:prefix_cache_hits_total", model_name=model)
        table.add_row(
            _label(model),
            f"{now.total('vllm:num_requests_running', model_name=model):,.0f}",
            f"{now.total('vllm:num_requests_waiting', model_name=model):,.0f}",
            rate("vllm:prompt_tokens_total", model),
            rate("vllm:generation_tokens_total", model),
            f"{hits / queries:.0%}" if queries else "-",
            f"{now.total('vllm:num_preemptions_total', model_name=model):,.0f}",
        )
    return table
