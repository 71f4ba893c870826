"""Who may call the server: the host name in a request, the page that sent it, and its key."""

import hashlib
import hmac
import ipaddress
import re
import socket
from typing import NamedTuple

from ebbtide.config.server import ServerSettings
from ebbtide.server.errors import HttpError

_AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+))(?::(\d{1,5})?)?", re.ASCII)
_DEFAULT_PORTS = {"http": 80, "https": 443}


class _Authority(NamedTuple):
    name: str  # lower case, without brackets or a final dot; empty if the text is malformed
    port: int | None


class SitePolicy:
    """Keeps web pages out.

    A page names itself in `Origin`. One whose domain has been pointed at this server (DNS
    rebinding) looks like the server's own, and only its `Host` gives it away.
    """

    def __init__(self, settings: ServerSettings) -> None:
        self._origins = settings.allowed_origins
        self._has_keys = bool(settings.api_key)
        self._has_host_list = bool(settings.allowed_hosts)
        self._hosts = [_without_port(host) for host in (*settings.allowed_hosts, settings.host)]
        self._is_local = not self._has_keys and settings.uds is None and _is_loopback(settings.host)

    def refusal(self, host: str, origin: str, is_tls: bool) -> HttpError | None:
        """`host` and `origin` are the headers, empty if absent. A browser always sends a host."""
        target = _split(host)
        if host and (self._is_local or self._has_host_list) and not self._is_known(target.name):
            message = (
                f"this server does not answer to the host name {host[:200]!r}. Call it as "
                "localhost, or add the name to --allowed-hosts."
            )
            return HttpError(403, message, code="host_not_allowed")
        if not origin or origin in self._origins or "*" in self._origins:
            return None
        advice = "To let them, add that origin to --allowed-origins."
        if _is_same_origin(origin, target, is_tls):
            if self._has_keys or self._is_known(target.name):  # a rebound page has no key
                return None
            advice = "If that is this server's own name, add it to --allowed-hosts."
        message = f"pages from {origin[:200]!r} may not call this server. {advice}"
        return HttpError(403, message, code="origin_not_allowed")

    def _is_known(self, name: str) -> bool:
        if any(_matches(name, pattern) for pattern in (*self._hosts, "localhost", "*.localhost")):
            return True
        try:
            address = ipaddress.ip_address(name)
        except ValueError:
            return False
        # An address cannot be rebound, and health checks call a server on a network by its own.
        return _is_loopback_address(address) or not self._is_local


class KeyRing:
    def __init__(self, settings: ServerSettings) -> None:
        self.has_keys = bool(settings.api_key)
        self.has_admin_keys = bool(settings.admin_api_key)
        self._keys = [_digest(key) for key in settings.api_key]
        self._admin_keys = [_digest(key) for key in settings.admin_api_key]

    def authenticate(self, authorization: str, api_key: str, is_admin_route: bool) -> str | None:
        """Returns a name for the caller's key that does not give it away, if it needs one.

        Anthropic's clients may send both headers, with a key for another server in one.
        """
        scheme, _, key = authorization.partition(" ")
        given = _digest(key if scheme.lower() == "bearer" else "")
        if not _is_among(given, self._keys + self._admin_keys):
            given = _digest(api_key)
        is_admin = _is_among(given, self._admin_keys)
        is_known = _is_among(given, self._keys) or is_admin
        needs_admin = is_admin_route and self.has_admin_keys
        if not is_known and (self.has_keys or needs_admin):
            raise HttpError(
                401,
                "the API key is missing or wrong. Send it as `Authorization: Bearer KEY` or as "
                "`x-api-key: KEY`.",
                code="invalid_api_key",
                headers={"www-authenticate": "Bearer"},
            )
        if needs_admin and not is_admin:
            message = "this route is administrative. Send a key that is in --admin-api-key."
            raise HttpError(403, message, code="admin_key_required")
        if not is_known:
            return None
        return hmac.digest(given, b"tenant", "sha256")[:16].hex()


def _digest(key: str) -> bytes:
    """Digests are all of one length, so comparing them does not show a key's."""
    return hashlib.sha256(key.strip().encode(errors="replace")).digest()


def _is_among(given: bytes, digests: list[bytes]) -> bool:
    # A sum, unlike `any`, goes on after a match.
    return sum(hmac.compare_digest(given, known) for known in digests) > 0


def _split(authority: str) -> _Authority:
    found = _AUTHORITY.fullmatch(authority.strip().lower())
    if found is None:
        return _Authority("", None)
    address, name, port = found.groups()
    return _Authority(address or name.removesuffix("."), int(port) if port else None)


def _without_port(host: str) -> str:
    """A wildcard and a bare IPv6 address stay as they are."""
    return _split(host).name or host.lower()


def _matches(name: str, pattern: str) -> bool:
    if pattern.startswith("*"):
        return name.endswith(pattern[1:])
    return bool(name) and name == pattern


def _is_same_origin(origin: str, target: _Authority, is_tls: bool) -> bool:
    """A proxy may have ended TLS, so a page on https can be a plain server's own."""
    scheme, _, authority = origin.lower().partition("://")
    if scheme not in _DEFAULT_PORTS or (is_tls and scheme != "https"):
        return False
    page, default = _split(authority), _DEFAULT_PORTS[scheme]
    is_same_port = (page.port or default) == (target.port or default)
    return bool(page.name) and page.name == target.name and is_same_port


def _is_loopback(host: str) -> bool:
    """Whether a server that listens on this host can be reached only from its own machine."""
    found = socket.getaddrinfo(host.strip("[]") or None, 0, flags=socket.AI_PASSIVE)
    return all(_is_loopback_address(ipaddress.ip_address(address[0])) for *_, address in found)


def _is_loopback_address(address: ipaddress.IPv4Address | ipaddress.IPv6Address) -> bool:
    if isinstance(address, ipaddress.IPv6Address) and address.ipv4_mapped:
        return address.ipv4_mapped.is_loopback
    return address.is_loopback
