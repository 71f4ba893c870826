"""Looks a model up in the hub's cache, with no network and without importing the hub's client.

The layout is the one that Hugging Face documents, so its tools and Ebbtide share their downloads.
"""

import enum
import os
import re
from pathlib import Path

from ebbtide.types.errors import ModelLoadError
from ebbtide.weights import layout

_HUB_ID = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
_COMMIT = re.compile(r"[0-9a-f]{40}")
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


def _has_tokenizer(folder: Path) -> bool:
    wanted = (layout.TOKENIZER, *layout.BPE_FILES)
    return layout.has_tokenizer([name for name in wanted if (folder / name).exists()])


class CachedRepository:
    """One revision of a hub repository, as far as it is on disk."""

    def __init__(self, hub_id: str, revision: str, download_dir: str | None) -> None:
        if revision.startswith("/") or ".." in revision or not revision.isprintable():
            raise ModelLoadError(f"revision {revision!r} is not a branch, a tag or a commit.")
        self.hub_id = hub_id
        self.revision = revision
        self.cache_dir = Path(os.path.expanduser(download_dir or _default_cache_dir())).absolute()
        self.root = self.cache_dir / f"models--{hub_id.replace('/', '--')}"

    def snapshot(self, commit: str) -> Path:
        return self.root / "snapshots" / commit

    def complete_snapshot(self, need: Need) -> Path | None:
        """The snapshot, if the hub has nothing to add to it."""
        folder = self.usable_snapshot(need)
        if folder is None:
            return None
        absent = self._absent_marks(folder.name)
        if all((folder / name).exists() or (absent / name).exists() for name in need.small_files):
            is_complete = need is not Need.WEIGHTS or self._has_all_weights(folder)
        else:
            # Other tools do not mark every absent file, but they too fetch the weights last.
            is_complete = _has_tokenizer(folder) and self._has_all_weights(folder)
        return folder if is_complete else None

    def usable_snapshot(self, need: Need) -> Path | None:
        """The snapshot, if it has the files that there is no doing without."""
        commit = self.commit()
        if commit is None:
            return None
        folder = self.snapshot(commit)
        has_config = (folder / layout.CONFIG).exists()
        if not (_has_tokenizer(folder) if need is Need.TOKENIZER else has_config):
            return None
        if need is Need.WEIGHTS and not self._has_weights(folder):
            return None
        return folder

    def mark_absent(self, commit: str, name: str) -> None:
        marks = self._absent_marks(commit)
        marks.mkdir(parents=True, exist_ok=True)
        (marks / name).touch()

    def mark_as_one_gguf(self, commit: str) -> None:
        """Records that the repository has one GGUF model and no other weights."""
        marks = self.root / _ONE_GGUF_MARKS
        marks.mkdir(exist_ok=True)
        (marks / commit).touch()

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

    def _absent_marks(self, commit: str) -> Path:
        return self.root / ".no_exist" / commit

    def _has_weights(self, folder: Path) -> bool:
        try:
            return all(path.exists() for path in layout.find_weight_files(self.hub_id, folder))
        except ModelLoadError:
            return False

    def _has_all_weights(self, folder: Path) -> bool:
        """Shards with no index may be only some of the shards: just the hub can tell."""
        is_listed = (folder / layout.WEIGHTS).exists() or (folder / layout.INDEX).exists()
        return is_listed and self._has_weights(folder)


def _default_cache_dir() -> str:
    user_cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    hub_home = os.environ.get("HF_HOME") or f"{user_cache}/huggingface"
    chosen = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE")
    return os.path.expandvars(chosen or f"{hub_home}/hub")
