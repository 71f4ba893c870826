"""Says why a request has no route, and what its sender probably wants."""

from collections.abc import Collection, Sequence

from starlette.routing import compile_path

from ebbtide.server.errors import HttpError
from ebbtide.server.routes import OPERATIONS, Operation, flag_that_offers

_OTHER_SERVERS = {
    "Ollama": {
        "/api/chat": "/v1/chat/completions",
        "/api/generate": "/v1/completions",
        "/api/embed": "/v1/embeddings",
        "/api/embeddings": "/v1/embeddings",
        "/api/tags": "/v1/models",
        "/api/ps": "/v1/models",
        "/api/show": "/v1/models/NAME",
        "/api/pull": "POST /v1/models",
        "/api/delete": "DELETE /v1/models/NAME",
        "/api/version": "/version",
    },
    "llama.cpp": {
        "/completion": "/v1/completions",
        "/infill": "/v1/completions with a suffix",
        "/embedding": "/v1/embeddings",
        "/reranking": "/v1/rerank",
        "/props": "/server_info",
        "/slots": "/metrics",
    },
}
_BASE_URL = "An OpenAI client's base URL ends in /v1, and an Anthropic client's does not."


class Misses:
    def __init__(self, offered: Sequence[Operation], root_path: str) -> None:
        self._offered = offered
        self._root_path = root_path

    def error_for(self, method: str, path: str, methods_of_path: Collection[str]) -> HttpError:
        """`methods_of_path` are those that it does take."""
        own = path.removeprefix(self._root_path).rstrip("/")
        switched_off = (each for each in OPERATIONS if each not in self._offered)
        advice = next(
            (
                f"Start the server with {flag_that_offers(each)} to offer it."
                for each in switched_off
                if each.method == method and _is_path_of(each, own)
            ),
            "",
        )
        if not methods_of_path:
            return HttpError(404, f"there is no route {path!r}. {advice or self._advice_on(own)}")
        if method == "OPTIONS":
            advice = "A web page's preflight needs its origin in --allowed-origins."
        allowed = ", ".join(methods_of_path)
        message = f"{path!r} takes {allowed}, not {method}. {advice}"
        return HttpError(405, message.rstrip(), headers={"allow": allowed})

    def _advice_on(self, path: str) -> str:
        for server, counterparts in _OTHER_SERVERS.items():
            if path in counterparts:
                return f"That is {server}'s. Here it is {counterparts[path]}, in OpenAI's protocol."
        for meant in (f"/v1{path}", path.removeprefix("/v1"), path.removeprefix("/api")):
            if any(_is_path_of(each, meant) for each in self._offered):
                about_clients = _BASE_URL if meant.startswith("/v1") else ""
                return f"Use {self._root_path}{meant}. {about_clients}".rstrip()
        if path.startswith("/api/"):
            return "Ollama's protocol is not spoken here. Use OpenAI's, under /v1."
        return "/openapi.json lists them, and / is a page to chat on."


def _is_path_of(operation: Operation, path: str) -> bool:
    pattern, _, _ = compile_path(operation.path.replace("}", ":path}"))
    return pattern.match(path) is not None
