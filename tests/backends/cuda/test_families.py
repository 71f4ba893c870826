"""Every family through the whole engine on the CUDA backend, against transformers."""

from functools import partial

import numpy as np
import pytest
import torch

from ebbtide import PoolingParams
from tests.backends.cuda.rig import TOLERANCE
from tests.backends.cuda.served import check, errors_of, greedy
from tests.families import FAMILIES, WINDOW, reference_model, save_model
from tests.models.comparing import their_logprobs
from tests.models.pooling import running as pooling

PROMPT = np.random.default_rng(0).integers(3, 300, size=WINDOW + 5).tolist()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_prompt_and_then_a_decode_in_graphs_give_transformers_logprobs(family, serve, tmp_path):
    # LongRoPE's frequencies follow the engine's context here, and the text's length there.
    changes = {"original_max_position_embeddings": 16} if family == "phi3" else {}
    theirs = reference_model(family, **changes)
    llm = serve(save_model(theirs, tmp_path), max_num_batched_tokens=len(PROMPT))
    (output,) = llm.generate(PROMPT, greedy(2), use_tqdm=False)
    assert llm.capturer.num_replays == 2
    check(output, partial(their_logprobs, theirs))


@pytest.mark.parametrize(
    ("family", "dtype"),
    [("qwen3", torch.bfloat16), ("qwen3_5", torch.bfloat16), ("gpt2", torch.float16)],
)
def test_16_bits_cost_no_more_than_their_rounding(family, dtype, serve, tmp_path):
    theirs = reference_model(family)
    llm = serve(save_model(theirs, tmp_path), dtype)
    (output,) = llm.generate(PROMPT[:20], greedy(2), use_tqdm=False)
    assert errors_of(output, partial(their_logprobs, theirs)).mean() < 16 * torch.finfo(dtype).eps


@pytest.mark.parametrize("family", pooling.FAMILIES)
def test_a_pooling_model_gives_transformers_states(family, serve, tmp_path):
    theirs, inputs = pooling.save_family(tmp_path, family), pooling.some_inputs((2, 26))
    with torch.no_grad():
        expected = [theirs(torch.tensor(each[None]).long())[0][0] for each in inputs]
    llm = serve(tmp_path, skip_tokenizer_init=True, max_num_seqs=2, runner="pooling")
    prompts = [{"prompt_token_ids": each.tolist()} for each in inputs]
    params = PoolingParams(use_activation=False)
    outputs = llm.encode(prompts, params, pooling_task="token_embed", use_tqdm=False)
    ours = np.concatenate([np.asarray(each.outputs.data) for each in outputs])
    assert pooling.error_of(ours, np.concatenate(expected)) < TOLERANCE / 4
