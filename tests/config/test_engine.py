import dataclasses
import json

import msgspec
import pytest

from ebbtide.config.engine import ALL_GROUPS, EngineSettings
from ebbtide.config.parsing.checking import settings_of
from ebbtide.types.errors import SettingsError


def test_no_two_groups_declare_the_same_name():
    declared = sum(len(dataclasses.fields(group)) for group in ALL_GROUPS)
    assert len(settings_of(*ALL_GROUPS)) == declared


def test_a_setting_counts_as_set_even_at_its_default_but_not_as_none():
    settings = EngineSettings.from_keywords("m", block_size=16, max_num_seqs=None)
    assert settings.was_set("block_size")
    assert not settings.was_set("max_num_seqs")
    assert settings.scheduler.max_num_seqs == 128


@pytest.mark.parametrize("value", ["auto", -1, None])
def test_vllms_words_for_an_automatic_context(value):
    settings = EngineSettings.from_keywords("m", max_model_len=value)
    assert settings.model.max_model_len is None
    assert not settings.was_set("max_model_len")


def test_errors_spell_a_keyword_as_a_keyword():
    with pytest.raises(SettingsError, match=r"'max_num_seq'; did you mean max_num_seqs\?"):
        EngineSettings.from_keywords("m", max_num_seq=4)
    with pytest.raises(SettingsError, match=r"^max_num_seqs must be at least 1, not 0$"):
        EngineSettings.from_keywords("m", max_num_seqs=0)


def test_a_servers_keyword_gets_a_notice(caplog):
    EngineSettings.from_keywords("m", disable_log_stats=True)
    assert caplog.messages == [
        "disable_log_stats has no effect: it is a setting of `ebbtide serve`."
    ]


@pytest.mark.parametrize("codec", [msgspec.msgpack, msgspec.json])
@pytest.mark.parametrize("limit", ["2GiB", 1.0])
def test_settings_cross_to_another_process_unchanged(codec, limit):
    settings = EngineSettings.from_keywords(
        "m", hf_token="t", memory_limit=limit, served_model_name="a", hf_overrides={"x": [1, {}]}
    )
    received = codec.decode(codec.encode(settings), type=EngineSettings)
    assert received == settings
    assert type(received.budget.memory_limit) is type(settings.budget.memory_limit)
    assert received.was_set("memory_limit")


def test_secrets_stay_out_of_what_is_shown_or_saved():
    settings = EngineSettings.from_keywords("m", hf_token="hunter2", max_num_seqs=3)
    assert settings.public()["max_num_seqs"] == 3
    assert "hunter2" not in repr(settings) + json.dumps(settings.public())


def test_an_added_model_shares_the_process_and_nothing_else():
    first = EngineSettings.from_keywords("a", memory_limit="1GiB", num_threads=1, max_num_seqs=2)
    added = first.for_another_model({"model": "b", "max-model-len": "1K"})
    assert added == EngineSettings.from_keywords(
        "b", memory_limit="1GiB", num_threads=1, max_model_len=1024
    )
    assert added.was_set("memory_limit")
    assert not added.was_set("max_num_seqs")


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"model": "b", "memory_limit": "2GiB"}, "all the models"),
        ({"model": "b", "port": 1}, "all the models"),
        ({"model": "b", "seed": 1, "--seed": 2}, "twice"),
        ({"model": ["b"]}, "must be text"),
        ({}, "no model"),
    ],
)
def test_an_added_model_with_wrong_keys_is_refused(keys, cause):
    with pytest.raises(SettingsError, match=cause):
        EngineSettings.from_keywords("a").for_another_model(keys)


@pytest.mark.parametrize(
    ("keywords", "unused"),
    [
        ({"swap_space": 16}, "swap_space"),
        ({"swap_space": 0}, None),
        ({"swap_space": 16, "preemption_mode": "swap"}, None),
        ({"profiler_config": {"profiler": "cuda"}}, "'profiler'"),
        ({"profiler_config": '{"profiler": "torch", "max_iterations": 5}'}, "'max_iterations'"),
    ],
)
def test_a_setting_that_will_do_nothing_gets_a_notice(caplog, keywords, unused):
    EngineSettings.from_keywords("m", **keywords)
    assert len(caplog.messages) == (unused is not None)
    assert all(f"{unused} has no effect" in message for message in caplog.messages)
