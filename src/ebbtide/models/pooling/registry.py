"""Tells a model that embeds or classifies from one that generates, and finds its family."""

from __future__ import annotations

import importlib
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from ebbtide.config.model import ModelSettings
from ebbtide.models import registry as decoders
from ebbtide.models.config import Family
from ebbtide.models.gguf_config import GgufKeys
from ebbtide.types.errors import SettingsError
from ebbtide.weights.files import ModelFiles
from ebbtide.weights.gguf.model import GgufModel

if TYPE_CHECKING:
    from ebbtide.models.pooling.backbone import EncoderFamily


class EncoderEntry(NamedTuple):
    module: str  # in `families/`
    model_type: str  # its architectures are named after it: BertModel, BertForMaskedLM, ...
    gguf_architecture: str = ""

    @property
    def family(self) -> EncoderFamily:
        name = f"ebbtide.models.pooling.families.{self.module}"
        family: EncoderFamily = importlib.import_module(name).FAMILY
        return family


ENCODERS = (
    EncoderEntry("bert", "bert", "bert"),
    EncoderEntry("distilbert", "distilbert"),
    EncoderEntry("roberta", "roberta"),
    EncoderEntry("roberta", "xlm-roberta"),
    EncoderEntry("roberta", "camembert"),
    EncoderEntry("mpnet", "mpnet"),
    EncoderEntry("modernbert", "modernbert", "modern-bert"),
    EncoderEntry("nomic_bert", "nomic_bert", "nomic-bert"),
)
# Decoders that llama.cpp gives another name when they attend both ways.
_GGUF_BIDIRECTIONAL = {"gemma-embedding": "gemma3_text"}

SavedHead = Literal["none", "language", "sequence", "token"]
_HEADS: dict[str, SavedHead] = {
    "model": "none",
    **dict.fromkeys(("formaskedlm", "forpretraining"), "none"),
    **dict.fromkeys(("forcausallm", "forconditionalgeneration", "lmheadmodel"), "language"),
    "forsequenceclassification": "sequence",
    "fortokenclassification": "token",
}


class Architecture(NamedTuple):
    name: str
    entry: EncoderEntry | decoders.Entry
    head: SavedHead

    @property
    def family(self) -> EncoderFamily | Family:
        return self.entry.family


def is_pooling(files: ModelFiles, settings: ModelSettings) -> bool:
    """False too for an architecture that is not known at all."""
    if files.gguf is None:
        found = architecture_in(files.config)
        is_encoder = found is not None and isinstance(found.entry, EncoderEntry)
        is_usual = files.sentence is not None or (found is not None and found.head != "language")
    else:
        is_encoder = files.gguf.architecture() in _gguf_encoders()
        is_usual = bool(GgufKeys(files.gguf).get("pooling_type"))
    if settings.runner == "generate":
        if is_encoder:
            raise SettingsError(f"runner is generate, but {files.name} is an encoder. Use auto.")
        return False
    is_asked = settings.runner == "pooling" or settings.convert in ("embed", "classify")
    return is_encoder or is_usual or is_asked


def architecture_in(config: Mapping[str, Any]) -> Architecture | None:
    names = config.get("architectures")
    entries: list[EncoderEntry | decoders.Entry] = [*ENCODERS, *decoders.REGISTRY]
    if not names:
        entry = next(
            (each for each in entries if each.model_type == config.get("model_type")), None
        )
        head: SavedHead = "none" if isinstance(entry, EncoderEntry) else "language"
        return entry and Architecture(entry.model_type, entry, head)
    by_stem = {_plain(entry.model_type): entry for entry in entries}
    for name in map(str, names if isinstance(names, list | tuple) else ()):
        for ending, head in _HEADS.items():
            stem = _plain(name).removesuffix(ending)
            if stem != _plain(name) and stem in by_stem:
                return Architecture(name, by_stem[stem], head)
    return None


def any_entry_for_gguf(model: GgufModel) -> EncoderEntry | decoders.Entry:
    return _gguf_encoders().get(model.architecture()) or decoders.entry_for_gguf(model)


def _gguf_encoders() -> dict[str, EncoderEntry | decoders.Entry]:
    by_type = {entry.model_type: entry for entry in decoders.REGISTRY}
    entries: dict[str, EncoderEntry | decoders.Entry] = {
        name: by_type[model_type] for name, model_type in _GGUF_BIDIRECTIONAL.items()
    }
    return entries | {each.gguf_architecture: each for each in ENCODERS if each.gguf_architecture}


def _plain(name: str) -> str:
    return re.sub("[-_]", "", name.lower())
