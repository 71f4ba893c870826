"""Every family of pooling models, with each of its heads, against transformers in float32."""

import functools

import numpy as np
import pytest
import torch

from ebbtide.types.errors import ModelLoadError, SettingsError
from tests.checkpoints import (
    copy_checkpoint,
    edit_json,
    read_tensors,
    write_checkpoint,
    write_tensors,
)
from tests.models.pooling.running import FAMILIES, error_of, pooled, save_family, some_inputs
from tests.quantized_files import quantize

# float16 weights come within a fifth of this, and a missing mechanism is over twice as far.
TOLERANCE = 0.01
INPUTS = some_inputs()
TYPES = [(np.arange(len(each)) > 3).astype(np.int32) for each in INPUTS]
WITH_TYPES = ("bert", "xlm_roberta", "nomic_bert")
HEADS = {"classify": "ForSequenceClassification", "token_classify": "ForTokenClassification"}


def reference(model, family=None, field="last_hidden_state"):
    rows = []
    for token_ids, types in zip(INPUTS, TYPES, strict=True):
        extra = {"token_type_ids": torch.tensor(types[None]).long()} if family in WITH_TYPES else {}
        with torch.no_grad():
            result = getattr(model(torch.tensor(token_ids[None]).long(), **extra), field)
        rows.append(result.reshape(-1, result.shape[-1]).numpy())
    return rows


def ours(folder, family, task, **settings):
    return pooled(folder, INPUTS, task, TYPES if family in WITH_TYPES else None, **settings)


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """A family's folder, and each input's last hidden state."""

    @functools.cache
    def bare(family):
        folder = tmp_path_factory.mktemp(family)
        return folder, reference(save_family(folder, family), family)

    return bare


@pytest.mark.parametrize("family", FAMILIES)
def test_every_token_gets_the_state_that_transformers_gives(bare, family, caplog):
    folder, states = bare(family)
    assert error_of(ours(folder, family, "token_embed"), np.concatenate(states)) < TOLERANCE
    assert "does not read" not in caplog.text


@pytest.mark.parametrize(
    ("family", "task"),
    [(each, task) for each in list(FAMILIES)[:8] for task in HEADS if each != "xlm_roberta"],
)
def test_a_classifier_gives_transformers_logits(tmp_path, family, task):
    model = save_family(tmp_path, family, HEADS[task], num_labels=5)
    expected = np.concatenate(reference(model, family, "logits"))
    assert error_of(ours(tmp_path, family, task), expected) < TOLERANCE


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("bert", {"layer_norm_eps": 1e-12}),
        ("bert", {"hidden_act": "relu"}),
        ("distilbert", {"activation": "relu"}),
        ("roberta", {"pad_token_id": 0}),
        ("roberta", {"architectures": ["BertModel"]}),
        ("modernbert", {"local_attention": 22}),
        ("modernbert", {"layer_types": 3 * ["full_attention"]}),
        ("modernbert", {"rope_local_base_freq": 5000.0}),
        ("modernbert", {"rope_theta": 50.0}),
        ("nomic_bert", {"rope_theta": 10_000.0}),
        ("qwen3", {"is_causal": False}),
        ("mistral", {"sliding_window": 22}),
        ("both_ways", {"is_causal": True}),
        ("gemma", {"use_bidirectional_attention": False}),
        ("gemma", {"sliding_window": 24}),
    ],
    ids=str,
)
def test_the_comparison_fails_without_each_setting(bare, family, change):
    folder, states = bare(family)
    changed = ours(folder, family, "token_embed", hf_overrides=change)
    assert error_of(changed, np.concatenate(states)) > 2 * TOLERANCE


@pytest.mark.parametrize(
    ("family", "ending"),
    [("bert", "token_type_embeddings.weight"), ("mpnet", "relative_attention_bias.weight")],
)
def test_the_comparison_fails_without_each_table(bare, tmp_path, family, ending):
    folder, states = bare(family)
    tensors = read_tensors(folder)
    zeroed = {name: each * (not name.endswith(ending)) for name, each in tensors.items()}
    write_tensors(copy := copy_checkpoint(folder, tmp_path / "copy"), zeroed)
    assert error_of(ours(copy, family, "token_embed"), np.concatenate(states)) > 2 * TOLERANCE


@pytest.mark.parametrize(
    ("family", "pooler_config", "pool"),
    [
        ("bert", None, lambda rows: rows[0]),
        ("bert", {"pooling_type": "MEAN"}, lambda rows: rows.mean(axis=0)),
        ("bert", {"seq_pooling_type": "last", "dimensions": 9}, lambda rows: rows[-1, :9]),
        ("qwen3", None, lambda rows: rows[-1]),
        ("gemma", None, lambda rows: rows.mean(axis=0)),
    ],
)
def test_without_its_own_files_a_model_is_pooled_as_in_vllm(bare, family, pooler_config, pool):
    folder, states = bare(family)
    embedded = ours(folder, family, "embed", pooler_config=pooler_config)
    assert error_of(embedded, np.array([pool(each) for each in states])) < TOLERANCE


@pytest.mark.parametrize(
    ("settings", "most"),
    [
        ({"dtype": "bfloat16"}, 0.05),
        ({"quantization": "int8"}, 0.1),
        ({"quantization": "int4"}, 0.5),
    ],
    ids=str,
)
@pytest.mark.parametrize("family", ["mpnet", "gemma"])
def test_smaller_formats_stay_near(bare, family, settings, most):
    folder, states = bare(family)
    error = error_of(ours(folder, family, "token_embed", **settings), np.concatenate(states))
    assert TOLERANCE / 5 < error < most


@pytest.mark.parametrize(("family", "scheme"), [("bert", "fp8 by block"), ("qwen3", "gptq")])
def test_a_quantized_checkpoint_matches_its_dequantized_twin(tmp_path, family, scheme):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 4}
    save_family(tmp_path / "stored", family, **sizes)
    quantize(tmp_path / "stored", scheme, tmp_path / "twin", skipped=r".*(embed|pooler).*")
    stored, twin = (ours(tmp_path / each, family, "token_embed") for each in ("stored", "twin"))
    assert error_of(stored, twin) < 0.1


def test_tensors_under_tensorflows_names_beside_another_head_are_read(bare, tmp_path):
    folder, _ = bare("bert")
    tensors = {"bert.embeddings.position_ids": np.arange(202)[None]}
    tensors["cls.predictions.bias"] = np.zeros(99, np.float32)
    for name, tensor in read_tensors(folder).items():
        old = name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")
        tensors[f"bert.{old}"] = tensor
    write_tensors(copy := copy_checkpoint(folder, tmp_path / "copy"), tensors)
    edit_json(copy / "config.json", architectures=["BertForMaskedLM"])
    assert np.array_equal(ours(copy, "bert", "embed"), ours(folder, "bert", "embed"))


def test_nomics_own_config_gives_the_same_model(bare, tmp_path):
    folder, _ = bare("nomic_bert")
    copy = copy_checkpoint(folder, tmp_path / "copy")
    (copy / "config.json").unlink()
    (copy / "config.json").write_text(
        '{"architectures": ["NomicBertModel"], "model_type": "nomic_bert", "vocab_size": 99,'
        '"n_embd": 72, "n_head": 3, "n_inner": 104, "n_layer": 3, "n_positions": 8192,'
        '"max_trained_positions": 202, "rotary_emb_base": 1000, "activation_function": "swiglu",'
        '"layer_norm_epsilon": 1e-12, "prenorm": false, "rotary_emb_fraction": 1.0}'
    )
    assert np.array_equal(ours(copy, "nomic_bert", "embed"), ours(folder, "nomic_bert", "embed"))


QWEN3_RERANKER = {
    "architectures": ["Qwen3ForSequenceClassification"],
    "classifier_from_token": ["n", "y"],
    "is_original_qwen3_reranker": True,
}


@pytest.mark.parametrize("tied", [True, False])
def test_a_language_model_scores_by_the_logits_of_two_tokens(tmp_path, tied):
    from tokenizers import Tokenizer

    write_checkpoint(tmp_path, weights=False)
    model = save_family(tmp_path, "qwen3", "ForCausalLM", vocab_size=300, tie_word_embeddings=tied)
    no, yes = map(Tokenizer.from_file(str(tmp_path / "tokenizer.json")).token_to_id, "ny")
    expected = [[each[-1, yes] - each[-1, no]] for each in reference(model, field="logits")]
    scores = ours(tmp_path, "qwen3", "classify", hf_overrides=QWEN3_RERANKER)
    assert error_of(scores, np.array(expected)) < TOLERANCE


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("bert", {"hf_overrides": {"position_embedding_type": "alibi"}}, "position_embedding_type"),
        ("bert", {"hf_overrides": {"architectures": ["JinaBertModel"]}}, "is not supported"),
        ("bert", {"runner": "generate"}, "is an encoder"),
        ("bert", {"convert": "classify"}, "missing tensor classifier.weight"),
        ("bert", {"pooler_config": {"pooling_type": "STEP"}}, "STEP"),
        ("bert", {"pooler_config": {"task": "classify"}}, "has no task classify"),
        ("bert", {"pooler_config": {"dimensions": 73}}, "embeddings of 72"),
        ("bert", {"pooler_config": {"logit_mean": 1}}, "no logits"),
        ("roberta", {"max_model_len": 201}, "positions for only 200"),
        ("nomic_bert", {"hf_overrides": {"moe_every_n_layers": 2}}, "moe_every_n_layers"),
        ("qwen3", {"hf_overrides": {"architectures": ["Qwen3MoeModel"]}}, "cannot embed"),
    ],
    ids=str,
)
def test_what_cannot_be_run_is_refused_by_name(bare, family, settings, cause):
    with pytest.raises((ModelLoadError, SettingsError), match=cause):
        ours(bare(family)[0], family, "embed", **settings)
