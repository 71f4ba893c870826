"""The pooling scheduler with no model: a row's result is its input's first token."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from ebbtide.pooling_params import PoolingParams
from ebbtide.request import PoolingRequest
from ebbtide.scheduler.pooling import PoolingScheduler


def request(request_id, lengths, task="embed", **fields):
    lengths = np.array(lengths, np.int32)
    token_ids = np.arange(len(lengths), dtype=np.int32).repeat(lengths)
    return PoolingRequest(request_id, token_ids, lengths, PoolingParams(True, 1, task), **fields)


def run_pass(scheduler, max_tokens):
    parts = scheduler.schedule(max_tokens)
    firsts = [part.token_ids[part.lengths.cumsum() - part.lengths] for part in parts]
    scheduler.commit(zip(parts, (each.astype(np.float32) for each in firsts), strict=True))
    return parts


def inputs_by_request(parts):
    return {part.request.request_id: len(part.lengths) for part in parts}


@settings(max_examples=60)
@given(
    arrivals=st.lists(
        st.tuples(
            st.lists(st.integers(1, 40), min_size=1, max_size=12),
            st.sampled_from(["embed", "embed", "token_embed"]),
            st.sampled_from([None, 0, 1]),
            st.integers(0, 1),
            st.sampled_from(["nothing", "pass", "dropped pass", "abort"]),
        ),
        max_size=10,
    ),
    max_tokens=st.integers(1, 100),
    max_num_seqs=st.integers(1, 9),
)
def test_every_input_is_answered_once_and_in_order(arrivals, max_tokens, max_num_seqs):
    scheduler, passes = PoolingScheduler(max_num_seqs, by_priority=True), []
    for at, (lengths, task, group, priority, then) in enumerate(arrivals):
        scheduler.add(request(at, lengths, task, group=group, priority=priority))
        if then == "pass":
            passes.append(run_pass(scheduler, max_tokens))
        elif then == "dropped pass":
            scheduler.schedule(max_tokens)
        elif then == "abort":
            scheduler.abort(at // 2)
    while scheduler.num_requests:
        passes.append(run_pass(scheduler, max_tokens))
    for parts in passes:
        lengths = np.concatenate([part.lengths for part in parts])
        assert 1 <= len(lengths) <= max_num_seqs
        assert lengths.sum() <= max_tokens or len(lengths) == 1
        assert len({part.request.params.task for part in parts}) == 1
    outputs = scheduler.outputs.take()
    assert sorted(each.request_id for each in outputs.finished) == list(range(len(arrivals)))
    for end in outputs.finished:
        own = [each.rows(1) for each in outputs.pooled if each.request_id == end.request_id]
        answered = [int(row[0]) for rows in own for row in rows]
        count = len(arrivals[end.request_id][0]) if end.reason == "stop" else len(answered)
        assert answered == list(range(count))
    assert not scheduler.running


def test_a_query_behind_a_flood_gets_the_next_pass_to_itself():
    scheduler = PoolingScheduler(128, by_priority=False)
    for at in range(4):
        scheduler.add(request(at, [100] * 10_000))
    run_pass(scheduler, 2048)
    scheduler.add(request(9, [12]))
    assert inputs_by_request(run_pass(scheduler, 2048)) == {9: 1}


def test_a_stream_of_queries_leaves_a_flood_every_other_pass():
    scheduler = PoolingScheduler(128, by_priority=False)
    scheduler.add(request(0, [100] * 1000))
    done = 0
    for at in range(1, 21):
        scheduler.add(request(at, [12]))
        done += inputs_by_request(run_pass(scheduler, 1024)).get(0, 0)
    assert done == 10 * 10


def test_callers_share_a_pass_equally_however_many_requests_each_has():
    scheduler = PoolingScheduler(128, by_priority=False)
    for at in range(50):
        scheduler.add(request(at, [10] * 2, group=7))
    scheduler.add(request(99, [10] * 100))
    counts = inputs_by_request(run_pass(scheduler, 400))
    assert counts.pop(99) == sum(counts.values()) == 20


def test_priority_counts_only_under_its_policy():
    for by_priority, expected in ((True, {1}), (False, {0, 1})):
        scheduler = PoolingScheduler(128, by_priority)
        scheduler.add(request(0, [10] * 100))
        scheduler.add(request(1, [10] * 100, priority=-1))
        assert inputs_by_request(run_pass(scheduler, 400)).keys() == expected


def test_a_request_of_low_priority_does_not_starve():
    scheduler = PoolingScheduler(128, by_priority=True)
    scheduler.add(request(0, [10], priority=9))
    scheduler.add(request(1, [100] * 1000))
    served = [inputs_by_request(run_pass(scheduler, 100)) for _ in range(40)]
    assert served.index({0: 1}) == 32
