"""Measures launch to first token, and memory while loading, for `LLM` and for `ebbtide serve`.

A first launch of each is not counted: it fills the file cache and compiles Python's bytecode.
"""

import argparse
import contextlib
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from ebbtide.bench import options
from ebbtide.bench.data.datasets import SampleRequest
from ebbtide.bench.offline.workloads import STANDARD_MODEL
from ebbtide.bench.report.results import cpu_name
from ebbtide.bench.serve.http_client import Address
from ebbtide.bench.serve.load import Target, run_load
from ebbtide.config.model import ModelSettings
from ebbtide.platform.system import proportional_bytes
from ebbtide.weights.files import locate_model

PROMPT = "The capital of France is"
PROGRAM = f"""
import sys
from ebbtide import LLM, SamplingParams
llm = LLM(sys.argv[1])
llm.generate({PROMPT!r}, SamplingParams(max_tokens=1), use_tqdm=False)
print("first token", flush=True)
sys.stdin.read()
"""
MIB = 2**20


def launch_llm(model: str) -> dict[str, float]:
    start = time.perf_counter()
    with running([sys.executable, "-c", PROGRAM, model]) as process:
        if not process.stdout.readline():
            raise ChildProcessError("it gave no token")
        return {"seconds": time.perf_counter() - start, **memory(process.pid)}


def launch_server(model: str) -> dict[str, float]:
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        address = Address(*placeholder.getsockname())
    command = [sys.executable, "-m", "ebbtide", "serve", model, "--port", str(address.port)]
    start = time.perf_counter()
    with running(command) as process:
        while not is_listening(address):
            if process.poll() is not None:
                raise ChildProcessError("the server ended")
            time.sleep(0.005)
        (outcome,) = run_load(Target(address, model), [SampleRequest(PROMPT, 0, 1)]).outcomes
        if outcome.error:
            raise ChildProcessError(outcome.error)
        return {"seconds": time.perf_counter() - start, **memory(process.pid)}


@contextlib.contextmanager
def running(command: list[str]) -> Iterator[subprocess.Popen]:
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, env=environment, stderr=log, **pipes) as process,
    ):
        try:
            yield process
        except ChildProcessError as error:
            log.seek(0)
            sys.exit(f"{log.read()}The launch failed: {error}")
        finally:
            process.terminate()


def is_listening(address: Address) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((address.host, address.port)) == 0


def memory(pid: int) -> dict[str, float]:
    """Bytes over a process and its children. Only `proportional` counts shared pages once."""
    totals = {"resident": 0, "peak": 0, "proportional": proportional_bytes(pid)}
    for process in [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]:
        lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
        kibibytes = {line.split()[0]: line.split()[1] for line in lines if line.endswith("kB")}
        totals["resident"] += int(kibibytes["VmRSS:"]) * 1024
        totals["peak"] += int(kibibytes["VmHWM:"]) * 1024
    return totals


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=STANDARD_MODEL)
    parser.add_argument("--repeats", type=options.count, default=5)
    args = parser.parse_args()

    files = locate_model(ModelSettings(model=args.model), with_weights=True)
    weights = sum(path.stat().st_size for path in files.weight_files)
    print(f"{args.model} on {cpu_name()}; its weight files hold {weights / MIB:.0f} MiB")
    for name, launch in (("LLM", launch_llm), ("ebbtide serve", launch_server)):
        runs = [launch(args.model) for _ in range(args.repeats + 1)][1:]
        seconds = [run["seconds"] for run in runs]
        sizes = ", ".join(
            f"{kind} {(max(run[kind] for run in runs) - weights) / MIB:+.0f}"
            for kind in ("resident", "peak", "proportional")
        )
        print(
            f"{name}: first token after {statistics.median(seconds):.2f} s "
            f"({min(seconds):.2f} to {max(seconds):.2f}); MiB over the weights then: {sizes}"
        )


if __name__ == "__main__":
    main()
