"""Opens an adapter's folder, and checks its tensors against its config. It knows no model."""

import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ebbtide.lora.peft_config import MAX_MODULE_CHARACTERS, PeftConfig
from ebbtide.types.checks import shown
from ebbtide.types.errors import ModelLoadError
from ebbtide.weights.content import Stamps, current_stamps, file_digest, settled_stamps
from ebbtide.weights.damage import changed
from ebbtide.weights.json_files import Fields, read_json_object
from ebbtide.weights.layout import names_in
from ebbtide.weights.safetensors_file import open_safetensors
from ebbtide.weights.stored import FLOAT_TYPES, StoredTensor

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
_PICKLED_WEIGHTS = "adapter_model.bin"

_WRAPPER = "base_model.model."
# A state dict that was saved by hand has the adapter's name, "default", before the last part.
_FACTOR = re.compile(r"(.+)\.lora_(?:([AB])(?:\.\w+)?\.weight|embedding_([AB])(?:\.\w+)?)")
_SAVED_WHOLE = re.compile(r"(.+?)(?:\.base_layer)?\.weight")
_INNER = ".base_layer"
# Of an `experts` module, whose matrices are stacks. Only one of the first two exists.
STACKS = ("gate_up_proj", "up_proj", "down_proj")
_CHECKED_WEIGHTS = 256 << 10  # read at a time


@dataclass(frozen=True)
class LoraWeights:
    """One module's. It adds scale * B (A x) to the module's outputs.

    For a stack of experts, A is [expert, rank, input] and B [output, rank, expert].
    """

    a: StoredTensor  # [rank, inputs], where the inputs of an embedding are its tokens
    b: StoredTensor  # [outputs, rank]
    rank: int
    scale: float
    is_embedding: bool
    is_swapped: bool = False  # A is over the outputs and B over the inputs, so it adds A^T (B^T x)

    @property
    def num_experts(self) -> int:
        return self.a.shape[0] // self.rank


@dataclass(frozen=True)
class Adapter:
    """Its tensors are unread, and reading one fails if the file has changed."""

    folder: Path
    stamps: Stamps
    digest: str  # of both files
    modules: Mapping[str, LoraWeights]  # by their names in transformers
    # Whole matrices, likewise. PEFT saves the base model's embeddings if it has adapted them.
    saved_whole: Mapping[str, StoredTensor]
    unknown_keys: list[str]
    peft_release: tuple[int, ...]

    def error(self, problem: str) -> ModelLoadError:
        return ModelLoadError(f"{self.folder / WEIGHTS}: {problem}")

    def check_values(self) -> None:
        """Raises ModelLoadError if one is not finite."""
        for weights in self.modules.values():
            for tensor in (weights.a, weights.b):
                step = max(_CHECKED_WEIGHTS // tensor.shape[1], 1)
                for start in range(0, tensor.shape[0], step):
                    tensor.read(start, start + step)


def paths_in(folder: Path) -> list[Path]:
    return [folder / CONFIG, folder / WEIGHTS]


def check_names(place: str, names: list[str]) -> None:
    """`names` are those of the files in a folder or a hub repository."""
    if CONFIG not in names:
        raise ModelLoadError(f"{place} has no {CONFIG}. Name an adapter that PEFT has saved.")
    if WEIGHTS not in names and _PICKLED_WEIGHTS in names:
        raise ModelLoadError(
            f"{place} has only pickled weights ({_PICKLED_WEIGHTS}), and loading those can run "
            "code. Save the adapter again, as safetensors."
        )
    if WEIGHTS not in names:
        raise ModelLoadError(f"{place} has no {WEIGHTS}. Name an adapter that PEFT has saved.")


def open_adapter(folder: Path) -> Adapter:
    check_names(str(folder), names_in(folder))
    stamps = settled_stamps(paths_in(folder))
    config = PeftConfig(Fields(read_json_object(folder / CONFIG), os.fspath(folder / CONFIG)))
    modules, saved_whole = _read_tensors(folder / WEIGHTS, config)
    digests = "".join(file_digest(path, stamp) for path, stamp in stamps.items())
    if current_stamps(stamps) != stamps:
        raise changed(folder)
    digest = hashlib.sha256(digests.encode()).hexdigest()
    return Adapter(
        folder, stamps, digest, modules, saved_whole, config.unknown_keys, config.peft_release
    )


def _read_tensors(
    path: Path, config: PeftConfig
) -> tuple[dict[str, LoraWeights], dict[str, StoredTensor]]:
    factors: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
    saved_whole = {}
    for name, tensor in open_safetensors(path).items():
        own = name.removeprefix(_WRAPPER)
        if len(own) > MAX_MODULE_CHARACTERS:
            raise _fault(tensor, f"has a name of over {MAX_MODULE_CHARACTERS} characters")
        factor, whole = _FACTOR.fullmatch(own), _SAVED_WHOLE.fullmatch(own)
        if len(tensor.shape) != 2 or not (factor or whole):
            raise _fault(
                tensor,
                "is no matrix of plain LoRA. Biases, norms and DoRA's magnitudes cannot be "
                "applied: merge the adapter into its model",
            )
        if tensor.type.name not in FLOAT_TYPES or 0 in tensor.shape:
            problem = f"is {list(tensor.shape)} of {shown(tensor.type.name)}"
            raise _fault(tensor, f"{problem}. It must hold bf16, fp16 or fp32 values")
        if factor is None:
            assert whole is not None
            saved_whole[whole[1]] = tensor
        elif factors[factor[1]].setdefault(factor[2] or factor[3], tensor) is not tensor:
            raise _fault(tensor, "is the second of its kind for that module")
    if not factors:
        raise ModelLoadError(f"{path} has no lora_A and lora_B tensors. Save the adapter again.")
    modules = {}
    for stored_name, both in factors.items():
        name = _module_name(stored_name, f"{stored_name}{_INNER}" in factors, config)
        modules[name] = _paired(name, both, config)
    tables = [weights.a for weights in modules.values() if weights.is_embedding]
    if config.ties_embeddings and tables and not any(x.endswith("lm_head") for x in modules):
        raise _fault(tables[0], "is to adapt the output head too, by ensure_weight_tying. Merge it")
    return modules, saved_whole


def _module_name(stored: str, wraps_another: bool, config: PeftConfig) -> str:
    """PEFT wraps an `experts` module once for each stack, and names the wrappers by depth."""
    experts = stored.removesuffix(_INNER)
    if not experts.endswith(".experts"):
        return stored
    *ups, down = (f"{experts}.{stack}" for stack in STACKS)
    if stored == experts and (wraps_another or config.targets_parameter(down)):
        return down
    return max(ups, key=config.targets_parameter)


def _paired(module: str, factors: Mapping[str, StoredTensor], config: PeftConfig) -> LoraWeights:
    if len(factors) == 1:
        [(letter, tensor)] = factors.items()
        raise _fault(tensor, f"has no lora_{'B' if letter == 'A' else 'A'} beside it")
    a, b, rank = factors["A"], factors["B"], config.rank_of(module)
    is_stack = module.rpartition(".")[0].endswith(".experts") and module.endswith(STACKS)
    if a.shape[0] % rank if is_stack else a.shape[0] != rank:
        raise _fault(a, f"has shape {list(a.shape)}, where {CONFIG} calls for rank {rank}")
    if b.shape[1] != a.shape[0]:
        raise _fault(b, f"has shape {list(b.shape)}, where its lora_A has {a.shape[0]} rows")
    return LoraWeights(a, b, rank, config.scale_of(module), ".lora_embedding_A" in a.name)


def _fault(tensor: StoredTensor, problem: str) -> ModelLoadError:
    return ModelLoadError(f"{tensor.source.name}: tensor {tensor_name(tensor)} {problem}.")


def tensor_name(tensor: StoredTensor) -> str:
    """For a message. `shown` would cut off its end, which says most."""
    return repr(tensor.name.removeprefix(_WRAPPER)[-MAX_MODULE_CHARACTERS:])
