"""Faults that other engines have shipped, tried over HTTP. `tests/known_faults.md` has them all."""

import contextlib
import random

import numpy as np
import pytest
from transformers import AutoTokenizer

from ebbtide import LLM, SamplingParams
from tests.checkpoints import copy_checkpoint, edit_json, read_tensors, write_tensors
from tests.server.conftest import START_TOKEN_FIRST
from tests.server.servers import Reply, text_of, wait_until

GENERATED = "vllm:generation_tokens_total"
VOCAB_SIZE = 49_152  # SmolLM2's


@pytest.fixture
def smol_copy(smol_135m, tmp_path):
    return copy_checkpoint(smol_135m, tmp_path)


@contextlib.contextmanager
def added(server, folder, **settings):
    """Serves one more model, as "added"."""
    body = {"model": str(folder), "served_model_name": "added", **settings}
    assert server.post("/v1/models", body).status == 200
    try:
        yield
    finally:
        server.request("DELETE", "/v1/models/added")


def test_a_real_chat_keeps_to_max_completion_tokens_and_scores_real_letters(server):
    fields = {"max_tokens": None, "max_completion_tokens": 3, "logprobs": True, "top_logprobs": 5}
    reply = server.chat("Describe a harbour", model="smol", **fields).json
    [choice] = reply["choices"]
    assert (reply["usage"]["completion_tokens"], choice["finish_reason"]) == (3, "length")
    chosen = choice["logprobs"]["content"]
    joined = bytes(byte for entry in chosen for byte in entry["bytes"])
    assert joined.decode() == choice["message"]["content"]
    shown = "".join(top["token"] for entry in chosen for top in entry["top_logprobs"])
    assert " " in shown
    assert "Ġ" not in shown


def test_scores_are_strict_json_whatever_the_sampler_filters_out(server):
    fields = {"model": "smol", "prompt": "Purple anvils sing", "echo": True, "logprobs": 5}
    filtered, plain = (
        server.complete(**fields, **sampling, max_tokens=1).json["choices"][0]["logprobs"]
        for sampling in ({"top_k": 1, "temperature": 0.05}, {})
    )
    assert filtered == plain
    first, *others = filtered["top_logprobs"]
    assert first is filtered["token_logprobs"][0] is None
    assert all(len(best) >= 5 and min(best.values()) > -50 for best in others)


def test_a_real_template_takes_text_parts_in_every_role_and_no_image(server):
    def ask(content):
        roles = ("system", "user", "assistant", "tool")
        messages = [{"role": role, "content": content} for role in roles]
        return server.post("/tokenize", {"model": "smol", "messages": messages})

    in_parts = ask([{"type": "text", "text": "Name a fruit"}])
    assert (in_parts.status, in_parts.json) == (200, ask("Name a fruit").json)
    assert ask([{"type": "image_url", "image_url": {"url": "data:,"}}]).status == 400


def test_a_real_models_padding_is_never_drawn_and_any_output_is_a_prompt(server, smol_copy):
    # One layer is enough. The padding's logits are so large that it would win every draw.
    tensors = read_tensors(smol_copy)
    tensors = {k: v for k, v in tensors.items() if ".layers." not in k or ".layers.0." in k}
    table = tensors["model.embed_tokens.weight"]
    padding = np.random.default_rng(0).normal(0, 20, (64, table.shape[1])).astype(table.dtype)
    write_tensors(smol_copy, tensors | {"model.embed_tokens.weight": np.vstack([table, padding])})
    edit_json(smol_copy / "config.json", vocab_size=VOCAB_SIZE + 64, num_hidden_layers=1)
    fields = {"model": "added", "temperature": 2, "ignore_eos": True, "return_token_ids": True}
    with added(server, smol_copy):
        token_ids = server.complete(**fields).json["choices"][0]["token_ids"]
        assert max(token_ids) < VOCAB_SIZE
        assert server.complete(**fields, prompt=token_ids, max_tokens=1).status == 200


def test_a_template_and_a_tokenizer_that_both_add_bos_give_transformers_ids(server, smol_copy):
    template = "{{ bos_token }}" + AutoTokenizer.from_pretrained(smol_copy).chat_template
    edit_json(smol_copy / "tokenizer.json", post_processor=START_TOKEN_FIRST)
    edit_json(smol_copy / "tokenizer_config.json", bos_token="<|endoftext|>")
    edit_json(smol_copy / "tokenizer_config.json", chat_template=template)
    theirs = AutoTokenizer.from_pretrained(smol_copy)
    messages = [{"role": "user", "content": "Name a fruit"}]
    expected = theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert theirs.encode("a")[0] == expected[0] == 0
    assert expected.count(0) == 1

    thin = {
        "load_format": "dummy",
        "hf_overrides": {"num_hidden_layers": 1, "intermediate_size": 8},
    }
    with added(server, smol_copy, **thin):
        reply = server.chat(model="added", messages=messages, return_token_ids=True).json
    with LLM(smol_copy, **thin) as llm:
        [output] = llm.chat(messages, SamplingParams(max_tokens=1), use_tqdm=False)
    assert reply["prompt_token_ids"] == output.prompt_token_ids == expected


def test_a_small_pool_refuses_what_cannot_fit_and_streams_the_rest_whole(server, long_llama):
    bodies = [
        {"prompt": random.Random(index).choices(range(3, 300), k=20), "max_tokens": 80}
        | {"temperature": index % 2, "seed": index, "frequency_penalty": index % 3 / 2}
        | {"ignore_eos": True, "return_token_ids": True}
        for index in range(8)
    ]
    with added(server, long_llama, num_gpu_blocks_override=16, speculative_config="off"):
        assert server.complete(model="added", prompt=[5] * 400).status == 400
        cut = server.complete(model="added", prompt=[5] * 200, max_tokens=200, ignore_eos=True)
        assert cut.json["usage"]["total_tokens"] == 256
        with server.paused():
            streams = [server.start(**body, model="added", stream=True) for body in bodies]
            wait_until(lambda: server.metric("vllm:num_requests_waiting") == len(bodies))
        for body, stream in zip(bodies, streams, strict=True):
            with contextlib.closing(stream):
                chunks = Reply.read(stream.getresponse()).chunks
            [roomy] = server.complete(**body).json["choices"]
            token_ids = [each for chunk in chunks for each in chunk["choices"][0]["token_ids"]]
            assert (token_ids, text_of(chunks)) == (roomy["token_ids"], roomy["text"])
        assert server.metric("vllm:num_preemptions_total", model_name="added") > 0

        fields = {"n": 2, "max_tokens": 9, "ignore_eos": True, "stream": True}
        fields["stream_options"] = {"include_usage": True}
        last = server.complete(model="added", **fields).chunks[-1]
        assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 18)


@pytest.mark.parametrize("stream", [False, True])
def test_a_running_request_needs_no_further_step_to_notice_that_its_client_left(server, stream):
    before = server.metric(GENERATED)
    fields = {"prompt": [5], "max_tokens": 30_000, "ignore_eos": True, "n": 2, "stream": stream}
    with contextlib.closing(server.start(**fields)) as connection:
        wait_until(lambda: server.metric(GENERATED) > before)
        with server.paused():
            when_it_left = server.metric(GENERATED)
            assert server.metric("vllm:kv_cache_usage_perc") > 0
            connection.close()
            server.wait_until_idle()
    assert server.metric(GENERATED) == when_it_left


def test_a_prompt_is_not_finished_for_a_client_that_left_in_the_middle_of_it(server, smol_135m):
    with added(server, smol_135m, max_num_batched_tokens=16, max_num_seqs=1):
        fields = {"model": "added", "prompt": list(range(100, 8100)), "max_tokens": 5}
        with contextlib.closing(server.start(**fields)) as connection:
            wait_until(lambda: server.metric("vllm:kv_cache_usage_perc", model_name="added") > 0)
            with server.paused():
                connection.close()
                server.wait_until_idle()
        assert server.metric(GENERATED, model_name="added") == 0
