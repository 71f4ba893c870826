"""Which modules a quantization config lists, and the configs that are refused."""

import pytest

from ebbtide.config.engine import EngineSettings
from ebbtide.types.errors import ModelLoadError, SettingsError
from ebbtide.weights.quantization import module_lists
from ebbtide.weights.quantization.registry import check_method, read_quantization
from tests.quantized_files import SCHEMES, compressed

Q_PROJ = "model.layers.1.self_attn.q_proj"
FP8, AWQ, GPTQ, NVFP4 = (SCHEMES[name][0] for name in ("fp8", "awq", "gptq", "nvfp4"))
INT8 = {"num_bits": 8, "strategy": "channel"}


def read(config):
    return read_quantization("acme", {"quantization_config": config})


def name_of(config, module):
    scheme = read(config).scheme_of(module)
    return scheme and scheme.name


@pytest.mark.parametrize(
    ("entry", "skipped", "kept"),
    [
        (Q_PROJ, Q_PROJ, "mtp.layers.1.self_attn.q_proj"),
        ("model.layers.1", Q_PROJ, "model.layers.11.self_attn.q_proj"),
        ("model.layers.1.", Q_PROJ, "model.layers.11.self_attn.q_proj"),
        ("self_attn", Q_PROJ, "model.layers.1.mlp.up_proj"),
        ("mlp.gate", "model.layers.1.mlp.gate", "model.layers.1.mlp.gate_proj"),
        ("model.layers.*.self_attn", Q_PROJ, "model.layers.1.mlp.up_proj"),
        ("model.language_model.layers.1.self_attn*", Q_PROJ, "model.layers.2.self_attn.q_proj"),
        (Q_PROJ, "language_model.model.layers.1.self_attn.q_proj", "model.layers.1.mlp.up_proj"),
        ("backbone.layers.1.mixer.in_proj", "model.layers.1.mixer.in_proj", Q_PROJ),
        ("mtp*", "mtp.fc", Q_PROJ),
        ("*.q_proj", Q_PROJ, "model.layers.1.self_attn.k_proj"),
        (".*q_proj", Q_PROJ, "model.layers.1.self_attn.k_proj"),
        ("re:.*mlp.gate$", "model.layers.1.mlp.gate", "model.layers.1.mlp.gate_proj"),
        (r"re:model\.language_model\.layers\.[01]\.", Q_PROJ, "model.layers.2.mlp.up_proj"),
        (r".*\.(q|k)_proj", Q_PROJ, "model.layers.1.self_attn.v_proj"),
    ],
)
def test_a_list_of_skipped_modules_has_names_globs_and_regular_expressions(entry, skipped, kept):
    for config in (
        FP8 | {"modules_to_not_convert": [entry]},
        FP8 | {"ignored_layers": [entry]},
        AWQ | {"modules_to_not_convert": [entry]},
        NVFP4 | {"ignore": [entry]},
        {"quantization": {"quant_algo": "FP8", "exclude_modules": [entry]}},
        compressed((["Linear"], INT8)) | {"ignore": [entry]},
    ):
        assert name_of(config, skipped) is None
        assert name_of(config, kept) is not None


@pytest.mark.parametrize("scheme", SCHEMES)
def test_embeddings_and_the_head_are_left_alone_unless_they_are_listed(scheme):
    for module in ("model.embed_tokens", "transformer.wte", "lm_head", "language_model.lm_head"):
        assert name_of(SCHEMES[scheme][0], module) is None
    assert name_of(GPTQ | {"lm_head": True}, "lm_head") == "GPTQ"
    assert name_of(compressed((["Embedding"], INT8)), "model.embed_tokens") is not None


def test_a_name_wins_over_a_regular_expression_and_that_over_a_class():
    groups = [(["Linear"], INT8), (["re:.*attn"], INT8 | {"type": "float"})]
    config = compressed(*groups, ([Q_PROJ], {"num_bits": 4, "group_size": 32}))
    modules = (Q_PROJ, "model.layers.1.self_attn.k_proj", "model.layers.1.mlp.up_proj")
    found = [name_of(config, module) for module in modules]
    assert found == ["compressed-tensors int4", "FP8", "compressed-tensors int8"]


def test_gptq_has_settings_by_module():
    dynamic = {"-:.*attn.*": {}, r"+:.*\.1\..*": {"bits": 8}, r".*\.2\..*": {"group_size": -1}}
    config = read(GPTQ | {"dynamic": dynamic})
    assert config.scheme_of(Q_PROJ) is None
    found = [config.scheme_of(f"model.layers.{at}.mlp.up_proj") for at in range(3)]
    assert [(each.bits, each.block.inputs > 64) for each in found] == [(4, 0), (8, 0), (4, 1)]
    listed = GPTQ | {"modules_in_block_to_quantize": [["self_attn.q_proj"], ["mlp.down_proj"]]}
    assert name_of(listed, Q_PROJ) == "GPTQ"
    assert name_of(listed, "model.layers.1.mlp.up_proj") is None


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"quant_method": "bitsandbytes"}, "'bitsandbytes'.*not supported"),
        ({"group_size": 64, "bits": 4}, "group_size.*not supported"),  # MLX's
        ("awq", "quantization_config is 'awq'; it must be an object"),
        (FP8 | {"weight_block_size": [128, 0]}, "weight_block_size"),
        (FP8 | {"expert_dtype": "fp4"}, "expert_dtype"),
        (FP8 | {"modules_to_not_convert": "lm_head"}, "modules_to_not_convert"),
        (FP8 | {"modules_to_not_convert": ["re:("]}, "modules_to_not_convert has a regular"),
        (FP8 | {"modules_to_not_convert": ["re:(a{900}){900}"]}, "each repeat counted"),
        (AWQ | {"version": "GEMV"}, "version is 'GEMV'"),
        (AWQ | {"bits": 8}, "bits is 8"),
        (GPTQ | {"bits": 3}, "bits is 3; it must be 4 or 8"),
        (GPTQ | {"group_size": 0}, "group_size is 0"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        (GPTQ | {"rotation": "hadamard"}, "rotation"),
        (GPTQ | {"dynamic": {"+:.*": {"bits": 2}}}, "dynamic.*bits is 2"),
        (NVFP4 | {"quant_algo": "W4A8_AWQ"}, "quant_algo is 'W4A8_AWQ'"),
        (NVFP4 | {"group_size": 32}, "group_size is 32"),
        (NVFP4 | {"quant_algo": "MIXED_PRECISION"}, "quantized_layers is missing"),
        (compressed((["Linear"], INT8 | {"num_bits": 6})), "group_0.*num_bits is 6"),
        (compressed((["Linear"], INT8 | {"strategy": "token"})), "strategy is 'token'"),
        (compressed() | {"format": "marlin-24"}, "format is 'marlin-24'"),
        (compressed() | {"sparsity_config": {"format": "sparse-bitmask"}}, "sparsity_config"),
        (
            compressed()
            | {"transform_config": {"config_groups": {"v": {"apply": [{"location": "input"}]}}}},
            "transform_config.*transforms activations",
        ),
    ],
)
def test_a_config_that_cannot_be_run_is_refused_by_its_key(config, words):
    with pytest.raises(ModelLoadError, match=words):
        read(config)


def test_a_pattern_cannot_take_for_ever(monkeypatch):
    monkeypatch.setattr(module_lists, "MAX_MATCHING_SECONDS", 0.05)
    config = read(FP8 | {"modules_to_not_convert": [r"re:(.*)*(.*)*(.*)*\1\2\3!"]})
    modules = (f"model.layers.{layer}.mlp.experts.100.down_proj" for layer in range(10**6))
    with pytest.raises(ModelLoadError, match="patterns in modules_to_not_convert take over"):
        all(map(config.scheme_of, modules))


@pytest.mark.parametrize(
    ("scheme", "words"),
    [
        ("fp8", "fp8 FP8"),
        ("awq", "awq awq_marlin moe_wna16"),
        ("gptq", "gptq gptq_marlin moe_wna16"),
        ("int4", "compressed-tensors"),
        ("nvfp4", "modelopt modelopt_fp4"),
    ],
)
def test_vllms_flag_is_taken_if_it_names_the_checkpoints_method(scheme, words):
    own, other = read(SCHEMES[scheme][0]), read(AWQ if scheme == "fp8" else FP8)
    for word in words.split():
        settings = EngineSettings.from_keywords("acme", quantization=word).model
        check_method(settings, own)
        assert settings.rounding is None
        with pytest.raises(SettingsError, match=f"acme is quantized with {other.method}"):
            check_method(settings, other)
        with pytest.raises(SettingsError, match=r"not a checkpoint of that kind.*int8 or int4"):
            check_method(settings, None)
