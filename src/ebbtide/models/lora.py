"""Fits LoRA adapters to one model: which of its modules each tensor means, and whether it can."""

import logging
import re
from collections.abc import Callable
from functools import lru_cache

import numpy as np

from ebbtide.config.engine import EngineSettings
from ebbtide.lora.adapter import STACKS, Adapter, tensor_name
from ebbtide.lora.deltas import (
    Fitted,
    NamedTensor,
    adaptable_matrices,
    deltas_of,
    with_layout_of_stacks,
)
from ebbtide.lora.locate import reopen
from ebbtide.models.build import read_spec
from ebbtide.ops import Model
from ebbtide.ops.trace import Embed, LmHead
from ebbtide.request import AdapterRef
from ebbtide.types.quantized import TensorSource, is_grouped
from ebbtide.weights.checkpoint import Checkpoint, unstacked
from ebbtide.weights.files import ModelFiles
from ebbtide.weights.stored import StoredTensor
from ebbtide.weights.views import read_floats, selection_of

logger = logging.getLogger(__name__)

_COMPARED_ROWS = 64
# How far a saved embedding may be from the model's, as a share of its length: by rounding to 16
# bits, and to a few.
_ROUNDING, _QUANTIZING = 0.01, 0.5


class _NamingCheckpoint(Checkpoint):
    """Where a family has several spellings, it picks the adapter's."""

    def __init__(self, modules: frozenset[str], module_of: Callable[[str], str]) -> None:
        # One stack of experts stands for all of that layer's.
        stacks = [
            name.rpartition(".")[0] for name in modules if name.endswith(".experts.down_proj")
        ]
        self._modules = modules | {f"{experts}.{stack}" for experts in stacks for stack in STACKS}
        self._module_of = module_of

    def has(self, name: str) -> bool:
        return self._module_of(name) in self._modules

    def take(self, name: str, *shape: int) -> TensorSource:
        num_experts = shape[0] if len(shape) == 3 else 1
        return NamedTensor(self._module_of(name), unstacked(shape), num_experts)

    def take_tied(self, name: str, twin: str, *shape: int) -> tuple[TensorSource, TensorSource]:
        """An adapter of one leaves the other as it is."""
        return self.take(name, *shape), self.take(twin, *shape)


class LoraFitter:
    def __init__(self, model: Model, files: ModelFiles, settings: EngineSettings) -> None:
        self._model = model
        self._settings = settings
        self._spec, _ = read_spec(files, settings.model)
        self._prefixes = sorted(self._spec.names.prefixes, key=len, reverse=True)
        self._outline = lru_cache(maxsize=1)(self._trace)  # most adapters have the same modules

    def fit(self, ref: AdapterRef) -> Fitted:
        """Raises ModelLoadError, with the name of what cannot be applied."""
        adapter = reopen(ref, self._settings.model)
        modules = {self._module_of(name): weights for name, weights in adapter.modules.items()}
        if len(modules) < len(adapter.modules):
            raise adapter.error("it has one module under two names.")
        fitted = with_layout_of_stacks(Fitted(adapter, self._outline(frozenset(modules)), modules))
        applied = {delta.module for deltas in deltas_of(fitted) for delta in deltas}
        for name, weights in adapter.modules.items():
            if self._module_of(name) not in applied and (self._is_used(name) or not applied):
                raise adapter.error(
                    f"tensor {tensor_name(weights.a)} is for a module that the model lacks, or "
                    "that cannot be adapted. Check that the two match, or merge them."
                )
        return fitted._replace(modules={name: fitted.modules[name] for name in applied})

    def check(self, ref: AdapterRef) -> Fitted:
        """`fit`, with the checks and notices that are needed only once."""
        fitted = self.fit(ref)
        adapter, most = fitted.adapter, self._settings.lora.max_lora_rank
        widest = max(fitted.modules.values(), key=lambda weights: weights.rank)
        if most is not None and widest.rank > most:
            raise adapter.error(
                f"tensor {tensor_name(widest.a)} has rank {widest.rank}, and --max-lora-rank is "
                f"{most}. Raise it, or leave it out."
            )
        for name, saved in adapter.saved_whole.items():
            self._check_saved(adapter, saved, self._tables(fitted).get(self._module_of(name)))
        if unused := len(adapter.modules) - len(fitted.modules):
            logger.warning(
                "%d modules of adapter %s are passed over: text does not go through them, and "
                "images are encoded without an adapter. To use those too, merge it into its model.",
                *(unused, ref.name),
            )
        return fitted

    def _module_of(self, name: str) -> str:
        """The same whether transformers had the bare decoder, or a multimodal model around it."""
        prefix = next((each for each in self._prefixes if name.startswith(each)), "")
        return name.removeprefix(prefix).removesuffix(".weight")

    def _trace(self, modules: frozenset[str]) -> Model:
        return self._spec.trace(_NamingCheckpoint(modules, self._module_of))

    def _is_used(self, module: str) -> bool:
        """A vision tower is not."""
        passed_over = self._spec.names.passed_over
        return passed_over is None or not re.fullmatch(passed_over, f"{module}.weight")

    def _tables(self, fitted: Fitted) -> dict[str, TensorSource]:
        """The model's embeddings and its output head, by module."""
        tables = {}
        pairs = zip(*map(adaptable_matrices, (fitted.outline, self._model)), strict=True)
        for (op, named), (_, own) in pairs:
            tensor = selection_of(named.parts[0]).tensor
            if isinstance(op, Embed | LmHead) and isinstance(tensor, NamedTensor):
                tables[tensor.module] = own.parts[0]
        return tables

    def _check_saved(self, adapter: Adapter, saved: StoredTensor, own: TensorSource | None) -> None:
        """A copy of the model's own embeddings changes nothing."""
        is_dummy = self._settings.model.load_format == "dummy"
        if own is None or own.shape != saved.shape or not (is_dummy or _are_alike(saved, own)):
            raise adapter.error(
                f"tensor {tensor_name(saved)} would replace the model's own, and new tokens and "
                "whole modules are not supported. Merge the adapter into its model."
            )


def _are_alike(saved: TensorSource, own: TensorSource) -> bool:
    tolerance = _QUANTIZING if is_grouped(own) else _ROUNDING
    for start in range(0, own.shape[0], _COMPARED_ROWS):
        theirs, ours = (read_floats(each, start, start + _COMPARED_ROWS) for each in (saved, own))
        with np.errstate(all="ignore"):
            distance, length = (np.linalg.norm(rows, axis=1) for rows in (theirs - ours, ours))
        if not (distance <= tolerance * length + 1e-4).all():
            return False
    return True
