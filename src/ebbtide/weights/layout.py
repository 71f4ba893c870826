"""Which files make up a checkpoint, and what to say when they are of a kind that cannot be run."""

import os
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from ebbtide.types.checks import shown
from ebbtide.types.errors import ModelLoadError
from ebbtide.weights.damage import reading
from ebbtide.weights.json_files import read_json_object

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
PREPROCESSOR_CONFIG, PROCESSOR_CONFIG = "preprocessor_config.json", "processor_config.json"
PROCESSOR_FILES = (PREPROCESSOR_CONFIG, PROCESSOR_CONFIG)  # of a model that takes images
TOKENIZER = "tokenizer.json"
BPE_FILES = ("vocab.json", "merges.txt")
SENTENCEPIECE = "tokenizer.model"
WORDPIECE = "vocab.txt"
UNIGRAM = "sentencepiece.bpe.model"  # XLM-R's, which despite its name is no BPE
_WHOLE_TOKENIZERS = (SENTENCEPIECE, WORDPIECE, UNIGRAM)
OLDER_TOKENIZER_FILES = (*BPE_FILES, *_WHOLE_TOKENIZERS)  # read where there is no tokenizer.json
# sentence-transformers' settings of a transformer, such as lower-casing. The first is the usual.
SENTENCE_CONFIGS = tuple(
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "xlm-roberta")
)
EXTRA_TEMPLATES = "additional_chat_templates/*.jinja"
TOKENIZER_FILES = (
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
    TOKENIZER,
)
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"

MAX_SHARDS = 4096
MAX_TOKENIZER_BYTES = 2**28
_PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
# Mistral's own format repeats the weights under other tensor names. "." hides macOS's "._" files.
_OTHER_SAFETENSORS = ("consolidated", "adapter_model", ".")
_USE_SAFETENSORS = (
    "Use a checkpoint with safetensors weights in bf16, fp16 or fp32, or a GGUF file."
)


def is_gguf_name(name: str) -> bool:
    return name.lower().endswith(".gguf")


def has_only_gguf(names: Collection[str]) -> bool:
    has_safetensors = any(name.endswith(".safetensors") for name in names)
    return any(map(is_gguf_name, names)) and not has_safetensors


def local_path(name: str) -> Path:
    """Absolute, because weights are read again long after the working directory may have moved."""
    return Path(os.path.expanduser(name)).absolute()


def names_in(folder: Path) -> list[str]:
    with reading(folder):
        return os.listdir(folder)


def names_under(folder: Path, depth: int) -> list[str]:
    """Repositories keep the parts of a large GGUF model in a folder of their own."""
    paths = (path for level in range(depth) for path in folder.glob("*/" * level + "*"))
    return [path.relative_to(folder).as_posix() for path in paths if os.path.isfile(path)]


def has_tokenizer(names: Collection[str]) -> bool:
    has_one_file = any(name in names for name in (TOKENIZER, *_WHOLE_TOKENIZERS))
    return has_one_file or all(name in names for name in BPE_FILES)


def tokenizer_paths(folder: Path) -> list[Path]:
    """What a tokenizer in this folder is read from. Some of them need not exist."""
    older = () if os.path.exists(folder / TOKENIZER) else OLDER_TOKENIZER_FILES
    names = TOKENIZER_FILES + older + SENTENCE_CONFIGS[:1]
    return [folder / name for name in names] + sorted(folder.glob(EXTRA_TEMPLATES))


def no_config_error(model: str, names: Collection[str]) -> ModelLoadError:
    if "adapter_config.json" in names:
        return ModelLoadError(
            f"{model} is a LoRA adapter, not a whole model. Serve its base model, with "
            "--enable-lora --lora-modules NAME=PATH."
        )
    if "snapshots" in names and "blobs" in names:
        return ModelLoadError(
            f"{model} has no {CONFIG}: it is a folder of the hub's cache. "
            "Name the hub id, or a folder under its snapshots/."
        )
    return ModelLoadError(f"{model} has no {CONFIG}. Name a model in the Hugging Face layout.")


def choose_weights(model: str, names: Collection[str]) -> list[str]:
    """Picks among a checkpoint's file names: [INDEX], or the safetensors files themselves."""
    for preferred in (WEIGHTS, INDEX):
        if preferred in names:
            return [preferred]
    loose = [
        name
        for name in names
        if name.endswith(".safetensors") and not name.startswith(_OTHER_SAFETENSORS)
    ]
    if not loose:
        raise _no_weights_error(model, names)
    return sorted(loose)


def shards_in_index(index: Path) -> list[str]:
    weight_map = read_json_object(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ModelLoadError(f"{index} has no weight_map from tensor names to files.")
    if not all(isinstance(name, str) for name in weight_map.values()):
        raise ModelLoadError(f"{index}: the values of weight_map must be file names.")
    shards = sorted(set(weight_map.values()))
    if len(shards) > MAX_SHARDS:
        raise ModelLoadError(f"{index} names {len(shards):,} files; the limit is {MAX_SHARDS:,}.")
    for name in shards:
        path = PurePosixPath(name)
        escapes = path.is_absolute() or ".." in path.parts or "\\" in name
        if escapes or not name.isprintable() or path.suffix != ".safetensors":
            raise ModelLoadError(
                f"{index} names {shown(name)}, which is not a safetensors file inside its folder."
            )
    return shards


def find_weight_files(model: str, folder: Path) -> tuple[Path, ...]:
    names = choose_weights(model, names_in(folder))
    if names == [INDEX]:
        names = shards_in_index(folder / INDEX)
        for name in names:
            if not os.path.exists(folder / name):
                raise ModelLoadError(
                    f"{folder / name} is missing, though {INDEX} names it. Download it again."
                )
    return tuple(folder / name for name in names)


def _no_weights_error(model: str, names: Collection[str]) -> ModelLoadError:
    for name in sorted(names):
        if name.startswith("consolidated") and name.endswith(".safetensors"):
            problem = f"has weights only in Mistral's own format ({shown(name)})"
        elif name.endswith(_PICKLE_SUFFIXES) and name != "training_args.bin":
            problem = f"has only pickled weights ({shown(name)}), and loading those can run code"
        else:
            continue
        return ModelLoadError(f"{model} {problem}. {_USE_SAFETENSORS}")
    return ModelLoadError(
        f"{model} has no weights: {WEIGHTS} is missing. For random ones pass --load-format dummy."
    )
