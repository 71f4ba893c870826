"""Which of the server's settings a job has a use for. Nothing heavy is imported here."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

from ebbtide.config.cluster import ClusterSettings
from ebbtide.config.layers import ServeSettings, serve_settings_from
from ebbtide.config.parsing import checking as resolve
from ebbtide.config.server import ServerSettings
from ebbtide.types.errors import SettingsError

MAX_INFLIGHT = 65_536
# These shape a reply, or decide whether there is one.
REPLY_SETTINGS = (
    "response_role",
    "return_tokens_as_token_ids",
    "trust_request_chat_template",
    "max_body_bytes",
)
JOB_SETTINGS = (
    *("data_parallel_size", "data_parallel_size_local", "stall_timeout"),
    *REPLY_SETTINGS,
    *("disable_log_stats", "enable_log_requests", "disable_log_requests", "max_log_len"),
)
METRICS_SETTINGS = ("host", "port", "uds", "allowed_hosts")

Group = TypeVar("Group", ServerSettings, ClusterSettings)


def checked_inflight(given: int | None) -> int | None:
    if given is not None and not (isinstance(given, int) and 1 <= given <= MAX_INFLIGHT):
        raise SettingsError(f"--max-inflight must be from 1 to {MAX_INFLIGHT:,}, not {given!r}")
    return given


def settings_from_keywords(keywords: Mapping[str, Any]) -> ServeSettings:
    return for_a_job(serve_settings_from(keywords))


def for_a_job(settings: ServeSettings, also_used: Collection[str] = ()) -> ServeSettings:
    """Puts each setting that a job has no use for back to its default, with a notice."""
    used = {*JOB_SETTINGS, *also_used}
    server, cluster = _only(used, settings.server), _only(used, settings.cluster)
    return dataclasses.replace(settings, server=server, cluster=cluster)


def _only(used: Collection[str], group: Group) -> Group:
    kept = {}
    for name, setting in resolve.settings_of(type(group)).items():
        if name in used:
            kept[name] = getattr(group, name)
        elif getattr(group, name) != setting.default:
            user = "--enable-metrics" if name in METRICS_SETTINGS else "`ebbtide serve`"
            resolve.notice(resolve.flag_of(name), f"it is a setting of {user}")
    return type(group)(**kept)
