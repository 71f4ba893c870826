"""Downloads images from the hosts that the operator allows, within limits of size and time.

A worker thread must not wait for a slow host. So under `downloaded`, work that meets a URL stops
with `DownloadsNeeded`, and is run again once the event loop has fetched all that it names.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from ebbtide.config.multimodal import MediaLimits
from ebbtide.multimodal.sources import too_many_bytes
from ebbtide.types.checks import shown
from ebbtide.types.errors import InvalidRequestError
from ebbtide.types.images import BadImageError, naming
from ebbtide.types.sizes import MIB
from ebbtide.version import __version__

if TYPE_CHECKING:
    import httpx2

MAX_REDIRECTS = 10
_AT_ONCE = 4  # of one request's downloads
_CLIENT_BYTES = 2 * MIB  # its certificates and its connections' buffers

# Sets the bytes that the downloads are about to hold. It may wait, or refuse the request.
Claim: TypeAlias = Callable[[int], Awaitable[None]]

_downloaded: ContextVar[Mapping[str, bytes] | None] = ContextVar("downloaded", default=None)


class Downloads(NamedTuple):
    places: Mapping[str, str]  # by URL: where in the request it stands, for an error
    domains: tuple[str, ...]
    limits: MediaLimits


class DownloadsNeeded(BaseException):
    """No failure, so no handler of failures may catch it."""

    def __init__(self, downloads: Downloads) -> None:
        self.downloads = downloads


@contextlib.contextmanager
def downloaded(contents: Mapping[str, bytes]) -> Iterator[None]:
    token = _downloaded.set(contents)
    try:
        yield
    finally:
        _downloaded.reset(token)


def contents_of(downloads: Downloads) -> Mapping[str, bytes]:
    """By URL. Outside `downloaded` this waits for them."""
    contents = _downloaded.get()
    if contents is not None and contents.keys() >= downloads.places.keys():
        return contents
    for url, place in downloads.places.items():
        with naming(place):
            _checked_url(url, downloads.domains)
    if contents is not None:
        raise DownloadsNeeded(downloads)
    with ThreadPoolExecutor(1, "ebbtide-download") as thread:  # the caller may have an event loop
        return thread.submit(asyncio.run, download(downloads, None)).result()


async def download(downloads: Downloads, claim: Claim | None) -> dict[str, bytes]:
    """Raises InvalidRequestError for the first that fails, and gives up the others."""
    fetcher, seconds = _Fetcher(downloads, claim), downloads.limits.download_seconds
    try:
        async with asyncio.timeout(seconds):
            return await fetcher.fetch_all()
    except TimeoutError:
        places = downloads.places
        place = next((places[url] for url in places if url not in fetcher.contents), "messages")
        raise InvalidRequestError(
            f"{place} was not downloaded within {seconds:g} seconds. Send a data URL, or raise "
            "VLLM_IMAGE_FETCH_TIMEOUT.",
            place,
        ) from None
    except ExceptionGroup as group:
        raise group.exceptions[0] from None


class _Fetcher:
    """For one request."""

    def __init__(self, downloads: Downloads, claim: Claim | None) -> None:
        self.contents: dict[str, bytes] = {}
        self._downloads = downloads
        self._limits = downloads.limits
        self._claim = claim
        self._claiming = asyncio.Lock()
        self._turns = asyncio.Semaphore(_AT_ONCE)
        self._num_bytes = 0

    async def fetch_all(self) -> dict[str, bytes]:
        await self._grow(0)
        client = await asyncio.to_thread(_new_client)
        async with client, asyncio.TaskGroup() as tasks:
            for url, place in self._downloads.places.items():
                tasks.create_task(self._fetch(client, url, place))
        return self.contents

    async def _fetch(self, client: "httpx2.AsyncClient", url: str, place: str) -> None:
        import httpx2

        async with self._turns:
            with naming(place):
                try:
                    self.contents[url] = await self._follow(client, url)
                except (httpx2.HTTPError, httpx2.InvalidURL, OSError, UnicodeError) as error:
                    # Its text may quote what the host sent.
                    raise BadImageError(f"cannot be downloaded ({type(error).__name__})") from None

    async def _follow(self, client: "httpx2.AsyncClient", url: str) -> bytes:
        for _ in range(MAX_REDIRECTS + 1):
            async with client.stream("GET", _checked_url(url, self._downloads.domains)) as response:
                if response.status_code == 200:
                    return await self._read(response)
                if response.next_request is None:
                    status = response.status_code
                    raise BadImageError(f"cannot be downloaded: its host answered {status}")
                if not self._limits.follows_redirects:
                    raise BadImageError("redirects, which VLLM_MEDIA_URL_ALLOW_REDIRECTS forbids")
                url = str(response.next_request.url)
        raise BadImageError(f"redirects more than {MAX_REDIRECTS} times")

    async def _read(self, response: "httpx2.Response") -> bytes:
        """Raw, so that no content encoding can make it larger than what arrives."""
        most, stated = self._limits.most_file_bytes, response.headers.get("content-length", "")
        if stated.isdecimal() and int(stated) > most:
            raise too_many_bytes(int(stated), most)
        content = bytearray()
        async for piece in response.aiter_raw():
            if len(content) + len(piece) > most:
                raise too_many_bytes(len(content) + len(piece), most)
            await self._grow(len(piece))
            content += piece
        return bytes(content)

    async def _grow(self, num_bytes: int) -> None:
        self._num_bytes += num_bytes
        if self._num_bytes > (most := self._limits.most_request_bytes):
            raise BadImageError(f"takes the request's downloads past their limit of {most:,} bytes")
        if self._claim is not None:
            async with self._claiming:
                await self._claim(_CLIENT_BYTES + 2 * self._num_bytes)  # each is copied at its end


def _new_client() -> "httpx2.AsyncClient":
    import httpx2

    headers = {"user-agent": f"ebbtide/{__version__}", "accept-encoding": "identity"}
    return httpx2.AsyncClient(headers=headers, timeout=None, follow_redirects=False)


def _checked_url(url: str, domains: tuple[str, ...]) -> "httpx2.URL":
    """The client gets the very object that was checked, so no two parsers can disagree."""
    if not domains:
        raise BadImageError("is a remote URL, which needs --allowed-media-domains. Send a data URL")
    import httpx2

    try:
        parsed = httpx2.URL(url.strip())
        host = parsed.raw_host.decode("ascii").lower()
    except (httpx2.InvalidURL, UnicodeError):
        raise BadImageError(f"is not a valid URL: {shown(url)}") from None
    if parsed.scheme not in ("http", "https") or host not in domains:
        origin = shown(f"{parsed.scheme}://{host}")
        raise BadImageError(f"leads to {origin}, which is not among --allowed-media-domains")
    if not 0 < (parsed.port or 80) < 2**16:
        raise BadImageError(f"is not a valid URL: {shown(url)}")
    return parsed
