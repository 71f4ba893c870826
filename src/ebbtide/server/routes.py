"""The table of routes, from which both the router and the OpenAPI document are made."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import msgspec

from ebbtide.config.profile import ProfileSettings
from ebbtide.config.server import ServerSettings
from ebbtide.server import admin_routes as admin
from ebbtide.server import info_routes as info
from ebbtide.server import lora_routes as lora
from ebbtide.server.anthropic import routes as anthropic
from ebbtide.server.anthropic.replies import MESSAGES, Message, TokenCount
from ebbtide.server.anthropic.requests import CountTokensRequest, MessagesRequest
from ebbtide.server.context import Context
from ebbtide.server.exchange import Exchange
from ebbtide.server.openai import replies, requests
from ebbtide.server.openai import routes as generation
from ebbtide.server.openai.responses import routes as responses
from ebbtide.server.openai.responses.replies import DeletedResponse, Response
from ebbtide.server.openai.responses.requests import ResponseRequest
from ebbtide.server.pooling import replies as pooled
from ebbtide.server.pooling import routes as pooling
from ebbtide.server.pooling.requests import (
    ClassifyRequest,
    EmbeddingRequest,
    PoolRequest,
    RerankRequest,
    ScoreRequest,
)
from ebbtide.server.protocol import OPENAI, WireProtocol

OPEN_PATHS = ("/health", "/ping", "/metrics")  # these need no API key


@dataclass(frozen=True)
class Operation:
    method: str
    path: str
    handler: Callable[[Context, Exchange], Awaitable[None]]  # its docstring is its summary
    reply: type[msgspec.Struct] | None = None  # None is plain text
    body: type[msgspec.Struct] | None = None
    streams: bool = False
    query: tuple[str, ...] = ()
    protocol: WireProtocol = OPENAI


_MODEL = "/v1/models/{model}"  # the name may have slashes, as a hub id does
_RESPONSE = "/v1/responses/{response_id}"

POOLING = tuple(
    Operation("POST", path, handler, reply, body)
    for paths, handler, reply, body in (
        (["/v1/embeddings"], pooling.embed, pooled.EmbeddingList, EmbeddingRequest),
        (["/rerank", "/v1/rerank", "/v2/rerank"], pooling.rerank, pooled.Ranking, RerankRequest),
        (["/score", "/v1/score"], pooling.score, pooled.ScoreList, ScoreRequest),
        (["/classify"], pooling.classify, pooled.ClassificationList, ClassifyRequest),
        (["/pooling"], pooling.pool, pooled.PoolingList, PoolRequest),
    )
    for path in paths
)
_ALWAYS = (
    Operation(
        "POST",
        "/v1/completions",
        generation.complete,
        replies.Completion,
        requests.CompletionRequest,
        streams=True,
    ),
    Operation(
        "POST",
        "/v1/chat/completions",
        generation.chat,
        replies.ChatCompletion,
        requests.ChatRequest,
        streams=True,
    ),
    Operation(
        "POST",
        "/v1/responses",
        responses.create,
        Response,
        ResponseRequest,
        streams=True,
        protocol=responses.RESPONSES,
    ),
    Operation("GET", _RESPONSE, responses.retrieve, Response),
    Operation("DELETE", _RESPONSE, responses.delete, DeletedResponse),
    Operation(
        "POST",
        "/v1/messages",
        anthropic.create_message,
        Message,
        MessagesRequest,
        streams=True,
        protocol=MESSAGES,
    ),
    Operation(
        "POST",
        "/v1/messages/count_tokens",
        anthropic.count_tokens,
        TokenCount,
        CountTokensRequest,
        protocol=MESSAGES,
    ),
    *POOLING,
    Operation("GET", "/v1/models", info.list_models, replies.ModelList),
    Operation("GET", _MODEL, info.show_model, replies.ModelCard),
    Operation("POST", "/tokenize", info.tokenize, replies.Tokens, requests.TokenizeRequest),
    Operation("POST", "/detokenize", info.detokenize, replies.Text, requests.DetokenizeRequest),
    Operation("GET", "/health", info.health),
    Operation("GET", "/ping", info.health),
    Operation("POST", "/ping", info.health),
    Operation("GET", "/version", info.version, replies.Version),
    Operation("GET", "/server_info", info.server_info, replies.ServerInfo),
    Operation("GET", "/metrics", info.metrics),
)
_SLEEP = (
    Operation("POST", "/sleep", admin.sleep, replies.SleepState, query=("level", "mode")),
    Operation("POST", "/wake_up", admin.wake_up, replies.SleepState, query=("tags",)),
    Operation("GET", "/is_sleeping", admin.is_sleeping, replies.SleepState),
)
_PROFILE = (
    Operation("POST", "/start_profile", admin.start_profile, replies.Success),
    Operation("POST", "/stop_profile", admin.stop_profile, replies.Profile),
)
_ADMIN = (
    Operation("POST", "/reset_prefix_cache", admin.reset_prefix_cache, replies.Success),
    Operation("POST", "/v1/models", admin.add_model, replies.ModelCard, requests.AddModelRequest),
    Operation("DELETE", _MODEL, admin.remove_model, replies.DeletedModel),
    Operation("POST", "/models/load", admin.load_model, replies.ModelCard, requests.NamedModel),
    Operation("POST", "/models/unload", admin.unload_model, replies.ModelCard, requests.NamedModel),
    Operation(
        "POST",
        "/memory_limit",
        admin.set_memory_limit,
        replies.MemoryLimit,
        requests.MemoryLimitRequest,
    ),
)
_LORA = (
    Operation("POST", "/v1/load_lora_adapter", lora.load_adapter, body=lora.LoadAdapterRequest),
    Operation(
        "POST", "/v1/unload_lora_adapter", lora.unload_adapter, body=lora.UnloadAdapterRequest
    ),
)

# With --admin-api-key, these take no other key.
ADMINISTRATIVE = (*_SLEEP, *_PROFILE, *_ADMIN, *_LORA)
OPERATIONS = (*_ALWAYS, *ADMINISTRATIVE)


def flag_that_offers(operation: Operation) -> str:
    """For one of the `ADMINISTRATIVE`."""
    if operation in _SLEEP:
        return "--enable-sleep-mode or --enable-admin-routes"
    if operation in _PROFILE:
        return "--profile-result-dir or --enable-admin-routes"
    return "--enable-admin-routes"


def operations_for(settings: ServerSettings, profile: ProfileSettings) -> list[Operation]:
    everything = settings.offers_admin_routes
    operations = list(_ALWAYS)
    if everything or settings.enable_sleep_mode:
        operations += _SLEEP
    if everything or profile.folder:
        operations += _PROFILE
    if everything:
        operations += _ADMIN
    if settings.offers_lora_routes:
        operations += _LORA
    return operations
