"""GPT-2 on its real weights: fp32 Conv1D matrices with no prefix, and 1,024 learned positions."""

from pydoc_data.topics import topics

from transformers import AutoTokenizer

from ebbtide import LLM, SamplingParams
from tests.families import load_reference
from tests.models.comparing import errors, their_logprobs

TEXT = (
    "The tide went out at dawn, and the boats lay on their sides in the mud. By noon the water had "
    "come back, lifting them one by one, and the harbour master wrote the height in his book:"
)


def test_prefill_and_decode_give_transformers_logprobs(gpt2):
    params = SamplingParams(temperature=0, max_tokens=10, logprobs=5, prompt_logprobs=5)
    with LLM(gpt2) as llm:
        [result] = llm.generate(TEXT, params, use_tqdm=False)
    [output] = result.outputs
    assert result.prompt_token_ids == AutoTokenizer.from_pretrained(gpt2).encode(TEXT)
    token_ids = [*result.prompt_token_ids, *output.token_ids]
    ours = [*result.prompt_logprobs[1:], *output.logprobs]
    assert errors(ours, their_logprobs(load_reference(gpt2), token_ids)).mean() < 0.02


def test_by_default_the_best_token_is_that_of_float32_at_99_positions_in_100(gpt2):
    """On prose from Python's language reference."""
    text = " ".join(topics["execmodel"].split())
    token_ids = AutoTokenizer.from_pretrained(gpt2).encode(text, truncation=True)
    with LLM(gpt2) as llm:
        params = SamplingParams(max_tokens=1, prompt_logprobs=1)
        [result] = llm.generate({"prompt_token_ids": token_ids[:-1]}, params, use_tqdm=False)
    ours = [min(each, key=lambda token: each[token].rank) for each in result.prompt_logprobs[1:]]
    theirs = their_logprobs(load_reference(gpt2), token_ids[:-1]).argmax(axis=1)
    assert len(ours) > 1000
    assert (theirs == ours).mean() >= 0.99
