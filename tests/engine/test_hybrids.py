"""A model with recurrent state in a host: the limit, the plan, sleep, and its MTP head."""

import functools
import re
from contextlib import ExitStack, closing

import pytest

from ebbtide.cli import main
from ebbtide.types.errors import ModelLoadError, SettingsError
from ebbtide.types.sizes import MIB
from tests.checkpoints import copy_checkpoint, read_tensors, write_tensors
from tests.engine.hosting import STATE_BYTES, Driver, write_state_heavy_model

OFF = {"speculative_config": "off"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_state_heavy_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def start(folder):
    with ExitStack() as stack:

        def start(names="a", folder=folder, **keywords):
            driver = Driver(folder, names, **{"max_model_len": 512} | keywords)
            stack.enter_context(closing(driver.host))
            return driver

        yield start


@pytest.fixture(scope="module")
def alone(folder):
    driver = Driver(folder, enable_prefix_caching=False, **OFF)

    @functools.cache
    def alone(*request):
        request_id = driver.add("a", *request)
        driver.run()
        return driver.tokens[request_id]

    with closing(driver.host):
        yield alone


def assert_all_right(driver, submitted, alone):
    assert [driver.tokens[key] for key in submitted] == [
        alone(*each) for each in submitted.values()
    ]


@pytest.mark.parametrize("mode", ["recompute", "swap"])
def test_checkpoints_give_way_to_32_conversations_under_a_tight_limit(start, alone, mode):
    driver = start(preemption_mode=mode)
    driver.leave_for_kv(20 * MIB)
    submitted, most_checkpoints = {}, 0
    for length in (40, 100):
        submitted |= {driver.add("a", length, 6, seed): (length, 6, seed) for seed in range(32)}
        while driver.host.has_work:
            driver.step()  # which checks the limit
            most_checkpoints = max(most_checkpoints, driver.model().engine.states.num_checkpoints)
    assert_all_right(driver, submitted, alone)
    assert 0 < most_checkpoints <= 20 * MIB // STATE_BYTES
    assert driver.model().engine.prefix_cache_hits < 32 * 32

    driver.leave_for_kv(400 * MIB)
    for length in (40, 100):
        turns = [driver.add("a", length, 1, seed) for seed in range(100, 132)]
        driver.run()
    assert [driver.cached[each] for each in turns] == 32 * [32]
    assert driver.model().kv_pages["cached"] > 64 * STATE_BYTES
    driver.host.budget.ledger.settle(after=610)
    pages = driver.model().kv_pages
    assert pages["cached"] == pages["live"] == driver.model().engine.states.num_checkpoints == 0
    assert pages["spare"] < 64 * MIB


@pytest.mark.parametrize("mode", ["recompute", "swap"])
def test_two_models_go_on_under_the_least_limit_and_through_a_sleep(start, alone, mode):
    driver = start("ab", preemption_mode=mode)
    requests = [(60, 50, 0), (100, 40, 0), (30, 60, 1), (500, 12, 2)]
    submitted = {driver.add(name, *each): each for each in requests for name in "ab"}
    driver.run(until=lambda: len(driver.tokens[0]) > 20)
    driver.host.sleep(1, "keep")
    stats = driver.host.stats()
    assert stats.charged == sum(stats.shared_memory.values())
    driver.host.wake_up()
    driver.run(until=lambda: len(driver.tokens[0]) > 30)
    driver.host.set_memory_limit(driver.host.plan.least_limit)
    driver.run()
    assert_all_right(driver, submitted, alone)


@pytest.mark.parametrize(
    "keywords",
    [
        {"kv_cache_memory_bytes": "48MiB"},
        {"kv_cache_memory_bytes": "48MiB", "elastic_kv": False},
        {"memory_limit": "150MiB", "elastic_kv": False},
        {"num_gpu_blocks_override": 128},
    ],
    ids=str,
)
def test_a_cache_of_a_set_size_has_room_for_several_states_and_checkpoints(start, keywords):
    driver = start(max_model_len=2048, **keywords)
    for _ in range(2):
        asked = [driver.add("a", 40, 3, seed) for seed in range(2)]
        driver.run()
    assert [driver.cached[each] for each in asked] == [32, 32]
    pages = driver.model().kv_pages
    assert "kv_cache_memory_bytes" not in keywords or sum(pages.values()) <= 48 * MIB


def test_a_set_number_of_blocks_has_states_for_every_checkpoint_of_an_agent(start):
    driver = start(max_model_len=2048, num_gpu_blocks_override=128)
    for _ in range(2):
        asked = []
        for seed in range(5):
            asked.append(driver.add("a", 40, 1, seed))
            driver.run()
    assert [driver.cached[each] for each in asked] == 5 * [32]


def test_the_plan_has_the_size_of_a_state(folder, start, capsys):
    assert main(["plan", str(folder), "--memory-limit", "1GiB", "-sc", "off"]) == 0
    found = re.search(r"state: ([\d.]+) MiB .* at most (\d+)", capsys.readouterr().out)
    assert float(found[1]) * MIB == pytest.approx(STATE_BYTES, rel=0.1)
    assert 0.7 * 1024 * MIB < int(found[2]) * STATE_BYTES < 1024 * MIB
    assert start(**OFF).model().engine.states.block_bytes / MIB == pytest.approx(
        float(found[1]), abs=0.06
    )


@pytest.mark.parametrize(
    ("config", "method"),
    [
        ({}, "mtp"),
        ({"method": "qwen3_next_mtp"}, "mtp"),
        ({"method": "ngram", "prompt_lookup_min": 1}, "ngram"),
    ],
)
def test_a_checkpoints_own_head_drafts_unless_another_method_is_asked_for(
    start, alone, config, method
):
    driver = start(speculative_config=config | {"adaptive": False})
    asked = driver.add("a", 100, 30)
    driver.run()
    assert driver.tokens[asked] == alone(100, 30)
    drafts = driver.model().engine.drafts
    assert drafts.num_drafts > 0
    assert len(drafts.accepted_by_position) == {"mtp": 4, "ngram": 11}[method]


def test_the_resolved_settings_name_the_head(folder, capsys):
    assert main(["config", str(folder)]) == 0
    assert "own MTP head" in " ".join(capsys.readouterr().out.split())


def test_a_head_that_the_config_does_not_tell_of_is_planned_if_asked_for(folder, capsys):
    plans = []
    for flags in ([], ["--spec-method", "qwen3_next_mtp"]):
        silent = ["--hf-overrides", '{"mtp_num_hidden_layers": 0}', "--memory-limit", "1GiB"]
        assert main(["plan", str(folder), *silent, *flags]) == 0
        plans.append(re.search(r"Recurrent state: (\S+)", capsys.readouterr().out)[1])
    assert plans[0] != plans[1]


@pytest.mark.parametrize("lost", ["mtp.", "mtp.norm"])
def test_a_head_that_is_missing_or_broken_is_refused_only_if_asked_for(
    start, folder, tmp_path, caplog, lost
):
    copy = copy_checkpoint(folder, tmp_path)
    write_tensors(copy, {k: v for k, v in read_tensors(folder).items() if not k.startswith(lost)})
    with pytest.raises((SettingsError, ModelLoadError), match=r"has none|missing tensor mtp\.norm"):
        start(folder=copy, speculative_config={"method": "mtp"})
    assert len(start(folder=copy).model().engine.drafts.accepted_by_position) == 11
    assert ("MTP head cannot be used" in caplog.text) == (lost == "mtp.norm")
