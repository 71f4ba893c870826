"""What `LLM` returns and refuses, on a tiny random model."""

import io
import itertools
import json
import math
import tomllib
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from tqdm import tqdm

import ebbtide
from ebbtide import LLM, BeamSearchParams, InvalidRequestError, SamplingParams, TokensPrompt
from tests.checkpoints import (
    CHAT_TEMPLATE,
    END_TOKEN,
    TOKENIZER_SIZE,
    edit_json,
    write_checkpoint,
)

GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
HELLO = [{"role": "user", "content": "Hello"}]


def ids_of(outputs):
    return [output.outputs[0].token_ids for output in outputs]


def test_every_public_name_can_be_imported_and_the_version_is_the_projects():
    from ebbtide.inputs import TextPrompt
    from ebbtide.logprobs import Logprob
    from ebbtide.outputs import RequestOutput
    from ebbtide.sampling_params import RequestOutputKind

    exported = [getattr(ebbtide, name) for name in ebbtide.__all__]
    assert all(one in exported for one in (TextPrompt, Logprob, RequestOutput, RequestOutputKind))
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert ebbtide.__version__ == project["version"]


def test_all_forms_of_a_prompt_give_the_same_answer(tiny):
    token_ids = tiny.get_tokenizer().encode("the red cat")
    forms = ["the red cat", {"prompt": "the red cat"}, TokensPrompt(prompt_token_ids=token_ids)]
    forms.append(token_ids)
    together = tiny.generate(forms, GREEDY, use_tqdm=False)
    alone = [tiny.generate(form, GREEDY, use_tqdm=False)[0] for form in forms]
    assert ids_of(together + alone) == [together[0].outputs[0].token_ids] * 8
    assert [output.prompt for output in together] == ["the red cat"] * 2 + [None] * 2
    assert all(output.finished and output.prompt_token_ids == token_ids for output in together)
    assert len({output.request_id for output in together + alone}) == 8
    assert tiny.generate([], use_tqdm=False) == []


def test_outputs_come_in_the_order_of_the_prompts_with_their_metrics(tiny):
    settings = [SamplingParams(max_tokens=count, ignore_eos=True) for count in (9, 2, 5)]
    outputs = tiny.generate(["a", "b", "c"], settings, use_tqdm=False)
    assert list(map(len, ids_of(outputs))) == [9, 2, 5]
    metrics = outputs[0].metrics
    assert metrics.queued_ts <= metrics.scheduled_ts <= metrics.first_token_ts
    assert metrics.first_token_ts <= metrics.last_token_ts
    assert metrics.num_generation_tokens == 9


@pytest.mark.parametrize("prompts", ["", [[]], {"prompt_token_ids": []}, ["hi", ""]])
def test_an_empty_prompt_is_refused_and_nothing_is_queued(tiny, stats_of, prompts):
    before = stats_of(tiny).num_steps
    with pytest.raises(InvalidRequestError, match="prompt is empty"):
        tiny.generate(prompts)
    assert stats_of(tiny).num_steps == before


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"sampling_params": [GREEDY]}, "1 entries for 2 prompts"),
        ({"sampling_params": {"temperature": 0}}, "must be a SamplingParams"),
        ({"priority": "high"}, "priority"),
        ({"lora_request": object()}, "lora_request"),
        ({"tokenization_kwargs": {"padding": True}}, "padding"),
        ({"tokenization_kwargs": {"max_length": 5}}, "needs truncation"),
        ({"sampling_params": [GREEDY, SamplingParams(logprobs=21)]}, "index 1.*logprobs"),
    ],
)
def test_wrong_arguments_are_refused_by_name(tiny, keywords, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        tiny.generate(["a", "b"], **keywords)


def test_a_prompt_as_long_as_the_context_can_be_scored(tiny):
    def run(length, max_tokens):
        params = SamplingParams(max_tokens=max_tokens, prompt_logprobs=1, logprobs=1)
        [output] = tiny.generate([7] * length, params, use_tqdm=False)
        assert len(output.prompt_logprobs) == length
        return len(output.outputs[0].token_ids)

    assert [run(1023, 0), run(1023, 1), run(1024, 0), run(1024, 1), run(1, 0)] == [0, 1, 0, 0, 0]
    with pytest.raises(InvalidRequestError, match=r"1,025 tokens.*1,024 tokens"):
        run(1025, 0)


@pytest.mark.parametrize("max_tokens", [None, 10**9])
def test_output_ends_with_the_context(tiny, max_tokens):
    params = SamplingParams(max_tokens=max_tokens, ignore_eos=True)
    [choice] = tiny.generate([7] * 1020, params, use_tqdm=False)[0].outputs
    assert (len(choice.token_ids), choice.finish_reason) == (4, "length")


def test_every_way_to_truncate_keep_the_end_of_the_prompt(tiny):
    prompt = [7] * 2000 + [8, 9]
    by_params = tiny.generate(prompt, SamplingParams(truncate_prompt_tokens=2), use_tqdm=False)
    by_keyword = tiny.generate(prompt, tokenization_kwargs={"truncate_prompt_tokens": 2})
    assert by_params[0].prompt_token_ids == by_keyword[0].prompt_token_ids == [8, 9]
    as_transformers = {"truncation": True, "max_length": 2}
    assert tiny.generate(prompt, tokenization_kwargs=as_transformers)[0].prompt_token_ids == [8, 9]


def test_a_prompt_truncated_to_fit_can_still_be_continued(tiny):
    params = SamplingParams(truncate_prompt_tokens=-1, max_tokens=4, ignore_eos=True)
    [output] = tiny.generate([7] * 2000, params, use_tqdm=False)
    assert (len(output.prompt_token_ids), len(output.outputs[0].token_ids)) == (1020, 4)


def test_settings_that_a_batch_shares_are_checked_and_held_once(tiny):
    params = SamplingParams(allowed_token_ids=range(200), bad_words=["red"], max_tokens=100)
    jobs = tiny._prepare([[5], [5] * 1000], params)
    short, long = (job.state.request for job in jobs)
    assert short.params.allowed_token_ids is long.params.allowed_token_ids
    assert short.bad_word_token_ids is long.bad_word_token_ids
    assert (short.params.max_tokens, long.params.max_tokens) == (100, 24)


def test_columns_of_a_data_frame_serve_as_lists(tiny):
    parts = np.array([{"type": "text", "text": "Hello"}])
    column = np.empty(2, object)
    column[:] = np.array(HELLO * 2), np.array([{"role": "user", "content": parts}])
    outputs = tiny.chat(column, GREEDY, False, priority=np.zeros(2, int), lora_request=[None] * 2)
    assert ids_of(outputs) == ids_of(tiny.chat([HELLO * 2, HELLO], GREEDY, False))


def test_outputs_can_be_saved_through_their_attributes(tiny):
    [output] = tiny.generate("a", GREEDY, use_tqdm=False)
    saved = json.loads(json.dumps(output, default=vars))
    assert saved["outputs"][0]["token_ids"] == output.outputs[0].token_ids


def test_ids_that_the_tokenizer_lacks_are_never_drawn(tmp_path):
    with LLM(write_checkpoint(tmp_path, vocab_size=TOKENIZER_SIZE + 64)) as llm:
        params = SamplingParams(temperature=2, max_tokens=400, ignore_eos=True, logprobs=5)
        [choice] = llm.generate("a", params, use_tqdm=False)[0].outputs
        assert max(token_id for position in choice.logprobs for token_id in position) < 300
        [again] = llm.generate(choice.token_ids, GREEDY, use_tqdm=False)
        assert again.prompt_token_ids == choice.token_ids


@pytest.mark.parametrize("padding", [0, 64])
def test_logprobs_of_the_whole_vocabulary_list_each_token_once(tmp_path, padding):
    write_checkpoint(tmp_path, vocab_size=TOKENIZER_SIZE + padding)
    with LLM(tmp_path, max_logprobs=-1) as llm:
        params = SamplingParams(max_tokens=1, logprobs=-1, prompt_logprobs=-1)
        [output] = llm.generate([5, 6], params, use_tqdm=False)
    for position in (output.prompt_logprobs[1], output.outputs[0].logprobs[0]):
        assert sorted(position) == list(range(TOKENIZER_SIZE))
        total = sum(math.exp(entry.logprob) for entry in position.values())
        assert (0 if padding else 0.9999) < total < 1.0001


def test_a_seed_holds_beside_unseeded_neighbours_who_all_differ(tiny):
    seeded, unseeded = (SamplingParams(seed=seed, ignore_eos=True) for seed in (5, None))
    [alone] = ids_of(tiny.generate("a", seeded, use_tqdm=False))
    for place in range(4):
        settings = [seeded if index == place else unseeded for index in range(4)]
        answers = ids_of(tiny.generate(["a"] * 4, settings, use_tqdm=False))
        assert answers[place] == alone
        assert len(set(map(tuple, answers))) == 4


@pytest.mark.parametrize(
    "fields",
    [
        {"seed": 2**64 - 1, "top_k": 2**63 - 1},
        {"seed": -(2**63), "temperature": 1e-5, "logit_bias": {4: 1e20, 5: -1e20}},
        {"temperature": 1e-5, "repetition_penalty": 1e-6, "logit_bias": {4: 1e20}},
        {"temperature": 1e-5, "repetition_penalty": 1e6, "logit_bias": {4: -1e20}},
        {"temperature": 2, "min_p": 5e-324, "presence_penalty": -2, "frequency_penalty": -2},
    ],
)
def test_the_ends_of_every_range_can_be_run(tiny, fields):
    params = SamplingParams(ignore_eos=True, logprobs=20, **fields)
    [choice] = tiny.generate([4, 5], params, use_tqdm=False)[0].outputs
    assert len(choice.token_ids) == 16
    assert -1000 < choice.cumulative_logprob < 0


def test_bias_and_allowed_ids_steer_the_draw_and_min_tokens_holds_back_the_end(tiny):
    def run(**fields):
        return tiny.generate("a", SamplingParams(**fields), use_tqdm=False)[0].outputs[0]

    assert set(run(allowed_token_ids=[40, 41]).token_ids) <= {40, 41}
    assert set(run(allowed_token_ids=[40, 41], logit_bias={40: -math.inf}).token_ids) == {41}
    ending = {"logit_bias": {END_TOKEN: 100}}
    assert (run(**ending).token_ids, run(**ending).text) == ([END_TOKEN], "")
    assert run(**ending, min_tokens=3).token_ids.index(END_TOKEN) == 3
    going_on = {**ending, "ignore_eos": True, "max_tokens": 2}
    assert run(**going_on).text == ""
    assert run(**going_on, skip_special_tokens=False).text == "<|im_end|>" * 2
    unspaced = {"skip_special_tokens": False, "spaces_between_special_tokens": False}
    assert run(**going_on, **unspaced).text == "<|im_end|>" * 2
    assert run(allowed_token_ids=[40], detokenize=False).text == ""


@pytest.mark.parametrize("seed", range(5))
def test_text_of_random_bytes_is_the_tokenizers_streamed_or_not(tiny, seed):
    params = SamplingParams(n=3, seed=seed, temperature=2, max_tokens=60)
    [whole] = tiny.generate("a", params, use_tqdm=False)
    deltas = [choice for output in tiny.stream("a", params) for choice in output.outputs]
    assert [choice.index for choice in whole.outputs] == [0, 1, 2]
    assert len({choice.text for choice in whole.outputs}) == 3
    for choice in whole.outputs:
        streamed = "".join(delta.text for delta in deltas if delta.index == choice.index)
        decoded = tiny.get_tokenizer().decode(choice.token_ids, skip_special_tokens=True)
        assert streamed == choice.text == decoded


def test_beams_are_the_best_continuations_by_their_own_scores(tiny):
    prompt = tiny.get_tokenizer().encode("the cat")
    params = BeamSearchParams(beam_width=4, max_tokens=5, ignore_eos=True)
    first, second = tiny.beam_search(["the cat", prompt], params, concurrency_limit=1)
    assert first == second
    beams = first.sequences
    assert len({tuple(beam.tokens) for beam in beams}) == 4
    assert all(one.cum_logprob >= two.cum_logprob for one, two in itertools.pairwise(beams))
    scoring = SamplingParams(max_tokens=0, prompt_logprobs=0)
    scored = tiny.generate([beam.tokens for beam in beams], scoring, use_tqdm=False)
    for beam, output in zip(beams, scored, strict=True):
        assert beam.text.startswith("the cat")
        assert beam.logprobs == output.prompt_logprobs[len(prompt) :]
        logprobs = [entry.logprob for position in beam.logprobs for entry in position.values()]
        assert beam.cum_logprob == pytest.approx(sum(logprobs), abs=1e-4)


def test_cached_prefix_is_counted_kept_apart_by_salt_and_forgotten_on_reset(tiny):
    def cached(**salt):
        prompt = {"prompt_token_ids": list(range(10, 63)), **salt}
        return tiny.generate(prompt, GREEDY, use_tqdm=False)[0].num_cached_tokens

    assert [cached(), cached(), cached(cache_salt="s"), cached(cache_salt="s")] == [0, 48, 0, 48]
    assert tiny.reset_prefix_cache()
    assert cached() == 0


def test_lower_priority_number_goes_first(tiny_llama):
    with LLM(tiny_llama, scheduling_policy="priority", max_num_seqs=1) as llm:
        outputs = llm.generate(["a", "b", "c"], GREEDY, priority=[2, 0, 1], use_tqdm=False)
    outputs.sort(key=lambda output: output.metrics.first_token_ts)
    assert [output.prompt for output in outputs] == ["b", "c", "a"]


def test_chat_takes_one_conversation_or_many_and_can_stream(tiny):
    [one] = tiny.chat(HELLO, GREEDY, use_tqdm=False)
    many = tiny.chat([HELLO * 2, HELLO], GREEDY, use_tqdm=False)
    assert one.prompt == "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
    assert many[1].outputs == one.outputs != many[0].outputs
    streamed = "".join(output.outputs[0].text for output in tiny.stream_chat(HELLO, GREEDY))
    assert streamed == one.outputs[0].text
    count = tiny.count_chat_tokens(HELLO, chat_template_content_format="string")
    assert count == len(one.prompt_token_ids)
    [own] = tiny.chat(HELLO, GREEDY, False, chat_template="{{ x }}", chat_template_kwargs={"x": 1})
    assert own.prompt == "1"


def test_template_and_tokenizer_that_both_add_bos_give_one(tmp_path):
    path = str(write_checkpoint(tmp_path) / "tokenizer.json")
    backend = tokenizers.Tokenizer.from_file(path)
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        "<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)]
    )
    backend.save(path)
    template = "{{ bos_token }}" + CHAT_TEMPLATE
    edit_json(tmp_path / "tokenizer_config.json", bos_token="<|endoftext|>", chat_template=template)
    with LLM(tmp_path) as llm:
        for [output] in (llm.chat(HELLO, use_tqdm=False), llm.generate("a", use_tqdm=False)):
            assert output.prompt_token_ids[0] == 0
            assert output.prompt_token_ids.count(0) == 1
        [cut] = llm.generate("a red cat", SamplingParams(truncate_prompt_tokens=2), use_tqdm=False)
        assert cut.prompt_token_ids == llm.get_tokenizer().encode(" cat")


def test_generation_config_applies_when_no_params_are_given(tmp_path):
    write_checkpoint(tmp_path, generation_config={"temperature": 0.0, "max_new_tokens": 3})
    with LLM(tmp_path) as llm:
        expected = SamplingParams(temperature=0, max_tokens=3)
        assert llm.get_default_sampling_params() == expected
        assert ids_of(llm.generate("a")) == ids_of(llm.generate("a", expected))


@pytest.mark.parametrize("keywords", [{"load_format": "dummy"}, {"skip_tokenizer_init": True}])
def test_without_a_tokenizer_token_ids_still_work(tmp_path, keywords):
    write_checkpoint(tmp_path, weights="load_format" not in keywords)
    for path in tmp_path.glob("tokenizer*"):
        path.unlink()
    with LLM(tmp_path, **keywords) as llm:
        [choice] = llm.generate({"prompt_token_ids": [3]}, GREEDY, use_tqdm=False)[0].outputs
        assert (len(choice.token_ids), choice.text) == (8, "")
        for prompt, params in (("text", GREEDY), ([3], SamplingParams(stop="x"))):
            with pytest.raises(InvalidRequestError, match="without a tokenizer"):
                llm.generate(prompt, params)


def test_progress_is_shown_unless_turned_off(tiny, capsys):
    tiny.generate(["a", "b"], GREEDY, use_tqdm=False)
    assert capsys.readouterr().err == ""
    tiny.generate(["a", "b"], GREEDY)
    assert "2/2" in capsys.readouterr().err
    elsewhere = io.StringIO()
    tiny.generate(["a"], GREEDY, use_tqdm=partial(tqdm, file=elsewhere))
    assert "1/1" in elsewhere.getvalue()


def test_profile_has_the_output_work_beside_the_engines(tiny, tmp_path, capsys):
    tiny.start_profile()
    tiny.generate("a", GREEDY, use_tqdm=False)
    events = json.loads(tiny.stop_profile(tmp_path).read_text())["traceEvents"]
    assert sum(event["name"] == "output" for event in events) >= GREEDY.max_tokens
    assert "output" in capsys.readouterr().out
    with pytest.raises(InvalidRequestError, match="no profile"):
        tiny.stop_profile(tmp_path)
