"""Beam search on SmolLM2-135M, against transformers' search over the same logprobs."""

import functools

import numpy as np
import pytest

from ebbtide import BeamSearchParams, SamplingParams
from tests.scheduler.beam_oracle import transformers_beams
from tests.scheduler.toy import request

END_TOKEN, VOCAB_SIZE = 2, 49_152
WIDTH, MAX_TOKENS = 4, 10
STORY = "The tide went out and the boats lay on the mud. " * 25 + "At last the old fisherman"


@functools.cache
def logprobs_after(llm, tokens):
    """The best tokens' own, with the rest of the probability spread evenly over the others."""
    params = SamplingParams(temperature=0, max_tokens=1, logprobs=20)
    [output] = llm.generate(list(tokens), params, use_tqdm=False)
    best = {token: entry.logprob for token, entry in output.outputs[0].logprobs[0].items()}
    rest = max(1 - np.exp(list(best.values())).sum(), 1e-12) / (VOCAB_SIZE - len(best))
    logprobs = np.full(VOCAB_SIZE, np.log(rest), np.float32)
    logprobs[list(best)] = list(best.values())
    return logprobs


@pytest.mark.parametrize("stop", [None, "."])
def test_beams_after_a_long_prompt_rank_by_their_own_length(smol, stop):
    tokenizer = smol.get_tokenizer()
    prompt = tokenizer.encode(STORY)[-300:]
    assert len(prompt) == 300
    is_over = stop and (lambda tokens: stop in tokenizer.decode(tokens))
    found = {}
    for penalty in (0.0, 2.0):
        params = BeamSearchParams(WIDTH, MAX_TOKENS, length_penalty=penalty, stop=stop)
        [output] = smol.beam_search([prompt], params)
        found[penalty] = [beam.tokens[len(prompt) :] for beam in output.sequences]
        search = request(
            0, prompt, eos=(END_TOKEN,), max_tokens=MAX_TOKENS, n=WIDTH, beam=(WIDTH, penalty)
        )
        logprobs = functools.partial(logprobs_after, smol)
        assert found[penalty] == transformers_beams(search, logprobs, VOCAB_SIZE, is_over)[0]
    if stop:
        assert len(found[0.0][0]) < len(found[2.0][0])
