import pytest

from ebbtide import LLM, SamplingParams


def engine_stats(llm):
    """Read on the engine's thread, and so after every command that was posted before."""
    [model] = llm._client.call("stats").models.values()
    return model.engine


def left_clean(llm):
    """After the test, a plain request still succeeds and no block stays referenced."""
    yield llm
    [output] = llm.generate([5, 6], SamplingParams(max_tokens=1), use_tqdm=False)
    assert len(output.outputs[0].token_ids) == 1
    stats = engine_stats(llm)
    assert (stats.num_running, stats.num_waiting, stats.kv_cache_usage) == (0, 0, 0)


@pytest.fixture(name="stats_of")
def stats_of_fixture():
    return engine_stats


@pytest.fixture(scope="module")
def loaded_tiny(tiny_llama):
    with LLM(tiny_llama) as llm:
        yield llm


@pytest.fixture(scope="module")
def loaded_smol(smol_135m):
    with LLM(smol_135m, max_model_len=1024) as llm:
        yield llm


@pytest.fixture
def tiny(loaded_tiny):
    yield from left_clean(loaded_tiny)


@pytest.fixture
def smol(loaded_smol):
    yield from left_clean(loaded_smol)
