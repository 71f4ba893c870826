"""Small pools, few slots and cached prefixes, through `LLM` and its settings: no answer changes."""

import pytest

from ebbtide import LLM, BeamSearchParams, InvalidRequestError, SamplingParams
from tests.checkpoints import TOKENIZER_SIZE
from tests.scheduler.toy import prompt


def ids(length, seed=0):
    return {"prompt_token_ids": prompt(length, seed, TOKENIZER_SIZE).tolist()}


def exactly(max_tokens, **fields):
    return SamplingParams(**{"temperature": 0, **fields}, max_tokens=max_tokens, ignore_eos=True)


def choices(llm, prompts, params):
    return [output.outputs for output in llm.generate(prompts, params, use_tqdm=False)]


def test_a_request_larger_than_the_pool_is_refused_or_cut_and_never_waits(tiny_llama, tiny):
    with LLM(tiny_llama, num_gpu_blocks_override=8) as small:
        with pytest.raises(InvalidRequestError, match=r"200 tokens.* 128"):
            small.generate(ids(200), exactly(1), use_tqdm=False)
        cut, short = choices(small, [ids(100), ids(5, 1)], exactly(100))
    assert [cut, short] == choices(tiny, [ids(100), ids(5, 1)], [exactly(28), exactly(100)])


@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"preemption_mode": "swap", "enable_prefix_caching": False},
        {"preemption_mode": "swap", "swap_space": 1e-5},
        {"num_lookahead_slots": 5, "num_scheduler_steps": 8, "multi_step_stream_outputs": False},
    ],
    ids=str,
)
def test_preempted_requests_give_the_text_of_a_roomy_run(tiny_llama, tiny, stats_of, keywords):
    prompts = [ids(20, index) for index in range(8)]
    params = [
        exactly(80, temperature=index % 2, seed=index, frequency_penalty=index % 3 / 2, logprobs=1)
        for index in range(8)
    ]
    with LLM(tiny_llama, num_gpu_blocks_override=16, **keywords) as small:
        assert choices(small, prompts, params) == choices(tiny, prompts, params)
        assert stats_of(small).num_preemptions > 0
        assert stats_of(small).kv_cache_usage == 0


def test_three_beams_or_choices_complete_in_one_slot(tiny_llama, tiny):
    three, search = exactly(9, n=3, temperature=1, seed=4), BeamSearchParams(3, 9)
    with LLM(tiny_llama, max_num_seqs=1) as narrow:
        assert choices(narrow, ids(40), three) == choices(tiny, ids(40), three)
        assert narrow.beam_search(ids(40), search) == tiny.beam_search(ids(40), search)


def test_a_cached_prompt_is_scored_at_every_position(tiny):
    first, second = (
        tiny.generate(ids(3 * 16 + 5), exactly(1, prompt_logprobs=1), use_tqdm=False)[0]
        for _ in range(2)
    )
    [unscored] = tiny.generate(ids(3 * 16 + 5), exactly(1), use_tqdm=False)
    assert unscored.num_cached_tokens == 48
    assert first.prompt_logprobs == second.prompt_logprobs
    assert all(second.prompt_logprobs[1:])
    assert len(second.prompt_logprobs) == 53
