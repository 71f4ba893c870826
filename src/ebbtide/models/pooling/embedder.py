"""What follows the last hidden state in an embedder: pooling, dense layers and normalising."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from ebbtide.models.config import MAX_WIDTH
from ebbtide.models.decoder import Stage
from ebbtide.models.layers.embeddings import NormedEmbeddings
from ebbtide.models.layers.norms import NormSpec
from ebbtide.models.pooling.layers import Dense, HeadActivation
from ebbtide.models.tensors import Name, Tensors
from ebbtide.ops.encoder import Normalize, Pool, PoolKind
from ebbtide.ops.trace import Op
from ebbtide.types.checks import shown
from ebbtide.types.errors import ModelLoadError
from ebbtide.weights.gguf.model import GgufModel
from ebbtide.weights.json_files import Fields
from ebbtide.weights.sentence_modules import MODULES, Module, SentenceFiles

# By sentence-transformers' name: ours, and the switch that older configs have, in their order.
_POOLING_MODES: dict[str, tuple[PoolKind, str]] = {
    "cls": ("cls", "pooling_mode_cls_token"),
    "max": ("max", "pooling_mode_max_tokens"),
    "mean": ("mean", "pooling_mode_mean_tokens"),
    "mean_sqrt_len_tokens": ("mean_sqrt_len", "pooling_mode_mean_sqrt_len_tokens"),
    "weightedmean": ("weighted_mean", "pooling_mode_weightedmean_tokens"),
    "lasttoken": ("last", "pooling_mode_lasttoken"),
}
_DENSE_ACTIVATIONS: dict[str, HeadActivation | None] = {
    "Identity": None,
    "Tanh": "tanh",
    "GELU": "gelu",
    "ReLU": "relu",
    "SiLU": "silu",
    "Sigmoid": "sigmoid",
}
_GGUF_POOLING: dict[object, PoolKind] = {1: "mean", 2: "cls", 3: "last"}
_GGUF_DENSE = ("dense_2", "dense_3")
_POOLED = "sentence_embedding"

# Gives a module's own tensors, or for None the model's.
TensorsOf: TypeAlias = Callable[[Module | None], Tensors]


class HeadStep(NamedTuple):
    stage: Stage
    module: Module | None = None


@dataclass(frozen=True)
class Embedder:
    pooling: tuple[PoolKind, ...]
    hidden_size: int
    steps: Sequence[HeadStep] = ()
    dense_width: int | None = None  # of the last dense layer
    normalizes: bool = True  # at the end, which is not among the steps
    pools_prompt: bool = True

    @property
    def width(self) -> int:
        return self.dense_width or self.hidden_size * len(self.pooling)

    @property
    def token_width(self) -> int:
        """As in vLLM, each token goes through the dense layers, if it fits them."""
        return self.width if len(self.pooling) == 1 else self.hidden_size

    def trace(self, hidden: Op, tensors_of: TensorsOf) -> tuple[Op, Op]:
        """Returns the tokens' embeddings, and the sequences'."""
        pooled: Op = Pool(hidden, self.pooling)
        tokens = hidden
        for stage, module in self.steps:
            pooled = stage(tensors_of(module), pooled)
        if len(self.pooling) == 1:
            tokens = _with_input(pooled, hidden)
        return tokens, pooled


def _with_input(op: Op, hidden: Op) -> Op:
    """The same chain of ops and weights, with `hidden` in place of its `Pool`."""
    if isinstance(op, Pool):
        return hidden
    return replace(op, x=_with_input(op.inputs[0], hidden))  # type: ignore[call-arg]


def read_modules(files: SentenceFiles, hidden_size: int) -> Embedder:
    first, *others = (each for each in files.modules if each.kind != "Dropout")
    if first.kind != "Pooling":
        raise _unsupported(first, files)
    config = first.config
    embedder = Embedder(_pooling_modes(config), hidden_size, normalizes=False)
    for module in others:
        if module.kind not in ("Dense", "LayerNorm", "Normalize"):
            raise _unsupported(module, files)
        embedder = _with_module(embedder, module)
    return replace(embedder, pools_prompt=config.boolean("include_prompt", True))


def read_gguf_modules(model: GgufModel, pooling_type: object, plain: Embedder) -> Embedder:
    embedder = plain
    if pooling_type in _GGUF_POOLING:
        embedder = replace(plain, pooling=(_GGUF_POOLING[pooling_type],))
    for name in _GGUF_DENSE:
        if (tensor := model.tensors.get(f"{name}.weight")) is not None:
            dense = Dense(Name(name), tensor.shape[0], has_bias=f"{name}.bias" in model.tensors)
            steps = [*embedder.steps, HeadStep(dense)]
            embedder = replace(embedder, steps=steps, dense_width=dense.width)
    return embedder


def _pooling_modes(config: Fields) -> tuple[PoolKind, ...]:
    older = [mode for mode, (_, key) in _POOLING_MODES.items() if config.boolean(key, False)]
    stated = config.get("pooling_mode", older or "mean")
    modes = stated if isinstance(stated, list) else [stated]
    is_known = all(isinstance(mode, str) and mode in _POOLING_MODES for mode in modes)
    if not (is_known and 1 <= len(modes) <= len(_POOLING_MODES)):
        raise config.wrong("pooling_mode", f"one or more of {', '.join(_POOLING_MODES)}")
    return tuple(_POOLING_MODES[mode][0] for mode in modes)


def _with_module(embedder: Embedder, module: Module) -> Embedder:
    config, width = module.config, embedder.dense_width
    steps = list(embedder.steps)
    if config.get("module_input_name", _POOLED) != _POOLED:
        raise config.wrong("module_input_name", _POOLED)
    if embedder.normalizes:  # and more follows, so it is a step like any other
        steps.append(HeadStep(lambda _, x: Normalize(x)))
    if module.kind == "LayerNorm":
        steps.append(HeadStep(NormedEmbeddings(NormSpec(Name("norm"), 1e-5, "layer")), module))
    elif module.kind == "Dense":
        if config.integer("in_features", 1, MAX_WIDTH) != embedder.width:
            raise config.wrong("in_features", f"{embedder.width:,}, the width of what comes before")
        if config.boolean("use_residual", False):
            raise config.wrong("use_residual", "false")
        width = config.integer("out_features", 1, MAX_WIDTH)
        activation = _dense_activation(config)
        dense = Dense(Name("linear"), width, activation, config.boolean("bias", True))
        steps.append(HeadStep(dense, module))
    normalizes = module.kind == "Normalize"
    return replace(embedder, steps=steps, dense_width=width, normalizes=normalizes)


def _dense_activation(config: Fields) -> HeadActivation | None:
    path = str(config.get("activation_function", "torch.nn.Tanh"))
    name = path.rpartition(".")[2]
    if not path.startswith("torch.") or name not in _DENSE_ACTIVATIONS:
        raise config.wrong("activation_function", f"torch's {', '.join(_DENSE_ACTIVATIONS)}")
    return _DENSE_ACTIVATIONS[name]


def _unsupported(module: Module, files: SentenceFiles) -> ModelLoadError:
    return ModelLoadError(
        f"{files.root / MODULES} has the module {shown(module.kind)}, which is not supported "
        "there. A Transformer may be followed by Pooling, and then Dense, LayerNorm and Normalize."
    )
