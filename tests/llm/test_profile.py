"""Profiles of a real step, asked for as vLLM's scripts ask for them."""

import tracemalloc

import pytest

from ebbtide import LLM, InvalidRequestError, SamplingParams, SettingsError
from tests.engine.trace_format import spans_by_track

FORKING = SamplingParams(n=2, max_tokens=6, ignore_eos=True)


@pytest.mark.parametrize("keyword", ["profile_result_dir", "profiler_config"])
def test_the_trace_goes_to_the_folder_that_was_set(tiny_llama, tmp_path, caplog, keyword):
    folder = tmp_path / "new" / "traces"
    values = {
        "profile_result_dir": folder,
        "profiler_config": {"profiler": "torch", "torch_profiler_dir": str(folder)},
    }
    with LLM(tiny_llama, **{keyword: values[keyword]}) as llm:
        llm.start_profile(profile_prefix="warm")
        llm.generate(["a", "b"], FORKING, use_tqdm=False)
        path = llm.stop_profile()
    assert list(folder.iterdir()) == [path]
    assert path.name.startswith("warm-")
    assert "no effect" not in caplog.text


def test_native_ops_lie_within_their_steps_on_the_timeline(tiny, tiny_llama, tmp_path):
    tiny.start_profile()
    tiny.generate(["a", "b"], FORKING, use_tqdm=False)
    tracks = spans_by_track(tiny.stop_profile(tmp_path))
    engine, ops = tracks[str(tiny_llama)], tracks[f"{tiny_llama} ops"]
    steps = [(start, end) for start, end, name in engine if name.startswith("submit")]
    assert len(steps) == 6
    assert {"linear", "attention", "sampling"} <= {name for _, _, name in ops}
    assert "blocks.fork" in {name for _, _, name in engine}
    for op_start, op_end, _ in ops:
        assert any(start <= op_start and op_end <= end for start, end in steps)


def test_a_folder_that_cannot_be_written_does_not_cost_the_profile(tiny, tmp_path):
    (tmp_path / "file").touch()
    tiny.start_profile()
    tiny.generate("a", FORKING, use_tqdm=False)
    with pytest.raises(InvalidRequestError, match=r"cannot write a trace in .*file"):
        tiny.stop_profile(tmp_path / "file")
    assert "output" in spans_by_track(tiny.stop_profile(tmp_path))


@pytest.mark.parametrize("prefix", ["../up", "a\0b", "x" * 51, 7])
def test_a_prefix_that_is_no_file_name_is_refused(tiny, prefix):
    with pytest.raises(InvalidRequestError, match="profile_prefix"):
        tiny.start_profile(prefix)


def test_two_different_folders_are_refused(tiny_llama):
    with pytest.raises(SettingsError, match="only one"):
        LLM(tiny_llama, profile_result_dir="a", profiler_config={"torch_profiler_dir": "b"})


def test_a_folder_that_cannot_exist_costs_neither_the_engine_nor_the_profile(tiny, tmp_path):
    tiny.start_profile()
    with pytest.raises(ValueError, match="null"):
        tiny.stop_profile("a\0b")
    assert tiny.stop_profile(tmp_path).exists()


def test_writing_a_long_profile_makes_no_object_for_each_op(tiny, tmp_path):
    tiny.start_profile()
    for _ in range(6):
        tiny.generate([5], SamplingParams(max_tokens=200, ignore_eos=True), use_tqdm=False)
    tracemalloc.start()
    try:
        path = tiny.stop_profile(tmp_path)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    num_ops = sum(len(spans) for name, spans in spans_by_track(path).items() if "ops" in name)
    assert num_ops > 2000
    assert peak < 64 * num_ops + 100_000
