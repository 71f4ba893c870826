import json
import re

import pytest

from ebbtide.types.errors import SettingsError
from tests.config.command_line import engine_settings, serve_settings

CLEAN = "model: modèle\nport: 9000\nenable-prefix-caching: false\nmax-model-len: 2K\n"
TWO_MODELS = """
version: 1
memory-limit: 1500MiB
max-num-seqs: 8
max-model-len: 512
models:
  - model: a
    served-model-name: [first, default]
    max-model-len: null
  - model: b
    max_num_seqs: 2
  - c
"""


@pytest.fixture
def config(tmp_path, monkeypatch):
    """Writes a config file, and returns the flag that names it."""
    monkeypatch.chdir(tmp_path)

    def write(content):
        (tmp_path / "c.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
        return "--config c.yaml"

    return write


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        ("\ufeff" + CLEAN).encode("utf-16-be"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "# A title\n---\n" + CLEAN.replace("\n", "  \n\n"),
        CLEAN.replace("\n", "\t\n"),
        CLEAN.replace(": ", ":\t").replace("\n", "\t# why\n"),
        CLEAN.replace("\n", "\n\t\n\t# why\n"),
        CLEAN.replace("-", "_"),
        CLEAN.replace("port", "Port").replace("max-", "--max-"),
        CLEAN.replace("9000", '"9000"'),
        *[CLEAN.replace("false", word) for word in ("No", "OFF", "0", "n", '"False"')],
        CLEAN.replace("enable-prefix-caching: false", "no-enable-prefix-caching: true"),
        '{\n\t"model": "modèle", "port": 9000,\n\t"enable_prefix_caching": false,'
        '"max_model_len": 2048}',
    ],
    ids=lambda _: "",
)
def test_a_file_saved_any_ordinary_way_gives_what_the_flags_give(config, content):
    flags = "modèle --port 9000 --no-enable-prefix-caching --max-model-len 2048"
    assert serve_settings(config(content)) == serve_settings(flags)


def test_json_may_spell_any_character_as_an_escape(config):
    names = ["é🌊", r"\ud83c\udf0a", "\\🌊"]
    flag = config(json.dumps({"model": "a", "served-model-name": names}))
    assert list(serve_settings(flag).models[0].names) == names


@pytest.mark.parametrize("content", ["", "# nothing yet\n", "---\n", "port:\n"])
def test_a_file_may_set_nothing(config, content):
    assert serve_settings(f"m {config(content)}") == serve_settings("m")


def test_flags_override_the_file_and_each_value_knows_its_source(config):
    settings = serve_settings(f"--max-model-len 100 {config(CLEAN)} other").models[0]
    assert (settings.model.model, settings.model.max_model_len) == ("other", 100)
    assert settings.sources == {
        "port": "c.yaml, line 2",
        "model": "command line",
        "max_model_len": "command line",
        "enable_prefix_caching": "c.yaml, line 3",
    }


def test_yaml_does_not_guess_the_type_of_text(config):
    served = serve_settings(
        config("model: 1.10\nrevision: 0123456\nserved-model-name: [no, 2026-01-02]\nport: 0100")
    )
    model = served.models[0].model
    assert (model.model, model.revision) == ("1.10", "0123456")
    assert model.served_model_name == ("no", "2026-01-02")
    assert served.server.port == 100


def test_a_mapping_is_a_json_value(config):
    flag = config("hf-overrides: {Eps: 1e-5, n: 10_000, half: .5, on: yes, s: '7', x: [~, a]}")
    assert engine_settings(f"m {flag}").model.hf_overrides == {
        "Eps": 1e-5,
        "n": 10_000,
        "half": 0.5,
        "on": True,
        "s": "7",
        "x": [None, "a"],
    }


def test_each_model_has_its_own_settings_over_the_shared_ones(config):
    models = serve_settings(config(TWO_MODELS)).models
    assert [each.model.model for each in models] == ["a", "b", "c"]
    assert [each.scheduler.max_num_seqs for each in models] == [8, 2, 8]
    assert [each.model.max_model_len for each in models] == [None, 512, 512]
    assert [each.was_set("max_model_len") for each in models] == [False, True, True]
    assert {each.budget.memory_limit for each in models} == {1500 * 2**20}


def test_a_flag_overrides_every_models_own_setting(config):
    models = serve_settings(f"{config(TWO_MODELS)} --max-num-seqs 5").models
    assert [each.scheduler.max_num_seqs for each in models] == [5, 5, 5]


def test_the_command_line_picks_models_from_the_file(config):
    flag = config(TWO_MODELS)
    assert [each.scheduler.max_num_seqs for each in serve_settings(f"b d {flag}").models] == [2, 8]
    assert engine_settings(f"b {flag}").scheduler.max_num_seqs == 2
    with pytest.raises(SettingsError, match="lists 3 models"):
        engine_settings(flag)


def test_models_can_share_settings_through_an_anchor(config):
    flag = config(
        "models:\n- &a {model: a, seed: 3, block-size: 32}\n- {<<: *a, model: b, seed: 4}"
    )
    second = serve_settings(flag).models[1]
    assert (second.model.model, second.model.seed, second.cache.block_size) == ("b", 4, 32)


def test_a_notice_is_given_once_for_all_models(config, caplog):
    serve_settings(config("trust-remote-code: true\nmodels: [a, b]"))
    assert len(caplog.messages) == 1


def _bomb(join):
    levels = [f"  k{n + 1}: &k{n + 1} {join([f'*k{n}'] * 9)}" for n in range(12)]
    return "\n".join(["hf-overrides:", "  k0: &k0 {a: b}", *levels])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\nprot: 1", "c.yaml, line 2: unknown setting 'prot'; did you mean port?"),
        ("modles: [a]", "did you mean models?"),
        ("port: eighty", "c.yaml, line 1: port must be a whole number"),
        ("max-num-seqs: 1\nmax_num_seqs: 2", "line 2: max_num_seqs is already set on line 1"),
        ("elastic-kv: no\nno-elastic-kv: no", "already set"),
        ("version: 2", "version 1 only"),
        ("- port: 1", "expected settings as lines of `name: value`"),
        ("port=1", "expected settings as lines of `name: value`"),
        ("port: [1", "c.yaml, line 2: while parsing"),
        ("hf-overrides:\n\ta: 1", "line 2: YAML does not allow a tab"),
        ("port: 1\n---\nport: 2", "single document"),
        ("port: !!python/object/apply:os.getpid []", "is not supported"),
        ("hf-overrides: {a: !!bool maybe}", "true or false"),
        ("port:\xa01\nseed: 1", "no-break spaces"),
        ("[a]: 1", "plain name"),
        ("port: \x07", "line 1: found a control character"),
        ("port: 1\nmodel: é".encode("cp1252"), "line 2: this is not UTF-8"),
        ("port: 1".encode("utf-16-le"), "NUL bytes"),
        ("port: 1".encode("utf-32"), "NUL bytes"),
        ("# éééééééééé\nport: \x07\n\n\n", "line 2: found a control character"),
        ("# é\nport: 1\n\tseed: 1", "line 3: YAML does not allow a tab"),
        ("model: a\nmodels: [b]", "either model or models"),
        ("models: a", "models must be a list"),
        ("models:\n- seed: 1", "line 2: each entry of models needs"),
        ("models:\n- model: m\n  num-threads: 1", "line 3: num-threads holds for all the models"),
        ("#" * (2**20 + 1), "limit of 1 MiB"),
        ("a: " + "[" * 40 + "]" * 40, "nested more than 32 deep"),
        ("a: " + "[" * 100_000, "nest"),
        ("a: &a [*a]", "inside itself"),
        (_bomb(lambda items: f"[{', '.join(items)}]"), "more than 50,000 values"),
        (_bomb(lambda items: f"{{<<: [{', '.join(items)}]}}"), "more than 50,000 values"),
    ],
    ids=lambda text: ascii(text)[:30],
)
def test_a_wrong_file_is_refused_with_the_place_and_the_cause(config, content, message):
    with pytest.raises(SettingsError, match=re.escape(message)):
        serve_settings(f"m {config(content)}")


def test_a_missing_file_is_named():
    with pytest.raises(SettingsError, match=r"config file absent\.yaml: No such file"):
        serve_settings("m --config absent.yaml")
