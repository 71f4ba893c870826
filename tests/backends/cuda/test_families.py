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
from tests.vision_checkpoints import (
    IMAGE_TOKEN,
    PLACEHOLDERS,
    VISION_FAMILIES,
    kind_of,
    random_image,
    save_vision_model,
    their_image_logprobs,
    vision_model,
)

PROMPT = np.random.default_rng(0).integers(3, 300, size=WINDOW + 5).tolist()
# The interpreter takes its time for each head and layer.
_FEW_HEADS = {"linear_num_value_heads": 2, "linear_num_key_heads": 1, "num_hidden_layers": 2}
_ONE_LAYER = {"num_hidden_layers": 1}
SMALLER = {
    "qwen3_5": {"text": _FEW_HEADS},
    "qwen3_5_moe": {"text": _FEW_HEADS},
    "gemma4_e": {"vision": _ONE_LAYER},
    "gemma4_moe": {
        "vision": _ONE_LAYER,
        "text": {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]},
    },
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_prompt_and_then_a_decode_in_graphs_give_transformers_logprobs(family, serve, tmp_path):
    # LongRoPE's frequencies follow the engine's context here, and the text's length there.
    changes = {"original_max_position_embeddings": 16} if family == "phi3" else {}
    if family in ("qwen3_5_moe", "qwen3_next"):
        changes = _FEW_HEADS
    theirs = reference_model(family, **changes)
    prompt = PROMPT if "sliding_window" in FAMILIES[family][1] else PROMPT[:20]
    llm = serve(save_model(theirs, tmp_path), max_num_batched_tokens=len(prompt))
    (output,) = llm.generate(prompt, greedy(2), use_tqdm=False)
    assert llm.capturer.num_replays == 2
    check(output, partial(their_logprobs, theirs))


@pytest.mark.parametrize(
    ("family", "dtype"),
    [("qwen3", torch.bfloat16), ("qwen3_5", torch.bfloat16), ("gpt2", torch.float16)],
)
def test_16_bits_cost_no_more_than_their_rounding(family, dtype, serve, tmp_path):
    theirs = reference_model(family, num_hidden_layers=2)
    llm = serve(save_model(theirs, tmp_path), dtype, max_num_batched_tokens=20)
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


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_an_image_and_then_a_graphs_decode_give_transformers_logprobs(family, serve, tmp_path):
    theirs = vision_model(family, **SMALLER.get(family, {}))
    llm = serve(
        save_vision_model(theirs, family, tmp_path), max_model_len=80, max_num_batched_tokens=80
    )
    # Qwen's need not resize it. Gemma 4 fills its tokens with any image, but least with this one.
    image = random_image(*(90, 5) if kind_of(family) == "gemma4" else (24, 16))
    text = f"the cat{PLACEHOLDERS[kind_of(family)]} is red"
    params = greedy(2, logit_bias={IMAGE_TOKEN: -100})  # transformers would look for a second image
    (output,) = llm.generate({"prompt": text, "multi_modal_data": {"image": image}}, params)
    assert llm.capturer.num_replays > 0
    check(output, lambda token_ids: their_image_logprobs(theirs, family, token_ids, [image]))
