"""Fuzzes each parser with atheris, guided by coverage. The exit status is 1 if any crashed.

A crash is an exception other than Ebbtide's own errors, a status of 500, an input that takes over
30 s, or 1.5 GB of resident memory.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from fuzz.target import TARGETS, open_target

ROOT = Path(__file__).resolve().parent.parent
# Writing each input to a disk would take longer than parsing it.
_IN_MEMORY = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    parser.add_argument("targets", nargs="*", help=f"by default all: {', '.join(TARGETS)}")
    parser.add_argument("--seconds", type=int, default=600, help="for each target (default: 600)")
    parser.add_argument(
        "--results",
        type=Path,
        default=ROOT / "build" / "fuzz",
        help="for each target's log and crashes, and its corpus, from which a later run goes on",
    )
    parser.add_argument("--replay", type=Path, help="give this one input to the one target")
    args = parser.parse_args()
    if unknown := set(args.targets) - set(TARGETS):
        parser.error(f"there is no target {min(unknown)}; there are {', '.join(TARGETS)}")
    if args.seconds < 1:
        parser.error("--seconds must be at least 1")
    os.environ["HF_HUB_OFFLINE"] = "1"  # a mutation may spell a model's name
    if args.replay:
        if len(args.targets) != 1:
            parser.error("--replay needs one target")
        _replay(args.targets[0], args.replay.read_bytes())
        return 0
    results = args.results.resolve()
    passed = [_fuzz(name, args.seconds, results / name) for name in args.targets or TARGETS]
    return 0 if all(passed) else 1


def _replay(name: str, data: bytes) -> None:
    with tempfile.TemporaryDirectory() as scratch, open_target(name, Path(scratch)) as target:
        print("accepted" if target.accepts(data) else "refused")


def _fuzz(name: str, seconds: int, results: Path) -> bool:
    """The inputs that crashed last time are tried first."""
    corpus, crashes, log = results / "corpus", results / "crashes", results / "log"
    for folder in (corpus, crashes):
        folder.mkdir(parents=True, exist_ok=True)
    for path in list(crashes.iterdir()):
        shutil.move(path, corpus / path.name)
    with tempfile.TemporaryDirectory(dir=_IN_MEMORY) as scratch, log.open("wb") as output:
        command = [sys.executable, "-m", "fuzz.worker", name, str(seconds), results, scratch]
        status = subprocess.call(
            command, cwd=ROOT, stdin=subprocess.DEVNULL, stdout=output, stderr=output
        )
    text = log.read_text(errors="replace")
    inputs = re.findall(r"number_of_executed_units: (\d+)", text) or ["0"]
    edges = re.findall(r" cov: (\d+)", text) or ["0"]
    found = sorted(crashes.iterdir())
    print(
        f"{name:16}{int(inputs[-1]):>12,} inputs{int(edges[-1]):>8,} edges{len(found):>4} crashes"
    )
    for path in found:
        print(f"    python -m fuzz {name} --replay {path}")
    if status:
        print(f"    it ended with status {status}; see {log}")
    is_blind = not status and int(edges[-1]) == 0
    if is_blind:
        print(f"    no coverage guided it; see {log}")
    sys.stdout.flush()
    return not (found or status or is_blind)


if __name__ == "__main__":
    sys.exit(main())
