"""A request that has no route is told where to go."""

import pytest


@pytest.mark.parametrize(
    ("method", "path", "status", "advice"),
    [
        ("POST", "/chat/completions", 404, "Use /llm/v1/chat/completions."),
        ("POST", "/llm/embeddings/", 404, "Use /llm/v1/embeddings."),
        ("GET", "/models/tiny", 404, "Use /llm/v1/models/tiny."),
        ("POST", "/v1/v1/messages", 404, "an Anthropic client's does not"),
        ("POST", "/v1/tokenize", 404, "Use /llm/tokenize."),
        ("POST", "/api/chat", 404, "Ollama's. Here it is /v1/chat/completions"),
        ("GET", "/api/tags", 404, "/v1/models"),
        ("POST", "/api/copy", 404, "Ollama's protocol"),
        ("POST", "/completion", 404, "llama.cpp's. Here it is /v1/completions"),
        ("GET", "/docs", 404, "/openapi.json"),
        ("POST", "/reset_prefix_cache", 404, "--enable-admin-routes"),
        ("POST", "/llm/start_profile", 404, "--profile-result-dir"),
        ("POST", "/v1/load_lora_adapter", 404, "--enable-admin-routes"),
        ("POST", "/models/unload", 404, "--enable-admin-routes"),
        ("POST", "/v1/models", 405, "--enable-admin-routes"),
        ("DELETE", "/v1/models/tiny", 405, "--enable-admin-routes"),
        ("OPTIONS", "/v1/completions", 405, "--allowed-origins"),
    ],
)
def test_the_error_names_the_path_or_the_flag(guarded, method, path, status, advice):
    reply = guarded.request(method, path)
    assert reply.status == status
    assert advice in reply.error["message"]


def test_a_preflight_from_another_origin_names_the_flag(server):
    headers = {"Origin": "http://localhost:3000", "Access-Control-Request-Method": "POST"}
    reply = server.request("OPTIONS", "/v1/chat/completions", headers=headers)
    assert "add that origin to --allowed-origins" in reply.error["message"]


def test_the_pages_files_need_no_key_and_nothing_else_can_be_fetched(guarded):
    no_key = {"Authorization": ""}
    page = guarded.get("/llm/", **no_key)
    assert b"<title>Ebbtide</title>" in page.body
    assert "default-src 'none'" in page.headers["content-security-policy"]
    assert guarded.get("/llm", **no_key).headers["location"] == "/llm/"
    assert guarded.get("/", **{"If-None-Match": page.headers["etag"]}).status == 304
    assert b"MIT" in guarded.get("/ui/vendor/uplot.LICENSE.txt", **no_key).body
    for path in ("/ui/../routes.py", "/ui/%2e%2e/routes.py", "/ui/vendor", "/ui//etc/passwd"):
        assert guarded.get(path, **no_key).status == 404
