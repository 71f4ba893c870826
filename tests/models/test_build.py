import numpy as np
import pytest

from ebbtide.config.engine import EngineSettings
from ebbtide.models.build import build_model
from ebbtide.ops.attention import Attention
from ebbtide.types.cache import attention_spec
from ebbtide.types.errors import EbbtideError
from ebbtide.weights.files import locate_model
from tests.checkpoints import edit_json, read_tensors, write_checkpoint, write_tensors

LINEAR = {"rope_type": "linear", "factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}


def build(folder, with_weights=True, **keywords):
    settings = EngineSettings.from_keywords(model=str(folder), **keywords).model
    return build_model(locate_model(settings, with_weights), settings)


def refusal(folder, **keywords):
    with pytest.raises(EbbtideError) as caught:
        build(folder, **keywords)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def attentions(model):
    return [op for op in model.ops if isinstance(op, Attention)]


def shares_embeddings(model):
    return model.ops[0].table is model.ops[-1].weight


class TestTensors:
    def test_a_missing_tensor_is_named(self, tmp_path):
        tensors = read_tensors(write_checkpoint(tmp_path))
        del tensors["model.layers.1.mlp.up_proj.weight"]
        write_tensors(tmp_path, tensors, shards=2)
        assert "missing tensor model.layers.1.mlp.up_proj.weight" in refusal(tmp_path)

    def test_an_unclaimed_tensor_is_named(self, tmp_path):
        write_checkpoint(tmp_path, attention_bias=True)
        edit_json(tmp_path / "config.json", attention_bias=False)
        message = refusal(tmp_path)
        assert "unclaimed tensor 'model.layers.0.self_attn.k_proj.bias' and 7 more" in message

    def test_a_tensor_of_the_wrong_shape_is_named(self, tmp_path):
        write_checkpoint(tmp_path)
        message = refusal(tmp_path, hf_overrides={"vocab_size": 301})
        assert "model.embed_tokens.weight of shape [300, 64]" in message

    def test_a_quantized_tensor_is_named(self, tmp_path):
        tensors = read_tensors(write_checkpoint(tmp_path))
        write_tensors(tmp_path, tensors | {"lm_head.weight": np.zeros((300, 64), np.int8)})
        assert "lm_head.weight as 'I8'" in refusal(tmp_path)

    def test_a_tensor_in_two_shards_is_named(self, tmp_path):
        first, second = sorted(write_checkpoint(tmp_path, shards=2).glob("*.safetensors"))
        second.write_bytes(first.read_bytes())
        assert "twice" in refusal(tmp_path)

    def test_saved_rope_tables_are_passed_over_in_silence(self, tmp_path, caplog):
        tensors = read_tensors(write_checkpoint(tmp_path))
        tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = np.ones(8, np.float32)
        write_tensors(tmp_path, tensors)
        build(tmp_path)
        assert caplog.messages == []

    @pytest.mark.parametrize("names", [["model.embed_tokens", "lm_head"], ["lm_head"]])
    def test_tied_embeddings_are_stored_once_however_they_were_saved(self, tmp_path, names):
        tensors = read_tensors(write_checkpoint(tmp_path, tie_word_embeddings=True))
        assert shares_embeddings(build(tmp_path))
        table = tensors.pop("model.embed_tokens.weight")
        write_tensors(tmp_path, tensors | {f"{name}.weight": table.copy() for name in names})
        assert shares_embeddings(build(tmp_path))

    def test_a_tied_model_with_a_head_of_its_own_keeps_it(self, tmp_path, caplog):
        write_checkpoint(tmp_path)
        model = build(tmp_path, hf_overrides={"tie_word_embeddings": True})
        assert not shares_embeddings(model)
        assert "marked as tied" in caplog.text

    def test_a_model_without_its_weights_has_shapes_and_no_values(self, tmp_path):
        model = build(write_checkpoint(tmp_path, weights=False), with_weights=False)
        (table,) = model.ops[0].table.parts
        assert table.shape == (300, 64)
        with pytest.raises(RuntimeError):
            table.read(0, 1)


class TestConfig:
    @pytest.fixture
    def configure(self, tmp_path):
        """Returns a folder with the usual tiny config, changed as asked."""

        def configure(remove=(), **changes):
            write_checkpoint(tmp_path, weights=False)
            edit_json(tmp_path / "config.json", remove=remove, **changes)
            return tmp_path

        return configure

    @pytest.mark.parametrize(
        ("changes", "cause"),
        [
            ({"architectures": ["BananaForCausalLM"]}, "'BananaForCausalLM' is not supported"),
            ({"architectures": ["LlamaForQuestionAnswering"]}, "is not supported"),
            ({"architectures": None, "model_type": "t5"}, "'t5' is not supported"),
            ({"architectures": None, "model_type": None}, "names no architecture"),
            ({"hidden_act": "mish"}, "hidden_act is 'mish'"),
            ({"hidden_size": None}, "hidden_size is missing"),
            ({"hidden_size": "64"}, "hidden_size is '64'"),
            ({"num_hidden_layers": 10**9}, "num_hidden_layers is 1000000000"),
            ({"num_attention_heads": 0}, "num_attention_heads is 0"),
            ({"num_attention_heads": 5, "head_dim": None}, "not a multiple"),
            ({"num_key_value_heads": 3}, "a divisor of num_attention_heads"),
            ({"head_dim": 15}, "must be even"),
            ({"tie_word_embeddings": "false"}, "true or false"),
            ({"rms_norm_eps": float("inf")}, "rms_norm_eps is inf"),
            ({"rope_interleaved": True}, "rope_interleaved is True"),
            ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping is 50.0"),
            ({"quantization_config": {"quant_method": "hqq"}}, "'hqq'"),
            ({"sliding_window": 37}, "which LlamaForCausalLM does not have"),
            ({"layer_types": ["full_attention"]}, "each of 2 layers"),
            ({"layer_types": ["full_attention", "mamba"]}, "'mamba'"),
            ({"layer_types": ["sliding_attention"] * 2}, "sliding_window is missing"),
        ],
    )
    def test_what_cannot_be_run_is_refused_by_name(self, configure, changes, cause):
        assert cause in refusal(configure(**changes), load_format="dummy")

    def test_the_first_llama_configs_are_read(self, configure, caplog):
        newer = ["num_key_value_heads", "head_dim", "rope_theta", "max_position_embeddings"]
        folder = configure(newer, architectures=["LLaMAForCausalLM"], max_sequence_length=512)
        model = build(folder, load_format="dummy")
        assert model.cache_specs == (attention_spec(num_layers=2, num_kv_heads=4, head_size=16),)
        assert model.max_position_embeddings == 512
        assert caplog.messages == []

    def test_the_keys_of_qwens_coder_and_long_models_are_read(self, configure, caplog):
        coder = {"use_qk_norm": True, "qkv_bias": False, "shared_expert_intermediate_size": 0}
        folder = configure(architectures=["Qwen3MoeForCausalLM"], num_experts=8, **coder)
        assert attentions(build(folder, load_format="dummy"))[0].qk_norms
        chunks = {"chunk_size": 512, "local_size": 16, "original_max_position_embeddings": 512}
        folder = configure(architectures=["Qwen2ForCausalLM"], dual_chunk_attention_config=chunks)
        assert build(folder, load_format="dummy").max_position_embeddings == 512
        assert caplog.messages == []

    def test_an_unknown_key_gets_a_notice_and_an_unknown_override_an_error(self, configure, caplog):
        folder = configure(banana_mode=3, _name_or_path="somewhere")
        build(folder, load_format="dummy")
        assert caplog.messages[0].endswith("does not read: ['banana_mode']")
        message = refusal(folder, load_format="dummy", hf_overrides={"rope_thetta": 5})
        assert "Did you mean rope_theta?" in message

    @pytest.mark.parametrize(
        ("start", "overrides", "same_as"),
        [
            ({"rope_parameters": {"rope_theta": 99}}, {"rope_theta": 55}, {"rope_theta": 55}),
            (
                {"rope_parameters": {"rope_theta": 99}},
                {"rope_parameters": LINEAR},
                {"rope_theta": 99, "rope_scaling": LINEAR},
            ),
            ({"rope_scaling": YARN}, {"rope_parameters": LINEAR}, {"rope_scaling": LINEAR}),
            (
                {"rope_parameters": {**LINEAR, "rope_theta": 99}},
                {"rope_scaling": None},
                {"rope_theta": 99},
            ),
        ],
    )
    def test_a_rope_override_wins_in_either_spelling(self, configure, start, overrides, same_as):
        overridden = build(configure(**start), load_format="dummy", hf_overrides=overrides)
        expected = build(configure(**same_as), load_format="dummy")
        np.testing.assert_array_equal(
            attentions(overridden)[0].rope.frequencies, attentions(expected)[0].rope.frequencies
        )

    @pytest.mark.parametrize(
        ("scaling", "usual", "longest"),
        [(None, 1024, 1024), (LINEAR, 4096, 4096), (YARN, 1024, 2048)],
    )
    def test_the_context_follows_the_scaling(self, configure, scaling, usual, longest):
        folder = configure(rope_scaling=scaling)
        for asked, context in [("auto", usual), (-1, usual), (100, usual), (longest, longest)]:
            model = build(folder, load_format="dummy", max_model_len=asked)
            assert model.max_position_embeddings == context
        message = refusal(folder, load_format="dummy", max_model_len=longest + 1)
        assert f"max_model_len is {longest + 1:,}" in message
        assert f"{longest:,} tokens" in message

    def test_vllms_variable_allows_a_longer_context(self, configure, monkeypatch, caplog):
        monkeypatch.setenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")
        model = build(configure(), load_format="dummy", max_model_len="2K")
        assert model.max_position_embeddings == 2048
        assert "Expect poor text" in caplog.text

    @pytest.mark.parametrize(
        ("changes", "window"),
        [
            ({"sliding_window": 37}, 37),
            ({"sliding_window": None}, None),
            ({"sliding_window": 1024}, None),
            ({"max_position_embeddings": 8192}, 4096),
        ],
    )
    def test_mistrals_window(self, configure, changes, window):
        folder = configure(architectures=["MistralForCausalLM"], **changes)
        assert build(folder, load_format="dummy").cache_specs == (attention_spec(2, 2, 16, window),)

    def test_a_window_that_a_llama_config_turns_off_is_not_used(self, configure):
        folder = configure(sliding_window=37, use_sliding_window=False)
        assert build(folder, load_format="dummy").cache_specs == (attention_spec(2, 2, 16),)

    def test_float32_is_refused(self, configure):
        assert "float32 is not supported" in refusal(configure(), dtype="float32")


def test_full_and_windowed_layers_form_two_cache_groups(tmp_path):
    layer_types = ["sliding_attention", "full_attention", "sliding_attention"]
    model = build(
        write_checkpoint(tmp_path, num_hidden_layers=3, sliding_window=37, layer_types=layer_types)
    )
    assert model.cache_specs == (attention_spec(1, 2, 16), attention_spec(2, 2, 16, 37))
    places = [(op.group, op.layer, op.outputs_only) for op in attentions(model)]
    assert places == [(1, 0, False), (0, 0, False), (1, 1, True)]


def test_a_real_model_loads_without_a_notice(smol_135m, caplog):
    assert build(smol_135m).cache_specs == (attention_spec(30, 3, 64),)
    assert caplog.messages == []
