"""Finds what a model needs for images besides its weights: its processor's settings, its mmproj."""

import contextlib
import os
from pathlib import Path
from typing import Any

from ebbtide.config.model import MMPROJ_OFF, ModelSettings
from ebbtide.types.errors import ModelLoadError, SettingsError
from ebbtide.weights import layout
from ebbtide.weights.gguf.model import GgufModel, open_gguf
from ebbtide.weights.gguf.naming import choose_mmproj
from ebbtide.weights.gguf.projector import may_have_projector
from ebbtide.weights.hub.cache import Need
from ebbtide.weights.json_files import Fields, read_optional_object
from ebbtide.weights.locate import locate

_OF_OTHER_INPUTS = ("video_processor", "feature_extractor", "audio_processor")


def read_image_processor(folder: Path) -> dict[str, Any]:
    """Empty if the checkpoint has no settings for one. Newer ones nest them in the processor's."""
    whole, alone = (
        read_optional_object(folder / name)
        for name in (layout.PROCESSOR_CONFIG, layout.PREPROCESSOR_CONFIG)
    )
    nested = Fields(whole, str(folder / layout.PROCESSOR_CONFIG)).part("image_processor").values
    if not (own := nested or alone):
        return {}
    left_out = ("image_processor", *_OF_OTHER_INPUTS)
    return {key: value for key, value in whole.items() if key not in left_out} | dict(own)


def locate_mmproj(
    model: GgufModel | None, settings: ModelSettings, need: Need
) -> GgufModel | str | None:
    """The file, or what is wrong with one that nobody asked for, which must not stop the model."""
    if settings.mmproj == MMPROJ_OFF:
        return None
    if settings.mmproj is not None:
        if model is None:
            raise SettingsError(f"mmproj is for a GGUF model, and {settings.model} is not one.")
        return _open(settings.mmproj, None, settings, need)
    if model is None or not may_have_projector(model):
        return None
    try:
        if model.mmproj_on_hub is not None:
            return _open(model.mmproj_on_hub, settings.revision, settings, need)
        path = _beside(model.paths) if model.paths and not model.tower_tensors else None
        return None if path is None else open_gguf(path)
    except ModelLoadError as error:
        return str(error)


def _open(name: str, revision: str | None, settings: ModelSettings, need: Need) -> GgufModel:
    if os.path.isdir(layout.local_path(name)):
        raise ModelLoadError(f"mmproj {name} is a folder. Name the GGUF file.")
    found = locate(name, revision, settings, need)
    if isinstance(found, Path):
        raise ModelLoadError(f"mmproj {name} is no GGUF file. Name one, or OWNER/REPO/FILE.gguf.")
    return found


def _beside(parts: tuple[Path, ...]) -> Path | None:
    """A model in parts may have a folder of its own, as any may in a repository of the hub."""
    folder = parts[0].parent
    in_hub_folder = folder.parent.parent.name == "snapshots"
    is_repository = in_hub_folder or folder.parent.name == "snapshots"
    for place in (folder, folder.parent) if in_hub_folder or len(parts) > 1 else (folder,):
        with contextlib.suppress(OSError):  # a folder may let its files be read, but not listed
            names = [parts[0].name, *os.listdir(place)]
            if chosen := choose_mmproj(names, parts[0].name, is_repository):
                return place / chosen
    return None
