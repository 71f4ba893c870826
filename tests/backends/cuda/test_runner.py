"""The CUDA runner with no scheduler above it: graphs, sizes, loading and profiles."""

import contextlib
import gc
import time
import weakref
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ebbtide.backends.cpu.standalone import Chunk
from ebbtide.backends.cuda import weights
from ebbtide.backends.cuda.linear import packing
from ebbtide.backends.cuda.runner import CudaRunner
from ebbtide.backends.cuda.step.graphs import Buckets
from ebbtide.backends.cuda.step.inputs import Layout
from ebbtide.backends.cuda.step.sampler_settings import pack_bits
from ebbtide.backends.cuda.step.tiles import Tiling
from ebbtide.backends.interface import StepShape
from ebbtide.ops import Model
from ebbtide.ops.trace import Embed, LmHead, Op, trace
from ebbtide.ops.weights import Linear
from ebbtide.types.cache import attention_spec
from ebbtide.types.errors import ModelLoadError, SettingsError
from ebbtide.types.step import PENDING_TOKEN, SamplerSpec, TokenMasks
from tests.backends.cuda.rig import DEVICE, TOLERANCE, CountingCapturer, Rig, model_of
from tests.backends.cuda.strict_graphs import StrictCapturer
from tests.checkpoints import write_checkpoint

pytestmark = pytest.mark.usefixtures("little_padding")

SHAPE = StepShape(max_tokens=40, max_slots=5, block_size=16, max_top_logprobs=3)
CONTEXT = 64
TOKENS = np.random.default_rng(0).integers(300, size=(5, CONTEXT + 1))
GREEDY = SamplerSpec(prompt_len=1)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("one-layer")
    return model_of(write_checkpoint(folder, num_hidden_layers=1, num_key_value_heads=1))


def rig_of(model, **options):
    rig = Rig(model, SHAPE, CONTEXT, **options)
    rig.tables.tokens[:] = TOKENS
    return rig


def test_a_padded_graph_gives_the_logits_of_an_eager_step(model):
    capturer = CountingCapturer()
    graphed = rig_of(model, new_capturer=lambda: capturer, max_seq_len_to_capture=24)
    num_graphs = capturer.num_graphs
    eager = rig_of(model, new_capturer=lambda: capturer, enforce_eager=True)
    assert capturer.num_graphs == num_graphs > 0
    assert (graphed.layers[0][0] == 0xFF).all(), "capturing touched the cache"
    for chunks, has_graph in [
        ([Chunk(3, 0, 20), Chunk(0, 0, 2, 0), Chunk(1, 0, 3)], True),
        ([Chunk(1, 3, 1), Chunk(3, 20, 1), Chunk(0, 2, 1)], True),
        ([Chunk(0, 3, 1)], True),
        ([Chunk(1, 4, 3, 3), Chunk(0, 4, 2, 2)], True),  # drafts
        ([Chunk(2, 0, 7, 0)], True),
        ([Chunk(2, 7, 8, 8)], False),  # more outputs than slots
        ([Chunk(3, 21, 3)], True),
        ([Chunk(3, 24, 1)], False),  # past max_seq_len_to_capture
    ]:
        before = capturer.num_replays
        logits = [rig.runner.logits_of(rig.batch(chunks)) for rig in (graphed, eager)]
        np.testing.assert_allclose(*logits, atol=TOLERANCE, equal_nan=False)
        assert capturer.num_replays - before == has_graph
    untouched = [rig.layers[0][0] == 0xFF for rig in (graphed, eager)]
    assert torch.equal(*(each.unflatten(2, (-1, 32)).all(3) for each in untouched))


def test_the_stand_in_breaks_what_a_real_graph_would():
    source, target, factor = torch.ones(2), torch.zeros(2), [2]
    temporaries = []

    def work():
        temporaries.append(source * factor[0])
        target.copy_(temporaries[0])

    replay = StrictCapturer().capture(work)
    source += 1
    factor[0] = 10
    replay()
    assert target.tolist() == [4, 4]
    assert temporaries[0].isnan().all()
    with pytest.raises(RuntimeError, match="not permitted"):
        StrictCapturer().capture(lambda: bool(source[0]))


@settings(max_examples=60)
@given(
    max_slots=st.integers(1, 1024),
    group=st.sampled_from([1, 4, 7]),
    prompts=st.lists(st.integers(2, 300), max_size=3),
    data=st.data(),
)
def test_every_usual_step_has_a_graph_with_little_padding(max_slots, group, prompts, data):
    shape = StepShape(2048, max_slots, 16, 0)
    tiling = Tiling(8 * group, [attention_spec(1, 8, 128)])
    prompts = prompts[: max_slots - 1]
    num_decodes = data.draw(st.integers(1, min(max_slots - len(prompts), 1024 - sum(prompts))))
    counts = np.array([1] * num_decodes + prompts, np.int32)
    starts = np.random.default_rng(num_decodes).geometric(1e-3, len(counts)).astype(np.int32)
    short, long = tiling.cut(np.arange(len(counts), dtype=np.int32), starts, counts)
    step = Layout(int(counts.sum()), len(counts) if prompts else 0, len(short), len(long))
    padded = Buckets(shape, tiling).padded(step)
    assert step.rows <= padded.rows <= step.rows + max(31, step.rows // 4)
    assert padded.num_words <= Layout.largest(shape, tiling).num_words


def test_weights_are_read_in_slices_freed_at_once_and_loaded_again(model, monkeypatch):
    rig = rig_of(model)
    batch = rig.batch([Chunk(0, 0, 5)], GREEDY)
    expected = rig.runner.logits_of(batch)
    loaded = []
    load = weights.WeightPlan.load
    monkeypatch.setattr(packing, "_SLICE_WEIGHTS", 500)
    monkeypatch.setattr(
        weights.WeightPlan, "load", lambda *args: loaded.append(load(*args)) or loaded[0]
    )
    rig.runner.load_weights()
    assert np.array_equal(rig.runner.logits_of(batch), expected)

    matrix = next(iter(loaded.pop().matrices.values())).rows
    assert matrix.untyped_storage().nbytes() == rig.runner.weight_bytes
    alive = weakref.ref(matrix)
    del matrix
    gc.disable()
    try:
        rig.runner.unload_weights()
        assert alive() is None
    finally:
        gc.enable()
    with pytest.raises(RuntimeError, match="not loaded"):
        rig.runner.submit(batch)


def test_the_worst_case_touches_only_block_0_and_leaves_no_settings(model):
    rig = Rig(model, replace(SHAPE, max_tokens=3, max_slots=2), CONTEXT)
    batch = rig.batch([Chunk(0, 0, 2)], num_top=0)
    rig.runner.run_worst_case()
    assert (rig.layers[0][0].flatten(0, 1)[1:] == 0xFF).all()
    assert rig.step(batch).ranks.tolist() == [1]


@contextlib.contextmanager
def no_waiting():
    """On a GPU torch itself watches for it. Elsewhere, reading a tensor's value stands for it."""
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        if DEVICE.type == "cuda":
            torch.cuda.set_sync_debug_mode("error")
            stack.callback(torch.cuda.set_sync_debug_mode, "default")
        for name in ("item", "tolist", "cpu", "nonzero", "__bool__", "__int__", "__index__"):
            patch.setattr(torch.Tensor, name, lambda *_, name=name: pytest.fail(name))
        yield


def test_submit_never_waits_for_the_device(model):
    rig = rig_of(model)
    spec = SamplerSpec(1, temperature=1.0, top_p=0.5, presence_penalty=1.0, bad_words=((1, 2),))
    first = rig.batch([Chunk(0, 0, 3)], spec, num_top=2)
    rig.step(first)
    rig.tables.tokens[0, 3] = PENDING_TOKEN
    with no_waiting():
        rig.runner.submit(first)
        rig.runner.submit(rig.batch([Chunk(0, 3, 1)]))
    with pytest.raises(RuntimeError, match="not been collected"):
        rig.runner.submit(first)
    rig.tables.tokens[0, 3] = rig.runner.collect().token_ids[0]
    overlapped = rig.runner.collect().token_ids
    assert rig.step(rig.batch([Chunk(0, 3, 1)])).token_ids == overlapped


def test_masks_may_follow_a_step_that_is_under_way(model):
    rig = rig_of(model, new_capturer=CountingCapturer)
    spec = SamplerSpec(1, bad_words=((1, 2),), presence_penalty=1.0)
    rig.runner.submit(rig.batch([Chunk(0, 0, 3)], spec))
    rig.tables.tokens[0, 3] = PENDING_TOKEN
    rig.runner.submit(replace(rig.batch([Chunk(0, 3, 1)], num_top=0), masks_follow=True))
    rig.tables.tokens[0, 3] = rig.runner.collect().token_ids[0]
    bits = pack_bits(np.arange(model.vocab_size) == 123)
    rig.runner.sample(TokenMasks(np.zeros(1, np.int32), bits[None]))
    late = rig.runner.collect()
    logits = torch.tensor(rig.runner.logits_of(rig.batch([Chunk(0, 3, 1)]))[0])
    assert late.token_ids.tolist() == [123]
    assert late.logprobs[0] == pytest.approx(float(logits.log_softmax(0)[123]), abs=TOLERANCE)

    rig.runner.submit(replace(rig.batch([Chunk(0, 3, 1)]), masks_follow=True))
    rig.runner.collect()  # as when the step before has failed
    assert len(rig.step(rig.batch([Chunk(0, 3, 1)])).token_ids) == 1


def test_logits_keep_the_bits_that_bfloat16_lacks(model):
    rig = rig_of(model, dtype=torch.bfloat16)
    logits = rig.runner.logits_of(rig.batch([Chunk(0, 0, 3)]))
    assert (logits.view(np.uint32) & 0xFFFF).astype(bool).mean() > 0.9


def test_a_profile_has_a_span_for_each_op(model):
    rig = rig_of(model, enforce_eager=True)
    start_ns = time.monotonic_ns()
    rig.runner.start_profile()
    rig.step(rig.batch([Chunk(0, 0, 3)], GREEDY))
    spans = rig.runner.stop_profile()
    assert [span.name for span in spans] == [
        *("inputs", "embed", "norm", "linear", "attention", "output rows", "linear", "norm"),
        *("gated linear", "linear", "norm", "output head", "sampling"),
    ]
    times = [start_ns, *(each for span in spans for each in span[1:])]
    assert times == sorted(times)
    assert rig.runner.stop_profile() == []


def only_table(source, spec, between=lambda x: x):
    table = Linear((source,))
    return Model(trace(LmHead(between(Embed(table)), table)), (spec,), 8, 64)


@dataclass(frozen=True, eq=False)
class Unknown(Op):
    name = "banana"
    x: Op


def test_formats_that_it_lacks_are_refused_by_name():
    spec, options = attention_spec(1, 1, 16), {"device": DEVICE, "dtype": torch.bfloat16}
    with pytest.raises(ModelLoadError, match="cannot run the model's banana op"):
        CudaRunner(only_table(np.zeros((8, 32)), spec, Unknown), SHAPE, **options)
    with pytest.raises(SettingsError, match="--kv-cache-dtype int8"):
        CudaRunner(only_table(np.zeros((8, 32)), replace(spec, dtype="int8")), SHAPE, **options)
