"""Steps keep to their target on a simulated machine, whose true costs the scheduler is not told."""

import math
from dataclasses import dataclass, replace

import numpy as np
import pytest

from ebbtide.config.scheduler import SchedulerSettings
from ebbtide.engine_core.engine import Engine
from ebbtide.kv_cache.manager import BlockManager
from ebbtide.request import ModelLimits
from ebbtide.scheduler.budget.step_times import AttentionCost, NominalCosts, StepTimes
from ebbtide.scheduler.budget.tokens import Neighbours
from ebbtide.scheduler.spec_decode.draft_model import CatchUp
from ebbtide.types.step import ModelRunnerOutput
from tests.scheduler.toy import request

CONTEXT, TARGET = 40_000, 0.2


@dataclass
class Machine:
    """A runner that only moves a clock. Reading overlaps arithmetic, and every step is noisy."""

    read: float = 0.01
    row: float = 5e-4
    output: float = 1e-3
    pair: float = 2e-7
    experts: float = 0.0
    slowness: float = 1.0
    now: float = 0.0
    overlaps = False

    def __post_init__(self):
        self.steps = []  # (seconds, rows)
        self._noise = np.random.default_rng(0)

    def nominal(self):
        """Wrong, and for each part in another way."""
        attention = (AttentionCost(None, 0.0, self.pair / 3),)
        rows = self.row / 2, self.output
        return NominalCosts(1.5 * self.read, *rows, attention, self.experts, 1 / 32)

    def submit(self, batch):
        rows, outputs = int(batch.counts.sum()), len(batch.output_rows)
        reading = self.read + self.experts * (1 - (31 / 32) ** rows)
        pairs = (batch.counts * (batch.starts + batch.counts / 2)).sum()
        seconds = math.hypot(reading, rows * self.row + outputs * self.output) + pairs * self.pair
        seconds *= self.slowness * self._noise.lognormal(0, 0.05)
        self.now += seconds
        self.steps.append((seconds, rows))
        ones, none = np.ones(outputs, np.int32), np.empty((outputs, 0), np.int32)
        self._result = ModelRunnerOutput(ones, -ones.astype(np.float32), ones, none, none)

    def collect(self):
        return self._result


class Server:
    def __init__(self, machine=None, **keywords):
        self.machine = machine = machine or Machine()
        settings = SchedulerSettings(**{"target_step_seconds": TARGET, **keywords})
        slots = settings.max_num_seqs
        blocks = BlockManager.simulated(
            20_000, block_size=16, max_slots=slots, max_model_len=CONTEXT
        )
        times = StepTimes(machine.nominal(), lambda: machine.now)
        limits = ModelLimits(CONTEXT, 1000, slots, 0)
        self.engine = Engine(
            machine,
            blocks,
            settings,
            limits,
            step_times=times if settings.bounds_step_time else None,
        )
        self.arrivals, self.first_tokens, self.ends = [], {}, {}

    def add(self, length, max_tokens=1, seed=None, **params):
        """Prompts of one seed begin alike."""
        key = len(self.arrivals)
        tokens = np.random.default_rng(key if seed is None else seed).integers(2, 1000, length)
        self.engine.add(request(key, tokens, max_tokens=max_tokens, **params))
        self.arrivals.append(self.machine.now)
        return key

    def stream(self):
        key = self.add(8, 30_000)
        self.step(40)
        return key

    def step(self, count=1):
        for _ in range(count):
            outputs = self.engine.step()
            for each in outputs.started:
                self.first_tokens[each.request_id] = self.machine.now
            for each in outputs.finished:
                self.ends[each.request_id] = self.machine.now

    def finish(self, key):
        """Returns the seconds of each step until that request has ended."""
        first = len(self.machine.steps)
        while key not in self.ends:
            self.step()
            assert len(self.machine.steps) < first + 20_000
        return np.array([seconds for seconds, _ in self.machine.steps[first:]])

    def took(self, key):
        return self.ends[key] - self.arrivals[key]


@pytest.mark.parametrize("slowness", [0.5, 1, 2])
@pytest.mark.parametrize("scored", [None, 0])
def test_steps_beside_a_stream_keep_to_the_target_as_attention_grows(slowness, scored):
    server = Server(Machine(slowness=slowness))
    server.stream()
    seconds = server.finish(server.add(16_000, prompt_logprobs=scored))
    assert seconds.max() < 2 * TARGET
    assert np.median(seconds) == pytest.approx(TARGET, rel=0.1)
    rows = [rows for _, rows in server.machine.steps[-len(seconds) :]]
    assert rows[5] > 2 * rows[-2]


def test_a_short_turn_after_a_long_cached_prefix_is_cut_by_its_position():
    server = Server()
    server.finish(server.add(30_000, seed=7))
    server.stream()
    server.finish(server.add(2000))  # at whose positions a step holds hundreds of tokens
    assert server.finish(server.add(30_400, seed=7)).max() < 1.5 * TARGET


def test_a_machine_that_becomes_busy_or_is_paused_is_followed():
    server = Server()
    server.stream()
    long = server.add(30_000)
    for slowness, num_steps in [(1, 10), (3, 10), (500, 1), (1, 15)]:
        server.machine.slowness = slowness
        server.step(num_steps)
        if num_steps > 1:
            assert server.machine.steps[-1][0] == pytest.approx(TARGET, rel=0.25)
    assert long not in server.ends


def test_a_slow_model_takes_four_decode_steps():
    server = Server(Machine(read=0.5, row=0.02, output=0.01))
    server.stream()
    decode_seconds = server.machine.steps[-1][0]
    seconds = server.finish(server.add(2000))
    assert np.median(seconds) == pytest.approx(4 * decode_seconds, rel=0.25)


@pytest.mark.parametrize(
    ("machine", "most_loss", "step_range"),
    [(Machine(), 1.03, (0.7, 1.0)), (Machine(read=0.05, row=4e-3, experts=0.6), 1.1, (2, 7))],
    ids=["dense", "large MoE"],
)
def test_a_prompt_alone_is_hardly_slower_than_in_large_steps(machine, most_loss, step_range):
    bounded, large = Server(replace(machine)), Server(replace(machine), target_step_seconds=0)
    seconds = bounded.finish(bounded.add(12_000))
    assert seconds.sum() < most_loss * large.finish(large.add(12_000)).sum()
    assert step_range[0] < np.median(seconds) < step_range[1]
    assert max(rows for _, rows in large.machine.steps) == 2048


@pytest.mark.parametrize("cached", [0, 6000])
@pytest.mark.parametrize("policy", ["fcfs", "priority"])
def test_a_short_request_passes_running_and_waiting_long_prompts(cached, policy):
    server = Server(scheduling_policy=policy)
    server.finish(server.add(cached + 1, seed=99))
    longs = [server.add(8000) for _ in range(3)]
    server.step(6)
    assert (server.engine.num_running, server.engine.num_waiting) == (1, 2)
    short = server.add(cached + 20, max_tokens=10, seed=99)
    server.finish(short)
    assert server.took(short) < 4 * TARGET
    server.finish(longs[-1])
    assert [key for key in server.ends if key in longs] == longs


def test_prompts_of_one_length_go_one_after_another():
    server, alone = Server(), Server()
    first, *_, last = [server.add(4000) for _ in range(4)]
    server.finish(last)
    assert server.took(first) < 1.2 * alone.finish(alone.add(4000)).sum()


def test_long_prompts_get_half_of_the_time_in_an_endless_flood_of_short_ones():
    server, alone = Server(), Server()
    longs = [server.add(6000), server.add(6000)]
    while longs[-1] not in server.ends:
        while server.engine.num_waiting < 30:
            server.add(100)
        server.step()
    assert len(server.ends) > 30
    assert server.took(longs[-1]) < 2 * 2.3 * alone.finish(alone.add(6000)).sum()


def test_a_short_prompt_does_not_pass_a_more_urgent_one_and_the_oldest_still_moves():
    server = Server(scheduling_policy="priority")
    server.add(8000, priority=1)
    server.step(4)
    urgent, short = server.add(8000), server.add(20, priority=1)
    before = server.engine.stats().prompts[0].num_computed_tokens
    server.step(5)
    assert server.engine.stats().prompts[1].num_computed_tokens == before + 5
    server.finish(short)
    assert server.ends[urgent] <= server.ends[short]


def test_models_that_compute_prompts_share_the_target_while_another_decodes():
    server = Server()
    server.engine.set_neighbours(Neighbours(num_prefilling=1, any_decodes=True))
    assert np.median(server.finish(server.add(8000))) == pytest.approx(TARGET / 2, rel=0.1)


@pytest.mark.parametrize("target", [0, TARGET])
def test_the_threshold_caps_each_prompt_and_the_next_gets_the_rest(target):
    server = Server(target_step_seconds=target, long_prefill_token_threshold=50)
    server.finish(server.add(400))
    server.add(1000), server.add(1000)
    server.step(3)
    assert [each.num_computed_tokens for each in server.engine.stats().prompts] == [150, 150]


def test_a_prompt_counts_as_it_is_computed_and_only_once():
    server = Server(enable_chunked_prefill=True, target_step_seconds=0, max_num_batched_tokens=100)
    key, seen = server.add(450, max_tokens=3), []
    while key not in server.ends:
        server.step()
        seen.append(server.engine.stats().prompt_tokens)
        if len(seen) == 2:
            server.engine.preempt_all()
            server.engine.reset_prefix_cache()
    assert seen == [100, 200, 200, 200, 300, 400, 450, 450, 450]


def test_a_draft_model_catches_up_on_fewer_tokens_at_later_positions():
    costs = NominalCosts(0.01, 0.004, 0.0, (AttentionCost(None, 0.0, 1e-6),))
    catch_up = CatchUp(StepTimes(costs), TARGET)
    assert [catch_up.most_tokens(start) for start in (0, 20_000)] == [22, 3]
