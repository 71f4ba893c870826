"""What an operator relies on: access, logs, metrics, health, and how the server starts and ends."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import ssl
from types import SimpleNamespace

import psutil
import pytest
import trustme

from ebbtide.cli import main
from ebbtide.metrics.engine import STEP_BOUNDS, EngineStats, Histogram, PromptProgress
from ebbtide.serving import stats_log
from ebbtide.types.drafts import DraftCounts
from tests.checkpoints import copy_checkpoint, write_checkpoint
from tests.server.servers import LONG, PATIENCE, Reply, Server, has_ended, wait_until

WRONG_KEYS = [
    "",
    "Bearer",
    "Bearer first",
    "Bearer first-secret2",
    "Basic first-secret",
    "Bearer é",
]


def test_every_route_but_health_and_metrics_needs_the_key(guarded):
    paths = guarded.get("/openapi.json").json["paths"]
    routes = [(method.upper(), path) for path in paths for method in paths[path]]
    for method, path in [*routes, ("GET", "/openapi.json"), ("GET", "/absent")]:
        for variant in (path, f"/llm{path}", f"{path}/"):
            status = guarded.request(method, variant, None, {"Authorization": ""}).status
            assert status == (200 if path in ("/health", "/ping", "/metrics") else 401), variant
    for key in WRONG_KEYS:
        assert guarded.get("/version", Authorization=key).error["code"] == "invalid_api_key"
    assert guarded.get("/llm/version", Authorization="bearer second-secret").status == 200


def test_secrets_stay_out_of_the_settings_and_the_log(guarded):
    info = guarded.get("/server_info")
    assert info.json["server"]["stream_interval"] == 4
    assert info.json["models"]["tiny"]["block_size"] == 16
    assert b"-secret" not in info.body
    assert guarded.get("/v1/models?key=first-secret").status == 200
    assert '"GET /v1/models HTTP/1.1" 200' in guarded.log
    assert "-secret" not in guarded.log


def test_tls_is_not_optional(guarded):
    with socket.create_connection(("127.0.0.1", guarded.port), PATIENCE) as sock:
        sock.sendall(b"GET /health HTTP/1.1\r\n\r\n")
        with contextlib.suppress(ConnectionError):
            assert not sock.recv(100).startswith(b"HTTP")


def test_cors_is_off_unless_asked_for(server, guarded):
    def allowed(target, origin):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST", "Authorization": ""}
        headers["Access-Control-Request-Headers"] = "authorization"
        reply = target.request("OPTIONS", "/v1/completions", None, headers)
        return reply.headers["access-control-allow-origin"] == origin

    assert allowed(guarded, "https://friend.example")
    assert not allowed(guarded, "https://stranger.example")
    assert not allowed(server, "https://friend.example")
    assert server.post("/sleep", Origin="https://stranger.example").status == 403


def test_administrative_routes_need_their_flag(guarded):
    assert guarded.get("/is_sleeping").status == 200
    for path in ("/reset_prefix_cache", "/start_profile", "/memory_limit"):
        assert guarded.post(path).status == 404
    assert guarded.post("/v1/models", {"model": "a"}).status == 405
    assert guarded.request("DELETE", "/v1/models/tiny").status == 405


def test_prompts_are_logged_only_if_asked_for_and_on_one_line(server, guarded):
    for target in (server, guarded):
        assert target.complete(prompt="my diary\nERROR forged", request_id="a\nERROR").status == 200
    assert "my diary" not in server.log
    assert "my diary" in guarded.log
    assert "\nERROR" not in guarded.log


@pytest.mark.parametrize("name", ["a\x1b[2J", "a\nb", "a\x9b2J", "a\u202eb"])
def test_a_model_name_with_a_control_character_is_refused(server, long_llama, name):
    reply = server.post("/v1/models", {"model": str(long_llama), "served_model_name": ["b", name]})
    assert (reply.status, "control character" in reply.error["message"]) == (400, True)
    assert name not in server.get("/metrics").body.decode() + server.log


def test_a_foreign_page_gets_nothing_from_a_server_with_default_settings(server):
    host = f"rebound.example:{server.port}"
    reply = server.post("/v1/completions", {"prompt": "a"}, Host=host, Origin=f"http://{host}")
    assert reply.status == server.get("/server_info", Host=host).status == 403
    assert "--allowed-hosts" in reply.error["message"]


def test_a_requests_own_template_runs_where_it_is_trusted(guarded):
    assert guarded.chat(chat_template="{{ 'Hello' }}").json["usage"]["prompt_tokens"] == 1


def test_metrics_count_what_clients_were_told(server):
    def totals():
        samples = [s for s in server.samples() if s.labels.get("model_name") == "picky"]
        return {
            (s.name, s.labels.get("finished_reason") or s.labels.get("le")): s.value
            for s in samples
        }

    before = totals()
    fields = {"model": "picky", "prompt": list(range(10, 50)), "max_tokens": 7, "ignore_eos": True}
    assert server.complete(**fields).status == server.complete(**fields, stream=True).status == 200
    rises = {key: value - before[key] for key, value in totals().items()}
    expected = {
        "prompt_tokens_total": 80,
        "generation_tokens_total": 14,
        "prefix_cache_queries_total": 80,
        "prefix_cache_hits_total": 32,
        "num_preemptions_total": 0,
        "request_prompt_tokens_sum": 80,
        "request_generation_tokens_sum": 14,
        "request_max_num_generation_tokens_sum": 14,
        "request_params_max_tokens_sum": 14,
        "request_params_n_sum": 2,
        "inter_token_latency_seconds_count": 12,
        "time_to_first_token_seconds_count": 2,
        "request_time_per_output_token_seconds_count": 2,
        "e2e_request_latency_seconds_count": 2,
    }
    assert {name: rises[f"vllm:{name}", None] for name in expected} == expected
    assert rises["vllm:request_success_total", "length"] == 2
    assert [rises["vllm:request_prompt_tokens_bucket", le] for le in ("20.0", "50.0", "+Inf")] == [
        0,
        2,
        2,
    ]
    phases = [
        rises[f"vllm:request_{name}_time_seconds_sum", None]
        for name in ("queue", "prefill", "decode")
    ]
    assert min(phases) > 0
    assert sum(phases) == pytest.approx(rises["vllm:e2e_request_latency_seconds_sum", None])
    assert server.metric("vllm:cache_config_info", model_name="picky", block_size="16") == 1
    for process in ("engine", "http"):
        assert server.metric("ebbtide:gc_pause_seconds_count", process=process) >= 0


def test_a_refused_request_is_not_counted_as_aborted(server):
    before = server.metric("vllm:request_success_total")
    assert server.complete(**LONG, n=100, guided_regex="(").status == 400
    assert server.metric("vllm:request_success_total") == before


def test_statistics_are_logged_only_while_busy(monkeypatch, caplog):
    class Model:
        name, num_open_requests = "tiny", 0

        def running_and_waiting(self, engine):
            return 0, 0

    state = SimpleNamespace(engine=None)
    client = SimpleNamespace(stats=SimpleNamespace(models={"tiny": state}))
    generated = iter([0, 40, 40, 90, 90])

    async def ten_seconds_pass(seconds):
        count = next(generated, None)
        if count is None:
            raise TimeoutError
        drafts = DraftCounts(4, 10, [4, 2]) if count > 40 else DraftCounts.empty()
        steps = Histogram.empty(STEP_BOUNDS)
        prompts = [PromptProgress(0, 1000, 4000)] * 6 if count == 40 else []
        state.engine = EngineStats(0, 0, 0.0, 0, count, 8, 2, 0, 0, steps, drafts, prompts=prompts)

    monkeypatch.setattr(stats_log, "asyncio", SimpleNamespace(sleep=ten_seconds_pass))
    async_llm = SimpleNamespace(models={"tiny": Model()}, client=client)
    with caplog.at_level(logging.INFO, "ebbtide"), pytest.raises(TimeoutError):
        asyncio.run(stats_log.log_stats_forever(async_llm))
    first, of_prompts, second, of_drafts = caplog.messages
    assert of_prompts.endswith("1,000 of 4,000 tokens (25%); 2 more")
    assert ["hit rate: 25.0%" in message for message in (first, second)] == [True, True]
    assert "length: 2.50, Accepted: 6 tokens, Drafted: 10 tokens" in of_drafts


def test_health_fails_while_the_engine_is_stopped(guarded):
    guarded.engine.suspend()
    try:
        wait_until(lambda: guarded.get("/health").status == 503)
        assert "no progress" in guarded.get("/health").error["message"]
        assert guarded.get("/metrics").status == 200
    finally:
        guarded.engine.resume()
    wait_until(lambda: guarded.get("/health").status == 200)


def test_a_long_prefill_step_is_progress(launch, tmp_path):
    shape = {"hidden_size": 128, "num_hidden_layers": 200, "max_position_embeddings": 8192}
    model = write_checkpoint(tmp_path, weights=False, **shape)
    flags = ("--load-format", "dummy", "--max-num-batched-tokens", "8192", "--stall-timeout", "1")
    server = launch(*flags, model=model).ready()
    with contextlib.closing(server.start(prompt=[5] * 8000, max_tokens=1)):
        # Each scrape waits half a second for the step, so these outlast the timeout twice over.
        for _ in range(4):
            server.samples()
            assert server.get("/health").status == 200
        os.killpg(server.process.pid, signal.SIGINT)
        assert server.wait_for_exit() == 130
    assert "Traceback" not in server.log


def test_a_long_prompt_shows_its_progress_and_a_short_one_passes_it(launch, tmp_path, capsys):
    shape = {"hidden_size": 128, "num_hidden_layers": 100, "max_position_embeddings": 32768}
    model = write_checkpoint(tmp_path, weights=False, **shape)
    server = launch("--load-format", "dummy", "--enable-sleep-mode", model=model).ready()
    with contextlib.closing(server.start(prompt=[5] * 32_000, max_tokens=1)):
        wait_until(lambda: server.metric("ebbtide:prefill_tokens", state="computed"))
        assert server.complete(prompt=[6] * 10, max_tokens=2).status == 200
        with server.paused():
            computed = int(server.metric("ebbtide:prefill_tokens", state="computed"))
            assert server.metric("ebbtide:prefill_tokens", state="remaining") == 32_000 - computed
            assert server.metric("vllm:prompt_tokens_total") == computed + 10
            assert server.metric("vllm:num_requests_running") == 1
            assert main(["top", "--port", str(server.port), "--once", "--interval", "0.05"]) == 0
    assert f"{computed:,}/32,000" in capsys.readouterr().out


def test_a_unix_socket_with_a_key_from_the_environment(launch, tmp_path):
    path = tmp_path / "s"
    with socket.socket(socket.AF_UNIX) as abandoned:
        abandoned.bind(str(path))
    server = launch("--uds", path, environment={"VLLM_API_KEY": "secret"}).ready()
    assert server.complete().status == 401
    server.headers = {"Authorization": "Bearer secret"}
    assert server.complete(model=None).status == 200
    assert launch("--uds", path).process.wait(PATIENCE) == 1  # in use, which may pass
    server.process.terminate()
    assert server.wait_for_exit() == 0
    assert not path.exists()


def test_client_certificates_can_be_demanded(launch, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "authority.pem")
    own = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem
    own.write_to_path(tmp_path / "own.pem")
    flags = ("--ssl-certfile", tmp_path / "own.pem", "--ssl-ca-certs", tmp_path / "authority.pem")
    server = launch(*flags, "--ssl-cert-reqs", 2).ready()
    server.tls = ssl.create_default_context()
    authority.configure_trust(server.tls)
    with server.socket() as anonymous, contextlib.suppress(OSError):
        anonymous.sendall(b"GET /health HTTP/1.1\r\n\r\n")
        assert anonymous.recv(100) == b""
    authority.issue_cert("client.example").configure_cert(server.tls)
    assert server.get("/health").status == 200


def test_localhost_a_role_and_forced_usage(launch):
    flags = ("--host", "localhost", "--response-role", "bot", "--enable-force-include-usage")
    server = launch(*flags).ready()
    *chunks, last = server.chat(stream=True, ignore_eos=True).chunks
    assert chunks[0]["choices"][0]["delta"]["role"] == "bot"
    assert all(chunk["usage"]["completion_tokens"] > 0 for chunk in chunks)
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 8)


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_drains_open_requests_and_takes_no_new_ones(launch, how):
    server = launch().ready()
    fields = LONG | {"max_tokens": 3000}
    with contextlib.closing(server.start(**fields, stream=True, return_token_ids=True)) as open_one:
        response = open_one.getresponse()
        server.engine.suspend()
        os.killpg(server.process.pid, how)  # as a service manager or a closed terminal does
        wait_until(lambda: "Stopping once" in server.log)
        with pytest.raises(ConnectionRefusedError):
            server.socket()
        server.engine.resume()
        chunks = Reply.read(response).chunks
    assert sum(len(chunk["choices"][0]["token_ids"]) for chunk in chunks) == 3000
    assert server.wait_for_exit() == 0
    assert f"Got {how.name}" in server.log


def test_a_server_under_nohup_outlives_its_terminal(tmp_path, long_llama):
    with Server(tmp_path, long_llama, prefix=["nohup"]) as server:
        os.killpg(server.ready().process.pid, signal.SIGHUP)
        assert [server.complete(model=None).status for _ in range(2)] == [200, 200]
        assert "SIGHUP" not in server.log


def open_one_of_each(server):
    whole = server.start(**LONG)
    streamed = server.start(**LONG, stream=True)
    wait_until(lambda: server.metric("vllm:num_requests_running") == 2)
    return whole, streamed


def assert_both_fail(whole, streamed, cause):
    with contextlib.closing(whole), contextlib.closing(streamed):
        assert cause in Reply.read(streamed.getresponse()).chunks[-1]["error"]["message"]
        reply = Reply.read(whole.getresponse())
        assert reply.status == 503
        assert cause in reply.error["message"]


def test_requests_that_outlast_the_drain_get_an_error(launch):
    server = launch("--shutdown-timeout", "0.1").ready()
    connections = open_one_of_each(server)
    server.process.terminate()
    assert_both_fail(*connections, "shut down")
    assert server.wait_for_exit() == 0
    assert "Traceback" not in server.log


def test_a_dead_engine_fails_open_requests_and_ends_the_server(launch):
    server = launch().ready()
    connections = open_one_of_each(server)
    server.engine.kill()
    assert_both_fail(*connections, "the engine has died")
    assert server.wait_for_exit() == 1
    assert "SIGKILL" in server.log.splitlines()[-1]
    assert "Traceback" not in server.log


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM])
def test_a_server_ended_while_it_starts_leaves_no_engine(launch, how):
    server = launch()
    [engine] = wait_until(psutil.Process(server.process.pid).children)
    server.process.send_signal(how)
    wait_until(lambda: has_ended(engine))
    server.process.wait(PATIENCE)
    assert "Traceback" not in server.log


def test_a_killed_server_leaves_no_engine(launch):
    server = launch().ready()
    with contextlib.closing(server.start(**LONG, stream=True)) as connection:
        connection.getresponse().readline()
        server.process.kill()
        assert server.wait_for_exit() == -signal.SIGKILL


def test_what_prevents_a_start_is_told_in_one_line(launch, server, long_llama, tmp_path):
    broken = copy_checkpoint(long_llama, tmp_path / "broken")
    weights = (broken / "model.safetensors").read_bytes()
    (broken / "model.safetensors").unlink()
    (broken / "model.safetensors").write_bytes(weights[:-100])
    attempts = {
        "already in use": launch("--port", server.port),
        "model.safetensors": launch(model=broken),
        "absent": launch(model=tmp_path / "absent"),
        "--ssl-certfile": launch("--ssl-certfile", tmp_path / "no.pem"),
    }
    for cause, attempt in attempts.items():
        assert attempt.process.wait(PATIENCE) in ((1,) if cause == "already in use" else (1, 2))
        [line] = [line for line in attempt.log.splitlines() if not line.startswith("INFO")]
        assert cause in line
