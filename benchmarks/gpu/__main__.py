"""Checks and measures the CUDA backend on a GPU: the second half of `make test-gpu`.

python -m benchmarks.gpu --output gpu.json

Each stage has a process of its own, and one that fails or runs out of time keeps what it measured.
The exit status is 1 if a stage or a check fails.
"""

import argparse
import json
import multiprocessing
import sys
import time
from dataclasses import asdict, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmarks.gpu.models import TINY, Sizes
from benchmarks.gpu.stages import STAGES, failures, targets
from ebbtide.bench.report.results import check_outputs
from ebbtide.io.output_files import writing
from ebbtide.io.redaction import redacted_data
from ebbtide.types.errors import EbbtideError

FORMAT_VERSION = 2
_STOP_SECONDS = 5


def run_stage(name: str, sizes: Sizes, device: str, results: Connection) -> None:
    for phase, figures in STAGES[name](sizes, device):
        results.send((phase, figures))


def in_own_process(name: str, sizes: Sizes, device: str, deadline: float) -> dict[str, Any]:
    phases: dict[str, Any] = {}
    if time.monotonic() > deadline:
        return {"error": "no time was left for it"}
    # This process never touches the GPU, so a fork is safe, and need import nothing again.
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=run_stage, args=(name, sizes, device, sender))
    process.start()
    sender.close()
    try:
        while receiver.poll(max(deadline - time.monotonic(), 0)):
            phase, figures = receiver.recv()
            phases[phase] = figures
            show(name, phase, figures)
        phases["error"] = "it ran out of time"
    except EOFError:
        process.join(_STOP_SECONDS)
        if process.exitcode:
            phases["error"] = f"it ended with status {process.exitcode}"
    finally:
        process.terminate()  # it then stops its server
        process.join(_STOP_SECONDS)
        process.kill()
    return phases


def show(stage: str, phase: str, figures: dict[str, Any]) -> None:
    print(f"{stage}, {phase}:")
    for name, value in figures.items():
        if isinstance(value, dict) and "share_of_roofline" in value:
            time_taken = f"{value['microseconds']:,.0f} us"
            print(f"  {name:28}{time_taken:>12}  {value['share_of_roofline']:4.0%} of the roofline")
        elif value and name != "checks":
            print(f"  {name:28}", f"{value:,.2f}" if isinstance(value, float) else value)
    sys.stdout.flush()


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.gpu", description=__doc__.splitlines()[0]
    )
    parser.add_argument("--output", type=Path, default=Path("gpu.json"))
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=list(STAGES))
    parser.add_argument("--requests", type=int, help=f"for Llama (default: {Sizes.requests:,})")
    parser.add_argument("--most-seconds", type=float, default=420, help="for all the stages")
    parser.add_argument("--tiny", action="store_true", help="sizes that only try this code")
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> int:
    args = parse_arguments(argv)
    check_outputs([args.output])
    deadline = time.monotonic() + args.most_seconds
    sizes = TINY if args.tiny else Sizes()
    sizes = replace(sizes, requests=args.requests or sizes.requests)
    stages: dict[str, dict[str, Any]] = {}
    for name in args.stages:
        stages[name] = in_own_process(name, sizes, args.device, deadline)
        verdict = {"targets": targets(stages), "failures": failures(stages)}
        results = {"version": FORMAT_VERSION, "sizes": asdict(sizes), **verdict, "stages": stages}
        with writing(args.output, sources=()) as file:
            file.write(json.dumps(redacted_data(results), indent=2).encode())
    print(json.dumps(verdict, indent=2), f"Wrote {args.output}", sep="\n")
    return 1 if verdict["failures"] else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except EbbtideError as error:
        sys.exit(f"error: {error}")
