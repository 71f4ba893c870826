"""What a benchmark asks a server besides completions: its models, its settings, a profile."""

import contextlib
import time
from typing import Any

import msgspec

from ebbtide.bench.report import acceptance
from ebbtide.bench.serve.http_client import Address, RequestFailedError, Response, ask
from ebbtide.bench.serve.replies import describe_failure
from ebbtide.bench.serve.scrape import Scrape
from ebbtide.types.drafts import DraftCounts
from ebbtide.types.errors import SettingsError

_TIMEOUT_SECONDS = 30.0
_PROFILE_TIMEOUT_SECONDS = 600.0  # writing a long trace is slow
_RETRY_SECONDS = 0.25
_CACHE_CONFIG = "vllm:cache_config_info"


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
            response = ask(address, "GET", "/v1/models", _TIMEOUT_SECONDS)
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
        "cache_config": next(iter(_scrape(address, _CACHE_CONFIG).labels(_CACHE_CONFIG)), None),
    }


def read_draft_counts(address: Address) -> DraftCounts:
    """Zeros from a server that does not count drafts."""
    with contextlib.suppress(ValueError, OverflowError):
        return acceptance.from_scrape(_scrape(address, "vllm:spec_decode_num_"))
    return DraftCounts.empty()


def call_profiler(address: Address, route: str) -> None:
    response = ask(address, "POST", route, _PROFILE_TIMEOUT_SECONDS)
    if response.status >= 300:
        raise RequestFailedError(
            f"{route} failed ({describe_failure(response)}). For --profile, start the server with "
            "--profile-result-dir and --enable-admin-routes."
        )


def _scrape(address: Address, prefix: str) -> Scrape:
    with contextlib.suppress(ValueError):
        return Scrape(_try(address, "/metrics").body.decode(errors="replace"), prefix)
    return Scrape("")


def _decode(response: Response, kind: type[Any]) -> Any:
    if response.status == 200:
        with contextlib.suppress(msgspec.MsgspecError, UnicodeDecodeError, RecursionError):
            return msgspec.json.decode(response.body, type=kind)
    return None


def _try(address: Address, route: str) -> Response:
    try:
        return ask(address, "GET", route, _TIMEOUT_SECONDS)
    except RequestFailedError:
        return Response()
