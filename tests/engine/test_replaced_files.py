"""A model whose files change while it is unloaded answers as a fresh start on them would."""

import os
import shutil

import numpy as np
import pytest

from ebbtide.engine_core.hosting import housekeeping, reloading
from ebbtide.tokenizer.vocabulary import blank_vocabulary
from ebbtide.types.errors import EngineDeadError, ModelLoadError
from ebbtide.weights import content
from tests.checkpoints import edit_json, read_tensors, write_checkpoint, write_tensors
from tests.engine.hosting import Driver
from tests.gguf_files import convert
from tests.weights.replacing import overwrite, rename_over

WEIGHTS = "model.safetensors"


@pytest.fixture
def start(monkeypatch):
    monkeypatch.setattr(housekeeping, "INTERVAL_SECONDS", 0)
    drivers = []

    def start(folder, names="a", **keywords):
        drivers.append(Driver(folder, names, **keywords))
        return drivers[-1]

    yield start
    for driver in drivers:
        driver.host.close()


@pytest.fixture
def folder(tmp_path):
    return write_checkpoint(tmp_path / "served")


@pytest.fixture
def other(tmp_path):
    return write_checkpoint(tmp_path / "other", seed=1)


def ask(driver, name="a"):
    """Returns the tokens, and how many of the prompt's came from the cache."""
    request = driver.add(name, 100, 12)
    driver.run()
    assert driver.reasons[request] == "length", driver.causes[request]
    return driver.tokens[request], driver.cached[request]


def unload(driver, name="a"):
    driver.host._models[name].unload()


def poll(driver):
    """Changed files are read once two looks have found them the same."""
    driver.host.maintain()
    driver.host.maintain()


@pytest.mark.parametrize("replace", [overwrite, rename_over])
@pytest.mark.parametrize("when", ["loaded", "unloaded"])
def test_other_weights_of_the_same_size_and_time_are_loaded(start, folder, other, replace, when):
    driver = start(folder)
    old, _ = ask(driver)
    if when == "unloaded":
        unload(driver)
    replace(folder / WEIGHTS, other / WEIGHTS)
    if when == "loaded":
        assert ask(driver) == (old, 96)
        unload(driver)
    new, _ = ask(start(other))
    assert new != old
    assert ask(driver) == (new, 0)
    assert ask(driver) == (new, 96)


@pytest.mark.parametrize("replace", [overwrite, rename_over])
def test_a_copy_of_the_same_bytes_keeps_the_prefixes(start, folder, tmp_path, replace):
    copy, driver = shutil.copytree(folder, tmp_path / "copy"), start(folder)
    tokens, _ = ask(driver)
    for _ in range(2):
        unload(driver)
        for path in copy.iterdir():
            replace(folder / path.name, path)
            (folder / path.name).touch()
        assert ask(driver) == (tokens, 96)


def test_a_plain_start_and_a_sleep_hash_no_weights(start, folder):
    driver = start(folder)
    ask(driver)
    driver.host.sleep(1)
    driver.host.wake_up()
    assert content.settled_stamp(folder / WEIGHTS) not in content.known_digests


def test_a_link_that_is_pointed_at_another_folder_is_followed(start, folder, tmp_path, monkeypatch):
    larger = write_checkpoint(tmp_path / "larger", hidden_size=128, num_hidden_layers=3, shards=3)
    link = tmp_path / "current"
    link.symlink_to(folder)
    monkeypatch.chdir(tmp_path)
    driver = start("current")
    monkeypatch.chdir(larger)
    ask(driver)
    unload(driver)
    link.unlink()
    link.symlink_to(larger)
    fresh = start(larger)
    assert ask(driver) == ask(fresh)
    assert driver.host.plan.models[0].weights == fresh.host.plan.models[0].weights


def test_one_replaced_shard_and_an_edited_config_are_noticed(start, tmp_path):
    folder = write_checkpoint(tmp_path / "served", shards=3)
    other = write_checkpoint(tmp_path / "other", shards=3, seed=1)
    shard = "model-00002-of-00003.safetensors"
    driver = start(folder)
    for change in (
        lambda: overwrite(folder / shard, other / shard),
        lambda: edit_json(folder / "config.json", rms_norm_eps=0.5),
    ):
        before, _ = ask(driver)
        unload(driver)
        change()
        assert ask(driver) == ask(start(folder)) != (before, 0)


def test_a_gguf_file_is_followed_too(start, folder, other, tmp_path):
    served, new = convert(folder, tmp_path / "served.gguf"), convert(other, tmp_path / "new.gguf")
    driver = start(served)
    old, _ = ask(driver)
    unload(driver)
    served.touch()
    assert ask(driver) == (old, 96)
    unload(driver)
    overwrite(served, new)
    assert ask(driver) == ask(start(new)) != (old, 0)


def test_a_replaced_draft_model_is_loaded(start, folder, other, tmp_path):
    draft = shutil.copytree(other, tmp_path / "draft")
    config = {"model": str(draft), "num_speculative_tokens": 3, "adaptive": False}
    driver = start(folder, speculative_config=config)
    tokens, _ = ask(driver)
    poor = driver.model().engine.num_steps
    unload(driver)
    overwrite(draft / WEIGHTS, folder / WEIGHTS)
    assert ask(driver) == (tokens, 0)
    assert driver.model().engine.num_steps < poor


@pytest.mark.parametrize("level", [1, 2])
@pytest.mark.parametrize("keywords", [{}, {"elastic_kv": False, "memory_limit": "400MiB"}])
def test_no_reply_is_made_by_two_models(start, folder, other, level, keywords):
    driver = start(folder, preemption_mode="swap", **keywords)
    begun = driver.add("a", 100, 50)
    driver.run(until=lambda: len(driver.tokens[begun]) > 2)
    driver.host.sleep(level, "keep")
    waiting, abandoned = driver.add("a", 100, 12), driver.add("a", 100, 12)
    driver.host.abort(abandoned)
    overwrite(folder / WEIGHTS, other / WEIGHTS)
    driver.host.wake_up()
    driver.run()
    assert driver.reasons == {begun: "error", waiting: "length", abandoned: "abort"}
    assert "have changed" in driver.causes[begun]
    assert driver.tokens[waiting] == ask(start(other))[0]


def test_a_kept_request_goes_on_after_its_file_is_touched(start, folder):
    driver = start(folder)
    expected, _ = ask(driver)
    begun = driver.add("a", 100, 12)
    driver.run(until=lambda: len(driver.tokens[begun]) > 2)
    driver.host.sleep(1, "keep")
    (folder / WEIGHTS).touch()
    driver.host.wake_up()
    driver.run()
    assert driver.tokens[begun] == expected


def test_a_half_copied_file_is_a_failure_that_ends_with_no_request(start, folder):
    driver = start(folder)
    tokens, _ = ask(driver)
    unload(driver)
    whole = (folder / WEIGHTS).read_bytes()
    (folder / WEIGHTS).write_bytes(whole[: len(whole) // 2])
    poll(driver)
    assert WEIGHTS in driver.model().failure
    failing = driver.add("a", 10, 5)
    driver.run()
    assert driver.reasons[failing] == "error"
    (folder / WEIGHTS).write_bytes(whole)
    poll(driver)
    assert driver.model().failure is None
    assert ask(driver) == (tokens, 96)


def test_weights_that_fail_only_as_they_are_read_stay_a_failure(start, folder, monkeypatch):
    monkeypatch.setattr(reloading, "FIRST_RETRY_SECONDS", 0)
    monkeypatch.setattr(reloading, "_REST_PER_ATTEMPT", 0)
    driver, tensors = start(folder), read_tensors(folder)
    expected = ask(driver)
    unload(driver)
    write_tensors(folder, tensors | {"lm_head.weight": tensors["lm_head.weight"] * np.nan})
    failing = driver.add("a", 10, 5)
    driver.run()
    poll(driver)
    assert driver.reasons[failing] == "error"
    assert "lm_head.weight" in driver.model().failure
    write_tensors(folder, tensors)
    poll(driver)
    assert driver.model().failure is None
    assert ask(driver) == expected


def test_a_replacement_that_does_not_fit_leaves_the_other_models_alone(start, folder, tmp_path):
    kept = shutil.copytree(folder, tmp_path / "kept")
    driver, beside = start(folder, memory_limit="300MiB"), start(kept)
    driver.host.add_model("b", beside.settings, beside.files)
    expected = ask(driver)
    driver.leave_for_kv(8 << 20)
    driver.host.sleep(1)
    write_checkpoint(folder, hidden_size=1024, intermediate_size=4096)
    driver.host.wake_up()
    assert "does not fit" in driver.model().failure
    assert ask(driver, "b") == expected
    shutil.copytree(kept, folder, dirs_exist_ok=True)
    assert ask(driver) == expected


def test_a_wake_that_fails_can_be_tried_again(start, folder, other):
    driver = start(folder)
    driver.host.sleep(2)
    os.remove(folder / WEIGHTS)
    poll(driver)
    assert driver.model().failure is None
    with pytest.raises(ModelLoadError, match="cannot load a again"):
        driver.host.wake_up()
    assert driver.host.is_sleeping
    shutil.copy(other / WEIGHTS, folder)
    driver.host.wake_up()
    assert ask(driver) == ask(start(other))


def test_ids_of_the_old_tokenizer_never_reach_the_new_model(start, folder):
    driver = start(folder)
    vocabulary = blank_vocabulary(driver.limits["a"].vocab_size)
    driver.host.set_vocabulary("a", vocabulary)
    unload(driver)
    edit_json(folder / "tokenizer_config.json", eos_token="a")
    queued = driver.add("a", 10, 5)
    driver.run()
    assert driver.reasons[queued] == "error"
    driver.host.set_vocabulary("a", vocabulary, text_version=0)
    with pytest.raises(EngineDeadError, match="new tokenizer"):
        driver.add("a", 10, 5)
    driver.host.set_vocabulary("a", vocabulary, driver.host.check_files("a").text_version)
    assert ask(driver) == ask(start(folder))


def test_a_host_that_may_not_follow_its_files_refuses_other_weights(start, folder, other):
    driver = start(folder)
    driver.host.pin_files()
    unload(driver)
    overwrite(folder / WEIGHTS, other / WEIGHTS)
    failing = driver.add("a", 10, 5)
    driver.run()
    assert "all answers must be of one model" in driver.causes[failing]
