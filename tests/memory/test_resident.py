"""The plan against resident memory, measured from outside the processes that it covers."""

import json
import subprocess
import sys
import textwrap

import numpy as np
import pytest

from benchmarks.memory_limit import flood
from ebbtide.types.sizes import MIB
from tests.checkpoints import copy_checkpoint, edit_json, read_tensors, write_tensors
from tests.engine.hosting import write_state_heavy_model
from tests.families import save_family

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs proportional set sizes")


@pytest.fixture(scope="module")
def thin_smol(smol_135m, tmp_path_factory):
    """SmolLM2's tokenizer and vocabulary over little arithmetic, with 16 KiB of KV a token."""
    folder = copy_checkpoint(smol_135m, tmp_path_factory.mktemp("thin"))
    heads = {"num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 128}
    sizes = {"hidden_size": 32, "intermediate_size": 8192, "num_hidden_layers": 4}
    edit_json(folder / "config.json", **heads, **sizes)
    return str(folder)


@pytest.fixture(scope="module")
def flooded(thin_smol):
    return flood(thin_smol, 160 * MIB, 36, 500, load_format="dummy", num_threads=1)


def in_new_process(code, model, load_format="dummy"):
    """Runs code that has `llm_of`, `resident` and `peak`, and returns the JSON that it prints."""
    prelude = f"""
        import json, os, re, time
        from ebbtide import LLM, SamplingParams
        from ebbtide.platform.system import proportional_bytes
        from ebbtide.sampling_params import StructuredOutputsParams
        def llm_of(**keywords):
            return LLM({model!r}, load_format={load_format!r}, num_threads=1, **keywords)
        def resident():
            return proportional_bytes(os.getpid())
        def peak():
            return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
    """
    script = textwrap.dedent(prelude) + textwrap.dedent(code)
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_a_flood_on_two_models_completes_within_the_limit(flooded):
    assert flooded.statuses == {200: 36}
    assert 0.7 * flooded.limit < flooded.peak <= flooded.limit


def test_the_plan_without_kv_is_within_a_tenth_of_the_worst_measured(flooded):
    assert flooded.planned_non_kv == pytest.approx(flooded.measured_non_kv, rel=0.1)


def test_memory_is_back_five_seconds_after_a_flood(flooded):
    assert flooded.after - flooded.before < 64 * MIB < flooded.peak - flooded.before


@pytest.mark.parametrize("architecture", ["LlamaForCausalLM", "SmolLM3ForCausalLM"])
def test_scoring_a_long_prompt_stays_within_the_limit(thin_smol, tmp_path, architecture):
    edit_json(copy_checkpoint(thin_smol, tmp_path) / "config.json", architectures=[architecture])
    # All the logits at once would be 790 MB.
    code = """
        llm = llm_of(memory_limit="310MiB", max_model_len=4096)
        params = SamplingParams(max_tokens=1, prompt_logprobs=5)
        prompt = {"prompt_token_ids": list(range(100, 4100))}
        (output,) = llm.generate(prompt, params, use_tqdm=False)
        print(json.dumps([len(output.prompt_logprobs), peak()]))
    """
    num_scored, peak = in_new_process(code, str(tmp_path))
    assert num_scored == 4000
    assert peak <= 310 * MIB


def test_the_limit_holds_while_a_draft_model_fills_every_step(thin_smol):
    code = f"""
        config = {{"model": {thin_smol!r}, "adaptive": False, "num_speculative_tokens": 7}}
        llm = llm_of(
            memory_limit="230MiB",
            max_model_len=256,
            max_num_batched_tokens=256,
            speculative_config=config,
        )
        prompts = [{{"prompt_token_ids": [100 + i] * 4}} for i in range(64)]
        llm.generate(prompts, SamplingParams(max_tokens=12, logprobs=5), use_tqdm=False)
        drafted = [each.value for each in llm.get_metrics() if each.name.endswith("draft_tokens")]
        print(json.dumps([*drafted, peak()]))
    """
    num_drafted, peak = in_new_process(code, thin_smol)
    assert num_drafted > 256
    assert 0.7 * 230 * MIB < peak <= 230 * MIB


def test_a_hybrid_keeps_32_conversations_within_the_limit_and_gives_the_memory_back(tmp_path):
    """Their checkpoints alone would take 200 MiB."""
    code = """
        llm = llm_of(memory_limit="200MiB", max_model_len=256, prefix_cache_ttl=5)
        before = resident()
        for length in (20, 60, 100):
            prompts = [{"prompt_token_ids": [10 + i] * length} for i in range(32)]
            llm.generate(prompts, SamplingParams(max_tokens=2), use_tqdm=False)
        deadline = time.monotonic() + 30
        while resident() - before > 40 << 20 and time.monotonic() < deadline:
            time.sleep(0.2)
        print(json.dumps([peak(), peak() - before, resident() - before]))
    """
    peak, during, after = in_new_process(code, str(write_state_heavy_model(tmp_path)))
    assert 0.7 * 200 * MIB < peak <= 200 * MIB
    assert after <= 40 * MIB < during


def test_a_table_of_per_layer_embeddings_that_is_larger_than_the_limit_is_read_within_it(tmp_path):
    """All its 160 MiB are read, and the prompts' KV is more than the cache holds."""
    save_family(tmp_path, "gemma4_e", hidden_size_per_layer_input=512, num_key_value_heads=7)
    tensors, vocab_size = read_tensors(tmp_path), 32_768
    for name in ("model.embed_tokens.weight", "model.embed_tokens_per_layer.weight"):
        tensors[name] = tensors[name][np.arange(vocab_size) % len(tensors[name])]
    write_tensors(tmp_path, tensors)
    sizes = dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), vocab_size)
    edit_json(tmp_path / "config.json", **sizes)
    code = """
        llm = llm_of(memory_limit="156MiB", max_num_batched_tokens=512)
        prompts = [{"prompt_token_ids": [*range(at, at + 512)]} for at in range(0, 32_768, 512)]
        llm.generate(prompts, SamplingParams(max_tokens=2), use_tqdm=False)
        print(json.dumps(peak()))
    """
    assert 0.7 * 156 * MIB < in_new_process(code, str(tmp_path), "auto") <= 156 * MIB


def test_an_idle_llm_gives_back_expired_prefixes_scratch_samplers_and_grammars(thin_smol):
    code = """
        llm = llm_of(prefix_cache_ttl=0.5)
        before = resident()
        prompts = [{"prompt_token_ids": [100 + i] * 200} for i in range(40)]
        llm.generate(prompts, SamplingParams(max_tokens=4), use_tqdm=False)
        biases = dict.fromkeys(range(49_000), 1.0)  # a copy for each choice: 48 MiB
        llm.generate("Hi", SamplingParams(n=128, max_tokens=1, logit_bias=biases), use_tqdm=False)
        regex = StructuredOutputsParams(regex="yes|no")  # the vocabulary's trees: 20 MiB
        llm.generate("Hi", SamplingParams(structured_outputs=regex), use_tqdm=False)
        during, deadline = resident(), time.monotonic() + 30
        while resident() - before > 32 << 20 and time.monotonic() < deadline:
            time.sleep(0.2)
        print(json.dumps([during - before, resident() - before]))
    """
    during, after = in_new_process(code, thin_smol)
    assert during > 100 * MIB
    assert after <= 32 * MIB
