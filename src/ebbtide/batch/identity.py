"""Fingerprints the model and the settings that decide answers, so that a resume can check them."""

import hashlib
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import msgspec

from ebbtide.batch.settings import REPLY_SETTINGS
from ebbtide.chat.formatter import MAX_TEMPLATE_BYTES
from ebbtide.config.engine import EngineSettings, public_values
from ebbtide.config.layers import ServeSettings
from ebbtide.config.model import ModelSettings
from ebbtide.io.user_text import read_user_text
from ebbtide.lora.adapter import open_adapter
from ebbtide.lora.locate import locate_adapter
from ebbtide.models.build import stated_config
from ebbtide.platform.system import default_num_threads
from ebbtide.tokenizer.tokenizer import tokenizer_source
from ebbtide.weights import layout
from ebbtide.weights.content import file_digest
from ebbtide.weights.dtype import expected_dtype
from ebbtide.weights.files import ModelFiles, locate_model
from ebbtide.weights.gguf.model import GgufModel

ISA_VARIABLE = "EBBTIDE_ISA"
# Every other setting of the model and its text counts, so a new one errs on the safe side.
_NOT_COMPARED = (
    # These only lead to what `describe_model` hashes.
    *("model", "revision", "load_format", "hf_overrides", "tokenizer", "tokenizer_revision"),
    *("chat_template", "generation_config", "override_generation_config"),
    # These change only speed, or where files are kept.
    *("download_dir", "quantization_cache_dir", "enforce_eager", "max_seq_len_to_capture"),
)
_OF_IMAGES = ("language_model_only", "mm_processor_kwargs", "media_io_kwargs")


def describe_settings(files: ModelFiles, settings: ServeSettings) -> dict[str, Any]:
    """By name, as JSON would give them back."""
    [engine] = settings.models
    values = public_values(engine.model) | public_values(engine.text)
    values = {name: value for name, value in values.items() if name not in _NOT_COMPARED}
    values |= {name: getattr(engine.multimodal, name) for name in _OF_IMAGES}
    values |= {name: getattr(settings.server, name) for name in REPLY_SETTINGS}
    values["dtype"] = expected_dtype(files, engine.model)
    if values["kv_cache_dtype"] == "auto":
        values["kv_cache_dtype"] = values["dtype"]
    elif values["kv_cache_dtype"] == "fp8":  # a device has one cache of 8 bits
        values["kv_cache_dtype"] = "int8"
    values["served_model_name"] = engine.names
    values["tensor_parallel_size"] = engine.parallel.tensor_parallel_size
    values[ISA_VARIABLE] = os.environ.get(ISA_VARIABLE, "").strip().lower() or None
    return msgspec.json.decode(msgspec.json.encode(values), type=dict[str, Any])


def describe_model(files: ModelFiles, settings: EngineSettings) -> dict[str, str]:
    """A digest for each part, under the name that a message gives it. Paths play no part."""
    parts = {
        "weights": _weights_digest(files, settings.model),
        "config": _value_digest(stated_config(files, settings.model)),
        "generation config": _value_digest([files.sampling_defaults, sorted(files.end_token_ids)]),
        "tokenizer": _tokenizer_digest(files, settings),
        "chat template": _template_digest(settings.text.chat_template),
    }
    if files.sentence is not None and not hub_commit(files):
        paths = (*files.sentence.config_paths, *files.sentence.weight_paths)
        parts["pooling modules"] = _files_digest(path for path in paths if path.is_file())
    for module in settings.lora.modules:
        adapter = open_adapter(locate_adapter(module.path, settings.model))
        parts[f"adapter {module.name!r}"] = adapter.digest
    if (name := settings.text.tokenizer) and os.path.exists(os.path.expanduser(name)):
        source = tokenizer_source(files, settings)
        if isinstance(source, GgufModel):
            parts["tokenizer's GGUF file"] = _files_digest(source.paths)
    return parts


def hub_commit(files: ModelFiles) -> str | None:
    """None for a folder of the user's, and for GGUF."""
    is_from_hub = files.gguf is None and not os.path.isdir(layout.local_path(files.name))
    root = files.folder if files.sentence is None else files.sentence.root
    return root.name if is_from_hub else None


def _weights_digest(files: ModelFiles, settings: ModelSettings) -> str:
    if settings.load_format == "dummy":
        return "dummy"
    if commit := hub_commit(files):
        return commit  # so a job on Ray need not download them to this node
    if files.gguf is not None:
        return _files_digest(locate_model(settings, with_weights=True).weight_files)
    return _files_digest(layout.find_weight_files(files.name, files.folder))


def _tokenizer_digest(files: ModelFiles, settings: EngineSettings) -> str:
    if settings.text.skip_tokenizer_init:
        return "none"
    source = tokenizer_source(files, settings)
    if source is files.gguf:
        return "in the weights"
    if isinstance(source, GgufModel):
        return _value_digest([settings.text.tokenizer, settings.text.tokenizer_revision])
    return _files_digest(path for path in layout.tokenizer_paths(source) if path.is_file())


def _template_digest(given: str | None) -> str:
    if given is not None and os.path.exists(path := os.path.expanduser(given)):
        given = read_user_text(path, MAX_TEMPLATE_BYTES, "chat template")
    return _value_digest(given)


def _value_digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()


def _files_digest(paths: Iterable[Path]) -> str:
    with ThreadPoolExecutor(default_num_threads()) as threads:
        return _value_digest(list(threads.map(file_digest, paths)))
