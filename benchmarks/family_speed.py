"""A model's speed on GGUF files: against the roofline, and against llama.cpp on each file.

    python benchmarks/real_widths.py Qwen3.5-27B Qwen3.5-35B-A3B --save DIR ...
    python benchmarks/family_speed.py DIR/*.gguf --peer-python FILE

The cases are a prompt of 1,500 tokens in one step, that request decoding, and 16 short requests
decoding. The roofline leaves out the rows that no logit and no cache needs. Each round measures the
machine's limits, and then each file in both engines. Noise only ever slows a run down, so each
figure is the best of the rounds.

For a hybrid it also gives the recurrent layers' share of the prompt's time, and what logging three
drafts and applying them in the next step add to that step. Both are shares of the time without the
output head, so that they hold for a model with all its layers.

The exit status is 1 if a figure misses its target: 75% of the roofline; 1.3 times llama.cpp,
unless that would pass 90% of the roofline; 15% for the recurrence; and 5% for the drafts.
"""

import argparse
import json
import subprocess
import sys
import time
from collections import Counter, defaultdict
from pathlib import Path
from statistics import median, median_high

import numpy as np

from ebbtide.backends.cpu.runner import StepShape
from ebbtide.backends.cpu.standalone import Chunk, Standalone
from ebbtide.bench.offline.kernels import step_roofline
from ebbtide.bench.offline.limits import Limits, describe, measure_limits
from ebbtide.bench.offline.roofline import model_cost
from ebbtide.bench.report.results import cpu_name
from ebbtide.config.model import ModelSettings
from ebbtide.models.build import build_model, fetch_model
from ebbtide.platform.system import default_num_threads
from ebbtide.types.step import SamplerSpec

PROMPT, ONE, MANY = "prompt", "one request", "16 requests"
NUM_REQUESTS, SHORT_PROMPT, NUM_DRAFTS = 16, 4, 3
NUM_STEPS = {ONE: 12, MANY: 4}
RECURRENT_SPANS = ("convolution", "recurrence", "gated norm")
HEAD_SPANS = ("output head", "sampling")
LEAST_SHARE, LEAST_LEAD, ENOUGH_SHARE = 0.75, 1.3, 0.9
MOST_RECURRENCE, MOST_ROLLBACK = 0.15, 0.05
LLAMA_CPP_TOOLS = Path(__file__).with_name("peers") / "llama_cpp_tools.py"


class Timer:
    """Runs steps of random tokens, so that the experts vary."""

    def __init__(self, model, num_threads, prompt_len):
        context = prompt_len + 2 * NUM_STEPS[ONE]
        shape = StepShape(max(prompt_len, NUM_REQUESTS * SHORT_PROMPT), NUM_REQUESTS, 16, 0)
        self.rig = Standalone(model.with_max_drafts(NUM_DRAFTS), num_threads, shape, context)
        tokens = self.rig.tables.tokens
        tokens[:] = np.random.default_rng(0).integers(model.vocab_size, size=tokens.shape)

    def __call__(self, chunks):
        """The seconds of each kind of op, and under "step" those of the whole call."""
        runner, batch = self.rig.runner, self.rig.batch(chunks, SamplerSpec(prompt_len=0))
        runner.start_profile()
        start = time.perf_counter()
        runner.submit(batch)
        runner.collect()
        seconds = Counter(step=time.perf_counter() - start)
        for span in runner.stop_profile():
            seconds[span.name] += (span.end_ns - span.start_ns) / 1e9
        return seconds

    def close(self):
        self.rig.runner.unload_weights()
        self.rig.pool.close()


def total(seconds, kinds):
    return sum(seconds[kind] for kind in kinds)


def in_layers(seconds):
    return seconds["step"] - total(seconds, HEAD_SPANS)


def rollback_share(timer, start):
    """The same rows as plain tokens and as drafts, in turns. Only the recurrent ops differ."""
    plain = Chunk(0, start, 1 + NUM_DRAFTS, num_outputs=1 + NUM_DRAFTS)
    drafting = plain._replace(num_drafts=NUM_DRAFTS)
    shares = []
    for _ in range(3):
        without = timer([plain])
        timer([drafting])
        replaying = timer([drafting._replace(num_replayed=NUM_DRAFTS)])
        added = total(replaying, RECURRENT_SPANS) - total(without, RECURRENT_SPANS)
        shares.append(added / in_layers(replaying))
    return median(shares)


def step_time(run):
    """Of a pair of chunks and their seconds."""
    return run[1]["step"]


def middle_run(runs):
    return sorted(runs, key=step_time)[len(runs) // 2]


def time_ours(model, args):
    """For each case its middle step's chunks and seconds; and the share of a rollback."""
    timer, slots = Timer(model, args.threads, args.prompt_len), range(NUM_REQUESTS)
    timer([Chunk(0, 0, args.prompt_len)])  # a warm-up, which faults in the scratch and the cache
    timer([Chunk(slot, 0, SHORT_PROMPT) for slot in slots])
    steps = {
        MANY: [[Chunk(s, SHORT_PROMPT + at, 1) for s in slots] for at in range(NUM_STEPS[MANY])],
        PROMPT: [[Chunk(0, 0, args.prompt_len)]],
        ONE: [[Chunk(0, args.prompt_len + at, 1)] for at in range(NUM_STEPS[ONE])],
    }
    cases = {}
    for case, all_chunks in steps.items():
        cases[case] = middle_run([(each, timer(each)) for each in all_chunks])
    after = args.prompt_len + NUM_STEPS[ONE]
    rollback = rollback_share(timer, after) if timer.rig.has_states else 0.0
    timer.close()
    return cases, rollback


def time_llama_cpp(path, args):
    """The median seconds of a step in each case."""
    cases = [(SHORT_PROMPT, NUM_STEPS[MANY], NUM_REQUESTS), (args.prompt_len, NUM_STEPS[ONE], 1)]
    command = [args.peer_python, LLAMA_CPP_TOOLS, "speed", path, str(args.threads)]
    done = subprocess.run(command, input=json.dumps(cases), capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{done.stderr[-3000:]}\nllama.cpp failed on {path}.")
    (_, many), (prompt, one) = json.loads(done.stdout)
    return {PROMPT: prompt, ONE: median_high(one), MANY: median_high(many)}


def load(path):
    settings = ModelSettings(str(path))
    return build_model(fetch_model(settings), settings)


def report(path, rounds, their_rounds, limits, args):
    """Prints a file's rows, and returns whether it meets every target."""
    cost = model_cost(load(path))
    cases = {case: min((each[case] for each, _ in rounds), key=step_time) for case in rounds[0][0]}
    rollback = median(each for _, each in rounds)
    theirs = {case: min(each[case] for each in their_rounds) for case in cases if their_rounds}
    verdicts = []

    def judged(text, is_met):
        verdicts.append(is_met)
        return text if is_met else f"{text} (missed)"

    for case in (ONE, MANY, PROMPT):
        chunks, seconds = cases[case]
        num_tokens, ours = sum(chunk.length for chunk in chunks), seconds["step"]
        roofline = step_roofline(cost, chunks, limits)
        share = sum(roofline.values()) / ours
        cells = [f"{num_tokens / ours:.1f}", judged(f"{share:.0%}", share >= LEAST_SHARE), "", ""]
        if theirs:
            lead = theirs[case] / ours
            is_met = lead >= LEAST_LEAD or share / lead * LEAST_LEAD > ENOUGH_SHARE
            cells[2:] = f"{num_tokens / theirs[case]:.1f}", judged(f"{lead:.2f}", is_met)
        cells += ["", ""]
        if recurrence := total(seconds, RECURRENT_SPANS) / in_layers(seconds):
            cells[4] = judged(f"{recurrence:.1%}", case != PROMPT or recurrence < MOST_RECURRENCE)
            cells[5] = judged(f"{rollback:.1%}", rollback < MOST_ROLLBACK) if case == ONE else ""
        print(f"| {path.stem} | {case} | {' | '.join(cells)} |", flush=True)
        if args.profile:
            for title, parts in (("ms", seconds), ("roofline", Counter(roofline))):
                listed = (f"{kind} {1000 * spent:.2f}" for kind, spent in parts.most_common())
                print(f"    {title}: {', '.join(listed)}", file=sys.stderr)
    return all(verdicts)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("files", nargs="+", type=Path, metavar="FILE")
    add("--peer-python", metavar="FILE", help="with llama_cpp, built for this CPU")
    add("--prompt-len", type=int, default=1500, help="default: %(default)s")
    add("--rounds", type=int, default=1, help="default: %(default)s")
    add("--threads", type=int, default=default_num_threads())
    add("--profile", action="store_true", help="also print the time of each kind of op")
    args = parser.parse_args()

    all_limits, ours, theirs = [], defaultdict(list), defaultdict(list)
    for _ in range(args.rounds):
        all_limits.append(measure_limits(args.threads))
        print(describe(all_limits[-1]), file=sys.stderr)
        for path in args.files:
            ours[path].append(time_ours(load(path), args))
            if args.peer_python:
                theirs[path].append(time_llama_cpp(path, args))
    limits = Limits.best_of(all_limits)
    print(f"{cpu_name()}, {args.threads} threads: {describe(limits)}")
    titles = ["file", "case", "tokens/s", "of the roofline", "llama.cpp", "lead"]
    titles += ["recurrence", "rollback"]
    print(f"| {' | '.join(titles)} |\n|{'---|' * len(titles)}")
    verdicts = [report(path, ours[path], theirs[path], limits, args) for path in args.files]
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
