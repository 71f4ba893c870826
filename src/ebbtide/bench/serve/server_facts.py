"""What a benchmark asks a server besides completions: its models, its settings, a profile."""

import contextlib
import time
from typing import Any

import msgspec
import uvloop
from prometheus_client.parser import text_string_to_metric_families

from ebbtide.bench.report import acceptance
from ebbtide.bench.serve.http_client import Address, HttpClient, RequestFailedError, Response
from ebbtide.bench.serve.replies import describe_failure
from ebbtide.bench.serve.scrape import Scrape
from ebbtide.types.drafts import DraftCounts
from ebbtide.types.errors import SettingsError

_TIMEOUT_SECONDS = 30.0
_PROFILE_TIMEOUT_SECONDS = 600.0  # writing a long trace is slow
_RETRY_SECONDS = 0.25


class ListedModel(msgspec.Struct):
    id: str
    root: str | None = None
    max_model_len: int | None = None


class _ModelList(msgspec.Struct):
    data: list[ListedModel]


def list_models(address: Address, wait_seconds: float = 0.0) -> list[ListedModel]:
    """Waits for the server to be ready. The list is empty if it has no such route."""
    deadline = time.monotonic() + wait_seconds
    while True:
        try:
            response = _ask(address, "GET", "/v1/models")
        except RequestFailedError as error:
            if time.monotonic() >= deadline:
                advice = "Is the server running? --ready-check-timeout-sec waits for it."
                raise RequestFailedError(f"{error}. {advice}") from None
        else:
            if response.status < 500 or time.monotonic() >= deadline:
                break
        time.sleep(_RETRY_SECONDS)
    if response.status == 401:
        failure = describe_failure(response)
        raise SettingsError(f"{address} needs --api-key or OPENAI_API_KEY to be right ({failure})")
    models = _decode(response, _ModelList)
    return list(models.data) if models else []


def describe_server(address: Address, models: list[ListedModel]) -> dict[str, Any]:
    """Whatever the server tells of its version and settings. Servers differ, so any may be None."""
    version = _decode(_try(address, "/version"), dict) or {}
    return {
        "address": str(address),
        "version": version.get("version"),
        "models": msgspec.to_builtins(models),
        "info": _decode(_try(address, "/server_info"), dict),
        "cache_config": _cache_config(_try(address, "/metrics")),
    }


def read_draft_counts(address: Address) -> DraftCounts:
    """Zeros from a server that does not count drafts."""
    lines = _try(address, "/metrics").body.decode(errors="replace").splitlines()
    wanted = [line for line in lines if line.startswith("vllm:spec_decode_num_")]
    with contextlib.suppress(ValueError, OverflowError):
        return acceptance.from_scrape(Scrape("\n".join(wanted)))
    return DraftCounts.empty()


def set_profiling(address: Address, on: bool) -> None:
    route = "/start_profile" if on else "/stop_profile"
    response = _ask(address, "POST", route, _PROFILE_TIMEOUT_SECONDS)
    if response.status >= 300:
        raise RequestFailedError(
            f"{route} failed ({describe_failure(response)}). For --profile, start the server with "
            "--profile-result-dir and --enable-admin-routes."
        )


def _cache_config(metrics: Response) -> dict[str, str] | None:
    lines = metrics.body.decode(errors="replace").splitlines()
    wanted = [line for line in lines if line.startswith("vllm:cache_config_info{")]
    with contextlib.suppress(ValueError):
        for family in text_string_to_metric_families("\n".join(wanted)):
            return dict(family.samples[0].labels)
    return None


def _decode(response: Response, kind: type[Any]) -> Any:
    if response.status == 200:
        with contextlib.suppress(msgspec.MsgspecError, UnicodeDecodeError, RecursionError):
            return msgspec.json.decode(response.body, type=kind)
    return None


def _try(address: Address, route: str) -> Response:
    try:
        return _ask(address, "GET", route)
    except RequestFailedError:
        return Response()


def _ask(address: Address, method: str, route: str, timeout: float = _TIMEOUT_SECONDS) -> Response:
    async def ask() -> Response:
        with contextlib.closing(HttpClient(address)) as client:
            return await client.request(method, route, None, timeout)

    return uvloop.run(ask())
