"""Speed on GGUF files: against the roofline, and against llama.cpp and ik_llama.cpp on each file.

    python benchmarks/family_speed.py --configs DIR --llama-cpp DIR --peer-python FILE \\
        --ik-llama-cpp DIR [--long-prefix]
    python benchmarks/family_speed.py model-Q4_K_M.gguf --profile

With no file it runs the `real` workloads, whose files real_widths.py first writes to --cache-dir.

The cells are a prompt of 1,500 tokens in one step, that request decoding, and 16 short requests
decoding. The roofline leaves out the rows that no logit and no cache needs. Each round times
each file in every engine. Noise only ever slows a run down, so each figure is the best of the
rounds. The machine's limits are measured before each file, and the best of all those count.

For a hybrid it also gives the recurrent layers' share of the time, and what logging three drafts
and applying them in the next step add to that step. Both are shares of the time without the output
head, so that they hold for a model with all its layers.

The exit status is 1 if a figure misses its target: 80% of the roofline; 1.5 times the better peer,
unless that would pass 90% of the roofline; 15% for a prompt's recurrence; and 5% for the drafts.
"""

import argparse
import functools
import subprocess
import sys
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

from peers.gguf_timers import IK_PROGRAMS, PeerError, time_ik_llama_cpp, time_llama_cpp
from real_cells import FILE_TYPES, MANY, MODELS, ONE, PROMPT, TURN, TURN_INPUT, Setup
from step_timer import time_cells

from ebbtide.bench import options
from ebbtide.bench.offline.kernels import step_roofline
from ebbtide.bench.offline.limits import Limits, describe, measure_limits
from ebbtide.bench.offline.roofline import model_cost
from ebbtide.bench.report.results import cpu_name
from ebbtide.config.model import ModelSettings
from ebbtide.models.build import build_model, fetch_model
from ebbtide.platform.system import default_num_threads

LONG_PREFIX = 16_000
LEAST_SHARE, LEAST_LEAD, ENOUGH_SHARE = 0.8, 1.5, 0.9
MOST_RECURRENCE, MOST_ROLLBACK = 0.15, 0.05


@dataclass
class Rounds:
    """What has been measured on one file."""

    runs: dict = field(default_factory=lambda: defaultdict(list))  # by cell
    rollbacks: list = field(default_factory=list)
    peer_seconds: dict = field(default_factory=lambda: defaultdict(list))  # by peer and cell


def load(path):
    settings = ModelSettings(str(path))
    return build_model(fetch_model(settings), settings)


def report(path, rounds, limits, peers, with_profile):
    """Prints a file's rows, and returns whether it meets every target."""
    cost = model_cost(load(path))
    verdicts = []

    def judged(text, is_met):
        verdicts.append(is_met)
        return text if is_met else f"{text} (missed)"

    for cell in filter(rounds.runs.get, (ONE, MANY, PROMPT, TURN)):
        run = min(rounds.runs[cell], key=lambda run: run.seconds)
        num_tokens = sum(chunk.length for chunks in run.steps for chunk in chunks)
        roofline = Counter()
        for chunks in run.steps:
            roofline.update(step_roofline(cost, chunks, limits))
        share = roofline.total() / run.seconds
        theirs = [min(rounds.peer_seconds[peer, cell], default=None) for peer in peers]
        row = [f"{num_tokens / run.seconds:.1f}", judged(f"{share:.0%}", share >= LEAST_SHARE)]
        row += [f"{num_tokens / seconds:.1f}" if seconds else "fails" for seconds in theirs]
        if any(theirs):
            lead = min(filter(None, theirs)) / run.seconds
            is_out_of_reach = share / lead * LEAST_LEAD > ENOUGH_SHARE
            row.append(judged(f"{lead:.2f}", lead >= LEAST_LEAD or is_out_of_reach))
        elif theirs:
            row.append("")
        hybrid = ["", ""]
        if recurrence := run.in_recurrence / run.in_layers:
            hybrid[0] = judged(f"{recurrence:.1%}", cell != PROMPT or recurrence < MOST_RECURRENCE)
            if cell == ONE:
                rollback = median(rounds.rollbacks)
                hybrid[1] = judged(f"{rollback:.1%}", rollback < MOST_ROLLBACK)
        print(f"| {' | '.join([path.stem, cell, *row, *hybrid])} |", flush=True)
        if with_profile:
            spans = Counter(step=run.seconds) + run.spans
            for title, parts in (("ms", spans), ("roofline", roofline)):
                listed = (f"{kind} {1000 * spent:.2f}" for kind, spent in parts.most_common())
                print(f"    {title}: {', '.join(listed)}", file=sys.stderr)
    return all(verdicts)


def real_files(args, parser):
    """Writes those that are not in the cache folder yet."""
    folder = args.cache_dir / "real"
    files = {name: [folder / f"{name}-{kind}.gguf" for kind in FILE_TYPES] for name in MODELS}
    if missing := [name for name in MODELS if not all(map(Path.exists, files[name]))]:
        if not (args.configs and args.llama_cpp and args.peer_python):
            parser.error("name GGUF files, or give --configs, --llama-cpp and --peer-python")
        command = [sys.executable, Path(__file__).with_name("real_widths.py"), *missing]
        command += ["--save", folder, "--types", ",".join(FILE_TYPES), "--configs", args.configs]
        command += ["--llama-cpp", args.llama_cpp, "--peer-python", args.peer_python]
        if status := subprocess.run(command).returncode:
            sys.exit(status)
    return [path for paths in files.values() for path in paths]


def read_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("files", nargs="*", type=options.path, metavar="FILE")
    add("--peer-python", type=options.path, metavar="FILE", help="with llama_cpp, for this CPU")
    add("--ik-llama-cpp", type=options.path, metavar="DIR", help=f"has {' and '.join(IK_PROGRAMS)}")
    add("--configs", type=options.path, metavar="DIR", help="as for real_widths.py")
    add("--llama-cpp", type=options.path, metavar="DIR", help="its source, for the converter")
    add("--cache-dir", type=options.path, default="~/.cache/ebbtide-peers", metavar="DIR")
    add("--prompt-len", type=options.count, default=1500, help="default: %(default)s")
    add(
        "--long-prefix",
        type=options.count,
        nargs="?",
        const=LONG_PREFIX,
        metavar="TOKENS",
        help="also a turn of 256 tokens in and 64 out after so many cached ones (%(const)s), "
        "which the peers take minutes to compute",
    )
    add("--rounds", type=options.count, default=2, help="default: %(default)s")
    add("--threads", type=options.count, default=default_num_threads())
    add("--profile", action="store_true", help="also print the time of each kind of op")
    args = parser.parse_args()
    for program in IK_PROGRAMS if args.ik_llama_cpp else ():
        if not (args.ik_llama_cpp / program).is_file():
            parser.error(f"--ik-llama-cpp: there is no {program} in {args.ik_llama_cpp}")
    args.files = args.files or real_files(args, parser)
    return args


def main():
    args = read_arguments()
    prefix_len = -(-(args.long_prefix or 0) // TURN_INPUT) * TURN_INPUT
    setup = Setup(args.threads, args.prompt_len, prefix_len)
    peers = {}
    if args.peer_python:
        peers["llama.cpp"] = functools.partial(time_llama_cpp, args.peer_python)
    if args.ik_llama_cpp:
        peers["ik_llama.cpp"] = functools.partial(time_ik_llama_cpp, args.ik_llama_cpp)

    measured = {path: Rounds() for path in args.files}
    readings = []
    for _ in range(args.rounds):
        for path, rounds in measured.items():
            readings.append(measure_limits(args.threads))
            print(f"{path.stem}: {describe(readings[-1])}", file=sys.stderr)
            runs, rollback = time_cells(load(path), setup)
            rounds.rollbacks.append(rollback)
            for cell, run in runs.items():
                rounds.runs[cell].append(run)
            for peer, time_peer in peers.items():
                try:
                    timed = time_peer(path, setup)
                except PeerError as error:
                    print(error, file=sys.stderr)
                    continue
                for cell, seconds in timed.items():
                    rounds.peer_seconds[peer, cell].append(seconds)

    limits = Limits.best_of(readings)
    print(f"{cpu_name()}, {args.threads} threads: {describe(limits)}")
    titles = ["file", "cell", "tokens/s", "of the roofline", *peers, *["lead"] * bool(peers)]
    titles += ["recurrence", "rollback"]
    print(f"| {' | '.join(titles)} |\n|{'---|' * len(titles)}")
    verdicts = [report(*each, limits, peers, args.profile) for each in measured.items()]
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
