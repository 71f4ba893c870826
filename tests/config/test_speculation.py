import msgspec
import pytest

from ebbtide.config.engine import EngineSettings
from ebbtide.config.speculation import Speculation
from ebbtide.types.errors import SettingsError
from tests.config.command_line import engine_settings, serve_settings


def chosen(flags):
    settings = engine_settings(f"m {flags}")
    assert msgspec.convert(msgspec.to_builtins(settings), EngineSettings) == settings
    return settings.speculation.chosen()


@pytest.mark.parametrize(
    "flags",
    [
        """-sc '{"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 4}'""",
        "--speculative-config.num_speculative_tokens 3 --speculative_config.prompt_lookup_max=4",
        "--speculative-model [ngram] --num-speculative-tokens 3 --ngram-prompt-lookup-max 4",
        "--spec-method NGRAM --spec-tokens 3 -sc.prompt_lookup_max 4 -sc.model null",
    ],
)
def test_every_spelling_of_ngram_drafts_means_the_same(flags):
    assert chosen(flags) == Speculation("ngram", 3, True, 2, 4)


def test_a_draft_model_is_named_by_flag_keyword_or_file(tmp_path):
    config = {"model": "small", "num_speculative_tokens": 5}
    file = tmp_path / "serve.yaml"
    file.write_text(
        "models:\n- model: a\n  speculative-config:\n    model: small\n"
        "    num_speculative_tokens: 5\n- model: b\n  speculative-config: off\n"
    )
    drafting, plain = serve_settings(f"--config {file}").models
    assert (
        chosen("--speculative-model small --num-speculative-tokens 5")
        == EngineSettings.from_keywords("m", speculative_config=config).speculation.chosen()
        == drafting.speculation.chosen()
        == Speculation("draft_model", 5, True, model="small")
    )
    assert plain.speculation.chosen() is None


@pytest.mark.parametrize(
    "flags", ["-sc off", "-sc none", "-sc.method none", "--num-speculative-tokens 0"]
)
def test_ngram_drafts_are_on_until_turned_off(flags):
    assert chosen("").method == "ngram"
    assert chosen(flags) is None


@pytest.mark.parametrize("method", ["mtp", "qwen3_next_mtp", "qwen3_5_mtp", "nemotron_h_mtp"])
def test_every_spelling_of_the_mtp_head_means_the_same(method):
    assert chosen(f"-sc.method {method} --spec-tokens 2") == Speculation("mtp", 2, True)


@pytest.mark.parametrize(
    ("flags", "method"),
    [
        ("", "mtp"),
        ("--spec-tokens 2", "mtp"),
        ("-sc.method ngram", "ngram"),
        ("-sc.prompt_lookup_max 4", "ngram"),
        ("-sc.model small", "draft_model"),
    ],
)
def test_a_model_with_an_mtp_head_uses_it_unless_told_otherwise(flags, method):
    assert engine_settings(f"m {flags}").speculation.chosen(has_mtp_head=True).method == method


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("-sc.method eagle -sc.model x", "method 'eagle' is not supported"),
        ("-sc.method draft_model", "needs `model`"),
        ("-sc.method ngram -sc.model x", "model belongs to method draft_model"),
        ("-sc.model x -sc.prompt_lookup_max 3", "prompt_lookup_max belongs to method ngram"),
        ("-sc.num_speculative_token 3", "did you mean num_speculative_tokens"),
        ("-sc.num_speculative_tokens 65", "at most 64"),
        ("-sc.num_speculative_tokens 2.5", "whole number"),
        ("--spec-tokens -1", "at least 0"),
        ("-sc.prompt_lookup_min 5 -sc.prompt_lookup_max 4", "above prompt_lookup_max"),
        ("-sc.num_speculative_tokens 2 --spec-tokens 3", "also given as --spec-tokens"),
        ("-sc.rejection_sample_method synthetic", "'rejection_sample_method' is not supported"),
        ("-sc [1]", "must be a JSON object"),
    ],
)
def test_a_mistake_is_refused_by_name(flags, complaint):
    with pytest.raises(SettingsError, match=complaint):
        chosen(flags)


def test_a_key_that_only_tunes_vllm_gets_one_notice(caplog):
    assert chosen("-sc.draft_tensor_parallel_size 1") == chosen("")
    (notice,) = caplog.messages
    assert notice.startswith("draft_tensor_parallel_size of speculative_config has no effect")
