"""Models, the memory limit, sleep and profiles can be changed while the server serves."""

import contextlib
import json
from pathlib import Path

import pytest

from tests.server.servers import LONG, Reply, wait_until

ODD_NAME = 'new/"one"\\ é'


def test_a_model_is_added_and_removed_while_another_streams(server, long_llama):
    with contextlib.closing(server.start(**LONG)):
        body = {"model": str(long_llama), "served_model_name": ODD_NAME, "max_model_len": 31_000}
        card = server.post("/v1/models", body).json
        assert (card["id"], card["root"], card["max_model_len"]) == (
            ODD_NAME,
            str(long_llama),
            31_000,
        )
    assert server.complete(model=ODD_NAME).json["choices"] == server.complete().json["choices"]
    assert "two models" in server.post("/v1/models", body).error["message"]

    with contextlib.closing(server.start(**LONG, model=ODD_NAME)) as running:
        wait_until(lambda: server.metric("vllm:num_requests_running", model_name=ODD_NAME))
        path = "/v1/models/new%2F%22one%22%5C%20%C3%A9"
        assert server.request("DELETE", path).json["deleted"]
        assert Reply.read(running.getresponse()).json["choices"][0]["finish_reason"] == "abort"
    assert server.complete(model=ODD_NAME).status == server.request("DELETE", path).status == 404


def test_a_model_that_cannot_be_added_changes_nothing(server, tiny_llama, tmp_path):
    before = server.get("/v1/models").json
    for body, cause in [
        ({}, "no model"),
        ({"model": str(tmp_path / "absent")}, "absent"),
        ({"model": str(tiny_llama), "max_num_seq": 1}, "max_num_seqs"),
        ({"model": str(tiny_llama), "memory_limit": "1GiB"}, "memory_limit"),
        ({"model": str(tiny_llama), "max_model_len": 1024, "num_gpu_blocks_override": 1}, "1,024"),
        ({"model": str(tiny_llama), "override_generation_config": {"top_p": 7}}, "top_p"),
    ]:
        reply = server.post("/v1/models", body)
        assert reply.status == 400
        assert cause in reply.error["message"]
    assert server.get("/v1/models").json == before


def test_a_change_that_fails_after_its_caller_has_left_is_logged_in_a_line(server, tiny_llama):
    body = {"model": str(tiny_llama), "max_model_len": 1024, "num_gpu_blocks_override": 1}
    body["served_model_name"] = "other"

    def is_logged():
        with contextlib.closing(server.send("POST", "/v1/models", body)):
            server.get("/v1/models")  # by now the change is under way, or it is tried again
        server.post("/v1/models", body)  # this one waits for its turn behind it
        return "failed after its caller had left" in server.log

    wait_until(is_logged)
    assert "never retrieved" not in server.log


def test_the_memory_limit_can_be_changed(server):
    for given, size in (("1500MiB", 1500 * 2**20), (2**31, 2**31)):
        assert server.post("/memory_limit", {"memory_limit": given}).json == {"memory_limit": size}
        assert server.metric("ebbtide:memory_limit_bytes") == size
    for body in ({"memory_limit": "10MiB"}, {"memory_limit": "lots"}, {"limit": 0.5}, {}):
        assert server.post("/memory_limit", body).status == 400
    assert server.metric("ebbtide:memory_limit_bytes") == 2**31


def test_memory_is_shown_by_model_and_page_state(server):
    def live(name):
        return server.metric("ebbtide:kv_memory_bytes", model_name=name, state="live")

    with contextlib.closing(server.start(**LONG)):
        wait_until(lambda: live("tiny"))
        assert live("smol") == 0
    weights = server.metric("ebbtide:model_memory_bytes", model_name="smol", use="weights")
    assert weights == pytest.approx(134_515_008 * 2, rel=0.05)
    assert weights < server.metric("ebbtide:memory_resident_bytes") < 2**31


def test_sleep_gives_memory_back_and_requests_wait_for_the_wake(server):
    expected = server.complete(model="picky").json["choices"]
    awake = server.metric("ebbtide:memory_resident_bytes")
    with contextlib.closing(server.start(**LONG)) as running:
        wait_until(lambda: server.metric("vllm:num_requests_running"))
        assert server.post("/sleep?level=1").json == {"is_sleeping": True}
        assert Reply.read(running.getresponse()).json["choices"][0]["finish_reason"] == "abort"
    assert server.metric("ebbtide:memory_resident_bytes") < awake - 200e6
    with contextlib.closing(server.start(model="picky", prompt="Hello")) as waiting:
        assert server.get("/health").status == 200
        assert server.post("/wake_up?tags=weights").json == {"is_sleeping": True}
        assert server.post("/wake_up?tags=kv_cache").json == {"is_sleeping": False}
        assert Reply.read(waiting.getresponse()).json["choices"] == expected
    assert server.get("/is_sleeping").json == {"is_sleeping": False}


def test_sleep_can_wait_for_open_requests(server):
    with contextlib.closing(server.start(**LONG | {"max_tokens": 2000}, stream=True)) as running:
        response = running.getresponse()
        assert server.post("/sleep?level=0&mode=wait").json == {"is_sleeping": True}
        assert Reply.read(response).chunks[-1]["choices"][0]["finish_reason"] == "length"
    assert server.post("/wake_up").json == {"is_sleeping": False}


def test_wrong_queries_are_refused(server):
    for path in ("/sleep?level=9", "/sleep?mode=nap", "/wake_up?tags=all", "/stop_profile"):
        assert server.post(path).status == 400
    assert server.post("/reset_prefix_cache?reset_running_requests=true").status == 400


def test_a_profile_has_the_engines_work_and_the_servers_on_one_timeline(server):
    assert server.post("/start_profile").status == 200
    server.complete(stream=True)
    profile = server.post("/stop_profile").json
    events = json.loads(Path(profile["trace"]).read_text())["traceEvents"]
    starts = {}
    for event in events:
        if event["ph"] == "X":
            starts.setdefault(event["name"], event["ts"])
    assert len(starts) > 3
    assert starts["render and send"] > min(starts.values()) >= 0
    assert "render and send" in profile["table"]


def test_a_busy_model_is_not_unloaded(server):
    connection = server.start(prompt=[5], max_tokens=30_000, ignore_eos=True, stream=True)
    connection.getresponse().readline()
    assert "open requests" in server.post("/models/unload", {"model": "tiny"}).error["message"]
    connection.close()
