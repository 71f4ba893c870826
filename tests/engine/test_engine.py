"""The engine around the scheduler: interruptions, statistics, tables, the collector, profiles."""

import gc
import inspect
import json
import sys
import time
import weakref

import numpy as np
import psutil
import pytest

from ebbtide.bench.offline.free_runner import free_engine
from ebbtide.config.scheduler import SchedulerSettings
from ebbtide.kv_cache.manager import BlockManager
from ebbtide.metrics import profiling
from ebbtide.metrics.gc_monitor import GCMonitor
from ebbtide.metrics.profiling import Profiler
from tests.engine.trace_format import spans_by_track
from tests.scheduler.toy import Toy, prompt, request, solo


def mixed_requests():
    return [
        request(0, prompt(40), max_tokens=30, n=2, temperature=1, seed=1),
        request(1, prompt(35), max_tokens=3, prompt_logprobs=1, stop="ab"),
        request(2, prompt(20, 1), max_tokens=4, beam=(2, 1.0)),
    ]


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize(
    ("error", "reason"), [(KeyboardInterrupt, "abort"), (RuntimeError, "error")]
)
def test_an_exception_from_the_runner_ends_the_requests_and_not_the_engine(error, reason, overlaps):
    toy = Toy(overlaps=overlaps)
    for each in mixed_requests():
        toy.engine.add(each)
    toy.step()

    def fail(batch):
        raise error

    toy.front.submit = fail
    with pytest.raises(error):
        toy.step()
    del toy.front.submit
    toy.engine.abort(0)
    later = request(3, prompt(40), max_tokens=9)
    assert toy.run(later) == [solo(later)]
    assert [choice.ending[0] for choice in toy.answers[0].choices.values()] == [reason, reason]


@pytest.mark.parametrize("first_call", range(7))
def test_ctrl_c_anywhere_in_a_step_leaves_the_engine_usable(first_call):
    later = request(3, prompt(40), max_tokens=3)
    expected = solo(later)
    for calls in range(first_call, 400, 29):
        toy = Toy(num_blocks=8)
        for each in mixed_requests():
            toy.engine.add(each)
        countdown = iter(range(calls))

        def interrupt(frame, event, argument, countdown=countdown):
            in_scheduler = frame.f_globals["__name__"].startswith("ebbtide.scheduler")
            # Python swallows an exception in a generator that is being closed.
            is_function = not frame.f_code.co_flags & inspect.CO_GENERATOR
            if in_scheduler and is_function and next(countdown, None) is None:
                raise KeyboardInterrupt

        tracer = sys.gettrace()
        sys.settrace(interrupt)
        try:
            with pytest.raises(KeyboardInterrupt):  # noqa: PT012
                while toy.engine.has_work:
                    toy.engine.step()
        finally:
            sys.settrace(tracer)
        for request_id in range(3):
            toy.engine.abort(request_id)
        toy.engine.step()
        assert toy.run(later) == [expected]


def test_statistics_count_requests_tokens_and_steps():
    toy = Toy(num_blocks=16, max_num_seqs=2)
    toy.engine.add(request(0, prompt(64), max_tokens=5, n=2))
    toy.engine.add(request(1, prompt(10, 1), max_tokens=5))
    toy.step()
    during = toy.engine.stats()
    assert (during.num_running, during.num_waiting, during.kv_cache_usage) == (1, 1, 0.25)
    toy.run()
    toy.step()
    after = toy.engine.stats()
    assert (after.prompt_tokens, after.generation_tokens, after.kv_cache_usage) == (74, 15, 0)
    assert after.num_steps == sum(after.step_seconds.counts) == len(toy.runner.steps) == 10
    assert sum(during.step_seconds.counts) == 1


def test_tables_do_not_stay_resident_after_a_burst():
    slots, context = 64, 131_072
    blocks = BlockManager.simulated(
        slots * context // 128, block_size=128, max_slots=slots, max_model_len=context
    )
    settings = SchedulerSettings(max_num_seqs=slots, max_num_batched_tokens=slots * context)
    engine = free_engine(blocks, settings)
    for index in range(slots):
        engine.add(request(index, np.full(context - 2, index), max_tokens=2))
    while engine.has_work:
        engine.step()
    before = psutil.Process().memory_info().rss
    engine.trim()
    assert before - psutil.Process().memory_info().rss > 0.9 * 4 * slots * context


def test_the_collector_stays_on_skips_start_up_objects_and_is_timed():
    watch = GCMonitor()
    try:
        assert gc.isenabled()
        assert gc.get_freeze_count() > 1000
        gc.collect()
    finally:
        watch.close()
    assert watch.collections[2] == 1
    assert sum(watch.pauses.counts) == sum(watch.collections)
    assert watch.pauses.total > 0


def test_a_users_cycle_from_before_start_up_is_freed_by_gc_collect_alone():
    class Cycle:
        def __init__(self):
            self.itself = self

    cycle = Cycle()
    reference = weakref.ref(cycle)
    watch = GCMonitor(in_users_process=True)
    try:
        del cycle
        kept = []
        while not watch.collections[2]:  # until Python makes a full collection by itself
            kept.append([])
        assert reference() is not None
        gc.collect()
        assert reference() is None
        assert gc.get_freeze_count() > 1000
    finally:
        watch.close()


def test_a_profile_has_every_kind_of_work_on_one_timeline(tmp_path):
    toy = Toy()
    callbacks = list(gc.callbacks)
    profiler = Profiler()
    toy.engine.start_profile(profiler, "toy")
    toy.run(request(0, prompt(20), max_tokens=5))
    start_ns = time.monotonic_ns()
    gc.collect(0)
    profiler.add("output", start_ns, time.monotonic_ns())
    toy.engine.stop_profile()
    toy.run(request(1, prompt(20), max_tokens=5))
    report = profiler.finish(tmp_path)

    names = [name for track in spans_by_track(report.path).values() for _, _, name in track]
    assert names.count("scheduling") == names.count("blocks.commit") == 5
    for name in ("committing tokens", "blocks.open", "toy op", "output", "GC pause, generation 0"):
        assert name in names
        assert name in report.table
    assert "only" not in report.table
    assert gc.callbacks == callbacks


def test_a_long_profile_is_cut_in_the_trace_and_whole_in_the_table(tmp_path, monkeypatch):
    monkeypatch.setattr(profiling, "MAX_SPANS", 10)
    profiler = Profiler()
    for index in range(2000):
        profiler.add("output", 1000 * index, 1000 * index + 500)
    report = profiler.finish(tmp_path)
    events = json.loads(report.path.read_text())["traceEvents"]
    assert sum(event["name"] == "output" for event in events) == 10
    assert "2,000        1.00" in report.table
    assert "only the first 10 spans" in report.table


def test_the_table_says_when_the_runner_ran_out_of_room_for_its_ops(tmp_path):
    toy, profiler = Toy(), Profiler()
    toy.engine.start_profile(profiler, "toy")
    toy.run(request(0, prompt(20), max_tokens=5))
    del toy.runner.spans[3:]
    toy.engine.stop_profile()
    assert "timed only in the first" in profiler.finish(tmp_path).table
