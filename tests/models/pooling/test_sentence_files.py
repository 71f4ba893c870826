"""What a checkpoint's sentence-transformers files say is followed, with that library as oracle."""

import json
import shutil

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from ebbtide import LLM
from ebbtide.types.errors import ModelLoadError
from tests.checkpoints import edit_json, write_checkpoint, write_json
from tests.conftest import hub_folder
from tests.models.pooling.running import error_of, save_family
from tests.pooling_models import MINILM, write_encoder, write_modules

TEXTS = ["The tide is out.", "a boat", "Mud, figs and NOON " * 6]
TOLERANCE = 0.005
CUT = {"tokenization_kwargs": {"truncate_prompt_tokens": -1}}


def embedded(folder, texts=TEXTS, settings=None, **options):
    with LLM(str(folder), num_threads=1, **settings or {}) as llm:
        outputs = llm.embed(texts, use_tqdm=False, **options)
    return np.array([each.outputs.embedding for each in outputs])


def scored(folder):
    with LLM(str(folder), num_threads=1) as llm:
        outputs = llm.score(TEXTS[0], TEXTS, use_tqdm=False)
    return np.array([[each.outputs.score] for each in outputs])


def oracle(folder):
    return SentenceTransformer(str(folder), device="cpu", local_files_only=True)


def test_minilm_gives_the_vectors_of_sentence_transformers_in_any_batch(monkeypatch):
    monkeypatch.delenv("EBBTIDE_ISA")  # in the format that this machine chooses
    folder = hub_folder(MINILM)
    texts = [*TEXTS, "Où est l'hôtel ? 東京", "The moon pulls the sea up the shore. " * 40]
    expected = oracle(folder).encode(texts)
    for settings, least in (({}, 0.9995), ({"quantization": "int8"}, 0.995)):
        with LLM(str(folder), num_threads=1, **settings) as llm:
            together, alone = (llm.embed(each, use_tqdm=False, **CUT) for each in (texts, texts[3]))
        ours = np.array([each.outputs.embedding for each in together])
        assert (ours * expected).sum(axis=1).min() > least
        assert np.array_equal(np.argsort(ours @ ours[0]), np.argsort(expected @ expected[0]))
        assert alone[0].outputs.embedding == together[3].outputs.embedding


@pytest.mark.parametrize(
    "options",
    [
        {"modes": ["cls_token"], "normalize": False},
        {"modes": ["lasttoken"], "dense": [48, 16]},
        {"modes": ["weightedmean_tokens", "max_tokens", "mean_sqrt_len_tokens"], "dense": [24]},
        {"include_prompt": False},
        {"max_seq_length": 9},
    ],
    ids=str,
)
def test_the_older_layout_is_followed(tmp_path, options):
    folder = write_modules(write_encoder(tmp_path), prompts={"query": "the query: "}, **options)
    expected = oracle(folder).encode(TEXTS, prompt_name="query")
    assert error_of(embedded(folder, prompt_name="query", **CUT), expected) < TOLERANCE
    plain = write_modules(write_encoder(tmp_path / "plain"), prompts={"query": "the query: "})
    usual = embedded(plain, prompt_name="query")
    assert usual.shape != expected.shape or error_of(usual, expected) > 4 * TOLERANCE


def test_the_current_layout_is_followed(tmp_path, tiny_embedder):
    torch.manual_seed(0)
    chain = [
        modules.Transformer(str(tiny_embedder), max_seq_length=11),
        modules.Pooling(64, ("cls", "mean")),
        modules.Normalize(),
        modules.Dense(2 * 64, 40),
        modules.Dropout(),
        modules.LayerNorm(40),
        modules.Dense(40, 24, activation_function=torch.nn.GELU()),
    ]
    prompts = {"prompts": {"document": "the fig: "}, "default_prompt_name": "document"}
    model = SentenceTransformer(modules=chain, device="cpu", truncate_dim=20, **prompts)
    model.save(str(tmp_path), create_model_card=False)
    assert error_of(embedded(tmp_path, **CUT), model.encode(TEXTS)) < TOLERANCE


def test_the_first_layout_has_its_transformer_in_a_folder(tmp_path, tiny_embedder):
    shutil.copytree(tiny_embedder, inner := tmp_path / "0_Transformer")
    shutil.move(inner / "1_Pooling", tmp_path)
    listed = json.loads((inner / "modules.json").read_text())
    write_json(tmp_path / "modules.json", [listed[0] | {"path": inner.name}, *listed[1:]])
    (inner / "modules.json").unlink()
    assert np.array_equal(embedded(tmp_path), embedded(tiny_embedder))


def test_a_decoder_with_those_files_is_an_embedder_unless_told_to_generate(tmp_path):
    write_modules(write_checkpoint(tmp_path), modes=["lasttoken"], width=64, do_lower_case=True)
    edit_json(tmp_path / "tokenizer_config.json", pad_token="<|endoftext|>")
    model = oracle(tmp_path).float()
    assert error_of(embedded(tmp_path), model.encode(TEXTS)) < 2 * TOLERANCE
    with LLM(str(tmp_path), num_threads=1, runner="generate") as llm:
        assert llm.generate("a", use_tqdm=False)[0].outputs[0].token_ids


@pytest.mark.parametrize("activation", [None, torch.nn.Identity()], ids=["sigmoid", "logits"])
def test_a_cross_encoder_keeps_its_activation(tmp_path, tiny_reranker, activation):
    model = CrossEncoder(str(tiny_reranker), device="cpu", activation_fn=activation)
    model.save(str(tmp_path), create_model_card=False)
    expected = model.predict([(TEXTS[0], each) for each in TEXTS])
    assert error_of(scored(tmp_path), expected[:, None]) < TOLERANCE


def test_a_language_model_reranks_by_its_template_and_two_logits(tmp_path):
    from sentence_transformers.cross_encoder.modules import LogitScore

    source = write_checkpoint(tmp_path / "source", weights=False)
    save_family(source, "qwen3", "ForCausalLM", vocab_size=300, max_position_embeddings=400)
    edit_json(source / "tokenizer_config.json", pad_token="<|endoftext|>")
    chain = [modules.Transformer(str(source), transformer_task="text-generation"), LogitScore(7, 9)]
    model = CrossEncoder(modules=chain, device="cpu")
    model.save(str(tmp_path / "saved"), create_model_card=False)
    expected = model.predict([(TEXTS[0], each) for each in TEXTS], batch_size=1)
    assert error_of(scored(tmp_path / "saved"), expected[:, None]) < TOLERANCE


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("modules.json", {}, "must hold a list"),
        ("modules.json", [{"type": "a.Transformer", "path": "../other"}], "outside its folder"),
        ("modules.json", [{"type": "custom_st.Transformer", "path": ""}], "custom_st.Transformer"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "pooling_mode is 'median'"),
        ("1_Pooling/config.json", None, "1_Pooling"),
        ("2_Dense/config.json", {"in_features": 9, "out_features": 8}, "in_features is 9"),
        ("2_Dense/model.safetensors", None, "2_Dense has no weights"),
        ("config_sentence_transformers.json", {"default_prompt_name": "x"}, "one of its prompts"),
    ],
    ids=str,
)
def test_a_file_that_cannot_be_followed_is_refused_by_name(tmp_path, name, content, cause):
    write_modules(write_encoder(tmp_path), dense=[8])
    (tmp_path / name).unlink()
    if content is not None:
        write_json(tmp_path / name, content)
    with pytest.raises(ModelLoadError, match=cause):
        embedded(tmp_path)
