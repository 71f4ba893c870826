"""Replies are OpenAI's, by its own client and schemas, and say what the Python API says."""

import asyncio

import openai
import pytest
from tokenizers import Tokenizer

import ebbtide
from ebbtide import LLM, BeamSearchParams, SamplingParams
from tests.server.servers import text_of

# The client warns of the completions route, which many tools still use.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

COUNT = "red green blue " * 8 + "red"
FRUIT = [{"role": "user", "content": "Name a fruit"}]


@pytest.fixture(scope="module")
def llm(long_llama):
    with LLM(long_llama) as llm:
        yield llm


def test_the_openai_client_works(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
        assert [model.id for model in client.models.list()] == [
            "tiny",
            "team/tiny",
            "picky",
            "smol",
        ]
        assert client.models.retrieve("team/tiny").max_model_len == 32_768
        completion = client.completions.create(
            model="smol", prompt=COUNT, max_tokens=3, temperature=0
        )
        assert completion.choices[0].text == " green blue red"
        fields = {"model": "smol", "messages": FRUIT, "max_completion_tokens": 3, "temperature": 0}
        whole = client.chat.completions.create(**fields)
        assert whole.usage.completion_tokens == 3
        with client.chat.completions.stream(**fields) as stream:
            deltas = [event.delta for event in stream if event.type == "content.delta"]
        assert "".join(deltas) == whole.choices[0].message.content != ""
        with pytest.raises(openai.NotFoundError, match="absent") as raised:
            client.completions.create(model="absent", prompt="Hello")
        assert raised.value.code == "model_not_found"


def test_the_async_client_gets_the_python_apis_answers_under_load(
    server, llm, tiny_embedder, tiny_reranker
):
    passages = ["the red cat " * count for count in range(16)]

    async def search(client, start):
        texts = passages[start:]
        embedded = await client.embeddings.create(model="embedder", input=texts)
        scored = await client.post(
            "/score", body={"queries": "ebb", "items": texts}, cast_to=object
        )
        return [each.embedding for each in embedded.data], [s["score"] for s in scored["data"]]

    async def ask(client, seed):
        fields = {"model": "tiny", "prompt": "Hello", "seed": seed, "max_tokens": 30}
        if seed % 2:
            return (await client.completions.create(**fields)).choices[0].text
        stream = await client.completions.create(**fields, stream=True)
        return "".join([chunk.choices[0].text async for chunk in stream])

    async def ask_all():
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
            calls = (call(client, number) for number in range(16) for call in (ask, search))
            return await asyncio.gather(*calls)

    params = [SamplingParams(seed=seed, max_tokens=30) for seed in range(16)]
    expected = [
        output.outputs[0].text for output in llm.generate(["Hello"] * 16, params, use_tqdm=False)
    ]
    with LLM(tiny_embedder) as embedder, LLM(tiny_reranker) as reranker:
        vectors = [embedder.embed(each, use_tqdm=False)[0].outputs.embedding for each in passages]
        scores = [reranker.score("ebb", each, use_tqdm=False)[0].outputs.score for each in passages]
    with server.also_serving(tiny_embedder, "embedder"), server.also_serving(tiny_reranker, "rank"):
        answers = asyncio.run(ask_all())
    assert answers[::2] == expected
    assert answers[1::2] == [(vectors[start:], scores[start:]) for start in range(16)]
    assert len(set(expected)) > 8


def test_replies_follow_openais_schemas(server, validate):
    validate(server.get("/v1/models").json, "ListModelsResponse")
    validate(server.complete(model="absent").json, "ErrorResponse")
    validate(server.complete(n=0).json, "ErrorResponse")
    usage = {"stream": True, "stream_options": {"include_usage": True}}
    for scores in ({}, {"logprobs": 2}):
        validate(server.complete(n=2, **scores).json, "CreateCompletionResponse")
        # The schema has no room for the null reason of a choice that goes on, which OpenAI sends.
        for chunk in server.complete(max_tokens=1, **usage, **scores).chunks:
            validate(chunk, "CreateCompletionResponse")
    for scores in ({}, {"logprobs": True, "top_logprobs": 2}):
        validate(server.chat(n=2, **scores).json, "CreateChatCompletionResponse")
        for chunk in server.chat(n=2, **usage, **scores).chunks:
            validate(chunk, "CreateChatCompletionStreamResponse")


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 0.7, "top_p": 0.8, "top_k": 40, "min_p": 0.02},
        {"presence_penalty": 1.5, "frequency_penalty": -0.5, "repetition_penalty": 1.3},
        {"allowed_token_ids": [2, 70, 71], "min_tokens": 5, "skip_special_tokens": False},
        {"logit_bias": {"70": 3.0}, "bad_words": ["dd"], "stop_token_ids": [71]},
        {"logit_bias": {"70": 5.0}, "stop": ["d"], "include_stop_str_in_output": True},
        {"truncate_prompt_tokens": 1, "detokenize": False, "ignore_eos": True, "n": 3},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_every_sampling_field_acts_as_in_the_python_api(server, llm, fields):
    fields = {"temperature": 1, "seed": 3, "max_tokens": 24, **fields}
    [expected] = llm.generate("Hello world", SamplingParams(**fields), use_tqdm=False)
    choices = server.complete(prompt="Hello world", return_token_ids=True, **fields).json["choices"]
    assert [(c["text"], c["token_ids"], c["finish_reason"], c["stop_reason"]) for c in choices] == [
        (c.text, c.token_ids, c.finish_reason, c.stop_reason) for c in expected.outputs
    ]
    assert choices[0]["prompt_token_ids"] == expected.prompt_token_ids


@pytest.mark.parametrize("prompts", [["Hello", " world"], [[5, 6], [7]]])
def test_a_list_of_prompts_gives_each_ones_choices_in_order(server, prompts):
    fields = {"n": 2, "temperature": 1, "seed": 1, "ignore_eos": True, "max_tokens": 5}
    alone = [server.complete(prompt=prompt, **fields).json for prompt in prompts]
    expected = [choice["text"] for reply in alone for choice in reply["choices"]]
    whole = server.complete(prompt=prompts, **fields).json
    assert [(c["index"], c["text"]) for c in whole["choices"]] == list(enumerate(expected))
    assert whole["usage"]["total_tokens"] == sum(reply["usage"]["total_tokens"] for reply in alone)
    chunks = server.complete(prompt=prompts, stream=True, **fields).chunks
    assert [text_of(chunks, index) for index in range(4)] == expected


@pytest.mark.parametrize(
    ("stop", "text"), [(" blue red", " green"), ("lu", " green b"), ("en", " gre")]
)
def test_stop_strings_give_the_same_text_in_both_modes(server, stop, text):
    [choice] = server.complete(model="smol", prompt=COUNT, stop=stop).json["choices"]
    assert (choice["text"], choice["finish_reason"], choice["stop_reason"]) == (text, "stop", stop)
    chunks = server.complete(model="smol", prompt=COUNT, stop=[stop], stream=True).chunks
    assert text_of(chunks) == text
    assert chunks[-1]["choices"][0]["finish_reason"] == "stop"


def test_null_means_not_given(server):
    schemas = server.get("/openapi.json").json["components"]["schemas"]
    for shape, ask in (("CompletionRequest", server.complete), ("ChatRequest", server.chat)):
        given = {"model", "prompt", "messages", "temperature", "max_tokens"}
        nulls = dict.fromkeys(schemas[shape]["properties"].keys() - given | {"tools", "suffix"})
        assert ask(**nulls).json["choices"] == ask().json["choices"]


def test_without_max_tokens_a_completion_has_16_and_a_chat_fills_the_context(server):
    assert (
        server.complete(ignore_eos=True, max_tokens=None).json["usage"]["completion_tokens"] == 16
    )
    reply = server.chat(model="picky", ignore_eos=True, max_tokens=None).json
    assert reply["usage"]["total_tokens"] == 1024


def test_the_generation_configs_length_yields_to_the_context(launch):
    flags = ("--max-model-len", 64, "--override-generation-config.max_new_tokens", 60)
    server = launch(*flags).ready()
    fields = {"max_tokens": None, "ignore_eos": True}
    assert server.chat(**fields).json["usage"]["total_tokens"] == 64
    usage = server.chat("ab " * 99, **fields, truncate_prompt_tokens=-1).json["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (63, 1)


def test_max_completion_tokens_limits_a_completion_too(server):
    reply = server.complete(max_completion_tokens=3, ignore_eos=True).json
    assert reply["usage"]["completion_tokens"] == 3


@pytest.mark.parametrize("count", [0, 1, 2, 2.0])
def test_token_budgets_are_exact(server, count):
    reply = server.complete(max_tokens=count, ignore_eos=True).json
    assert reply["usage"]["completion_tokens"] == count
    assert reply["choices"][0]["finish_reason"] == "length"
    chunks = server.chat(max_completion_tokens=count, ignore_eos=True, stream=True).chunks
    assert chunks[-1]["choices"][0]["finish_reason"] == "length"


def test_a_prompt_as_long_as_the_context_can_be_scored(server):
    fields = {"model": "picky", "echo": True, "logprobs": 1}
    [full] = server.complete(prompt=[70] * 1024, max_tokens=0, **fields).json["choices"]
    [nearly] = server.complete(prompt=[70] * 1023, max_tokens=1, **fields).json["choices"]
    assert len(full["logprobs"]["tokens"]) == len(nearly["logprobs"]["tokens"]) == 1024
    assert full["logprobs"]["token_logprobs"][:-1] == nearly["logprobs"]["token_logprobs"][:-1]
    message = server.complete(prompt=[70] * 1025, max_tokens=0, **fields).error["message"]
    assert "1,025" in message
    assert "1,024" in message


def test_echoed_logprobs_are_the_python_apis(server, llm):
    params = SamplingParams(
        temperature=0, max_tokens=4, logprobs=2, prompt_logprobs=2, ignore_eos=True
    )
    [expected] = llm.generate("Hello world of the cat", params, use_tqdm=False)
    token_ids = expected.prompt_token_ids + expected.outputs[0].token_ids
    positions = expected.prompt_logprobs + expected.outputs[0].logprobs
    fields = {"max_tokens": 4, "ignore_eos": True, "return_tokens_as_token_ids": True}
    reply = server.complete(
        prompt=expected.prompt, echo=True, logprobs=2, prompt_logprobs=1, **fields
    )
    [choice] = reply.json["choices"]
    assert choice["text"] == expected.prompt + expected.outputs[0].text
    assert choice["logprobs"]["tokens"] == [f"token_id:{token_id}" for token_id in token_ids]
    assert choice["logprobs"]["top_logprobs"] == [
        position and {f"token_id:{key}": score.logprob for key, score in position.items()}
        for position in positions
    ]
    for token_id, listed in zip(token_ids[1:], choice["prompt_logprobs"][1:], strict=False):
        assert next(iter(listed)) == str(token_id)
        assert {score["rank"] for score in listed.values()} == {1, listed[str(token_id)]["rank"]}


@pytest.mark.parametrize("length", [3, 900], ids=["small", "written in a thread"])
def test_a_streamed_echo_joins_to_the_whole_one(server, length):
    fields = {"prompt": list(range(3, 103)) * 9, "echo": True, "logprobs": 3, "n": 2, "seed": 2}
    fields |= {"prompt": fields["prompt"][:length], "temperature": 1, "max_tokens": 200}
    chunks = server.complete(stream=True, **fields).chunks
    for choice in server.complete(**fields).json["choices"]:
        assert text_of(chunks, choice["index"]) == choice["text"]
        parts = [c["choices"][0] for c in chunks if c["choices"][0]["index"] == choice["index"]]
        for key, whole in choice["logprobs"].items():
            assert [item for part in parts for item in part["logprobs"][key]] == whole


def test_chat_logprobs_bytes_join_to_the_text(server):
    # The two bytes of "é" and the end token, in the order that the biases and the penalty give.
    first, second = server.post("/tokenize", {"model": "tiny", "prompt": "é"}).json["tokens"]
    fields = {"logit_bias": {first: 100, second: 85, 2: 70}, "repetition_penalty": 100}
    fields |= {"logprobs": True, "top_logprobs": 5}
    [choice] = server.chat(**fields).json["choices"]
    content = choice["logprobs"]["content"]
    joined = bytes(byte for entry in content for byte in entry["bytes"])
    assert joined.decode(errors="replace") == choice["message"]["content"] != ""
    for entry in content:
        best = [top["logprob"] for top in entry["top_logprobs"]]
        assert len(best) == 5
        assert best == sorted(best, reverse=True)
        assert entry["logprob"] <= best[0]


def prompt_of(server, **fields):
    return server.chat(return_token_ids=True, max_tokens=1, **fields).json["prompt_token_ids"]


def test_only_the_template_adds_a_start_token_to_a_chat(server):
    assert prompt_of(server, model="picky")[:2] == [0, 1]
    assert server.post("/tokenize", {"model": "picky", "prompt": "Hello"}).json["tokens"][0] == 0


def test_content_may_be_text_parts_in_every_role(server):
    roles = ("system", "user", "assistant", "tool")
    plain = [{"role": role, "content": "Name a fruit"} for role in roles]
    parts = [
        {"role": role, "content": [{"type": "text", "text": "Name a fruit"}]} for role in roles
    ]
    assert prompt_of(server, messages=parts) == prompt_of(server, messages=plain)


@pytest.mark.parametrize("content", [{}, {"content": None}])
def test_an_assistant_turn_may_have_only_tool_calls(server, content):
    call = {"id": "a", "type": "function", "function": {"name": "pick", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "a", "content": "pear"}
    messages = [*FRUIT, {"role": "assistant", "tool_calls": [call], **content}, result]
    body = {"model": "tiny", "tokens": prompt_of(server, messages=messages)}
    text = server.post("/detokenize", body).json["prompt"]
    assert "pear" in text
    assert "None" not in text


def test_template_options_reach_the_template(server):
    messages = [*FRUIT, {"role": "assistant", "content": "A ripe"}]
    fields = {"model": "picky", "messages": messages, "continue_final_message": True}
    fields["chat_template_kwargs"] = {"greeting": "Ahoy"}
    token_ids = prompt_of(server, **fields)
    text = server.post("/detokenize", {"model": "picky", "tokens": token_ids}).json["prompt"]
    assert text.startswith("<|endoftext|>Ahoy")
    assert text.endswith("assistant\nA ripe")
    assert server.post("/tokenize", fields).json["tokens"] == token_ids
    [choice] = server.chat(echo=True, **fields).json["choices"]
    assert choice["message"]["content"].startswith("A ripe")


def test_each_model_has_its_own_tokenizer(server, smol_135m, long_llama):
    for name, folder in (("smol", smol_135m), ("team/tiny", long_llama)):
        expected = Tokenizer.from_file(str(folder / "tokenizer.json")).encode("naïve café " * 600)
        body = {"model": name, "prompt": "naïve café " * 600, "return_token_strs": True}
        reply = server.post("/tokenize", body).json
        assert (reply["tokens"], reply["token_strs"]) == (expected.ids, expected.tokens)
        assert reply["count"] == len(expected.ids)


def test_a_cache_hit_changes_only_cached_tokens_and_a_salt_prevents_it(server):
    def usage(**fields):
        usage = server.complete(prompt=list(range(100, 200)), **fields).json["usage"]
        return usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]

    assert [usage(), usage()] == [(100, 0), (100, 96)]
    assert [usage(cache_salt="mine"), usage(cache_salt="mine")] == [(100, 0), (100, 96)]
    assert server.post("/reset_prefix_cache").json == {"success": True}
    assert usage() == (100, 0)


@pytest.mark.parametrize("kind", ["complete", "chat"])
def test_streamed_usage_comes_in_one_last_chunk(server, kind):
    fields = {"n": 2, "max_tokens": 9, "ignore_eos": True, "stream": True}
    ask = getattr(server, kind)
    *tokens, last = ask(**fields, stream_options={"include_usage": True}).chunks
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 18)
    assert all(chunk["choices"] and "usage" not in chunk for chunk in tokens)
    options = {"include_usage": True, "continuous_usage_stats": True}
    counts = [c["usage"]["completion_tokens"] for c in ask(**fields, stream_options=options).chunks]
    assert counts == sorted(counts)
    assert counts[0] > 0
    assert counts[-1] == 18


def test_no_chunk_comes_ahead_of_the_first_token(server):
    first, *rest = server.chat(stream=True, return_token_ids=True, ignore_eos=True).chunks
    assert first["choices"][0]["delta"]["role"] == "assistant"
    assert first["choices"][0]["token_ids"]
    assert not any("role" in chunk["choices"][0]["delta"] for chunk in rest)


def test_beam_search_gives_the_python_apis_beams(server, llm):
    [expected] = llm.beam_search(["Hello"], BeamSearchParams(3, 6, length_penalty=2.0))
    fields = {"use_beam_search": True, "n": 3, "max_tokens": 6, "length_penalty": 2.0}
    choices = server.complete(return_token_ids=True, **fields).json["choices"]
    beams = [choice["prompt_token_ids"] + choice["token_ids"] for choice in choices]
    assert beams == [beam.tokens for beam in expected.sequences]
    chunks = server.complete(stream=True, **fields).chunks
    assert [text_of(chunks, index) for index in range(3)] == [choice["text"] for choice in choices]


def test_request_ids_come_back_and_stay_text(server):
    reply = server.post(
        "/v1/completions", {"model": "tiny", "prompt": "a"}, **{"X-Request-Id": "abc"}
    )
    assert (reply.json["id"], reply.headers["x-request-id"]) == ("cmpl-abc", "abc")
    reply = server.chat(request_id="é\r\nSet-Cookie: a")
    assert reply.json["id"] == "chatcmpl-é\r\nSet-Cookie: a"
    assert reply.headers["x-request-id"] == "%C3%A9%0D%0ASet-Cookie: a"
    assert reply.headers["set-cookie"] is None
    assert server.complete().json["id"] != server.complete().json["id"]


def test_small_routes_answer(server):
    assert server.get("/version").json == {"version": ebbtide.__version__}
    assert server.get("/health").status == server.get("/ping").status == 200
    assert server.post("/ping").status == server.request("HEAD", "/health").status == 200
    assert server.get("/v1/models/").json == server.get("/v1/models").json


def test_a_client_that_offers_http_2_is_answered_in_http_1(server):
    headers = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAEA"}
    assert server.post("/v1/completions", {"model": "tiny", "prompt": "a"}, **headers).status == 200
