"""What sentence-transformers adds to a checkpoint: a list of modules, and their folders."""

import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple, Self

from ebbtide.types.checks import shown
from ebbtide.types.errors import ModelLoadError
from ebbtide.weights import layout
from ebbtide.weights.json_files import Fields, read_json, read_json_object, read_optional_fields

MODULES = "modules.json"
MODEL_CONFIG = "config_sentence_transformers.json"
MAX_MODULES = 32
_PACKAGE = "sentence_transformers."
# The first releases had a class, and a name for its config, for each architecture.
_TRANSFORMERS = ("Transformer", "BERT", "RoBERTa", "DistilBERT", "CamemBERT", "XLMRoBERTa")
_WITH_WEIGHTS = ("Dense", "LayerNorm")


class Module(NamedTuple):
    kind: str  # its class, such as "Pooling"; with its package, if that is another
    folder: Path

    @property
    def config(self) -> Fields:
        path = self.folder / layout.CONFIG
        is_optional = self.kind in ("Normalize", "Dropout")
        if is_optional:
            return read_optional_fields(path)
        return Fields(read_json_object(path), str(path))


class SentenceFiles(NamedTuple):
    root: Path
    transformer: Path  # the root, or in older checkpoints a folder such as 0_Transformer
    modules: tuple[Module, ...]  # those that follow the transformer

    @classmethod
    def find(cls, root: Path) -> Self | None:
        path = root / MODULES
        if not os.path.exists(path):
            return None
        listed = read_json(path)
        if not isinstance(listed, list) or not 1 <= len(listed) <= MAX_MODULES:
            raise ModelLoadError(f"{path} must hold a list of 1 to {MAX_MODULES} modules.")
        first, *others = (_read_module(entry, path) for entry in listed)
        if first.kind in _TRANSFORMERS:
            return cls(root, first.folder, tuple(others))
        return cls(root, root, (first, *others))

    @property
    def model_config(self) -> Fields:
        return read_optional_fields(self.root / MODEL_CONFIG)

    @property
    def config_paths(self) -> list[Path]:
        """Some of them need not exist."""
        own = [self.root / MODEL_CONFIG, self.transformer / layout.SENTENCE_CONFIGS[0]]
        return own + [module.folder / layout.CONFIG for module in self.modules]

    @property
    def weight_paths(self) -> list[Path]:
        return [each.folder / layout.WEIGHTS for each in self.modules if each.kind in _WITH_WEIGHTS]

    def names(self, with_weights: bool) -> Iterator[str]:
        """Of those paths in a repository."""
        for path in self.config_paths + (self.weight_paths if with_weights else []):
            yield path.relative_to(self.root).as_posix()


def transformer_config(folder: Path) -> Fields:
    """Of the transformer in this folder. It is empty for any other checkpoint."""
    paths = [folder / name for name in layout.SENTENCE_CONFIGS]
    return read_optional_fields(next(filter(os.path.exists, paths), paths[0]))


def _read_module(entry: object, origin: Path) -> Module:
    match entry:
        case {"type": str(kind), "path": str(name)}:
            path = PurePosixPath(name)
            if path.is_absolute() or ".." in path.parts or "\\" in name or not name.isprintable():
                raise ModelLoadError(f"{origin} names {shown(name)}, which is outside its folder.")
            if kind.startswith(_PACKAGE):
                kind = kind.rpartition(".")[2]
            return Module(kind, origin.parent / path)
    raise ModelLoadError(f"{origin} has {shown(entry)}; a module must have a type and a path.")
