"""The CUDA backend on two ranks: over NCCL on GPUs, and otherwise gloo and CPU tensors."""

from contextlib import closing

import numpy as np
import pytest

from ebbtide import LLM
from ebbtide.lora.locate import refer_to
from ebbtide.request import EngineRequest
from ebbtide.sampling_params import SamplingParams
from ebbtide.types.errors import SettingsError
from ebbtide.weights.files import locate_model
from tests.backends.cuda.conftest import quick_interpreter  # noqa: F401 (a fixture)
from tests.backends.cuda.stand_in import ON_GPU, gpu, stand_in  # noqa: F401 (fixtures)
from tests.engine.hosting import Driver
from tests.families import load_reference, reference_model, save_model
from tests.lora.test_against_peft import adapted, projections
from tests.models.comparing import their_logprobs
from tests.quantized_files import quantize
from tests.scores import read_scores

SMALL = {"max_num_seqs": 2, "max_num_batched_tokens": 8, "max_model_len": 16}
SMALL |= {"speculative_config": "off", "dtype": "float16"}
HEADS = {"num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 32}
MODELS = {
    "gpt2": HEADS,  # biases, and a tied head
    "mixtral": HEADS | {"num_key_value_heads": 1, "num_local_experts": 2},
    "qwen3": HEADS | {"num_key_value_heads": 2, "hidden_size": 64},  # quantised, and adapted
    # The ranks share one group of Mamba2's heads, and so its norm.
    "granite_hybrid": HEADS
    | {"num_hidden_layers": 2, "num_key_value_heads": 1, "num_local_experts": 2}
    | {"mamba_n_heads": 2, "mamba_d_head": 32, "mamba_expand": 2, "mamba_n_groups": 1},
}


@pytest.fixture
def two_gpus(monkeypatch, request):
    monkeypatch.setenv("STAND_IN_DEVICES", "2")
    if request.getfixturevalue("gpu").driver.count_devices() < 2:
        pytest.skip("needs two GPUs")


@pytest.mark.usefixtures("two_gpus", "frozen_heap")
@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
def test_two_ranks_score_and_draw_as_transformers_does(tiny_llama, tmp_path):
    driver = Driver(tiny_llama, "", device="cuda", tensor_parallel_size=2, num_threads=None)
    with closing(driver.host):
        for number, (family, changes) in enumerate(MODELS.items()):
            theirs = reference_model(family, num_heads=8, **changes)
            keywords = {"model": str(save_model(theirs, tmp_path / family)), **SMALL}
            if is_adapted := family == "qwen3":
                quantize(tmp_path / family, "gptq in order", tmp_path / "twin")
                theirs = load_reference(tmp_path / "twin")
                modules = [*projections(theirs), "lm_head", "embed_tokens"]
                theirs = adapted(theirs, tmp_path / "adapter", target_modules=modules)
            settings = driver.settings.for_another_model(keywords | {"enable_lora": is_adapted})
            driver.host.add_model(family, settings, locate_model(settings.model, with_weights=True))
            adapter = (
                refer_to("a", str(tmp_path / "adapter"), settings.model)[0] if is_adapted else None
            )
            prompt = [7, 280, 149, 150, 30]  # from both ranks' parts of the vocabulary
            params = SamplingParams(max_tokens=3, temperature=0, prompt_logprobs=0, ignore_eos=True)
            driver.host.add(
                family, EngineRequest(number, np.array(prompt, np.int32), params, adapter=adapter)
            )
            outputs = []
            while driver.host.has_work:
                outputs += driver.host.step()
            tokens = prompt + [int(token) for each in outputs for token in each.token_ids]
            expected = their_logprobs(theirs, tokens)
            (packed,) = (scores for each in outputs for scores in each.scores)
            scores = [score.logprob for score in read_scores(packed, params)]
            assert scores == pytest.approx(expected[range(4), prompt[1:]], abs=0.05)
            assert tokens[5:] == expected[4:].argmax(axis=1).tolist()
            driver.host.remove_model(family)


@pytest.mark.skipif(ON_GPU, reason="counts the stand-in's GPUs")
@pytest.mark.usefixtures("gpu")
def test_too_few_gpus_are_refused(tiny_llama):
    with pytest.raises(SettingsError, match=r"size of 2 needs as many GPUs.* has 1"):
        LLM(tiny_llama, device="cuda", tensor_parallel_size=2)
