import re

import pytest

from ebbtide.config.engine import ALL_GROUPS, EngineSettings
from ebbtide.config.parsing.checking import flag_of, name_of, settings_of
from ebbtide.config.parsing.vllm_flags import VLLM_FLAGS
from ebbtide.types.errors import SettingsError
from tests.config.command_line import serve_settings


def test_no_flag_is_both_a_setting_and_in_the_table():
    assert not VLLM_FLAGS.keys() & settings_of(*ALL_GROUPS).keys()


def test_every_flag_that_vllms_users_rely_on_is_known(shared_data):
    page = (shared_data.parent / "compatibility.md").read_text()
    table = page[page.index("| area |") : page.index("We differ on purpose")]
    names = {name_of(flag) for flag in re.findall(r"`(--[a-z-]+)`", table)}
    assert len(names) > 50
    assert not names - VLLM_FLAGS.keys() - settings_of(*ALL_GROUPS).keys()


def test_no_flag_in_the_table_is_ignored_in_silence(caplog):
    for name, flag in VLLM_FLAGS.items():
        caplog.clear()
        line = f"m {flag_of(name)} {'' if flag.is_switch else 7}"
        if flag.is_harmless:
            serve_settings(line)
            assert caplog.messages == [f"{flag_of(name)} has no effect: {flag.help}."]
        else:
            with pytest.raises(SettingsError, match=f"^{flag_of(name)} .*not supported"):
                serve_settings(line)


def test_a_flag_that_asks_for_what_happens_anyway_is_accepted(caplog):
    line = "m -tp 1 -dp=1 -pp 1 -q None --kv-cache-dtype auto --no-enable-lora --task generate"
    assert serve_settings(line) == serve_settings("m")
    assert EngineSettings.from_keywords(
        "m", tensor_parallel_size=1, quantization=None, enable_lora=False, speculative_config={}
    ) == EngineSettings.from_keywords("m")
    assert not caplog.messages


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        ("-pp 2", "--pipeline-parallel-size '2'"),
        ("-q quark", "--quantization .*'quark'"),
        ("--kv-events-config.topic a", "--kv-events-config"),
        ("--kv_cache_dtype=nvfp4", "--kv-cache-dtype .*int8 or fp8.*'nvfp4'"),
    ],
)
def test_a_flag_that_would_change_results_is_refused_by_name(flags, name):
    with pytest.raises(SettingsError, match=f"^{name}"):
        serve_settings(f"m {flags}")


@pytest.mark.parametrize(
    "flags",
    [
        "--reasoning-parser qwen3 --tool-call-parser qwen3_coder --language-model-only "
        "--gdn-prefill-backend triton --mamba-cache-mode align",
        "--mamba_ssm_cache_dtype float32 --reasoning-parser nano_v3 "
        "--reasoning-parser-plugin nano_v3_reasoning_parser.py",
        "--mamba-backend flashinfer --mamba-ssm-cache-dtype float16 --prefix-match-unit 64 "
        "--enable-mamba-cache-stochastic-rounding --mamba-cache-philox-rounds 5 "
        "--enable-mamba-shared-prefix-checkpoint --reasoning-parser nemotron_v3",
    ],
)
def test_the_command_lines_that_are_published_for_hybrids_are_taken(flags):
    [model] = serve_settings(f"m {flags}").models
    assert f"--reasoning-parser {model.text.reasoning_parser}" in flags


def test_vllms_short_forms_for_compilation_get_notices(caplog):
    assert serve_settings("m -O3 -cc.mode=3") == serve_settings("m")
    assert len(caplog.messages) == 2


def test_a_true_hub_token_means_the_stored_one():
    assert serve_settings("m --hf-token True") == serve_settings("m")
