"""A pooling model in a host: its memory, its steps beside a chat model's, and its settings."""

import random
import shutil
from dataclasses import replace

import numpy as np
import pytest

from ebbtide.config.layers import serve_settings_from
from ebbtide.engine_core.hosting import hosted_model, housekeeping, residency
from ebbtide.engine_core.resolution import dry_run
from ebbtide.types.errors import InvalidRequestError, SettingsError
from ebbtide.types.sizes import MIB
from tests.checkpoints import read_tensors, write_checkpoint, write_tensors
from tests.engine.hosting import Driver, write_kv_heavy_model
from tests.pooling_models import LONGEST, write_embedder, write_encoder, write_modules

SLICED = {"target_step_seconds": 1e-9}  # a step is then the least that a runner can do


def texts(*lengths, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.integers(5, 90, length, np.int32) for length in lengths]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """A chat model with much KV, and an embedder whose longest pass takes megabytes."""
    chat = write_kv_heavy_model(tmp_path_factory.mktemp("chat"))
    wide = {"hidden_size": 32, "head_dim": 256, "num_key_value_heads": 4, "num_hidden_layers": 1}
    embedder = write_checkpoint(tmp_path_factory.mktemp("long"), **wide)
    return chat, write_modules(embedder, modes=["lasttoken"], max_seq_length=800)


@pytest.fixture
def start(monkeypatch):
    monkeypatch.setattr(hosted_model, "MOST_LINGER_SECONDS", 0.0)
    drivers = []

    def start(folder, names="a", **keywords):
        drivers.append(Driver(folder, names, **keywords))
        return drivers[-1]

    yield start
    for driver in drivers:
        driver.host.close()


def answer(driver, inputs, model="a", **params):
    request_id = driver.pool(model, inputs, **params)
    driver.run()
    return driver.rows(request_id)


@pytest.mark.parametrize("seed", range(4))
def test_any_mix_with_a_chat_model_stays_in_the_limit_and_gives_the_same_vectors(
    start, folders, monkeypatch, seed
):
    monkeypatch.setattr(residency, "LEAST_TURN_SECONDS", 0.0)
    chat, embedder = folders
    draw, lengths = random.Random(seed), [(3,), (40, 9, 100, 70), (800, 5)]
    driver = start(chat, serving=True, max_model_len=512)
    driver.join("e", embedder, max_num_batched_tokens=64, **SLICED if seed % 2 else {})
    plan = driver.host.plan
    assert plan.models[1].longest_pass > 2 * MIB
    expected = {each: answer(driver, texts(*each), "e") for each in lengths}
    asked, aborted = {}, set()
    for _ in range(14):
        each = draw.choice(lengths)
        asked[driver.pool("e", texts(*each))] = each
        driver.add("a", draw.choice([5, 450]), draw.choice([1, 9]))
        match draw.randrange(6):
            case 0 | 1:
                driver.host.set_memory_limit(plan.least_limit + draw.choice([0, 3, 20]) * MIB)
            case 2:
                driver.host.budget.ask_lease(draw.randrange(40 * MIB))
            case 3:
                aborted.add(victim := draw.choice(list(asked)))
                driver.host.abort(victim)
            case 4:
                driver.host.sleep(draw.randrange(3), "keep")
                driver.host.wake_up()
        for _ in range(draw.randrange(8)):
            driver.step()
    driver.run()
    assert set(driver.reasons.values()) <= {"stop", "length", "abort"}
    for request_id in asked.keys() - aborted:
        assert np.array_equal(driver.rows(request_id), expected[asked[request_id]])
    assert "e/pass" not in driver.host.budget.ledger.charges


def test_a_long_input_borrows_its_memory_and_lets_a_chat_go_on(start, folders):
    driver = start(folders[0])
    driver.join("e", folders[1], max_num_batched_tokens=64, **SLICED)
    chat, long = driver.add("a", 4, 900), driver.pool("e", texts(800))
    planned = driver.model("e").memory["scratch"]
    driver.run(until=lambda: driver.model("e").engine.num_running)
    assert driver.model("e").memory["scratch"] > planned + 2 * MIB
    before = len(driver.tokens[chat])
    driver.run(until=lambda: long in driver.reasons)
    assert len(driver.tokens[chat]) > before + 1
    assert driver.model("e").memory["scratch"] == planned


def test_an_abort_within_a_pass_costs_the_others_in_it_nothing(start, tiny_embedder):
    driver = start(tiny_embedder, **SLICED)
    expected = answer(driver, texts(30, 9))
    dropped, kept = driver.pool("a", texts(40)), driver.pool("a", texts(30, 9))
    driver.step()
    assert driver.model().engine.num_running == 2
    driver.host.abort(dropped)
    driver.run()
    assert (driver.reasons[dropped], driver.pooled[dropped]) == ("abort", [])
    assert np.array_equal(driver.rows(kept), expected)
    assert driver.model().engine.prompt_tokens == 2 * 39


def test_an_idle_model_is_unloaded_and_its_changed_modules_are_followed(
    start, tmp_path, monkeypatch
):
    monkeypatch.setattr(housekeeping, "INTERVAL_SECONDS", 0.0)
    driver = start(write_embedder(tmp_path / "served"), unload_after_idle=1e-6)
    before = answer(driver, texts(9))
    driver.host.maintain()
    assert (driver.loaded(), sum(driver.model().memory.values())) == ("", 0)
    other = write_modules(write_encoder(tmp_path / "other"), modes=["cls_token"])
    shutil.copyfile(other / "1_Pooling/config.json", tmp_path / "served/1_Pooling/config.json")
    after = answer(driver, texts(9))
    assert np.array_equal(after, answer(start(other), texts(9)))
    assert not np.array_equal(after, before)


def test_a_result_that_is_not_finite_fails_only_its_request(start, tmp_path):
    tensors = read_tensors(write_embedder(tmp_path))
    tensors["embeddings.word_embeddings.weight"][4] = 3e38
    write_tensors(tmp_path, tensors)
    driver = start(tmp_path, dtype="bfloat16")
    bad, good = driver.pool("a", [np.array([4, 4], np.int32)]), driver.pool("a", texts(5))
    driver.run()
    assert (driver.reasons[bad], driver.reasons[good]) == ("error", "stop")


def test_a_request_of_the_wrong_kind_is_refused(start, tiny_llama, tiny_embedder):
    driver = start(tiny_llama)
    driver.join("e", tiny_embedder)
    with pytest.raises(InvalidRequestError, match="makes no text"):
        driver.add("e", 4, 4)
    driver.limits["a"] = driver.limits["e"]
    with pytest.raises(InvalidRequestError, match="only generates"):
        driver.pool("a", texts(4))


def test_a_static_cache_leaves_room_for_the_longest_pass(folders):
    models = [str(each) for each in folders]
    keywords = {"models": models, "elastic_kv": False, "max_num_batched_tokens": 64}
    plan = dry_run(serve_settings_from(keywords | {"memory_limit": "400MiB"}).models).plan
    chat, embedder = plan.models
    assert 0 < embedder.longest_pass <= plan.kv_bytes - chat.least_kv_bytes
    assert replace(plan, models=(embedder,)).cache_sizes() == ["Longest input: 800 tokens"]


@pytest.mark.parametrize("ranks", [1, 2])
def test_flags_for_all_models_that_only_suit_a_chat_model_pass_an_embedder_by(
    tiny_llama, tiny_embedder, caplog, ranks
):
    shared = {"max_model_len": 512, "enable_lora": True, "kv_cache_dtype": "int8"}
    shared |= {"chat_template": "{{ messages }}", "speculative_config": {"method": "ngram"}}
    shared |= {"preset": "latency", "tensor_parallel_size": ranks}
    served = serve_settings_from(shared | {"models": [str(tiny_llama), str(tiny_embedder)]})
    resolution = dry_run(served.models)
    chat, embedder = resolution.settings
    assert (chat.model.max_model_len, embedder.model.max_model_len) == (512, LONGEST)
    assert (chat.lora.enable_lora, embedder.lora.enable_lora) == (True, False)
    assert embedder.text.chat_template is None
    assert caplog.text.count("has no effect") == ranks - 1
    assert any("Weights of" in line for line in resolution.plan.table())


def test_such_flags_for_an_embedder_itself_get_a_notice_or_an_error(tiny_embedder, caplog):
    def resolve(**keywords):
        return dry_run(serve_settings_from({"model": str(tiny_embedder), **keywords}).models)

    resolve(enable_chunked_prefill=False, block_size=64, enable_prefix_caching=True)
    assert caplog.text.count("is a pooling model") == 2
    with pytest.raises(SettingsError, match="--enable-lora is not supported"):
        resolve(enable_lora=True)
    with pytest.raises(SettingsError, match=f"context of .* is {LONGEST} tokens"):
        resolve(max_model_len=LONGEST + 1)
