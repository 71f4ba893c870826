"""Adapters by name: over HTTP, in a batch job, and far more of them than the limit holds."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from ebbtide import LLM, SamplingParams
from ebbtide.config.engine import EngineSettings
from ebbtide.engine_core.resolution import dry_run
from ebbtide.lora.request import LoRARequest
from tests.adapters import CONFIG, write_adapter
from tests.batch import jobs
from tests.checkpoints import edit_json, write_checkpoint
from tests.server.servers import LONG, wait_until
from tests.server.watching import within

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
ASKED = {"prompt": jobs.OPENING, "max_tokens": 6, "ignore_eos": True, "temperature": 0}


def offline_texts(base, folders, **settings):
    adapters = [folder and LoRARequest("a", 1, folder) for folder in folders]
    params = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
    with LLM(base, enable_lora=True, **settings) as llm:
        outputs = [
            llm.generate(ASKED["prompt"], params, lora_request=each, use_tqdm=False)[0]
            for each in adapters
        ]
    return [each.outputs[0].text for each in outputs]


def text_from(server, name):
    reply = server.complete(model=name, **ASKED)
    assert reply.status == 200, reply.body
    assert reply.json["model"] == name
    return reply.json["choices"][0]["text"]


def test_adapters_are_listed_asked_for_replaced_and_unloaded(launch, long_llama, tmp_path):
    first, second = (write_adapter(tmp_path / str(n), long_llama, seed=n) for n in (0, 1))
    of_base, of_first, of_second = texts = offline_texts(long_llama, [None, first, second])
    assert len(set(texts)) == 3
    flags = ("--enable-lora", "--lora-modules", f"team/sql={first}", "--admin-api-key", "secret")
    server = launch(*flags, environment={"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "True"}).ready()
    cards = [(each["id"], each["parent"]) for each in server.get("/v1/models").json["data"]]
    assert cards == [("tiny", None), ("team/sql", "tiny")]
    assert server.get("/v1/models/team/sql").json["root"] == str(first)
    assert [text_from(server, name) for name in ("tiny", "team/sql")] == [of_base, of_first]
    assert server.chat(model="team/sql", stream=True).chunks[0]["model"] == "team/sql"
    assert server.post("/tokenize", {"model": "team/sql", "prompt": "Hello"}).status == 200

    body = {"lora_name": "team/sql", "lora_path": str(second)}
    assert server.post(LOAD, body).status == 401
    assert server.post("/reset_prefix_cache").status == 404
    server.headers = {"Authorization": "Bearer secret"}
    assert "load_inplace" in server.post(LOAD, body).error["message"]
    assert server.post(LOAD, body | {"lora_name": "tiny", "load_inplace": True}).status == 400
    assert text_from(server, "team/sql") == of_first
    assert server.post(LOAD, body | {"load_inplace": True}).body.startswith(b"Success")
    assert text_from(server, "team/sql") == of_second
    edit_json(first / CONFIG, use_dora=True)
    refused = server.post(LOAD, body | {"lora_path": str(first), "load_inplace": True})
    assert (refused.status, "use_dora" in refused.error["message"]) == (400, True)
    assert text_from(server, "team/sql") == of_second

    running = server.start(model="team/sql", **LONG)
    labels = {"running_lora_adapters": "team/sql", "waiting_lora_adapters": ""}
    wait_until(lambda: any(labels.items() <= each.labels.items() for each in server.samples()))
    assert server.post(UNLOAD, {"lora_name": "team/sql"}).status == 200
    assert server.metric("vllm:lora_requests_info", **labels) > 0
    running.close()
    assert server.complete(model="team/sql").status == 404
    assert server.post(UNLOAD, {"lora_name": "team/sql"}).status == 404
    assert "Traceback" not in server.log


def test_a_batch_job_takes_names_and_resumes_only_with_the_same_adapter(tiny_llama, tmp_path):
    adapter = write_adapter(tmp_path / "adapter", tiny_llama)
    lines = [jobs.completion(name, model=name, **ASKED) for name in ("tiny", "sql")]
    files = jobs.write_batch(tmp_path / "in.jsonl", lines), tmp_path / "out.jsonl"
    flags = ("--enable-lora", "--lora-modules", f"sql={adapter}")
    jobs.run(tiny_llama, *files, *flags)
    texts = [each["response"]["body"]["choices"][0]["text"] for each in jobs.read_lines(files[1])]
    assert texts == offline_texts(tiny_llama, [None, adapter])
    write_adapter(adapter, tiny_llama, seed=1)
    assert b"adapter 'sql'" in jobs.run(tiny_llama, *files, *flags, status=2).stderr


@pytest.mark.skipif(sys.platform != "linux", reason="needs proportional set sizes")
def test_200_adapters_are_served_under_a_limit_that_holds_20(launch, tmp_path):
    base = write_checkpoint(tmp_path / "base", hidden_size=512, intermediate_size=1024)
    folders = [write_adapter(tmp_path / str(n), base, 32, n) for n in range(200)]
    size = (folders[0] / "adapter_model.safetensors").stat().st_size
    small = {"max_model_len": 128, "max_num_seqs": 64, "max_num_batched_tokens": 64}
    plan = dry_run([EngineSettings.from_keywords(base, enable_lora=True, **small)]).plan
    limit = plan.non_kv_bytes + 19 * size  # the plan keeps room for about one
    flags = [f"--{name}={value}" for name, value in small.items()]
    flags += ["--enable-lora", "--lora-modules", *(f"{each.name}={each}" for each in folders)]
    server = launch(*flags, "--memory-limit", limit, model=base).ready()
    most_loaded = 0

    def ask(folder):
        nonlocal most_loaded
        text = text_from(server, folder.name)
        if folder.name.endswith("0"):
            most_loaded = max(most_loaded, server.metric("ebbtide:adapters_loaded"))
        return text

    with within(server, limit), ThreadPoolExecutor(40) as clients:
        texts = list(clients.map(ask, folders))
    print(f"The limit was {limit / 2**20:.0f} MiB, with at most {most_loaded} adapters loaded.")
    assert 1 < most_loaded <= 20
    assert server.metric("ebbtide:adapter_loads_total") >= 200
    assert texts[::10] == offline_texts(base, folders[::10], **small)
