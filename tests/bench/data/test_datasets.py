"""The requests that each data set makes, with lengths checked by the tokenizers library itself."""

import json
import math

import numpy as np
import pytest
import tokenizers

from ebbtide import EbbtideError
from ebbtide.bench.data import datasets
from ebbtide.bench.data.datasets import SampleRequest
from ebbtide.bench.data.traces import TraceEntry
from ebbtide.bench.data.words import Words


def shared_length(*prompts):
    return [len(set(tokens)) > 1 for tokens in zip(*prompts, strict=False)].index(True)


@pytest.fixture(scope="module")
def words(smol_135m):
    return Words.load(str(smol_135m))


@pytest.fixture(scope="module")
def encode(smol_135m):
    tokenizer = tokenizers.Tokenizer.from_file(str(smol_135m / "tokenizer.json"))
    return lambda text: tokenizer.encode(text).ids


def test_random_prompts_have_exactly_their_length_and_share_only_the_prefix(words, encode):
    requests = datasets.random_requests(words, 40, 100, 10, prefix_len=32, range_ratio=0.5)
    prompts = [encode(request.prompt) for request in requests]
    assert list(map(len, prompts)) == [request.prompt_len for request in requests]
    assert 82 <= min(map(len, prompts)) < 110 < 150 < max(map(len, prompts)) <= 182
    assert shared_length(*prompts) == 32
    assert len({tuple(prompt[32:36]) for prompt in prompts}) == 40


def test_start_token_counts_towards_the_length(smol_135m, tmp_path):
    tokenizer = tokenizers.Tokenizer.from_file(str(smol_135m / "tokenizer.json"))
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<|im_start|> $A", special_tokens=[("<|im_start|>", 1)]
    )
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (request,) = datasets.random_requests(Words.load(str(tmp_path)), 1, 50, 1)
    assert len(tokenizer.encode(request.prompt).ids) == request.prompt_len == 50


def test_seed_decides_the_prompts(words):
    first, again, other = (datasets.random_requests(words, 2, 9, 1, seed=s) for s in (1, 1, 2))
    assert first == again != other


def test_too_many_tokens_are_refused_before_any_is_made(words):
    with pytest.raises(EbbtideError, match="fewer or shorter prompts"):
        datasets.random_requests(words, 10**6, 10**6, 1)


@pytest.mark.parametrize("length", [1, 7, 500, 503])
def test_system_prompt_has_exactly_its_length(words, encode, length):
    assert len(encode(words.system_prompt(length))) == length


@pytest.mark.parametrize(("scale", "shared"), [(1, 1024), (0.1, 102), (1 / 32, 32)])
def test_trace_prompts_share_as_much_as_their_hashes_do(words, encode, scale, shared):
    entries = [
        TraceEntry(0.0, 1600, 40, (0, 1, 2, 3)),
        TraceEntry(8.0, 1280, 3, (0, 1, 4)),
        TraceEntry(9.0, 640, 3, (5, 6)),
    ]
    requests = datasets.trace_requests(
        words, entries, time_scale=0.5, input_scale=scale, output_scale=0.1
    )
    first, second, third = (encode(request.prompt) for request in requests)
    assert [len(first), len(second), len(third)] == [1600 * scale, 1280 * scale, 640 * scale]
    assert shared_length(first, second) == shared
    assert shared_length(first, third) == 0
    assert [(r.arrival, r.output_len) for r in requests] == [(0, 4), (4, 1), (4.5, 1)]


@pytest.mark.parametrize("burstiness", [0.25, 1, 4, math.inf])
def test_gaps_have_the_rate_and_spread_of_their_gamma_distribution(burstiness):
    requests = datasets.with_arrivals([SampleRequest("a", 1, 1)] * 10_000, 5.0, burstiness)
    gaps = np.diff([request.arrival for request in requests])
    assert gaps.mean() == pytest.approx(0.2)
    assert gaps.std() / gaps.mean() == pytest.approx(burstiness**-0.5, rel=0.05, abs=1e-6)


def test_infinite_rate_sends_everything_at_once():
    requests = datasets.with_arrivals([SampleRequest("a", 1, 1, arrival=3.0)] * 3, math.inf)
    assert [request.arrival for request in requests] == [0, 0, 0]


def test_sharegpt_asks_the_first_question_for_as_long_an_answer(words, encode, tmp_path, caplog):
    question, answer = "What is the tallest mountain?", "It is Everest, in the Himalayas."
    turns = [{"from": "human", "value": question}, {"from": "gpt", "value": answer}]
    conversations = [
        [],
        turns[:1],
        [{"from": "human", "value": "Hi"}, turns[1]],
        [{"from": "human", "value": "word " * 2000}, turns[1]],
        [{"from": "human", "value": "Half a pair: \ud83d, alas"}, turns[1]],
        [{"from": "system", "value": "Be brief and be kind."}, *turns],
    ]
    path = tmp_path / "sharegpt.json"
    path.write_text(json.dumps([{"conversations": turns} for turns in conversations]))
    expected = SampleRequest(question, len(encode(question)), len(encode(answer)))
    assert datasets.sharegpt_requests(words, path, 2) == [expected] * 2
    assert "repeated" in caplog.text


def test_file_of_another_data_set_is_refused(words, tmp_path):
    path = tmp_path / "data.jsonl"
    path.write_text('{"prompt": "Hello"}')
    with pytest.raises(EbbtideError, match="line 1: expected ShareGPT"):
        datasets.sharegpt_requests(words, path, 1)
    with pytest.raises(EbbtideError, match="line 1: expected MT-Bench"):
        datasets.mt_bench_requests(words, path, 1, 1)


def test_published_data_sets_are_read(words, shared_data):
    chats = datasets.mt_bench_requests(words, shared_data / "mt_bench_question.jsonl", None, 128)
    assert [len(chat.follow_ups) for chat in chats] == [1] * 80
    path = shared_data / "sharegpt_format_toolcalls.json"
    questions = {entry["conversations"][0]["value"] for entry in json.loads(path.read_text())}
    assert {r.prompt for r in datasets.sharegpt_requests(words, path, 100)} <= questions
