"""Compares a model's logprobs, through `LLM`, with those of transformers in fp32."""

import numpy as np
import torch

from ebbtide import LLM, SamplingParams
from tests.checkpoints import TOKENIZER_SIZE
from tests.families import load_reference

# The mean error of a logprob. bf16 activations give about 0.01, and rounded weights about 0.02.
TOLERANCE = 0.04
PROMPT = np.random.default_rng(0).integers(3, TOKENIZER_SIZE, 90).tolist()


def their_logprobs(source, token_ids):
    """[len(token_ids) - 1, vocabulary] scores for all but the first token, by folder or model."""
    model = source if isinstance(source, torch.nn.Module) else load_reference(source)
    with torch.no_grad():
        logits = model(torch.tensor([token_ids]), use_cache=False).logits[0, :-1]
    return logits.log_softmax(-1).numpy()


def our_logprobs(folder, prompt, *, top, new_tokens, **settings):
    """Returns all the token ids, and for each but the first a dict of the `top` logprobs."""
    params = SamplingParams(
        max_tokens=new_tokens, seed=0, ignore_eos=True, logprobs=top, prompt_logprobs=top
    )
    with LLM(str(folder), max_logprobs=top, **settings) as llm:
        (result,) = llm.generate([{"prompt_token_ids": prompt}], params, use_tqdm=False)
    (output,) = result.outputs
    return [*prompt, *output.token_ids], [*result.prompt_logprobs[1:], *output.logprobs]


def errors(ours, theirs):
    """The mean error at each position."""
    means = []
    for entries, row in zip(ours, theirs, strict=True):
        logprobs = np.array([entry.logprob for entry in entries.values()], row.dtype)
        means.append(np.abs(logprobs - row[list(entries)]).mean())
    return np.array(means)


def run_in_chunks(folder, **settings):
    """Prefills in three chunks, then decodes."""
    settings = {"max_num_batched_tokens": 32, "max_num_seqs": 4, **settings}
    return our_logprobs(folder, PROMPT, top=TOKENIZER_SIZE, new_tokens=30, **settings)


def run_and_compare(folder, **settings):
    token_ids, ours = run_in_chunks(folder, **settings)
    error = errors(ours, their_logprobs(folder, token_ids))
    prefill, decode = error[: len(PROMPT)], error[len(PROMPT) :]
    assert prefill.mean() < TOLERANCE
    assert decode.mean() < TOLERANCE
    assert error.max() < 4 * TOLERANCE
    return token_ids, ours


def assert_unlike(folder, token_ids, ours):
    assert errors(ours, their_logprobs(folder, token_ids)).mean() > 2 * TOLERANCE
