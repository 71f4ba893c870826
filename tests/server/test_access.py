"""Host names, origins and keys, through the application with no engine and no socket."""

import asyncio
import json

import pytest

from ebbtide.cli.commands import run_command
from ebbtide.config.keys import with_keys
from ebbtide.config.layers import serve_settings_from
from ebbtide.server.app import build_app
from ebbtide.server.http.asgi import Peer
from ebbtide.server.routes import OPERATIONS
from ebbtide.serving.memory.budget import RequestBudget
from ebbtide.types.errors import SettingsError
from tests.config.command_line import serve_settings

VARIABLES = ("EBBTIDE_API_KEY", "VLLM_API_KEY", "EBBTIDE_ADMIN_API_KEY")
ADMINISTRATIVE = {
    *("POST /models/load", "POST /models/unload"),
    "POST /v1/load_lora_adapter",
    "POST /v1/unload_lora_adapter",
    *("POST /v1/models", "DELETE /v1/models/{model}", "POST /memory_limit"),
    *("POST /sleep", "POST /wake_up", "GET /is_sleeping", "POST /reset_prefix_cache"),
    *("POST /start_profile", "POST /stop_profile"),
}


@pytest.fixture(autouse=True)
def _no_keys_in_the_environment(monkeypatch):
    for name in VARIABLES:
        monkeypatch.delenv(name, raising=False)


def call(flags, route="POST /v1/completions", scheme="http", **headers):
    """Returns the status, and the error's message or else the request's tenant."""
    sent = []

    async def send(message):
        sent.append(message)

    async def perform(operation, exchange):
        await exchange.reply(exchange.tenant)

    method, path = route.split()
    scope = {"type": "http", "scheme": scheme, "method": method, "path": path, "query_string": b""}
    scope["state"] = {"connection": Peer(RequestBudget.fixed())}
    headers["content_type"] = "application/json"
    scope["headers"] = [(k.replace("_", "-").encode(), v.encode()) for k, v in headers.items()]
    app = build_app(with_keys(serve_settings(f"m {flags}")).server, OPERATIONS, perform)
    asyncio.run(app(scope, None, send))
    status, body = sent[0]["status"], json.loads(sent[1]["body"])
    return status, body if status == 200 else body["error"]["message"]


@pytest.mark.parametrize("flags", ["", "--host localhost", "--host ::1", "--admin-api-key k"])
def test_a_keyless_server_on_loopback_answers_only_to_loopback_names(flags):
    for host in ("localhost", "LocalHost.:80", "a.localhost:1", "127.0.0.2:8000", "[::1]:8000"):
        assert call(flags, host=host)[0] == 200, host
    foreign = ["a.example", "localhost.a.example", "127.0.0.1.a.example:8000", "notlocalhost"]
    for host in (*foreign, "192.0.2.1", "[2001:db8::1]", "a.example@localhost", "[", "é"):
        for route in ("GET /server_info", "GET /metrics", "GET /absent"):
            status, message = call(flags, route, host=host)
            assert (status, "--allowed-hosts" in message) == (403, True), host


@pytest.mark.parametrize(
    ("flags", "host", "status"),
    [
        ("--allowed-hosts LLM.example:443", "llm.example:8000", 200),
        ("--allowed-hosts llm.example", "a.llm.example", 403),
        ("--allowed-hosts *.example", "a.llm.example", 200),
        ("--allowed-hosts *.llm.example", "notllm.example", 403),
        ("--allowed-hosts 2001:db8::1", "[2001:db8::1]:80", 200),
        ("--allowed-hosts *", "a.example", 200),
        ("--allowed-origins *", "a.example", 403),
        ("--api-key k", "a.example", 200),
        ("--uds s", "a.example", 200),
        ("--host 0.0.0.0", "a.example", 200),
        ("--host 0.0.0.0 --allowed-hosts llm.example", "a.example", 403),
        ("--host 0.0.0.0 --allowed-hosts llm.example", "192.0.2.1:8000", 200),
    ],
)
def test_other_host_names_follow_the_settings(flags, host, status):
    assert call(flags, host=host, authorization="Bearer k")[0] == status


@pytest.mark.parametrize(
    ("flags", "host", "origin", "status"),
    [
        ("", "localhost:8000", "http://localhost:8000", 200),
        ("", "[::1]:8000", "http://[::1]:8000", 200),
        ("", "localhost:80", "http://localhost", 200),
        ("", "localhost:8000", "http://localhost:3000", 403),
        ("", "localhost:8000", "http://localhost", 403),
        ("", "localhost:8000", "https://a.example", 403),
        ("", "localhost:8000", "app://localhost:8000", 403),
        ("", "localhost:8000", "null", 403),
        ("--allowed-hosts llm.example", "llm.example", "https://llm.example", 200),
        ("--allowed-hosts llm.example", "localhost", "https://llm.example", 403),
        ("--host 0.0.0.0", "192.0.2.1:8000", "http://192.0.2.1:8000", 200),
        ("--host 0.0.0.0", "rebound.example:8000", "http://rebound.example:8000", 403),
        ("--api-key k", "llm.example", "https://llm.example", 200),
        ("--api-key k", "llm.example", "https://a.example", 403),
        ("--allowed-origins https://a.example", "localhost", "https://a.example", 200),
        ("--allowed-origins https://a.example", "localhost", "http://a.example", 403),
        ("--allowed-origins *", "localhost", "null", 200),
    ],
)
def test_only_the_servers_own_pages_and_those_allowed_may_call(flags, host, origin, status):
    headers = {"host": host, "origin": origin, "authorization": "Bearer k"}
    for route in ("POST /v1/completions", "GET /health", "HEAD /version", "DELETE /v1/models/m"):
        assert call(flags, route, **headers)[0] == status, route
    if status == 403:
        assert call(flags, "OPTIONS /", access_control_request_method="POST", **headers)[0] == 403


def test_a_plain_page_is_foreign_to_a_server_with_tls():
    assert call("", scheme="https", host="localhost", origin="https://localhost")[0] == 200
    assert call("", scheme="https", host="localhost", origin="http://localhost")[0] == 403


@pytest.mark.parametrize("operation", OPERATIONS, ids=lambda each: f"{each.method} {each.path}")
def test_an_admin_key_keeps_the_administrative_routes_from_other_keys(operation, monkeypatch):
    route = f"{operation.method} {operation.path}"

    def statuses(flags):
        keys = ("wrong", "user", "boss")
        return [call(flags, route, authorization=f"Bearer {key}")[0] for key in keys]

    is_admin = route in ADMINISTRATIVE
    stranger = 200 if operation.path in ("/health", "/ping", "/metrics") else 401
    assert statuses("--api-key user") == [stranger, 200, stranger]
    expected = [stranger, 403 if is_admin else 200, 200]
    assert statuses("--api-key user --admin-api-key boss") == expected
    monkeypatch.setenv("EBBTIDE_ADMIN_API_KEY", "boss")
    assert statuses("") == ([401, 401, 200] if is_admin else [200] * 3)


def test_each_key_is_a_tenant_unless_they_are_joined():
    def tenants(flags):
        return [call(flags, authorization=f"Bearer {key}")[1] for key in ("one", "two", "boss")]

    apart = tenants("--api-key one two --admin-api-key boss")
    assert len(set(apart) - {None}) == 3
    assert tenants("--api-key boss two one") == apart
    assert tenants("--api-key one two boss --share-prefix-cache") == tenants("") == [None] * 3


@pytest.mark.parametrize("name", ["api-key", "admin-api-key"])
@pytest.mark.parametrize("value", ["", "null", "~", "''", "' '", "[a, '']", "[a, null]", "\n  -"])
def test_a_blank_key_in_a_file_stops_the_start(tmp_path, name, value):
    (tmp_path / "serve.yaml").write_text(f"{name}: {value}\n")
    with pytest.raises(SettingsError, match=name):
        with_keys(serve_settings(f"m --config {tmp_path}/serve.yaml"))


@pytest.mark.parametrize("blank", ["", " \n"])
def test_a_blank_key_anywhere_else_stops_the_start(blank, monkeypatch, capsys):
    for flag in ("--api-key", "--admin-api-key"):
        assert run_command(["serve", "m", flag, blank]) == 2
        assert f"{flag} is empty" in capsys.readouterr().err
    for name in VARIABLES:
        with monkeypatch.context() as patch:
            patch.setenv(name, blank)
            assert run_command(["serve", "m"]) == 2
        assert f"${name} is set but empty" in capsys.readouterr().err
    with pytest.raises(SettingsError, match="api_key has no value"):
        with_keys(serve_settings_from({"model": "m", "api_key": None}))


def test_a_saved_config_keeps_its_meaning(tmp_path, tiny_llama, monkeypatch, capsys):
    def saved(name, *flags):
        assert run_command(["config", str(tiny_llama), "--format", "yaml", *flags]) == 0
        (tmp_path / name).write_text(capsys.readouterr().out)
        return f"--config {tmp_path / name}"

    assert call(saved("open.yaml"))[0] == 200
    guarded = saved("again.yaml", *saved("guarded.yaml", "--api-key", "k").split())
    with pytest.raises(SettingsError, match="api-key has no value"):
        call(guarded)
    assert call(f"{guarded} --api-key k")[0] == 401
    monkeypatch.setenv("VLLM_API_KEY", "k")
    assert call(guarded)[0] == 401
