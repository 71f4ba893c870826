"""Fetches the files that a model needs from the hub into its cache.

All of it runs in the caller's thread, one file at a time, so that Ctrl-C stops it at once.
"""

import fnmatch
import hashlib
import logging
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import Any

import httpx2
from huggingface_hub import HfApi, RepoFile, constants, errors, hf_hub_download, hf_hub_url
from huggingface_hub.file_download import http_get
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    WeakFileLock,
    build_hf_headers,
    get_session,
    hf_raise_for_status,
)
from tqdm import tqdm

from ebbtide.types.checks import shown
from ebbtide.types.errors import ModelLoadError
from ebbtide.weights import layout
from ebbtide.weights.hub_cache import CachedRepository, Need, is_commit
from ebbtide.weights.json_files import read_json_object

logger = logging.getLogger(__name__)

HUB_ERRORS = (httpx2.HTTPError, OSError, ValueError)
_LOOKUP_TIMEOUT_S = 10
_SHA256 = re.compile(r"[0-9a-f]{64}")


def download(repository: CachedRepository, need: Need, token: str | None) -> Path:
    """Returns the snapshot's folder. With the hub out of reach, makes do with what is on disk."""
    try:
        return Download(repository, token).fetch(need)
    except ModelLoadError:
        raise
    except HUB_ERRORS as error:
        problem = explain(error, repository)
    folder = repository.usable_snapshot(need)
    if folder is None:
        raise ModelLoadError(problem)
    logger.warning("Using the files of %s that are on disk: %s", repository.hub_id, problem)
    return folder


class Download:
    def __init__(self, repository: CachedRepository, token: str | None) -> None:
        self._repository = repository
        self._hub_id = repository.hub_id
        self._token = token
        self._endpoint = (os.environ.get("HF_ENDPOINT") or constants.ENDPOINT).rstrip("/")
        self._api = HfApi(endpoint=self._endpoint, token=token)
        self.commit, self.files = self._look_up(repository.revision)
        self._folder = repository.snapshot(self.commit)

    def _look_up(self, revision: str) -> tuple[str, dict[str, RepoFile]]:
        info = self._api.model_info(self._hub_id, revision=revision, timeout=_LOOKUP_TIMEOUT_S)
        commit = _checked_commit(info.sha)
        try:
            return commit, self._list_files(commit)
        except errors.HfHubHTTPError as error:
            if error.response.status_code != HTTPStatus.NOT_FOUND:
                raise
        # A mirror may know of a newer commit than it holds. Any file says which one it serves.
        files = self._list_files(revision)
        name = min(files, default=layout.CONFIG)
        url = hf_hub_url(self._hub_id, name, revision=revision, endpoint=self._endpoint)
        served = self._api.get_hf_file_metadata(url=url, timeout=_LOOKUP_TIMEOUT_S)
        return _checked_commit(served.commit_hash), files

    def _list_files(self, revision: str) -> dict[str, RepoFile]:
        listing = self._api.list_repo_tree(self._hub_id, revision=revision, recursive=True)
        return {entry.path: entry for entry in listing if isinstance(entry, RepoFile)}

    def fetch(self, need: Need) -> Path:
        has_what_is_needed = need is Need.TOKENIZER and layout.has_tokenizer(self.files)
        if layout.has_only_gguf(self.files) and not has_what_is_needed:
            raise layout.OnlyGgufError(f"{self._hub_id} has only GGUF weights.")
        top_level = [name for name in self.files if "/" not in name]
        if need is Need.TOKENIZER and not layout.has_tokenizer(top_level):
            raise ModelLoadError(f"tokenizer {self._hub_id} has no {layout.TOKENIZER}.")
        if need is not Need.TOKENIZER and layout.CONFIG not in top_level:
            raise layout.no_config_error(self._hub_id, top_level)

        # First, because nothing in the cache would show that they are still to come.
        for name in fnmatch.filter(self.files, layout.EXTRA_TEMPLATES):
            self._link(name)
        if layout.TOKENIZER not in top_level and layout.has_tokenizer(top_level):
            for name in layout.BPE_FILES:
                self._link(name)
        for name in need.small_files:
            if name in self.files:
                self._link(name)
            else:
                self._repository.mark_absent(self.commit, name)
        if need is Need.WEIGHTS:
            layout.refuse_quantized(self._hub_id, read_json_object(self._folder / layout.CONFIG))
            self._fetch_weights(layout.choose_weights(self._hub_id, top_level))
        self._repository.point_at(self.commit)
        return self._folder

    def _fetch_weights(self, names: list[str]) -> None:
        if names == [layout.INDEX]:
            self._link(layout.INDEX)
            names = layout.shards_in_index(self._folder / layout.INDEX)
        for name in names:
            if name not in self.files:
                raise ModelLoadError(
                    f"{self._hub_id} lacks {shown(name)}, though its {layout.INDEX} names it."
                )
        self.fetch_large_files(names)

    def fetch_large_files(self, names: list[str]) -> None:
        missing = [self.files[name] for name in names if not (self._folder / name).exists()]
        if missing:
            megabytes = sum(file.size for file in missing) / 1e6
            logger.info("Downloading %s (%.0f MB)", self._hub_id, megabytes)
        for file in missing:
            can_resume = file.size <= constants.MAX_HTTP_DOWNLOAD_SIZE
            if file.lfs is not None and _SHA256.fullmatch(file.lfs.sha256) and can_resume:
                self._fetch_blob(file, file.lfs.sha256)
            self._link(file.path, progress=_Progress)

    @contextmanager
    def stream(self, name: str) -> Iterator[Iterator[bytes]]:
        """A file's content, which is not kept. Leaving early ends the transfer."""
        with get_session().stream(
            "GET",
            hf_hub_url(self._hub_id, name, revision=self.commit, endpoint=self._endpoint),
            headers=build_hf_headers(token=self._token),
            follow_redirects=True,
            timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
        ) as response:
            hf_raise_for_status(response)
            yield response.iter_bytes()

    def _link(self, name: str, progress: Any = None) -> None:
        """Puts a file in the snapshot, and downloads it first unless its blob is there."""
        hf_hub_download(
            self._hub_id,
            name,
            revision=self.commit,
            cache_dir=self._repository.cache_dir,
            token=self._token,
            endpoint=self._endpoint,
            tqdm_class=progress or _NoProgress,
        )

    def _fetch_blob(self, file: RepoFile, sha256: str) -> None:
        """The hub's client discards an interrupted file. This goes on from where it ended."""
        blob = self._repository.root / "blobs" / sha256
        partial = blob.with_suffix(".incomplete")
        lock = self._repository.cache_dir / ".locks" / self._repository.root.name / f"{sha256}.lock"
        lock.parent.mkdir(parents=True, exist_ok=True)
        blob.parent.mkdir(parents=True, exist_ok=True)
        with WeakFileLock(lock):
            if blob.exists():
                return
            with partial.open("ab") as output:
                if output.tell() < file.size:
                    self._check_room(file, file.size - output.tell())
                    url = hf_hub_url(
                        self._hub_id, file.path, revision=self.commit, endpoint=self._endpoint
                    )
                    http_get(
                        url,
                        output,
                        resume_size=output.tell(),
                        headers=build_hf_headers(token=self._token),
                        expected_size=file.size,
                        displayed_filename=file.path,
                        tqdm_class=_Progress,
                    )
            with partial.open("rb") as written:
                digest = hashlib.file_digest(written, "sha256").hexdigest()
            if digest != sha256:
                partial.unlink()
                raise ModelLoadError(
                    f"{shown(file.path)} of {self._hub_id} arrived damaged: its checksum is not "
                    "the hub's. Try again."
                )
            partial.replace(blob)

    def _check_room(self, file: RepoFile, needed: int) -> None:
        free = shutil.disk_usage(self._repository.root).free
        if free < needed:
            raise ModelLoadError(
                f"{shown(file.path)} of {self._hub_id} needs {needed / 1e6:,.0f} MB, and "
                f"{self._repository.cache_dir} has {free / 1e6:,.0f} MB free. "
                "Make room or pass --download-dir."
            )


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


class _NoProgress(tqdm):  # type: ignore[type-arg]
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(disable=True)


def explain(error: Exception, repository: CachedRepository) -> str:
    name = repository.hub_id
    if isinstance(error, errors.GatedRepoError):
        return (
            f"{name} is gated. Accept its terms on its hub page, then pass that account's token "
            "with --hf-token or HF_TOKEN."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{name} has no revision {repository.revision!r}. Name a branch, a tag or a commit."
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        if isinstance(error, errors.RepositoryNotFoundError) or status in (401, 403, 404):
            return (
                f"{name} was not found: it is not a folder, and the hub answered {status}. Check "
                "the spelling; a private or gated model needs --hf-token or HF_TOKEN."
            )
        return f"cannot download {name}: the hub answered {status}. Try again later."
    if isinstance(error, errors.OfflineModeIsEnabled):
        return (
            f"{name} is not a folder and was not found in {repository.cache_dir}, and "
            "HF_HUB_OFFLINE forbids downloading it. Unset that, or name a folder."
        )
    detail = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    if isinstance(error, httpx2.HTTPError | errors.LocalEntryNotFoundError):
        return (
            f"{name} is not a folder and was not found in {repository.cache_dir}, and the hub "
            f"cannot be reached ({detail}). Check the network, or name a folder."
        )
    return f"cannot download {name} into {repository.cache_dir}: {detail}."
