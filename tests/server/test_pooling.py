"""The routes that embed, score, rerank and classify say what the Python API says."""

import base64
import contextlib
import json
import re

import numpy as np
import openai
import pytest
import torch

from ebbtide import LLM
from ebbtide.config.engine import EngineSettings
from ebbtide.engine_core.messages import ResolvedModel
from ebbtide.request import ModelLimits
from ebbtide.serving.models import ServedModel, load_text
from ebbtide.types.pooling import PoolingInfo
from tests.pooling_models import CLS, LONGEST, SEP, WIDTH, write_encoder
from tests.server.servers import Reply, wait_until

TEXTS = ["The tide is out.", "Figs", "Boats lie on the mud at noon, ebb or no ebb.", "Café 潮"]
QUERY = "When is low tide?"
MOODS = ("calm", "rough", "wild")
TYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
TYPES |= {"fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


@pytest.fixture(scope="module", autouse=True)
def models(shared_server, tiny_embedder, tiny_reranker, tmp_path_factory):
    """They join the shared server's three chat models."""
    moods = write_encoder(tmp_path_factory.mktemp("moods"), labels=MOODS)
    template = "{% for message in messages %}[CLS]{{ message.content }}[SEP]{% endfor %}"
    with (
        shared_server.also_serving(tiny_embedder, "embedder", chat_template=template),
        shared_server.also_serving(tiny_reranker, "reranker"),
        shared_server.also_serving(moods, "moods"),
    ):
        yield


@pytest.fixture(scope="module")
def llm(tiny_embedder):
    with LLM(tiny_embedder) as llm:
        yield llm


@pytest.fixture(scope="module")
def expected(llm):
    return [each.outputs.embedding for each in llm.embed(TEXTS, use_tqdm=False)]


@pytest.fixture(scope="module")
def scores(tiny_reranker):
    with LLM(tiny_reranker) as llm:
        return [each.outputs.score for each in llm.score(QUERY, TEXTS, use_tqdm=False)]


def embed(server, **fields):
    reply = server.post("/v1/embeddings", fields)
    assert reply.status == 200, reply.body
    return [each["embedding"] for each in reply.json["data"]]


def test_the_openai_client_gets_the_python_apis_vectors(server, llm, expected):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
        for more in ({}, {"encoding_format": "float", "user": "me"}):
            reply = client.embeddings.create(model="embedder", input=TEXTS, **more)
            assert [(each.index, each.embedding) for each in reply.data] == [*enumerate(expected)]
        [short] = client.embeddings.create(model="embedder", input=TEXTS[0], dimensions=4).data
        assert client.models.retrieve("reranker").tasks[:2] == ["score", "classify"]
    assert reply.usage.prompt_tokens == sum(len(llm.get_tokenizer().encode(each)) for each in TEXTS)
    assert short.embedding == pytest.approx(expected[0][:4] / np.linalg.norm(expected[0][:4]))


def test_embeddings_follow_openais_schema(server, validate):
    validate(server.post("/v1/embeddings", {"input": TEXTS}).json, "CreateEmbeddingResponse")


def test_ids_messages_and_prompts_are_other_ways_to_write_a_text(server, expected):
    ids = server.post("/tokenize", {"model": "embedder", "prompt": TEXTS[0]}).json["tokens"]
    chat = [{"role": "user", "content": TEXTS[0]}]
    assert (ids[0], ids[-1]) == (CLS, SEP)
    for fields in ({"input": ids}, {"input": ids[1:-1], "add_special_tokens": True}):
        assert embed(server, **fields) == expected[:1]
    for fields in ({"messages": chat}, {"messages": [chat]}, {"input": chat}):
        assert embed(server, **fields) == expected[:1]
    assert embed(server, input=[TEXTS[1], chat, ids]) == [expected[1], expected[0], expected[0]]
    assert embed(server, input=[{"text": TEXTS[0]}, TEXTS[1]]) == expected[:2]
    assert (
        "input[0] must be text"
        in server.post("/v1/embeddings", {"input": [{"image": "a"}]}).error["message"]
    )
    assert embed(server, input="tide", input_type="query") == embed(server, input="query: tide")
    assert embed(server, input="tide", normalize=False) != embed(server, input="tide")


def test_another_vocabularys_ids_get_advice_and_no_vector(server):
    error = server.post("/v1/embeddings", {"input": [[40, 13]], "encoding_format": "base64"}).error
    assert "check_embedding_ctx_length=False" in error["message"]


@pytest.mark.parametrize("endianness", ["native", "big"])
@pytest.mark.parametrize("dtype", TYPES)
def test_binary_values_are_those_of_torch(server, expected, dtype, endianness):
    rounded = torch.tensor(expected).to(TYPES[dtype])
    size = rounded.element_size()
    digits = rounded.view(torch.uint8).reshape(len(TEXTS), WIDTH, size).numpy()
    rows = [row.tobytes() for row in (digits[..., ::-1] if endianness == "big" else digits)]
    fields = {"input": TEXTS, "embed_dtype": dtype, "endianness": endianness}
    assert list(map(base64.b64decode, embed(server, **fields, encoding_format="base64"))) == rows
    bare = server.post("/v1/embeddings", fields | {"encoding_format": "bytes_only"})
    assert (bare.body, bare.headers["metadata"]) == (b"".join(rows), None)
    reply = server.post("/v1/embeddings", fields | {"encoding_format": "bytes"})
    items = json.loads(reply.headers["metadata"])["data"]
    assert [reply.body[item["start"] : item["end"]] for item in items] == rows
    assert {(item["embed_dtype"], *item["shape"]) for item in items} == {(dtype, WIDTH)}


def test_matrices_that_passed_through_the_spool_come_back_whole(server, llm):
    texts = ["red cat " * (count % 60) + "fig" for count in range(0, 700, 7)]
    outputs = llm.encode(texts, pooling_task="token_embed", use_tqdm=False)
    matrices = [each.outputs.data for each in outputs]
    assert sum(each.nbytes for each in matrices) > 500_000

    def pool(encoding):
        fields = {"input": texts, "task": "token_embed", "encoding_format": encoding}
        return server.post("/pooling", fields)

    assert [each["data"] for each in pool("float").json["data"]] == [m.tolist() for m in matrices]
    decoded = [base64.b64decode(each["data"]) for each in pool("base64").json["data"]]
    assert decoded == [each.tobytes() for each in matrices]
    reply = pool("bytes")
    assert reply.body == b"".join(decoded)
    shapes = [tuple(item["shape"]) for item in json.loads(reply.headers["metadata"])["data"]]
    assert shapes == [each.shape for each in matrices]


def test_the_longest_header_of_metadata_can_be_read(server):
    fields = {"input": ["cat " * 40] * 512, "task": "token_embed", "encoding_format": "bytes"}
    fields |= {"embed_dtype": "bfloat16", "endianness": "little"}
    assert len(json.loads(server.post("/pooling", fields).headers["metadata"])["data"]) == 512


@pytest.mark.parametrize("path", ["/rerank", "/v1/rerank", "/v2/rerank"])
def test_documents_are_ranked_as_coheres_and_jinas_clients_send_them(server, scores, path):
    def ranked(**fields):
        return server.post(path, {"query": QUERY, "documents": TEXTS} | fields).json["results"]

    order = sorted(range(len(TEXTS)), key=lambda index: -scores[index])
    bare = [{"index": index, "relevance_score": scores[index]} for index in order]
    assert ranked() == [each | {"document": {"text": TEXTS[each["index"]]}} for each in bare]
    cohere = {"top_n": 2, "max_tokens_per_doc": 4096, "max_chunks_per_doc": 10, "priority": None}
    assert ranked(**cohere, return_documents=False) == bare[:2]
    objects = [{"body": text, "page": "7"} for text in TEXTS]
    by_field = ranked(documents=objects, rank_fields=["body"], top_n=99)
    assert by_field == [each | {"document": objects[each["index"]]} for each in bare]
    parts = {"content": [{"type": "text", "text": QUERY}]}
    assert ranked(query=parts, documents=[{"text": text} for text in TEXTS]) == ranked()


def test_every_spelling_of_a_score_request_gives_the_same_scores(server, scores, llm):
    def scored(path, **fields):
        return [each["score"] for each in server.post(path, fields).json["data"]]

    assert scored("/score", queries=QUERY, documents=TEXTS) == scores
    assert scored("/score", queries=[QUERY] * 4, items=TEXTS) == scores
    assert scored("/v1/score", text_1=[QUERY], text_2=TEXTS) == scores
    assert scored("/v1/score", data_1=QUERY, data_2=TEXTS[2]) == scores[2:3]
    queries, documents = TEXTS * 200, TEXTS[::-1] * 200  # more than one block, from the spool
    cosines = [each.outputs.score for each in llm.score(TEXTS, TEXTS[::-1], use_tqdm=False)]
    assert scored("/score", model="embedder", queries=queries, items=documents) == cosines * 200


def test_a_class_is_the_label_of_the_best_probability(server):
    reply = server.post("/classify", {"input": TEXTS}).json
    logits = server.post("/classify", {"input": TEXTS, "use_activation": False}).json["data"]
    assert reply["model"] == "moods"
    for each, raw in zip(reply["data"], logits, strict=True):
        assert each["probs"] == pytest.approx(torch.tensor(raw["probs"]).softmax(0).tolist())
        assert (each["label"], each["num_classes"]) == (MOODS[np.argmax(each["probs"])], 3)


CHAT = {"model": "embedder", "messages": [{"role": "user", "content": "Hi"}]}
CHAT_MODELS = "cannot generate text: its tasks are embed.* 'tiny' or 'picky' or 'smol'"
PAIR = {"query": "a", "documents": ["b"]}
OVERLONG = rf"\[1\] has 20\d tokens.* {LONGEST} tokens"


@pytest.mark.parametrize(
    ("path", "body", "complaint"),
    [
        ("/v1/completions", {"model": "embedder", "prompt": "a"}, CHAT_MODELS),
        ("/v1/chat/completions", CHAT, CHAT_MODELS),
        ("/v1/messages", CHAT, CHAT_MODELS),
        ("/v1/messages/count_tokens", CHAT, CHAT_MODELS),
        ("/v1/responses", {"model": "embedder", "input": "a"}, CHAT_MODELS),
        (
            "/v1/embeddings",
            {"model": "tiny", "input": "a"},
            "cannot embed.*Set model to 'embedder'",
        ),
        ("/rerank", PAIR | {"model": "moods"}, "Set model to 'embedder' or 'reranker'"),
        ("/classify", {"model": "embedder", "input": "a"}, "'reranker' or 'moods'"),
        ("/pooling", {"input": "a"}, "model is required"),
        ("/v1/embeddings", {"input": ["a", "cat " * 200]}, f"input{OVERLONG}"),
        ("/rerank", PAIR | {"documents": ["a", "cat " * 200]}, f"documents{OVERLONG}"),
        ("/v1/embeddings", {}, "either input or messages"),
        ("/v1/embeddings", {"input": []}, "input is empty"),
        ("/v1/embeddings", {"input": [""] * 65_537}, "limit is 65,536"),
        ("/v1/embeddings", {"input": [""] * 513, "encoding_format": "bytes"}, "at most 512"),
        ("/v1/embeddings", {"input": "a", "dimensions": WIDTH + 1}, f"at most {WIDTH}"),
        ("/v1/embeddings", {"input": "a", "padding": "max_length"}, "padding must be"),
        ("/v1/embeddings", CHAT | {"chat_template": "{{ 1 }}"}, "--trust-request-chat-template"),
        ("/rerank", PAIR | {"documents": ["a", {"image": "b"}]}, r"documents\[1\] must be text"),
        ("/score", {"queries": ["a", "b"], "items": ["c"] * 3}, "one for all, or one each"),
        ("/score", {"queries": "a", "text_2": "b"}, "one of these pairs"),
    ],
)
def test_a_refusal_names_its_cause(shared_server, path, body, complaint):
    reply = shared_server.post(path, body)
    assert reply.status == 400
    assert re.search(complaint, reply.error["message"])


def test_a_template_for_several_models_is_not_an_embedders(tiny_embedder):
    settings = EngineSettings.from_keywords(tiny_embedder)
    shared = EngineSettings.from_keywords(tiny_embedder, chat_template="{{ messages }}")
    limits = ModelLimits(LONGEST, 100, 1, 0, pooling=PoolingInfo(widths={"embed": WIDTH}))
    model = ServedModel(load_text(shared), ResolvedModel(settings, limits))
    assert model.inputs.tokenizer.chat_template is None


def test_metrics_count_inputs_and_a_client_that_leaves_is_aborted(server):
    def counts():
        own = {"model_name": "embedder"}
        ends = [own | {"finished_reason": reason} for reason in ("stop", "abort")]
        figures = [server.metric("vllm:request_success_total", **labels) for labels in ends]
        return np.array([*figures, server.metric("vllm:prompt_tokens_total", **own)])

    before = counts()
    with server.paused():
        with contextlib.closing(server.send("POST", "/v1/embeddings", {"input": ["a"] * 3})):
            wait_until(lambda: server.metric("vllm:num_requests_waiting", model_name="embedder"))
        server.wait_until_idle()
    usage = server.post("/v1/embeddings", {"input": TEXTS}).json["usage"]
    assert list(counts() - before) == [len(TEXTS), 3, usage["prompt_tokens"]]


def test_a_request_whose_model_is_removed_gets_an_error_and_no_part(server, tiny_embedder):
    with server.paused(), server.also_serving(tiny_embedder, "brief"):
        connection = server.send("POST", "/v1/embeddings", {"model": "brief", "input": TEXTS})
        wait_until(lambda: server.metric("vllm:num_requests_waiting", model_name="brief"))
    with contextlib.closing(connection):
        reply = Reply.read(connection.getresponse())
    assert reply.status in (400, 503)
    assert re.search("aborted|removed", reply.error["message"])
