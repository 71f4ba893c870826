"""Looks a model up in the hub's cache, with no network and without importing the hub's client.

The layout is the one that Hugging Face documents, so its tools and Ebbtide share their downloads.
"""

import enum
import os
import re
from pathlib import Path

from ebbtide.types.errors import ModelLoadError
from ebbtide.weights import layout
from ebbtide.weights.gguf.naming import all_parts, matching_models
from ebbtide.weights.json_files import read_optional_fields
from ebbtide.weights.sentence_modules import MODULES, SentenceFiles

_HUB_ID = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_POOLING_NAME = re.compile("embed|rerank|gte-", re.IGNORECASE)
_POOLING_CLASS = re.compile("(?<!LMHead)Model'|MaskedLM|PreTraining|Classification")
_ABSENT_MARKS = ".no_exist"
_ONE_GGUF_MARKS = ".one_gguf"  # Ebbtide's own addition to the layout


class Need(enum.Enum):
    TOKENIZER = enum.auto()
    CONFIG = enum.auto()  # and the tokenizer, if there is one
    WEIGHTS = enum.auto()  # and both of the above

    @property
    def small_files(self) -> tuple[str, ...]:
        """A repository need not have them all."""
        if self is Need.TOKENIZER:
            return layout.TOKENIZER_FILES
        return (layout.CONFIG, layout.GENERATION_CONFIG, *layout.TOKENIZER_FILES)


def is_hub_id(name: str) -> bool:
    return _HUB_ID.fullmatch(name) is not None and "--" not in name and ".." not in name


def is_commit(text: str) -> bool:
    return _COMMIT.fullmatch(text) is not None


class CachedRepository:
    """One revision of a hub repository, as far as it is on disk."""

    def __init__(self, hub_id: str, revision: str, download_dir: str | None) -> None:
        if revision.startswith("/") or ".." in revision or not revision.isprintable():
            raise ModelLoadError(f"revision {revision!r} is not a branch, a tag or a commit.")
        self.hub_id = hub_id
        self.revision = revision
        self.cache_dir = cache_folder(download_dir)
        self.root = self.cache_dir / f"models--{hub_id.replace('/', '--')}"

    def snapshot(self, commit: str) -> Path:
        return self.root / "snapshots" / commit

    def complete_snapshot(self, need: Need) -> Path | None:
        """The snapshot, if the hub has nothing to add to it."""
        if (folder := self.usable_snapshot(need)) is None:
            return None
        names = layout.names_under(folder, depth=1)
        absent = layout.names_under(self.root / _ABSENT_MARKS / folder.name, depth=1)
        # Shards with no index may be only some of the shards: just the hub can tell.
        is_listed = layout.WEIGHTS in names or layout.INDEX in names
        if set(need.small_files) <= {*names, *absent}:
            is_complete = need is not Need.WEIGHTS or is_listed
        else:
            # Other tools do not mark every absent file, but they too fetch the weights last.
            is_complete = layout.has_tokenizer(names) and is_listed and self._has_weights(folder)
        return folder if is_complete and self._has_modules(folder, need) else None

    def _has_modules(self, folder: Path, need: Need) -> bool:
        """transformers fetches none of sentence-transformers' files, which decide the vectors."""
        if need is Need.TOKENIZER:
            return True
        if (sentence := SentenceFiles.find(folder)) is not None:
            wanted = list(sentence.names(with_weights=need is Need.WEIGHTS))
        else:
            wanted = [MODULES] if self._may_be_an_embedder(folder) else []
        places = folder, self.root / _ABSENT_MARKS / folder.name
        return all(any(os.path.exists(place / name) for place in places) for name in wanted)

    def _may_be_an_embedder(self, folder: Path) -> bool:
        """It only decides whether the hub is asked, which a cached chat model is spared."""
        architectures = str(read_optional_fields(folder / layout.CONFIG).get("architectures"))
        return bool(_POOLING_NAME.search(self.hub_id) or _POOLING_CLASS.search(architectures))

    def usable_snapshot(self, need: Need) -> Path | None:
        """The snapshot, if it has the files that there is no doing without."""
        if (commit := self.commit()) is None:
            return None
        folder = self.snapshot(commit)
        names = layout.names_under(folder, depth=1)
        if not (layout.has_tokenizer(names) if need is Need.TOKENIZER else layout.CONFIG in names):
            return None
        return folder if need is not Need.WEIGHTS or self._has_weights(folder) else None

    def gguf_file(self, wanted: str | None) -> Path | None:
        """A file of the one GGUF model that `wanted` can mean here, if it has all its parts."""
        if (commit := self.commit()) is None:
            return None
        names = layout.names_under(self.snapshot(commit), depth=4)
        matches = matching_models(names, wanted)
        is_whole = len(matches) == 1 and set(all_parts(matches[0])) <= set(names)
        return self.snapshot(commit) / matches[0] if is_whole else None

    def mark_absent(self, commit: str, name: str) -> None:
        _touch(self.root / _ABSENT_MARKS / commit / name)

    def mark_as_one_gguf(self, commit: str) -> None:
        """Records that the repository has one GGUF model and no other weights."""
        _touch(self.root / _ONE_GGUF_MARKS / commit)

    def is_marked_as_one_gguf(self) -> bool:
        commit = self.commit()
        return commit is not None and os.path.exists(self.root / _ONE_GGUF_MARKS / commit)

    def point_at(self, commit: str) -> None:
        """Records the commit that the revision stands for. Another process may be reading it."""
        if self.commit() == commit:
            return
        ref = self.root / "refs" / self.revision
        ref.parent.mkdir(parents=True, exist_ok=True)
        draft = self.root / f".ref-{os.urandom(8).hex()}"
        draft.write_text(commit)
        draft.replace(ref)

    def commit(self) -> str | None:
        if is_commit(self.revision):
            return self.revision
        try:
            commit = (self.root / "refs" / self.revision).read_text().strip()
        except (OSError, UnicodeDecodeError):
            return None
        return commit if is_commit(commit) else None

    def _has_weights(self, folder: Path) -> bool:
        try:
            return all(path.exists() for path in layout.find_weight_files(self.hub_id, folder))
        except ModelLoadError:
            return False


def _touch(path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()


def cache_folder(download_dir: str | None) -> Path:
    user_cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    hub_home = os.environ.get("HF_HOME") or f"{user_cache}/huggingface"
    chosen = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE")
    return layout.local_path(download_dir or os.path.expandvars(chosen or f"{hub_home}/hub"))
