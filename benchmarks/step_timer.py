"""Times Ebbtide's steps on the cells of the `real` workloads, with the time of each kind of op."""

import time
from collections import Counter
from dataclasses import dataclass
from statistics import median

import ml_dtypes
import numpy as np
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
)

from ebbtide.backends.cpu.runner import StepShape
from ebbtide.backends.cpu.standalone import Chunk, Standalone
from ebbtide.types.step import SamplerSpec

NUM_DRAFTS = 3
RECURRENT_SPANS = ("convolution", "recurrence", "gated norm")
HEAD_SPANS = ("output head", "sampling")


@dataclass(frozen=True)
class Run:
    steps: list[list[Chunk]]
    seconds: float
    spans: Counter  # seconds by kind of op

    @property
    def in_recurrence(self):
        return sum(self.spans[kind] for kind in RECURRENT_SPANS)

    @property
    def in_layers(self):
        return self.seconds - sum(self.spans[kind] for kind in HEAD_SPANS)


class Timer:
    """Runs steps of random tokens, so that the experts vary."""

    def __init__(self, model, num_threads, max_tokens, num_slots, context):
        shape = StepShape(max_tokens, num_slots, 16, 0)
        self.rig = Standalone(model.with_max_drafts(NUM_DRAFTS), num_threads, shape, context)
        self._random = np.random.default_rng(0)
        tokens = self.rig.tables.tokens
        tokens[:] = self._random.integers(model.vocab_size, size=tokens.shape)

    def __call__(self, *steps):
        runner = self.rig.runner
        batches = [self.rig.batch(chunks, SamplerSpec(prompt_len=0)) for chunks in steps]
        runner.start_profile()
        start = time.perf_counter()
        for batch in batches:
            runner.submit(batch)
            runner.collect()
        seconds, spans = time.perf_counter() - start, Counter()
        for span in runner.stop_profile():
            spans[span.name] += (span.end_ns - span.start_ns) / 1e9
        return Run(list(steps), seconds, spans)

    def middle(self, steps):
        runs = sorted(map(self, steps), key=lambda run: run.seconds)
        return runs[len(runs) // 2]

    def fill_cache(self):
        """Random numbers stand for a prefix, whose values do not change the time of a step."""
        values = self._random.standard_normal(1 << 20).astype(ml_dtypes.bfloat16).view(np.uint8)
        for region in self.rig.regions:
            region.memory[:] = np.resize(values, len(region.memory))

    def close(self):
        self.rig.runner.unload_weights()
        self.rig.pool.close()


def time_cells(model, setup):
    """A run for each cell, and what taking drafts back adds to a hybrid's step."""
    prompt_len, slots = setup.prompt_len, range(NUM_REQUESTS)
    max_tokens = max(prompt_len, NUM_REQUESTS * SHORT_PROMPT)
    timer = Timer(model, setup.threads, max_tokens, NUM_REQUESTS, prompt_len + 2 * NUM_STEPS[ONE])
    timer([Chunk(0, 0, prompt_len)])  # a warm-up, which faults in the scratch and the cache
    timer([Chunk(slot, 0, SHORT_PROMPT) for slot in slots])
    many = ([Chunk(slot, SHORT_PROMPT + at, 1) for slot in slots] for at in range(NUM_STEPS[MANY]))
    runs = {MANY: timer.middle(many), PROMPT: timer([Chunk(0, 0, prompt_len)])}
    runs[ONE] = timer.middle([Chunk(0, prompt_len + at, 1)] for at in range(NUM_STEPS[ONE]))
    after = prompt_len + NUM_STEPS[ONE]
    rollback = _rollback_share(timer, after) if timer.rig.has_states else 0.0
    timer.close()
    if setup.prefix_len:
        runs[TURN] = _time_turn(model, setup)
    return runs, rollback


def _time_turn(model, setup):
    end = setup.prefix_len + TURN_INPUT
    timer = Timer(model, setup.threads, TURN_INPUT, 1, end + TURN_OUTPUT)
    timer.fill_cache()
    turn_input = [Chunk(0, setup.prefix_len, TURN_INPUT)]
    timer(turn_input)
    run = timer(turn_input, *([Chunk(0, end + at, 1)] for at in range(TURN_OUTPUT)))
    timer.close()
    return run


def _rollback_share(timer, start):
    """The same rows as plain tokens and as drafts, in turns. Only the recurrent ops differ."""
    plain = Chunk(0, start, 1 + NUM_DRAFTS, num_outputs=1 + NUM_DRAFTS)
    drafting = plain._replace(num_drafts=NUM_DRAFTS)
    shares = []
    for _ in range(3):
        without = timer([plain])
        timer([drafting])
        replaying = timer([drafting._replace(num_replayed=NUM_DRAFTS)])
        shares.append((replaying.in_recurrence - without.in_recurrence) / replaying.in_layers)
    return median(shares)
