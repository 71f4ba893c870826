"""Speculation as a user meets it: through `LLM` and a host, with real runners and memory."""

import json

import pytest

from ebbtide import LLM, SamplingParams
from ebbtide.types.errors import SettingsError
from ebbtide.types.sizes import MIB
from tests.checkpoints import TOKENIZER_SIZE, write_checkpoint
from tests.engine.hosting import Driver, write_kv_heavy_model

PROMPT = " red green blue" * 8 + " red"
SMALL = {"max_model_len": 256, "max_num_seqs": 8, "num_threads": 1}


def drafted_by(folder, **keys):
    return {"model": str(folder), "num_speculative_tokens": 4, "adaptive": False, **keys}


def counts(llm):
    metrics = {
        metric.name.removeprefix("vllm:spec_decode_num_"): metric for metric in llm.get_metrics()
    }
    assert sum(metrics["accepted_tokens_per_pos"].values) == metrics["accepted_tokens"].value
    return metrics["accepted_tokens"].value, metrics["draft_tokens"].value


def answers(llm, prompt=PROMPT, **params):
    params = SamplingParams(**{"max_tokens": 30, "seed": 1, "logprobs": 2} | params)
    return llm.generate(prompt, params, use_tqdm=False)[0].outputs


@pytest.fixture(scope="module")
def plain(tiny_llama):
    with LLM(tiny_llama, speculative_config="off", **SMALL) as llm:
        yield llm
        assert counts(llm) == (0, 0)


@pytest.mark.parametrize("method", ["ngram", "draft_model"])
def test_text_stops_and_logprobs_are_those_of_a_plain_run(plain, tiny_llama, method):
    config = {"prompt_lookup_min": 1, "adaptive": False}
    few = {"allowed_token_ids": plain.get_tokenizer().encode(" red green blue")}
    cases = [
        {"temperature": 0, **few},
        {"n": 2, "max_tokens": 9, "ignore_eos": True},
        {"stop": ["ed bl", "ue gr"], "min_tokens": 7, **few},
        {"bad_words": ["red blue"], "repetition_penalty": 1.2, "logit_bias": {5: 3.0}, **few},
    ]
    config = config if method == "ngram" else drafted_by(tiny_llama)
    with LLM(tiny_llama, speculative_config=config, **SMALL) as llm:
        for case in cases:
            assert answers(llm, **case) == answers(plain, **case)
        accepted, _ = counts(llm)
        llm.sleep()
        assert sum(llm._client.call("stats").models[str(tiny_llama)].memory.values()) == 0
        llm.wake_up()
        assert answers(llm, **cases[0]) == answers(plain, **cases[0])
        assert counts(llm)[0] > accepted > 0


def test_by_default_a_real_model_that_repeats_itself_takes_few_steps(smol, stats_of):
    before = stats_of(smol).num_steps
    (output,) = answers(smol, "red green blue " * 8 + "red", temperature=0, max_tokens=24)
    assert output.text == " green blue red" * 8
    assert stats_of(smol).num_steps - before < 24


def test_a_draft_with_another_vocabulary_is_refused_by_name(tiny_llama, smol_135m, tmp_path):
    with pytest.raises(SettingsError, match=f"draft model {smol_135m} .* 49,152 tokens, not 300"):
        LLM(tiny_llama, speculative_config=drafted_by(smol_135m))
    file = write_checkpoint(tmp_path) / "tokenizer.json"
    content = json.loads(file.read_text())
    vocab = content["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    file.write_text(json.dumps(content))
    with pytest.raises(SettingsError, match=r"another vocabulary .* is 'b', not 'a'"):
        LLM(tiny_llama, speculative_config=drafted_by(tmp_path))


def test_embeddings_may_differ_by_padding_and_contexts_in_length(tmp_path):
    padded = write_checkpoint(tmp_path / "padded", vocab_size=TOKENIZER_SIZE + 20)
    short = write_checkpoint(tmp_path / "short", max_position_embeddings=40)
    in_padding = {"prompt_token_ids": [5, TOKENIZER_SIZE + 3, 6]}
    with (
        LLM(padded, speculative_config="off", **SMALL) as alone,
        LLM(padded, speculative_config=drafted_by(short), **SMALL) as llm,
    ):
        assert answers(llm, in_padding) == answers(alone, in_padding)
        assert counts(llm) == (0, 0)
        assert answers(llm, ignore_eos=True) == answers(alone, ignore_eos=True)
        assert counts(llm)[1] > 0


@pytest.mark.parametrize("options", [{}, {"preemption_mode": "swap"}, {"elastic_kv": False}])
def test_two_drafting_models_share_a_tight_limit(tmp_path, options):
    folder = write_kv_heavy_model(tmp_path)
    options = {"max_model_len": 200, "memory_limit": "1GiB", **options}
    if "elastic_kv" in options:
        options["kv_cache_memory_bytes"] = 10 * MIB
    tokens = []
    for config in ("off", drafted_by(folder)):
        driver = Driver(folder, "ab", speculative_config=config, **options)
        try:
            if "elastic_kv" not in options:
                driver.leave_for_kv(12 * MIB)
            for index in range(8):
                driver.add("ab"[index % 2], 100, 40, prompt_seed=index)
            driver.run()
            tokens.append(driver.tokens)
            model, table = driver.model(), driver.host.plan.table()
        finally:
            driver.host.close()
    assert tokens[0] == tokens[1]
    assert model.engine.drafts.num_accepted_tokens > 0
    assert model.kv_pages["live"] == 0
    assert sum(line.split()[0] == "Draft" for line in table) == 4
