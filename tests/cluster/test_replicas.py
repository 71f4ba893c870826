"""`ebbtide serve -dp 2` on two nodes. The tests share one server, and the last of them kills it."""

import contextlib
import json
import random

import openai
import psutil
import pytest

from ebbtide import LLM, SamplingParams
from ebbtide.lora.request import LoRARequest
from tests.adapters import write_adapter
from tests.checkpoints import write_checkpoint
from tests.cluster.sandbox import PATIENCE
from tests.cluster.servers import SandboxedServer, engines_below, processes_with
from tests.pictures import picture, saved, user
from tests.server.servers import LONG, Reply, text_of, wait_until
from tests.vision_checkpoints import save_vision_family

KEY = "open-sesame"
RUNNING = "vllm:num_requests_running"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("long"), max_position_embeddings=32_768)


@pytest.fixture(scope="module")
def vision_model(tmp_path_factory):
    return save_vision_family(tmp_path_factory.mktemp("vision"), "idefics3")


@pytest.fixture(scope="module")
def server(ray_cluster, tmp_path_factory, model, tiny_llama, tiny_embedder, vision_model):
    folder = tmp_path_factory.mktemp("replicas")
    adapter = write_adapter(model.with_name(f"{model.name}-adapter"), tiny_llama)
    tuned = {"enable_lora": True, "lora_modules": [f"tuned={adapter.name}"]}
    models = [
        {"model": model.name, "served_model_name": ["tiny", "team/tiny"]},  # a relative path
        {"model": str(tiny_llama), "served_model_name": "other"} | tuned,
        {"model": str(tiny_embedder), "served_model_name": "embedder"},
        {"model": str(vision_model), "served_model_name": "vision"},
    ]
    (folder / "serve.yaml").write_text(json.dumps({"models": models}))
    flags = ["--config", folder / "serve.yaml", "-dp", 2, "--api-key", KEY, "--num-threads", 1]
    flags += ["--enable-admin-routes", "--profile-result-dir", folder, "--memory-limit", "1GiB"]
    # Few chunks, so that endless streams leave the cores to the test.
    flags += ["--stream-interval", 50]
    with contextlib.chdir(model.parent):
        running = SandboxedServer(ray_cluster, folder, *flags)
    with running:
        running.headers = {"Authorization": f"Bearer {KEY}"}
        yield running.ready()


def cached_tokens(reply):
    return reply.json["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_replies_and_streams_are_those_of_one_engine(server, model):
    params = SamplingParams(max_tokens=120, seed=3, ignore_eos=True)
    [expected] = LLM(str(model), max_model_len=256).generate("Hello", params, use_tqdm=False)
    fields = {"max_tokens": 120, "seed": 3, "temperature": 1, "ignore_eos": True}
    for _ in range(2):  # one on each replica
        assert server.complete(**fields).json["choices"][0]["text"] == expected.outputs[0].text
    for _ in range(2):
        assert text_of(server.complete(stream=True, **fields).chunks) == expected.outputs[0].text


def test_each_replica_embeds_and_reranks_as_one_engine_does(server, tiny_embedder):
    texts = [f"tide {number}" for number in range(600)]  # a reply of several pieces
    with LLM(tiny_embedder) as llm:
        vectors = [each.outputs.embedding for each in llm.embed(texts, use_tqdm=False)]
        best = max(each.outputs.score for each in llm.score("mud", texts, use_tqdm=False))
    for _ in range(2):
        reply = server.openai(KEY).embeddings.create(model="embedder", input=texts)
        assert [each.embedding for each in reply.data] == vectors
    [result] = server.post("/rerank", {"query": "mud", "documents": texts, "top_n": 1}).json[
        "results"
    ]
    assert result["relevance_score"] == best
    binary = server.post("/v1/embeddings", {"input": texts[:2], "encoding_format": "bytes"})
    assert json.loads(binary.headers["metadata"])["data"][1]["end"] == len(binary.body)


def test_each_replica_sees_an_image_as_one_engine_does(server, vision_model):
    message = user(saved(picture()) + bytes(13 * 2**20))  # past the usual limit of a body
    with LLM(vision_model) as llm:
        [expected] = llm.chat([message], SamplingParams(max_tokens=8, temperature=0), False)
    for _ in range(2):
        [choice] = server.chat(message["content"], model="vision").json["choices"]
        assert choice["message"]["content"] == expected.outputs[0].text


def test_each_replica_serves_an_adapter_by_its_name(server, model, tiny_llama):
    params = SamplingParams(max_tokens=20, temperature=0, ignore_eos=True)
    tuned = LoRARequest("tuned", 1, f"{model}-adapter")
    with LLM(tiny_llama, enable_lora=True) as llm:
        outputs = llm.generate(["Hello"] * 2, params, lora_request=[tuned, None], use_tqdm=False)
    own, plain = (each.outputs[0].text for each in outputs)
    assert own != plain
    fields = {"max_tokens": 20, "temperature": 0, "ignore_eos": True}
    for name, text in (("tuned", own), ("tuned", own), ("other", plain)):
        reply = server.complete(model=name, **fields).json
        assert (reply["model"], reply["choices"][0]["text"]) == (name, text)
    refused = server.post("/v1/unload_lora_adapter", {"lora_name": "tuned"})
    assert refused.error["code"] == "unsupported_with_replicas"


def test_a_call_streams_through_the_front(server):
    city = {"properties": {"city": {"const": "Oslo " * 40}}, "required": ["city"]}
    tools = [{"type": "function", "function": {"name": "go", "parameters": city}}]
    fields = {"tools": tools, "tool_choice": tools[0], "max_tokens": 400}
    choices = [chunk["choices"][0] for chunk in server.chat(stream=True, **fields).chunks]
    parts = [call["function"] for each in choices for call in each["delta"].get("tool_calls", ())]
    assert (parts[0]["name"], choices[-1]["finish_reason"]) == ("go", "tool_calls")
    assert json.loads("".join(part["arguments"] for part in parts)) == {"city": "Oslo " * 40}


def test_a_stored_response_is_found_on_whichever_replica_made_it(server):
    fields = {"model": "tiny", "max_output_tokens": 4, "extra_body": {"ignore_eos": True}}
    with server.openai(KEY) as client:
        before = server.by_replica("vllm:request_success_total")
        firsts = [client.responses.create(**fields, input=f"{n} the cat " * 200) for n in "ab"]
        after = server.by_replica("vllm:request_success_total")
        assert [after[rank] - before[rank] for rank in after] == [1, 1]
        for first in (*firsts[::-1], firsts[0]):  # by load alone, one would change replica
            assert client.responses.retrieve(first.id) == first
            items = [{"type": "item_reference", "id": firsts[1].output[0].id}]
            items.append({"role": "user", "content": "Go on"})
            *_, last = client.responses.create(
                **fields, input=items, previous_response_id=first.id, stream=True
            )
            assert last.response.previous_response_id == first.id
            cached = last.response.usage.input_tokens_details.cached_tokens
            assert cached > first.usage.input_tokens - 32
        for first in firsts:
            client.responses.delete(first.id)
            with pytest.raises(openai.NotFoundError):
                client.responses.retrieve(first.id)
            with pytest.raises(openai.NotFoundError) as refusal:
                client.responses.create(**fields, input="a", previous_response_id=first.id)
            assert refusal.value.code == "previous_response_not_found"


def test_an_agents_messages_stay_on_the_replica_that_has_their_prefix(server):
    def ask(header, name, *later):
        texts = (f"x-anthropic-billing-header: {header}", f"{name} the dog " * 200)
        body = {"model": "tiny", "max_tokens": 2, "messages": [{"role": "user", "content": "Go"}]}
        body["system"] = [{"type": "text", "text": text} for text in texts]
        body["messages"] += later
        return server.post("/v1/messages?beta=true", body).json["usage"]

    firsts = {name: ask(0, name) for name in "cd"}
    for header, name in enumerate("dcc", 1):  # by load alone, one would change replica
        usage = ask(header, name, {"role": "system", "content": "Go on"})
        assert usage["cache_read_input_tokens"] > firsts[name]["input_tokens"] - 32
    assert server.post("/v1/messages", {"model": "tiny"}).json["type"] == "error"


def test_requests_with_no_seed_differ_from_replica_to_replica(server):
    replies = [server.complete(model="other", temperature=1, max_tokens=20) for _ in range(2)]
    assert replies[0].json["choices"][0]["text"] != replies[1].json["choices"][0]["text"]


def test_every_route_keeps_its_key_its_errors_and_its_request_id(server):
    assert server.get("/v1/models", Authorization="Bearer wrong").status == 401
    assert server.get("/health", Authorization="").status == 200
    names = [card["id"] for card in server.get("/v1/models").json["data"]]
    assert names == ["tiny", "team/tiny", "other", "tuned", "embedder", "vision"]
    assert server.get("/v1/models/team/tiny").json["id"] == "team/tiny"
    assert server.post("/tokenize", {"model": "tiny", "prompt": "Hello"}).json["count"] > 0
    assert "/v1/chat/completions" in server.get("/openapi.json").json["paths"]
    info = server.get("/server_info")
    assert b'"data_parallel_size":2' in info.body
    assert KEY.encode() not in info.body

    assert server.complete(model="absent").error["code"] == "model_not_found"
    refused = server.complete(stream=True, max_tokens=-1)
    assert (refused.status, refused.error["param"]) == (400, "max_tokens")
    assert "not valid JSON" in server.post("/v1/completions", b"{").error["message"]
    named = server.chat(request_id="mine")
    assert (named.headers.get_all("x-request-id"), named.json["id"][-4:]) == (["mine"], "mine")


def test_a_conversation_stays_with_its_cache_and_a_reset_reaches_every_replica(server):
    prompts = [random.Random(seed).choices(range(5, 200), k=200) for seed in range(3)]
    before = server.by_replica("vllm:prompt_tokens_total")
    assert [cached_tokens(server.complete(prompt=each)) for each in prompts] == [0] * 3
    after = server.by_replica("vllm:prompt_tokens_total")
    assert sorted(after[rank] - before[rank] for rank in "01") == [200, 400]
    # In turns, an odd number of prompts would each go to the other replica.
    later = [server.complete(prompt=[*each, 9, 9], model="team/tiny") for each in prompts]
    assert list(map(cached_tokens, later)) == [192] * 3
    assert server.post("/reset_prefix_cache").json == {"success": True}
    again = [cached_tokens(server.complete(prompt=each)) for each in (prompts[1], prompts[0])]
    again += [cached_tokens(server.complete(prompt=prompts[2]))]
    assert again == [0] * 3


def test_a_hot_prefix_spills_over_and_leaving_cancels_on_the_replica(server):
    waiting = "vllm:num_requests_waiting"
    with server.paused():
        connections = [
            server.start(**LONG | {"prompt": [8] * 300, "stream": index % 2 == 0})
            for index in range(8)
        ]
        wait_until(lambda: server.metric(waiting) == 8)
        assert sorted(server.by_replica(waiting).values()) in ([3, 5], [4, 4])
        assert server.metric("ebbtide:router_choices_total", reason="overload") >= 1
        for connection in connections:
            connection.close()
        server.wait_until_idle()
    assert server.metric("vllm:request_success_total", finished_reason="abort") == 8


def test_metrics_show_each_replica_once(server):
    lines = server.get("/metrics").body.decode().splitlines()
    heads = [line.rpartition(" ")[0] for line in lines if not line.startswith("# HELP")]
    assert len(heads) == len(set(heads))
    assert server.metric("ebbtide:replicas") == 2
    assert server.by_replica("ebbtide:memory_limit_bytes") == {"0": 1 << 30, "1": 1 << 30}


def test_admin_routes_reach_every_replica_or_are_refused_by_name(server):
    with server.paused():
        assert server.by_replica("ebbtide:sleeping") == {"0": 1, "1": 1}
        assert server.get("/is_sleeping").json == {"is_sleeping": True}
    assert server.post("/sleep?level=9").error["param"] == "level"
    assert server.post("/start_profile").status == 200
    assert server.post("/stop_profile").json["table"].count(".trace.json") == 2
    for method, path in (("POST", "/memory_limit"), ("DELETE", "/v1/models/tiny")):
        assert "not supported with replicas" in server.request(method, path).error["message"]


def test_a_killed_replica_costs_only_the_streams_that_it_had_begun(server, ray_cluster):
    client = server.openai(KEY)
    endless = {"messages": [{"role": "user", "content": "Hi"}], "extra_body": {"ignore_eos": True}}
    streams = [
        client.chat.completions.create(model="tiny", stream=True, **endless) for _ in range(2)
    ]
    for stream in streams:
        next(stream)
    with server.paused():
        unbegun = [server.start(prompt="Hi", stream=True) for _ in range(2)]
        unbegun += [server.start(prompt="Hi") for _ in range(2)]
        wait_until(lambda: server.metric("vllm:num_requests_waiting") == 4)
        assert server.by_replica(RUNNING) == {"0": 1, "1": 1}
        victim, survivor = engines_below(ray_cluster.keeper)
        victim.parent().kill()
        wait_until(lambda: server.metric("ebbtide:router_lost_requests_total") == 3)
        assert server.get("/health").status == 200
    for connection in unbegun[:2]:
        assert text_of(Reply.read(connection.getresponse()).chunks)
    assert [connection.getresponse().status for connection in unbegun[2:]] == [200, 200]
    assert server.complete().status == 200

    assert server.post("/sleep?level=0&mode=abort").status == 200
    endings = []
    for stream in streams:
        try:
            endings.append(list(stream)[-1].choices[0].finish_reason)
        except openai.APIError as error:
            endings.append(error.code)
    assert sorted(endings) == ["abort", "engine_unavailable"]
    assert server.post("/wake_up").status == 200

    wait_until(lambda: server.metric("ebbtide:replicas") == 2, "another replica", PATIENCE)
    engines = engines_below(ray_cluster.keeper)
    assert (len(engines), victim in engines, survivor in engines) == (2, False, True)
    assert "Traceback" not in server.log


def test_a_killed_command_leaves_nothing_on_the_cluster(server, ray_cluster):
    connection = server.start(**LONG, stream=True)
    connection.getresponse()
    assert processes_with("ray::Serve", ray_cluster.keeper)
    assert processes_with("Janitor", ray_cluster.keeper)
    psutil.Process(server.process.pid).kill()
    wait_until(lambda: not processes_with("ray::Serve", ray_cluster.keeper), "Serve to end")
    wait_until(lambda: not engines_below(ray_cluster.keeper), "the engines to end")
    wait_until(lambda: not processes_with("Janitor", ray_cluster.keeper), "the janitor to end")
