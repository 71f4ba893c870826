"""Turns a model's name into its files and what they say. Reads no tensor."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ebbtide.config.model import ModelSettings
from ebbtide.types.errors import ModelLoadError
from ebbtide.weights import layout
from ebbtide.weights.config_file import merged_config
from ebbtide.weights.content import Stamps, settled_stamps
from ebbtide.weights.generation import generation_file, read_generation_config, token_ids_of
from ebbtide.weights.gguf.model import GgufModel
from ebbtide.weights.gguf.tokens import read_generation_fields, vocab_size
from ebbtide.weights.hub.cache import Need
from ebbtide.weights.json_files import Fields, read_json_object
from ebbtide.weights.locate import locate
from ebbtide.weights.quantization.registry import SIDE_FILES, with_side_file
from ebbtide.weights.sentence_modules import MODULES, SentenceFiles
from ebbtide.weights.stored import StoredFile
from ebbtide.weights.vision_files import locate_mmproj

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelFiles:
    name: str  # as the user gave it
    folder: Path
    # config.json, with `hf_overrides` applied. Only a family can make all of a GGUF model's.
    config: Mapping[str, Any]
    # Only the values that the generation config sets, checked, under `SamplingParams`' names.
    sampling_defaults: Mapping[str, Any]
    # What config.json and the generation config name, within the vocabulary. The tokenizer may
    # come from elsewhere, so whoever loads it adds its end token.
    end_token_ids: frozenset[int]
    # Empty if they were not asked for, or with dummy weights. An mmproj comes last.
    weight_files: tuple[Path, ...]
    gguf: GgufModel | None = None  # where there is one, `folder` means nothing
    # Never drawn. Gemma 4 12B would otherwise now and then end an image that it never began.
    suppressed_token_ids: frozenset[int] = frozenset()
    sentence: SentenceFiles | None = None  # where sentence-transformers has saved the model
    mmproj: GgufModel | str | None = None  # or why the one beside the model cannot be read
    # Leads to the same place from any working directory, and without the hub.
    address: str = field(default="", compare=False)
    # From before they were read: of the tokenizer's files, and of all, with the tokenizer's.
    tokenizer_stamps: Stamps = field(default_factory=dict, compare=False)
    stamps: Stamps = field(default_factory=dict, compare=False)


def locate_model(settings: ModelSettings, with_weights: bool) -> ModelFiles:
    """Finds a model on disk or on the hub, and downloads what is missing.

    Safe in several processes.
    """
    name, load_format = settings.model, settings.load_format
    reads_weights = with_weights and load_format != "dummy"
    need = Need.WEIGHTS if reads_weights else Need.CONFIG
    found = locate(name, settings.revision, settings, need)
    sentence = None
    if isinstance(found, Path):
        address, stamps = str(found), settled_stamps([found / MODULES])
        if (sentence := SentenceFiles.find(found)) is not None:
            found = sentence.transformer
            stamps |= settled_stamps(sentence.config_paths)
            stamps |= settled_stamps(sentence.weight_paths if reads_weights else ())
        if not (found / layout.CONFIG).exists():
            raise layout.no_config_error(name, layout.names_in(found))
        folder, gguf, origin = found, None, str(found / layout.CONFIG)
        tokenizer_stamps = settled_stamps(layout.tokenizer_paths(found))
        names = (layout.CONFIG, layout.GENERATION_CONFIG, *SIDE_FILES, *layout.PROCESSOR_FILES)
        stamps |= tokenizer_stamps | settled_stamps(found / name for name in names)
        stored = with_side_file(read_json_object(found / layout.CONFIG), found)
        generation = generation_file(found)
    elif load_format in ("hf", "safetensors"):
        raise ModelLoadError(f"{name} is a GGUF model, and load_format is {load_format}. Use auto.")
    else:
        folder, gguf, origin = Path(found.name).parent, found, found.name
        address, tokenizer_stamps, stamps = _gguf_address(name, found), found.stamps, found.stamps
        stored, generation = {"vocab_size": vocab_size(found)}, read_generation_fields(found)

    config = merged_config(stored, settings.hf_overrides or {})
    defaults, end_token_ids = read_generation_config(generation, Fields(config, origin), settings)
    if defaults and with_weights:
        listed = ", ".join(f"{key}={value}" for key, value in defaults.items())
        logger.info("Sampling defaults of %s: %s", name, listed)
    weight_files = gguf.paths if gguf and reads_weights else ()
    if isinstance(mmproj := locate_mmproj(gguf, settings, need), GgufModel):
        stamps = stamps | mmproj.stamps
        weight_files += mmproj.paths if reads_weights else ()
    if reads_weights and gguf is None:
        weight_files = layout.find_weight_files(name, folder)
        # Either of the first two, if it appears, decides which files hold the weights.
        stamps |= settled_stamps((folder / layout.WEIGHTS, folder / layout.INDEX, *weight_files))
    return ModelFiles(
        name=name,
        folder=folder,
        config=config,
        sampling_defaults=defaults,
        end_token_ids=end_token_ids,
        weight_files=weight_files,
        gguf=gguf,
        suppressed_token_ids=frozenset(token_ids_of(generation, "suppress_tokens")),
        sentence=sentence,
        mmproj=mmproj,
        address=address,
        tokenizer_stamps=tokenizer_stamps,
        stamps=stamps,
    )


def locate_again(files: ModelFiles, settings: ModelSettings, with_weights: bool) -> ModelFiles:
    """What is now where `files` were found. A model from the hub stays at its commit."""
    if files.address:
        settings = replace(settings, model=files.address, revision=None)
    if settings.mmproj and isinstance(files.mmproj, GgufModel) and files.mmproj.paths:
        settings = replace(settings, mmproj=str(files.mmproj.paths[0]))
    return replace(locate_model(settings, with_weights), name=files.name)


def stamps_of_tokenizer(files: ModelFiles, given: str | None) -> Stamps:
    """`given` is the setting `tokenizer`. One from the hub stays at its commit, and has none."""
    if given is None:
        return files.tokenizer_stamps
    path = _tokenizer_path(given)
    return settled_stamps(layout.tokenizer_paths(path) if os.path.isdir(path) else [path])


def has_unigram_tokenizer(files: ModelFiles) -> bool:
    """Without reading it whole. tokenizer.json has that model's first key ahead of its tokens."""
    if files.gguf is not None:
        return files.gguf.metadata.get("tokenizer.ggml.model") == "t5"
    if not os.path.exists(path := files.folder / layout.TOKENIZER):
        return os.path.exists(files.folder / layout.UNIGRAM)
    file = StoredFile.at(path)
    return b'"unk_id"' in file.start(min(file.size, 2**20))


def _gguf_address(name: str, gguf: GgufModel) -> str:
    """Empty if only its header has been fetched."""
    if os.path.isdir(path := layout.local_path(name)):
        return str(path)  # the next file there may have another name
    return str(gguf.paths[0]) if gguf.paths else ""


def locate_tokenizer(name: str, revision: str | None, settings: ModelSettings) -> Path | GgufModel:
    """Finds the folder or the GGUF model of a tokenizer that is given apart from the model."""
    if revision is None and name == settings.model:
        revision = settings.revision
    path = _tokenizer_path(name)
    if name and os.path.isdir(path) and layout.has_tokenizer(layout.names_in(path)):
        return path  # even beside GGUF files
    return locate(name, revision, settings, Need.TOKENIZER)


def _tokenizer_path(name: str) -> Path:
    """A tokenizer.json stands for its folder."""
    path = layout.local_path(name)
    return path.parent if path.name == layout.TOKENIZER and os.path.isfile(path) else path
