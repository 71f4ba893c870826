"""Checks `ebbtide run-batch` at full size on a tiny random model, here or on a Ray of two nodes.

python -m benchmarks.batch_job resume [--ray] [--lines 2000]
python -m benchmarks.batch_job memory [--ray] [--lines 10000 100000]

`resume` kills a job three times, and compares its output with an unbroken one's. `memory` gives the
peak resident memory for each size of input. It needs the `test` extra.
"""

import argparse
import contextlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from tests.batch import jobs
from tests.checkpoints import write_checkpoint
from tests.cluster.sandbox import Sandbox

MIB = 2**20
KILLS = 3
PATIENCE = 1800


class Bench:
    def __init__(self, folder: Path, cluster: Sandbox | None) -> None:
        self.folder = folder
        self.cluster = cluster
        self._model = write_checkpoint(folder / "model")

    def start(self, source: Path, output: Path, *flags, on_ray: bool = True) -> subprocess.Popen:
        command = jobs.command(self._model, source, output, *flags)
        if self.cluster is None or not on_ray:
            return subprocess.Popen(command, start_new_session=True)
        ray_flags = ("--ray-address", self.cluster.address, "-dp", 2)
        return self.cluster.popen(*command, *ray_flags, start_new_session=True)


def check_resume(bench: Bench, count: int) -> bool:
    lines = jobs.mixed_lines(count)
    clean = jobs.write_batch(bench.folder / "clean.jsonl", lines)
    windows = jobs.write_batch(bench.folder / "windows.jsonl", lines, b"\xef\xbb\xbf", b"\r\n\r\n")
    unbroken, resumed = bench.folder / "unbroken.jsonl", bench.folder / "resumed.jsonl"
    bench.start(clean, unbroken, on_ray=False).wait()
    left = [0]
    for _ in range(KILLS):
        job = bench.start(windows, resumed, "--max-inflight", 32)
        left.append(jobs.kill_at(job, resumed, left[-1] + len(lines) // 10, PATIENCE))
    bench.start(windows, resumed).wait()
    is_same = resumed.read_bytes() == unbroken.read_bytes()
    print(
        f"{len(lines):,} lines with a byte-order mark, CRLF and blank lines, killed at {left[1:]}"
    )
    print(f"The same bytes as an unbroken local job on a clean file: {is_same}")
    return is_same and left[-1] < len(lines) == jobs.count_lines(resumed)


def measure_memory(bench: Bench, count: int) -> bool:
    source, output = bench.folder / f"{count}.jsonl", bench.folder / f"{count}.out.jsonl"
    with source.open("wb") as file:
        for number in range(count):
            request = jobs.completion(f"request-{number}", prompt="the red cat", max_tokens=1)
            request["body"]["user"] = "x" * 500  # a line of a real size, at no cost to the model
            file.write(jobs.encoded(request) + b"\n")
    start = time.monotonic()
    job = bench.start(source, output)
    own = engines = 0
    while job.poll() is None:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(job.pid)
            own = max(own, process.memory_info().rss)
            engines = max(engines, sum(each.memory_info().rss for each in _others(bench, process)))
        time.sleep(0.5)
    others = "its engine" if bench.cluster is None else "Ray's workers and their engines"
    seconds = time.monotonic() - start
    print(f"{count:,} lines ({source.stat().st_size / MIB:.0f} MiB) in {seconds:.0f} s")
    print(f"Peak resident: the job {own / MIB:.1f} MiB, {others} {engines / MIB:.1f} MiB")
    return job.returncode == 0 and jobs.count_lines(output) == count


def _others(bench: Bench, job: psutil.Process) -> list[psutil.Process]:
    if bench.cluster is None:
        return job.children(recursive=True)
    processes = bench.cluster.keeper.children(recursive=True)
    workers = [each for each in processes if each.name().startswith(("ray::MapWork", "ray::Feed"))]
    return workers + [engine for worker in workers for engine in worker.children()]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=("resume", "memory"))
    parser.add_argument("--ray", action="store_true")
    parser.add_argument("--lines", type=int, nargs="+")
    args = parser.parse_args()
    check = check_resume if args.check == "resume" else measure_memory
    sizes = [2000] if args.check == "resume" else [10_000, 100_000]
    with Sandbox.start(nodes=2) if args.ray else contextlib.nullcontext() as cluster:
        for count in args.lines or sizes:
            with tempfile.TemporaryDirectory() as folder:
                if not check(Bench(Path(folder), cluster), count):
                    return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
