"""Brings an input that is a URL or a pipe to the disk, and sends an output to its URL."""

import contextlib
import hashlib
import logging
import os
import shutil
import stat
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING

from ebbtide.batch.output import STANDARD_STREAM
from ebbtide.io.redaction import redacted
from ebbtide.types.errors import EbbtideError, SettingsError

if TYPE_CHECKING:
    import httpx2

RETRY_SECONDS = (1, 2, 4, 8)  # the waits between attempts
_SILENCE_SECONDS = 300
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)

logger = logging.getLogger(__name__)


def is_url(name: str) -> bool:
    return name.lower().startswith(("http://", "https://"))


def input_name(name: str) -> str:
    return "standard input" if name == STANDARD_STREAM else redacted(name)


@contextlib.contextmanager
def opened_input(name: str, tmp_dir: str | None) -> Iterator[IO[bytes]]:
    """A file that can be read twice. A copy has no name, so a crash leaves none behind."""
    with contextlib.ExitStack() as stack:
        source = None if is_url(name) else stack.enter_context(_open_local(name))
        if source is not None and stat.S_ISREG(os.fstat(source.fileno()).st_mode):
            yield source
            return
        copy = stack.enter_context(tempfile.TemporaryFile(dir=tmp_dir))
        if source is None:
            _transfer("download", name, lambda client: _download(client, name, copy))
        else:
            shutil.copyfileobj(source, copy)
        copy.flush()
        yield copy


def staging_path(url: str, input_digest: str, tmp_dir: str | None) -> Path:
    """Where the output for a URL gathers. A later run finds it, even with a new signature."""
    cache = os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    folder = Path(tmp_dir) if tmp_dir else Path(cache, "ebbtide", "batches")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    scheme, _, rest = url.partition("?")[0].partition("://")
    host, slash, path = rest.partition("/")
    unsigned = f"{scheme}://{host.rpartition('@')[2]}{slash}{path}"
    key = hashlib.sha256(os.fsencode(f"{unsigned}\n{input_digest}")).hexdigest()
    return folder / f"batch-{key[:24]}.jsonl"


def upload(path: Path, url: str) -> None:
    def put(client: "httpx2.Client") -> None:
        with path.open("rb") as file:
            client.put(url, content=file).raise_for_status()

    try:
        _transfer("upload to", url, put)
    except EbbtideError as error:
        raise EbbtideError(f"{error} The output is in {path}; run again to send it.") from None


def _open_local(name: str) -> IO[bytes]:
    try:
        return open(0, "rb", closefd=False) if name == STANDARD_STREAM else open(name, "rb")
    except OSError as error:
        advice = " A URL must be http or https." if "://" in name else ""
        raise SettingsError(f"cannot read the input {name}: {error.strerror}.{advice}") from None


def _download(client: "httpx2.Client", url: str, copy: IO[bytes]) -> None:
    copy.seek(0)
    copy.truncate()
    with client.stream("GET", url, follow_redirects=True) as response:
        for piece in response.raise_for_status().iter_bytes():
            copy.write(piece)


def _transfer(verb: str, url: str, attempt: Callable[["httpx2.Client"], None]) -> None:
    import httpx2  # slow to import, and most jobs have no URL

    with httpx2.Client(timeout=_SILENCE_SECONDS) as client:
        for wait in (*RETRY_SECONDS, None):
            try:
                attempt(client)
                return
            except httpx2.HTTPStatusError as error:
                status = error.response.status_code
                cause, may_pass = f"status {status}", status in _PASSING_STATUSES
            except (httpx2.InvalidURL, UnicodeError):  # their messages may quote a password
                cause, may_pass = "the URL is not valid", False
            except httpx2.HTTPError as error:
                cause = str(error).removesuffix(".") or type(error).__name__
                may_pass = isinstance(error, httpx2.TransportError)
            if wait is None or not may_pass:
                raise EbbtideError(f"cannot {verb} {redacted(url)}: {cause}.")
            logger.warning("Cannot %s %s: %s. Trying again.", verb, redacted(url), cause)
            time.sleep(wait)
