import contextlib
import re
import shlex

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ebbtide.config.engine import ALL_GROUPS, EngineSettings
from ebbtide.config.parsing.checking import flag_of, settings_of
from ebbtide.config.parsing.flag_parser import FlagParser
from ebbtide.types.errors import SettingsError
from tests.config.command_line import engine_settings, serve_settings


@pytest.mark.parametrize(
    "line",
    [
        "m --max-model-len 8192",
        "m --max_model_len 8K",
        "--max_model-len=8K m",
        "--model m --max-model-len 1 --max-model-len 8192",
        "--max-model-len 8192 -- m",
    ],
)
def test_spellings_of_a_flag_give_what_the_keyword_gives(line):
    assert engine_settings(line) == EngineSettings.from_keywords("m", max_model_len=8192)


@pytest.mark.parametrize(
    ("flags", "value"),
    [
        ("", True),
        ("--no-enable-prefix-caching", False),
        ("--no_enable_prefix_caching", False),
        ("--enable-prefix-caching=False", False),
        ("--enable-prefix-caching false", False),
        ("--enable-prefix-caching=0", False),
        ("--no-enable-prefix-caching=no", True),
        ("--no-enable-prefix-caching --enable-prefix-caching", True),
    ],
)
def test_spellings_of_a_switch(flags, value):
    assert engine_settings(f"{flags} m").cache.enable_prefix_caching is value


def test_a_commands_own_flags_get_the_same_spellings():
    parser = FlagParser()
    parser.add_argument("--save-result", action="store_true")
    parser.add_argument("--stop")
    parser.add_argument("--bias", type=float)
    args = parser.parse_args(["--save_result=False", "--stop", "-end_", "--bias", "-1e3"])
    assert vars(args) == {"save_result": False, "stop": "-end_", "bias": -1000}


def test_a_value_keeps_its_underscores_and_equal_signs():
    assert engine_settings("m --chat_template=--a_b=c").text.chat_template == "--a_b=c"


def test_the_dotted_form_builds_a_json_object():
    dotted = engine_settings(
        "m --hf_overrides.rope_scaling.factor 2.0 --hf-overrides.rope_scaling.rope_type=yarn "
        "--hf-overrides.tied False --hf-overrides.ids+ 1,2 --hf-overrides.ids+ 3"
    )
    assert dotted.model.hf_overrides == {
        "rope_scaling": {"factor": 2.0, "rope_type": "yarn"},
        "tied": False,
        "ids": [1, 2, 3],
    }


def test_dotted_keys_are_laid_over_a_whole_object():
    line = """m --hf-overrides.a.b 2 --hf-overrides '{"a": {"b": 1, "c": 1}}'"""
    assert engine_settings(line).model.hf_overrides == {"a": {"b": 2, "c": 1}}


def test_lists():
    server = serve_settings("""m --api-key a b --api-key c --allowed-origins '["*"]'""").server
    assert server.api_key == ("a", "b", "c")
    assert server.allowed_origins == ("*",)


@pytest.mark.parametrize(
    ("short", "whole"),
    [
        ("--max-num-batched-token=1024", "--max-num-batched-tokens=1024"),
        ("--gpu_mem 0.5", "--gpu-memory-utilization 0.5"),
        ("--no-enable-prefix-cach", "--no-enable-prefix-caching"),
        ("--hf-over.rope_theta 5", "--hf-overrides.rope_theta 5"),
    ],
)
def test_a_unique_prefix_of_a_flag_is_taken_with_one_notice(short, whole, caplog):
    expected = engine_settings(f"m {whole}")
    assert "Taking" not in caplog.text
    assert engine_settings(f"m {short}") == expected
    assert caplog.text.count(f" for {re.split('[=. ]', whole)[0]}.") == 1


def test_a_list_flag_with_an_equal_sign_takes_one_value():
    assert serve_settings("--api-key=a m").server.api_key == ("a",)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("m --max-modle-len 1", "unknown flag --max-modle-len; did you mean --max-model-len?"),
        ("m --ssl-c a", "flag --ssl-c is ambiguous: it may be --ssl-ca-certs, --ssl-cert"),
        ("m -x 1", "unknown flag -x"),
        ("m --zzzzzz", "unknown flag --zzzzzz; see `ebbtide serve --help`"),
        ("m --port 70000", "--port must be at most 65,535, not '70000'"),
        ("m --max-num-seqs 0", "--max-num-seqs must be at least 1, not '0'"),
        ("m --max-num-seqs -4", "--max-num-seqs must be at least 1, not '-4'"),
        ("m --scheduling-policy lifo", "must be one of fcfs, priority, not 'lifo'"),
        ("m --elastic-kv=perhaps", "--elastic-kv must be true or false, not 'perhaps'"),
        ("m --port", "--port: expected one argument"),
        ("m --hf-overrides {", "--hf-overrides must be a JSON object"),
        ("m --hf-overrides.a", "--hf-overrides needs a value for .a"),
        ("m --hf-overrides.a 1 --hf-overrides.a.b 2", "already has a value"),
        (f"m --hf-overrides{'.a' * 2000} 1", "nested at most 32"),
        ("", "no model given"),
        ("--served-model-name name m", "--served-model-name takes a list"),
        ("a --model b", "the model is given twice"),
        ("a a", "two models would be served as 'a'"),
        ("a b --served-model-name x", "two models would be served as 'x'"),
    ],
    ids=lambda text: text[:40],
)
def test_a_mistake_is_named(line, message):
    with pytest.raises(SettingsError, match=re.escape(message)):
        serve_settings(line)


def test_an_error_does_not_show_a_secret():
    with pytest.raises(SettingsError, match="--api-key") as caught:
        serve_settings("m --api-key '[hunter2'")
    assert "hunter2" not in str(caught.value)


def test_several_models_share_the_flags():
    served = serve_settings("a --port 1 b --memory-limit 1500MiB --max-num-seqs 4 c")
    assert [each.model.model for each in served.models] == ["a", "b", "c"]
    assert {each.budget.memory_limit for each in served.models} == {1500 * 2**20}
    assert {each.scheduler.max_num_seqs for each in served.models} == {4}
    assert served.server.port == 1


def test_a_commands_default_model_gives_way():
    assert engine_settings("", default_model="small").model.model == "small"
    assert engine_settings("--model large", default_model="small").model.model == "large"


_FLAGS = st.sampled_from([flag_of(name) for name in settings_of(*ALL_GROUPS)])
_VALUES = st.sampled_from(["0", "-1", "1.5", "8K", "None", "auto", "{}", "[", "[[1]]", "--", "-"])
_TEXT = st.text(st.characters(exclude_characters="h"), max_size=6)  # -h would print the help
_ENDINGS = st.sampled_from(["", "=", "=1", ".a", ".a+", ".=", "=--"])


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.lists(st.tuples(_FLAGS, _ENDINGS, _VALUES | _TEXT), max_size=3))
def test_any_command_line_gives_settings_that_cross_to_the_engine_or_one_clear_error(flags):
    words = [word for flag, ending, value in flags for word in (flag + ending, value)]
    with contextlib.suppress(SettingsError):
        for model in serve_settings(shlex.join(["m", *words])).models:
            assert msgspec.convert(msgspec.to_builtins(model), EngineSettings) == model


@pytest.mark.parametrize("flag", ["--allow-credentials", "--allowed-methods GET"])
def test_a_cors_flag_gets_a_notice_only_without_origins(flag, caplog):
    serve_settings(f"m {flag} --allowed-origins https://example.org")
    assert not caplog.messages
    serve_settings(f"m {flag}")
    [message] = caplog.messages
    assert message.startswith(f"{flag.split()[0]} has no effect")


def test_a_command_that_cannot_profile_says_so_of_a_folder_for_profiles(caplog):
    engine_settings("m").notice_no_profile()
    assert not caplog.messages
    engine_settings("m --profile-result-dir traces").notice_no_profile()
    assert "--profile-result-dir has no effect" in caplog.text
