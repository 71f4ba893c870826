"""`ebbtide top`: a live view of a server's memory, queues and throughput, from its /metrics."""

import argparse
import contextlib
import http.client
import os
import select
import sys
import termios
import time
import tty
import urllib.request
from collections.abc import Iterator
from functools import partial

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from ebbtide.bench import options
from ebbtide.bench.serve.http_client import Address, url_of
from ebbtide.bench.serve.scrape import Scrape
from ebbtide.io.logs import one_line
from ebbtide.types.errors import EbbtideError
from ebbtide.types.sizes import MIB, format_bytes

_MAX_METRICS_BYTES = 16 * MIB
_TIMEOUT_SECONDS = 5
_KEYS = Text("\nq quits", style="dim")
_BAR_COLOURS = {
    "runtime": "white",
    "weights": "blue",
    "requests": "magenta",
    "live KV": "green",
    "cached KV": "cyan",
    "spare KV": "yellow",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = options.section(parser)
    add("--host", str, "the server's host", default="127.0.0.1")
    add("--port", options.whole(1, 65535), "the server's port", default=8000)
    add("--base-url --url", str, "the server's URL, in place of --host and --port", metavar="URL")
    add("--interval", options.Duration(0.05, 3600), "time between updates", default=1.0)
    add("--once", options.SWITCH, "print one view and exit, as when output is piped")


def run(args: argparse.Namespace) -> int:
    base_url = str(Address.from_url(args.base_url or url_of(args.host, args.port)))
    before = fetch(base_url)
    if args.once or not sys.stdout.isatty():
        time.sleep(args.interval)
        Console(width=None if sys.stdout.isatty() else 120).print(render(before, fetch(base_url)))
        return 0
    first = Group(render(before, before), _KEYS)
    with _unbuffered_keys(), Live(first, screen=True, auto_refresh=False) as live:
        while not _is_quit_within(args.interval):
            try:
                now = fetch(base_url)
            except EbbtideError as error:
                live.update(Text(one_line(str(error)), style="red"), refresh=True)
                continue
            live.update(Group(render(before, now), _KEYS), refresh=True)
            before = now
    return 0


def _keyboards() -> list[int]:
    """Standard input, if it is a terminal."""
    return [0] if os.isatty(0) else []


@contextlib.contextmanager
def _unbuffered_keys() -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for keyboard in _keyboards():
            undo.callback(termios.tcsetattr, keyboard, termios.TCSANOW, termios.tcgetattr(keyboard))
            tty.setcbreak(keyboard)
        yield


def _is_quit_within(seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:
        for keyboard in select.select(_keyboards(), [], [], left)[0]:
            if not (keys := os.read(keyboard, 64)) or b"q" in keys.lower():
                return True
    return False


def fetch(base_url: str) -> Scrape:
    url = f"{base_url}/metrics"
    try:
        with urllib.request.urlopen(f"{url}?quiet", timeout=_TIMEOUT_SECONDS) as reply:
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
    # Each replica lists the models.
    models = dict.fromkeys(labels["model_name"] for labels in now.labels("ebbtide:model_loaded"))
    return Group(
        Text(_headline(now), style="bold"),
        *_memory_bar(now),
        _table({model: _memory_cells(now, model) for model in models}),
        _table({model: _load_cells(before, now, model) for model in models}),
    )


def _headline(now: Scrape) -> str:
    resident, charged, limit = (
        format_bytes(now.total(f"ebbtide:memory_{name}_bytes"))
        for name in ("resident", "charged", "limit")
    )
    if now.total("ebbtide:device_info", device="cuda"):
        return f"GPU memory: {charged} charged, limit {limit}. Host memory: {resident} resident"
    return f"Memory: {resident} resident, {charged} charged, limit {limit}"


def _kv_bytes(now: Scrape, **labels: str) -> dict[str, float]:
    total = partial(now.total, "ebbtide:kv_memory_bytes", **labels)
    spare = total(state="spare") + total(state="releasing")
    return {"live KV": total(state="live"), "cached KV": total(state="cached"), "spare KV": spare}


def _memory_bar(now: Scrape, width: int = 78) -> tuple[Text, Text]:
    requests = now.total("ebbtide:memory_shared_bytes", use="requests")
    weights = now.total("ebbtide:model_memory_bytes", use="weights")
    others = now.total("ebbtide:memory_shared_bytes") + now.total("ebbtide:model_memory_bytes")
    parts = {"runtime": others - requests - weights, "weights": weights, "requests": requests}
    parts |= _kv_bytes(now)
    scale = width / max(now.total("ebbtide:memory_limit_bytes"), sum(parts.values()), 1)
    bar, legend, filled = Text(), Text(), 0.0
    for name, size in parts.items():
        filled += size
        bar.append("█" * (round(filled * scale) - len(bar)), style=_BAR_COLOURS[name])
        legend.append("■ ", style=_BAR_COLOURS[name]).append(f"{name}  ")
    return bar.append("·" * (width - len(bar)), style="dim"), legend


def _table(cells_by_model: dict[str, dict[str, str]]) -> Table:
    table = Table(box=None, pad_edge=False, title=" ")
    table.add_column("model", overflow="fold")
    for heading in next(iter(cells_by_model.values()), {}):
        table.add_column(heading, justify="right")
    for model, cells in cells_by_model.items():
        table.add_row(Text(one_line(model)), *cells.values())  # a name from the server is no markup
    return table


def _memory_cells(now: Scrape, model: str) -> dict[str, str]:
    total = partial(now.total, model_name=model)
    weights = format_bytes(total("ebbtide:model_memory_bytes", use="weights"))
    absent = "loading" if total("ebbtide:model_loading") else "unloaded"
    return {
        "weights": weights if total("ebbtide:model_loaded") else absent,
        **{name: format_bytes(size) for name, size in _kv_bytes(now, model_name=model).items()},
        "on disk": format_bytes(total("ebbtide:disk_cache_bytes")),
        "loads": f"{total('ebbtide:model_loads_total'):,.0f}",
    }


def _load_cells(before: Scrape, now: Scrape, model: str) -> dict[str, str]:
    total = partial(now.total, model_name=model)

    def rate(name: str) -> str:
        gained = total(name) - before.total(name, model_name=model)
        return f"{max(gained, 0) / (now.time - before.time):,.1f}" if now is not before else "-"

    def share_of_queries(hits: float) -> str:
        queries = total("vllm:prefix_cache_queries_total")
        return f"{hits / queries:.0%}" if queries else "-"

    prefill = total("ebbtide:prefill_tokens")
    computed = total("ebbtide:prefill_tokens", state="computed")
    return {
        "running": f"{total('vllm:num_requests_running'):,.0f}",
        "waiting": f"{total('vllm:num_requests_waiting'):,.0f}",
        "prompt/s": rate("vllm:prompt_tokens_total"),
        "output/s": rate("vllm:generation_tokens_total"),
        "hits": share_of_queries(total("vllm:prefix_cache_hits_total")),
        "from disk": share_of_queries(total("ebbtide:prefix_cache_hits_total", tier="disk")),
        "preempted": f"{total('vllm:num_preemptions_total'):,.0f}",
        "prefill": f"{computed:,.0f}/{prefill:,.0f}" if prefill else "-",
    }
