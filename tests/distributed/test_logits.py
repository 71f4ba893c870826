"""The logits of split models, against transformers and against one rank."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from benchmarks.tensor_parallel import Ranks, mean_kl
from ebbtide.backends.cpu import packing
from ebbtide.backends.cpu.runner import CpuRunner
from ebbtide.backends.cpu.threads import ThreadPool
from ebbtide.backends.interface import StepShape
from ebbtide.config.model import ModelSettings
from ebbtide.distributed.sharding import shard_model
from ebbtide.models.build import build_model, fetch_model
from tests.checkpoints import TOKENIZER_SIZE, write_checkpoint
from tests.families import FAMILIES, family_config, reference_model, save_family, save_model
from tests.gguf_files import convert
from tests.models.comparing import TOLERANCE
from tests.models.ties import logprobs_with_our_ties

TOKENS = np.random.default_rng(0).integers(3, TOKENIZER_SIZE, 150).tolist()


@pytest.fixture(scope="module")
def ranks():
    """By size. Each is started when it is first asked for."""
    started = {}
    yield lambda size: started.get(size) or started.setdefault(size, Ranks(size))
    for each in started.values():
        each.close()


def assert_close(split, whole):
    # A sum in another order now and then rounds a key or a value the other way.
    assert np.abs(split - whole).mean() < TOLERANCE / 4


@pytest.mark.parametrize("family", FAMILIES)
def test_two_ranks_give_the_logprobs_of_one_and_of_transformers(ranks, family, tmp_path):
    # LongRoPE's frequencies follow the engine's context here, and the text's length there.
    changes = {"original_max_position_embeddings": 16} if family == "phi3" else {}
    changes |= {"attention_bias": True, "mlp_bias": True} if family == "llama" else {}
    if family == "gemma4_e":  # as few layers as share both kinds of KV: each adds to the rounding
        changes = {
            "num_hidden_layers": 4,
            "layer_types": 2 * FAMILIES[family][1]["layer_types"][1:3],
        }
    theirs = reference_model(family, num_heads=8, **changes)
    folder = save_model(theirs, tmp_path)
    split = ranks(2).logprobs(folder, TOKENS, chunk=149)
    assert_close(split, ranks(1).logprobs(folder, TOKENS))

    def errors_from(logprobs):
        return np.abs(split[:-1] - logprobs).mean(axis=1)

    assert errors_from(logprobs_with_our_ties(theirs, TOKENS, errors_from)).mean() < TOLERANCE


@pytest.mark.parametrize("family", FAMILIES)
def test_each_of_two_ranks_holds_about_half_the_weights(family, tmp_path):
    # Deep, since weights take whole huge pages.
    family_config(family, num_heads=8, num_hidden_layers=120).save_pretrained(tmp_path)
    settings = ModelSettings(str(tmp_path), load_format="dummy")
    model = build_model(fetch_model(settings), settings)
    whole, *parts = (
        CpuRunner(each, ThreadPool(1), StepShape(16, 1, 16, 0)).weight_bytes
        for each in (model, shard_model(model, 0, 2), shard_model(model, 1, 2))
    )
    assert parts == pytest.approx([whole / 2] * 2, rel=0.15)


def test_four_ranks_repeat_kv_heads_and_add_up_in_one_order_for_any_number_of_rows(ranks, tmp_path):
    """All the rows are added up in two rounds, and a few in one. No width is a round number."""
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 16}
    folder = write_checkpoint(tmp_path, hidden_size=120, intermediate_size=150, **heads)
    split = ranks(4).logprobs(folder, TOKENS)
    assert np.array_equal(split, ranks(4).logprobs(folder, TOKENS, chunk=13))
    assert_close(split, ranks(1).logprobs(folder, TOKENS))


def test_rows_that_do_not_fit_in_one_exchange_go_in_several(ranks, tmp_path):
    shape = {"hidden_size": 2048, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 16}
    folder = write_checkpoint(tmp_path, num_attention_heads=4, num_key_value_heads=4, **shape)
    tokens, sizes = TOKENS * 4, {"hf_overrides": {"max_position_embeddings": 600}}
    whole = ranks(1).logprobs(folder, tokens, **sizes)
    for size in (2, 4):
        assert_close(ranks(size).logprobs(folder, tokens, **sizes), whole)
    many = {"load_format": "dummy", "hf_overrides": {"vocab_size": 40_001, "hidden_size": 32}}
    assert_close(*(ranks(size).logprobs(folder, TOKENS[:90], **many) for size in (2, 1)))


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
@pytest.mark.parametrize(
    "options",
    [{"quantization": "int8"}, {"quantization": "int4"}, {"kv_cache_dtype": "int8"}],
    ids=str,
)
def test_integer_formats_lose_no_more_when_split(ranks, family, options, tmp_path):
    folder = save_family(tmp_path, family, num_heads=8)
    exact = ranks(1).logprobs(folder, TOKENS)

    def loss(size):
        """The median, since a token whose experts were nearly tied may get others."""
        rounded = ranks(size).logprobs(folder, TOKENS, **options)
        return np.median((np.exp(exact) * (exact - rounded)).sum(axis=1))

    assert 0.5 < loss(2) / loss(1) < 1.2


@pytest.mark.parametrize(
    "stored",
    [Type.Q8_0, Type.Q4_1, Type.Q4_K, Type.Q6_K, Type.Q2_K, Type.Q3_K, Type.IQ4_XS],
    ids=str,
)
def test_a_gguf_files_blocks_are_cut_between_their_groups(ranks, stored, tmp_path):
    """Each rank has half a block of a K-quant."""
    source = save_family(tmp_path / "source", "llama", num_heads=8, hidden_size=256)
    path = convert(source, tmp_path / "model.gguf", stored)
    whole, split = (ranks(size).logprobs(path, TOKENS) for size in (1, 2))
    assert mean_kl(whole, split) < 0.01


def test_each_rank_keeps_its_own_quantized_weights(ranks, tmp_path, monkeypatch):
    """Their shapes are the same, so under one name rank 1 would get the weights of rank 0."""
    folder = save_family(tmp_path / "model", "qwen3", num_heads=8, vocab_size=512)
    options = {"quantization": "int8", "quantization_cache_dir": str(tmp_path / "kept")}
    monkeypatch.setattr(packing, "SLOW_SECONDS", 0)
    first = ranks(2).logprobs(folder, TOKENS, **options)
    assert len(list((tmp_path / "kept").iterdir())) == 1  # rank 1 was not slow
    assert np.array_equal(ranks(2).logprobs(folder, TOKENS, **options), first)


def test_heads_that_a_gguf_file_has_reordered_are_split_too(ranks, tmp_path):
    source = save_family(tmp_path / "source", "qwen3_5", num_heads=8)
    path = convert(source, tmp_path / "m.gguf", Type.Q5_1)
    split, whole = (ranks(size).logprobs(path, TOKENS) for size in (2, 1))
    assert mean_kl(whole, split) < mean_kl(ranks(1).logprobs(source, TOKENS), whole) / 10
