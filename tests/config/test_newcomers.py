"""What a newcomer writes on a command line is taken, or answered with what to write instead."""

import re

import pytest

from ebbtide.config.engine import ALL_GROUPS
from ebbtide.config.parsing.checking import flag_of, settings_of
from ebbtide.config.parsing.llama_cpp_flags import LLAMA_CPP_FLAGS
from ebbtide.types.errors import SettingsError
from tests.config.command_line import serve_settings


@pytest.mark.parametrize("flag", LLAMA_CPP_FLAGS)
def test_a_flag_of_llama_cpp_names_ours(flag):
    with pytest.raises(SettingsError, match=r"llama\.cpp's flag") as refusal:
        serve_settings(f"m {flag} 4")
    named = re.findall(r" (--[\w-]+)", str(refusal.value))
    assert set(named) <= set(map(flag_of, settings_of(*ALL_GROUPS)))


@pytest.mark.parametrize(
    ("given", "meant"), [("4", "4GiB"), ("4096", "4096MiB"), ("1.5", "1.5GiB")]
)
def test_a_memory_limit_without_its_unit_is_questioned(given, meant):
    with pytest.raises(SettingsError, match=meant):
        serve_settings(f"m --memory-limit {given}")


def test_durations_take_units():
    settings = serve_settings("m --unload-after-idle 5m --client-timeout 1500ms")
    assert (settings.models[0].cache.unload_after_idle, settings.server.client_timeout) == (
        300,
        1.5,
    )


def test_an_added_model_takes_what_was_not_written_for_another():
    flags = "--max-num-seqs 3 --chat-template {{x}} --memory-limit 1GiB"
    added = serve_settings(f"a --served-model-name x {flags}").for_added_model({"model": "c"})
    assert (added.names, added.scheduler.max_num_seqs, added.budget.limit) == (("c",), 3, 1 << 30)
    assert added.text.chat_template is None
    assert serve_settings(f"a b {flags}").for_added_model({"model": "c"}).text.chat_template
