import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from benchmarks.accuracy import measure
from ebbtide import LLM, SamplingParams
from tests.checkpoints import write_checkpoint

TEXT = " ".join(
    f"In {1700 + 13 * number} the harbour of {town} was rebuilt, and trade in {goods} grew."
    for number, (town, goods) in enumerate(
        (town, goods)
        for town in ("Leith", "Cádiz", "Bergen", "Genoa", "Riga")
        for goods in ("salt", "timber", "wool and wine", "dried fish")
    )
)


def test_a_real_model_is_as_close_to_fp32_as_bf16_allows(smol_135m):
    result = measure(str(smol_135m), TEXT, num_tokens=400, window=300)
    assert result.num_tokens == 400
    assert 0 < result.mean_kl < 0.0005
    assert result.agreement > 0.98


class Fp8Cache(DynamicCache):
    """E4M3 with the best scale that a calibration could find for each layer's keys and values."""

    def update(self, keys, values, *rest, **keywords):
        def rounded(states):
            scale = states.abs().max() / torch.finfo(torch.float8_e4m3fn).max
            return (states / scale).to(torch.float8_e4m3fn).float() * scale

        return super().update(rounded(keys), rounded(values), *rest, **keywords)


@torch.inference_mode()
def test_asking_for_an_fp8_cache_gives_one_of_8_bits_that_is_more_exact(smol_135m, caplog):
    tokens = AutoTokenizer.from_pretrained(smol_135m).encode(TEXT)[:200]
    reference = AutoModelForCausalLM.from_pretrained(smol_135m, dtype=torch.float32)

    def logprobs_with(cache):
        logits = reference(torch.tensor([tokens]), past_key_values=cache).logits[0, :-1]
        return logits.log_softmax(-1)[range(len(logits)), tokens[1:]]

    with LLM(smol_135m, kv_cache_dtype="fp8", max_model_len=256) as llm:
        params = SamplingParams(max_tokens=1, prompt_logprobs=0)
        (output,) = llm.generate({"prompt_token_ids": tokens}, params)
    pairs = zip(output.prompt_logprobs[1:], tokens[1:], strict=True)
    ours = torch.tensor([each[token].logprob for each, token in pairs])
    exact = logprobs_with(None)
    assert (ours - exact).abs().mean() < (logprobs_with(Fp8Cache()) - exact).abs().mean()
    assert "int8 in place of fp8" in caplog.text


def test_the_measure_sees_a_model_that_differs(tmp_path):
    # transformers' Mistral has no biases and drops them; Ebbtide follows the config.
    folder = write_checkpoint(tmp_path, sliding_window=37, mlp_bias=True)
    result = measure(str(folder), TEXT, num_tokens=100, window=100)
    assert result.mean_kl > 0.1
    assert result.agreement < 0.9
