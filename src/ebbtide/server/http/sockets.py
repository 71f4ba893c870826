"""Claims the server's address before anything slow happens, so that a taken one fails at once.

The sockets are bound but do not listen yet: callers are refused until the server can answer.
"""

import contextlib
import errno
import os
import resource
import socket
import stat
from collections.abc import Iterator

from ebbtide.config.server import ServerSettings
from ebbtide.platform import owned_files
from ebbtide.types.errors import EbbtideError, SettingsError

BACKLOG = 8_192  # the kernel may cap it: net.core.somaxconn
OPEN_FILES = 65_535
# Left alone, the kernel queues megabytes for a client that does not read, outside any budget.
_UNSENT_BYTES = 64 * 1024


def raise_open_file_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = OPEN_FILES if hard == resource.RLIM_INFINITY else min(OPEN_FILES, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with contextlib.suppress(ValueError, OSError):  # macOS has a lower ceiling than it reports
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


@contextlib.contextmanager
def bound_sockets(settings: ServerSettings) -> Iterator[list[socket.socket]]:
    with contextlib.ExitStack() as stack:
        try:
            if settings.uds is None:
                sockets = _bind_tcp(settings.host, settings.port, stack)
            else:
                sockets = [_bind_unix(settings.uds, stack)]
        except (OSError, UnicodeError) as error:
            raise _cannot_listen(settings, error) from None
        yield sockets


def start_listening(sockets: list[socket.socket], settings: ServerSettings) -> None:
    """Fails if another server, started at the same time on the same port, was ready sooner."""
    try:
        for sock in sockets:
            sock.listen(BACKLOG)
    except OSError as error:
        raise _cannot_listen(settings, error) from None


def url_of(sockets: list[socket.socket], settings: ServerSettings) -> str:
    if settings.uds is not None:
        return f"unix:{settings.uds}"
    host, port, *_ = sockets[0].getsockname()
    scheme = "https" if settings.ssl_certfile else "http"
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def _bind_tcp(host: str, port: int, stack: contextlib.ExitStack) -> list[socket.socket]:
    """One socket for each address of the host: `localhost` usually has two."""
    found = socket.getaddrinfo(
        host.strip("[]") or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
    )
    addresses = sorted({(family, address) for family, *_, address in found})
    sockets: list[socket.socket] = []
    for family, (address, _, *scope) in addresses:
        try:
            sock = stack.enter_context(socket.socket(family, socket.SOCK_STREAM))
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            if family == socket.AF_INET6:
                sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, len(addresses) > 1)
            sock.bind((address, port, *scope))
        except OSError as error:
            if sockets and error.errno in (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL):
                continue  # IPv6 is named in the hosts file but turned off
            raise
        with contextlib.suppress(AttributeError, OSError):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
        port = sock.getsockname()[1]
        sockets.append(sock)
    return sockets


def _bind_unix(path: str, stack: contextlib.ExitStack) -> socket.socket:
    if _is_abandoned_socket(path):
        os.unlink(path)
    sock = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_STREAM))
    sock.bind(path)
    stack.enter_context(owned_files.owning(path))
    return sock


def _is_abandoned_socket(path: str) -> bool:
    if not os.path.lexists(path) or not stat.S_ISSOCK(os.lstat(path).st_mode):
        return False
    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM) as probe:
        probe.setblocking(False)
        return probe.connect_ex(path) == errno.ECONNREFUSED


def _cannot_listen(settings: ServerSettings, error: Exception) -> EbbtideError:
    # A service manager retries a failure, and not a mistake. These two may pass by themselves.
    may_pass = getattr(error, "errno", None) in (errno.EADDRINUSE, errno.EADDRNOTAVAIL)
    kind = EbbtideError if may_pass else SettingsError
    cause = getattr(error, "strerror", None) or error
    if settings.uds is not None:
        return kind(f"cannot listen on {settings.uds}: {cause}. Choose another --uds.")
    return kind(
        f"cannot listen on {settings.host}, port {settings.port}: {cause}. "
        "Choose another --port or --host."
    )
