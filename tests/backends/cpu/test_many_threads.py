"""Rows so wide that threads share a panel, a row's rounding, its experts' sum and its draw."""

import contextlib
import json

import numpy as np
import pytest

from ebbtide import LLM
from ebbtide.backends.cpu import threads
from ebbtide.backends.cpu.runner import CpuRunner, StepShape
from ebbtide.backends.cpu.standalone import Chunk, Rig
from ebbtide.backends.cpu.threads import ThreadPool
from ebbtide.config.model import ModelSettings
from ebbtide.models.build import build_model
from ebbtide.types.errors import SettingsError
from ebbtide.types.step import SamplerSpec
from ebbtide.weights.files import locate_model
from tests.checkpoints import write_checkpoint
from tests.gguf_files import Type, convert

PROMPT = 270  # two spans of attention
CHUNKS = [(0, PROMPT), (PROMPT, 1), (PROMPT + 1, 4), (PROMPT + 5, 9), (PROMPT + 14, 1)]
SAMPLER = SamplerSpec(prompt_len=PROMPT, seed=3, temperature=1.5, top_k=900, top_p=0.9)
WIDE = {"hidden_size": 256, "intermediate_size": 6400, "num_key_value_heads": 4}
HYBRID_MOE = {
    "model_type": "qwen3_next",
    "architectures": ["Qwen3NextForCausalLM"],
    "hidden_size": 576,
    "vocab_size": 5000,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_attention_heads": 4,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "num_experts": 6,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 544,
    "shared_expert_intermediate_size": 96,
}


def answers(model, quantization, pool):
    """Each chunk's last logits, and its draw with the logprobs."""
    with contextlib.closing(pool):
        runner = CpuRunner(model, pool, StepShape(PROMPT, 1, 16, 5), quantization)
        rig = Rig(runner, num_slots=1, block_size=16, context=sum(CHUNKS[-1]))
        rig.tables.tokens[:] = np.random.default_rng(0).integers(200, size=rig.tables.tokens.shape)
        found = []
        for start, length in CHUNKS:
            batch = rig.batch([Chunk(0, start, length)], SAMPLER, num_top=5)
            found.append(runner.logits_of(batch))
            runner.submit(batch)
            drawn = runner.collect()
            found += [drawn.token_ids, drawn.ranks, drawn.top_token_ids, drawn.top_logprobs]
        return found


def check_thread_counts(settings):
    model = build_model(locate_model(settings, with_weights=True), settings)
    expected = answers(model, settings.rounding, ThreadPool(1))
    assert np.isfinite(expected[0]).all()
    assert expected[0].std() > 0
    for pool in (ThreadPool(2), ThreadPool(23, nodes=[0] * 9 + [1] * 14), ThreadPool(128)):
        for ours, theirs in zip(answers(model, settings.rounding, pool), expected, strict=True):
            np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
def test_a_hybrid_with_experts_answers_alike_on_any_number_of_threads(tmp_path, quantization):
    (tmp_path / "config.json").write_text(json.dumps(HYBRID_MOE))
    check_thread_counts(
        ModelSettings(str(tmp_path), load_format="dummy", quantization=quantization)
    )


def test_float16_answers_alike_on_any_number_of_threads(tmp_path):
    write_checkpoint(tmp_path, **WIDE, num_hidden_layers=1, dtype="float16")
    check_thread_counts(ModelSettings(str(tmp_path), dtype="float16"))


@pytest.mark.parametrize("kind", [Type.Q4_0, Type.Q5_1, Type.Q2_K, Type.Q3_K, Type.IQ4_XS])
def test_stored_groups_answer_alike_on_any_number_of_threads(tmp_path, kind):
    path = convert(write_checkpoint(tmp_path, **WIDE), tmp_path / "model.gguf", kind)
    check_thread_counts(ModelSettings(str(path)))


def test_threads_that_the_system_refuses_get_an_error_with_the_remedy(tiny_llama, monkeypatch):
    def refuse(*arguments):
        raise RuntimeError("Resource temporarily unavailable")

    monkeypatch.setattr(threads, "ThreadPool", refuse)
    with pytest.raises(SettingsError, match=r"refuses to start 900 threads .* Lower --num-threads"):
        LLM(tiny_llama, device="cpu", num_threads=900)
