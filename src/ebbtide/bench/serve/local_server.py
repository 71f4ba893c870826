"""Runs `ebbtide serve` on loopback for a benchmark, and samples its memory from outside."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ebbtide.bench.serve.http_client import Address, Response, ask
from ebbtide.bench.serve.scrape import Scrape
from ebbtide.config.parsing.values import parse_bytes
from ebbtide.platform.system import proportional_bytes
from ebbtide.types.errors import EbbtideError

SAMPLE_SECONDS = 0.05
OWN_SETTINGS = {"port": 0, "disable_uvicorn_access_log": True}
_STOP_SECONDS = 0.5
_REQUEST_TIMEOUT_SECONDS = 600.0


@dataclass(frozen=True)
class LocalServer:
    address: Address
    pid: int
    log: Path

    def request(self, method: str, route: str, body: object = None) -> Response:
        return ask(self.address, method, route, _REQUEST_TIMEOUT_SECONDS, body)

    def metrics(self) -> Scrape:
        return Scrape(self.request("GET", "/metrics").body.decode())

    def resident_bytes(self) -> int:
        """The proportional set size of all its processes."""
        return proportional_bytes(self.pid)

    def backed_kv_bytes(self) -> int:
        metrics = self.metrics()
        unbacked = metrics.total("ebbtide:kv_memory_bytes", state="unbacked")
        return int(metrics.total("ebbtide:kv_memory_bytes") - unbacked)

    def planned_non_kv_bytes(self) -> int:
        """What the plan in its log sets aside for everything but the KV cache."""
        total = re.search(r"Total without the KV cache +([\d,.]+) (\w+)", self.log.read_text())
        if total is None:
            raise EbbtideError("the server did not log its memory plan.")
        return parse_bytes(total[1].replace(",", "") + total[2])


@contextlib.contextmanager
def local_server(models: Sequence[Mapping[str, Any]], **settings: Any) -> Iterator[LocalServer]:
    """`models` are entries of a config file's list, and `settings` are its top level."""
    config = {**settings, "models": models, **OWN_SETTINGS}
    environment = {key: value for key, value in os.environ.items() if not key.endswith("_API_KEY")}
    environment["EBBTIDE_LOG_LEVEL"] = "info"  # its address is read from its log
    with _unwinding_on_sigterm(), tempfile.TemporaryDirectory(prefix="ebbtide-bench-") as folder:
        config_path, log = Path(folder, "serve.yaml"), Path(folder, "serve.log")
        config_path.touch(0o600)  # it may hold a hub token
        log.touch(0o600)
        config_path.write_text(json.dumps(config, ensure_ascii=False), encoding="utf-8")
        command = [sys.executable, "-m", "ebbtide", "serve", "--config", str(config_path)]
        with log.open("wb") as file:
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, env=environment
            )
        try:
            yield LocalServer(_wait_for_address(process, log), process.pid, log)
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_SECONDS)
            process.kill()  # its engine follows it
            process.wait()


@contextlib.contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """By default it would end this process at once, and leave the server running."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _wait_for_address(process: subprocess.Popen[bytes], log: Path) -> Address:
    while True:
        has_ended = process.poll() is not None
        text = log.read_text(errors="replace")
        if found := re.search(r"Serving .* at (http://127\.0\.0\.1:\d+)\D", text):
            return Address.from_url(found[1])
        if has_ended:
            last_line = text.strip().rpartition("\n")[2]
            raise EbbtideError(f"the server did not start: {last_line or 'it said nothing'}")
        time.sleep(SAMPLE_SECONDS)


@contextlib.contextmanager
def sampled(read: Callable[[], int]) -> Iterator[list[tuple[float, int]]]:
    """Yields a list that fills with (seconds since entering, what `read` returned)."""
    start, stop = time.perf_counter(), threading.Event()
    samples = [(0.0, read())]

    def sample() -> None:
        while not stop.wait(SAMPLE_SECONDS - (time.perf_counter() - start) % SAMPLE_SECONDS):
            samples.append((time.perf_counter() - start, read()))

    sampler = threading.Thread(target=sample, daemon=True)
    sampler.start()
    try:
        yield samples
    finally:
        stop.set()
        sampler.join()
    samples.append((time.perf_counter() - start, read()))
