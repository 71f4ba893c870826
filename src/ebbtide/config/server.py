"""Settings of the HTTP server: where it listens, who may call it, and its limits."""

import os
import re
from dataclasses import dataclass
from typing import Literal

from ebbtide.config.declare import setting
from ebbtide.config.parsing.checking import flag_of, notice
from ebbtide.config.parsing.values import parse_bytes, parse_seconds
from ebbtide.types.errors import SettingsError

KEY_VARIABLES = {
    "api_key": ("EBBTIDE_API_KEY", "VLLM_API_KEY"),
    "admin_api_key": ("EBBTIDE_ADMIN_API_KEY",),
}
ADMIN_VARIABLE = "VLLM_SERVER_DEV_MODE"
LORA_VARIABLE = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"

_BODY_BYTES_WITH_IMAGES = 256 * 2**20
_HOST_PATTERN = re.compile(r"\*|\*\.[\w.-]+|[\w.:\[\]-]+", re.ASCII)


@dataclass(frozen=True)
class ServerSettings:
    host: str = setting("127.0.0.1", "Address to listen on; 0.0.0.0 takes calls from other hosts.")
    port: int = setting(8000, "Port to listen on; 0 picks a free one.", minimum=0, maximum=65535)
    uds: str | None = setting(None, "Listen on this Unix socket in place of a host and port.")
    root_path: str | None = setting(None, "Path prefix under which a proxy offers the server.")

    models_dir: tuple[str, ...] = setting(
        (), "Offer every model in these folders, or in Ollama's. Each loads at its first request."
    )
    cached_models: bool = setting(False, "Offer every model in the hub's cache in the same way.")

    api_key: tuple[str, ...] = setting(
        (),
        "Keys that clients may send as `Authorization: Bearer KEY`. Default: $EBBTIDE_API_KEY or "
        "$VLLM_API_KEY, else no key is needed.",
        secret=True,
    )
    admin_api_key: tuple[str, ...] = setting(
        (),
        "Keys for the administrative routes, which then take no other. They open every other "
        "route too. Default: $EBBTIDE_ADMIN_API_KEY.",
        secret=True,
    )
    share_prefix_cache: bool = setting(
        False,
        "Let all API keys share cached prefixes. One key's holder can then test guesses of "
        "another's prompts.",
        why="each API key has a prefix cache of its own",
    )
    ssl_keyfile: str | None = setting(None, "Private key for TLS, in PEM format.")
    ssl_certfile: str | None = setting(None, "Certificate chain in PEM format; turns TLS on.")
    ssl_ca_certs: str | None = setting(None, "Authorities that sign clients' certificates.")
    ssl_cert_reqs: int = setting(
        0, "Client certificates: 0 ignored, 1 optional, 2 required.", minimum=0, maximum=2
    )
    ssl_ciphers: str | None = setting(None, "OpenSSL cipher list for TLS 1.2.")
    allowed_hosts: tuple[str, ...] = setting(
        (),
        "Host names to answer to beside the loopback ones, such as a proxy's; `*.example.org` and "
        "`*` match many. Default: no others on loopback without a key, else any.",
    )
    allowed_origins: tuple[str, ...] = setting(
        (), "Origins whose web pages may call the server (CORS); `*` is all."
    )
    allowed_methods: tuple[str, ...] = setting(("*",), "Methods that those pages may use.")
    allowed_headers: tuple[str, ...] = setting(("*",), "Headers that those pages may send.")
    allow_credentials: bool = setting(False, "Let those pages send cookies.")

    enable_admin_routes: bool = setting(
        False,
        "Offer the routes that add and remove models and LoRA adapters, change the memory limit, "
        "sleep, profile and reset the prefix cache. VLLM_SERVER_DEV_MODE=1 does the same.",
    )
    enable_sleep_mode: bool = setting(False, "Offer /sleep, /wake_up and /is_sleeping.")

    trust_request_chat_template: bool = setting(
        False, "Let a request bring its own chat template, which runs in a sandbox."
    )

    max_num_queued_reqs: int = setting(
        4096,
        "Sequences that one model may have waiting or running; more get status 429. The last "
        "eighth is kept for requests of one sequence.",
        minimum=1,
    )
    max_body_bytes: int = setting(
        16 * 2**20,
        "Largest request body; more gets status 413. Unless it is changed, images in base64 may "
        "bring a body to 256 MiB.",
        minimum=1024,
        parse=parse_bytes,
    )
    client_timeout: float = setting(
        60.0,
        "How long a client may stall while sending its request or reading the reply.",
        parse=parse_seconds,
        minimum=0.1,
    )
    stall_timeout: float = setting(
        20.0,
        "Time without progress in the engine after which /health fails, or a batch job stops.",
        parse=parse_seconds,
        minimum=1,
    )
    shutdown_timeout: float = setting(
        120.0,
        "How long open requests get to finish after SIGTERM or SIGHUP.",
        parse=parse_seconds,
        minimum=0,
    )

    stream_interval: int = setting(
        1,
        "Tokens to gather in each streamed chunk after the first.",
        minimum=1,
        why="each token is sent as soon as it is made",
    )
    sse_keep_alive_interval: float = setting(
        15.0,
        "How long a stream is silent before it gets a comment line; 0 is never.",
        parse=parse_seconds,
        minimum=0,
    )
    response_role: str = setting("assistant", "The role that chat replies carry.")
    return_tokens_as_token_ids: bool = setting(False, "Write tokens in logprobs as `token_id:N`.")
    enable_force_include_usage: bool = setting(False, "Put usage in every streamed chunk.")

    disable_log_stats: bool = setting(False, "Leave out the line of statistics every 10 seconds.")
    enable_log_requests: bool = setting(False, "Log each request with its prompt.")
    disable_log_requests: bool = setting(False, "Log no requests; overrides the setting above.")
    max_log_len: int = setting(1000, "Characters or token ids of a prompt to log.", minimum=0)
    disable_uvicorn_access_log: bool = setting(False, "Leave out the line for each HTTP request.")
    uvicorn_log_level: Literal["critical", "error", "warning", "info", "debug", "trace"] = setting(
        "info", "How much the HTTP layer logs."
    )

    @property
    def offers_models_on_demand(self) -> bool:
        return bool(self.models_dir) or self.cached_models

    @property
    def offers_admin_routes(self) -> bool:
        return self.enable_admin_routes or os.environ.get(ADMIN_VARIABLE) == "1"

    @property
    def offers_lora_routes(self) -> bool:
        is_asked_for = os.environ.get(LORA_VARIABLE, "").strip().lower() in ("1", "true")
        return self.offers_admin_routes or is_asked_for

    def most_body_bytes(self, takes_images: bool) -> int:
        """With the images in it."""
        is_default = self.max_body_bytes == ServerSettings.max_body_bytes
        return _BODY_BYTES_WITH_IMAGES if takes_images and is_default else self.max_body_bytes

    def notice_unused(self) -> None:
        if self.allowed_origins:
            return
        for name in ("allowed_methods", "allowed_headers", "allow_credentials"):
            if getattr(self, name) != getattr(ServerSettings, name):
                notice(flag_of(name), "no web page may call the server without --allowed-origins")

    def __post_init__(self) -> None:
        if self.ssl_certfile is None:
            for name in ("ssl_keyfile", "ssl_ca_certs", "ssl_cert_reqs", "ssl_ciphers"):
                if getattr(self, name):
                    flag = name.replace("_", "-")
                    raise SettingsError(f"--{flag} needs --ssl-certfile, which turns TLS on.")
        if self.ssl_cert_reqs and self.ssl_ca_certs is None:
            raise SettingsError("--ssl-cert-reqs needs --ssl-ca-certs to check clients against.")
        for name in KEY_VARIABLES:
            if any(not key.strip() for key in getattr(self, name)):
                raise SettingsError(f"{flag_of(name)} is empty. Give a key, or leave it out.")
        for host in self.allowed_hosts:
            if not _HOST_PATTERN.fullmatch(host):
                raise SettingsError(
                    f"--allowed-hosts has {host[:80]!r}. Give ASCII names without a scheme, such "
                    "as llm.example.org or *.example.org."
                )
        if self.root_path and not (self.root_path.startswith("/") and self.root_path.isascii()):
            raise SettingsError(
                f"--root-path is {self.root_path!r}; it must be ASCII and start with a slash."
            )
