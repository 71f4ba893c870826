"""Times llama.cpp and ik_llama.cpp on the cells of the `real` workloads.

Each timer returns the seconds of a cell: of one step where requests decode, and otherwise of all.

ik_llama.cpp needs two edits to its source. Its llama-batched-bench gives every request the token 0,
so an MoE's rows share a few experts and it reads a tenth of what other engines do: make the token
random. And it sizes a hybrid's graph by the number of tensors, which with four layers is too small
for 16 requests: raise `max_nodes`.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median_high

from real_cells import (
    MANY,
    NUM_REQUESTS,
    NUM_STEPS,
    ONE,
    PROMPT,
    SHORT_PROMPT,
    TURN,
    TURN_INPUT,
    TURN_OUTPUT,
    Setup,
)

LLAMA_CPP_TOOLS = Path(__file__).with_name("llama_cpp_tools.py")
IK_PROGRAMS = BATCHED_BENCH, SWEEP_BENCH = "llama-batched-bench", "llama-sweep-bench"
_ROW = re.compile(r"^\|((?: *[\d.]+ *\|)+)$", re.MULTILINE)


class PeerError(Exception):
    pass


def time_llama_cpp(python: Path, file: Path, setup: Setup) -> dict[str, float]:
    cases = [
        (0, SHORT_PROMPT, NUM_STEPS[MANY], NUM_REQUESTS),
        (0, setup.prompt_len, NUM_STEPS[ONE], 1),
    ]
    if setup.prefix_len:
        cases.append((setup.prefix_len, TURN_INPUT, TURN_OUTPUT, 1))
    command = [python, LLAMA_CPP_TOOLS, "speed", file, setup.threads]
    (_, many), (prompt, one), *turns = json.loads(_run(command, json.dumps(cases)).stdout)
    seconds = {PROMPT: prompt, ONE: median_high(one), MANY: median_high(many)}
    for turn_input, turn_steps in turns:
        seconds[TURN] = turn_input + sum(turn_steps)
    return seconds


def time_ik_llama_cpp(programs: Path, file: Path, setup: Setup) -> dict[str, float]:
    """In each cell, the better of with and without repacking the weights as they load."""
    runs = [_time_ik(programs, ["-m", file, *repack], setup) for repack in ([], ["-rtr"])]
    return {cell: min(run[cell] for run in runs if cell in run) for cell in runs[0] | runs[1]}


def _time_ik(programs: Path, model: list, setup: Setup) -> dict[str, float]:
    def table(program: str, context: int, *flags: object) -> list[list[float]]:
        done = _run([programs / program, *model, "-t", setup.threads, "-c", context, *flags])
        rows = read_table(done.stdout + done.stderr)
        if not rows:
            raise PeerError(f"{done.stderr[-500:]}\n{program} printed no figures.")
        return rows

    # Its columns are PP, TG, B, N_KV, T_PP, S_PP, T_TG, S_TG. The rates have more digits than the
    # times. The first row of each run is a warm-up, like the other engines'.
    def batched(warm_up: int, prompt_len: int, num_steps: int, num_requests: int) -> list[float]:
        shape = ["-npp", f"{warm_up},{prompt_len}", "-ntg", num_steps, "-npl", num_requests]
        return table(BATCHED_BENCH, prompt_len + 4096, *shape)[-1]

    one = batched(min(setup.prompt_len, 512), setup.prompt_len, NUM_STEPS[ONE], 1)
    seconds = {PROMPT: setup.prompt_len / one[5], ONE: 1 / one[7]}
    try:
        many = batched(SHORT_PROMPT, SHORT_PROMPT, NUM_STEPS[MANY], NUM_REQUESTS)
        seconds[MANY] = NUM_REQUESTS / many[7]
    except PeerError as error:  # a hybrid's graph for so many requests can outgrow its buffer
        print(str(error).splitlines()[-1], file=sys.stderr)
    if setup.prefix_len:
        shape = ["-ub", TURN_INPUT, "-n", TURN_OUTPUT]
        shape += ["--sweep-stride", setup.prefix_len // TURN_INPUT]
        # PP, TG, N_KV, T_PP, S_PP, T_TG, S_TG
        turn = table(SWEEP_BENCH, setup.prefix_len + TURN_INPUT, *shape)[-1]
        seconds[TURN] = TURN_INPUT / turn[4] + TURN_OUTPUT / turn[6]
    return seconds


def read_table(text: str) -> list[list[float]]:
    """The rows of a Markdown table that hold only numbers."""
    return [[float(cell) for cell in row.split("|")[:-1]] for row in _ROW.findall(text)]


def _run(command: list, given: str = "") -> subprocess.CompletedProcess:
    words = [str(word.absolute() if isinstance(word, Path) else word) for word in command]
    with tempfile.TemporaryDirectory() as folder:  # ik_llama.cpp leaves a log where it runs
        done = subprocess.run(
            words, input=given, cwd=folder, capture_output=True, text=True, errors="replace"
        )
    if done.returncode:
        raise PeerError(f"{done.stderr[-500:]}\nThis command failed: {' '.join(words)}")
    return done
