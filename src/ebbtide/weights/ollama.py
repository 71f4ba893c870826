"""Reads the manifests in Ollama's store, which say what blob has the weights of each name."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from ebbtide.types.errors import ModelLoadError
from ebbtide.weights import layout
from ebbtide.weights.json_files import read_json_object

DEFAULT_TAG = ":latest"

_USUAL_STORES = ("~/.ollama/models", "/usr/share/ollama/.ollama/models")  # a user's, the service's
_DEFAULT_HOST = "registry.ollama.ai/"
_DEFAULT_OWNER = "library/"
_WEIGHTS = "application/vnd.ollama.image.model"
_ADAPTER = "application/vnd.ollama.image.adapter"
_DIGEST = re.compile(r"sha256:([0-9a-f]{64})")


class OllamaModel(NamedTuple):
    name: str  # as `ollama list` has it
    path: Path  # its blob, or its manifest if that names none
    fault: str = ""  # why it cannot run


class _Layer(msgspec.Struct, rename="camel"):
    media_type: str
    digest: str


class _Manifest(msgspec.Struct):
    layers: list[_Layer] | None  # a model that runs in Ollama's cloud has none


def stores() -> list[Path]:
    """Those that this machine has, and this user may enter."""
    chosen = os.environ.get("OLLAMA_MODELS")
    paths = map(layout.local_path, [chosen] if chosen else _USUAL_STORES)
    return [path for path in paths if os.path.isdir(path / "manifests")]


def models_in(store: Path) -> list[OllamaModel]:
    return [_read(store, name, manifest) for name, manifest in _manifests_in(store)]


def blob_named(name: str) -> Path | None:
    """Raises ModelLoadError if Ollama has that model and it cannot run."""
    wanted = name if ":" in name or "/" in name else name + DEFAULT_TAG
    for store in stores() if ":" in wanted else ():
        if manifest := dict(_manifests_in(store)).get(wanted):
            model = _read(store, wanted, manifest)
            if model.fault:
                raise ModelLoadError(f"Ollama's {wanted} cannot run: {model.fault}")
            return model.path
    return None


def _manifests_in(store: Path) -> Iterator[tuple[str, Path]]:
    """With their models' names. Each lies at HOST/OWNER/NAME/TAG."""
    for path in sorted(store.glob("manifests/*/*/*/[!.]*")):
        name = "{}/{}/{}:{}".format(*path.parts[-4:])
        yield name.removeprefix(_DEFAULT_HOST + _DEFAULT_OWNER).removeprefix(_DEFAULT_HOST), path


def _read(store: Path, name: str, manifest: Path) -> OllamaModel:
    try:
        layers = msgspec.convert(read_json_object(manifest), _Manifest).layers or []
    except (ModelLoadError, msgspec.ValidationError) as error:
        return OllamaModel(name, manifest, f"its manifest cannot be read: {error}")
    digests = {layer.media_type: layer.digest for layer in reversed(layers)}
    if not (digest := _DIGEST.fullmatch(digests.get(_WEIGHTS, ""))):
        return OllamaModel(name, manifest, "its manifest names no GGUF file of weights.")
    blob = store / "blobs" / f"sha256-{digest[1]}"
    if _ADAPTER in digests:
        fault = "its ADAPTER is not read. Serve its base model, with --lora-modules NAME=FOLDER."
        return OllamaModel(name, blob, fault)
    return OllamaModel(name, blob)
