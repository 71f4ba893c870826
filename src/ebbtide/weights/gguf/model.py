"""The files of one GGUF model, opened: their metadata and where each tensor lies."""

import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ebbtide.types.checks import shown
from ebbtide.types.errors import ModelLoadError
from ebbtide.weights.content import Stamps
from ebbtide.weights.gguf.header import StoredArray, read_header
from ebbtide.weights.gguf.naming import all_parts
from ebbtide.weights.gguf.ollama import in_llama_cpp_form
from ebbtide.weights.gguf.tensors import GgufTensor
from ebbtide.weights.json_files import Fields
from ebbtide.weights.stored import Source, StoredFile, by_name


class GgufModel:
    """`paths` is empty if only the headers were fetched, and then no tensor can be read."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self.name = sources[0].name
        self.stamps: Stamps = {f.path: f.stamp for f in sources if isinstance(f, StoredFile)}
        self.paths = tuple(self.stamps)
        self.metadata, tensors = _read_part(sources, 0)
        for index in range(1, len(sources)):
            tensors += _read_part(sources, index)[1]
        self.tensors = by_name(tensors)
        stated = self.metadata.get("split.tensors.count", len(self.tensors))
        if stated != len(self.tensors):
            raise ModelLoadError(
                f"{self.name} announces {shown(stated)} tensors, and its parts have "
                f"{len(self.tensors):,}. Check that they belong together."
            )
        # Ollama keeps a vision tower in its model's file.
        self.tower_tensors = {
            name: tensor for name, tensor in self.tensors.items() if name.startswith(("v.", "mm."))
        }
        self.mmproj_on_hub: str | None = None  # OWNER/REPO/FILE, where only headers were fetched
        self.metadata, self.tensors = in_llama_cpp_form(self.metadata, self.tensors)

    def fields(self) -> Fields:
        return Fields(self.metadata, self.name)

    def architecture(self) -> str:
        fields = self.fields()
        name = fields.get("general.architecture")
        if fields.get("general.type", "model") != "model":
            raise fields.error(f"it holds {shown(fields.get('general.type'))}, not a whole model.")
        if not isinstance(name, str):
            raise fields.wrong("general.architecture", "a name")
        return name

    def array(self, key: str, of_strings: bool, count: int | None = None) -> StoredArray:
        array = self.metadata.get(key)
        if not (
            isinstance(array, StoredArray)
            and array.holds_strings == of_strings
            and count in (None, array.count)
        ):
            size = "" if count is None else f"{count:,} "
            kind = "strings" if of_strings else "numbers"
            raise self.fields().wrong(key, f"a list of {size}{kind}")
        return array


def _read_part(sources: Sequence[Source], index: int) -> tuple[dict[str, Any], list[GgufTensor]]:
    metadata, tensors = read_header(sources[index])
    fields, num_parts = Fields(metadata, sources[index].name), len(sources)
    stated_index = fields.integer("split.no", 0, 2**16, default=0)
    stated_parts = fields.integer("split.count", 0, 2**16, default=1) or 1
    if (stated_index, stated_parts) != (index, num_parts):
        raise ModelLoadError(
            f"{fields.origin} is part {stated_index + 1} of {stated_parts}, and its name makes it "
            f"part {index + 1} of {num_parts}. Parts must keep names like NAME-00001-of-00003.gguf."
        )
    return metadata, tensors


def open_gguf(path: Path) -> GgufModel:
    """Takes any part of a split model."""
    files = []
    for name in all_parts(path.name):
        part = path.with_name(name)
        if not os.path.lexists(part):
            raise ModelLoadError(f"{part} is missing: it is a part of {path.name}. Download it.")
        files.append(StoredFile.at(part))
    return _open(tuple(files))


_open = functools.lru_cache(maxsize=4)(GgufModel)  # a model is located several times as it starts
