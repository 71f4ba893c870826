"""Fetches the files that a model needs into the hub's cache, with the hub's client."""

import fnmatch
import hashlib
import logging
import os
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from http import HTTPStatus
from multiprocessing.pool import ThreadPool
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

import numpy as np
from huggingface_hub import HfApi, constants, errors, hf_hub_url
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    WeakFileLock,
    build_hf_headers,
    hf_raise_for_status,
    http_stream_backoff,
)
from tqdm import tqdm

from ebbtide.types.arrays import ByteArray
from ebbtide.types.checks import shown
from ebbtide.types.errors import ModelLoadError
from ebbtide.weights import layout
from ebbtide.weights.gguf.model import GgufModel, open_gguf
from ebbtide.weights.gguf.naming import all_parts, choose_mmproj, choose_model
from ebbtide.weights.gguf.projector import may_have_projector
from ebbtide.weights.hub.cache import CachedRepository, Need, is_commit
from ebbtide.weights.json_files import read_json_object
from ebbtide.weights.quantization.registry import SIDE_FILES, read_quantization, with_side_file
from ebbtide.weights.sentence_modules import MODULES, SentenceFiles

logger = logging.getLogger(__name__)
T = TypeVar("T")

RETRY_SECONDS = (1, 2, 4, 8)
_MAX_RETRY_AFTER_SECONDS = 300  # the hub's rate limits are for five minutes
_BUSY_STATUSES = (429, 500, 502, 503, 504)
_LOOKUP_TIMEOUT_S = 10
_PARALLEL_FILES = 8  # as in the client's snapshot_download


class Download:
    def __init__(self, repository: CachedRepository, token: str | None) -> None:
        self.repository = repository
        self._hub_id = repository.hub_id
        self._headers = build_hf_headers(token=token)
        credential = self._headers.get("authorization", "")
        if not credential.isprintable() or credential != credential.strip():
            # The HTTP library's error would quote it.
            raise ModelLoadError("the hub token has a line break or a space. Copy it again.")
        endpoint = (os.environ.get("HF_ENDPOINT") or constants.ENDPOINT).rstrip("/")
        self._api = HfApi(endpoint=endpoint, token=token)
        self.commit, self.files = self._look_up(repository.revision)
        self.folder = repository.snapshot(self.commit)

    def _look_up(self, revision: str) -> tuple[str, dict[str, RepoFile]]:
        timeout = _LOOKUP_TIMEOUT_S
        info = _retried(self._api.model_info, self._hub_id, revision=revision, timeout=timeout)
        commit = _checked_commit(info.sha)
        try:
            return commit, _retried(self._list_files, commit)
        except errors.HfHubHTTPError as error:
            if error.response.status_code != HTTPStatus.NOT_FOUND:
                raise
        # A mirror may know of a newer commit than it holds. Any file says which one it serves.
        files = _retried(self._list_files, revision)
        url = self._url(min(files, default=layout.CONFIG), revision)
        served = _retried(self._api.get_hf_file_metadata, url=url, timeout=timeout)
        return _checked_commit(served.commit_hash), files

    def _list_files(self, revision: str) -> dict[str, RepoFile]:
        listing = self._api.list_repo_tree(self._hub_id, revision=revision, recursive=True)
        return {entry.path: entry for entry in listing if isinstance(entry, RepoFile)}

    def fetch(self, need: Need) -> Path:
        top_level = [name for name in self.files if "/" not in name]
        if need is Need.TOKENIZER and not layout.has_tokenizer(top_level):
            raise ModelLoadError(f"tokenizer {self._hub_id} has no {layout.TOKENIZER}.")
        if need is not Need.TOKENIZER and layout.CONFIG not in top_level:
            raise layout.no_config_error(self._hub_id, top_level)

        # First, because nothing in the cache would show that they are still to come.
        if need is not Need.TOKENIZER:
            self._fetch_all(
                [name for name in (*SIDE_FILES, *layout.PROCESSOR_FILES) if name in top_level]
            )
        self._fetch_all(fnmatch.filter(self.files, layout.EXTRA_TEMPLATES))
        if layout.TOKENIZER not in top_level and layout.has_tokenizer(top_level):
            self._fetch_all([name for name in layout.OLDER_TOKENIZER_FILES if name in top_level])
        if need is not Need.TOKENIZER:
            self._fetch_or_mark([MODULES])
            if (sentence := SentenceFiles.find(self.folder)) is not None:
                self._fetch_all([name for name in layout.SENTENCE_CONFIGS if name in top_level])
                self._fetch_or_mark(list(sentence.names(with_weights=need is Need.WEIGHTS)))
        self._fetch_or_mark(need.small_files)
        if need is Need.WEIGHTS:
            config = with_side_file(read_json_object(self.folder / layout.CONFIG), self.folder)
            read_quantization(self._hub_id, config)  # which refuses what cannot be run
            names = layout.choose_weights(self._hub_id, top_level)
            if names == [layout.INDEX]:
                self._fetch_all(names)
                names = layout.shards_in_index(self.folder / layout.INDEX)
            self._fetch_weights(names)
        self.repository.point_at(self.commit)
        return self.folder

    def _fetch_or_mark(self, names: Sequence[str]) -> None:
        self._fetch_all([name for name in names if name in self.files])
        for name in set(names).difference(self.files):
            self.repository.mark_absent(self.commit, name)

    def fetch_files(self, names: list[str]) -> Path:
        self._fetch_weights(names)
        self.repository.point_at(self.commit)
        return self.folder

    def fetch_gguf(self, wanted: str | None, need: Need, with_mmproj: bool = False) -> GgufModel:
        """One model of what may be dozens. Unless its weights are needed, only its headers."""
        parts = all_parts(choose_model(self._hub_id, self.files, wanted))
        mmproj = self._mmproj_for(parts[0]) if with_mmproj else None
        if need is not Need.WEIGHTS:
            headers = self._headers_of(parts)
            headers.mmproj_on_hub = mmproj and f"{self._hub_id}/{mmproj}"
            return headers
        # First, because nothing in the cache would show that it is still to come.
        if mmproj and may_have_projector(self._headers_of(parts)):
            self._fetch_weights([mmproj])
        self._fetch_weights(parts)
        self.repository.point_at(self.commit)
        if wanted is None and layout.has_only_gguf(self.files):
            self.repository.mark_as_one_gguf(self.commit)
        return open_gguf(self.folder / parts[0])

    def _mmproj_for(self, model: str) -> str | None:
        """In the model's folder, or else in the one above."""
        for folder in PurePosixPath(model).parents[:2]:
            names = [path.name for path in map(PurePosixPath, self.files) if path.parent == folder]
            if chosen := choose_mmproj(names, PurePosixPath(model).name, is_repository=True):
                return str(folder / chosen)
        return None

    def _headers_of(self, parts: list[str]) -> GgufModel:
        with ExitStack() as streams:
            return GgufModel([self._start_of(name, streams) for name in parts])

    def _start_of(self, name: str, streams: ExitStack) -> "_FileStart":
        size = self._size_of(name)
        return _FileStart(f"{self._hub_id}/{name}", size, streams.enter_context(self._stream(name)))

    def _size_of(self, name: str) -> int:
        if name not in self.files:
            raise ModelLoadError(f"{self._hub_id} lacks {shown(name)}, a part of the model.")
        return self.files[name].size

    def _fetch_weights(self, names: list[str]) -> None:
        missing = [name for name in names if not (self.folder / name).exists()]
        if not missing:
            return
        root = self.repository.root
        root.mkdir(parents=True, exist_ok=True)
        needed, free = sum(map(self._size_of, missing)), shutil.disk_usage(root).free
        if free + sum(path.stat().st_size for path in root.glob("blobs/*.incomplete")) < needed:
            raise ModelLoadError(
                f"{self._hub_id} needs {needed / 1e6:,.0f} MB, and {root.parent} has "
                f"{free / 1e6:,.0f} MB free. Make room or pass --download-dir."
            )
        logger.info("Downloading %s (%.0f MB)", self._hub_id, needed / 1e6)
        self._fetch_all(missing)

    @contextmanager
    def _stream(self, name: str, start: int = 0) -> Iterator[Iterator[bytes]]:
        """A file's content from byte `start`, not kept. Leaving early ends the transfer."""
        with http_stream_backoff(
            "GET",
            self._url(name, self.commit),
            headers=self._headers | ({"Range": f"bytes={start}-"} if start else {}),
            follow_redirects=True,
            timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
            retry_on_status_codes=_BUSY_STATUSES,
        ) as response:
            hf_raise_for_status(response)
            with closing(response.iter_bytes()) as chunks:  # type: ignore[type-var]
                yield chunks

    def _url(self, name: str, revision: str) -> str:
        return hf_hub_url(self._hub_id, name, revision=revision, endpoint=self._api.endpoint)

    def _fetch_all(self, names: list[str]) -> None:
        # Not snapshot_download: after Ctrl-C it waits for its threads. This pool's are daemons.
        with ThreadPool(_PARALLEL_FILES) as pool:
            missing = [self.files[name] for name in names if not (self.folder / name).exists()]
            list(pool.imap_unordered(self._fetch_file, missing))

    def _fetch_file(self, file: RepoFile) -> None:
        if file.lfs and file.lfs.sha256.isalnum():  # it becomes part of a path
            self._resume(file, file.lfs.sha256)
        _retried(
            self._api.hf_hub_download,
            self._hub_id,
            file.path,
            revision=self.commit,
            cache_dir=self.repository.cache_dir,
            tqdm_class=_Progress if file.lfs else None,
        )
        path = self.folder / file.path
        if file.lfs and _sha256(path) != file.lfs.sha256:
            path.resolve().unlink()
            path.unlink(missing_ok=True)
            raise ModelLoadError(
                f"{shown(file.path)} of {self._hub_id} arrived damaged: its checksum is not the "
                "hub's. Try again."
            )

    def _resume(self, file: RepoFile, sha256: str) -> None:
        """Finishes what an interrupted process left. The client would begin the file again."""
        root = self.repository.root
        blob, lock = root / "blobs" / sha256, root.parent / ".locks" / root.name / f"{sha256}.lock"
        for partial in blob.parent.glob(f"{sha256}*.incomplete"):
            with WeakFileLock(lock):  # held for as long as a live process writes the file
                if not partial.exists():
                    continue
                if 0 < (start := partial.stat().st_size) < file.size and not blob.exists():
                    bar = _Progress(desc=file.path, initial=start, total=file.size, unit_scale=True)
                    with bar, self._stream(file.path, start) as chunks, partial.open("ab") as kept:
                        for chunk in chunks:
                            bar.update(kept.write(chunk))
                if _sha256(partial) == sha256:
                    partial.replace(blob)
                partial.unlink(missing_ok=True)


class _FileStart:
    """A `Source` that takes from a download only as much as has been asked for."""

    def __init__(self, name: str, size: int, chunks: Iterator[bytes]) -> None:
        self.name, self.size = name, size
        self._chunks, self._data = chunks, bytearray()

    def read(self, offset: int, size: int) -> ByteArray:
        while len(self._data) < offset + size:
            if (chunk := next(self._chunks, None)) is None:
                raise ModelLoadError(f"the download of {shown(self.name)} ended early. Try again.")
            self._data += chunk
        return np.frombuffer(self._data[offset : offset + size], np.uint8)


def _retried(call: Callable[..., T], *args: Any, **options: Any) -> T:
    """The client retries a file's HEAD and its 429, but not a look-up, nor a 503 to its GET."""
    for wait in RETRY_SECONDS:
        try:
            return call(*args, **options)
        except errors.HfHubHTTPError as error:
            status, asked = error.response.status_code, error.response.headers.get("Retry-After")
            if status not in _BUSY_STATUSES:
                raise
        if asked and asked.isdecimal():
            wait = min(int(asked), _MAX_RETRY_AFTER_SECONDS)
        logger.warning("The hub answered %d. Trying again in %d s.", status, wait)
        time.sleep(wait)
    return call(*args, **options)


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _checked_commit(commit: object) -> str:
    """It becomes the name of a folder."""
    if not isinstance(commit, str) or not is_commit(commit):
        raise ValueError(f"the hub gave {shown(commit)} in place of a commit")
    return commit


class _Progress(tqdm):  # type: ignore[type-arg]
    """Shown in a log too, though less often: a silent download looks like a hang."""

    def __init__(self, *args: Any, **options: Any) -> None:
        options.pop("name", None)
        options["disable"] = bool(constants.HF_HUB_DISABLE_PROGRESS_BARS)
        options["mininterval"] = 0.1 if os.isatty(2) else 5
        super().__init__(*args, **options)


def explain(error: BaseException, repository: CachedRepository) -> str:
    name = repository.hub_id
    if isinstance(error, errors.LocalEntryNotFoundError):
        error = error.__cause__ or error
    if isinstance(error, errors.GatedRepoError):
        return (
            f"{name} is gated. Accept its terms on its hub page, then pass that account's token "
            "with --hf-token or HF_TOKEN."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{name} has no revision {repository.revision!r}. Name a branch, a tag or a commit."
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        if isinstance(error, errors.RepositoryNotFoundError) or status in (401, 404):
            return (
                f"{name} was not found: it is not a folder, and the hub answered {status}. Check "
                "the spelling; a private or gated model needs --hf-token or HF_TOKEN."
            )
        if status in (403, 407):
            return (
                f"cannot download {name}: access was refused with {status}. Check that a proxy or "
                "firewall lets the hub through, and that your token may read this model."
            )
        return f"cannot download {name}: the hub answered {status}. Try again later."
    if isinstance(error, errors.OfflineModeIsEnabled):
        return (
            f"{name} is not a folder and was not found in {repository.cache_dir}, and "
            "HF_HUB_OFFLINE forbids downloading it. Unset that, or name a folder."
        )
    detail = str(error).strip().partition("\n")[0].rstrip(".")
    if isinstance(error, OSError | ValueError):
        return f"cannot download {name} into {repository.cache_dir}: {detail}."
    return (
        f"cannot download {name}: the hub cannot be reached ({type(error).__name__}: {detail}). "
        "Check the network and any proxy, or name a folder."
    )
