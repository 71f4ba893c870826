"""Presets in a running engine."""

import json

import numpy as np

from ebbtide import LLM, SamplingParams
from ebbtide.bench.data.datasets import SampleRequest
from ebbtide.bench.serve.load import Target, run_load
from ebbtide.bench.serve.local_server import local_server


def test_presets_change_the_steps_and_no_answer(tiny_llama):
    random = np.random.default_rng(0)
    lengths = [900, 700, 500, *[3] * 150]
    prompts = [{"prompt_token_ids": random.integers(3, 300, size).tolist()} for size in lengths]
    params = [
        SamplingParams(max_tokens=12, seed=index, temperature=index % 2, logprobs=1)
        for index in range(len(prompts))
    ]
    answers, sizes = [], []
    for preset in (None, "latency", "throughput", "offline"):
        with LLM(tiny_llama, preset=preset, memory_limit="4GiB") as llm:
            choices = [each.outputs[0] for each in llm.generate(prompts, params, use_tqdm=False)]
            answers.append([(each.token_ids, each.text, each.logprobs) for each in choices])
            assert llm.settings["preset"] == preset
            sizes.append(llm.settings["max_num_seqs"])
            assert llm._model.limits.max_num_seqs == sizes[-1]
    assert all(each == answers[0] for each in answers)
    assert sizes[0] == 128 < sizes[-1]


def test_a_keyword_wins_even_at_its_default(tiny_llama):
    with LLM(tiny_llama, preset="offline", max_num_seqs=128, hf_token="secret") as llm:
        assert llm.settings["max_num_seqs"] == 128
        assert llm.settings["num_scheduler_steps"] == 8
        assert "hf_token" not in llm.settings


def test_a_server_gathers_chunks_only_for_the_model_with_the_preset(tiny_llama):
    models = [
        {"model": str(tiny_llama), "served_model_name": "quick", "preset": "throughput"},
        {"model": str(tiny_llama), "served_model_name": "plain"},
    ]
    with local_server(models, speculative_config="off") as server:
        target = Target(server.address, "quick", extra_body={"ignore_eos": True, "seed": 0})
        (outcome,) = run_load(target, [SampleRequest("Hello", 1, 400)]).outcomes
        info = json.loads(server.request("GET", "/server_info").body)["models"]
    assert outcome.output_tokens == 400
    assert len(outcome.itls) <= 400 // 8 + 1
    assert info["quick"]["stream_interval"] == 8
    assert "stream_interval" not in info["plain"]
    assert info["plain"]["max_num_batched_tokens"] == 2048
